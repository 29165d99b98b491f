"""Files from the gguf package's writer, laid out as stable-diffusion.cpp does, whole and damaged."""

import struct
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from support.checkpoints import single_file_tensors, tiny_file, tiny_pipeline, write_tensors
from support.formats import assert_each_opens_or_is_refused, assert_same_model, mutations
from support.layouts import layout_file
from support.oracles import plain_state

from impasto.checkpoints.loading import open_checkpoint
from impasto.errors import ModelError
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.reports.describe import describe
from impasto.tensors.files import gguf as reader
from impasto.tensors.files.readers import open_file

TABLE = np.random.default_rng(0).standard_normal((6, 64), np.float32)
QUANTISED = [kind for kind in Type if gguf.GGML_QUANT_SIZES[kind][0] > 1 and hasattr(gguf.quants, kind.name)]


@pytest.fixture
def path(tmp_path):
    yield (path := tmp_path / "m.gguf")
    path.unlink(missing_ok=True)  # not every file system keeps it sparse


def write(path, tensors, prepare=lambda writer: None):
    """`tensors` maps names to an array, or to raw bytes and their type."""
    writer = gguf.GGUFWriter(path, "sd")
    writer.kv_data[0].clear()  # stable-diffusion.cpp writes no metadata
    prepare(writer)
    for key, entry in tensors.items():
        data, kind = entry if isinstance(entry, tuple) else (entry, None)
        writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_small(path):
    def prepare(writer):
        writer.add_custom_alignment(64)
        writer.add_name("\u732b")
        writer.add_array("words", ["a", "bc"])
        writer.add_array("lists", [[1, 2], [3]])
        writer.add_float64("number", 0.5)

    tensors = {"q": (gguf.quantize(TABLE, Type.Q8_0), Type.Q8_0), "ids": np.arange(3), "f": TABLE}
    return write(path, tensors | {"b": (gguf.quantize(TABLE, Type.BF16), Type.BF16)}, prepare)


def old_names(pipeline):
    """SDXL as the older converters name it: both text encoders as in transformers, and projections as 1x1 filters."""
    tensors = {
        key: tensor[..., None, None]
        if key.endswith((".proj_in.weight", ".proj_out.weight")) and tensor.ndim == 2
        else tensor
        for key, tensor in single_file_tensors(pipeline).items()
        if not key.startswith("conditioner.")
    }
    for number, encoder in (("", pipeline.text_encoder), ("1.", pipeline.text_encoder_2)):
        state = plain_state(encoder)
        if number:
            state["text_projection"] = state.pop("text_projection.weight").T
        tensors |= {f"cond_stage_model.{number}transformer.text_model.{key}": t.half() for key, t in state.items()}
    return tensors


def test_the_older_names_give_the_same_model(path):
    write(path, {key: tensor.contiguous().numpy() for key, tensor in old_names(tiny_pipeline("sdxl")).items()})
    checkpoint, want = open_checkpoint(path), open_checkpoint(tiny_file("sdxl"))
    assert_same_model(checkpoint, want)
    assert checkpoint.notes == want.notes


@pytest.mark.parametrize(("name", "kind"), [("sd15", Type.Q4_0), ("sd21", Type.Q5_1), ("sdxl", Type.Q8_0)])
def test_a_quantised_model_equals_its_widened_values_in_safetensors(path, name, kind):
    stored, widened = {}, {}
    for key, tensor in single_file_tensors(tiny_pipeline(name)).items():
        stored[key], widened[key] = tensor.contiguous().numpy(), tensor
        if tensor.shape[-1] % 32 == 0:
            blocks = gguf.quantize(stored[key].reshape(-1), kind)
            stored[key] = blocks.reshape(*tensor.shape[:-1], -1), kind
            widened[key] = torch.from_numpy(gguf.dequantize(blocks, kind)).half().reshape(tensor.shape)
    checkpoint = open_checkpoint(write(path, stored))
    assert_same_model(checkpoint, open_checkpoint(write_tensors(path.with_suffix(".safetensors"), widened)))
    assert any(f"{kind.name} weights stay quantised on the CPU" in note for note in checkpoint.notes)
    assert describe(path)["networks"]["unet"]["types"].keys() == {kind.name, "F16"}


@pytest.mark.parametrize(
    ("layout", "architecture"),
    [("gguf-sdcpp-sd15-q8_0", "sd15"), ("gguf-sdcpp-sdxl-q8_0", "sdxl"), ("gguf-sdcpp-2026-sdxl-q8_0", "sdxl")],
)
def test_listings_of_full_size_files(path, layout, architecture):
    layout_file(layout, path.parent, path.stem)
    assert open_checkpoint(path).architecture == ARCHITECTURES[architecture]
    never_run = ("layers.11.", "final_layer_norm") if architecture == "sdxl" else ()  # the end of its first encoder
    assert {key for key in describe(path)["ignored"] if not any(part in key for part in never_run)} <= {
        "alphas_cumprod"
    }


@pytest.mark.parametrize("kind", QUANTISED, ids=lambda kind: kind.name)
def test_every_quantised_type_in_whole_rows_and_parts_of_blocks(path, kind):
    blocks = np.random.default_rng(0).integers(256, size=(6, 2 * gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    with np.errstate(all="ignore"):
        want = gguf.dequantize(blocks, kind)
    tensors = open_file(write(path, {"matrix": (blocks, kind), "vector": (blocks.ravel(), kind)})).tensors
    np.testing.assert_array_equal(tensors["matrix"].exact().read(), want)
    np.testing.assert_array_equal(tensors["matrix"].transposed().exact().read(), want.T)
    np.testing.assert_array_equal(tensors["matrix"].read_rows(np.array([5, 1])), want[[5, 1]])
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda part: part.exact().read(), tensors["vector"].split(8)))
    np.testing.assert_array_equal(np.concatenate(parts), want.ravel())


def test_a_number_too_large_for_float16_is_never_infinity(path):
    blocks = gguf.quantize(TABLE * 1e5, Type.Q8_0)
    tensor = open_file(write(path, {"t": (blocks, Type.Q8_0)})).tensors["t"]
    with pytest.raises(ModelError, match="too large for float16"):
        tensor.read()
    assert np.array_equal(tensor.exact().read(), gguf.dequantize(blocks, Type.Q8_0))


def test_cut_matrices_keep_their_blocks(path):
    blocks = gguf.quantize(TABLE, Type.Q8_0)
    tensor = open_file(write(path, {"t": (blocks, Type.Q8_0)})).tensors["t"]
    cuts = [
        (tensor.split([1, 5])[1], blocks[1:]),
        (tensor.columns(32, 64).rows(2, 5), blocks[2:5, 34:]),
        (tensor.swapped_halves(), np.roll(blocks, 3, 0)),
    ]
    for cut, want in cuts:
        assert cut.block_type == "q8_0" and np.array_equal(cut.read_blocks(), want.ravel())
        assert np.array_equal(cut.read(), gguf.dequantize(want.copy(), Type.Q8_0).astype(np.float16))
    assert tensor.columns(16, 48).block_type is None


def test_comfyuis_original_shapes(path):
    def opened(shape):
        stored = {"t": (gguf.quantize(TABLE, Type.Q8_0), Type.Q8_0)}
        return open_file(write(path, stored, lambda writer: writer.add_array("comfy.gguf.orig_shape.t", shape)))

    tensor = opened([8, 12, 2, 2]).tensors["t"]
    assert tensor.block_type is None
    np.testing.assert_allclose(tensor.read(), TABLE.reshape(8, 12, 2, 2), atol=np.abs(TABLE).max() / 200)
    with pytest.raises(ModelError, match="'t' makes no sense"):
        opened([8, 12, 2, 3])


def test_a_tensor_that_is_widened_in_several_pieces(path):
    blocks = gguf.quantize(np.random.default_rng(0).standard_normal(1100 * 1024, np.float32), Type.Q8_0)
    got = open_file(write(path, {"t": (blocks, Type.Q8_0)})).tensors["t"].read()
    assert np.array_equal(got, gguf.dequantize(blocks, Type.Q8_0).astype(np.float16))


def test_metadata_alignment_and_plain_types(path):
    file = open_file(write_small(path))
    assert file.metadata == {"general.name": "\u732b"}
    assert file.numbers == {"general.alignment": 64, "number": 0.5}
    assert [tensor.is_readable for tensor in file.tensors.values()] == [True, False, True, True]
    assert np.array_equal(file.tensors["f"].read(), TABLE)
    assert np.array_equal(file.tensors["b"].read().astype("f4"), torch.from_numpy(TABLE).bfloat16().float().numpy())
    np.testing.assert_allclose(file.tensors["q"].read(), TABLE, atol=np.abs(TABLE).max() / 200)


def test_a_type_that_cannot_be_widened_is_named(path):
    tensors = {key: tensor.contiguous().numpy() for key, tensor in single_file_tensors(tiny_pipeline("sd15")).items()}
    blocks = np.zeros(gguf.GGML_QUANT_SIZES[Type.Q8_K][1], np.uint8)
    with pytest.raises(ModelError, match=r"time_embed\.0\.bias is stored as 'Q8_K'"):
        open_checkpoint(write(path, tensors | {"model.diffusion_model.time_embed.0.bias": (blocks, Type.Q8_K)}))


def test_a_unet_alone_is_named(path):
    prefix, whole = "model.diffusion_model.", single_file_tensors(tiny_pipeline("sd15"))
    unet = {
        key.removeprefix(prefix): each.contiguous().numpy() for key, each in whole.items() if key.startswith(prefix)
    }
    with pytest.raises(ModelError, match="lacks its text encoder"):
        open_checkpoint(write(path, unet))


def header(tensors=0, values=0, version=3):
    return struct.pack("<4sIQQ", b"GGUF", version, tensors, values)


def entry(name, length, kind, offset):
    return struct.pack("<Q1sIQIQ", 1, name, 1, length, kind, offset)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (header(version=1), "version 1"),
        (header()[:10], "truncated"),
        (header(1) + entry(b"a", 1 << 40, Type.F32, 0), "truncated"),
        (header(1 << 60), "limit is 100,000"),
        (header(0, 1) + struct.pack("<Q", 1 << 60), "limit is 100,000,000"),
        (header(0, 1) + struct.pack("<QI", 0, 9) + struct.pack("<IQ", 9, 1) * 20, "nested deeper"),
        (header(0, 1 << 60) + bytes(13 * 101), "more values than the limit"),
        (header(0, 1) + struct.pack("<Q17sII", 17, b"general.alignment", 4, 0), "alignment"),
        (header(1) + entry(b"a", 33, Type.Q8_0, 0) + bytes(200), "'a' makes no sense"),
        (header(2) + entry(b"a", 1, Type.F32, 0) + entry(b"a", 1, Type.F32, 32) + bytes(200), "'a' makes no sense"),
        (header(2) + entry(b"a", 9, Type.F32, 0) + entry(b"b", 1, Type.F32, 32) + bytes(200), "overlap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_is_named(path, monkeypatch, contents, message):
    monkeypatch.setattr(reader, "MAX_VALUES", 100)
    path.write_bytes(contents)
    with pytest.raises(ModelError, match=f"^m.gguf .*{message}"):
        open_file(path)


def test_mutated_headers(path):
    start = open_file(write_small(path)).tensors["q"].offset
    assert_each_opens_or_is_refused(path, mutations(path.read_bytes(), 400, range(start)))
