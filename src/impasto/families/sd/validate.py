"""Checks a UNet's config, and its tensors against its graph."""

from impasto.families.common.key_names import Named
from impasto.families.common.validate import (
    MAX_BLOCKS,
    MAX_LAYERS,
    MAX_LEVELS,
    Network,
    checked,
    damaged,
    require_divisible,
    require_within,
    shapes_of,
    unsupported,
)
from impasto.models.clip import CHUNK_LENGTH
from impasto.models.config import INPAINTING_CHANNELS, ClipConfig, UNetConfig
from impasto.models.unet import unet

_INPUTS = {5: "a depth-to-image", 7: "an upscaling", 8: "an instruct-pix2pix"}


def require_known_input(in_channels: int) -> None:
    if in_channels not in (4, INPAINTING_CHANNELS):
        raise unsupported(f"{_INPUTS.get(in_channels, 'a')} model ({in_channels} input channels)")


def checked_unet(config: UNetConfig, tensors: Named) -> Network[UNetConfig]:
    require_known_input(config.in_channels)
    if config.out_channels != 4:
        raise unsupported(f"a UNet with {config.out_channels} output channels")
    require_sane_sizes(config)
    if not any(depth > 0 for depth in _depths(config)):
        raise damaged("the UNet has no transformer layers, so no prompt can reach it")
    if any(len(level.up) != len(level.down) + 1 for level in config.levels):
        raise damaged("the two halves of the UNet do not match")
    require_divisible_channels("UNet", config)
    return Network(config, checked("UNet", shapes_of(unet(config, 1, 8, 8, CHUNK_LENGTH)), tensors))


def require_sane_sizes(config: UNetConfig) -> None:
    """Check a UNet or its first half, before a graph is built for it."""
    require_within("UNet levels", len(config.levels), MAX_LEVELS)
    require_within("transformer layers in a block", max([1, *_depths(config)]), MAX_LAYERS)
    require_within("residual blocks in the middle", len(config.middle) or 1, MAX_BLOCKS)
    for level in config.levels:
        require_within("residual blocks in a level", len(level.down), MAX_BLOCKS)
    for width in (config.levels[0].channels, config.size_width, config.guidance_width):
        if width % 2 or width == 2:
            raise unsupported(f"a sinusoidal embedding of width {width}")


def require_divisible_channels(network: str, config: UNetConfig) -> None:
    for level in config.levels:
        require_divisible(network, level.channels, config.groups, "groups")
        if any((*level.down, *level.up)) or (level is config.levels[-1] and any(config.middle)):
            require_divisible(network, level.channels, level.heads, "heads")


def require_matching(config: UNetConfig, encoders: list[ClipConfig]) -> None:
    if (width := sum(encoder.width for encoder in encoders)) != config.context_width:
        raise damaged(f"the UNet takes prompts {config.context_width} wide and the text encoders give {width}")
    if config.added_width != encoders[-1].projection_width + added_numbers(encoders) * config.size_width:
        raise unsupported("a UNet whose added conditioning is not SDXL's pooled prompt and sizes")


def added_numbers(encoders: list[ClipConfig]) -> int:
    """SDXL is told three pairs of sizes; its refiner, which has one text encoder, two pairs and a score."""
    return 5 if len(encoders) == 1 else 6


def unused_notes(unet: Network[UNetConfig], found: Named) -> list[str]:
    """Spare tensors in a UNet may be harmless, or a sign of layers that are not being run."""
    unused = sorted(found.keys() - unet.tensors.keys())
    return [f"{len(unused)} UNet tensors are not used, such as {found[unused[0]].key[:100]!a}."] if unused else []


def _depths(config: UNetConfig) -> list[int]:
    return [*config.middle, *(depth for level in config.levels for depth in (*level.down, *level.up))]
