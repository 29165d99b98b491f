"""Finds FreeU, PAG's processors and IP-Adapters on a UNet of diffusers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from impasto.hosts.additions import FreeUAddition, PerturbedAddition, UNetAddition, picture_additions
from impasto.hosts.tensors import UnsupportedError, version
from impasto.models.freeu import FreeUScales
from impasto.pipeline.conditioning.freeu import FreeUWiring

# Each of PAG's processors cuts the rows into so many parts, and perturbs the last.
_PAG_PARTS = {"PAGIdentitySelfAttnProcessor2_0": 2, "PAGCFGIdentitySelfAttnProcessor2_0": 3}
_IP_ADAPTERS = ("IPAdapterAttnProcessor", "IPAdapterAttnProcessor2_0", "IPAdapterXFormersAttnProcessor")
ADDING_PROCESSORS = (*_PAG_PARTS, *_IP_ADAPTERS)


class DiffusersAdditions:
    """What a UNet has on it now. An IP-Adapter's own layers stay in torch, and run once for each set of pictures."""

    def __init__(self, unet: Any) -> None:
        processors = {name.removesuffix(".processor"): each for name, each in unet.attn_processors.items()}
        kinds = {layer: type(each).__name__ for layer, each in processors.items()}
        self._perturbed = frozenset(layer for layer, kind in kinds.items() if kind in _PAG_PARTS)
        parts = {_PAG_PARTS[kinds[layer]] for layer in self._perturbed}
        if len(parts) > 1 or not all(layer.endswith(".attn1") for layer in self._perturbed):
            raise UnsupportedError("PAG's processors are not where its pipelines put them")
        self._parts = parts.pop() if parts else 0
        self._attending = {layer: processors[layer] for layer, kind in kinds.items() if kind in _IP_ADAPTERS}
        self._projection = unet.encoder_hid_proj if unet.config.encoder_hid_dim_type == "ip_image_proj" else None
        if self._attending and self._projection is None:
            raise UnsupportedError("an IP-Adapter lacks its projection")
        self._freeu = _freeu(unet)
        self._embeds: list[tuple[Tensor, int]] = []
        self._pictures: list[UNetAddition] = []

    @property
    def modules(self) -> list[nn.Module]:
        """The parts of the UNet that still run in torch."""
        return [self._projection, *self._attending.values()] if self._projection is not None else []

    def owns(self, weight_name: str) -> bool:
        return self._projection is not None and (weight_name.startswith("encoder_hid_proj.") or "_ip." in weight_name)

    def of_call(self, rows: int, image_embeds: Any) -> list[UNetAddition]:
        additions = [*self._freeu, *(self._attend(image_embeds) if self._projection is not None else ())]
        if self._parts:
            if rows % self._parts:
                raise UnsupportedError(f"PAG cannot cut {rows} rows into {self._parts} parts")
            marks = tuple(row >= rows - rows // self._parts for row in range(rows))
            additions.append(PerturbedAddition(self._perturbed, marks))
        return additions

    def _attend(self, image_embeds: Any) -> list[UNetAddition]:
        if not isinstance(image_embeds, list | tuple):
            raise UnsupportedError("its IP-Adapter is not given a list of image_embeds")
        if not _are_same(self._embeds, image_embeds):
            assert self._projection
            with torch.no_grad():
                tokens = [each.flatten(1, -2) for each in self._projection(list(image_embeds))]
                attended = {layer: _keys_and_values(each, tokens) for layer, each in self._attending.items()}
            self._embeds, self._pictures = [(each, version(each)) for each in image_embeds], picture_additions(attended)
        return self._pictures


def _freeu(unet: Any) -> list[UNetAddition]:
    settings = {tuple(vars(block).get(name) for name in FreeUScales._fields) for block in unet.up_blocks[:2]}
    if not any(map(all, settings)):
        return []
    if len(settings) > 1:
        raise UnsupportedError("FreeU's factors differ between its blocks")
    return [FreeUAddition(FreeUScales(*settings.pop()), FreeUWiring())]


def _keys_and_values(processor: Any, tokens: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    if any(isinstance(scale, list) for scale in processor.scale):
        raise UnsupportedError("an IP-Adapter has a scale for each picture")
    adapters = zip(tokens, processor.scale, processor.to_k_ip, processor.to_v_ip, strict=False)
    return [(to_keys(own), scale * to_values(own)) for own, scale, to_keys, to_values in adapters if scale]


def _are_same(held: Sequence[tuple[Tensor, int]], given: Sequence[Tensor]) -> bool:
    """Comparing values would wait for the card."""
    pairs = zip(held, given, strict=False)
    return len(held) == len(given) and all(old is new and count == version(new) for (old, count), new in pairs)
