"""Passes that run a picture's largest layers a band of rows at a time, with the result of running them whole.

A sweep is a run of ops that go down the picture together, each band through all of them. It ends where an op needs more
of a result than its own rows: a convolution its neighbours, or a group norm's reader the statistics of the whole
picture. So nothing is computed twice. These passes come last, since the others know nothing of bands.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from impasto.graph.graph import Band, Graph, Overlay, rebased
from impasto.graph.ops import Conv, GroupStats, Linear, Norm, Op, Pointwise
from impasto.graph.passes.fuse import Accepts
from impasto.graph.values import Precision, Value

_WORTH_BYTES = 96 << 20  # a sweep that needs less than this whole is left whole
_WORTH_RATIO = 1.1  # and so is one that needs little more than the network needs elsewhere
_BANDS = 128  # an overlay leads by about a band, so this many cost under 2% of the memory
_LEAST_ROWS = 4


class _Step(NamedTuple):
    ops: list[Op]
    banded: bool


def overlay_bands(graph: Graph, precision: Precision, band_pixels: int) -> Graph:
    """Lower the peak of memory at little cost in time, by writing results over the rows that a sweep has finished with.

    Only the few sweeps that make the peak are cut. `band_pixels` is the least work that keeps the device busy.
    """
    ops = _statistics_first(graph.ops)
    steps = list(_steps(ops, lambda op: _can_band(op) and not isinstance(op, GroupStats)))
    wholes, leasts = zip(*_needs(steps, _ports(graph), precision), strict=True)
    enough = max(_WORTH_BYTES, _WORTH_RATIO * max(leasts))
    steps = [_Step(step.ops, step.banded and whole > enough) for step, whole in zip(steps, wholes, strict=True)]
    if not any(step.banded for step in steps):
        return graph

    def rows(sweep: Sequence[Op]) -> int:
        _, height, width, _ = sweep[0].out.shape
        return _whole_squares(max(_LEAST_ROWS, band_pixels // width, height // _BANDS))

    return _cut(graph, _with_wide_values_halved(steps, _ports(graph)), rows, spilled=())


def spill_bands(graph: Graph, precision: Precision, largest: int) -> Graph:
    """Keep the values of over `largest` bytes in a file, and cut every op that touches one into bands of that size.

    What an op such as attention needs whole stays in memory. The graph should be fused with `accepting_bands`.
    """
    pinned = _ports(graph) | {value.root for op in graph.ops if not _can_band(op) for value in _values(op)}
    spilled = {op.out for op in graph.ops if op.out.nbytes(precision) > largest and _is_picture(op.out)} - pinned

    def is_cut(op: Op) -> bool:
        if isinstance(op, GroupStats):
            return any(value in spilled for value in op.operands.values())
        return _is_large(op, precision, largest)

    def rows(sweep: Sequence[Op]) -> int:
        most = max(value.root.nbytes(precision) for op in sweep for value in _values(op))
        return _whole_squares(largest * _height(sweep[0]) // most - 2)

    return _cut(graph, list(_steps(_statistics_first(graph.ops), is_cut)), rows, spilled)


def accepting_bands(accepts: Accepts, precision: Precision, largest: int) -> Accepts:
    """The fusions for `spill_bands`. Large ops are asked about as bands, which take a norm only when it is fused."""

    def accepts_band(op: Op) -> bool:
        if _is_large(op, precision, largest) and isinstance(op, Conv | GroupStats):
            op = replace(op, band=True) if isinstance(op, Conv) else replace(op, running=True)
        return not op.out.moments and accepts(op)

    return accepts_band


def _values(op: Op) -> tuple[Value, ...]:
    return op.out, *op.operands.values()


def _ports(graph: Graph) -> set[Value]:
    return {*graph.inputs, *graph.outputs.values()}


def _is_picture(value: Value) -> bool:
    return len(value.shape) == 4


def _height(op: Op) -> int:
    return (op.x if isinstance(op, GroupStats) else op.out).shape[1]


def _can_band(op: Op) -> bool:
    """A band is one run of memory only in a single image."""
    if not isinstance(op, Conv | Linear | Norm | Pointwise | GroupStats):
        return False
    return _is_picture(op.x) and not op.x.is_reshaped and op.out.images == 1


def _is_large(op: Op, precision: Precision, largest: int) -> bool:
    return _can_band(op) and any(_is_picture(value) and value.root.nbytes(precision) > largest for value in _values(op))


def _resamples(op: Op, field: str) -> bool:
    """Whether a row of the result reads other rows of this operand than its own."""
    return field in ("x", "tail") and (isinstance(op, Conv) or (isinstance(op, Pointwise) and op.upsample))


def _whole_squares(rows: int) -> int:
    """At most this many rows, in whole squares of Winograd's. Upsampling needs an even count, so at least two."""
    return rows // 12 * 12 or next((fewer for fewer in (6, 4) if fewer <= rows), 2)


def _statistics_first(ops: Iterable[Op]) -> list[Op]:
    """Take each norm's statistics as soon as its input is written, so that the sweep that writes it ends there."""
    ordered: list[Op] = []
    for op in ops:
        place = len(ordered)
        if isinstance(op, GroupStats):
            read = {value.root for value in op.operands.values()}
            while place and ordered[place - 1].out not in read:
                place -= 1
        ordered.insert(place, op)
    return ordered


def _steps(ops: Iterable[Op], is_cut: Callable[[Op], bool]) -> Iterator[_Step]:
    """The ops in order: sweeps of those that are to be cut, and the others one by one."""
    sweep: list[Op] = []
    for op in ops:
        cut, written = is_cut(op), {earlier.out for earlier in sweep}
        waits = any(value.root in written and _resamples(op, field) for field, value in op.operands.items())
        if sweep and (not cut or waits or isinstance(sweep[-1], GroupStats) or _height(op) != _height(sweep[0])):
            yield _Step(sweep, banded=True)
            sweep = []
        if cut:
            sweep.append(op)
        else:
            yield _Step([op], banded=False)
    if sweep:
        yield _Step(sweep, banded=True)


def _last_steps(steps: Sequence[_Step]) -> dict[Value, int]:
    return {value.root: index for index, step in enumerate(steps) for op in step.ops for value in _values(op)}


def _needs(steps: Sequence[_Step], ports: Collection[Value], precision: Precision) -> Iterator[tuple[int, int]]:
    """For each step, the bytes of temporaries in use at its peak when it runs whole, and at best when it is cut."""
    ops = [op for step in steps for op in step.ops]
    last = {value.root: op for op in ops for value in _values(op)}

    def nbytes(values: Iterable[Value]) -> int:
        return sum(value.nbytes(precision) for value in set(values) if value not in ports)

    live = 0
    for step in steps:
        before, whole = live, 0
        for op in step.ops:
            dying = [value.root for value in _values(op) if last[value.root] is op]
            in_place = (donor := op.operands.get(op.in_place or "")) in dying and donor and donor.shape == op.out.shape
            whole = max(whole, live + nbytes([] if in_place else [op.out]))
            live += nbytes([op.out]) - nbytes(dying)
        yield whole, max(before, live) if step.banded else whole


def _with_wide_values_halved(steps: list[_Step], ports: Collection[Value]) -> list[_Step]:
    """Store as two runs of channels a value that one sweep writes and the next turns into two results.

    Two results cannot both be written over one value, since each is one run of memory. The VAE's widest is such a one.
    """
    last = _last_steps(steps)
    for index, step in enumerate(steps):
        wide = step.ops[-1].out
        final = steps[last[wide]]
        results = [op.out for op in final.ops if last[op.out] > last[wide] and op.out.shape[:3] == wide.shape[:3]]
        if not (step.banded and final.banded and len(results) > 1 and results[0].channels < wide.channels):
            continue
        readers = [op for later in steps[index + 1 :] for op in later.ops if wide in (v.root for v in _values(op))]
        if wide in ports or not all(_takes_halves(op, wide) for op in readers):
            continue
        views = wide.view(0, cut := results[0].channels), wide.view(cut, wide.channels - cut)
        x, tail = copies = [Pointwise(out=Value(wide.name, view.shape), x=view) for view in views]
        step.ops.extend(copies)
        halves: dict[str, Any] = {"x": x.out, "tail": tail.out}
        for later in steps[index + 1 :]:
            later.ops[:] = [replace(op, **halves) if op in readers else op for op in later.ops]
    return steps


def _takes_halves(op: Op, wide: Value) -> bool:
    fields = [field for field, value in op.operands.items() if value.root is wide]
    return isinstance(op, Conv | Linear | GroupStats) and fields == ["x"] and op.tail is None


def _cut(
    graph: Graph, steps: Sequence[_Step], rows: Callable[[Sequence[Op]], int], spilled: Collection[Value]
) -> Graph:
    """The graph of these steps, with each sweep cut into bands of `rows`."""
    ports, last = _ports(graph), _last_steps(steps)
    ops: list[Op] = []
    bands: dict[Value, Band] = {}
    overlays: dict[Value, Overlay] = {}
    for index, (sweep, banded) in enumerate(steps):
        if not banded:
            ops += sweep
            continue
        written = [op.out for op in sweep if _is_picture(op.out)]
        passing = {value for value in written if last[value] == index and value not in ports}  # never stored whole
        calls = list(_in_bands(sweep, rows(sweep), passing, bands))
        ops += calls
        held = [value.root for op in sweep for value in _values(op) if _is_picture(value)]
        held = [value for value in dict.fromkeys(held) if not (value in ports or value in spilled or value in passing)]
        dying = [value for value in held if last[value] == index]
        overlays |= _overlays(calls, bands, [value for value in written if value in held], dying)
    return Graph(tuple(ops), graph.outputs, bands, overlays, frozenset(spilled))


def _in_bands(sweep: Sequence[Op], rows: int, passing: Collection[Value], bands: dict[Value, Band]) -> Iterator[Op]:
    """A sweep's ops for each band in turn. Their values are entered in `bands`, except those that are `passing`."""
    height, moments = _height(sweep[0]), None
    made: dict[tuple[Value, int, int], Value] = {}

    def band(value: Value, first: int, end: int) -> Value:
        if (key := (value.root, first, end)) not in made:
            made[key] = replace(value.root, shape=(1, end - first, *value.root.shape[2:]))
            if value.root not in passing:
                bands[made[key]] = Band(value.root, first)
        return rebased(value, made[key])

    for first, op in product(range(0, height, rows), sweep):
        end, changes = min(first + rows, height), dict[str, Any]()
        for field, value in op.operands.items():
            if _is_picture(value):
                changes[field] = band(value, *(_window(op, first, end) if _resamples(op, field) else (first, end)))
        if isinstance(op, GroupStats):
            running = end < height
            out = Value(op.name, (1, 3, op.groups), "f32") if running else op.out
            yield replace(op, out=out, earlier=moments, running=running, **changes)
            moments = out
            continue
        if isinstance(op, Conv):
            changes |= {"band": True, "above": first * op.stride - (_window(op, first, end)[0] << op.upsample)}
        yield replace(op, out=band(op.out, first, end), **changes)


def _window(op: Op, first: int, end: int) -> tuple[int, int]:
    """The rows of x that these rows of the result read."""
    assert isinstance(op, Conv | Pointwise)
    if isinstance(op, Conv):
        first, end = first * op.stride - op.pad, (end - 1) * op.stride - op.pad + 3
    return max(first, 0) >> op.upsample, min(((end - 1) >> op.upsample) + 1, op.x.shape[1])


def _overlays(
    calls: Sequence[Op], bands: dict[Value, Band], results: Iterable[Value], dying: Iterable[Value]
) -> dict[Value, Overlay]:
    """For each result of a sweep, the value that dies in it and whose memory saves most."""
    overlays, free = {}, list(dying)
    for result in results:
        options = [Overlay(donor, _lead(calls, bands, result, donor)) for donor in free]
        savings = [min(result.rows * result.channels - lead, donor.rows * donor.channels) for donor, lead in options]
        if max(savings, default=0) > 0:
            overlays[result] = options[savings.index(max(savings))]
            free.remove(overlays[result].donor)
    return overlays


def _lead(calls: Sequence[Op], bands: dict[Value, Band], result: Value, donor: Value) -> int:
    """The elements by which the result has to start before the donor, so that no write reaches what is still unread."""
    lead, needed = 0, donor.rows * donor.channels  # the donor's first element that this call or a later one reads
    for op in reversed(calls):
        reads = (bands.get(value.root) for value in op.operands.values())
        needed = min([needed, *(read.start for read in reads if read and read.whole is donor)])
        if (written := bands.get(op.out)) and written.whole is result:
            lead = max(lead, written.start + op.out.rows * op.out.channels - needed)
    return lead
