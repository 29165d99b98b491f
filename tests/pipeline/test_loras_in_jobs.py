"""LoRAs and embeddings as a job takes them: by tag or by path, swapped in place, and gone without a trace."""

import copy
import os
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.checkpoints import tiny_file, tiny_folder, tiny_pipeline
from support.internals import executor_of, loaded_weights
from support.loras import embedding_vectors, lora_tensors, write_arrays, write_embedding, write_lora
from support.pipelines import (
    CARD,
    LIMITS,
    PROMPT,
    QUICK,
    Watch,
    assert_same_picture,
    difference,
    draw,
    expected,
    load,
    on_the_cpu_first,
    recast,
)

from impasto import ModelError, NumericError, Progress, RequestError
from impasto.checkpoints.loading import open_checkpoint
from impasto.checkpoints.lora.apply import LoraUse
from impasto.cli.loras import given_loras
from impasto.pipeline.png_text.recipe import Recipe
from impasto.pipeline.png_text.syntax import parse_hashes, parse_parameters
from impasto.pipeline.request import Request

SMALL = {"width": 32, "height": 32}


@cache
def architecture(name="sd15"):
    return open_checkpoint(tiny_file(name)).architecture


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loras")
    for seed, name in enumerate(["a", "b", "ink wash 1.5", "styles/InkV1.5", "墨 [v2] (final)"]):
        write_lora(folder / f"{name}.safetensors", architecture(), seed=seed)
    return folder


def merged(name, path, weight, *, skipped=()):
    """A diffusers pipeline whose weights have a kohya LoRA added to them, once."""
    oracle, factors = tiny_pipeline(name), {key: tensor.float() for key, tensor in load_file(path).items()}
    prefixes = {"unet": "unet", "text_encoder": "te1" if name == "sdxl" else "te", "text_encoder_2": "te2"}
    parts, used = {part: copy.deepcopy(getattr(oracle, part)) for part in prefixes if hasattr(oracle, part)}, 0
    for part, network in parts.items():
        for module, layer in network.named_modules():
            full = module if part == "unet" else f"text_model.{module.removeprefix('text_model.')}"
            if (stem := f"lora_{prefixes[part]}_{full.replace('.', '_')}") + ".alpha" in factors:
                up, down = (factors[f"{stem}.lora_{way}.weight"].flatten(1) for way in ("up", "down"))
                change = weight * factors[f"{stem}.alpha"] / len(down) * (up @ down)
                layer.weight.data += change.view_as(layer.weight) * (not module.endswith(skipped))
                used += 3
    assert used == len(factors)
    return recast(oracle, type(oracle), **parts)


@on_the_cpu_first
def test_a_tag_equals_weights_merged_once(device, tmp_path):
    path = write_lora(tmp_path / "m.safetensors", architecture("sdxl"), "locon")
    with load(tiny_folder("sdxl"), device, lora_dir=tmp_path) as pipe:
        got, watch = draw(pipe, f"{PROMPT} <lora:m:0.6>", rng="cpu", **SMALL), Watch(pipe)
        assert_same_picture(got, expected(merged("sdxl", path, 0.6), **SMALL), pipe.precision)
        weaker = draw(pipe, f"<lora:m:0.3>{PROMPT}", rng="cpu", **SMALL)
        assert_same_picture(weaker, expected(merged("sdxl", path, 0.3), **SMALL), pipe.precision)
        assert watch.take() == []
    assert difference(got, weaker) > LIMITS["f16"]


@pytest.mark.parametrize("skipped", ["resnets.0.conv1", "time_emb_proj", "mlp.fc1"])
def test_the_comparison_notices_a_layer_left_out(skipped, tmp_path):
    path = write_lora(tmp_path / "m.safetensors", architecture(), "locon")
    got = draw(load(tiny_folder("sd15"), "cpu"), loras={path: 0.6}, rng="cpu", **SMALL)
    assert difference(got, expected(merged("sd15", path, 0.6, skipped=skipped), **SMALL)) > 10 * LIMITS["f32"]


@on_the_cpu_first
def test_swapping_builds_nothing_and_removal_restores_the_bits(device, folder):
    precision = "f16" if device.startswith("cuda") else "auto"  # an exact merge needs more room than a float16 file's
    with load(tiny_file("sd15"), device, lora_dir=folder, precision=precision) as pipe:
        plain, watch = draw(pipe, **SMALL), Watch(pipe)
        a, b, none = (draw(pipe, PROMPT + tag, **SMALL) for tag in ("<lora:a:1>", "<lora:b:1>", ""))
        assert watch.take() == []
    assert min(difference(plain, a), difference(plain, b), difference(a, b)) > LIMITS["f16"]
    assert np.array_equal(none, plain)


@pytest.mark.parametrize("device", ["cpu", CARD])
def test_names_with_spaces_dots_and_brackets(device, folder):
    with load(tiny_file("sd15"), device, lora_dir=[folder]) as pipe:
        tags = ["", "<lora:ink wash 1.5:1>", "<lora:InkV1.5:1>", "<lora:墨 [v2] (final):1>"]
        assert len({draw(pipe, PROMPT + tag, **SMALL).tobytes() for tag in tags}) == 4


@pytest.mark.parametrize("device", ["cpu", CARD])
def test_keys_that_match_nothing_are_counted_at_every_job(device, tmp_path):
    tensors = lora_tensors(architecture(), "locon")
    tensors |= {f"lora_unet_nowhere.lora_{way}.weight": np.ones((4, 4), np.float16) for way in ("up", "down")}
    write_arrays(tmp_path / "m.safetensors", tensors)
    with load(tiny_file("sd15"), device, lora_dir=tmp_path) as pipe:
        for _ in range(2):
            assert f"2 of {len(tensors):,} keys match nothing" in "".join(pipe.generate("<lora:m>", **QUICK).notes)


def test_weights_are_copied_only_when_the_set_changes(tmp_path, monkeypatch):
    path, swaps = write_lora(tmp_path / "m.safetensors", architecture(), text=False), []
    pipe = load(tiny_file("sd15"), "cpu", lora_dir=tmp_path)
    draw(pipe, **SMALL)
    kind = type(next(iter(loaded_weights(pipe))))
    monkeypatch.setattr(kind, "replace", lambda *given, real=kind.replace: swaps.append(1) or real(*given))
    first = draw(pipe, "a <lora:m:0.5>", **SMALL)
    draw(pipe, "<lora:m:0.5> b", **SMALL)
    result = pipe.generate("a", loras={path: 0.5}, **QUICK | SMALL)
    assert len(swaps) == 1  # the UNet's
    assert np.array_equal(np.stack(result.images), first)
    assert parse_parameters(result.parameters[0])[0] == "a <lora:m:0.5>"

    new, old = write_lora(tmp_path / "new", architecture(), text=False, seed=5), path.stat()
    os.utime(new, ns=(old.st_atime_ns, old.st_mtime_ns))  # as for two files from one archive
    new.replace(path)
    assert difference(draw(pipe, "a", loras={"m": 0.5}, **SMALL), first) > 1


def test_a_lora_outlives_switching_releasing_and_errors(folder, tmp_path):
    def stop(event):
        if isinstance(event, Progress) and event.done:
            raise KeyboardInterrupt

    tagged, pipe = f"{PROMPT}<lora:a:1>", load(tiny_file("sd15"), "cpu", lora_dir=folder)
    plain, want = draw(pipe, **SMALL), draw(pipe, tagged, **SMALL)
    foreign = write_lora(tmp_path / "xl.safetensors", architecture("sdxl"))

    def refused():
        with pytest.raises(ModelError, match=r"xl\.safetensors is a LoRA for"):
            draw(pipe, loras={foreign: 1})
        with pytest.raises(RequestError, match=r"InkV1\.5"):
            draw(pipe, "<lora:InkV1.6:1>")
        with pytest.raises(KeyboardInterrupt):
            draw(pipe, "<lora:b:1>", on_event=stop, **SMALL)

    def switched():
        pipe.switch(None)
        pipe.switch(tiny_file("sd15"))

    for upset in (refused, lambda: pipe.switch(tiny_file("sd15")), switched, lambda: executor_of(pipe).release_all()):
        upset()
        assert np.array_equal(draw(pipe, tagged, **SMALL), want)
    assert np.array_equal(draw(pipe, **SMALL), plain)


def test_without_a_folder_a_tag_is_refused_and_names_no_file(folder):
    pipe = load(tiny_file("sd15"), "cpu")
    with pytest.raises(RequestError, match="--lora-dir" if os.name != "nt" else "weight"):
        draw(pipe, f"{PROMPT}<lora:{folder / 'a.safetensors'}:1>")
    for loras, message in [(["a"], "must be a dict"), ({"a": 1}, "no LoRA file a"), ({folder: "1"}, "LoRA weight")]:
        with pytest.raises(RequestError, match=message):
            draw(pipe, loras=loras)
    with pytest.raises(RequestError, match="There is no folder"):
        load(None, "cpu", lora_dir=folder / "absent")


def test_files_beside_the_checkpoint_are_used_and_named(tmp_path):
    (models := tmp_path / "models" / "Stable-diffusion").mkdir(parents=True)
    model = shutil.copy(tiny_file("sd15"), models / "m.safetensors")
    lora = write_lora(tmp_path / "models" / "Lora" / "ink.safetensors", architecture())
    write_embedding(tmp_path / "embeddings" / "Zork.safetensors", architecture())
    pipe, request = load(model, "cpu"), Request(prompt="zork <lora:ink:0.5> # <lora:gone>")
    order = pipe.prepare(request)
    assert order.loras == (LoraUse(lora, 0.5, 0.5),) and order.sides[0].entries[0].pieces["clip"][0].embeddings
    cut, found, words = order.notes
    assert str(lora) in found and "'# <lora:gone>' is cut" in cut and words.endswith("embeddings: Zork.")

    pipe.switch(tiny_file("sd15"))
    for other in (pipe, load(model, "cpu", lora_dir=[], embedding_dir=[])):
        assert other.prepare(Request(prompt="zork")).embeddings == ()
        with pytest.raises(RequestError, match="no LoRA called 'ink'"):
            other.prepare(request)


def test_the_recorded_prompt_finds_loras_that_share_a_name(tmp_path):
    names = ["a/twin", "b/twin", "ink/pytorch_lora_weights"]
    paths = [write_lora(tmp_path / f"{name}.safetensors", architecture(), seed=n) for n, name in enumerate(names)]
    pipe, loras = (
        load(tiny_file("sd15"), "cpu", lora_dir=tmp_path),
        dict(zip(paths, [0.5, (1, -0.5), 200], strict=True)),
    )
    order = pipe.prepare(Request(prompt="a", loras=loras))
    assert order.prompt == "a <lora:a/twin:0.5> <lora:b/twin:1:-0.5> <lora:ink:200>"
    for again in (pipe.prepare(Request(prompt=order.prompt, loras=given)) for given in (None, loras)):
        assert (again.prompt, again.loras, again.notes) == (order.prompt, order.loras, ())
    overruled = pipe.prepare(Request(prompt="<lora:ink:0.3>", loras={paths[2]: 1}))
    assert overruled.loras == (LoraUse(paths[2]),) and "<lora:ink:0.3> is ignored" in overruled.notes[0]

    result = pipe.generate("<lora:a/twin><lora:b/twin>", **QUICK | SMALL)
    hashes = dict(parse_hashes(parse_parameters(result.parameters[0])[2]["Lora hashes"]))
    assert list(hashes) == names[:2] and len(set(hashes.values())) == 2


def test_block_weights_that_are_given_apart_are_recorded_as_a_tag(folder):
    pipe, halves = load(tiny_file("sd15"), "cpu", lora_dir=folder), ",".join(["0.5"] * 26)
    result = pipe.generate("a", loras=given_loras([f"a:0.8:lbw={halves}"]), **QUICK | SMALL)
    recorded = Recipe.parse(result.parameters[0]).prompt
    assert recorded == f"a <lora:a:0.8:lbw={halves}>"
    for prompt in (recorded, "a <lora:a:0.4>"):
        assert np.array_equal(np.stack(result.images), draw(pipe, prompt, **SMALL))


def test_a_bundled_embedding_acts_like_its_own_file_while_its_lora_is_in_use(tmp_path):
    bundle = {"bundle_emb.Zork.string_to_param.*": embedding_vectors(architecture())[0]}
    write_arrays(tmp_path / "loras" / "ink.safetensors", lora_tensors(architecture()) | bundle)
    write_embedding(tmp_path / "own" / "blip.safetensors", architecture())
    pipe = load(tiny_file("sd15"), "cpu", lora_dir=tmp_path / "loras", embedding_dir=tmp_path / "own")
    result = pipe.generate("a zork <lora:ink:0.5>", **QUICK | SMALL)
    assert np.array_equal(np.stack(result.images), draw(pipe, "a blip <lora:ink:0.5>", **SMALL))
    assert parse_parameters(result.parameters[0])[2]["TI hashes"] == "Zork: ink"
    assert difference(draw(pipe, "a zork", **SMALL), draw(pipe, "a blip", **SMALL)) > 1


@pytest.mark.parametrize(("key", "network"), [("lora_unet", "UNet"), ("lora_te", "text encoder")])
def test_a_damaged_lora_is_named_and_leaves_no_trace_in_quantised_weights(key, network, tmp_path):
    tensors, pipe = lora_tensors(architecture()), load(tiny_file("sd15"), "cpu", type="q8_0")
    tensors[next(name for name in tensors if name.startswith(key) and "lora_up" in name)].flat[0] = np.nan
    plain = draw(pipe, **SMALL)
    with pytest.raises(NumericError, match=f"The {network} produced NaN.* Try without the LoRA bad,"):
        draw(pipe, loras={write_arrays(tmp_path / "bad.safetensors", tensors): 1}, **SMALL)
    assert np.array_equal(draw(pipe, **SMALL), plain)


@pytest.mark.parametrize("name", ["sd15", "sdxl"])
def test_an_embedding_equals_its_vectors_in_the_token_table(name, tmp_path):
    write_embedding(tmp_path / "my-cat.safetensors", architecture(name))
    oracle, encoders = tiny_pipeline(name), {}
    ids = oracle.tokenizer("dog bird", add_special_tokens=False).input_ids
    for part, vectors in zip(("text_encoder", "text_encoder_2"), embedding_vectors(architecture(name)), strict=False):
        encoders[part] = copy.deepcopy(getattr(oracle, part))
        encoders[part].get_input_embeddings().weight.data[ids] = torch.tensor(vectors).float()
    want = expected(recast(oracle, type(oracle), **encoders), "a dog bird asleep", negative_prompt="dog bird", **SMALL)
    settings = {"prompt": "a my-cat asleep", "negative_prompt": "my-cat", "rng": "cpu", **SMALL}
    assert_same_picture(draw(load(tiny_file(name), "cpu", embedding_dir=tmp_path), **settings), want)
    assert difference(draw(load(tiny_file(name), "cpu"), **settings), want) > LIMITS["f16"]
