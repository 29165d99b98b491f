"""The module that a host's memory manager loads and evicts in place of Impasto's memory."""

from collections.abc import Callable
from inspect import isfunction
from typing import Any
from weakref import ref

from torch import Tensor, nn

Conversion = Callable[[Tensor], Tensor]


class ImpastoMemory(nn.Module):
    """A module with no weights. The consoles of ComfyUI and Forge show this class's name.

    `model`'s methods answer what ComfyUI asks as it makes room.
    `on_move` is called with each move or cast of the module.
    """

    def __init__(self, *, model: Any = None, on_move: Callable[[Conversion], None] | None = None) -> None:
        super().__init__()
        self._model, self._on_move = None if model is None else ref(model), on_move

    def __getattr__(self, name: str) -> Any:
        if (model := vars(self).get("_model")) and isfunction(getattr(type(model()), name, None)):
            return getattr(model(), name)
        return super().__getattr__(name)

    def _apply(self, change: Conversion, recurse: bool = True) -> "ImpastoMemory":
        if self._on_move:
            self._on_move(change)
        return self
