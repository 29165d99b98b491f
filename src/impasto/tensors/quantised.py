"""Tensors that are quantised, or widened exactly, as they are loaded."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.graph.weight import BLOCK_ELEMENTS, BlockType
from impasto.tensors.patches import PatchedTensor
from impasto.tensors.stored import StoredTensor, Tensors

_FEWEST_OUTPUTS = 16  # a network's last layer has fewer: it is tiny, and nothing averages its errors out


@dataclass(unsafe_hash=True)
class QuantisedTensor(StoredTensor):
    """A tensor that is quantised in NumPy as it is read. A back end may instead quantise `base` itself."""

    base: StoredTensor
    block_type: BlockType

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.base.shape, np.dtype(np.float16)

    def read_blocks(self) -> NDArray[np.uint8]:
        import gguf

        rows = np.ascontiguousarray(np.moveaxis(self.base.read(), 1, -1), np.float32).reshape(-1, self.shape[1])
        with np.errstate(all="ignore"):  # infinity and NaN are looked for in results
            return gguf.quantize(rows, gguf.GGMLQuantizationType[self.block_type.upper()]).reshape(-1)

    def read_into(self, out: NDArray[Any]) -> None:
        import gguf

        inputs_last = np.moveaxis(out.reshape(self.shape), 1, -1)
        with np.errstate(all="ignore"):
            values = gguf.dequantize(self.read_blocks(), gguf.GGMLQuantizationType[self.block_type.upper()])
            inputs_last[...] = values.reshape(inputs_last.shape)


def quantised(tensors: Tensors, block_type: BlockType) -> Tensors:
    """A network's matrices and filters in this type, where they can be. Reads nothing.

    Apply it after any patches.
    """
    return {name: _in_blocks(t, block_type) if _suits(name, t) else t for name, t in tensors.items()}


def widened(tensors: Tensors) -> Tensors:
    """A network's tensors with the exact values of quantised and patched ones, in float32. Reads nothing."""
    return {name: tensor.exact() for name, tensor in tensors.items()}


def _in_blocks(tensor: StoredTensor, block_type: BlockType) -> StoredTensor:
    if not isinstance(tensor, PatchedTensor):
        return tensor if tensor.block_type == block_type else QuantisedTensor(tensor, block_type)
    if tensor.base.is_coarse:  # a small change would be rounded back to the same codes, so it stays on top, in floats
        return replace(tensor, base=_in_blocks(tensor.base, block_type))
    return QuantisedTensor(tensor.exact(), block_type)


def _suits(name: str, tensor: StoredTensor) -> bool:
    if len(tensor.shape) < 2 or tensor.shape[0] < _FEWEST_OUTPUTS or tensor.shape[1] % BLOCK_ELEMENTS:
        return False
    return not name.endswith("embedding.weight")  # a table, of which only a prompt's rows are ever read
