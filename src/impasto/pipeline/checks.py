"""Checks of the values that users give, with messages that name the setting."""

import numbers
import os
import reprlib
from collections.abc import Sequence
from typing import Any

from impasto.errors import RequestError


def whole(name: str, value: Any, least: int, most: int, *, default: int) -> int:
    if value is None:
        return default
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise RequestError(f"The {name} must be a whole number from {least} to {most}, not {reprlib.repr(value)}.")
    return int(value)


def real(name: str, value: Any, least: float, most: float, *, default: float) -> float:
    if value is None:
        return float(default)
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value < least or not value <= most:
        raise RequestError(f"The {name} must be a number from {least:g} to {most:g}, not {reprlib.repr(value)}.")
    return float(value)


def check_location(name: str, value: Any) -> None:
    if not isinstance(value, str | os.PathLike):
        raise RequestError(f"The {name} must be a path, not {type(value).__name__}.")


def listed(given: Any) -> Sequence[Any]:
    """A setting that takes one value or several, as a sequence. None is empty."""
    return given if isinstance(given, list | tuple) else () if given is None else (given,)
