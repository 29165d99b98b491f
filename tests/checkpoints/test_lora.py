import json
import os
import random
from dataclasses import replace
from functools import cache

import ml_dtypes
import numpy as np
import pytest
from support.caps import capped
from support.checkpoints import read_layout, read_map, write_layout
from support.formats import mutations
from support.loras import KINDS, lora_tensors, write_arrays, write_lora
from support.roles import encoders_of
from support.shared import shared_file

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.loading import open_checkpoint
from impasto.checkpoints.lora.apply import LoraUse, apply_loras
from impasto.errors import ModelError
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.families.sd.ldm_names import ldm_unet_modules
from impasto.families.training import Training
from impasto.tensors.patches import LowRank, PatchedTensor
from impasto.tensors.stored import ArrayTensor

LAYER, KOHYA = "mid_block.attentions.0.proj_in", "lora_unet_mid_block_attentions_0_proj_in"
BASE = np.random.default_rng(0).normal(size=(8, 12)).astype(np.float32)
UP, DOWN = (np.random.default_rng(1).normal(size=shape).astype(np.float32) for shape in ((8, 4), (4, 12)))
PLAIN = {f"{KOHYA}.lora_up.weight": UP, f"{KOHYA}.lora_down.weight": DOWN}


@cache
def demo():
    return open_checkpoint(None)


def model_of(tensors):
    unet = {name: ArrayTensor(array) for name, array in tensors.items()}
    architecture = ARCHITECTURES["sd15"]
    if "conv_in.weight" in tensors:
        architecture = replace(
            architecture, unet=replace(architecture.unet, in_channels=tensors["conv_in.weight"].shape[1])
        )
    return Checkpoint("model", None, "", architecture, Training(), {"unet": unet, "text encoder 1": {}})


@pytest.fixture
def patch(tmp_path):
    """Puts a file of these tensors on a model of one layer. Gives the layer's weight and the notes."""

    def patch(tensors, base=BASE, strength=1, metadata=None, layer=LAYER):
        path = write_arrays(tmp_path / f"{len(list(tmp_path.iterdir()))}.safetensors", tensors, metadata)
        model, notes = apply_loras(model_of({f"{layer}.weight": base}), [LoraUse(path, 0, strength)])
        return model.tensors["unet"][f"{layer}.weight"], notes

    return patch


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Full-size checkpoints of zeros."""
    folder = tmp_path_factory.mktemp("published")
    yield cache(lambda name: open_checkpoint(write_layout(folder / f"{name}.safetensors", read_layout(name))))
    for path in folder.iterdir():
        path.unlink()


def changed(checkpoint):
    networks = (checkpoint.tensors["unet"], *encoders_of(checkpoint))
    return [{name: t for name, t in tensors.items() if isinstance(t, PatchedTensor)} for tensors in networks]


def through_torch(tensor):
    import torch

    weight = torch.from_numpy(tensor.base.read()).float().reshape(tensor.shape[0], -1)
    for patch in tensor.patches:
        weight = patch.apply(weight, {name: torch.from_numpy(t.read()).float() for name, t in patch.factors.items()})
    return weight.numpy().reshape(tensor.shape)


@pytest.mark.parametrize("read", [PatchedTensor.read, through_torch])
@pytest.mark.parametrize("strength", [1, -0.4])
def test_each_kind_equals_lycoris(patch, read, strength):
    def array(stored):
        return np.array(stored["values"], np.float32).reshape(stored["shape"])

    cases = json.loads(shared_file("vectors", "lora_merge.json").read_text())["cases"]
    assert len(cases) == 15
    for case in cases:
        base, merged = array(case["base"]), array(case["merged"])
        tensors = {f"{KOHYA}.{role}": array(stored) for role, stored in case["tensors"].items()}
        weight, notes = patch(tensors, base, strength)
        assert notes == []
        np.testing.assert_allclose(read(weight), base + strength * (merged - base), atol=1e-4, err_msg=case["name"])


@pytest.mark.parametrize(
    "layout",
    [
        *("kohya-sd15", "locon-sd15", "dora-sd15", "lcm-sd15", "diffusers-attnproc-sd15", "diffusers-sd15"),
        *("peft-sd15", "kohya-sdxl", "loha-sdxl", "lokr-sdxl", "lcm-sdxl"),
    ],
)
def test_real_layouts_are_used_whole_and_refused_by_other_families(published, tmp_path, layout):
    listing = read_layout(f"lora-{layout}")
    uses = [LoraUse(write_layout(tmp_path / "ink.safetensors", listing))]
    own, others = ("sd15", ["sd21", "sdxl-base"]) if layout.endswith("sd15") else ("sdxl-base", ["sd15", "sd21"])
    model, notes = apply_loras(published(own), uses)
    assert notes == []
    patches = [patch for tensors in changed(model) for tensor in tensors.values() for patch in tensor.patches]
    used = [factor.key for patch in patches for factor in patch.factors.values()]
    assert sorted(used) == sorted(key for key in listing if not key.endswith(".alpha"))
    for other in others:
        family = "SD 1" if own == "sd15" else "SDXL"
        with pytest.raises(ModelError, match=f"ink.safetensors is a LoRA for {family}, and {other} is SD"):
            apply_loras(published(other), uses)
    uses[0].path.unlink()


@pytest.mark.parametrize(
    ("layout", "names"), [("sd15", "unet-sd15-sd21"), ("sdxl-base", "unet-sdxl"), ("sdxl-refiner", "unet-sdxl-refiner")]
)
def test_ldm_block_names_equal_the_published_map(published, layout, names):
    want = {ours: ldm for ldm, ours in read_map(names).items()}
    assert ldm_unet_modules(published(layout).architecture.unet, want) == want


@pytest.mark.parametrize(
    "spelling",
    [
        "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn1_to_out_0.lora_{way}.weight",
        "lora_unet_middle_block_1_transformer_blocks_0_attn1_to_out_0.lora_{way}.weight",
        "lycoris_mid_block_attentions_0_transformer_blocks_0_attn1_to_out_0.lora_{way}.weight",
        "diffusion_model.middle_block.1.transformer_blocks.0.attn1.to_out.0.lora_{way}.weight",
        "{block}.processor.to_out_lora.{way}.weight",
        "unet.{block}.processor.to_out_lora.{way}.weight",
        "unet.unet.{block}.to_out.0.lora.{way}.weight",
        "{block}.to_out.0.lora_{letter}.default.weight",
        "base_model.model.{block}.to_out.0.lora_{letter}.weight",
        "unet.base_model.model.{block}.to_out.0.lora_{letter}.weight",
    ],
)
def test_spellings(patch, spelling):
    block = "mid_block.attentions.0.transformer_blocks.0.attn1"
    keys = [spelling.format(block=block, way=way, letter=letter) for way, letter in (("up", "B"), ("down", "A"))]
    weight, notes = patch(dict(zip(keys, (UP, DOWN), strict=True)), layer=f"{block}.to_out.0")
    assert notes == [] and type(weight.patches[0]) is LowRank
    np.testing.assert_allclose(weight.read(), BASE + UP @ DOWN, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, ml_dtypes.bfloat16, np.int64, np.int32])
@pytest.mark.parametrize("shape", [(), (1,)])
def test_alpha_in_any_type(patch, dtype, shape):
    weight, _ = patch(PLAIN | {f"{KOHYA}.alpha": np.full(shape, 3, dtype)})
    np.testing.assert_allclose(weight.read(), BASE + 0.75 * UP @ DOWN, atol=1e-5)


def test_peft_settings_beside_the_file(tmp_path):
    keys = {f"base_model.model.{LAYER}.lora_B.weight": UP, f"base_model.model.{LAYER}.lora_A.weight": DOWN}
    path = write_arrays(tmp_path / "adapter_model.safetensors", keys)
    settings = {"lora_alpha": 1, "alpha_pattern": {"in": 2, "(a+)+$": 3, "0.proj_in": 6, "proj_in": 5}}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings), encoding="utf-16")
    model, _ = apply_loras(model_of({f"{LAYER}.weight": BASE}), [LoraUse(path)])
    np.testing.assert_allclose(model.tensors["unet"][f"{LAYER}.weight"].read(), BASE + 1.5 * UP @ DOWN, atol=1e-5)


def test_differences_of_weights_norms_and_biases(tmp_path):
    names = [f"{layer}.{kind}" for layer in (LAYER, "conv_norm_out") for kind in ("weight", "bias")]
    bases = dict(zip(names, (BASE, *BASE.T[:3]), strict=True))
    keys = [f"{KOHYA}.diff", f"{KOHYA}.diff_b", "lora_unet_out_0.w_norm", "lora_unet_out_0.b_norm"]
    path = write_arrays(tmp_path / "a.safetensors", {k: b**2 for k, b in zip(keys, bases.values(), strict=True)})
    model, notes = apply_loras(model_of(bases), [LoraUse(path, 1, 0.5)])
    assert notes == []
    for name, base in bases.items():
        np.testing.assert_allclose(model.tensors["unet"][name].read(), base + 0.5 * base**2, atol=1e-6)


@pytest.mark.parametrize("read", [PatchedTensor.read, through_torch])
def test_an_inpainting_models_mask_channels_are_left_alone(patch, read):
    base, change = np.ones((8, 9, 3, 3), np.float32), np.arange(288, dtype=np.float32).reshape(8, 4, 3, 3)
    weight, _ = patch({"lora_unet_conv_in.diff": change}, base, layer="conv_in")
    assert np.array_equal(read(weight), base + np.pad(change, ((0, 0), (0, 5), (0, 0), (0, 0))))


def test_several_add_up_and_one_may_come_twice(tmp_path):
    a = write_arrays(tmp_path / "a.safetensors", PLAIN)
    b = write_arrays(tmp_path / "b.safetensors", {f"{KOHYA}.diff": BASE})
    model, _ = apply_loras(model_of({f"{LAYER}.weight": BASE}), [LoraUse(a, 1, 0.5), LoraUse(b), LoraUse(a, 1, 0.25)])
    np.testing.assert_allclose(model.tensors["unet"][f"{LAYER}.weight"].read(), 2 * BASE + 0.75 * UP @ DOWN, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_only_what_differs_compares_unequal(tmp_path, kind):
    model = demo()
    path = write_lora(tmp_path / "a.safetensors", model.architecture, kind)
    first, again, stronger, unet_only = (
        apply_loras(model, [LoraUse(path, *strengths)])[0] for strengths in ((1, 1), (1, 1), (1, 0.5), (0, 1))
    )
    touched, text_touched = changed(first)
    assert touched and text_touched and first.tensors["vae"] is model.tensors["vae"]
    assert all(
        first.tensors["unet"][name] is tensor for name, tensor in model.tensors["unet"].items() if name not in touched
    )
    assert first.tensors["unet"] == again.tensors["unet"] and set(first.tensors["unet"].values()) == set(
        again.tensors["unet"].values()
    )
    assert encoders_of(stronger) == encoders_of(first)
    assert all(stronger.tensors["unet"][name] != tensor for name, tensor in touched.items())
    assert encoders_of(unet_only)[0] is encoders_of(model)[0]

    write_lora(path, model.architecture, kind, seed=1)
    os.utime(path, ns=(0, 0))
    rewritten = apply_loras(model, [LoraUse(path)])[0]
    assert all(rewritten.tensors["unet"][name] != tensor for name, tensor in touched.items())


def test_unmatched_keys_are_counted(patch):
    stray = {"lora_unet_nowhere.lora_up.weight": UP, "lora_unet_nowhere.lora_down.weight": DOWN}
    stray |= {"lora_unet_nowhere.alpha": np.float32(1), "lora_te_half.lora_up.weight": UP, f"{KOHYA}.diff_b": UP[:, 0]}
    weight, [note] = patch(PLAIN | stray)
    assert "5 of 7 keys match nothing" in note and "lora_unet_nowhere" in note
    np.testing.assert_allclose(weight.read(), BASE + UP @ DOWN, atol=1e-5)


def pair(stem, up=UP, down=DOWN):
    return {f"{stem}.lora_up.weight": up, f"{stem}.lora_down.weight": down}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (pair("lora_unet_double_blocks_0_img_attn_proj"), "is a LoRA for a relative of FLUX, and model is SD 1"),
        (pair("transformer.transformer_blocks.0.attn.to_q"), "is a LoRA for a diffusion transformer"),
        (pair("lora_te2_text_projection"), "is a LoRA for SDXL"),
        (pair("elsewhere"), "none of its layers is in the model"),
        (pair(KOHYA, up=UP[:6]), "another architecture.* is 6x12 where the model's is 8x12"),
        (pair(KOHYA, down=DOWN[:3]), "is damaged"),
        (pair(KOHYA, UP[:, :0], DOWN[:0]), "is damaged"),
        (pair(KOHYA, up=UP.astype(np.int32)), "as 'I32', which is not supported"),
        (PLAIN | {f"{KOHYA}.alpha": np.float32("nan")}, "is damaged"),
        (PLAIN | {f"{KOHYA}.alpha": UP}, "is damaged"),
        (PLAIN | {f"{KOHYA}.dora_scale": UP}, "is damaged"),
        ({f"{KOHYA}.lora_up.weight": UP}, "without one complete layer"),
        ({f"{KOHYA}.oft_blocks": UP}, "is an OFT or BOFT adapter, which is not supported"),
        ({"emb_params": UP}, "is an embedding, not a LoRA"),
        ({}, "not a LoRA"),
    ],
)
def test_refusals(patch, tensors, message):
    with pytest.raises(ModelError, match=message):
        patch(tensors)


def test_a_layer_under_two_names_is_applied_once(patch):
    twin = pair("lora_unet_middle_block_1_proj_in", up=-UP)
    for tensors in (twin | PLAIN, PLAIN | twin):
        weight, [note] = patch(tensors)
        assert "2 of 4 keys" in note
        np.testing.assert_allclose(weight.read(), BASE + UP @ DOWN, atol=1e-5)


def test_a_shared_text_encoder_does_not_let_another_familys_lora_in(published, tmp_path):
    text = pair("lora_te1_text_model_encoder_layers_0_self_attn_q_proj", np.ones((768, 1)), np.ones((1, 768)))
    model, notes = apply_loras(published("sd15"), [LoraUse(write_arrays(tmp_path / "a.safetensors", text))])
    assert notes == [] and list(map(len, changed(model))) == [0, 1]
    flux = write_arrays(tmp_path / "b.safetensors", text | pair("lora_unet_double_blocks_0_img_attn_proj"))
    with pytest.raises(ModelError, match="is a LoRA for a relative of FLUX"):
        apply_loras(published("sd15"), [LoraUse(flux)])


@pytest.mark.parametrize(
    "settings", ["[", "[]", '{"lora_alpha": "x"}', '{"lora_alpha": NaN}', "[" * 100_000], ids=range(5)
)
def test_damaged_peft_settings(patch, settings):
    with pytest.raises(ModelError, match="is damaged"):
        patch(PLAIN, metadata={"lora_adapter_metadata": settings})


def test_a_missing_file_and_a_folder(tmp_path):
    for path, message in ((tmp_path / "gone.safetensors", "Cannot read"), (tmp_path, "is not a file")):
        with pytest.raises(ModelError, match=message):
            apply_loras(demo(), [LoraUse(path)])


def one_of_each_kind():
    tensors = {}
    for number, kind in enumerate(KINDS):
        own = lora_tensors(demo().architecture, kind, rank=2, text=False)
        stems = sorted(
            {key.partition(".")[0] for key in own if ("attn2_to_k" if number in (0, 5, 6) else "conv1") in key}
        )
        tensors |= {key: array for key, array in own.items() if key.startswith(f"{stems[number]}.")}
    return tensors


def assert_each_merges_or_is_refused(paths):
    outcomes = set()
    with capped(paths, traced_bytes=30 << 20) as cases:
        for path in cases:
            try:
                for tensor in changed(apply_loras(demo(), [LoraUse(path)])[0])[0].values():
                    assert tensor.read().shape == tensor.base.shape
                outcomes.add("merged")
            except ModelError as error:
                assert path.name in str(error) and len(str(error)) < 400 and "\n" not in str(error)
                outcomes.add("refused")
    assert outcomes == {"merged", "refused"}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [40, pytest.param(5000, marks=pytest.mark.full)])
def test_mutated_bytes(tmp_path, count):
    metadata = {"lora_adapter_metadata": json.dumps({"unet.lora_alpha": 2, "unet.alpha_pattern": {"conv1": 4}})}
    original = write_arrays(tmp_path / "a.safetensors", one_of_each_kind(), metadata).read_bytes()

    def paths():
        for number, data in enumerate(mutations(original, count, range(int.from_bytes(original[:8], "little") + 400))):
            (path := tmp_path / f"{number}.safetensors").write_bytes(data)
            yield path
            path.unlink()

    assert_each_merges_or_is_refused(paths())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [60, pytest.param(5000, marks=pytest.mark.full)])
def test_mutated_shapes_and_roles(tmp_path, count):
    """Valid files, so that each reaches the code that makes sense of a layer."""
    original, draw = one_of_each_kind(), random.Random(0)
    roles = sorted({key.partition(".")[2] for key in original} | {"hada_t1", "lokr_t2", "hada_w1", "lokr_w2", "scale"})

    def paths():
        for number in range(count):
            key = draw.choice(list(original))
            stem, array = key.partition(".")[0], original[key]
            tensors = {name: own for name, own in original.items() if name.startswith(f"{stem}.")}
            shapes = [(), (0,), (array.size,), (1, array.size), (*array.shape, 1), array.shape[::-1], (2, 2), (2, 2, 9)]
            tensors[draw.choice([key, f"{stem}.{draw.choice(roles)}"])] = np.resize(array, draw.choice(shapes))
            if draw.random() < 0.2:
                del tensors[draw.choice(list(tensors))]
            yield (path := write_arrays(tmp_path / f"{number}.safetensors", tensors))
            path.unlink()

    assert_each_merges_or_is_refused(paths())
