"""Which engine runs one pass of a job, and why, in pixels, images and tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from impasto.engines.engine import Engine
from impasto.engines.profile import (
    DEFAULT_TOKENS,
    MAX_BATCH,
    SIZE_STEP,
    TOKENS_PER_CHUNK,
    Profile,
    Range,
    denoiser_shapes,
    span,
    token_span,
)
from impasto.engines.selection import Candidate, Miss, Selection, Verdict, is_tie, select_profile
from impasto.errors import EngineError, RequestError

_NEAR = 1.0  # how far a near miss may lie outside a range: up to twice its size, as the usual hires pass does
_DIMENSIONS = {("latent", 3): "width", ("latent", 2): "height", ("latent", 0): "batch", ("context", 1): "tokens"}


@dataclass(frozen=True)
class Shape:
    width: int
    height: int
    images: int = 1
    rows_per_image: int = 2  # 1 if unguided, or if prompt and negative go in separate calls
    chunks: int = 1  # or a transformer's tokens: the prompt's with its padding, and the reference pictures'
    usual_tokens: Range | None = None  # those of a transformer's plain profile

    @property
    def chunked(self) -> bool:
        return self.usual_tokens is None

    @property
    def tokens(self) -> str:
        return token_span(self.chunks, self.chunks, self.chunked)

    def __str__(self) -> str:
        return f"{self.width}x{self.height}, {_images(self.images)}, {self.tokens} tokens"


class Assessment(NamedTuple):
    name: str
    covers: bool
    distance: float | None  # None unless it covers
    memory_bytes: int
    reason: str


@dataclass(frozen=True)
class Choice:
    engine: Engine | None
    images_per_call: int
    candidates: tuple[Assessment, ...]  # judged at `images_per_call`, best first
    summary: str
    suggested_profile: Profile | None  # only on a miss, and only if a profile can be that large
    just_missed: bool = False  # whether an engine almost covers the pass, which was probably meant to have one


def choose(
    engines: Iterable[Engine],
    shape: Shape,
    *,
    forced: str | None = None,
    pinned: str | None = None,
    fallback: bool = True,
) -> Choice:
    """`engines` are those of one target. If the batch is split unevenly, choose again for the last, smaller call.

    Without `fallback`, the device has no default kernels to run where no engine covers the shape.
    """
    instead = ", so default kernels run" * fallback
    by_name = {engine.name: engine for engine in engines}
    if forced is not None and forced not in by_name:
        how = "Leave out --engine, and a note gives the command that builds one."
        advice = f"There are: {', '.join(sorted(by_name))}." if by_name else f"There are none. {how}"
        raise EngineError(f"No engine named {forced!r} is built for this model, device and precision. {advice}")

    everyone = list(by_name.values())
    call = replace(shape, images=_images_per_call(everyone if forced is None else [by_name[forced]], shape))
    selection = _select(everyone, call)
    verdicts = {verdict.name: verdict for verdict in selection.verdicts}
    faults = {name: _faults(by_name[name].profile, call, verdict.misses) for name, verdict in verdicts.items()}
    if forced is not None and faults[forced]:
        raise EngineError(
            f"Engine {forced} does not cover {shape}: {faults[forced]}. Name another, or leave out --engine."
        )

    override = None
    winner = selection.winner
    if forced is not None:
        winner, override = forced, "named by --engine"
    elif pinned in verdicts and not faults[pinned]:
        winner, override = pinned, "pinned"

    reasons = dict(faults)
    covering = [verdict for verdict in selection.verdicts if verdict.covers]
    if winner is not None:
        reasons |= {verdict.name: _why_lost(verdict, verdicts[winner], override) for verdict in covering}
        reasons[winner] = override or _why_won(covering)
        summary = f"{shape}: engine {winner} [{by_name[winner].profile.describe()}], {reasons[winner]}"
    elif verdicts:
        summary = f"{shape}: no engine covers it{instead} ({_nearest_faults(selection, faults)})"
    else:
        summary = f"{shape}: no engine is built{instead}"
    if call.images < shape.images:
        summary += f"; split into calls of {_images(call.images)}"
    if forced is None and pinned not in (None, winner):
        summary += f"; the pin on {pinned} is passed over: {faults.get(pinned or '', 'that engine cannot be used')}"

    ranked = sorted(selection.verdicts, key=lambda verdict: verdict.name != winner)
    candidates = tuple(Assessment(v.name, v.covers, v.distance, v.memory_bytes, reasons[v.name]) for v in ranked)
    if winner is None:
        just_missed = any(max(_excesses(verdict), default=0) <= _NEAR for verdict in selection.verdicts)
        return Choice(None, call.images, candidates, f"{summary}.", _profile_for(shape), just_missed)
    return Choice(by_name[winner], call.images, candidates, f"{summary}.", None)


def _select(engines: Sequence[Engine], shape: Shape) -> Selection:
    if not engines:
        return Selection(None, ())
    units = engines[0].context_width, engines[0].scale  # the same for all engines of an architecture
    rows = shape.images * shape.rows_per_image
    shapes = denoiser_shapes(shape.width, shape.height, rows, shape.chunks, *units, shape.chunked)
    return select_profile(shapes, [Candidate(e.name, e.profile.shapes(*units), e.memory_bytes) for e in engines])


def _images_per_call(engines: Sequence[Engine], shape: Shape) -> int:
    """All of them, unless that is above the max of every engine that fits in the other dimensions."""
    fitting = {
        verdict.name
        for verdict in _select(engines, shape).verdicts
        if all(miss.axis == 0 for miss in verdict.misses)  # rows lead both inputs
    }
    limits = [engine.profile.rows.max // shape.rows_per_image for engine in engines if engine.name in fitting]
    return min(shape.images, max(limits, default=0) or shape.images)


def _faults(profile: Profile, shape: Shape, misses: Sequence[Miss]) -> str:
    """Empty if there are none."""
    failing = {(miss.input, miss.axis) for miss in misses}
    return "; ".join(_fault(dimension, profile, shape) for axis, dimension in _DIMENSIONS.items() if axis in failing)


def _fault(dimension: str, profile: Profile, shape: Shape) -> str:
    if dimension == "tokens":
        low, _, high = profile.chunks
        gap, side = _outside(shape.chunks, low, high)
        if not shape.chunked:
            return f"{shape.tokens} tokens are {gap} {side} its range ({token_span(low, high, False)} tokens)"
        return (
            f"a prompt of {shape.tokens} tokens is {gap} chunk{'s' * (gap > 1)} "
            f"of {TOKENS_PER_CHUNK} {side} its range ({token_span(low, high)} tokens)"
        )
    if dimension == "batch":
        low, high = -(-profile.rows.min // shape.rows_per_image), profile.rows.max // shape.rows_per_image
        gap, side = _outside(shape.images, low, high)
        rows = "" if (low, high) == (profile.batch.min, profile.batch.max) else f" at {_rows(shape.rows_per_image)}"
        return f"batch {shape.images} is {gap} {side} its range ({span(low, high)} image{'s' * (high > 1)}{rows})"
    pixels, (low, _, high) = (shape.width, profile.width) if dimension == "width" else (shape.height, profile.height)
    gap, side = _outside(pixels, low, high)
    return f"{dimension} {pixels} is {gap} {side} its range ({span(low, high)} pixels)"


def _outside(value: int, low: int, high: int) -> tuple[int, str]:
    return (low - value, "below") if value < low else (value - high, "above")


def _excesses(verdict: Verdict) -> list[float]:
    return [max(miss.min / max(miss.value, 1), miss.value / max(miss.max, 1)) - 1 for miss in verdict.misses]


def _nearest_faults(selection: Selection, faults: dict[str, str]) -> str:
    nearest = min(selection.verdicts, key=lambda verdict: sum(_excesses(verdict))).name
    return f"the nearest is {nearest}: {faults[nearest]}"


def _why_won(covering: Sequence[Verdict]) -> str:
    if len(covering) == 1:
        return "the only one that covers it"
    first, second = covering[:2]
    if not _tied(first, second):
        return f"the closest of {len(covering)} that cover it (distance {first.distance:.3g})"
    if first.memory_bytes != second.memory_bytes:
        return f"as close as {second.name}, in less memory"
    return f"the same as {second.name} in distance and memory, and first by name"


def _why_lost(loser: Verdict, winner: Verdict, override: str | None) -> str:
    if override:
        return f"covers it, but {winner.name} is {override}"
    if not _tied(loser, winner):
        return f"covers it, but {winner.name} is closer (distance {winner.distance:.3g} against {loser.distance:.3g})"
    if loser.memory_bytes != winner.memory_bytes:
        return f"as close as {winner.name}, but needs more memory"
    return f"the same as {winner.name} in distance and memory, but later by name"


def _tied(first: Verdict, second: Verdict) -> bool:
    return is_tie(first.distance or 0, second.distance or 0)


def _profile_for(shape: Shape) -> Profile | None:
    """Tuned for this very request, and open to smaller batches and shorter prompts."""

    def side(pixels: int) -> Range:
        below, above = pixels - pixels % SIZE_STEP, pixels + -pixels % SIZE_STEP
        return Range(below, above, above)

    images, tokens = min(shape.images, MAX_BATCH), shape.chunks * TOKENS_PER_CHUNK
    sizes = side(shape.width), side(shape.height), Range(1, images, images)
    try:
        if (usual := shape.usual_tokens) is None:
            return Profile("", *sizes, Range(TOKENS_PER_CHUNK, tokens, max(tokens, DEFAULT_TOKENS.max)))
        beyond = max(shape.chunks - usual.max, 0)
        lengths = Range(usual.min, usual.max, usual.max) if beyond else usual
        return Profile("", *sizes).for_transformer(lengths, guided=shape.rows_per_image == 2, references=beyond)
    except RequestError:
        return None


def _images(count: int) -> str:
    return f"{count} image{'s' * (count != 1)}"


def _rows(count: int) -> str:
    return f"{count} row{'s' * (count != 1)} each"
