"""How much memory a job takes, and what it gives up when there is less."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from impasto._units import format_need
from impasto.errors import EngineError, OutOfMemoryError
from impasto.pipeline.layout import Layout, MemorySavings
from impasto.pipeline.model import ModelOnDevice
from impasto.pipeline.settings import Settings
from impasto.pipeline.stages import UpscalerStage, VaeStage
from impasto.runtime.executor import Executor
from impasto.runtime.usage import Limits, Usage, usage_of

_TILES = (128, 96, 64, 48, 32)  # latent cells; below 32, the tiles' colours drift apart


@dataclass(frozen=True)
class Fit:
    layout: Layout
    usage: Usage
    room: int | None  # for weights and arena
    notes: list[str]


def job_usage(executor: Executor, layout: Layout) -> Usage:
    phases = _phase_usages(executor, layout)
    peak = max(phases, key=lambda usage: usage.total_bytes)
    return replace(peak, largest_bytes=max(usage.largest_bytes for usage in phases))


def _phase_usages(executor: Executor, layout: Layout) -> list[Usage]:
    together = layout.phases if layout.savings.release else [layout.stages]
    return [usage_of(executor, s, layout.pixels * isinstance(s[-1], VaeStage | UpscalerStage)) for s in together]


def fit(
    setup: ModelOnDevice,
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
        return layout, job_usage(executor, layout)

    layout, usage = attempt(MemorySavings())
    if limits.allow(usage):
        return Fit(layout, usage, limits.room(usage), [])

    steps: list[dict[str, Any]] = []
    tried, wanted = [usage], usage
    for step in _sacrifices(setup, settings):
        steps.append(step)
        try:
            layout, usage = attempt(_savings(steps))
        except EngineError:  # the engine that the user named does not cover the smaller call
            steps.pop()
            continue
        tried.append(usage)
        if limits.allow(usage):
            break
    else:
        least = min(tried, key=lambda found: (limits.excess(found), found.total_bytes))
        raise OutOfMemoryError(limits.refusal(settings.sizes[-1], least))

    # An early sacrifice may have been for a phase that was not the problem: take back those that are not needed.
    for step in reversed(steps[:-1]):
        others = [other for other in steps if other is not step]
        if limits.allow((without := attempt(_savings(others)))[1]):
            steps, (layout, usage) = others, without
    described = "; ".join(_described(layout, setup.model.architecture.vae.scale))
    note = f"{limits.obstacle(wanted)}, so {described}. It now takes {format_need(usage.total_bytes)}."
    overhead = max(phase.overhead_bytes for phase in _phase_usages(executor, layout))
    # Cap the weights that are kept between stages, so that memory stays within the figure in the note.
    return Fit(layout, usage, usage.total_bytes - overhead, [note])


def _savings(steps: Sequence[dict[str, Any]]) -> MemorySavings:
    return MemorySavings(**{name: value for step in steps for name, value in step.items()})


def _sacrifices(setup: ModelOnDevice, settings: Settings) -> Iterator[dict[str, Any]]:
    """The savings to try, in order: those that cost only time, then those that change the picture a little."""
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


def _described(layout: Layout, scale: int) -> Iterator[str]:
    savings = layout.savings
    if savings.release:
        yield "each network is released when its stage ends"
    if savings.most_images:
        yield f"images run {savings.most_images} at a time"
    if savings.in_turn:
        yield "the prompt and the negative run in turn"
    if not savings.hoisted:
        yield "the prompt's keys and values are recomputed at each step"
    if savings.narrow:
        yield "activations are kept in 16 bits, which changes the picture slightly"
    if savings.tile:
        yield f"the VAE works in tiles of {savings.tile * scale} pixels, which changes the picture slightly"
    if savings.tile and layout.upscalers:
        yield f"the upscaler's tiles are {layout.upscalers[0].width}x{layout.upscalers[0].height}"
