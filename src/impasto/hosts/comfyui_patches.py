"""Recognises the patches that ComfyUI's FreeU and PAG nodes, and IPAdapter plus, put on a UNet.

A patch is any function, so each is known by its name and by what it holds. Any other is refused by name.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from impasto.families.sd.key_names import unet_names
from impasto.hosts.additions import FreeUAddition, PerturbedAddition, UNetAddition, picture_additions
from impasto.hosts.ldm import require_unpatched
from impasto.hosts.tensors import UnsupportedError
from impasto.models.freeu import FreeUScales
from impasto.pipeline.conditioning.freeu import FreeUWiring

_SIDES = {"input_blocks": "input", "middle_block": "middle", "output_blocks": "output"}
_FREEU_VERSIONS = {"FreeU": 1, "FreeU_V2": 2}
_ANY_SIGMA = 1e6  # a range that is open at the start begins above this


class _AttentionBlock(NamedTuple):
    """A transformer block, as the graph and as ComfyUI's patches name it."""

    path: str
    key: tuple[str, int, int]
    transformer: int  # counted in the order in which they run
    channels: int
    heads: int


class _Unit(NamedTuple):
    """One IP-Adapter in one block."""

    block: _AttentionBlock
    callback: Any
    settings: Mapping[str, Any]


def require_recognised(options: Mapping[str, Any]) -> None:
    """Refuse a job whose `options`, the host's transformer_options, have any other patch."""
    require_unpatched({name: each for name, each in options.items() if name not in ("patches", "patches_replace")})
    for place, patch in _patches(options):
        if not _RECOGNISERS.get(place, lambda patch: False)(patch):
            raise UnsupportedError(f"the model is patched ({place}) by {_name(patch)}, which Impasto cannot apply")
    if len(options.get("patches", {}).get("output_block_patch", ())) > 1:
        raise UnsupportedError("FreeU is applied more than once")


class ComfyAdditions:
    """One job's. An IP-Adapter's keys and values are made once, by its own code."""

    def __init__(self) -> None:
        self._blocks: list[_AttentionBlock] = []
        self._pictures: dict[object, list[UNetAddition]] = {}

    def of_call(self, module: nn.Module, x: Tensor, options: Mapping[str, Any]) -> list[UNetAddition]:
        """`options` have passed `require_recognised`."""
        additions = [_freeu(patch) for patch in options.get("patches", {}).get("output_block_patch", ())]
        replaced = options.get("patches_replace", {})
        if perturbed := self._placed(module, replaced.get("attn1")):
            additions.append(PerturbedAddition(frozenset(f"{each.path}.attn1" for each in perturbed), (True,) * len(x)))
        if attending := self._placed(module, replaced.get("attn2")):
            additions += self._attend(attending, x, options)
        return additions

    def _placed(self, module: nn.Module, patches: Mapping[Any, Any] | None) -> dict[_AttentionBlock, Any]:
        """A block takes the patch for itself, or else that for its whole transformer."""
        if not patches:
            return {}
        self._blocks = self._blocks or _blocks_of(module)
        found = {block: patches.get(block.key, patches.get(block.key[:2])) for block in self._blocks}
        return {block: patch for block, patch in found.items() if patch is not None}

    def _attend(
        self, attending: Mapping[_AttentionBlock, Any], x: Tensor, options: Mapping[str, Any]
    ) -> list[UNetAddition]:
        units = [
            _Unit(block, *each)
            for block, own in attending.items()
            for each in zip(own.callback, own.kwargs, strict=True)
        ]
        if any(unit.settings["sigma_start"] < _ANY_SIGMA or unit.settings["sigma_end"] > 0 for unit in units):
            sigma = options["sigmas"][0].item()  # this waits for the card, as the patch itself does at every layer
            units = [unit for unit in units if unit.settings["sigma_end"] <= sigma <= unit.settings["sigma_start"]]
        key = (len(x), tuple(options["cond_or_uncond"]), *(id(unit.settings) for unit in units))
        if key not in self._pictures:
            attended: dict[str, list[tuple[Tensor, Tensor]]] = {}
            for unit in units:
                attended.setdefault(f"{unit.block.path}.attn2", []).extend(_attended(unit, x, options))
            self._pictures[key] = picture_additions(attended)
        return self._pictures[key]


def _patches(options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    yield from ((place, patch) for place, own in options.get("patches", {}).items() for patch in own)
    yield from ((place, patch) for place, own in options.get("patches_replace", {}).items() for patch in own.values())


def _name(patch: Any) -> str:
    """The node or the class that a patch comes from."""
    return str(getattr(patch, "__qualname__", type(patch).__name__)).partition(".")[0]


def _is_freeu(patch: Any) -> bool:
    return _name(patch) in _FREEU_VERSIONS and len(_freeu_scales(patch)) == 2


def _is_perturbed(patch: Any) -> bool:
    return getattr(patch, "__name__", "") == "perturbed_attention" and patch(None, None, patch, {}) is patch


def _is_ip_adapter(patch: Any) -> bool:
    return _name(patch) == "Attn2Replace" and all(
        _name(each) == "ipadapter_attention" and "optimized_attention" in each.__code__.co_names
        for each in patch.callback
    )


_RECOGNISERS: Mapping[str, Callable[[Any], bool]] = {
    "output_block_patch": _is_freeu,
    "attn1": _is_perturbed,
    "attn2": _is_ip_adapter,
}


def _freeu_scales(patch: Any) -> Mapping[int, tuple[float, float]]:
    """The backbone's and the skip's factors for each of the backbone's widths."""
    return inspect.getclosurevars(patch).nonlocals.get("scale_dict", {}) if inspect.isfunction(patch) else {}


def _freeu(patch: Any) -> UNetAddition:
    (b1, s1), (b2, s2) = _freeu_scales(patch).values()
    return FreeUAddition(FreeUScales(b1, b2, s1, s2), FreeUWiring(_FREEU_VERSIONS[_name(patch)], by_width=True))


def _blocks_of(module: Any) -> list[_AttentionBlock]:
    names = cast("Mapping[str, str]", unet_names({name: name for name, _ in module.named_parameters()}))
    paths = {own: name for name, own in names.items()}
    blocks, count = [], -1
    for side, place in _SIDES.items():
        for name, layer in getattr(module, side).named_modules(prefix=side):
            if hasattr(layer, "attn2"):
                parts = name.split(".")
                key = (place, 0 if place == "middle" else int(parts[1]), int(parts[-1]))
                path, count = paths[f"{name}.norm1.weight"].removesuffix(".norm1.weight"), count + (not key[2])
                blocks.append(_AttentionBlock(path, key, count, layer.attn2.to_q.out_features, layer.attn2.heads))
    return blocks


def _attended(unit: _Unit, x: Tensor, options: Mapping[str, Any]) -> list[tuple[Tensor, Tensor]]:
    """The keys and weighted values that the patch would attend to in this block, whatever its weight type.

    A copy of its function runs on one pixel, with an attention that notes its operands and gives ones. What the
    function then returns is the weight.
    """
    block, callback, settings = unit
    if settings.get("mask") is not None or "ad_params" in options:
        raise UnsupportedError("an IP-Adapter has a mask, or changes from frame to frame")
    seen, ones = [], x.new_ones(len(x), 1, block.channels)

    def attention(queries: Tensor, keys: Tensor, values: Tensor, *more: Any, **named: Any) -> Tensor:
        seen.append((keys, values))
        return ones

    copy = FunctionType(callback.__code__, callback.__globals__ | {"optimized_attention": attention})
    copy.__defaults__ = callback.__defaults__
    where = {"block": block.key[:2], "block_index": block.key[2], "transformer_index": block.transformer}
    extra = {**options, **where, "n_heads": block.heads, "original_shape": list(x.shape)}
    weight = copy(ones, ones, None, None, extra, **settings)
    if len(seen) != torch.is_tensor(weight):
        raise UnsupportedError("an IP-Adapter's patch is of an unknown version")
    return [(keys, values * weight) for keys, values in seen]
