"""Configs worked out from tensors' names and shapes, for files that come without one.

Counts of heads and of norm groups leave no trace in the shapes, so those follow the family's convention.
"""

import re
from dataclasses import replace

from impasto.families.common.validate import UnusableError, added_numbers, damaged
from impasto.families.sd.key_names import Named
from impasto.families.sd.record import NO_RECORD, Record
from impasto.models.clip import TOKEN_TABLE
from impasto.models.config import (
    CLIP_L,
    HOLLOW,
    OPENCLIP_G,
    OPENCLIP_H,
    ClipConfig,
    Family,
    Level,
    UNetConfig,
    VaeConfig,
)

_HEAD_SIZE = 64  # in every text encoder, and in the UNets of SD 2 and SDXL
_SD1_HEADS = 8
_INDEX = re.compile(r"\.([0-9]{1,2})(?=\.)")


class Outline:
    def __init__(self, network: str, tensors: Named) -> None:
        self._network, self._tensors = network, tensors
        self._counts: dict[str, int] = {}
        for name in tensors:
            for index in _INDEX.finditer(name):
                path = name[: index.start()]
                self._counts[path] = max(self._counts.get(path, 0), int(index[1]) + 1)

    def count(self, path: str) -> int:
        """The length of a list of modules, by its highest index: a gap is then reported as missing tensors."""
        return self._counts.get(path, 0)

    def has(self, layer: str) -> bool:
        return f"{layer}.weight" in self._tensors

    def first_ending(self, ending: str) -> str:
        """The first layer whose name ends so; if there is none, `ending` itself."""
        layers = (name.removesuffix(".weight") for name in self._tensors if name.endswith(f"{ending}.weight"))
        return next(layers, ending)

    def outputs(self, layer: str) -> int:
        return self._shape(layer)[0]

    def inputs(self, layer: str) -> int:
        return self._shape(layer)[1]

    def _shape(self, layer: str) -> tuple[int, ...]:
        tensor = self._tensors.get(f"{layer}.weight")
        if tensor is None or len(tensor.shape) < 2 or not tensor.size:
            raise damaged(f"the {self._network} lacks a usable {layer}.weight")
        return tensor.shape


def infer_unet(tensors: Named, family: Family, encoders: list[ClipConfig], record: Record = NO_RECORD) -> UNetConfig:
    outline = Outline("UNet", tensors)
    config = infer_encoder(outline)
    levels = (
        replace(
            level,
            heads=record.unet_heads(number) or (_SD1_HEADS if family == "sd1" else _heads("UNet", level.channels)),
            up=_depths(outline, f"up_blocks.{len(config.levels) - 1 - number}"),
        )
        for number, level in enumerate(config.levels)
    )
    return replace(
        config,
        levels=tuple(levels),
        out_channels=outline.outputs("conv_out"),
        size_width=max(config.added_width - encoders[-1].projection_width, 0) // added_numbers(encoders),
    )


def infer_encoder(outline: Outline) -> UNetConfig:
    """The first half of a UNet, with one head at every level. Without any cross-attention the context's width is 0."""
    paths = [f"down_blocks.{number}" for number in range(outline.count("down_blocks"))]

    def inputs(layer: str) -> int:
        return outline.inputs(layer) if outline.has(layer) else 0

    return UNetConfig(
        tuple(Level(outline.outputs(f"{path}.resnets.0.conv1"), 1, _depths(outline, path), ()) for path in paths),
        _depths(outline, "mid_block"),
        context_width=inputs(outline.first_ending("attn2.to_k")),
        time_width=outline.outputs("time_embedding.linear_1"),
        in_channels=outline.inputs("conv_in"),
        added_width=inputs("add_embedding.linear_1"),
        guidance_width=inputs("time_embedding.cond_proj"),
    )


def _depths(outline: Outline, level: str) -> tuple[int, ...]:
    paths = (f"{level}.attentions.{index}" for index in range(outline.count(f"{level}.resnets")))
    return tuple(
        outline.count(f"{path}.transformer_blocks") or (HOLLOW if outline.has(f"{path}.proj_in") else 0)
        for path in paths
    )


def infer_vae(tensors: Named) -> VaeConfig:
    outline = Outline("VAE", tensors)
    levels = reversed(range(outline.count("decoder.up_blocks")))
    return VaeConfig(
        tuple(outline.outputs(f"decoder.up_blocks.{number}.resnets.0.conv1") for number in levels),
        blocks=outline.count("decoder.up_blocks.0.resnets") - 1,
        latent_channels=outline.inputs("decoder.conv_in"),
    )


def infer_clip(tensors: Named, standard: ClipConfig, heads: int = 0) -> ClipConfig:
    """`standard` is the published encoder whose place this one has."""
    outline = Outline("text encoder", tensors)
    width = outline.inputs(TOKEN_TABLE.removesuffix(".weight"))
    if width == standard.width:
        return standard
    return replace(
        standard,
        width=width,
        heads=heads or _heads("text encoder", width),
        hidden_width=outline.outputs("encoder.layers.0.mlp.fc1"),
        layers=outline.count("encoder.layers") - (standard is OPENCLIP_H),  # SD 2 never runs the last
        projection_width=outline.outputs("text_projection") if standard.projection_width else 0,
    )


def standard_encoders(family: Family, *, refiner: bool) -> tuple[ClipConfig, ...]:
    if refiner:
        return (OPENCLIP_G,)
    return {"sd1": (CLIP_L,), "sd2": (OPENCLIP_H,), "sdxl": (CLIP_L, OPENCLIP_G)}[family]


def _heads(network: str, channels: int) -> int:
    if channels % _HEAD_SIZE:
        raise UnusableError(
            f"a single file does not say how many heads a {network} of {channels} channels has. "
            "Use the model's diffusers folder."
        )
    return channels // _HEAD_SIZE
