"""Compiles CUDA C++, and keeps the result on disk. It needs no card, and several threads may use it."""

import ctypes

from impasto.backends.cuda import kernel_cache
from impasto.backends.cuda.shared_objects import checked, library

HOPPER = "90a"


def cubin(source: str, architecture: str = HOPPER) -> bytes:
    nvrtc, options = library("nvrtc"), _options(architecture)
    major, minor = ctypes.c_int(), ctypes.c_int()
    checked(nvrtc, "nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    path = kernel_cache.path_for((source, options, major.value, minor.value), ".cubin")
    if (binary := kernel_cache.read(path)) is None:
        kernel_cache.write(path, binary := _compile(nvrtc, source, options))
    return binary


def ptx(source: str, architecture: str = HOPPER) -> str:
    """The assembly that `cubin` is made from, for checking it. The machine code is made too, but not kept."""
    return _compile(library("nvrtc"), source, _options(architecture), "PTX")[:-1].decode()


def _options(architecture: str) -> tuple[bytes, ...]:
    return f"--gpu-architecture=sm_{architecture}".encode(), b"--std=c++17"


def _compile(nvrtc: ctypes.CDLL, source: str, options: tuple[bytes, ...], output: str = "CUBIN") -> bytes:
    program = ctypes.c_void_p()
    checked(nvrtc, "nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"impasto.cu", 0, None, None)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        checked(nvrtc, f"nvrtcGet{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        checked(nvrtc, f"nvrtcGet{what}", program, buffer)
        return buffer.raw

    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
            raise RuntimeError(f"NVRTC: {fetch('ProgramLog')[:-1].decode(errors='replace')}")
        return fetch(output)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
