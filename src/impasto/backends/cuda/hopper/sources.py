"""From a kernel's settings to its source."""

import ctypes
from collections.abc import Mapping

import torch

from impasto.backends.cuda.kernel import FP8
from impasto.backends.cuda.modules import join_source, read_source

Divisor = ctypes.c_uint32 * 3
_KINDS = {torch.float16: "f16", torch.bfloat16: "bf16", FP8: "e4m3", torch.int8: "s8"}


def assemble(settings: Mapping[str, int], instructions: str, names: list[str], params: type[ctypes.Structure]) -> str:
    ptx, *texts = (read_source(f"hopper/{name}") for name in ("ptx.cuh", "divisor.cuh", *names))
    return join_source(settings, (ptx, instructions, *texts), f"({ctypes.sizeof(params)} + 63) / 64 * 64")


def divisor(value: int) -> tuple[int, int, int]:
    """divisor.cuh's Divisor, by Granlund and Montgomery's method."""
    shift = 31 + (value - 1).bit_length()
    return value, (1 << shift) // value + 1, shift


def wgmma(
    name: str,
    columns: int,
    dtype: torch.dtype,
    *,
    adds: bool = True,
    from_registers: bool = False,
    transposed: bool = False,
) -> str:
    """A function for a product of 64 x `columns` x 32 bytes. It names each register, so no template can write it.

    With `from_registers`, a is a fragment, and b may be `transposed`.
    """
    count, depth, kind = columns // 2, 32 // dtype.itemsize, _KINDS[dtype]
    held, register, total = ("int", "r", "s32") if dtype == torch.int8 else ("float", "f", "f32")
    sums = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"{"+" if adds else "="}{register}"(sums[{i}])' for i in range(count))
    if from_registers:
        a, inputs = "const uint32 (&a)[4]", '"l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])'
        operands, transposes = (
            f"{{{', '.join(f'%{count + i}' for i in range(1, 5))}}}, %{count}",
            f", {int(transposed)}",
        )
    else:
        a, inputs, operands, transposes = "uint64 a", '"l"(a), "l"(b)', f"%{count}, %{count + 1}", ", 0, 0"
    # Integers have no signs to flip, and bytes cannot be transposed.
    operands += f", {int(adds)}" + ", 1, 1" * dtype.is_floating_point + transposes * (dtype.itemsize == 2)
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.{total}.{kind}.{kind} {{{sums}}}, {operands};"
    body = f'asm volatile("{instruction}" : {outputs} : {inputs});'
    return f"INLINE void {name}({held} (&sums)[{count}], {a}, uint64 b) {{ {body} }}\n"
