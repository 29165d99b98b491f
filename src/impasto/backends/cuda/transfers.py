"""A job's arrays to the card and back, with few copies on the host, since the card may be waiting for them."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_LEAST_PINNED_BYTES = 2 << 20  # a smaller result gains little, and many such might be kept


def to_card(array: NDArray[np.float32], device: torch.device) -> torch.Tensor:
    """The copy goes through pinned memory, because a plain one would wait for all the work before it."""
    if (pinned := _downloaded(array)) is None:
        pinned = torch.empty(array.shape, dtype=torch.float32, pin_memory=True)
        pinned.numpy()[...] = array
    return pinned.to(device, non_blocking=True)


def to_host(tensor: torch.Tensor) -> NDArray[Any]:
    """A large result stays in pinned memory and is read-only, so `to_card` can send it back from where it lies."""
    if tensor.nbytes < _LEAST_PINNED_BYTES or not tensor.is_cuda:
        return np.asarray(tensor.cpu().numpy())
    array = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor).numpy()
    array.flags.writeable = False
    return np.asarray(array)


def _downloaded(array: NDArray[np.float32]) -> torch.Tensor | None:
    """The array as a view of the tensor from `to_host` that holds it, which torch then keeps until a copy is done."""
    if array.flags.writeable or not array.flags.c_contiguous or not array.size:
        return None
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not isinstance(owner, torch.Tensor) or owner.dtype != torch.float32 or not owner.is_pinned():
        return None
    first = (array.ctypes.data - owner.data_ptr()) // array.itemsize
    return owner.view(-1)[first : first + array.size].view(array.shape)
