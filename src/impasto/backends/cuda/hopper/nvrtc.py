"""Compiles CUDA C++ for Hopper, and keeps the result on disk. It needs no card, and several threads may use it."""

import ctypes
import hashlib
from contextlib import suppress

from impasto._files import home, write_atomically
from impasto.backends.cuda.shared_objects import checked, library

_OPTIONS = (b"--gpu-architecture=sm_90a", b"--std=c++17")


def cubin(source: str) -> bytes:
    nvrtc = library("nvrtc")
    major, minor = ctypes.c_int(), ctypes.c_int()
    checked(nvrtc, "nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    key = hashlib.sha256(repr((source, _OPTIONS, major.value, minor.value)).encode()).hexdigest()[:24]
    path = home() / "kernels" / f"{key}.cubin"
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    binary = _compile(nvrtc, source)
    with suppress(OSError):  # a read-only home only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(binary).digest() + binary)
    return binary


def _compile(nvrtc: ctypes.CDLL, source: str) -> bytes:
    program = ctypes.c_void_p()
    checked(nvrtc, "nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"impasto.cu", 0, None, None)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        checked(nvrtc, f"nvrtcGet{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        checked(nvrtc, f"nvrtcGet{what}", program, buffer)
        return buffer.raw

    try:
        if nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), (ctypes.c_char_p * len(_OPTIONS))(*_OPTIONS)):
            raise RuntimeError(f"NVRTC: {fetch('ProgramLog').decode(errors='replace')}")
        return fetch("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
