"""Whole jobs of transformers on quantised files and with tiny decoders, and the memory that they hold."""

import json
import re
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from PIL import Image
from support.internals import setup_of
from support.pipelines import PROMPT, Watch, assert_same_picture, blots, difference, load
from support.transformer_loras import kohya, matrices, own_state
from support.transformers import FAMILIES, part_files, save, small_file, taef, tiny_autoencoder_file

from impasto import Preview
from impasto.cli.main import main
from impasto.engines.profile import parse_profile
from impasto.engines.store import EngineStore
from impasto.families.latents import LatentFormat
from impasto.pipeline.builds.queue import BuildRequest, build_all
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.png_text.compare import differences
from impasto.pipeline.png_text.recipe import Recipe
from impasto.pipeline.png_text.restore import restore
from impasto.pipeline.request import Request
from impasto.reports.dry_run import dry_run
from impasto.reports.memory import report_memory

JOB = {"width": 48, "height": 32, "steps": 2, "cfg_scale": 1, "seed": 7}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def fp8(weight):
    codes = (weight / (scale := weight.abs().max() / 448)).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


def convrot(weight):
    small = (torch.ones(4, 4) - 2 * torch.eye(4).flip(0)) / 2

    def rotated(matrix):
        return (matrix.reshape(-1, 16) @ torch.kron(small, small)).reshape(matrix.shape)

    scale = rotated(weight).abs().amax(1, keepdim=True) / 127
    codes = (rotated(weight) / scale).round()
    text = json.dumps({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 16})
    marker = torch.tensor(list(text.encode()), dtype=torch.uint8)
    return {"weight": codes.to(torch.int8), "weight_scale": scale, "comfy_quant": marker}, rotated(codes * scale)


def nvfp4(weight):
    """In ComfyUI's order."""
    rows, groups, second = len(weight), weight.reshape(len(weight), -1, 16), weight.abs().max() / (6 * 448)
    scales = (groups.abs().amax(2, keepdim=True) / (6 * second)).to(torch.float8_e4m3fn)
    steps = (groups.abs()[..., None] / (scales.float() * second)[..., None] - E2M1).abs().argmin(3)
    codes = (steps + 8 * (groups < 0)).to(torch.uint8).reshape(rows, -1)
    padded = torch.nn.functional.pad(scales[..., 0].view(torch.uint8), (0, -groups.shape[1] % 4, 0, -rows % 128))
    tiled = padded.reshape(-1, 4, 32, padded.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).reshape(padded.shape)
    marker = torch.tensor(list(b'{"format": "nvfp4"}'), dtype=torch.uint8)
    parts = {"weight": codes[:, ::2] << 4 | codes[:, 1::2], "weight_scale": tiled.view(torch.float8_e4m3fn)}
    wide = (E2M1[steps] * groups.sign() * scales.float() * second).reshape(weight.shape)
    return parts | {"weight_scale_2": second, "comfy_quant": marker}, wide


def is_layer(key, tensor, block):
    return key.endswith(".weight") and tensor.ndim == 2 and not tensor.shape[1] % block and "position" not in key


def write_scaled(tensors, path, encode):
    """Writes the quantised file, and gives the values that it stands for."""
    stored, wide = dict(tensors), dict(tensors)
    for key in (key for key, tensor in tensors.items() if is_layer(key, tensor, 16)):
        parts, wide[key] = encode(tensors[key])
        stored |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
    save(stored, path.with_suffix(".safetensors"))
    return wide


def write_gguf(tensors, path, _):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer, wide, kind = gguf.GGUFWriter(path.with_suffix(".gguf"), "flux"), {}, gguf.GGMLQuantizationType
    for key, tensor in tensors.items():
        stored = kind.Q4_0 if is_layer(key, tensor, 32) else kind.F32
        writer.add_tensor(key, data := gguf.quantize(tensor.numpy(), stored), raw_dtype=stored)
        wide[key] = torch.tensor(gguf.dequantize(data, stored))
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    return wide


def draw(model, **options):
    with load(model, "cpu", **options) as pipe:
        return np.stack(pipe.generate(PROMPT, **JOB).images)


QUANTISED = [("flux1", fp8), ("z-image", convrot), ("flux2", nvfp4), ("flux2", None)]


def write_both(name, encode, folder):
    """The model quantised in the folder "small", and with those values as floats in "wide"."""
    for place, tensors in part_files(name).items():
        if place.startswith("vae/"):
            save(tensors, folder / "small" / f"{place}.safetensors")
        else:
            tensors = (write_scaled if encode else write_gguf)(tensors, folder / "small" / place, encode)
        save(tensors, folder / "wide" / f"{place}.safetensors")


@pytest.mark.parametrize(("name", "encode"), QUANTISED)
def test_quantised_denoisers_and_encoders_draw_what_their_widened_weights_do(name, encode, tmp_path):
    write_both(name, encode, tmp_path)
    want = draw(name, models=tmp_path / "wide")
    assert_same_picture(draw(name, models=tmp_path / "small", precision="f32"), want, "f32" if encode else "f16")
    assert_same_picture(draw(name, models=tmp_path / "small"), want, "f16")
    assert difference(want, draw(small_file(name))) > 0.1


@pytest.fixture(params=[pytest.param("emulated", marks=pytest.mark.full), pytest.param("card", marks=pytest.mark.gpu)])
def _card(request, monkeypatch):
    if request.param == "emulated":
        from support.emulation import emulated_card

        monkeypatch.setattr("impasto.pipeline.devices.open_backend", lambda *_, **__: emulated_card(monkeypatch))


@pytest.mark.usefixtures("_card")
@pytest.mark.parametrize(("name", "encode"), QUANTISED[1::2])
def test_a_card_keeps_the_files_quantised_with_a_lora_too(name, encode, tmp_path):
    write_both(name, encode, tmp_path)
    lora = save(kohya(matrices(own_state(name), "attn|attention|linear")), tmp_path / "ink.safetensors")
    jobs = [JOB | {"rng": "cpu"}, JOB | {"rng": "cpu", "loras": {lora: 1}}]
    with load(name, "cuda", models=tmp_path / "wide", precision="f32") as pipe:
        wanted = [np.stack(pipe.generate(PROMPT, **job).images) for job in jobs]
    assert difference(*wanted) > 1
    for precision in ("f32", "bf16"):
        with load(name, "cuda", models=tmp_path / "small", precision=precision) as pipe:
            own, watch = setup_of(pipe), Watch(pipe)
            usage = report_memory(dry_run(own, Request(prompt=PROMPT, **jobs[0]))).usage
            for job, want in zip(jobs, wanted, strict=True):
                result = pipe.generate(PROMPT, **job)
                assert not [note for note in result.notes if note.startswith("Kernel")]
                assert_same_picture(np.stack(result.images), want, precision)
                assert job is jobs[1] or watch.held_bytes == usage.weights_bytes + usage.arena_bytes
            watch.take()
            pipe.generate(PROMPT, **jobs[1] | {"loras": {lora: 0.5}})
            assert watch.take() == []
    with load(name, "cuda", models=tmp_path / "wide", precision="bf16") as pipe:
        floats = report_memory(dry_run(setup_of(pipe), Request(prompt=PROMPT, **jobs[0]))).usage
    assert usage.weights_bytes < 0.9 * floats.weights_bytes  # the VAE is most of them


def test_the_products_that_a_file_puts_in_8_bits_are_told_of_and_tuned(monkeypatch, tmp_path):
    from support.cards import InterpretedBackend

    write_both("flux2", fp8, tmp_path)
    backend, model = InterpretedBackend(hopper=True), tmp_path / "small/diffusion_models/flux2.safetensors"
    backend.card, backend.compile = replace(backend.card, nvrtc=True), lambda work, precision: None
    backend.measure = lambda op, kernels, precision: {name: 1 / (1 + n) for n, name in enumerate(kernels)}
    monkeypatch.setattr("impasto.pipeline.devices.open_backend", lambda *_, **__: backend)
    request, options = BuildRequest(model, (parse_profile("size=64"),)), DeviceOptions("cuda")
    assert not build_all([request], options, EngineStore(), lambda event: None).failures
    job = dry_run(ModelOnDevice.open(Model.named(model), options), Request(width=64, height=64))
    assert "The file's FP8 weights are multiplied in FP8, as it intends." in job.notes
    calls = [call for call in job.setup.executor().plan(job.layout.sampling[0]).step_calls if "fp8" in call.op.options]
    assert any(call.kernel != backend.kernels(call.op, "bf16")[0] for call in calls)


@pytest.mark.parametrize(
    ("encode", "kind", "title"), [(fp8, "fp8", "FP8"), pytest.param(convrot, "int8", "int8", marks=pytest.mark.full)]
)
def test_a_picture_records_its_8_bit_products_and_a_lora_that_ends_them_is_told_of(
    encode, kind, title, monkeypatch, tmp_path
):
    from support.cards import IdleBackend

    write_both("flux2", encode, tmp_path)
    own = matrices(own_state("flux2"), "")
    loras = {save(kohya(own), tmp_path / "ink.safetensors"): 1}
    monkeypatch.setattr("impasto.pipeline.devices.open_backend", lambda *_, **__: IdleBackend())

    def told(precision, **settings):
        with load("flux2", "cuda", models=tmp_path / "small", precision=precision) as pipe:
            result = pipe.generate(PROMPT, **JOB | {"steps": 1} | settings)
        recipe = Recipe.parse(result.parameters[0])
        return recipe, recipe.fields.get("8-bit products"), [note for note in result.notes if "a LoRA changes" in note]

    (plain, *said), (widened, products, [note]) = told("auto"), told("auto", loras=loras)
    assert said == [kind, []] and plain.fields["Precision"] == "bf16"
    assert products is None and note.startswith(f"The {title} layers") and note.endswith(f"pass --precision {kind}.")
    assert told(kind, loras=loras)[1:] == (None, [])
    assert restore(plain, {}, lambda *_: tmp_path).note is None and not list(differences(plain, plain))
    assert f"multiplied in {kind}, and this one without" in "".join(differences(plain, widened))
    assert f"multiplied in {kind} here" in "".join(differences(widened, plain))


@pytest.mark.gpu
@pytest.mark.parametrize(("encode", "kind"), [(fp8, "fp8"), (convrot, "int8")])
def test_a_picture_that_was_multiplied_in_8_bits_repeats(encode, kind, tmp_path, monkeypatch, capsys):
    write_both("flux2", encode, tmp_path)
    monkeypatch.chdir(tmp_path)
    command = ["generate", "--models", "small", "--device", "cuda"]
    assert main([*command, PROMPT, "-m", "flux2", "-W", "64", "-H", "64", "--steps", "2", "-o", "old.png"]) == 0
    assert main([*command, "--from", "old.png", "-o", "new.png"]) == 0
    with Image.open("old.png") as old, Image.open("new.png") as new:
        assert f"8-bit products: {kind}," in old.info["parameters"]
        assert np.array_equal(old, new) and old.info["parameters"] == new.info["parameters"]
    assert not re.search("was made|Not repeated|takes over", capsys.readouterr().err)


@pytest.mark.parametrize(("name", "channels"), [("z-image", 16), ("flux2", 32)])
def test_tiny_decoders_take_the_latent_as_the_denoiser_leaves_it(name, channels, monkeypatch):
    latents, to_vae, events = [], LatentFormat.to_vae, []
    monkeypatch.setattr(LatentFormat, "to_vae", lambda self, x, upload: to_vae(self, latents.append(x) or x))
    with load(small_file(name), "cpu") as pipe:
        pipe.generate(PROMPT, **JOB, preview_every=1, on_event=events.append)
        tiny = dict.fromkeys(("taesd", "previewer"), tiny_autoencoder_file(channels))
        (got,) = pipe.generate(PROMPT, **JOB, **tiny, on_event=events.append).images
    latent = torch.tensor(latents[0]).reshape(1, 4, 6, channels).permute(0, 3, 1, 2)
    with torch.no_grad():
        want = (taef(channels).decode(latent).sample[0].permute(1, 2, 0).numpy().clip(-1, 1) + 1) * 127.5
    assert difference(np.asarray(got), want) < 0.5
    previews = [event.image for event in events if isinstance(event, Preview)]
    assert {image.size for image in previews} == {(6, 4), (48, 32)}


@pytest.mark.parametrize("name", FAMILIES)
def test_memory_says_what_the_job_holds(name):
    job = JOB | {"cfg_scale": 2} | ({"reference": [blots(32, 48)]} if name == "flux2" else {})
    with load(small_file(name), "cpu") as pipe:
        own, watch = setup_of(pipe), Watch(pipe)
        setup = ModelOnDevice.open(Model.named(small_file(name)), own.options, own.backend)
        usage = report_memory(dry_run(setup, Request(prompt=PROMPT * 9, **job))).usage
        pipe.generate(PROMPT * 9, **job)
        assert watch.held_bytes == usage.weights_bytes + usage.arena_bytes
