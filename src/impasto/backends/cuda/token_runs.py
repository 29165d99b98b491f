"""Linear layers that read or write only the last tokens of each image. Any kernel runs them, an image at a time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TypeGuard

from impasto.backends.cuda.kernel import Kernel, Launch, Site
from impasto.graph.ops import Linear, Op
from impasto.graph.values import Value


def has_runs(op: Op) -> TypeGuard[Linear]:
    return isinstance(op, Linear) and bool(op.skip or op.lead)


def one_run(op: Linear) -> Linear:
    """The plain layer that one image's run of tokens is."""
    tokens = op.x.tokens - op.skip

    def run_of(value: Value) -> Value:
        return replace(value, shape=(1, tokens, value.channels))

    return replace(
        op, x=run_of(op.x), out=run_of(op.out), residual=op.residual and run_of(op.residual), skip=0, lead=None
    )


def by_run(kernel: Kernel) -> Kernel:
    """From a kernel for `one_run`, one for the whole op."""
    return replace(kernel, launches=partial(_launches, kernel))


def _launches(kernel: Kernel, site: Site[Linear]) -> Iterator[Launch]:
    op, start = site.op, site.op.lead.tokens if site.op.lead else 0
    if op.lead:
        from impasto.backends.cuda.triton_kernels.tokens import copy_tokens

        yield copy_tokens(site.card, site["lead"], site["out"], 0, 0, start)
    firsts = {"x": op.skip, "x.scale": op.skip, "out": start, "gate": 0, "residual": 0}
    for image in range(op.x.images):
        own = {
            field: site[field][image : image + 1, first:] for field, first in firsts.items() if field in site.tensors
        }
        if op.rotations:
            own["rotations"] = site["rotations"][:, start:]
        yield from kernel.launches(replace(site, op=one_run(op), tensors={**site.tensors, **own}))
