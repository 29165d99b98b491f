"""Launches with their arguments set, cut up so that no display's watchdog fires."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import pyopencl as cl

from impasto.backends.opencl.context import Context, Place
from impasto.backends.opencl.device import OpenClDevice
from impasto.backends.opencl.lowering import Launch, Scratch
from impasto.backends.opencl.packing import Piece
from impasto.graph.values import Value, ceil_div

Locate = Callable[[Value | Piece | Scratch], Place]
_NOT_GIVEN = 0xFFFFFFFF  # as in common.cl


class Ready(NamedTuple):
    """What is enqueued. The kernel object is this launch's own, so running it sets no argument."""

    kernel: Any
    size: tuple[int]
    group: tuple[int]
    offset: tuple[int] | None
    flops: float


def start(launches: Iterable[Ready], queue: Any, device: OpenClDevice) -> list[Any]:
    """Enqueue launches and return their events. What lies between two flushes is one job to a driver's watchdog."""
    events, most, unflushed = [], device.flops_per_launch, 0.0
    for kernel, size, group, offset, flops in launches:
        if unflushed + flops > most:
            queue.flush()
            unflushed = 0.0
        events.append(cl.enqueue_nd_range_kernel(queue, kernel, size, group, offset))
        unflushed += flops
    queue.flush()
    return events


def prepare(launches: Iterable[Launch], context: Context, locate: Locate) -> Iterator[Ready]:
    """Set the launches' arguments. The caller keeps the buffers alive."""
    for variant, groups, arguments, flops in launches:
        kernel, values = cl.Kernel(context.program(variant), variant.kernel), []
        for argument in arguments:
            if isinstance(argument, int | float):
                values.append(struct.pack("f" if isinstance(argument, float) else "i", argument))
            else:
                buffer, offset = Place(context.nothing, _NOT_GIVEN) if argument is None else locate(argument)
                values += [buffer, struct.pack("I", offset)]
        for index, value in enumerate(values):
            kernel.set_arg(index, value)

        step = ceil_div(groups, max(1, math.ceil(flops / context.device.flops_per_launch)))
        for first in range(0, groups, step):
            count, threads = min(step, groups - first), variant.threads
            skipped = (first * threads,) if first else None
            yield Ready(kernel, (count * threads,), (threads,), skipped, flops * count / groups)
