"""What a user can ask for, checked and completed with the model's defaults."""

import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from impasto._files import Location
from impasto.checkpoints.checkpoint import Addon, Checkpoint, Training
from impasto.checkpoints.loading import open_checkpoint, open_tiny_vae, open_upscaler
from impasto.engines.profile import MAX_BATCH, MAX_SIZE, SIZE_STEP
from impasto.errors import RequestError
from impasto.models.config import Architecture
from impasto.pipeline.checks import check_location, real, whole
from impasto.pipeline.conditioning.controlnet import Control, OpenControl, open_controls
from impasto.pipeline.file_cache import FileCache
from impasto.pipeline.images.read import GivenPicture
from impasto.pipeline.images.source import DEFAULT_STRENGTH, Source, open_source
from impasto.pipeline.model import Model
from impasto.sampling.noise import MAX_SEED, RNGS
from impasto.sampling.samplers import Sampler, find_sampler
from impasto.sampling.schedules import find_schedule
from impasto.tensors.stored import Tensors

MAX_COUNT = 10_000
MAX_STEPS = 999
MAX_CFG_SCALE = 100
MAX_HIRES_SCALE = 8
UPSCALERS = ("latent", "lanczos")
DEFAULT_REFINER_SWITCH = 0.8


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
    hires_upscaler: Location = "latent"
    engine: str | None = None
    strict: bool = False
    image: GivenPicture | None = None
    strength: float | None = None
    mask: GivenPicture | None = None
    loras: Mapping[Location, float | tuple[float, float]] | None = None
    control: Control | Sequence[Control] | None = None
    refiner: Location | None = None
    refiner_switch: float | None = None
    taesd: Location | None = None
    preview_every: int | None = None
    previewer: Location | None = None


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
    via_pixels: bool  # whether hires fix enlarges the decoded picture, and not the latent
    source: Source | None
    controls: tuple[OpenControl, ...]
    addons: Mapping[str, Addon[Any]]  # by network: "controlnet 1" and so on, "taesd", "previewer" and "upscaler"
    refiner: Checkpoint | None
    refiner_switch: float
    preview_every: int  # steps; 0 for never
    notes: tuple[str, ...]

    @property
    def guests(self) -> dict[str, Tensors]:
        """By network, all that the job needs beside the checkpoint."""
        refining = self.refiner and Model.of(self.refiner).tensors
        guests = {f"refiner {network}": tensors for network, tensors in (refining or {}).items() if network != "vae"}
        return guests | {network: addon.tensors for network, addon in self.addons.items()}


def settle(
    request: Request, architecture: Architecture, training: Training, shelf: FileCache | None = None
) -> Settings:
    shelf = shelf or FileCache()
    for name in ("prompt", "negative_prompt", "rng", "sampler", "scheduler", "engine"):
        value = getattr(request, name)
        if not isinstance(value, str) and (value is not None or getattr(Request, name) is not None):
            raise RequestError(f"The {name.replace('_', ' ')} must be text, not {type(value).__name__}.")
    if request.rng.lower() not in RNGS:
        raise RequestError(f"Unknown rng {request.rng[:60]!r}. Choose {' or '.join(RNGS)}.")

    embedded, distilled = bool(architecture.unet.guidance_width), training.distillation
    steps = whole("steps", request.steps, 1, MAX_STEPS, default=4 if distilled else 20)
    cfg_scale = real("cfg scale", request.cfg_scale, 0, MAX_CFG_SCALE, default=1 if distilled and not embedded else 7)
    sampler = find_sampler(request.sampler or ("lcm" if distilled == "lcm" else "euler"))
    usual = {"turbo": "trailing", "lcm": "lcm", None: "normal"}[distilled]
    scheduler = find_schedule(request.scheduler or sampler.scheduler or usual)
    notes = []
    if distilled and None in (request.steps, request.cfg_scale):
        notes.append(f"A distilled model: {steps} steps, guidance {cfg_scale:g}, {sampler.name}, {scheduler} schedule.")
    guided = cfg_scale > 1 and not embedded
    if request.negative_prompt.strip() and not guided:
        notes.append(f"The negative prompt has no effect {'on this model' if embedded else 'at guidance 1 or less'}.")

    batch_size = whole("batch size", request.batch_size, 1, MAX_BATCH, default=1)
    count = whole("count", request.count, 1, MAX_COUNT, default=batch_size)
    seed = whole("seed", request.seed, -1, MAX_SEED - count + 1, default=-1)
    clip_skip = whole("clip skip", request.clip_skip, 1, architecture.text_encoders[0].layers, default=1)
    if clip_skip > 2 and architecture.family != "sd1":
        notes.append("Clip skip has no effect on SD 2 and SDXL, which always use the layer before the last.")
    strength = real("hires strength", request.hires_strength, 0.01, 1, default=Request.hires_strength)
    step = max(SIZE_STEP, architecture.vae.scale)
    sizes = _sizes(request, training.native_size, step)
    if source := _source(request, sizes[0], training.native_size, step):
        sizes = (source.picture.size,)
        notes += source.notes
    elif architecture.is_refiner:
        notes.append("This is a refiner, which is made to finish a picture. Give it one with -i, or use --refiner.")
    hires_steps = whole("hires steps", request.hires_steps, 0, MAX_STEPS, default=0) or steps
    controls = open_controls(request.control, architecture, shelf)
    if source:  # a control picture is usually made from the image, so it loses the same edges
        controls = tuple(replace(each, picture=source.trimmed_alike(each.picture)) for each in controls)
    run = [source.steps_run(steps) if source else steps, hires_steps][: len(sizes)]
    notes += (note for control in controls for note in control.notes(sizes[0], run))
    addons = {f"controlnet {n}": control.addon for n, control in enumerate(controls, 1)} | _addons(request, shelf)
    if "taesd" in addons:
        notes.append(f"{addons['taesd'].name} decodes in place of the VAE, which is faster and loses fine detail.")
    if refiner := _refiner(request, architecture, shelf):
        notes += (f"{refiner.name}: {note}" for note in refiner.notes)
    return Settings(
        request=replace(request, hires_strength=strength, rng=request.rng.lower()),
        sizes=sizes,
        steps=steps,
        hires_steps=hires_steps,
        cfg_scale=cfg_scale,
        guided=guided,
        seed=secrets.randbits(32) if seed == -1 else seed,
        count=count,
        batch_size=min(batch_size, count),
        sampler=sampler,
        scheduler=scheduler,
        clip_skip=clip_skip if architecture.family == "sd1" else 1,
        via_pixels=len(sizes) == 2 and ("upscaler" in addons or str(request.hires_upscaler).lower() == "lanczos"),
        source=source,
        controls=controls,
        addons=addons,
        refiner=refiner,
        refiner_switch=real("refiner switch", request.refiner_switch, 0, 1, default=DEFAULT_REFINER_SWITCH),
        preview_every=whole("preview every", request.preview_every, 1, MAX_STEPS, default=int("previewer" in addons)),
        notes=tuple(notes),
    )


def _addons(request: Request, shelf: FileCache) -> dict[str, Addon[Any]]:
    addons: dict[str, Addon[Any]] = {}
    for network, location in (("taesd", request.taesd), ("previewer", request.previewer)):
        if location is not None:
            check_location(network, location)
            addons[network] = shelf.open(open_tiny_vae, location)
    check_location("upscaler", upscaler := request.hires_upscaler)
    if not (isinstance(upscaler, str) and upscaler.lower() in UPSCALERS):
        if not set(name := os.fspath(upscaler)) & {".", "/", os.sep} and not os.path.lexists(name):
            raise RequestError(f"Unknown upscaler {name[:60]!r}. Choose latent or lanczos, or name an ESRGAN file.")
        if request.hires_scale is None:
            raise RequestError("An upscaler was given without a hires scale. Add one, such as --hires-scale 2.")
        addons["upscaler"] = shelf.open(open_upscaler, upscaler)
    return addons


def _refiner(request: Request, base: Architecture, shelf: FileCache) -> Checkpoint | None:
    if request.refiner is None:
        if request.refiner_switch is not None:
            raise RequestError("A refiner switch was given without a refiner. Add one with --refiner.")
        return None
    check_location("refiner", request.refiner)
    refiner = shelf.open(_open_refiner, request.refiner)
    own = refiner.architecture
    if own.family != base.family or len(own.text_encoders) > len(base.text_encoders):
        kind = f"is of the {own.family} family" if own.family != base.family else "is a base model"
        raise RequestError(f"{refiner.name} {kind}, so it cannot refine this {base.family} model. Name another.")
    if own.is_inpainting or own.unet.guidance_width != base.unet.guidance_width:
        raise RequestError(f"{refiner.name} takes other inputs than a refiner does. Name an ordinary checkpoint.")
    return refiner


def _open_refiner(location: Location) -> Checkpoint:
    return open_checkpoint(location, need_vae=False)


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
    strength = real("strength", request.strength, 0, 1, default=DEFAULT_STRENGTH)
    asked = (size[0] if request.width else None, size[1] if request.height else None)
    return open_source(request.image, request.mask, strength, asked, step, native)


def _sizes(request: Request, native: int, step: int) -> tuple[tuple[int, int], ...]:
    sides = {name: whole(name, getattr(request, name), step, MAX_SIZE, default=native) for name in ("width", "height")}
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
    scale = real("hires scale", request.hires_scale, 1, MAX_HIRES_SCALE, default=2)
    width, height = (int(side * scale) // step * step for side in first)
    if max(width, height) > MAX_SIZE:
        raise RequestError(f"Hires fix would make {width}x{height}; a side is at most {MAX_SIZE}. Lower the scale.")
    return first, (width, height)
