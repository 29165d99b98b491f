"""A request that has been checked, and completed with the model's defaults."""

import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from impasto._files import Location
from impasto.checkpoints.checkpoint import Addon, Checkpoint
from impasto.checkpoints.loading import open_checkpoint, open_tiny_vae, open_upscaler
from impasto.checkpoints.tiny_vae import require_suited
from impasto.engines.profile import MAX_BATCH
from impasto.errors import RequestError
from impasto.families.base import VAE, Architecture
from impasto.families.sd.architecture import require_unet
from impasto.pipeline.canvas import Canvas, asked_size, settle_canvas
from impasto.pipeline.checks import check_location, real, switch, whole
from impasto.pipeline.conditioning.base import Conditioner
from impasto.pipeline.conditioning.perturbed import pag_scale
from impasto.pipeline.conditioning.registry import OPENERS
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.file_cache import FileCache
from impasto.pipeline.images.resize import Size
from impasto.pipeline.images.source import Source, size_in_proportion
from impasto.pipeline.model import Model
from impasto.pipeline.request import (
    DEFAULT_REFINER_SWITCH,
    LATENT_UPSCALERS,
    MAX_CFG_SCALE,
    MAX_COUNT,
    MAX_STEPS,
    UPSCALERS,
    Request,
)
from impasto.pipeline.solving import Solving, settle_solving
from impasto.sampling.noise import MAX_SEED, RNGS, Variation
from impasto.sampling.samplers import CFGPP_PER_CFG, Sampler
from impasto.tensors.stored import Tensors

REFINER = "refiner {}"  # the names of the refiner's networks, from their roles
_STRONG_CFGPP = 3


class Sampling(NamedTuple):
    steps: int
    cfg_scale: float
    guided: bool  # whether the denoiser runs on the negative prompt too
    solving: Solving
    guidance: float | None
    cfg_rescale: float
    pag_scale: float


@dataclass(frozen=True)
class Settings:
    """A request with nothing left open."""

    request: Request
    canvas: Canvas
    steps: int
    hires_steps: int
    hires_strength: float
    cfg_scale: float
    guided: bool
    seed: int
    variation: Variation | None
    count: int
    batch_size: int
    solving: Solving
    guidance: float | None  # for a denoiser that is told a scale of its own
    cfg_rescale: float
    pag_scale: float
    seamless: bool
    clip_skip: int
    via_pixels: bool  # whether hires fix enlarges the decoded picture, and not the latent
    conditioners: tuple[Conditioner, ...]
    addons: Mapping[str, Addon[Any]]  # by network: "taesd", "previewer" and "upscaler"
    refiner: Checkpoint | None
    refiner_switch: float
    preview_every: int  # steps; 0 for never
    notes: tuple[str, ...]

    @property
    def sizes(self) -> tuple[Size, ...]:
        return self.canvas.sizes

    @property
    def output_size(self) -> Size:
        return self.canvas.output_size

    @property
    def source(self) -> Source | None:
        return self.canvas.source

    @property
    def one_by_one(self) -> bool:
        """Whether the images cannot share a batch."""
        return self.canvas.tiles is not None or any(each.is_solitary for each in self.conditioners)

    def seeds(self, number: int) -> tuple[int, Variation | None]:
        """Those of one of the job's images. As in A1111, variations share their seed, and their own seeds count up."""
        if self.variation:
            return self.seed, self.variation._replace(seed=self.variation.seed + number)
        return self.seed + number, None

    @property
    def sampler(self) -> Sampler:
        """The first pass's sampler."""
        return self.solving.samplers[0]

    @property
    def scheduler(self) -> str:
        return self.solving.schedulers[0]

    @property
    def embedded_scale(self) -> float:
        """The guidance scale that the denoiser is told, if it takes one."""
        return self.cfg_scale if self.guidance is None else self.guidance

    def prompting(self, architecture: Architecture) -> Architecture:
        """The architecture as it reads this job's prompts."""
        for conditioner in self.conditioners:
            architecture = conditioner.prompting(architecture)
        return architecture

    @property
    def aux_tensors(self) -> dict[str, Tensors]:
        """The weights of each network that the job needs beside the checkpoint's."""
        refining = self.refiner.tensors if self.refiner else {}
        return {
            **{REFINER.format(role): tensors for role, tensors in refining.items() if role != VAE},
            **{network: tensors for each in self.conditioners for network, tensors in each.tensors.items()},
            **{network: addon.tensors for network, addon in self.addons.items()},
        }


def settle(request: Request, model: Model, files: FileCache | None = None) -> Settings:
    """Check a request, and open the files that it names."""
    files, architecture = files or FileCache(), model.architecture
    _check_texts(request)
    switch("strict", request.strict)
    if request.attention is not None:
        request = replace(request, attention=DeviceOptions(attention=request.attention).attention)
    sampling, notes = _sampling(request, model)
    batch_size = whole("batch size", request.batch_size, 1, MAX_BATCH, default=1)
    count = whole("count", request.count, 1, MAX_COUNT, default=batch_size)
    seed = whole("seed", request.seed, -1, MAX_SEED - count + 1, default=-1)
    asked_skip = whole("clip skip", request.clip_skip, 1, architecture.max_clip_skip, default=1)
    clip_skip, skip_notes = architecture.clip_skip(asked_skip)
    variation, canvas = _variation(request, count), settle_canvas(request, model)
    request = replace(request, hires_upscaler=_upscaler(request))
    hires_steps = whole("hires steps", request.hires_steps, 0, MAX_STEPS, default=0) or sampling.steps

    source = canvas.source or canvas.first_source
    conditioners = tuple(each for opener in OPENERS for each in opener(request, model, source, files))
    if sampling.guidance and request.guidance is None:
        sampling = sampling._replace(guidance=next((x.guidance for x in conditioners if x.guidance), sampling.guidance))
    canvas = _canvas(request, model, canvas, conditioners)
    from_latent = request.is_hires and str(request.hires_upscaler).lower() in LATENT_UPSCALERS
    window, gentle = (
        canvas.window(canvas.passes[-1]),
        not from_latent and (request.image is not None or bool(canvas.tiles)),
    )
    usual = sampling.solving.redrawing_strength(model, window, hires_steps, gentle=gentle)
    strength = real("hires strength", request.hires_strength, 0.01, 1, default=usual)
    if canvas.tiles and canvas.source and not canvas.source.mask and request.strength is None:
        canvas = replace(canvas, source=replace(canvas.source, strength=usual))
    steps_run = [canvas.source.steps_run(sampling.steps) if canvas.source else sampling.steps, hires_steps]
    notes += [*skip_notes, *canvas.notes]
    notes += (
        note for each in conditioners for note in each.notes(canvas.sizes[0], [steps_run[n] for n in canvas.passes])
    )
    addons = _addons(request, architecture, files)
    if "taesd" in addons:
        notes.append(f"{addons['taesd'].name} decodes in place of the VAE, which is faster and loses fine detail.")
    if refiner := _refiner(request, architecture, files):
        notes += (f"{refiner.name}: {note}" for note in refiner.notes)
    return Settings(
        **sampling._asdict(),
        request=replace(request, hires_strength=strength, rng=request.rng.lower()),
        canvas=canvas,
        hires_steps=hires_steps,
        hires_strength=strength,
        seed=secrets.randbits(32) if seed == -1 else seed,
        variation=variation,
        count=count,
        batch_size=min(batch_size, count),
        seamless=_seamless(request, architecture),
        clip_skip=clip_skip,
        via_pixels=request.is_hires and not from_latent,
        conditioners=conditioners,
        addons=addons,
        refiner=refiner,
        refiner_switch=real("refiner switch", request.refiner_switch, 0, 1, default=DEFAULT_REFINER_SWITCH),
        preview_every=whole("preview every", request.preview_every, 1, MAX_STEPS, default=int("previewer" in addons)),
        notes=tuple(notes),
    )


def _check_texts(request: Request) -> None:
    for name in (
        "prompt",
        "negative_prompt",
        "rng",
        "sampler",
        "scheduler",
        "hires_prompt",
        "hires_negative_prompt",
        "hires_sampler",
        "hires_scheduler",
        "engine",
    ):
        value = getattr(request, name)
        if not isinstance(value, str) and (value is not None or getattr(Request, name) is not None):
            raise RequestError(f"The {name.replace('_', ' ')} must be text, not {type(value).__name__}.")
    if request.rng.lower() not in RNGS:
        raise RequestError(f"Unknown rng {request.rng[:60]!r}. Choose {' or '.join(RNGS)}.")


def _sampling(request: Request, model: Model) -> tuple[Sampling, list[str]]:
    usual, embedded = model.architecture.defaults(model.training), model.architecture.embeds_cfg_scale
    steps = whole("steps", request.steps, 1, MAX_STEPS, default=usual.steps)
    solving, notes = settle_solving(request, model)
    sampler, scheduler, usual_scale = solving.samplers[0], solving.schedulers[0], usual.cfg_scale
    if sampler.cfgpp and embedded:
        raise RequestError(f"{sampler.name} needs a negative, which this model never sees. Choose another sampler.")
    if sampler.cfgpp and usual_scale > 1:
        usual_scale = round(usual_scale * CFGPP_PER_CFG / sampler.cfgpp, 2)
    cfg_scale = real("cfg scale", request.cfg_scale, 0, MAX_CFG_SCALE, default=usual_scale)
    guided = (cfg_scale > 1 and not embedded) or bool(sampler.cfgpp)
    if model.training.distillation and None in (request.steps, request.cfg_scale):
        notes.append(f"A distilled model: {steps} steps, guidance {cfg_scale:g}, {sampler.name}, {scheduler} schedule.")
    if cfg_scale * (sampler.cfgpp or 0) > _STRONG_CFGPP:
        notes.append(f"{sampler.name} is made for guidance of about 0.5 to 2, so {cfg_scale:g} may burn the picture.")
    if (rescale := real("cfg rescale", request.cfg_rescale, 0, 1, default=0)) and not guided:
        notes.append("CFG rescale has no effect at guidance 1 or less.")
    return Sampling(
        steps, cfg_scale, guided, solving, _guidance(request, model), rescale * guided, pag_scale(request)
    ), notes


def _seamless(request: Request, architecture: Architecture) -> bool:
    if seamless := switch("seamless", request.seamless):
        require_unet(architecture, "Seamless tiling")
        if request.tile_size is not None or request.only_masked:
            raise RequestError(
                "A seamless picture has to be drawn whole. Drop --seamless, or --tile-size and --only-masked."
            )
    return seamless


def _guidance(request: Request, model: Model) -> float | None:
    if (usual := model.architecture.defaults(model.training).guidance) is not None:
        return real("guidance", request.guidance, 0, MAX_CFG_SCALE, default=usual)
    if request.guidance is not None:
        raise RequestError("This model has no embedded guidance, which --guidance sets. Drop it, or use --cfg-scale.")
    return None


def _canvas(request: Request, model: Model, canvas: Canvas, conditioners: Sequence[Conditioner]) -> Canvas:
    """The canvas, in the proportions that a conditioner gives a job that starts from no picture."""
    natural = next((size for each in conditioners if (size := each.natural_size)), None)
    if not natural or request.image is not None:
        return canvas
    width, height = size_in_proportion(natural, *asked_size(request), model.architecture.size_step)
    return settle_canvas(replace(request, width=width, height=height), model)


def _upscaler(request: Request) -> Location:
    """What enlarges the first picture. Tiles are cut from pixels, and a picture's own are sharper than its latent."""
    if (given := request.hires_upscaler) is None:
        return "latent" if request.image is None and request.tile_size is None else "lanczos"
    if request.is_hires and request.tile_size is not None and str(given).lower() in LATENT_UPSCALERS:
        raise RequestError(
            "Tiles are cut from pixels, which a latent upscaler does not make. Use --hires-upscaler lanczos."
        )
    return given


def _variation(request: Request, count: int) -> Variation | None:
    strength = real("variation strength", request.variation_strength, 0, 1, default=0)
    seed = whole("variation seed", request.variation_seed, -1, MAX_SEED - count + 1, default=-1)
    if seed != -1 and request.variation_strength is None:
        raise RequestError(
            "A variation seed was given without its strength. Add one, such as --variation-strength 0.2."
        )
    return Variation(secrets.randbits(32) if seed == -1 else seed, strength) if strength else None


def _refiner(request: Request, base: Architecture, files: FileCache) -> Checkpoint | None:
    if request.refiner is None:
        if request.refiner_switch is not None:
            raise RequestError("A refiner switch was given without a refiner. Add one with --refiner.")
        return None
    check_location("refiner", request.refiner)
    refiner = files.open(_open_refiner, request.refiner)
    if misfit := base.refiner_misfit(refiner.architecture):
        raise RequestError(f"{refiner.name} {misfit}")
    return refiner


def _addons(request: Request, architecture: Architecture, files: FileCache) -> dict[str, Addon[Any]]:
    addons: dict[str, Addon[Any]] = {}
    for network, location in (("taesd", request.taesd), ("previewer", request.previewer)):
        if location is not None:
            check_location(network, location)
            addons[network] = files.open(open_tiny_vae, location)
            require_suited(addons[network], architecture)
    check_location("upscaler", upscaler := request.hires_upscaler)
    assert upscaler is not None
    if not (isinstance(upscaler, str) and upscaler.lower() in UPSCALERS):
        if not set(name := os.fspath(upscaler)) & {".", "/", os.sep} and not os.path.lexists(name):
            raise RequestError(
                f"Unknown upscaler {name[:60]!r}. Choose from {', '.join(UPSCALERS)}, or name an ESRGAN file."
            )
        if not request.is_hires:
            raise RequestError("An upscaler was given without a hires scale. Add one, such as --hires-scale 2.")
        addons["upscaler"] = files.open(open_upscaler, upscaler)
    return addons


def _open_refiner(location: Location) -> Checkpoint:
    return open_checkpoint(location, need_vae=False)
