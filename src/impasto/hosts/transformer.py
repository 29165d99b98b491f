"""What ComfyUI's and diffusers' transformers share: finding the family, and reading times and masks."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from impasto.families.common.json_config import JsonConfig
from impasto.families.common.validate import Shapes, UnusableError
from impasto.families.hosted import Calling, Callings, HostedDenoiser, find_denoiser
from impasto.hosts.tensors import HostRows, HostTensor, UnsupportedError


def find_transformer(
    callings: Callings, module: nn.Module, shapes: Shapes, settings: JsonConfig | None = None
) -> HostedDenoiser:
    """The module's family and sizes. `shapes` are those of its parameters."""
    tables = {name: tuple(buffer.shape) for name, buffer in module.named_buffers()}
    try:
        return find_denoiser(callings, type(module).__name__, {**tables, **shapes}, settings)
    except UnusableError as error:
        raise UnsupportedError(str(error).partition(". ")[0]) from None


def read_transformer(
    callings: Callings,
    module: nn.Module,
    weights: Mapping[str, HostTensor],
    settings: JsonConfig | None = None,
    further: Shapes | None = None,
) -> tuple[HostedDenoiser, dict[str, HostRows]]:
    """The module's family, and its tensors under the graph's names. `weights` are its parameters.

    `further` are the shapes of what the family counts to the denoiser, and the host keeps elsewhere.
    """
    shapes = {name: each.shape for name, each in weights.items()}
    found = find_transformer(callings, module, {**shapes, **(further or {})}, settings)
    used = {rows.key for rows in found.layers.values()}
    if spare := [name for name in weights.keys() - used if name.partition(".")[0] != found.calling.prompt_part]:
        raise UnsupportedError(f"the model has {min(spare)}")  # it would be a layer left unrun
    # A move replaces a buffer, so the one that is held here must not be the card's.
    tables = {name: HostTensor(module.get_buffer(name).cpu(), torch.device("cpu")) for name in used - weights.keys()}
    wholes = {**weights, **tables}
    return found, {name: HostRows(wholes[rows.key], rows.first, rows.shape) for name, rows in found.layers.items()}


def take_zeros(arguments: dict[str, Any], calling: Calling) -> None:
    """Take out the arguments that have to be 0, once they are seen to be."""
    for name in calling.zeros:
        if (values := arguments.pop(name, None)) is not None and values.any():
            raise UnsupportedError(f"its {name} is not 0")


def require_understood(arguments: Mapping[str, Any], ignored: Collection[str]) -> None:
    """Refuse a call that has any of these arguments, which are left over once the known ones are taken."""
    given = [name for name, value in arguments.items() if value is not None and name not in ignored]
    if given := [name for name in given if not isinstance(arguments[name], list | dict) or arguments[name]]:
        raise UnsupportedError(f"it was given {', '.join(given)}")


def timesteps_of(times: Tensor, calling: Calling, like: Tensor) -> list[float]:
    """The host's times as the family counts them, one for each row of `like`."""
    at_zero, at_one = calling.timesteps
    scaled = (times.to(like.dtype) if calling.rounds_time else times.double()) * (at_one - at_zero)
    return [at_zero + each for each in _each_row(scaled, like)]


def guidance_of(scales: Tensor | None, like: Tensor) -> list[float] | None:
    """Both hosts multiply the scale by 1000 in the type of their activations, and the embedding shows that rounding."""
    return None if scales is None else [each / 1000 for each in _each_row(scales.to(like.dtype) * 1000, like)]


def _each_row(values: Tensor, like: Tensor) -> Sequence[float]:
    numbers = values.reshape(-1).tolist()
    return numbers * len(like) if len(numbers) == 1 else numbers
