"""Configs worked out from tensors' names and shapes, for files that come without one.

Counts of heads and of norm groups leave no trace in the shapes, so those follow the family's convention.
"""

from collections.abc import Sequence
from dataclasses import replace

from impasto.families.base import DENOISER, text_role
from impasto.families.common.key_names import Named
from impasto.families.common.outline import Outline, usual_heads
from impasto.families.common.record import NO_RECORD, Record
from impasto.families.common.validate import Network
from impasto.families.common.wanted import wanted_clip
from impasto.families.parts import Wanted
from impasto.families.sd.architecture import Sd1, Sdxl, StableDiffusion
from impasto.families.sd.validate import added_numbers
from impasto.models.config import (
    HOLLOW,
    ClipConfig,
    Level,
    UNetConfig,
)

_SD1_HEADS = 8


def infer_unet(
    tensors: Named, family: type[StableDiffusion], encoders: list[ClipConfig], record: Record = NO_RECORD
) -> UNetConfig:
    outline = Outline("UNet", tensors)
    config = infer_encoder(outline)
    levels = (
        replace(
            level,
            heads=record.unet_heads(number) or (_SD1_HEADS if family is Sd1 else usual_heads("UNet", level.channels)),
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


def usual_encoders(family: type[StableDiffusion], *, refiner: bool) -> tuple[ClipConfig, ...]:
    return family.usual_encoders[-1:] if refiner else family.usual_encoders


def wanted_encoders(family: type[StableDiffusion], *, refiner: bool) -> list[Wanted[Network[ClipConfig]]]:
    standards = usual_encoders(family, refiner=refiner)
    folders = ("text_encoder_2",) if refiner else ("text_encoder", "text_encoder_2")
    pairs = zip(standards, folders, strict=False)
    return [wanted_clip(standard, None, folder, penultimate=family is Sdxl) for standard, folder in pairs]


def parts_tensors(unet: Network[UNetConfig], encoders: Sequence[Network[ClipConfig]]) -> dict[str, Named]:
    return {DENOISER: unet.tensors, **{text_role(index): encoder.tensors for index, encoder in enumerate(encoders)}}
