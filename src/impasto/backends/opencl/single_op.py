"""One op by itself, with a buffer for each operand: for trials and for timing."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.backends.opencl.context import Context, Place
from impasto.backends.opencl.launching import Ready, prepare, start
from impasto.backends.opencl.lowering import Form, Scratch, lower
from impasto.backends.opencl.packing import QUANTISED, Piece
from impasto.backends.opencl.port import Port, dtype_of
from impasto.backends.opencl.scratch import scratch_bytes
from impasto.backends.opencl.weights import OpenClWeights
from impasto.backends.reference.kernels import evaluate
from impasto.graph.ops import Op
from impasto.graph.values import Precision, Value
from impasto.tensors.quantised import QuantisedTensor
from impasto.tensors.stored import ArrayTensor, StoredTensor, read_weight

_PERIOD = 65_521  # a prime: drawing every element of a large operand would take longer than the op


class Alone:
    def __init__(self, op: Op, precision: Precision, stored: str, context: Context) -> None:
        self._op, self._precision, self._context = op, precision, context
        random = np.random.default_rng(0)

        def noise(shape: tuple[int, ...], scale: float, dtype: Any) -> NDArray[Any]:
            return np.resize((scale * random.standard_normal(min(_PERIOD, math.prod(shape)))).astype(dtype), shape)

        self.tensors: dict[str, StoredTensor] = {}
        if stored == "bfloat16":
            import ml_dtypes  # noqa: F401 - gives NumPy that name, and takes a second that other trials need not pay
        dtype = "float16" if stored in QUANTISED else stored
        for weight in op.weights.values():  # a stack's first part stands for all of it
            tensor: StoredTensor = ArrayTensor(noise(weight.shape, math.prod(weight.shape[1:]) ** -0.5, dtype))
            if stored in QUANTISED and len(weight.shape) > 1:
                tensor = QuantisedTensor(tensor, "q8_0" if stored == "q8" else "q4_1")
            self.tensors |= dict.fromkeys(weight.names, ArrayTensor(np.empty(0, dtype))) | {weight.names[0]: tensor}
        self._weights = OpenClWeights(self.tensors, context)
        self._weights.pack([op])

        roots = dict.fromkeys(value.root for value in (*op.operands.values(), op.out))
        self._buffers = {root: context.allocate(root.nbytes(precision)) for root in roots}
        self._scratch: list[Any] = []
        for root in list(roots)[:-1]:
            context.write(self._buffers[root], 0, noise(root.shape, 1.0, dtype_of(root, precision)))

    def port(self, value: Value) -> Port:
        return Port.of(value, self._precision, self._context, Place(self._buffers[value.root]))

    def prepare(self, kernel: str) -> list[Ready]:
        """Those that were prepared before are no longer valid."""
        op, device = self._op, self._context.device
        self._scratch.clear()
        self._scratch.append(self._context.allocate(max(scratch_bytes(op, kernel, device.largest_allocation), 16)))
        launches = lower(op, kernel, Form.of(op, kernel, self._precision, self.tensors), device)
        return list(prepare(launches, self._context, self._locate))

    def error(self, kernel: str) -> float:
        """Relative, against the reference."""
        op = self._op
        given = {field: self.port(value).astype(np.float32) for field, value in op.operands.items()}
        given |= {field: read_weight(weight, self.tensors).astype(np.float32) for field, weight in op.weights.items()}
        want = evaluate(op, given)
        self.port(op.out)[...] = np.nan
        start(self.prepare(kernel), self._context.queue, self._context.device)
        return float(np.linalg.norm(self.port(op.out).astype(np.float32) - want) / np.linalg.norm(want))

    def _locate(self, address: Value | Piece | Scratch) -> Place:
        if isinstance(address, Value):
            return Place(self._buffers[address.root], address.start * address.item_bytes(self._precision))
        if isinstance(address, Piece):
            return Place(self._weights.buffers[address])
        return Place(self._scratch[0], address.offset)
