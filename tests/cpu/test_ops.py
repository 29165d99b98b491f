"""The shared op suite, on every kernel, stored type and instruction set that this machine can run."""

import ml_dtypes
import numpy as np
import pytest
from support.op_cases import KINDS, OP_LIMITS, op_error, random_op

from impasto.backends.cpu.backend import CpuBackend

STORED = (np.float16, np.float32, ml_dtypes.bfloat16)


@pytest.mark.parametrize("kind", KINDS)
def test_ops(kind):
    backend = CpuBackend(2)
    for seed in range(60):
        op = random_op(kind, seed, backend.accepts)
        for kernel in backend.kernels(op, "f32"):
            assert op_error(backend, op, kernel, "f32", stored=STORED[seed % 3]) < OP_LIMITS["f32"], (kernel, op)
