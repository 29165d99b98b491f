"""Amounts of memory as people write and read them."""

import math
import re
from collections.abc import Callable

from impasto.errors import RequestError

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_bytes(text: str) -> int:
    """3GiB and 3G are powers of 1024; 3GB is a power of 1000."""
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d{1,15})?)\s*([kmgt]?)(i?b?)\s*", text.lower())
    if not match:
        raise RequestError(f"{text[:40]!r} is not an amount of memory. Write it like 3GiB or 1500MiB.")
    if not (match[2] or match[3]) and float(match[1]) < 1024:
        raise RequestError(
            f"{match[1]} has no unit, so it would mean bytes. Write it like {match[1]}GiB or {match[1]}MiB."
        )
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** _POWERS[match[2]])


def format_bytes(nbytes: float, rounding: Callable[[float], int] = round) -> str:
    unit, power, digits = ("GiB", 30, 2) if nbytes >= 1 << 30 else ("MiB", 20, int(nbytes < 100 << 20))
    return f"{rounding(nbytes * 10**digits / (1 << power)) / 10**digits:.{digits}f} {unit}"


def format_need(nbytes: int) -> str:
    """An amount that is needed, rounded up: what is printed is enough."""
    return format_bytes(nbytes, math.ceil)


def format_room(nbytes: int) -> str:
    """An amount that is available, rounded down: it never reads the same as a need that exceeds it."""
    return format_bytes(nbytes + 0.999, math.floor)  # `parse_bytes` dropped the fraction of a byte
