"""What a back end provides. The rest of Impasto reaches devices only through this."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from impasto.backends.compiled import CompiledRoutines
from impasto.graph.ops import Op
from impasto.graph.plan import Plan, RoutineKey
from impasto.graph.values import ByteType, Precision, Value
from impasto.graph.weight import WeightFormat
from impasto.tensors.stored import Tensors

# A float32 array on the device, outside the arena. It supports indexing, and arithmetic with its own kind or a float.
Array = Any
ConvMode = Literal["auto", "winograd", "direct", "im2col"]


def as_pixels(values: NDArray[np.float32]) -> NDArray[np.uint8] | None:
    """Values in -1..1 as bytes, rounded as diffusers does, or None if any is not finite."""
    if not np.isfinite(values).all():
        return None
    return np.asarray(np.rint(np.clip(values * 127.5 + 127.5, 0, 255)), np.uint8)


class Weights(ABC):
    """One network's weights on a device. Each is packed when a plan first needs it, and only once."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory that the weights packed so far take."""

    @abstractmethod
    def replace(self, tensors: Tensors) -> bool:
        """Repack in place from another checkpoint of the same architecture, so that bound programs stay valid.

        A tensor that equals the one it replaces (see `differs`) need not be read again. Returns False, having changed
        nothing, if the new tensors need another layout, or are not in the formats that were packed.
        """


class Program(ABC):
    """A plan bound to weights and to the arena. Programs share the arena: using one spoils the ports of the others."""

    plan: Plan

    @abstractmethod
    def port(self, value: Value) -> Any:
        """An input or output as an array that lies in the arena and has the plan's precision."""

    @abstractmethod
    def run(self, routine: RoutineKey) -> None:
        """Start a routine. It may still be running on return; later calls wait their turn."""

    def write(self, value: Value, array: Array) -> None:
        """Copy an Array, or part of a port, into a port; it is broadcast and converted."""
        self.port(value)[...] = array

    def write_parts(self, parts: Mapping[Value, Any]) -> None:
        """Fill several ports, each from a part of another port that has its shape."""
        for value, part in parts.items():
            self.write(value, part)

    def read(self, value: Value) -> Array:
        return self.port(value).astype(np.float32)


class Backend(ABC):
    device: str  # as --device spells it
    description: str  # for people: the chip and what is used of it
    fingerprint: str  # engines and pins are stored under it, so no release may reword it
    kernels_version = 1  # raising it drops stored timings. Engines stay: a choice that is gone gives way to the default
    precisions: tuple[Precision, ...]  # the first is what "auto" means
    byte_types: tuple[ByteType, ...] = ()  # those of them that a pass gives to products, in a plan of 16 bits
    has_fast_bf16 = False  # whether bfloat16 speeds up its products, though "auto" means float32
    weight_formats: Collection[WeightFormat] = ()  # the formats that it keeps as stored; others become floats
    runs_only_engines = False  # whether a denoiser runs compiled whole, by another library, and so needs an engine
    largest_allocation: int | None = None  # where a device limits one buffer: plans are cut to it
    streams = False  # whether its programs fill slots, so that weights need not be resident
    slots = 2  # that a step's streamed weights pass through
    streams_over_a_bus = False  # whether filling slots can take as long as the arithmetic, and has to keep pace with it
    band_pixels: int | None = None  # the smallest band that keeps it busy; with None, bands are cut only to spill

    # Planning. None of it allocates or touches the device.

    @abstractmethod
    def accepts(self, op: Op, precision: Precision) -> bool:
        """Whether there is a kernel for an op with these fused fields. An op with none must be accepted."""

    @abstractmethod
    def kernels(self, op: Op, precision: Precision) -> Sequence[str]:
        """The kernels that can run an op, the default first. All read the same packed weights."""

    def scratch_bytes(self, op: Op, kernel: str, precision: Precision) -> int:
        """What the kernel needs in the arena while it runs."""
        return 0

    def storage(self, precision: Precision) -> Precision:
        """The precision that activations are stored in when arithmetic has this one."""
        return precision

    def adopt(self, plan: Plan, compiled: CompiledRoutines) -> Plan:
        """The plan, with these routines marked to run compiled and room for that. It serves `runs_only_engines`."""
        return plan

    @property
    def fixed_scratch_bytes(self) -> int:
        """The scratch that all threads together hold outside the arena, whatever the plan."""
        return 0

    @abstractmethod
    def weights_bytes(self, ops: Iterable[Op], precision: Precision, tensors: Tensors | None) -> int:
        """What these ops' weights take once packed in their formats. Without `tensors`, floats count as float16."""

    def staging_bytes(self, plan: Plan, reading_bytes: int) -> int:
        """What a plan's moves take outside the arena, if the host reads a streamed tensor in `reading_bytes`."""
        return reading_bytes

    def packing_bytes(self, ops: Iterable[Op], precision: Precision, tensors: Tensors) -> int:
        """What packing these ops' weights takes on the device for a moment, beyond the reserve."""
        return 0

    # Memory.

    @abstractmethod
    def free_bytes(self) -> int | None:
        """What could still be allocated, if that can be known."""

    @property
    def reserve_bytes(self) -> int:
        """An estimate of what the process, driver and libraries take beside weights and arena."""
        return 0

    @property
    def unspent_reserve_bytes(self) -> int:
        """The part of the reserve that `free_bytes` may still count as free."""
        return 0

    @property
    def capacity_bytes(self) -> int | None:
        """All the memory of a device that has its own."""
        return None

    @property
    def host_reserve_bytes(self) -> int | None:
        """For a device with memory of its own, an estimate of what the process takes on the host."""
        return None

    def compiling_bytes(self, plans: Iterable[Plan]) -> int:
        """An estimate of what the process takes on the host beyond that, if these plans have kernels to compile."""
        return 0

    def pinnable_bytes(self) -> int:
        """How much of the streamed weights the host could hold ready for the device."""
        return 0

    def allow_pinned(self, nbytes: int) -> None:  # noqa: B027
        """Let the programs that are bound from now on have so much of their streamed weights held ready."""

    @property
    @abstractmethod
    def arena_bytes(self) -> int: ...

    @abstractmethod
    def resize_arena(self, nbytes: int) -> None:
        """Replace the arena; 0 frees it. Programs bound before must be dropped first."""

    # Running.

    @abstractmethod
    def load(self, tensors: Tensors, precision: Precision) -> Weights:
        """A store for these tensors, which reads nothing yet. Dropping it and its programs frees its memory."""

    @abstractmethod
    def bind(self, plan: Plan, weights: Weights) -> Program:
        """Pack, compile and capture all that the plan needs, so that running it does none of that.

        Only streamed weights are left for later: each run reads them from the store's tensors.
        """

    def upload(self, array: NDArray[np.float32]) -> Array:
        return array

    def download(self, array: Array) -> NDArray[np.float32]:
        """The array on the host, once the work that it depends on is done. It may be read-only."""
        return np.asarray(array)

    def is_finite(self, array: Array) -> bool:
        """Whether the array is free of NaN and infinity. This waits for all the work started so far."""
        return bool(np.isfinite(self.download(array)).all())

    def download_pixels(self, array: Array) -> NDArray[np.uint8] | None:
        """The result of `as_pixels`, worked out where the array is."""
        return as_pixels(self.download(array))

    def philox_noise(self, seeds: Sequence[int], draw: int, shape: Sequence[int]) -> Array | None:
        """One draw of each seed's Philox noise, as [len(seeds), *shape], or None if that is left to the host."""
        return None

    def fence(self) -> Callable[[], None]:
        """A function that waits for all the work started so far."""
        return lambda: None

    @contextmanager
    def active(self) -> Iterator[None]:
        """A context for all use of the device, in any thread. Running out of memory leaves it as a MemoryError."""
        yield

    # Tuning.

    def anticipate(self, plans: Sequence[Plan]) -> None:  # noqa: B027
        """Do now, for all of these plans at once, what would be slower as each is bound."""

    def compile(self, work: Iterable[tuple[Op, str]], precision: Precision) -> None:  # noqa: B027
        """Compile these ops' kernels into the cache on disk, where the back end compiles at run time."""

    @abstractmethod
    def measure(self, op: Op, kernels: Sequence[str], precision: Precision) -> Mapping[str, float]:
        """Seconds per call of each kernel, on random data in memory of its own. One that cannot run is left out."""

    def take_notes(self) -> list[str]:
        """What the user should be told since the last call, such as a fallback."""
        return []

    def close(self) -> None:
        self.resize_arena(0)
