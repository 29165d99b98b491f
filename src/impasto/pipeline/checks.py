"""Checks of the values that users give, with messages that name the setting."""

import numbers
import os
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from impasto.errors import RequestError

ChoiceT = TypeVar("ChoiceT", bound=str)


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


def switch(name: str, value: Any) -> bool:
    if value is not None and not (isinstance(value, numbers.Real | np.bool_) and value in (False, True)):
        raise RequestError(f"The setting {name} must be True or False, not {reprlib.repr(value)}.")
    return bool(value)


def one_of(name: str, value: Any, choices: Sequence[ChoiceT]) -> ChoiceT:
    """The first of the choices is the default."""
    wanted = choices[0] if value is None else str(value).lower()
    if found := next((each for each in choices if each == wanted), None):
        return found
    raise RequestError(f"Unknown {name} {wanted[:60]!r}. Choose from {', '.join(choices)}.")


def several(name: str, value: Any, parts: Sequence[str]) -> Sequence[Any]:
    """A setting that has a number for each of `parts`. It may be text with commas, as in a flag or a PNG."""
    given = value
    if isinstance(value, str):
        with suppress(ValueError):
            given = [int(word) if word.strip().isdecimal() else float(word) for word in value[:200].split(",")]
    if not isinstance(given, list | tuple) or len(given) != len(parts) or None in given:
        raise RequestError(f"The {name} must be {len(parts)} numbers, {','.join(parts)}, not {reprlib.repr(value)}.")
    return given


def check_location(name: str, value: Any) -> None:
    if not isinstance(value, str | os.PathLike):
        raise RequestError(f"The {name} must be a path, not {type(value).__name__}.")


def listed(given: Any) -> Sequence[Any]:
    """A setting that takes one value or several, as a sequence. None is empty."""
    return given if isinstance(given, list | tuple) else () if given is None else (given,)
