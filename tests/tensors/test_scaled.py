"""Scaled FP8, int8 and NVFP4 files from small encoders, which work element by element and share nothing with ours."""

import json

import numpy as np
import pytest
import torch
from support.checkpoints import read_layout, single_file_tensors, tiny_pipeline, write_tensors
from support.internals import set_constants
from support.layouts import opened_layout

import impasto
from impasto.errors import ModelError
from impasto.families.common.folders import folder_tensors
from impasto.reports.describe import describe
from impasto.tensors.files.readers import open_file
from impasto.tensors.files.scaled import read_codes

ROWS, COLUMNS = 140, 512
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def draws(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def marker(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def fp8(dtype=E4M3, name="weight_scale", shape=(), size=1e-3):
    codes, scale = (draws(ROWS, COLUMNS) * 100).clamp(-448, 448).to(dtype), (draws(*shape).abs() + 1) * size
    return {"weight": codes, name: scale}, codes.double() * scale.double()


def int8(group=0, shape=(ROWS, 1), **fields):
    codes, scale = (draws(ROWS, COLUMNS) * 40).clamp(-127, 127).to(torch.int8), draws(*shape).abs() / 1000
    want = codes.double()
    if group:
        # Each pair of base-4 digits on the anti-diagonal flips the sign.
        places = np.arange(group)
        flips = sum(places[:, None] // 4**n % 4 + places // 4**n % 4 == 3 for n in range(6))
        want = (want.reshape(-1, group) @ torch.tensor((-1.0) ** flips / group**0.5)).reshape(ROWS, COLUMNS)
        fields = fields or {"convrot": True, "convrot_groupsize": group}
    parts = {"weight": codes, "weight_scale": scale, "comfy_quant": marker(format="int8_tensorwise", **fields)}
    return parts, want * scale.double()


def nvfp4(comfy, columns=COLUMNS):
    codes = np.random.default_rng(0).integers(16, size=(ROWS, columns), dtype=np.uint8)
    scales, second = (draws(ROWS, columns // 16).abs() * 90).to(E4M3), torch.tensor(3e-5)
    values = torch.tensor(np.take(E2M1, codes & 7) * np.where(codes & 8, -1, 1))
    want = values * scales.double().repeat_interleave(16, 1) * second.double()
    even, odd = torch.tensor(codes[:, ::2]), torch.tensor(codes[:, 1::2])
    if not comfy:
        return {"weight": odd << 4 | even, "weight_scale": scales, "weight_scale_2": second}, want
    across = -(-columns // 64)
    tiled = np.zeros(256 * across * 4, np.uint8)
    for (r, c), code in np.ndenumerate(scales.view(torch.uint8).numpy()):
        tiled[(r // 128 * across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = code
    parts = {"weight": even << 4 | odd, "weight_scale": torch.tensor(tiled).view(E4M3).reshape(256, -1)}
    return parts | {"weight_scale_2": second, "comfy_quant": marker(format="nvfp4")}, want


def edited(layer, drop=(), **changes):
    return {key: tensor for key, tensor in layer[0].items() if key not in drop} | changes, layer[1]


def header(name, **fields):
    return {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": {name: fields}})}


@pytest.fixture
def opened(tmp_path):
    def opened(parts, metadata=None, **others):
        tensors = {f"net.a.{key}": tensor for key, tensor in parts.items()} | others
        return open_file(write_tensors(tmp_path / "m.safetensors", tensors, metadata)).tensors

    return opened


FORMATS = {
    "old fp8": (edited(fp8(name="scale_weight", shape=(1,)), scale_input=torch.tensor(1.0)), None),
    "new fp8": (edited(fp8(), input_scale=torch.tensor(0.1)), header("a", format="float8_e4m3fn")),
    "e5m2": (edited(fp8(E5M2), comfy_quant=marker(format="float8_e5m2")), None),
    "fp8 as bytes": (
        edited(fp8(), weight=fp8()[0]["weight"].view(torch.uint8)),
        header("model.net.a", format="float8_e4m3fn"),
    ),
    "fp8 by row": (fp8(shape=(ROWS, 1)), None),
    "fp8 beyond float16": (fp8(size=1e3), None),
    "fp8 below float16": (fp8(size=1e-10), None),
    "spared layer": (fp8(torch.bfloat16, "scale_weight"), None),
    "int8": (edited(int8(shape=()), ["comfy_quant"]), None),
    "int8 by row": (int8(), None),
    "convrot": (int8(256), None),
    "convrot by default": (int8(256, convrot=True), None),
    "convrot 64": (int8(64, params={"convrot": True, "convrot_groupsize": 64}), None),
    "convrot 4": (edited(int8(4), ["comfy_quant"]), header("net.a", convrot=True, convrot_groupsize=4)),
    "comfy nvfp4": (nvfp4(True), None),
    "comfy nvfp4 with padded scales": (nvfp4(True, 528), {"quantization": "nvfp4"}),
    "modelopt nvfp4": (nvfp4(False), {"quantization": "nvfp4"}),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_whole_and_cut(opened, monkeypatch, name):
    set_constants(monkeypatch, elements_converted_at_once=30_001)  # so that pieces end inside rows
    (parts, want), metadata = FORMATS[name]
    ((key, tensor),) = opened(parts, metadata).items()
    want = want.float().numpy()
    assert (key, tensor.shape, tensor.dtype.itemsize) == ("net.a.weight", want.shape, 2)
    assert np.abs(tensor.read().astype("f4") - want).max() <= np.abs(want).max() / 256
    swapped, rows = np.roll(want, ROWS // 2, 0), np.array([[139, 0], [77, 0]])
    cuts = [
        (tensor, want),
        *zip(tensor.split([3, 130, 7]), np.split(want, [3, 133]), strict=True),
        (tensor.columns(100, 301).rows(9, 139), want[9:139, 100:301]),
        (tensor.swapped_halves(), swapped),
        (tensor.swapped_halves().columns(256, 512), swapped[:, 256:512]),
        (tensor.swapped_halves().rows(70, 75), swapped[70:75]),
    ]
    for cut, part in cuts:
        np.testing.assert_array_equal(cut.exact().read(), part)
        np.testing.assert_array_equal(cut.read().astype("f4"), part.astype(tensor.dtype).astype("f4"))
    np.testing.assert_array_equal(tensor.read_rows(rows), want[rows])


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_long_runs_of_plain_and_scaled_fp8(opened, dtype):
    codes = torch.tensor(np.random.default_rng(0).integers(256, size=(600, 512), dtype=np.uint8)).view(dtype)
    tensors = opened({"weight": codes, "weight_scale": torch.tensor(0.3)}, plain=codes.clone())
    np.testing.assert_array_equal(tensors["plain"].read(), codes.half())
    np.testing.assert_array_equal(tensors["net.a.weight"].exact().read(), codes.float() * 0.3)


def test_codes_and_scales_follow_a_cut(opened):
    def stored(parts):
        return read_codes(opened(parts)["net.a.weight"].columns(256, 512).swapped_halves())

    parts, _ = int8(256)
    codes, scales = stored(parts)
    assert np.array_equal(codes.view(np.int8), parts["weight"][:, 256:].roll(70, 0))
    assert np.array_equal(scales, parts["weight_scale"].roll(70, 0))
    codes, scales = stored(nvfp4(True)[0])
    assert np.array_equal(codes, nvfp4(True)[0]["weight"][:, 128:].roll(70, 0))
    assert np.array_equal(scales, nvfp4(False)[0]["weight_scale"].float()[:, 16:].roll(70, 0) * 3e-5)


def test_markers_that_forbid_8_bit_products(opened):
    def forbids(parts, **others):
        (tensor,) = opened(parts, **others).values()
        return tensor.quantisation.full_precision

    assert not forbids(fp8()[0], **{"net.scaled_fp8": torch.zeros(0), "other.scaled_fp8": torch.zeros(2)})
    assert forbids(fp8()[0], **{"net.scaled_fp8": torch.zeros(2)})
    assert forbids(int8(full_precision_matrix_mult=True)[0])


ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("layer", "metadata", "message"),
    [
        (edited(fp8(), ["weight"]), None, "weight_scale' belongs to no weight"),
        (edited(int8(), ["weight_scale"]), None, "lacks its scale"),
        (edited(fp8(), ["weight_scale"]), header("a", format="float8_e4m3fn"), "lacks its scale"),
        (fp8(), header("b", format="float8_e4m3fn"), "'b' is declared in the header"),
        (edited(fp8(), scale_weight=ONE), None, "second scale"),
        (edited(fp8(), weight_scale_2=ONE), None, "only NVFP4 has"),
        (edited(fp8(), weight_scale=torch.ones(2, 4)), None, "not one number"),
        (edited(fp8(), weight_scale=torch.ones(1, ROWS)), None, "not one number"),
        (edited(fp8(), comfy_quant=marker(format="int8_tensorwise")), None, "does not suit its type"),
        (edited(fp8(), comfy_quant=marker(format="float8_e4m3fn", convrot=True)), None, "rotation"),
        (edited(fp8(), comfy_quant=torch.zeros(4, dtype=torch.uint8)), None, "not a JSON object"),
        (edited(int8(), ["comfy_quant"]), None, "whether it is rotated"),
        (int8(zero_point=3), None, "unknown field 'zero_point'"),
        (int8(convrot=True, convrot_groupsize=128), None, "rotation"),
        (nvfp4(False), None, "does not declare their format or order"),
        (edited(nvfp4(True), ["weight_scale_2"]), None, "weight_scale_2"),
        (edited(nvfp4(False), comfy_quant=marker(format="nvfp4")), None, "for each 16 inputs"),
        (edited(fp8(), comfy_quant=marker(format="mxfp8")), None, "mxfp8"),
        (edited(fp8(), weight_scale=torch.ones(ROWS, 16, dtype=torch.uint8)), None, "mxfp8"),
        (edited(fp8(), comfy_quant=marker(format="asym_w4a8_int8")), None, "w4a8"),
        (edited(fp8(), pre_quant_scale=ONE), None, "AWQ"),
        (({"qweight": ONE, "wscales": ONE.clone()}, None), None, "Nunchaku"),
        (({"weight": ONE, "weight.absmax": ONE.clone()}, None), None, "NF4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_understood_is_refused_and_described(opened, tmp_path, layer, metadata, message):
    with pytest.raises(ModelError, match=f"^m.safetensors .*{message}") as error:
        opened(layer[0], metadata)
    assert describe(tmp_path / "m.safetensors")["notes"] == [str(error.value)]


def test_a_header_that_outlived_its_quantisation_is_passed_over(opened):
    assert list(opened({"weight": draws(2, 2)}, header("a", format="nvfp4"))) == ["net.a.weight"]


def test_a_scale_in_another_shard(tmp_path):
    parts, want = fp8()
    for number, (key, tensor) in enumerate(parts.items()):
        write_tensors(tmp_path / f"model-0000{number + 1}-of-00002.safetensors", {f"a.{key}": tensor})
    (tensor,) = folder_tensors(tmp_path).values()
    assert np.array_equal(tensor.exact().read(), want.float())


def test_precision_f32_draws_from_the_exact_values(tmp_path):
    stored = single_file_tensors(tiny_pipeline("sd15"))
    widened = dict(stored)
    for key, tensor in widened.items():
        if tensor.ndim == 2:
            scale = tensor.float().abs().max() / 448
            stored[key], stored[f"{key}_scale"] = (tensor / scale).to(E4M3), scale
            widened[key] = stored[key].float() * scale

    def picture(tensors):
        with impasto.Pipeline.load(write_tensors(tmp_path / "m.safetensors", tensors), precision="f32") as pipe:
            return np.asarray(pipe.generate("a cat", width=64, height=64, steps=1, seed=0).images[0])

    assert np.array_equal(picture(stored), picture(widened))


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("flux1-dev-fp8-scaled", "flux1-dev"),
        ("flux2-klein-4b-fp8", "flux2-klein-4b"),
        ("z-image-fp8-scaled", "z-image"),
        ("flux3-klein-nvfp4", "flux3-klein"),
        ("krea2-int8-convrot", "krea2"),
        ("qwen-image-2.1-int8-convrot", "qwen-image-2.1"),
        ("t5xxl-fp8-scaled", "t5xxl"),
        ("gguf-comfy-flux1-q6_k", "flux1-dev"),
        ("gguf-sdcpp-z-image-q4_k", "z-image"),
    ],
)
def test_published_files_have_the_keys_and_shapes_of_plain_ones(tmp_path, name, plain):
    file = opened_layout(name, tmp_path)
    file.path.unlink()
    assert all(tensor.is_readable for tensor in file.tensors.values())
    shapes = {key.removeprefix("model.diffusion_model."): tensor.shape for key, tensor in file.tensors.items()}
    assert shapes == {
        key.removeprefix("model.diffusion_model."): shape for key, (_, shape) in read_layout(plain).items()
    }
