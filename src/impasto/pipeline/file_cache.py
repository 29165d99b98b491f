"""The model files that jobs name, kept open so that the next job finds their weights still on the device."""

import os
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from cachetools import LRUCache

from impasto._files import Location
from impasto.checkpoints.sidecars import model_stamp

_MOST_OPEN = 24

T = TypeVar("T")


class FileCache:
    def __init__(self) -> None:
        self._opened: LRUCache[Hashable, tuple[Hashable, Any]] = LRUCache(_MOST_OPEN)

    def open(self, opener: Callable[..., T], location: Location, *arguments: Hashable) -> T:
        """`opener(location, *arguments)`: the very object of the last such call, unless the files have changed."""
        key, now = (opener, os.fspath(location), *arguments), model_stamp(location)
        if key not in self._opened or self._opened[key][0] != now:
            self._opened[key] = now, opener(location, *arguments)
        opened: T = self._opened[key][1]
        return opened

    def clear(self) -> None:
        self._opened.clear()
