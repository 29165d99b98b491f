"""A kernel's source with its constants set. Each is built as a program of its own: some compilers crash on many."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from impasto.graph.activations import CODE_NAMES

_INCLUDES = {
    "product": ("fused", "winograd", "weights"),
    "winograd_input": ("fused", "winograd"),
    "winograd_output": ("fused", "winograd"),
    "gather": ("fused",),
    "pointwise": ("fused",),
    "group_sums": ("fused",),
    "group_affine": ("fused",),
}


@dataclass(frozen=True)
class KernelVariant:
    kernel: str
    threads: int
    constants: tuple[tuple[str, int], ...]

    def __str__(self) -> str:
        return f"{self.kernel} [{' '.join(f'{name}={value}' for name, value in self.constants if value)}]"

    @property
    def source(self) -> str:
        constants = ("THREADS", self.threads), *self.constants, *CODE_NAMES.items()
        defines = "".join(f"#define {name} {value}\n" for name, value in constants)
        names = ("common", *_INCLUDES.get(self.kernel, ()), self.kernel)
        return defines + "".join(f'#line 1 "{name}.cl"\n{sources()[name]}' for name in names)


@cache
def sources() -> dict[str, str]:
    folder = files("impasto.backends.opencl") / "kernels"
    return {
        file.name.removesuffix(".cl"): file.read_text("utf-8") for file in folder.iterdir() if file.name.endswith(".cl")
    }
