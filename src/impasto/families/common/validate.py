"""Checks a network's config, and its tensors against its graph. Every loader ends here.

An `UnusableError` says what is wrong without saying where; `naming` adds the file.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from impasto.errors import ModelError
from impasto.families.sd.key_names import Named
from impasto.graph.graph import Graph
from impasto.models.clip import CHUNK_LENGTH, POSITION_TABLE, TOKEN_TABLE, clip
from impasto.models.config import INPAINTING_CHANNELS, ClipConfig, UNetConfig, VaeConfig
from impasto.models.unet import unet
from impasto.models.vae import vae_decoder, vae_encoder
from impasto.tensors.files.tensor_file import FileTensor

VOCABULARY = 49408
MAX_LEVELS = 6
MAX_BLOCKS = 8  # residual blocks in a level
MAX_LAYERS = 64  # transformer layers in a block or a text encoder

ConfigT = TypeVar("ConfigT")
Shapes = Mapping[str, tuple[int, ...]]

_INPUTS = {5: "a depth-to-image", 7: "an upscaling", 8: "an instruct-pix2pix"}
_QUANTISED = (".scale_weight", ".weight_scale", ".absmax")


class UnusableError(Exception):
    pass


@contextmanager
def naming(source: object) -> Iterator[None]:
    try:
        yield
    except UnusableError as error:
        raise ModelError(f"{source}: {error}") from None


def unsupported(what: str) -> UnusableError:
    return UnusableError(f"{what} is not supported yet. Use a plain SD 1, SD 2 or SDXL model.")


def damaged(how: str) -> UnusableError:
    return UnusableError(f"{how}. The model is damaged or of an unknown design; download it again or use another.")


@dataclass(frozen=True)
class Network(Generic[ConfigT]):
    config: ConfigT
    tensors: Named  # those that the graphs read, and no others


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
    return Network(config, _checked("UNet", shapes_of(unet(config, 1, 8, 8, CHUNK_LENGTH)), tensors))


def require_sane_sizes(config: UNetConfig) -> None:
    """Of a UNet or its first half, before a graph is built for it."""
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
        _divisible(network, level.channels, config.groups, "groups")
        if any((*level.down, *level.up)) or (level is config.levels[-1] and any(config.middle)):
            _divisible(network, level.channels, level.heads, "heads")


def checked_vae(config: VaeConfig, tensors: Named) -> Network[VaeConfig]:
    if config.latent_channels != 4:
        raise UnusableError(
            f"this VAE has {config.latent_channels} latent channels, so it is another family's. Use one with 4."
        )
    require_within("VAE levels", len(config.channels), MAX_LEVELS)
    require_within("residual blocks in a level", config.blocks, MAX_BLOCKS)
    for channels in config.channels:
        _divisible("VAE", channels, config.groups, "groups")
    shapes = shapes_of(vae_decoder(config, 1, 1, 1), vae_encoder(config, 1, config.scale, config.scale))
    return Network(config, _checked("VAE", shapes, tensors))


def checked_clip(config: ClipConfig, tensors: Named, *, penultimate: bool = False) -> Network[ClipConfig]:
    """SDXL reads the `penultimate` layer, so some of its files leave out what follows."""
    require_within("text encoder layers", config.layers, MAX_LAYERS)
    _divisible("text encoder", config.width, config.heads, "heads")
    shapes = shapes_of(clip(config, 1, config.layers, normed=True))
    if penultimate and not shapes.keys() <= tensors.keys():
        shapes = shapes_of(clip(config, 1, config.layers - 1, normed=False))
    # Training sometimes appends rows for new words.
    rows = max((VOCABULARY, *tensors[TOKEN_TABLE].shape[:1])) if TOKEN_TABLE in tensors else VOCABULARY
    tables = {TOKEN_TABLE: (rows, config.width), POSITION_TABLE: (CHUNK_LENGTH, config.width)}
    return Network(config, _checked("text encoder", {**tables, **shapes}, tensors))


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


def checked_whole(network: str, shapes: Shapes, tensors: Named) -> dict[str, FileTensor]:
    """For add-ons. Their many variants differ by a few more layers, which must not be passed over."""
    checked = _checked(network, shapes, tensors)
    if spare := sorted(tensors.keys() - checked.keys()):
        raise UnusableError(
            f"this {network} is a variant that is not supported: it has {len(spare)} unknown tensors, "
            f"such as {tensors[spare[0]].key[:100]!a}. Use a plain one."
        )
    return checked


def _depths(config: UNetConfig) -> list[int]:
    return [*config.middle, *(depth for level in config.levels for depth in (*level.down, *level.up))]


def require_within(what: str, count: int, limit: int) -> None:
    if not 1 <= count <= limit:
        raise damaged(f"there are {count} {what}, outside the limits of 1 to {limit}")


def _divisible(network: str, channels: int, parts: int, what: str) -> None:
    if not channels or not parts or channels % parts:
        raise damaged(f"the {network}'s {channels} channels do not divide into {parts} {what}")


def shapes_of(*graphs: Graph) -> Shapes:
    return {weight.names[0]: weight.shape for graph in graphs for weight in graph.weights}


def _checked(network: str, shapes: Shapes, tensors: Named) -> dict[str, FileTensor]:
    if any(name.endswith(_QUANTISED) for name in tensors):
        raise UnusableError(f"the {network} is quantised with scales, which is not supported yet. Use a float16 file.")
    if missing := [name for name in shapes if name not in tensors]:
        raise damaged(f"the {network} lacks {missing[0]}" + (f" and {len(missing) - 1} more" if missing[1:] else ""))
    for name, shape in shapes.items():
        tensor = tensors[name]
        if not tensor.is_readable:
            raise UnusableError(
                f"{tensor.key} is stored as {tensor.stored[:20]!a}, which is not supported. Use a float16 file."
            )
        if tensor.shape != shape and (len(shape) != 2 or tensor.shape != (*shape, 1, 1)):
            raise damaged(f"{tensor.key} has shape {list(tensor.shape)} where the {network} needs {list(shape)}")
    return {name: tensors[name] for name in shapes}
