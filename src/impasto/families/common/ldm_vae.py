"""A VAE's tensors as the original LDM code names and shapes them: the inverse of `vae.vae_names`."""

from collections.abc import Iterator

from impasto.models.config import VaeConfig
from impasto.tensors.files.writing import TensorEntry
from impasto.tensors.stored import Tensors

_VAE_ATTENTION = {"group_norm": "norm", "to_q": "q", "to_k": "k", "to_v": "v", "to_out": "proj_out"}


def ldm_vae_entries(config: VaeConfig, tensors: Tensors, prefix: str) -> Iterator[TensorEntry]:
    for name, tensor in tensors.items():
        module, _, parameter = name.rpartition(".")
        key = f"{prefix}{_module(config, module)}.{parameter}"
        yield TensorEntry(key, ldm_shape(tensor.shape, as_filter=True), (tensor,))


def ldm_shape(shape: tuple[int, ...], *, as_filter: bool) -> tuple[int, ...]:
    """A matrix and a 1x1 filter are one thing to the graphs, but not to other programs."""
    if len(shape) == 1 or shape[2:] not in ((), (1, 1)):
        return shape
    return (*shape[:2], 1, 1) if as_filter else shape[:2]


def _module(config: VaeConfig, module: str) -> str:
    match module.split("."):
        case [half, "conv_norm_out"]:
            return f"{half}.norm_out"
        case [half, "mid_block", "attentions", "0", layer, *_]:
            return f"{half}.mid.attn_1.{_VAE_ATTENTION[layer]}"
        case [half, "mid_block", "resnets", index, layer]:
            return f"{half}.mid.block_{int(index) + 1}.{layer}"
        case [half, blocks, number, kind, index, layer]:
            side = blocks.removesuffix("_blocks")
            level = f"{half}.{side}.{len(config.channels) - 1 - int(number) if side == 'up' else number}"
            if kind != "resnets":
                return f"{level}.{side}sample.conv"
            return f"{level}.block.{index}.{'nin_shortcut' if layer == 'conv_shortcut' else layer}"
    return module
