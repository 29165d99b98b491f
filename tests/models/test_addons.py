"""ControlNets and TAESD against diffusers, and upscalers against spandrel, on every back end."""

from functools import cache

import pytest
import torch
from support import addons
from support.checkpoints import tiny_file, tiny_pipeline, write_tensors
from support.comparisons import (
    compare_controlnet,
    compare_tiny_decoder,
    compare_tiny_encoder,
    compare_unet,
    compare_upscaler,
    miswired_error,
    miswiring_errors,
    worst_error,
)
from support.running import LIMITS

from impasto.checkpoints.loading import open_checkpoint, open_controlnet, open_tiny_vae, open_upscaler
from impasto.graph import ops
from impasto.graph.passes import optimise
from impasto.models.config import UpscalerConfig
from impasto.models.controlnet import controlnet
from impasto.models.upscaler import upscaler
from impasto.pipeline.devices import open_backend


@cache
def architecture(name):
    return open_checkpoint(tiny_file(name)).architecture


def controlnet_case(name, height, width, **options):
    addon = open_controlnet(addons.controlnet_file(name), model := architecture(name))
    return compare_controlnet(addons.tiny_controlnet(name), addon, model, height, width, **options)


@pytest.mark.parametrize(("name", "gains", "paired"), [("sd15", [0.75, -1.5], True), ("sdxl", [1.25], False)])
def test_a_unet_with_residuals(check, name, gains, paired):
    check(compare_unet(tiny_pipeline(name).unet, open_checkpoint(tiny_file(name)), 9, 8, paired=paired, gains=gains))


@pytest.mark.parametrize(("name", "options"), [("sd15", {"paired": True, "images": 2}), ("sdxl", {"paired": True})])
def test_controlnet(check, name, options):
    check(controlnet_case(name, 9, 8, **options))


@pytest.mark.parametrize("size", addons.SMALL_CONTROLNETS)
def test_the_small_controlnets_of_sdxl(check, size, tmp_path):
    module, model = addons.seeded_controlnet("sdxl", **addons.SMALL_CONTROLNETS[size]), architecture("sdxl")
    addon = open_controlnet(write_tensors(tmp_path / "small.safetensors", addons.ldm_controlnet(module)), model)
    check(compare_controlnet(module, addon, model, 8, 8, paired=True))


def test_a_controlnet_folder_with_its_own_options(tmp_path):
    options = {"attention_head_dim": [2, 4, 1], "norm_num_groups": 8, "norm_eps": 0.1}
    module = addons.seeded_controlnet("sd15", controlnet_conditioning_channel_order="bgr", **options)
    module.save_pretrained(tmp_path)
    model = architecture("sd15-inpaint")
    comparison = compare_controlnet(module, open_controlnet(tmp_path, model), model, 8, 7)
    assert comparison.error(open_backend("reference")) < LIMITS["f32"]


def test_paired_rows_share_a_controlnet_until_the_prompt_enters():
    config = open_controlnet(addons.controlnet_file("sd15"), architecture("sd15")).config
    graph = optimise(controlnet(config, 1, 8, 8, 77, paired=True), lambda op: not op.out.moments)
    assert [op.out.images for op in graph.ops if isinstance(op, ops.Attention)][:2] == [1, 2]
    assert {value.images for value in graph.outputs.values()} == {2}


def test_taesd(check):
    module, path = addons.tiny_taesd(), addons.taesd_file()
    check(compare_tiny_decoder(module, open_tiny_vae(path), 3, 5, images=2))
    check(compare_tiny_encoder(module, open_tiny_vae(path, "encoder"), 24, 40, images=2))


@pytest.mark.parametrize(("half", "compare"), [("decoder", compare_tiny_decoder), ("encoder", compare_tiny_encoder)])
def test_the_original_files_of_taesd(half, compare, tmp_path):
    torch.save(addons.original_taesd(addons.tiny_taesd(), half), path := tmp_path / "half.pth")
    comparison = compare(addons.tiny_taesd(), open_tiny_vae(path, half), 8, 8)
    assert comparison.error(open_backend("reference")) < LIMITS["f32"]


def upscaler_case(kind, scale, height=9, width=7, **options):
    addon = open_upscaler(addons.upscaler_file(kind, scale))
    assert addon.config.scale == scale
    return compare_upscaler(addons.tiny_upscaler(kind, scale), addon, height, width, **options)


@pytest.mark.parametrize(("kind", "scale"), [("realesrgan", 2), ("compact", 4)])
def test_upscalers(check, kind, scale):
    check(upscaler_case(kind, scale, images=2))


@pytest.mark.parametrize(
    ("kind", "scale"),
    [
        ("realesrgan", 4),
        ("realesrgan", 1),
        ("trunk", 4),
        ("trunk", 2),
        ("old", 1),
        ("old", 4),
        ("old", 8),
        ("compact", 3),
    ],
)
def test_every_naming_and_scale_of_upscaler(kind, scale):
    assert upscaler_case(kind, scale).error(open_backend("reference")) < LIMITS["f32"]


def test_a_compact_upscaler_of_the_published_depth(check, tmp_path):
    tensors = addons.upscaler_tensors("compact", 4, 16, 32)
    module, path = addons.spandrel_module("compact", tensors), write_tensors(tmp_path / "deep.safetensors", tensors)
    comparison = compare_upscaler(module, open_upscaler(path), 16, 14)
    assert miswired_error(comparison, module) > LIMITS["bf16"]
    check(comparison)


def test_a_dense_block_copies_less_than_half_of_what_it_concatenates():
    plain = upscaler(UpscalerConfig(4, 64, 1, 32), 1, 4, 4)
    graph = optimise(plain, lambda op: not op.out.moments)
    read = sum(op.x.channels for op in plain.ops if isinstance(op, ops.Conv) and op.x.channels > 64)
    assert sum(op.out.channels for op in graph.ops if isinstance(op, ops.Pointwise) and op.tail) < read / 2


@pytest.mark.parametrize(
    ("module", "prefix", "case"),
    [
        (lambda: addons.tiny_controlnet("sdxl"), "controlnet", lambda m: controlnet_case("sdxl", 4, 4, tokens=8)),
        (addons.tiny_taesd, "decoder", lambda m: compare_tiny_decoder(m, open_tiny_vae(addons.taesd_file()), 2, 2)),
        (
            addons.tiny_taesd,
            "encoder",
            lambda m: compare_tiny_encoder(m, open_tiny_vae(addons.taesd_file(), "encoder"), 24, 24),
        ),
        (lambda: addons.tiny_upscaler("old", 4), "", lambda m: upscaler_case("old", 4, 5, 5)),
        (lambda: addons.tiny_upscaler("compact", 4), "", lambda m: upscaler_case("compact", 4, 5, 5)),
    ],
    ids=["controlnet", "tiny decoder", "tiny encoder", "esrgan", "compact"],
)
def test_the_comparison_fails_when_any_layer_is_miswired(module, prefix, case):
    """Reversing one layer's output channels, in the oracle, must show even at float16's limit."""
    module = module()
    comparison = case(module)
    ours = comparison.run(open_backend("reference"))
    errors = miswiring_errors(comparison, ours, module, prefix)
    quietest = min(errors, key=errors.get)
    assert worst_error(ours, comparison.expected) < LIMITS["f32"] and errors[quietest] > LIMITS["f16"], quietest
