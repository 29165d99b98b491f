"""TAESD: one half in each of the original files, or both in diffusers' one."""

import re
from typing import Literal

import numpy as np

from impasto.checkpoints.checkpoint import Addon
from impasto.errors import ModelError
from impasto.families.base import Architecture
from impasto.families.common import validate
from impasto.families.common.key_names import Named
from impasto.families.common.outline import Outline
from impasto.families.common.validate import UnusableError, damaged
from impasto.families.training import Training
from impasto.models.config import TinyVaeConfig
from impasto.models.tiny_vae import tiny_decoder, tiny_encoder
from impasto.tensors.stored import ArrayTensor, Tensors

Half = Literal["decoder", "encoder"]

_PUBLISHED = {4: "taesd or taesdxl", 16: "taef1", 32: "taef2"}  # by latent channels
_SDXL_LATENT_SCALE = 0.13025
_KEY = re.compile(r"(?:(?:taesd_)?(decoder|encoder)\.)?(?:layers\.)?([0-9]{1,2})\.(.+)")


def published_name(architecture: Architecture, training: Training) -> str | None:
    """The name of the tiny VAE that is made for this model's latents."""
    if architecture.latent_channels == 4:
        return "taesdxl" if training.latent_scale == _SDXL_LATENT_SCALE else "taesd"
    return _PUBLISHED.get(architecture.latent_channels)


def require_suited(tiny: Addon[TinyVaeConfig], architecture: Architecture) -> None:
    if (channels := tiny.config.latent_channels) != (wanted := architecture.latent_channels):
        raise ModelError(
            f"{tiny.name} has {channels} latent channels and this {architecture.title} model has {wanted}, "
            f"so it is another family's. Use {_PUBLISHED.get(wanted, 'the VAE')}."
        )


def halves_in(tensors: Named) -> list[Half]:
    halves: list[Half] = ["decoder", "encoder"]
    return [half for half in halves if _layers(tensors, half)]


def read_tiny_vae(found: Named, half: Half) -> tuple[TinyVaeConfig, Tensors]:
    if not (layers := _layers(found, half)):
        raise UnusableError(f"this TAESD has no {half}. Use its {half}'s file, or diffusers' file, which has both.")
    tensors, blocks = _named(layers, half)
    outline = Outline("TAESD", tensors)
    latent = outline.inputs("decoder.conv_in") if half == "decoder" else outline.outputs("encoder.conv_out")
    pooled = any(name.endswith(".pool.1.weight") for name in tensors)
    config = TinyVaeConfig(outline.outputs(f"{half}.conv_in"), blocks, latent, pooled)
    if config.scale != 8:
        raise damaged(f"this TAESD scales by {config.scale} and not by 8")
    shapes = validate.shapes_of((tiny_decoder if half == "decoder" else tiny_encoder)(config, 1, 8, 8))
    # Every Conv op has a bias, and these layers have none.
    unbiased = [name for name in shapes if name.endswith(".resample.bias")]
    stored = validate.checked_whole("TAESD", {n: shape for n, shape in shapes.items() if n not in unbiased}, tensors)
    return config, {**stored, **{name: ArrayTensor(np.zeros(shapes[name], np.float16)) for name in unbiased}}


def _layers(tensors: Named, half: Half) -> list[Named]:
    """The layers that have tensors, in order. A half that is not named is an encoder if it starts at layer 0."""
    unnamed = "encoder" if "0.weight" in tensors else "decoder"
    numbered = [
        (int(match[2]), match[3], tensor)
        for name, tensor in tensors.items()
        if (match := _KEY.fullmatch(name)) and (match[1] or unnamed) == half
    ]
    numbers = sorted({number for number, _, _ in numbered})
    return [{name: tensor for own, name, tensor in numbered if own == number} for number in numbers]


def _named(layers: list[Named], half: Half) -> tuple[Named, tuple[int, ...]]:
    """The tensors under the graph's names, and the count of blocks in each level."""
    blocks, paths = [0], ["conv_in"]
    for layer in layers[1:-1]:
        if "weight" in layer:
            paths.append(f"levels.{len(blocks)}.resample")
            blocks.append(0)
        else:
            paths.append(f"levels.{len(blocks) - 1}.blocks.{blocks[-1]}")
            blocks[-1] += 1
    named = zip([*paths, "conv_out"], layers, strict=False)
    return {f"{half}.{path}.{name}": tensor for path, layer in named for name, tensor in layer.items()}, tuple(blocks)
