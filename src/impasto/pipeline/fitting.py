"""How much memory a job takes, and what it gives up when there is less. That is only ever time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from impasto._units import format_bytes, format_need
from impasto.errors import EngineError, OutOfMemoryError
from impasto.families.base import DENOISER
from impasto.graph.plan import Reuse
from impasto.pipeline.layout import Layout, MemorySavings
from impasto.pipeline.settings import Settings
from impasto.pipeline.stages import DenoiserStage, UpscalerStage, VaeStage
from impasto.runtime.executor import Executor
from impasto.runtime.stage import Stage
from impasto.runtime.usage import Limits, Usage, reused_streamed_bytes, usage_of, with_host

SPILLING = "the largest layers of pixels run in bands and are kept in a temporary file"
_HALVINGS = 6  # of the largest buffer, by spilling; bands are then a few rows
_SHARES = 64  # the steps in which a network's resident share is chosen


@dataclass(frozen=True)
class Fit:
    layout: Layout
    usage: Usage
    room: int | None  # for weights and arena
    notes: list[str]


def job_usage(executor: Executor, layout: Layout) -> Usage:
    return _with_host(_device_usage(executor, layout), executor, layout)


def _with_host(usage: Usage, executor: Executor, layout: Layout) -> Usage:
    return with_host(usage, executor, layout.stages, _text_bytes(layout))


def _text_bytes(layout: Layout) -> int:
    return max((stage.encoder.host_bytes for stage in layout.text), default=0)


def _device_usage(executor: Executor, layout: Layout) -> Usage:
    phases = _phase_usages(executor, layout)
    peak = max(phases, key=lambda usage: usage.total_bytes)
    return replace(peak, largest_bytes=max(usage.largest_bytes for usage in phases))


def _phase_usages(executor: Executor, layout: Layout) -> list[Usage]:
    together = layout.phases if layout.savings.release else [layout.stages]
    usages = [usage_of(executor, s, layout.pixels * isinstance(s[-1], VaeStage | UpscalerStage)) for s in together]
    for_text = _text_bytes(layout) * (executor.backend.device == "cpu")
    return [replace(usage, reserve_bytes=usage.reserve_bytes + for_text) for usage in usages]


def fit(
    executor: Executor,
    settings: Settings,
    lay_out: Callable[[MemorySavings], Layout],
    max_memory: int | None,
    *,
    within_free: bool = True,
) -> Fit:
    """The first layout that fits the cap, what the device has free, and the largest buffer that it gives."""
    limits = Limits.of(executor, max_memory, within_free=within_free)

    def attempt(savings: MemorySavings) -> tuple[Layout, Usage]:
        layout = lay_out(savings)
        return layout, _device_usage(executor, layout)

    layout, usage = attempt(MemorySavings())
    if limits.allow(usage):
        return Fit(layout, _with_host(usage, executor, layout), limits.room(usage), [])

    def fits(savings: MemorySavings) -> bool:
        return limits.allow(attempt(savings)[1])

    savings = _with_resident_steps(executor, layout) if executor.backend.streams_over_a_bus else None
    if savings is None or not fits(savings):
        savings = _least_savings(executor, settings, layout, usage, limits, attempt)
    if savings.streamed:
        savings = _most_resident(savings, _by_claim(executor, layout), fits)
    wanted, layout = usage, lay_out(savings)
    usage = job_usage(executor, layout)
    described = "; ".join(_described(executor, layout, usage))
    note = f"{limits.obstacle(wanted)}, so {described}. It now takes {format_need(usage.total_bytes)}."
    overhead = max(phase.overhead_bytes for phase in _phase_usages(executor, layout))
    # Cap the weights that are kept between stages, so that memory stays within the figure in the note.
    return Fit(layout, usage, usage.total_bytes - overhead, [note])


def _with_resident_steps(executor: Executor, usual: Layout) -> MemorySavings:
    """Savings that stream all that no step reads. Steps then run at full speed, and nothing is loaded a second time."""
    shares: dict[str, float] = {}
    for stage in (stage for stage in usual.stages if isinstance(stage, DenoiserStage)):
        share = math.ceil(_SHARES * executor.streamer(stage).step_share) / _SHARES
        shares[stage.network] = max(share, shares.get(stage.network, 0))
    return MemorySavings(streamed=True, resident=tuple(shares.items()))


def _least_savings(
    executor: Executor,
    settings: Settings,
    usual: Layout,
    wanted: Usage,
    limits: Limits,
    attempt: Callable[[MemorySavings], tuple[Layout, Usage]],
) -> MemorySavings:
    """The sacrifices that the job cannot do without. If streaming is one, they fit with no weight resident."""
    steps: list[dict[str, Any]] = []
    tried = [wanted]
    for step in _sacrifices(executor, settings, usual):
        try:
            tried.append(usage := attempt(_savings([*steps, step]))[1])
        except EngineError:  # the engine that the user named does not cover the smaller call
            continue
        steps.append(step)
        spills_more = sum("spill_above" in each for each in steps) > 1
        if limits.allow(usage) or (spills_more and limits.distance(usage) == limits.distance(tried[-2])):
            break  # if smaller bands gain nothing, something else is the peak
    if not limits.allow(tried[-1]):
        raise OutOfMemoryError(limits.refusal(settings.sizes[-1], min(tried, key=limits.distance)))

    # An early sacrifice may have been for a phase that was not the problem: take back those that are not needed.
    for step in reversed(steps[:-1]):
        others = [other for other in steps if other is not step]
        if "release" in step and _savings(steps).streamed:  # it leaves the most room for each network's resident share
            continue
        if limits.allow(attempt(_savings(others))[1]):
            steps = others
    return _savings(steps)


def _savings(steps: Sequence[dict[str, Any]]) -> MemorySavings:
    return MemorySavings(**{name: value for step in steps for name, value in step.items()})


def spill_sizes(executor: Executor, stages: Sequence[Stage]) -> list[int]:
    """The values of `spill_above` to try for these stages, from the mildest on."""
    largest = max(executor.plan(stage).plan.largest_bytes for stage in stages)
    return [largest >> halvings for halvings in range(1, _HALVINGS + 1)]


def _sacrifices(executor: Executor, settings: Settings, usual: Layout) -> Iterator[dict[str, Any]]:
    """The savings to try, in order."""
    yield {"release": True}
    backend = executor.backend
    # From pinned memory, the few weights that a batch displaces cross the bus behind its arithmetic, for nothing.
    if early := backend.streams_over_a_bus and backend.pinnable_bytes() >= executor.weights_bytes(usual.sampling):
        yield {"streamed": True}
    images = settings.batch_size
    while images > 1:
        yield {"most_images": (images := (images + 1) // 2)}
    if settings.guided or settings.pag_scale:
        yield {"in_turn": True}
    yield {"hoisted": False}
    if backend.streams and not early:
        yield {"streamed": True}
    of_pixels = [stage for stage in usual.stages if isinstance(stage, VaeStage | UpscalerStage)]
    yield from ({"spill_above": largest} for largest in spill_sizes(executor, of_pixels))


def _most_resident(
    savings: MemorySavings, networks: Sequence[str], fits: Callable[[MemorySavings], bool]
) -> MemorySavings:
    """Savings that fit, with as much more of each network resident as still fits."""

    def keeping(network: str, shares: int) -> MemorySavings:
        return replace(savings, resident=tuple((dict(savings.resident) | {network: shares / _SHARES}).items()))

    for network in networks:
        least = round(_SHARES * savings.share(network))
        low, high = (_SHARES, 0) if fits(keeping(network, _SHARES)) else (least, _SHARES)  # only `low` fits
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if fits(keeping(network, middle)) else (low, middle)
        savings = keeping(network, low)
    return savings


def _by_claim(executor: Executor, usual: Layout) -> list[str]:
    """The networks in the order in which they get room: the small ones first, and text encoders last.

    A text encoder is not needed again until the prompt changes.
    """
    ordered = sorted(usual.stages, key=lambda stage: (stage in usual.text, executor.weights_bytes([stage])))
    return list(dict.fromkeys(stage.slots[0].network for stage in ordered))


def _networks(layout: Layout) -> list[str]:
    return list(dict.fromkeys(stage.slots[0].network for stage in layout.stages))


def _described(executor: Executor, layout: Layout, usage: Usage) -> Iterator[str]:
    savings = layout.savings
    if savings.release:
        yield "each network is released when its stage ends"
    if savings.most_images:
        yield f"images run {savings.most_images} at a time"
    if savings.in_turn:
        yield "the prompt and the negative run in turn"
    if not savings.hoisted:
        yield "the prompt's keys and values are recomputed at each step"
    if shares := {network: 1 - share for network in _networks(layout) if (share := savings.share(network)) < 1}:
        names = {DENOISER: layout.decoder.architecture.denoiser_title.lower()}
        listed = ", ".join(f"{names.get(network, network)} {share:.0%}" for network, share in shares.items())
        if not usage.pinned_bytes:
            yield f"weights are read from the file each time they are used ({listed})"
        else:
            yield f"weights are streamed ({listed}), with {format_bytes(usage.pinned_bytes)} of them held on the host"
            if (unpinned := reused_streamed_bytes(executor, layout.stages, Reuse.EVERY_STEP) - usage.pinned_bytes) > 0:
                yield f"the host is short of memory too, and each step reads {format_bytes(unpinned)} from the file"
    if savings.spill_above:
        yield SPILLING
