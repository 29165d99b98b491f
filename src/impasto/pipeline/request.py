"""What a user can ask for, checked and completed with the model's defaults."""

import numbers
import reprlib
import secrets
from dataclasses import dataclass, replace
from typing import Any

from impasto.engines.profile import MAX_BATCH, MAX_SIZE, SIZE_STEP
from impasto.errors import RequestError
from impasto.models.config import Architecture
from impasto.pipeline.pictures import GivenPicture
from impasto.pipeline.source import DEFAULT_STRENGTH, Source, open_source
from impasto.sampling.noise import MAX_SEED, RNGS
from impasto.sampling.samplers import Sampler, find_sampler
from impasto.sampling.schedules import find_schedule
from impasto.weights.checkpoint import Training

MAX_COUNT = 10_000
MAX_STEPS = 999
MAX_CFG_SCALE = 100
MAX_HIRES_SCALE = 8
UPSCALERS = ("latent", "lanczos")


@dataclass(frozen=True, kw_only=True)
class Request:
    """None leaves a setting to the model. docs/python.md describes each."""

    prompt: str = ""
    negative_prompt: str = ""
    width: int | None = None
    height: int | None = None
    steps: int | None = None
    cfg_scale: float | None = None
    seed: int | None = None
    count: int | None = None
    batch_size: int = 1
    sampler: str | None = None
    scheduler: str | None = None
    rng: str = "philox"
    clip_skip: int = 1
    hires_scale: float | None = None
    hires_steps: int | None = None
    hires_strength: float = 0.7
    hires_upscaler: str = "latent"
    engine: str | None = None
    strict: bool = False
    image: GivenPicture | None = None
    strength: float | None = None
    mask: GivenPicture | None = None


@dataclass(frozen=True)
class Settings:
    """A request with nothing left open."""

    request: Request
    sizes: tuple[tuple[int, int], ...]  # each pass's width and height
    steps: int
    hires_steps: int
    cfg_scale: float
    guided: bool
    seed: int
    count: int
    batch_size: int
    sampler: Sampler
    scheduler: str
    clip_skip: int
    lanczos: bool
    source: Source | None
    notes: tuple[str, ...]


def settle(request: Request, architecture: Architecture, training: Training) -> Settings:
    for name in ("prompt", "negative_prompt", "rng", "hires_upscaler", "sampler", "scheduler", "engine"):
        value = getattr(request, name)
        if not isinstance(value, str) and (value is not None or getattr(Request, name) is not None):
            raise RequestError(f"The {name.replace('_', ' ')} must be text, not {type(value).__name__}.")
    for name, value, choices in (("rng", request.rng, RNGS), ("upscaler", request.hires_upscaler.lower(), UPSCALERS)):
        if value not in choices:
            raise RequestError(f"Unknown {name} {value[:60]!r}. Choose {' or '.join(choices)}.")

    embedded, distilled = bool(architecture.unet.guidance_width), training.distillation
    steps = _whole("steps", request.steps, 1, MAX_STEPS, default=4 if distilled else 20)
    cfg_scale = _real("cfg scale", request.cfg_scale, 0, MAX_CFG_SCALE, default=1 if distilled and not embedded else 7)
    sampler = find_sampler(request.sampler or ("lcm" if distilled == "lcm" else "euler"))
    usual = {"turbo": "trailing", "lcm": "lcm", None: "normal"}[distilled]
    scheduler = find_schedule(request.scheduler or sampler.scheduler or usual)
    notes = []
    if distilled and None in (request.steps, request.cfg_scale):
        notes.append(f"A distilled model: {steps} steps, guidance {cfg_scale:g}, {sampler.name}, {scheduler} schedule.")
    guided = cfg_scale > 1 and not embedded
    if request.negative_prompt.strip() and not guided:
        notes.append(f"The negative prompt has no effect {'on this model' if embedded else 'at guidance 1 or less'}.")

    batch_size = _whole("batch size", request.batch_size, 1, MAX_BATCH, default=1)
    count = _whole("count", request.count, 1, MAX_COUNT, default=batch_size)
    seed = _whole("seed", request.seed, -1, MAX_SEED - count + 1, default=-1)
    clip_skip = _whole("clip skip", request.clip_skip, 1, architecture.text_encoders[0].layers, default=1)
    if clip_skip > 2 and architecture.family != "sd1":
        notes.append("Clip skip has no effect on SD 2 and SDXL, which always use the layer before the last.")
    strength = _real("hires strength", request.hires_strength, 0.01, 1, default=Request.hires_strength)
    step = max(SIZE_STEP, architecture.vae.scale)
    sizes = _sizes(request, training.native_size, step)
    if source := _source(request, sizes[0], training.native_size, step):
        sizes = (source.picture.size,)
        notes += source.notes
    return Settings(
        request=replace(request, hires_strength=strength),
        sizes=sizes,
        steps=steps,
        hires_steps=_whole("hires steps", request.hires_steps, 0, MAX_STEPS, default=0) or steps,
        cfg_scale=cfg_scale,
        guided=guided,
        seed=secrets.randbits(32) if seed == -1 else seed,
        count=count,
        batch_size=min(batch_size, count),
        sampler=sampler,
        scheduler=scheduler,
        clip_skip=clip_skip if architecture.family == "sd1" else 1,
        lanczos=request.hires_scale is not None and request.hires_upscaler.lower() == "lanczos",
        source=source,
        notes=tuple(notes),
    )


def _source(request: Request, size: tuple[int, int], native: int, step: int) -> Source | None:
    """`size` holds the checked width and height, of which only those that were asked for count."""
    if request.image is None:
        if request.mask is not None:
            raise RequestError("A mask was given without an image. Add the picture to repaint with -i.")
        if request.strength is not None:
            raise RequestError(
                "A strength was given without an image. Add one with -i; hires fix has its own strength."
            )
        return None
    if request.hires_scale is not None:
        raise RequestError("Hires fix does not apply to an image. Drop the hires scale and give a larger width.")
    strength = _real("strength", request.strength, 0, 1, default=DEFAULT_STRENGTH)
    asked = (size[0] if request.width else None, size[1] if request.height else None)
    return open_source(request.image, request.mask, strength, asked, step, native)


def _sizes(request: Request, native: int, step: int) -> tuple[tuple[int, int], ...]:
    sides = {name: _whole(name, getattr(request, name), step, MAX_SIZE, default=native) for name in ("width", "height")}
    for name, side in sides.items():
        if spare := side % step:
            raise RequestError(
                f"The {name} {side} is not a multiple of {step}. Use {side - spare} or {side - spare + step}."
            )
    first = (sides["width"], sides["height"])
    if request.hires_scale is None:
        if request.hires_steps:
            raise RequestError("Hires steps were given without a hires scale. Add one, such as --hires-scale 2.")
        return (first,)
    scale = _real("hires scale", request.hires_scale, 1, MAX_HIRES_SCALE, default=2)
    width, height = (int(side * scale) // step * step for side in first)
    if max(width, height) > MAX_SIZE:
        raise RequestError(f"Hires fix would make {width}x{height}; a side is at most {MAX_SIZE}. Lower the scale.")
    return first, (width, height)


def _whole(name: str, value: Any, least: int, most: int, *, default: int) -> int:
    if value is None:
        return default
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise RequestError(f"The {name} must be a whole number from {least} to {most}, not {reprlib.repr(value)}.")
    return int(value)


def _real(name: str, value: Any, least: float, most: float, *, default: float) -> float:
    if value is None:
        return float(default)
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value < least or not value <= most:
        raise RequestError(f"The {name} must be a number from {least:g} to {most:g}, not {reprlib.repr(value)}.")
    return float(value)
