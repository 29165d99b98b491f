"""The cuda back end."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain, pairwise
from weakref import WeakSet

import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray

from impasto.backends.base import Array, Backend, Program, Weights
from impasto.backends.cuda import clock, dispatch
from impasto.backends.cuda.card import Card
from impasto.backends.cuda.compiled_plans import compiling_bytes, mark_compiled
from impasto.backends.cuda.feeding import Feeder
from impasto.backends.cuda.kernel import Kernel, Launch, Site
from impasto.backends.cuda.launching import capture, compile_all
from impasto.backends.cuda.library import torch_ops
from impasto.backends.cuda.merging import band_rows
from impasto.backends.cuda.nvrtc_kernels.noise import philox_noise
from impasto.backends.cuda.packing import Packing
from impasto.backends.cuda.pinned_weights import PinnedWeights
from impasto.backends.cuda.program import CudaProgram
from impasto.backends.cuda.sample_sites import empty_site
from impasto.backends.cuda.transfers import to_card, to_host
from impasto.backends.cuda.uploading import RING_BYTES, Uploader
from impasto.backends.cuda.weights import CudaWeights
from impasto.backends.host_memory import pinnable_host_bytes
from impasto.errors import DeviceError
from impasto.graph.encoding import encoding_names
from impasto.graph.ops import Op
from impasto.graph.plan import Plan, Routine
from impasto.graph.ring import SLOT_NAME
from impasto.graph.signature import Signature, signature
from impasto.graph.values import Precision
from impasto.graph.weight import WeightFormat
from impasto.tensors.patches import PatchedTensor
from impasto.tensors.stored import Tensors

_MOST_REMEMBERED_OPS = 4096
_CODE_BYTES = 192 << 20  # with the graphs and the libraries' workspaces
_PACKING_BYTES = 256 << 20  # the temporaries of packing, unless a layer is so large that they are counted by themselves
_MERGING_BYTES = 160 << 20  # cuBLAS's code, and its workspace for each stream
_PROCESS_BYTES = 1152 << 20  # on the host: Python, torch and the driver
_PINNED_SHARE = 2 / 3  # of the host's free memory; the rest is for other programs, and for the files' pages


class CudaBackend(Backend):
    kernels_version = 2
    streams = streams_over_a_bus = True
    slots = 3  # with two, either the bus or the card waits whenever a layer is slower or larger than the one before

    def __init__(self, card: Card) -> None:
        self.card, self.device = card, str(card.device)
        self.description = f"{card.name}, compute capability {card.capability[0]}.{card.capability[1]}"
        self.fingerprint = f"cuda {card.name}"
        self.precisions = ("f16", "bf16", "f32") if card.capability >= (8, 0) else ("f16", "f32")
        if card.has_faulty_float16:
            self.precisions = ("f32", "f16")
        self.byte_types = card.byte_types
        self.precisions += self.byte_types
        self._uploader = Uploader(card.device)
        self._feeder, self._pinned = Feeder(card.device), PinnedWeights(card.device)
        self._arena = torch.empty(0, dtype=torch.uint8)
        self._notes = card.shortcomings()
        self._has_run = False
        self._failed: set[str] = set()
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._candidates: LRUCache[tuple[Signature, Precision], dict[str, Kernel]] = LRUCache(_MOST_REMEMBERED_OPS)

    @property
    def weight_formats(self) -> Collection[WeightFormat]:  # type: ignore[override]
        return encoding_names() if self.card.nvrtc else ()

    def accepts(self, op: Op, precision: Precision) -> bool:
        return dispatch.accepts(op, precision, self.card)

    def kernels(self, op: Op, precision: Precision) -> Sequence[str]:
        return list(self._kernels(op, precision))

    def scratch_bytes(self, op: Op, kernel: str, precision: Precision) -> int:
        return self._kernels(op, precision)[kernel].scratch_bytes

    @property
    def fixed_scratch_bytes(self) -> int:
        return 0 if self.card.triton else torch_ops.TEMPORARY_BYTES

    def weights_bytes(self, ops: Iterable[Op], precision: Precision, tensors: Tensors | None) -> int:
        return sum(packing.nbytes(precision) for packing in set(map(Packing.of, ops)))

    def staging_bytes(self, plan: Plan, reading_bytes: int) -> int:
        """Bands run on torch's kernels, whose temporaries the fixed scratch counts only where Triton is missing."""
        spills = any(routine.spill_bytes for routine in plan.routines.values())
        return spills * (torch_ops.TEMPORARY_BYTES - self.fixed_scratch_bytes)

    def packing_bytes(self, ops: Iterable[Op], precision: Precision, tensors: Tensors) -> int:
        needs = (_packing_bytes(packing, precision, tensors) for packing in set(map(Packing.of, ops)))
        return max(0, max(needs, default=0) - _PACKING_BYTES)

    def free_bytes(self) -> int | None:
        free = torch.cuda.mem_get_info(self.card.device)[0]
        stats = torch.cuda.memory_stats_as_nested_dict(self.card.device)  # asking for one figure flattens them all
        return int(free + stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"])

    @property
    def reserve_bytes(self) -> int:
        return _CODE_BYTES + _PACKING_BYTES + self.card.processors * (4 << 20)  # a stack for every possible thread

    @property
    def unspent_reserve_bytes(self) -> int:
        """The context exists already, and so does the code once kernels have run."""
        return _PACKING_BYTES + _CODE_BYTES * (not self._has_run)

    @property
    def capacity_bytes(self) -> int | None:
        device = self.card.device
        return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None

    @property
    def host_reserve_bytes(self) -> int:
        return _PROCESS_BYTES + RING_BYTES

    def compiling_bytes(self, plans: Iterable[Plan]) -> int:
        return compiling_bytes(plans, self.card)

    def pinnable_bytes(self) -> int:
        return int(_PINNED_SHARE * pinnable_host_bytes(self._pinned.nbytes))

    def allow_pinned(self, nbytes: int) -> None:
        self._pinned.limit(nbytes)
        self._uploader.keep(not nbytes)  # the host's memory is better spent on what every step needs

    @property
    def arena_bytes(self) -> int:
        return self._arena.nbytes

    def resize_arena(self, nbytes: int) -> None:
        self._arena = torch.empty(0, dtype=torch.uint8)
        torch.cuda.empty_cache()
        self._arena = torch.zeros(nbytes, dtype=torch.uint8, device=self.card.device)

    def load(self, tensors: Tensors, precision: Precision) -> Weights:
        return CudaWeights(tensors, precision, self.card, self._uploader)

    def bind(self, plan: Plan, weights: Weights) -> Program:
        assert isinstance(weights, CudaWeights)
        # torch would keep the memory of released weights until an allocation failed, which on Windows none does.
        torch.cuda.empty_cache()
        self._feeder.touch(math.inf)
        weights.prepare(plan)
        pinned = self._pinned.of(plan, weights, self._arena)
        program = CudaProgram(plan, weights, self._arena, self.card, self._feeder, pinned)
        sites = {name: list(zip(program.sites(name), r.calls, strict=True)) for name, r in plan.routines.items()}
        drafts = {
            name: [list(self._kernels(site.op, plan.precision)[call.kernel].launches(site)) for site, call in pairs]
            for name, pairs in sites.items()
        }
        self._compile_launches(launch for routine in drafts.values() for draft in routine for launch in draft)
        for name, pairs in sites.items():
            self._clear_slots(routine := plan.routines[name])
            tried = [
                self._tried(draft, call.kernel, site, plan.precision)
                for (site, call), draft in zip(pairs, drafts[name], strict=True)
            ]
            program.held.append(tried)
            # The host or another stream takes part in a move, so a graph ends at each.
            cuts = pairwise([*sorted({0, *routine.moves, *routine.releases}), len(tried)])
            program.replays[name] = {a: self._replay(list(chain.from_iterable(tried[a:b]))) for a, b in cuts}
        self._has_run = True
        mark_compiled(plan, self.card)
        return program

    def upload(self, array: NDArray[np.float32]) -> Array:
        return to_card(array, self.card.device)

    def download(self, array: Array) -> NDArray[np.float32]:
        return to_host(array)

    def is_finite(self, array: Array) -> bool:
        return bool(array.isfinite().all())

    def download_pixels(self, array: Array) -> NDArray[np.uint8] | None:
        pixels = (array * 127.5 + 127.5).clamp_(0, 255).round_().to(torch.uint8)
        return to_host(pixels) if self.is_finite(array) else None

    def philox_noise(self, seeds: Sequence[int], draw: int, shape: Sequence[int]) -> Array | None:
        return philox_noise(self.card, seeds, draw, shape)

    def fence(self) -> Callable[[], None]:
        event = torch.cuda.Event()
        event.record()
        return event.synchronize

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            with torch.cuda.device(self.card.device), torch.cuda.stream(self._stream), torch.no_grad():
                yield
        except RuntimeError as error:
            if isinstance(error, torch.cuda.OutOfMemoryError) or "out of memory" in str(error):
                raise MemoryError(str(error).splitlines()[0]) from error
            raise

    def anticipate(self, plans: Sequence[Plan]) -> None:
        """One plan's kernels are too few to keep the host's cores busy compiling."""
        work = {(signature(c.op), c.kernel, plan.precision): c.op for plan in plans for c in plan.calls()}
        self._compile_launches(each for (_, name, kind), op in work.items() for each in self._drafted(op, name, kind))

    def compile(self, work: Iterable[tuple[Op, str]], precision: Precision) -> None:
        self._compile_launches(launch for op, name in work for launch in self._drafted(op, name, precision))

    def _drafted(self, op: Op, name: str, precision: Precision) -> Iterable[Launch]:
        kernel = self._kernels(op, precision)[name]
        return kernel.launches(empty_site(op, precision, self.card, kernel.scratch_bytes))

    def measure(self, op: Op, kernels: Sequence[str], precision: Precision) -> Mapping[str, float]:
        return clock.measure(op, [self._kernels(op, precision)[name] for name in kernels], precision, self.card)

    def take_notes(self) -> list[str]:
        notes, self._notes = self._notes, []
        return notes

    def close(self) -> None:
        super().close()
        self._pinned.clear()
        self._uploader.forget()

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.card.device)

    def _kernels(self, op: Op, precision: Precision) -> dict[str, Kernel]:
        key = (signature(op), precision)
        if key not in self._candidates:
            self._candidates[key] = {kernel.name: kernel for kernel in dispatch.candidates(op, precision, self.card)}
        return self._candidates[key]

    def _clear_slots(self, routine: Routine) -> None:
        """Kernels are tried before their slots are filled, and may take indices from their weights."""
        for slot in (buffer for buffer in routine.buffers if buffer.name == SLOT_NAME):
            self._arena[slot.offset : slot.end].zero_()
            self.fence()()

    def _compile_launches(self, launches: Iterable[Launch]) -> None:
        compile_all(launches, self.card)

    def _replay(self, launches: list[Launch]) -> Callable[[], None]:
        """Capture launches as a graph. Graphs run one at a time, so they share a pool for torch's temporaries."""
        if not launches:
            return lambda: None
        graph = capture(launches, next((other.pool() for other in self._graphs), None))
        self._graphs.add(graph)
        return graph.replay

    def _tried(self, draft: list[Launch], chosen: str, site: Site[Op], precision: Precision) -> list[Launch]:
        """Run an op's launches once, which loads their code. If that fails, the next source of kernels takes over."""
        sources: dict[str, Kernel] = {}
        for kernel in (*self._kernels(site.op, precision).values(), dispatch.last_resort(site.op, precision)):
            sources.setdefault(_source(kernel.name), kernel)
        stand_ins = [kernel for source, kernel in sources.items() if source != _source(chosen)]
        while True:
            try:
                for launch in draft:
                    launch()
                return draft
            except torch.cuda.OutOfMemoryError:
                raise
            except Exception as error:  # compilers and libraries raise types of their own
                failure = f"{chosen} failed for {site.op.name} ({(str(error).strip() or repr(error)).splitlines()[-1]})"
                if not stand_ins:
                    raise DeviceError(f"Kernel {failure}, and no other can run it. Try --device cpu.") from error
                kernel = stand_ins.pop(0)
                if _source(chosen) not in self._failed:
                    self._failed.add(_source(chosen))
                    self._notes.append(f"Kernel {failure}; {kernel.name} takes over, which may be slower.")
                if kernel.scratch_bytes > site.scratch.nbytes:
                    site = replace(site, scratch=site.scratch.new_empty(kernel.scratch_bytes))
                chosen, draft = kernel.name, list(kernel.launches(site))


def _packing_bytes(packing: Packing, precision: Precision, tensors: Tensors) -> int:
    """A tensor arrives while the one before is still held, a LoRA is merged in float32, and a stack is joined."""
    if packing.encoding or packing.copies_codes:
        return (2 + packing.copies_codes) * packing.nbytes(precision)
    parts = [tensors[name] for weight in packing.weights for name in weight.names]
    sizes = [math.prod(part.shape) * part.dtype.itemsize for part in parts]
    merging = max((_merging_bytes(part) for part in parts if isinstance(part, PatchedTensor)), default=0)
    return 2 * max(sizes, default=0) + merging + (0 if packing.is_as_stored else 2 * sum(sizes))


def _merging_bytes(tensor: PatchedTensor) -> int:
    """The result and the one before, the base if it has to be widened, and the temporaries of a band."""
    by_column = tensor.shape[0] * (2 * tensor.dtype.itemsize + 4 * tensor.base.is_coarse) + 24 * band_rows(tensor)
    return _MERGING_BYTES + by_column * math.prod(tensor.shape[1:])


def _source(kernel: str) -> str:
    return kernel.partition(" ")[0]
