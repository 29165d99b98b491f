"""How much memory a job takes, and what it gives up when there is less."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from impasto._units import format_bytes
from impasto.errors import EngineError, OutOfMemoryError
from impasto.pipeline.executor import Executor
from impasto.pipeline.layout import Economy, Layout
from impasto.pipeline.request import Settings
from impasto.pipeline.setup import Setup
from impasto.pipeline.stages import Stage, UpscalerStage, VaeStage

_TILES = (128, 96, 64, 48, 32)  # latent cells; below 32, the tiles' colours drift apart
_PIXEL_BYTES = 48  # a picture in float32, and the temporaries that turn it into bytes


@dataclass(frozen=True)
class Usage:
    weights_bytes: int
    compute_bytes: int  # the arena, but for the next field, and every thread's scratch
    conditioning_bytes: int
    reserve_bytes: int  # estimated: the process or the driver, and pictures on their way out
    arena_bytes: int
    peak: str  # the network and op at which most is in use

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.compute_bytes + self.conditioning_bytes + self.reserve_bytes

    @property
    def overhead_bytes(self) -> int:
        """All that is neither weights nor arena."""
        return self.total_bytes - self.weights_bytes - self.arena_bytes


@dataclass(frozen=True)
class Fit:
    layout: Layout
    usage: Usage
    room: int | None  # for weights and arena
    notes: list[str]


def usage_of(executor: Executor, stages: Sequence[Stage], pixels: int = 0, network: str | None = None) -> Usage:
    """Of stages that are ready together. With `network`, only its weights are counted."""
    largest = max(stages, key=lambda stage: executor.arena_bytes([stage]))
    planned, backend = executor.planner.plan(largest), executor.backend
    plan = planned.plan
    return Usage(
        weights_bytes=executor.weights_bytes(tuple(stages), network),
        compute_bytes=plan.arena_bytes - plan.conditioning_bytes + backend.fixed_scratch_bytes,
        conditioning_bytes=plan.conditioning_bytes,
        reserve_bytes=backend.reserve_bytes + _PIXEL_BYTES * pixels,
        arena_bytes=plan.arena_bytes,
        peak=planned.peak,
    )


def job_usage(executor: Executor, layout: Layout) -> Usage:
    return max(_phase_usages(executor, layout), key=lambda usage: usage.total_bytes)


def _phase_usages(executor: Executor, layout: Layout) -> list[Usage]:
    together = layout.phases if layout.economy.release else [layout.stages]
    return [usage_of(executor, s, layout.pixels * isinstance(s[-1], VaeStage | UpscalerStage)) for s in together]


def memory_limits(executor: Executor, max_memory: int | None, *, within_free: bool = True) -> dict[int, str]:
    """In bytes, each with the words for it."""
    backend = executor.backend
    limits = {} if max_memory is None else {max_memory: f"--max-memory allows {format_bytes(max_memory)}"}
    if within_free and (free := backend.free_bytes()) is not None:
        free += executor.held_bytes + backend.reserve_bytes
        limits[free] = f"{backend.device} has {format_bytes(free)} for it"
    return limits


def fit(
    setup: Setup,
    executor: Executor,
    settings: Settings,
    lay_out: Callable[[Economy], Layout],
    max_memory: int | None,
    *,
    within_free: bool = True,
) -> Fit:
    """The first layout that fits both the cap and what the device has free."""
    limits = memory_limits(executor, max_memory, within_free=within_free)
    budget = min(limits, default=None)

    def attempt(economy: Economy) -> tuple[Layout, Usage]:
        layout = lay_out(economy)
        return layout, job_usage(executor, layout)

    layout, usage = attempt(Economy())
    if budget is None or usage.total_bytes <= budget:
        return Fit(layout, usage, None if budget is None else budget - usage.overhead_bytes, [])

    steps: list[dict[str, Any]] = []
    least, wanted = usage, usage
    for step in _sacrifices(setup, settings):
        steps.append(step)
        try:
            layout, usage = attempt(_economy(steps))
        except EngineError:  # the engine that the user named does not cover the smaller call
            steps.pop()
            continue
        least = min(least, usage, key=lambda found: found.total_bytes)
        if usage.total_bytes <= budget:
            break
    else:
        raise OutOfMemoryError(_refusal(settings, least, limits[budget], capped=budget == max_memory))

    # An early sacrifice may have been for a phase that was not the problem: take back those that are not needed.
    for step in reversed(steps[:-1]):
        others = [other for other in steps if other is not step]
        if (tried := attempt(_economy(others)))[1].total_bytes <= budget:
            steps, (layout, usage) = others, tried
    scale = setup.model.architecture.vae.scale
    note = (
        f"The job would take {format_bytes(wanted.total_bytes)} and {limits[budget]}, so "
        f"{'; '.join(_told(layout, scale))}. It now takes {format_bytes(usage.total_bytes)}."
    )
    overhead = max(phase.overhead_bytes for phase in _phase_usages(executor, layout))
    return Fit(layout, usage, usage.total_bytes - overhead, [note])  # what is kept must not belie the note


def _economy(steps: Sequence[dict[str, Any]]) -> Economy:
    return Economy(**{name: value for step in steps for name, value in step.items()})


def _sacrifices(setup: Setup, settings: Settings) -> Iterator[dict[str, Any]]:
    """In order: those that cost only time, then those that change the picture a little."""
    yield {"release": True}
    images = settings.batch_size
    while images > 1:
        yield {"most_images": (images := (images + 1) // 2)}
    if settings.guided:
        yield {"in_turn": True}
    yield {"hoisted": False}
    if setup.precision == "f32" and "f16" in setup.backend.precisions:
        yield {"narrow": True}
    cells = max(settings.sizes[-1]) // setup.model.architecture.vae.scale
    yield from ({"tile": tile} for tile in _TILES if tile < cells)


def _told(layout: Layout, scale: int) -> Iterator[str]:
    economy = layout.economy
    if economy.release:
        yield "each network is released when its stage ends"
    if economy.most_images:
        yield f"images run {economy.most_images} at a time"
    if economy.in_turn:
        yield "the prompt and the negative run in turn"
    if not economy.hoisted:
        yield "the prompt's keys and values are recomputed at each step"
    if economy.narrow:
        yield "activations are kept in 16 bits, which changes the picture slightly"
    if economy.tile:
        yield f"the VAE works in tiles of {economy.tile * scale} pixels, which changes the picture slightly"
    if economy.tile and layout.upscaler:
        yield f"the upscaler's tiles are {layout.upscaler.width}x{layout.upscaler.height}"


def _refusal(settings: Settings, least: Usage, limit: str, *, capped: bool) -> str:
    width, height = settings.sizes[-1]
    mebibytes = -(-least.total_bytes // (1 << 20))
    way_out = f"Pass --max-memory {mebibytes}MiB or more" if capped else "Close other programs, use another --device"
    smaller = "size" if least.compute_bytes > least.weights_bytes else "model"
    return (
        f"{width}x{height} needs at least {format_bytes(least.total_bytes)}, and {limit}.\n"
        f"  weights  {format_bytes(least.weights_bytes)}\n"
        f"  working  {format_bytes(least.compute_bytes + least.conditioning_bytes)}  (peak at {least.peak})\n"
        f"  reserve  {format_bytes(least.reserve_bytes)}  (estimated)\n"
        f"{way_out}, or choose a smaller {smaller}."
    )
