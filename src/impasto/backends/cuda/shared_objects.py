"""Finds the CUDA libraries that came with torch, for the calls that torch does not expose."""

import ctypes
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch


@cache
def find_library(name: str) -> ctypes.CDLL | None:
    major = (torch.version.cuda or "13").partition(".")[0]
    # Older wheels of torch hold the libraries themselves, some with a hash in the name.
    patterns = (f"lib{name}.so.{major}*", f"lib{name}-{'[0-9a-f]' * 8}.so.{major}*", f"{name}64_{major}*.dll")
    package = Path(torch.__file__).parent
    for folder in (*package.parent.glob("nvidia/*/lib"), package / "lib"):
        for path in (path for pattern in patterns for path in sorted(folder.glob(pattern), key=lambda p: len(p.name))):
            with suppress(OSError):
                for companion in folder.glob(f"lib{name}-builtins.so.{major}*"):  # NVRTC opens it by its bare name
                    ctypes.CDLL(str(companion))
                return ctypes.CDLL(str(path))
    with suppress(OSError):
        return ctypes.CDLL(f"lib{name}.so.{major}")
    return None


def library(name: str) -> ctypes.CDLL:
    found = find_library(name)
    if found is None:
        raise RuntimeError(f"the {name} library was not found")
    return found


def checked(library: ctypes.CDLL, function: str, *arguments: object) -> None:
    """Call a function that returns a status, as all of CUDA's do."""
    if status := getattr(library, function)(*arguments):
        raise RuntimeError(f"{function} failed with status {status}")
