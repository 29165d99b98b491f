"""Hosts' quantised weights and plain LoRAs, as the card takes them."""

from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from diffusers.quantizers.gguf.utils import GGUFParameter
from support import scaled_layers
from support.gguf_blocks import random_blocks
from support.kept_on_cards import values_on
from support.running import relative_error
from support.scaled_layers import draws

from impasto.hosts.comfyui_loras import plain_loras
from impasto.hosts.tensors import HostPatch, HostRows, HostTensor
from impasto.tensors.stored import formats_of

SHAPE = (scaled_layers.ROWS, scaled_layers.COLUMNS)


class Quantised(torch.Tensor):
    """As ComfyUI's quantised tensors. The card must not need the host's widening."""

    shape = torch.Size(SHAPE)

    def dequantize(self):
        raise AssertionError("it was widened by the host")


class LoRAAdapter(SimpleNamespace):
    pass


def of_comfyui(layout, layer, **more):
    parts, values = layer
    weight = parts["weight"].as_subclass(Quantised)
    weight.layout_cls = type(layout, (), {})
    scale = parts.get("weight_scale_2", parts["weight_scale"])
    weight.params = SimpleNamespace(scale=scale, block_scale=parts["weight_scale"], **more)
    return weight, values.numpy()


def of_diffusers():
    blocks = random_blocks(kind := gguf.GGMLQuantizationType.Q4_K, SHAPE[0] * SHAPE[1]).reshape(SHAPE[0], -1)
    return GGUFParameter(torch.from_numpy(blocks), quant_type=kind), gguf.dequantize(blocks, kind)


def cast():
    return (weight := draws(*SHAPE).to(scaled_layers.E4M3)), weight.float().numpy()


WEIGHTS = {
    "q4_k": of_diffusers,
    "wide_fp8": cast,
    "fp8": lambda: of_comfyui("TensorCoreFP8E4M3Layout", scaled_layers.fp8()),
    "convrot64": lambda: of_comfyui("TensorWiseINT8Layout", scaled_layers.int8(64), convrot=True, convrot_groupsize=64),
    "nvfp4_high": lambda: of_comfyui("TensorCoreNVFP4Layout", scaled_layers.nvfp4(True)),
}


def cut(weight, patches=()):
    patch = HostPatch(None, None, lambda: plain_loras(patches, SHAPE)) if patches else None
    whole = HostTensor(weight, torch.device("cpu"), patch, widened=torch.float32)
    return {f"{name}.weight": HostRows(whole, first, (64, SHAPE[1])) for name, first in (("a", 0), ("b", 64))}


def patch_of(rows, strength=1.0, alpha=None, offset=None, magnitude=None):
    up, down = draws(rows, 4), draws(4, SHAPE[1])
    adapter = LoRAAdapter(weights=(up, down, alpha, None, magnitude, None))
    return (strength, adapter, 1.0, offset, None), (up @ down).numpy()


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_stacks_codes_are_taken_as_they_are(keeping_backend, name):
    weight, values = WEIGHTS[name]()
    assert set(formats_of(cut(weight), keeping_backend.weight_formats).values()) == {name}
    assert relative_error(values_on(keeping_backend, cut(weight)), values[:128]) < 3e-7


@pytest.mark.full
def test_plain_loras_of_a_stack_and_of_one_of_its_layers(keeping_backend):
    weight, values = of_diffusers()
    (whole, change), (part, own) = patch_of(SHAPE[0], 0.5, 2.0), patch_of(64, -1.0, offset=(0, 64, 64))
    want = values[:128] + change[:128] / 4 - np.concatenate([0 * own, own])
    assert relative_error(values_on(keeping_backend, cut(weight, [whole, part])), want) < 1e-6


@pytest.mark.parametrize(
    "patch",
    [
        patch_of(SHAPE[0], magnitude=torch.ones(SHAPE[0]))[0],
        patch_of(64, offset=(0, 32, 64))[0],
        patch_of(SHAPE[0], offset=(1, 0, 256))[0],
        (1.0, (draws(*SHAPE),), 1.0, None, None),
    ],
)
def test_other_patches_are_left_to_the_host(patch):
    assert [tensor.formats for tensor in cut(of_diffusers()[0], [patch]).values()] == [[], []]
