"""The published files of Qwen-Image 2.1, Krea 2 and Qwen-Image, by their headers."""

import pytest
from PIL import Image
from support.checkpoints import read_layout
from support.layouts import layout_file

from impasto.checkpoints.loading import open_checkpoint
from impasto.checkpoints.lora.apply import LoraUse, apply_loras
from impasto.families.registry import published
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.request import Request
from impasto.reports.dry_run import dry_run
from impasto.reports.memory import report_memory

_PARTS = {
    "qwen-image-2.1": ("qwen3-vl-8b", "vae-qwen-image-2.1"),
    "krea2": ("qwen3-vl-4b", "vae-qwen-image"),
    "qwen-image": ("qwen2.5-vl-7b-fp8-scaled", "vae-qwen-image"),
}
full = pytest.mark.full


def lone(layout, folder, stem=None):
    return open_checkpoint(layout_file(layout, folder, stem), need_vae=False, need_text=False)


@pytest.mark.parametrize(
    ("name", "layout", "variant"),
    [
        ("qwen-image-2.1", "qwen-image-2.1-int8-convrot", "base"),
        ("krea2", "krea2-int8-convrot", "turbo"),
        ("qwen-image", "qwen-image-edit-2511-int8-convrot", "edit-2511"),
        pytest.param("qwen-image", "gguf-comfy-qwen-image-q8_0", "base", marks=full),
    ],
)
def test_published_layouts_are_recognised_with_no_key_left_over(name, layout, variant, tmp_path):
    for part, folder in zip(_PARTS[name], ("text_encoders", "vae"), strict=True):
        layout_file(part, tmp_path / folder)
    model = open_checkpoint(layout_file(layout, tmp_path / "diffusion_models"))
    assert (model.architecture, model.training) == published()[name][0].as_variant(variant)
    assert model.architecture.key == name


@pytest.mark.parametrize(
    ("source", "own"),
    [
        ("diffusers-krea2", "krea2"),
        pytest.param("krea2", "krea2", marks=full),
        pytest.param("qwen-image-2.1", "qwen-image-2.1", marks=full),
        pytest.param("qwen-image", "qwen-image", marks=full),
    ],
)
def test_converting_gives_the_names_and_shapes_of_the_makers_files(source, own, tmp_path):
    model = lone(source, tmp_path)
    entries = model.architecture.single_file(model.tensors, model.training, gguf=False).entries
    assert {entry.key: entry.shape for entry in entries} == {key: shape for key, (_, shape) in read_layout(own).items()}


@full
def test_every_key_of_a_published_krea_lora_is_placed(tmp_path):
    model = lone("krea2", tmp_path)
    patched, notes = apply_loras(model, [LoraUse(layout_file("lora-kohya-krea2", tmp_path))])
    changed = [name for name, tensor in patched.tensors["unet"].items() if tensor is not model.tensors["unet"][name]]
    assert (3 * len(changed), notes) == (len(read_layout("lora-kohya-krea2")), [])


@full
def test_the_keys_and_values_of_a_reference_are_counted_without_weights():
    setup = ModelOnDevice.open(Model.named("qwen-image-2.1"), DeviceOptions("cpu", "f32", threads=1))
    plain, editing = (
        report_memory(dry_run(setup, Request(width=256, height=256, reference=each))).usage.total_bytes
        for each in (None, Image.new("RGB", (64, 64)))
    )
    assert editing - plain > 32 * 2 * 4096 * 4096 * 4
