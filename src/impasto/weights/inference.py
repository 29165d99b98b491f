"""Configs worked out from tensors' names and shapes, for files that come without one.

Counts of heads and of norm groups leave no trace in the shapes, so those follow the family's convention.
"""

import re
from dataclasses import replace

from impasto.models.clip import TOKEN_TABLE
from impasto.models.config import CLIP_L, OPENCLIP_G, OPENCLIP_H, ClipConfig, Family, Level, UNetConfig, VaeConfig
from impasto.weights.names import Named
from impasto.weights.networks import UnusableError, added_numbers, damaged

_HEAD_SIZE = 64  # in every text encoder, and in the UNets of SD 2 and SDXL
_SD1_HEADS = 8
_INDEX = re.compile(r"\.([0-9]{1,2})(?=\.)")


class _Outline:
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

    def outputs(self, layer: str) -> int:
        return self._shape(layer)[0]

    def inputs(self, layer: str) -> int:
        return self._shape(layer)[1]

    def _shape(self, layer: str) -> tuple[int, ...]:
        tensor = self._tensors.get(f"{layer}.weight")
        if tensor is None or len(tensor.shape) < 2 or not tensor.size:
            raise damaged(f"the {self._network} lacks a usable {layer}.weight")
        return tensor.shape


def infer_unet(tensors: Named, family: Family, encoders: list[ClipConfig]) -> UNetConfig:
    outline = _Outline("UNet", tensors)

    def depths(level: str) -> tuple[int, ...]:
        blocks = range(outline.count(f"{level}.resnets"))
        return tuple(outline.count(f"{level}.attentions.{index}.transformer_blocks") for index in blocks)

    levels = []
    count = outline.count("down_blocks")
    for number in range(count):
        channels = outline.outputs(f"down_blocks.{number}.resnets.0.conv1")
        heads = _SD1_HEADS if family == "sd1" else _heads("UNet", channels)
        levels.append(
            Level(channels, heads, depths(f"down_blocks.{number}"), depths(f"up_blocks.{count - 1 - number}"))
        )
    keys = next((name.removesuffix(".weight") for name in tensors if name.endswith("attn2.to_k.weight")), "attn2.to_k")
    added = outline.inputs("add_embedding.linear_1") if outline.has("add_embedding.linear_1") else 0
    return UNetConfig(
        tuple(levels),
        depths("mid_block"),
        context_width=outline.inputs(keys),
        time_width=outline.outputs("time_embedding.linear_1"),
        in_channels=outline.inputs("conv_in"),
        out_channels=outline.outputs("conv_out"),
        added_width=added,
        size_width=max(added - encoders[-1].projection_width, 0) // added_numbers(encoders),
        guidance_width=outline.inputs("time_embedding.cond_proj") if outline.has("time_embedding.cond_proj") else 0,
    )


def infer_vae(tensors: Named) -> VaeConfig:
    outline = _Outline("VAE", tensors)
    levels = reversed(range(outline.count("decoder.up_blocks")))
    return VaeConfig(
        tuple(outline.outputs(f"decoder.up_blocks.{number}.resnets.0.conv1") for number in levels),
        blocks=outline.count("decoder.up_blocks.0.resnets") - 1,
        latent_channels=outline.inputs("decoder.conv_in"),
    )


def infer_clip(tensors: Named, standard: ClipConfig) -> ClipConfig:
    """`standard` is the published encoder whose place this one has."""
    outline = _Outline("text encoder", tensors)
    width = outline.inputs(TOKEN_TABLE.removesuffix(".weight"))
    if width == standard.width:
        return standard
    return replace(
        standard,
        width=width,
        heads=_heads("text encoder", width),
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
