"""How weights lie on the card. Every kernel of an op reads the same layout, so an engine never repacks."""

import math
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np
import torch

from impasto.backends.base import Weights
from impasto.backends.cuda.kernel import DTYPES
from impasto.graph.ops import Conv, Linear, Op
from impasto.graph.tensors import Tensors, read_weight, stored_dtype
from impasto.graph.values import ITEM_BYTES, Precision, Weight, aligned

GATE_BLOCK = 8  # a tensor core's thread holds the same columns of every run of 8
_STAGING_BYTES = 64 << 20  # holds SD's largest float16 filter
_READERS = 4  # enough to fill a PCIe link from the page cache
_TORCH_TYPES = {
    np.dtype(np.float32): torch.float32,
    np.dtype(np.float16): torch.float16,
    np.dtype(ml_dtypes.bfloat16): torch.bfloat16,
}


@dataclass(frozen=True)
class Packing:
    """One op's weights, and how they are rearranged.

    filter: [out, 3, 3, in].
    folded: [4 x out, 2, 2, in]. Enlarging by 2 and then filtering equals four 2x2 filters, one per output phase.
    gated: GEGLU's value and gate rows alternate in runs of GATE_BLOCK, so that one thread holds both.
    A fused layer norm's gain and bias go into the matrix and its bias. The rows are also centred, which subtracts the
    input's mean; all that is left for a kernel is to divide by the input's deviation.
    """

    sources: tuple[tuple[str, Weight], ...]
    layout: Literal["plain", "filter", "folded", "gated"]

    @staticmethod
    def of(op: Op) -> "Packing":
        sources = tuple(op.weights.items())
        if isinstance(op, Conv):
            return Packing(sources, "folded" if op.upsample else "filter")
        return Packing(sources, "gated" if isinstance(op, Linear) and op.activation == "geglu" else "plain")

    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {field: weight.shape for field, weight in self.sources}
        if self.layout in ("filter", "folded"):
            outputs, inputs = shapes["weight"][:2]
            shapes["weight"] = (outputs, 3, 3, inputs) if self.layout == "filter" else (4 * outputs, 2, 2, inputs)
        if "norm_gain" in shapes:
            return {"weight": shapes["weight"], "bias": shapes["weight"][:1]}
        return shapes

    def nbytes(self, precision: Precision) -> int:
        return sum(aligned(math.prod(shape) * ITEM_BYTES[precision]) for shape in self.shapes().values())

    def place(self, memory: torch.Tensor, offset: int, precision: Precision) -> dict[str, torch.Tensor]:
        placed = {}
        for field, shape in self.shapes().items():
            nbytes = math.prod(shape) * ITEM_BYTES[precision]
            placed[field] = memory[offset : offset + nbytes].view(DTYPES[precision]).view(shape)
            offset += aligned(nbytes)
        return placed

    def rearranged(self, stored: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if "norm_gain" in stored:
            matrix = stored["weight"].float()
            bias = (matrix * stored["norm_bias"]).sum(1) + stored.get("bias", 0)
            matrix *= stored["norm_gain"]
            stored = {"weight": matrix.sub_(matrix.mean(1, keepdim=True)), "bias": bias}
        if self.layout == "gated":
            return {f: t.unflatten(0, (2, -1, GATE_BLOCK)).transpose(0, 1).flatten(0, 2) for f, t in stored.items()}
        if self.layout == "filter":
            return stored | {"weight": stored["weight"].permute(0, 2, 3, 1)}
        if self.layout == "folded":
            taps = stored["weight"].permute(0, 2, 3, 1).float()
            return stored | {"weight": torch.cat([both for rows in _phases(taps, 1) for both in _phases(rows, 2)])}
        return stored


def _phases(taps: torch.Tensor, axis: int) -> list[torch.Tensor]:
    """Along one axis, an even output sees its input pixel through taps 1 and 2, an odd one through taps 0 and 1."""
    first, middle, last = taps.unbind(axis)
    return [torch.stack([first, middle + last], axis), torch.stack([first + middle, last], axis)]


class CudaWeights(Weights):
    def __init__(self, tensors: Tensors, precision: Precision, device: torch.device) -> None:
        self._tensors, self._precision, self._device = tensors, precision, device
        self._packed: dict[Packing, dict[str, torch.Tensor]] = {}

    def __getitem__(self, op: Op) -> dict[str, torch.Tensor]:
        return self._packed[Packing.of(op)]

    @property
    def nbytes(self) -> int:
        return sum(packing.nbytes(self._precision) for packing in self._packed)

    def pack(self, ops: Iterable[Op]) -> None:
        """Pack what is not packed yet, into one allocation."""
        needed = [packing for packing in dict.fromkeys(map(Packing.of, ops)) if packing not in self._packed]
        sizes = [packing.nbytes(self._precision) for packing in needed]
        if not needed:
            return
        memory = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
        placed, offset = {}, 0
        for packing, size in zip(needed, sizes, strict=True):
            placed[packing] = packing.place(memory, offset, self._precision)
            offset += size
        self._fill(placed)
        self._packed |= placed

    def replace(self, tensors: Tensors) -> bool:
        self._tensors = tensors
        self._fill(self._packed)
        return True

    def _fill(self, placed: dict[Packing, dict[str, torch.Tensor]]) -> None:
        local, card = threading.local(), threading.Lock()
        on_card = self._device.type == "cuda"

        def read(weights: dict[str, Weight]) -> dict[str, torch.Tensor]:
            """Into this thread's pinned buffer, if they fit."""
            dtypes = {field: stored_dtype(weight, self._tensors) for field, weight in weights.items()}
            sizes = [weight.size * dtypes[field].itemsize for field, weight in weights.items()]
            if not hasattr(local, "staging"):
                local.staging = torch.empty(_STAGING_BYTES, dtype=torch.uint8, pin_memory=on_card)
            total = sum(map(aligned, sizes))
            free = local.staging if total <= _STAGING_BYTES else torch.empty(total, dtype=torch.uint8)
            staged = {}
            for (field, weight), nbytes in zip(weights.items(), sizes, strict=True):
                read_weight(weight, self._tensors, free[:nbytes].numpy().view(dtypes[field]))
                staged[field] = free[:nbytes].view(_TORCH_TYPES[dtypes[field]]).view(weight.shape)
                free = free[aligned(nbytes) :]
            return staged

        def fill(packing: Packing) -> None:
            sources = dict(packing.sources)
            if packing.layout == "plain" and "norm_gain" not in sources:  # a part at a time: a stack can be 650 MiB
                for field, weight in sources.items():
                    parts = [Weight((name,), (math.prod(self._tensors[name].shape),)) for name in weight.names]
                    targets = placed[packing][field].view(-1).split([part.size for part in parts])
                    for part, target in zip(parts, targets, strict=True):
                        target.copy_(read({field: part})[field].to(self._device))
                return
            staged = read(sources)
            with card:  # rearranging takes several copies of a weight, and a small card has room for only one such
                rearranged = packing.rearranged({field: tensor.to(self._device) for field, tensor in staged.items()})
                for field in placed[packing]:
                    placed[packing][field].copy_(rearranged.pop(field))

        # The readers use the default stream, and kernels read weights without waiting for the kernel before them.
        settle = torch.cuda.synchronize if on_card else lambda device: None
        settle(self._device)
        pool = ThreadPoolExecutor(_READERS)
        try:
            list(pool.map(fill, placed))
        finally:
            pool.shutdown(cancel_futures=True)
        settle(self._device)
        torch.cuda.empty_cache()
