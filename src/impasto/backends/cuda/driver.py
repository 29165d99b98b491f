"""The few driver calls that torch lacks: loading a kernel, launching it in clusters, tensor maps, and pinning."""

import ctypes
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any, TypeVar

import torch

from impasto.backends.cuda.driver_library import DRIVER_LIBRARY
from impasto.backends.cuda.shared_objects import checked

TensorMap = c_uint64 * 16
StructT = TypeVar("StructT", bound=ctypes.Structure)

_PORTABLE = 1  # CU_MEMHOSTREGISTER_PORTABLE
_MAX_DYNAMIC_SHARED = 8  # CUfunction_attribute
_CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION = 4, 6  # CUlaunchAttributeID
_UINT16, _SWIZZLE_128B, _PROMOTE_256B = 1, 3, 3  # CUtensorMapDataType, Swizzle and L2promotion


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_uint32 * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("count", c_uint32),
    )


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL(DRIVER_LIBRARY)


class Function:
    """A kernel that is loaded on the current card and takes one structure."""

    def __init__(self, binary: bytes, name: str, threads: int, shared_bytes: int) -> None:
        module, self._handle = c_void_p(), c_void_p()
        self._threads, self._shared_bytes = threads, shared_bytes
        checked(_driver(), "cuModuleLoadData", byref(module), binary)
        checked(_driver(), "cuModuleGetFunction", byref(self._handle), module, name.encode())
        checked(_driver(), "cuFuncSetAttribute", self._handle, _MAX_DYNAMIC_SHARED, shared_bytes)

    def launch(self, params: ctypes.Structure, grid: tuple[int, ...], cluster: int, *, overlap: bool) -> None:
        config, arguments = self._config(grid, cluster, overlap), (c_void_p * 1)(ctypes.addressof(params))
        checked(_driver(), "cuLaunchKernelEx", byref(config), self._handle, arguments, None)

    def resident_clusters(self, cluster: int) -> int:
        count = c_int()
        config = self._config((cluster,), cluster, False)
        checked(_driver(), "cuOccupancyMaxActiveClusters", byref(count), self._handle, byref(config))
        return count.value

    def _config(self, grid: tuple[int, ...], cluster: int, overlap: bool) -> _LaunchConfig:
        attributes = [_Attribute(_PROGRAMMATIC_SERIALIZATION, (1,))] if overlap else []
        if cluster > 1:
            attributes.append(_Attribute(_CLUSTER_DIMENSION, (cluster, 1, 1)))
        stream, array = torch.cuda.current_stream().cuda_stream, (_Attribute * len(attributes))(*attributes)
        return _LaunchConfig((*grid, 1, 1)[:3], (self._threads, 1, 1), self._shared_bytes, stream, array, len(array))


def register_host(address: int, nbytes: int) -> bool:
    """Pin whole pages for every card. torch's own call would leave a refusal for the next kernel to raise."""
    return not _driver().cuMemHostRegister_v2(c_void_p(address), ctypes.c_size_t(nbytes), _PORTABLE)


def unregister_host(address: int) -> None:
    checked(_driver(), "cuMemHostUnregister", c_void_p(address))


def aligned_structure(kind: type[StructT]) -> StructT:
    """The driver writes tensor maps only at multiples of 64 bytes, which ctypes does not promise.

    There is also room after the structure for the padding that C++ gives it.
    """
    memory = ctypes.create_string_buffer(ctypes.sizeof(kind) + 128)
    return kind.from_buffer(memory, -ctypes.addressof(memory) % 64)


def map_boxes(into: Any, tensor: torch.Tensor, *sides: int) -> None:
    """Boxes of `sides` x 64 16-bit elements, or pairs of bytes, from a tensor whose last axis is contiguous."""
    tensor = tensor.view(torch.int16)
    array = c_uint32 * tensor.dim()
    _encode("cuTensorMapEncodeTiled", into, tensor, array(64, *reversed(sides)), array(*[1] * tensor.dim()))


def map_pixels(into: Any, images: torch.Tensor, pixels: int, stride: int, pad: int) -> None:
    """Tiles of `pixels` x 64 for one tap of a 3x3 window, with `pad` zeros before each side and one after it."""
    first, last = (c_int * 2)(-pad, -pad), (c_int * 2)(-1, -1)  # how far the window's corner goes past each edge
    _encode("cuTensorMapEncodeIm2col", into, images, first, last, 64, pixels, (c_uint32 * 4)(1, stride, stride, 1))


def _encode(function: str, into: Any, tensor: torch.Tensor, *box: object) -> None:
    rank = tensor.dim()
    sides = (c_uint64 * rank)(*reversed(tensor.shape))
    apart = [1]  # torch's stride for an axis of length 1 may be anything
    for axis in range(rank - 2, -1, -1):
        apart.append(tensor.stride(axis) if tensor.shape[axis] > 1 else apart[-1] * tensor.shape[axis + 1])
    strides = (c_uint64 * (rank - 1))(*(2 * elements for elements in apart[1:]))
    address = c_void_p(tensor.data_ptr())
    checked(
        _driver(),
        function,
        byref(into),
        _UINT16,
        rank,
        address,
        sides,
        strides,
        *box,
        0,
        _SWIZZLE_128B,
        _PROMOTE_256B,
        0,
    )
    if strides[-1] * len(tensor) < 131072 and _driver_version() <= 13010:
        into[1] &= ~(1 << 21)  # these drivers set a bit that is wrong for small tensors; CUTLASS clears it too


@cache
def _driver_version() -> int:
    version = c_int()
    checked(_driver(), "cuDriverGetVersion", byref(version))
    return version.value
