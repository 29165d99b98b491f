import gzip
import json
import shutil
import tracemalloc
from dataclasses import replace
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file
from support.checkpoints import read_layout, tiny_file, tiny_folder, tiny_pipeline, write_layout
from support.loras import write_arrays, write_lora
from support.roles import networks_of

from impasto.checkpoints.convert import convert
from impasto.checkpoints.loading import open_checkpoint
from impasto.checkpoints.lora.apply import LoraUse, apply_loras
from impasto.errors import ModelError, RequestError
from impasto.tensors.files.readers import open_file

SAMPLES = Path(__file__).parents[1] / "samples" / "converted"
FULL = pytest.mark.full


@cache
def demo():
    return open_checkpoint(None)


def pairs(got, want):
    assert (got.architecture, got.training) == (want.architecture, want.training)
    for ours, theirs in zip(*(networks_of(c) for c in (got, want)), strict=True):
        assert ours.keys() == theirs.keys()
        yield from ((ours[name], tensor.read().astype(np.float16)) for name, tensor in theirs.items())


@pytest.mark.parametrize(
    "name",
    ["sdxl", *(pytest.param(n, marks=FULL) for n in ("sd15", "sd21", "lcm", "ssd-1b", "bk-sdm", "sdxl-refiner"))],
)
def test_a_folder_becomes_the_single_file_that_diffusers_would_read(tmp_path, name):
    convert(open_checkpoint(tiny_folder(name)), path := tmp_path / "model.safetensors")
    got, want = load_file(path), load_file(tiny_file(name))
    assert (got.pop("v_pred", None) is not None) == (name == "sd21") and got.keys() == want.keys()
    for key, array in want.items():
        if not (name == "sd21" and ".resblocks.3." in key):  # the layer that never runs
            assert np.array_equal(got[key], array), key


@FULL
@pytest.mark.parametrize("name", ["sd15", "sd21"])
def test_from_single_file(tmp_path, name):
    original = tiny_pipeline(name)
    convert(open_checkpoint(tiny_folder(name)), path := tmp_path / "model.safetensors")
    loaded = type(original).from_single_file(str(path), config=str(tiny_folder(name)), local_files_only=True)
    for network in ("unet", "vae", "text_encoder"):
        state = getattr(loaded, network).state_dict()
        assert all(state[key].float().equal(want) for key, want in getattr(original, network).state_dict().items())


@pytest.mark.parametrize("layout", ["sd15", "sd21", "sdxl-base", "sdxl-refiner", "ssd-1b", "sd15-inpaint"])
def test_names_and_shapes_equal_the_published_files(tmp_path, layout):
    listing = read_layout(layout)
    path = write_layout(tmp_path / "model.safetensors", listing)
    model = open_checkpoint(path)
    single = model.architecture.single_file(model.tensors, model.training, gguf=False)
    got = {entry.key: entry.shape for entry in single.entries}
    path.unlink()
    unused = ("position_ids", "logit_scale", "cond_stage_model.model.text_projection")
    networks = ("model.", "first_stage_model.", "cond_stage_model.", "conditioner.")
    want = {key: shape for key, (_, shape) in listing.items() if key.startswith(networks) and not key.endswith(unused)}
    assert got == {key.replace("text_projection.weight", "text_projection"): shape for key, shape in want.items()}


@pytest.mark.parametrize("suffix", [pytest.param(".safetensors", marks=FULL), ".GGUF"])
def test_nothing_is_lost_but_rounding(tmp_path, suffix):
    model = replace(demo(), training=replace(demo().training, zero_terminal_snr=True, distillation="turbo"))
    lora = LoraUse(write_lora(tmp_path / "ink.safetensors", model.architecture, "locon"), 0.5, 0.7)
    convert(model, path := tmp_path / "new" / f"墨 [v1.5]{suffix}", loras=[lora])
    for tensor, want in pairs(open_checkpoint(path), apply_loras(model, [lora])[0]):
        assert np.array_equal(tensor.read().reshape(want.shape), want)
    assert {"v_pred", "ztsnr"} <= open_file(path).tensors.keys()
    assert open_file(path).metadata["impasto.merged"] == "<lora:ink:0.5:0.7>"


@pytest.mark.parametrize("kind", ["q5_1", *(pytest.param(k, marks=FULL) for k in ("q8_0", "q5_0", "q4_0", "q4_1"))])
def test_quantised_tensors_equal_the_gguf_packages(tmp_path, kind):
    convert(demo(), path := tmp_path / "model.gguf", kind)
    model = demo()
    single = model.architecture.single_file(model.tensors, model.training, gguf=True)
    sources = {entry.key: entry for entry in single.entries}
    tensors = gguf.GGUFReader(path).tensors
    quantised = [tensor for tensor in tensors if tensor.tensor_type.name != "F16"]
    assert {tensor.tensor_type.name for tensor in quantised} == {kind.upper()}
    assert all(tensor.name.endswith("weight") and "embed" not in tensor.name for tensor in quantised)
    assert len(quantised) > 100 and all(len(tensor.shape) == 2 for tensor in quantised)
    for tensor in quantised[::7]:
        source = sources[tensor.name].parts[0].read().astype(np.float32)
        assert np.array_equal(tensor.data, gguf.quantize(source, tensor.tensor_type))


def test_one_tensor_is_held_at_a_time(tmp_path):
    model = demo()
    tracemalloc.start()
    try:
        convert(model, path := tmp_path / "model.safetensors")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 0.7 * path.stat().st_size  # the token table alone is a quarter


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    convert(demo(), path := tmp_path_factory.mktemp("converted") / "demo.safetensors")
    return path


def with_metadata(source, path, changes):
    with safe_open(source, "np") as file:
        return write_arrays(path, load_file(source), file.metadata() | changes)


def test_the_sources_metadata_is_kept_but_for_its_hashes(converted, tmp_path):
    changes = {"modelspec.license": "CC-BY \udc80", "modelspec.hash_sha256": "0x1", "": "", "empty": ""}
    convert(open_checkpoint(with_metadata(converted, tmp_path / "a.safetensors", changes)), tmp_path / "b.gguf")
    metadata = open_file(tmp_path / "b.gguf").metadata
    assert metadata["modelspec.license"] == "CC-BY ?" and "modelspec.hash_sha256" not in metadata


@pytest.mark.parametrize("suffix", ["safetensors", "gguf"])
def test_format_1_is_still_read(tmp_path, suffix):
    """The samples are the demo model's files with their weights zeroed."""
    (path := tmp_path / f"demo.{suffix}").write_bytes(gzip.decompress((SAMPLES / f"v1.{suffix}.gz").read_bytes()))
    model = open_checkpoint(path)
    assert (model.architecture.unet.groups, model.architecture.vae.groups) == (8, 4)
    assert [level.heads for level in model.architecture.unet.levels] == [2, 2, 2]
    assert (model.training.prediction, model.training.latent_scale, model.training.native_size) == ("v", 0.70442, 256)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"impasto.format": "2"}, "Upgrade Impasto"),
        ({"impasto.model": "[1]"}, "makes no sense"),
        ({"impasto.model": json.dumps({"unet": {"levels": 1}})}, "makes no sense"),
        ({"impasto.model": json.dumps({"training": {"train_steps": 10**12}})}, "makes no sense"),
    ],
)
def test_a_newer_or_damaged_record_is_refused(converted, tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        open_checkpoint(with_metadata(converted, tmp_path / "a.safetensors", changes))


def test_no_input_is_written_over(converted, tmp_path):
    source = Path(shutil.copy(converted, tmp_path / "a.safetensors"))
    (linked := tmp_path / "b.safetensors").hardlink_to(source)
    lora = write_lora(tmp_path / "ink.safetensors", demo().architecture)
    for model, target in (
        (open_checkpoint(source), linked),
        (open_checkpoint(None, vae=source), source),
        (demo(), lora),
    ):
        with pytest.raises(RequestError, match="never written over"):
            convert(model, target, loras=[LoraUse(lora)], overwrite=True)
    assert source.read_bytes() == converted.read_bytes()


@pytest.mark.parametrize("suffix", [".safetensors", ".gguf"])
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, suffix):
    def interrupt(done, total):
        if done > total / 10:
            raise KeyboardInterrupt

    (target := tmp_path / f"model{suffix}").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        convert(demo(), target, overwrite=True, progress=interrupt)
    lora = write_lora(tmp_path / "huge.safetensors", demo().architecture, size=1000, text=False)
    with pytest.raises(ModelError, match="too large for float16"):
        convert(demo(), target, loras=[LoraUse(lora, 1, 1000)], overwrite=True)
    assert target.read_text() == "old" and set(tmp_path.iterdir()) == {target, lora}


def test_a_full_disk_is_seen_beforehand(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1 << 20)
    monkeypatch.setattr("shutil.disk_usage", lambda folder: usage)
    with pytest.raises(RequestError, match=r"needs 12\.\d MiB and its disk has 1\.0 MiB free"):
        convert(demo(), tmp_path / "model.gguf")
