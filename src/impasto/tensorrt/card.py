"""The little that TensorRT needs of the card: memory and a stream. Both are torch's, on its current device."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from impasto.backends.cuda import missing

if TYPE_CHECKING:
    import torch


class Identity(NamedTuple):
    name: str
    capability: tuple[int, int]


def identify() -> Identity | None:
    """None if torch has no card to use."""
    if missing():
        return None
    import torch

    return Identity(torch.cuda.get_device_name(), torch.cuda.get_device_capability())


def unusable() -> str | None:
    return missing()


def empty(shape: Sequence[int], dtype: "torch.dtype") -> "torch.Tensor":
    import torch

    return torch.empty(tuple(shape), dtype=dtype, device="cuda")


def stream() -> int:
    import torch

    return int(torch.cuda.current_stream().cuda_stream)


def synchronize() -> None:
    import torch

    torch.cuda.synchronize()
