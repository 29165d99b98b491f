"""Reading scaled FP8, int8 and NVFP4 files."""

import numpy as np
import pytest
import torch
from support.checkpoints import read_layout, single_file_tensors, tiny_pipeline, write_tensors
from support.internals import set_constants
from support.layouts import opened_layout
from support.scaled_layers import E4M3, E5M2, FORMATS, ROWS, draws, edited, fp8, header, int8, marker, nvfp4

import impasto
from impasto.errors import ModelError
from impasto.families.common.folders import folder_tensors
from impasto.reports.describe import describe
from impasto.tensors.files.readers import open_file


@pytest.fixture
def opened(tmp_path):
    def opened(parts, metadata=None, **others):
        tensors = {f"net.a.{key}": tensor for key, tensor in parts.items()} | others
        return open_file(write_tensors(tmp_path / "m.safetensors", tensors, metadata)).tensors

    return opened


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
