"""Finds hooks and patches on a host's torch modules, and notices when a module changes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from impasto.hosts.quantised import codes
from impasto.hosts.tensors import UnsupportedError, sample, version

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")


def require_plain(
    module: nn.Module, is_known: Callable[[type], bool], is_harmless: Callable[[nn.Module], bool] = lambda layer: False
) -> None:
    """Refuse layers that compute anything but what their weights say. Hooks on `module` itself still run.

    `is_harmless` says whether a layer's replaced forward changes nothing.
    """
    for name, layer in module.named_modules():
        if layer is module:
            continue
        if not is_known(type(layer)):
            raise UnsupportedError(f"the layer {name} is a {type(layer).__name__}")
        if layer._forward_hooks or layer._forward_pre_hooks or (has_foreign_forward(layer) and not is_harmless(layer)):
            raise UnsupportedError(f"the layer {name} is hooked")
        if not layer._modules and getattr(layer, "padding_mode", "zeros") != "zeros":
            raise UnsupportedError("seamless tiling is on")


def has_foreign_forward(layer: nn.Module) -> bool:
    """Whether the instance overrides its class's forward.

    Extensions that restore a method leave the original on the instance, and that does not count.
    """
    return any(
        getattr(vars(layer)[name], "__func__", layer) is not getattr(type(layer), name, None)
        for name in ("forward", "_conv_forward")  # tiling extensions replace the second
        if name in vars(layer)
    )


@contextmanager
def with_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Give the instance this forward for a while."""
    before = {"forward": vars(module)["forward"]} if "forward" in vars(module) else {}
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        vars(module).update(before)


class ChangeDetector:
    """Tells whether a module has changed, in a few milliseconds. It reads nothing from a card.

    It compares each layer's attributes with shallow copies, which Python does by identity and in C.
    """

    def __init__(self, module: nn.Module) -> None:
        self._live: list[Any] = []
        for layer in module.modules():
            self._live.append(vars(layer))
            self._live += [
                value
                for name, value in vars(layer).items()
                if isinstance(value, dict | list) and (value or name in _HOOK_TABLES or name[0] != "_")
            ]
        self._copies = [list(value) if isinstance(value, list) else dict(value) for value in self._live]
        self._weights = [codes(weight) for weight in module.parameters()]
        self._versioned = [weight for weight in self._weights if version(weight) >= 0]
        self._samples = [sample(weight).numpy() for weight in self._weights if weight.is_cpu and weight.ndim > 1]
        self._stamp = self._take_stamp()

    def changed(self) -> bool:
        try:
            return self._live != self._copies or self._take_stamp() != self._stamp
        except (RuntimeError, ValueError):  # a tensor was replaced, and the two have no single answer to ==
            return True

    def _take_stamp(self) -> object:
        return (
            list(map(torch.Tensor.data_ptr, self._weights)),
            [weight._version for weight in self._versioned],
            [values.tobytes() for values in self._samples],
        )
