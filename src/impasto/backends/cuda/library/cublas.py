"""Products through cuBLASLt. torch's own wrapper can add a bias or a residual, but not both."""

import ctypes
import weakref
from collections.abc import Iterator
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache, partial
from typing import Any

import torch

from impasto.backends.cuda.kernel import Deferred, Kernel, Launch, Site
from impasto.backends.cuda.library import workspace_bytes
from impasto.backends.cuda.shared_objects import checked, library
from impasto.graph.ops import Linear
from impasto.graph.values import Precision

_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}  # cudaDataType
_COMPUTE_32F, _EPILOGUE_BIAS, _REDUCE_IN_COMPUTE_TYPE = 68, 4, 2
_TRANSPOSE_A, _EPILOGUE, _BIAS_POINTER = 3, 7, 8  # cublasLtMatmulDescAttributes_t
_MAX_WORKSPACE, _REDUCTION_MASK, _ALIGNMENT_OF_A = 1, 3, 5  # cublasLtMatmulPreferenceAttributes_t; B, C and D follow
_CHOICES = 2


class _Heuristic(ctypes.Structure):
    _fields_ = (("algorithm", c_uint64 * 8), ("workspace", c_size_t), ("rest", c_int * 6))


@cache
def _handle(device: torch.device) -> c_void_p:
    handle = c_void_p()
    checked(library("cublasLt"), "cublasLtCreate", byref(handle))
    return handle


class Matmul:
    """out = x @ other + bias + added, for matrices whose rows are contiguous. `other` may be a transposed one.

    cuBLAS is column-major, so it is asked for the transpose of all that.
    """

    def __init__(
        self,
        x: torch.Tensor,
        other: torch.Tensor,
        out: torch.Tensor,
        workspace: torch.Tensor,
        *,
        bias: torch.Tensor | None = None,
        added: torch.Tensor | None = None,
        rank: int = 0,
    ) -> None:
        self._lt = library("cublasLt")
        transposed = other.stride(1) != 1
        matrices = (other.T if transposed else other, x, out if added is None else added, out)
        layouts = [
            self._create("MatrixLayout", _TYPES[m.dtype], c_uint64(m.shape[1]), c_uint64(len(m)), c_int64(m.stride(0)))
            for m in matrices
        ]
        product = self._create("MatmulDesc", _COMPUTE_32F, _TYPES[torch.float32])
        self._set("MatmulDesc", product, _TRANSPOSE_A, c_int(transposed))
        if bias is not None:
            self._set("MatmulDesc", product, _EPILOGUE, c_int(_EPILOGUE_BIAS))
            self._set("MatmulDesc", product, _BIAS_POINTER, c_void_p(bias.data_ptr()))

        wishes = self._create("MatmulPreference")
        self._set("MatmulPreference", wishes, _MAX_WORKSPACE, c_uint64(workspace.nbytes))
        self._set("MatmulPreference", wishes, _REDUCTION_MASK, c_uint32(_REDUCE_IN_COMPUTE_TYPE))
        for index, matrix in enumerate(matrices):
            bits = matrix.data_ptr() | 256
            self._set("MatmulPreference", wishes, _ALIGNMENT_OF_A + index, c_uint32(bits & -bits))
        handle, found, count = _handle(x.device), (_Heuristic * (rank + 1))(), c_int()
        checked(
            self._lt, "cublasLtMatmulAlgoGetHeuristic", handle, product, *layouts, wishes, rank + 1, found, byref(count)
        )
        if not count.value:
            raise RuntimeError("cuBLASLt has no algorithm for this product")

        a, b, c, d = ((c_void_p(m.data_ptr()), layout) for m, layout in zip(matrices, layouts, strict=True))
        one, beta = byref(c_float(1)), byref(c_float(added is not None))
        room = (c_void_p(workspace.data_ptr()), c_size_t(workspace.nbytes))
        self._arguments = (handle, product, one, *a, *b, beta, *c, *d, byref(found[count.value - 1]), *room)

    def __call__(self) -> None:
        checked(self._lt, "cublasLtMatmul", *self._arguments, c_void_p(torch.cuda.current_stream().cuda_stream))

    def _create(self, kind: str, *arguments: object) -> c_void_p:
        made = c_void_p()
        checked(self._lt, f"cublasLt{kind}Create", byref(made), *arguments)
        weakref.finalize(self, getattr(self._lt, f"cublasLt{kind}Destroy"), made)
        return made

    def _set(self, kind: str, target: c_void_p, attribute: int, value: Any) -> None:
        checked(
            self._lt, f"cublasLt{kind}SetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value))
        )


def kernels(op: Linear, precision: Precision) -> list[Kernel]:
    if op.activation or any(value.channels % 8 for value in (op.out, *op.operands.values())):
        return []
    room = workspace_bytes(op.out.rows * op.out.channels)
    return [Kernel(f"cublas {rank}", partial(_launches, rank), room) for rank in range(_CHOICES)]


def _launches(rank: int, site: Site[Linear]) -> Iterator[Launch]:
    x, out, split = site["x"].flatten(0, -2), site["out"].flatten(0, -2), site.op.x.channels
    added = site["residual"].flatten(0, -2) if site.op.residual else None
    yield Deferred(
        Matmul, x, site["weight"][:, :split].T, out, site.scratch, bias=site.get("bias"), added=added, rank=rank
    )
    if site.op.tail:
        yield Deferred(
            Matmul, site["tail"].flatten(0, -2), site["weight"][:, split:].T, out, site.scratch, added=out, rank=rank
        )
