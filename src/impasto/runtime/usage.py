"""How much memory stages take, and the limits that they have to stay within."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

from impasto._units import format_bytes, format_need, format_room
from impasto.graph.plan import Reuse
from impasto.graph.ring import weights_key
from impasto.runtime.executor import Executor
from impasto.runtime.stage import Stage

_PIXEL_BYTES = 48  # a picture in float32, and the temporaries that turn it into bytes


@dataclass(frozen=True)
class Usage:
    weights_bytes: int  # those that are resident; the slots of the others are in the arena
    compute_bytes: int  # the arena, but for the next field, and every thread's scratch
    conditioning_bytes: int
    reserve_bytes: int  # estimated: the process or the driver, pictures on their way out, and what is being moved
    arena_bytes: int
    largest_bytes: int  # the size of the largest single buffer
    peak: str  # the network and op at which most is in use
    # For a device with memory of its own, which the fields above are about:
    pinned_bytes: int = 0  # streamed weights that the host holds ready
    host_bytes: int | None = None  # estimated: those and the process

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.compute_bytes + self.conditioning_bytes + self.reserve_bytes

    @property
    def overhead_bytes(self) -> int:
        """All that is neither weights nor arena."""
        return self.total_bytes - self.weights_bytes - self.arena_bytes


@dataclass(frozen=True)
class Limits:
    device: str
    total: int | None
    capped: bool  # whether `total` is the user's cap, and not what is free
    buffer: int | None

    @staticmethod
    def of(executor: Executor, max_memory: int | None, *, within_free: bool = True) -> "Limits":
        backend, totals = executor.backend, [] if max_memory is None else [max_memory]
        if within_free and (free := backend.free_bytes()) is not None:
            totals.append(free + executor.held_bytes + backend.reserve_bytes - backend.unspent_reserve_bytes)
        elif not within_free and max_memory is None and backend.capacity_bytes:
            totals.append(backend.capacity_bytes)
        total = min(totals, default=None)
        return Limits(backend.device, total, total == max_memory, backend.largest_allocation)

    def allow(self, usage: Usage) -> bool:
        return not self.excess(usage) and (self.total is None or usage.total_bytes <= self.total)

    def excess(self, usage: Usage) -> int:
        """The bytes by which the largest buffer exceeds the device's limit."""
        return 0 if self.buffer is None else max(0, usage.largest_bytes - self.buffer)

    def distance(self, usage: Usage) -> tuple[int, int]:
        """A key by which the usage that comes nearest to being allowed is the least."""
        return self.excess(usage), usage.total_bytes

    def room(self, usage: Usage) -> int | None:
        return None if self.total is None else self.total - usage.overhead_bytes

    def obstacle(self, usage: Usage) -> str:
        if self.excess(usage):
            sizes = format_need(usage.largest_bytes), self.device, format_room(self.buffer or 0)
            return "The job would need one buffer of {} and {} allows {}".format(*sizes)
        return f"The job would take {format_need(usage.total_bytes)} and {self._allowance}"

    def refusal(self, size: tuple[int, int], least: Usage) -> str:
        if self.excess(least):
            return f"{self.obstacle(least)}. Choose a smaller size than {size[0]}x{size[1]}."
        need = format_need(least.total_bytes)
        raise_cap = f"Pass --max-memory {need.replace(' ', '')} or more"
        way_out = raise_cap if self.capped else "Close other programs, or use another --device"
        smaller = "size" if least.compute_bytes > least.weights_bytes else "model"
        return (
            f"{size[0]}x{size[1]} needs at least {need}, and {self._allowance}.\n"
            f"  weights  {format_bytes(least.weights_bytes)}\n"
            f"  working  {format_bytes(least.compute_bytes + least.conditioning_bytes)}  (peak at {least.peak})\n"
            f"  reserve  {format_bytes(least.reserve_bytes)}  (estimated)\n"
            f"{way_out}, or choose a smaller {smaller}."
        )

    @property
    def _allowance(self) -> str:
        amount = format_room(self.total or 0)
        return f"--max-memory allows {amount}" if self.capped else f"{self.device} has {amount} for it"


def usage_of(executor: Executor, stages: Sequence[Stage], pixels: int = 0, network: str | None = None) -> Usage:
    """The memory of stages that are ready together. With `network`, only its weights are counted."""
    largest = max(stages, key=lambda stage: executor.arena_bytes([stage]))
    planned, backend = executor.plan(largest), executor.backend
    plan = planned.plan
    moving = (each for each in map(executor.plan, stages) if any(own.moves for own in each.plan.routines.values()))
    staging = max((backend.staging_bytes(each.plan, each.reading_bytes) for each in moving), default=0)
    return Usage(
        weights_bytes=executor.weights_bytes(stages, network),
        compute_bytes=plan.arena_bytes - plan.conditioning_bytes + backend.fixed_scratch_bytes,
        conditioning_bytes=plan.conditioning_bytes,
        reserve_bytes=backend.reserve_bytes + _PIXEL_BYTES * pixels + staging + executor.packing_bytes(stages),
        arena_bytes=plan.arena_bytes,
        largest_bytes=max(executor.plan(stage).plan.largest_bytes for stage in stages),
        peak=planned.peak,
    )


def with_host(usage: Usage, executor: Executor, stages: Sequence[Stage], other_bytes: int = 0) -> Usage:
    """The usage with the host's part, if the device has memory of its own. The stages need not be ready together."""
    backend = executor.backend
    if (reserve := backend.host_reserve_bytes) is None:
        return usage
    pinned = min(wanted, backend.pinnable_bytes()) if (wanted := reused_streamed_bytes(executor, stages)) else 0
    return replace(usage, pinned_bytes=pinned, host_bytes=reserve + pinned + other_bytes)


def reused_streamed_bytes(executor: Executor, stages: Sequence[Stage], least: Reuse = Reuse.SOMETIMES) -> int:
    """The size of the streamed weights that the stages use at least this often."""
    sizes = {
        (slot, weights_key(each.op)): each.nbytes
        for planned in map(executor.plan, stages)
        for slot, names in planned.slots.items()
        for routine in (planned.plan.routines[name] for name in names)
        if routine.reuse >= least
        for each in chain(*routine.segments)
    }
    return sum(sizes.values())
