"""T2I-Adapters' files, in diffusers' names or in those of their makers."""

import re

from impasto.families.common.key_names import Named
from impasto.families.common.outline import Outline
from impasto.families.common.validate import (
    MAX_BLOCKS,
    Network,
    UnusableError,
    checked_whole,
    require_within,
    shapes_of,
)
from impasto.families.sd.architecture import ARCHITECTURES, StableDiffusion
from impasto.models.t2i_adapter import T2IAdapterConfig, feature_places, t2i_adapter

_FLAT_BLOCK = re.compile(r"body\.([0-9]{1,2})\.(?=block|in_conv)")
_BLOCKS = 2  # of each feature, where the makers' files number all blocks straight through


def read_t2i_adapter(found: Named, architecture: StableDiffusion) -> Network[T2IAdapterConfig]:
    tensors = {re.sub(r"^adapter[./]", "", name): tensor for name, tensor in found.items()}
    if "conv_in.weight" not in tensors:
        raise UnusableError("this is a light T2I-Adapter, which is not supported. Use a full one, or a ControlNet.")
    if "body.0.block1.weight" in tensors:
        tensors = {_FLAT_BLOCK.sub(_nested, name): tensor for name, tensor in tensors.items()}
    outline = Outline("T2I-Adapter", tensors)
    if (config := _fitted(outline, architecture)) is None:
        family = next((each.title for each in ARCHITECTURES.values() if _fitted(outline, each)), architecture.title)
        made = f"it is for {family}, and the model is" if family != architecture.title else "it has other sizes than"
        raise UnusableError(
            f"this T2I-Adapter does not fit: {made} {architecture.title}. Use one made for the model's architecture."
        )
    require_within("blocks in the T2I-Adapter", config.blocks, MAX_BLOCKS)
    return Network(config, checked_whole("T2I-Adapter", shapes_of(t2i_adapter(config, 8, 8)), tensors))


def _nested(match: re.Match[str]) -> str:
    feature, block = divmod(int(match[1]), _BLOCKS)
    return f"body.{feature}." + f"resnets.{block}." * match.string.startswith("block", match.end())


def _fitted(outline: Outline, architecture: StableDiffusion) -> T2IAdapterConfig | None:
    widths = [outline.outputs(f"body.{index}.resnets.0.block1") for index in range(outline.count("body"))]
    places = feature_places(architecture.unet)[: len(widths)]
    unshuffle = architecture.vae.scale << places[0].halvings
    colours, spare = divmod(outline.inputs("conv_in"), unshuffle**2)
    if spare or colours not in (1, 3) or widths != [place.channels for place in places]:
        return None
    return T2IAdapterConfig(places, outline.count("body.0.resnets"), colours, unshuffle)
