"""From a kernel's settings to its source."""

import ctypes
from collections.abc import Mapping

import torch

from impasto.backends.cuda.kernel import FP8
from impasto.backends.cuda.modules import join_source, read_source


def assemble(settings: Mapping[str, int], instructions: str, names: list[str], params: type[ctypes.Structure]) -> str:
    ptx, *texts = (read_source(f"hopper/{name}") for name in ("ptx.cuh", *names))
    return join_source(settings, (ptx, instructions, *texts), f"({ctypes.sizeof(params)} + 63) / 64 * 64")


def wgmma(
    name: str,
    columns: int,
    dtype: torch.dtype,
    *,
    adds: bool = True,
    from_registers: bool = False,
    transposed: bool = False,
) -> str:
    """A function for one 64 x `columns` x 16 product. The instruction names each register, so no template can write it.

    With `from_registers`, a is a fragment, and b may be `transposed`.
    """
    count, depth, kind = columns // 2, 16, "bf16" if dtype == torch.bfloat16 else "f16"
    sums = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"{"+" if adds else "="}f"(sums[{i}])' for i in range(count))
    if from_registers:
        a, inputs = "const uint32 (&a)[4]", '"l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])'
        operands = (
            f"{{{', '.join(f'%{count + i}' for i in range(1, 5))}}}, %{count}, {int(adds)}, 1, 1, {int(transposed)}"
        )
    else:
        a, inputs, operands = "uint64 a", '"l"(a), "l"(b)', f"%{count}, %{count + 1}, {int(adds)}, 1, 1, 0, 0"
    if dtype == FP8:  # the same bytes hold twice the depth, and there is no transposing
        depth, kind, operands = 32, "e4m3", operands.removesuffix(", 0, 0")
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{kind}.{kind} {{{sums}}}, {operands};"
    body = f'asm volatile("{instruction}" : {outputs} : {inputs});'
    return f"INLINE void {name}(float (&sums)[{count}], {a}, uint64 b) {{ {body} }}\n"
