"""From a job's sizes to the stages that run it, and the engine of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from impasto.engines.available import AvailableEngines
from impasto.engines.choose_engine import Choice, Shape, choose
from impasto.engines.tuned_kernels import KernelChoices
from impasto.graph.values import Precision
from impasto.models.config import TinyVaeConfig
from impasto.pipeline.images.upscale import enlarged_pixels, upscaler_stages
from impasto.pipeline.model import Model, ModelOnDevice, without_fp8
from impasto.pipeline.request import Settings
from impasto.pipeline.stages import AuxNetwork, DenoiserCall, DenoiserStage, Stage, TextStage, UpscalerStage, VaeStage

_UNTUNED = KernelChoices()  # one object, so that stages compare without looking into it


@dataclass(frozen=True)
class MemorySavings:
    """What a job gives up to use less memory. By default, nothing."""

    release: bool = False  # only one network is in memory at a time
    most_images: int | None = None
    in_turn: bool = False  # the prompt's and the negative's rows run one after the other
    hoisted: bool = True
    narrow: bool = False  # 16-bit activations where the precision is float32
    tile: int | None = None  # the VAE's largest side, in latent cells


@dataclass(frozen=True)
class Group:
    """Images that go through the UNet together."""

    stage: DenoiserStage
    choices: tuple[Choice, ...]  # one per call, the prompt's first
    refining: "Group | None" = None  # the same images in the refiner


@dataclass(frozen=True)
class Pass:
    width: int
    height: int
    groups: dict[int, list[Group]]  # for each size of batch in the job, how it is split

    @property
    def choices(self) -> list[Choice]:
        """The distinct ones. The first is the prompt's, for the first images."""
        found = (choice for groups in self.groups.values() for group in groups for choice in group.choices)
        return list({choice.summary: choice for choice in found}.values())


@dataclass(frozen=True)
class Layout:
    economy: MemorySavings
    batches: list[int]
    text: list[TextStage]
    refiner_text: list[TextStage]
    passes: list[Pass]
    encoders: dict[int, VaeStage]  # by pass, where it needs one
    first_decoder: VaeStage | None  # where hires fix enlarges pixels
    upscalers: list[UpscalerStage]  # one for each round
    decoder: VaeStage
    pixels: int  # of the largest picture that the host holds

    @property
    def groups(self) -> list[Group]:
        return [group for each in self.passes for groups in each.groups.values() for group in groups]

    @property
    def sampling(self) -> list[DenoiserStage]:
        return list(dict.fromkeys(group.stage for group in self.groups))

    @property
    def phases(self) -> list[tuple[Stage, ...]]:
        """Runs of stages that have to be ready together."""
        before: list[Stage] = [*self.text, *self.refiner_text, *self.encoders.values()]
        refining = (group.refining.stage for group in self.groups if group.refining)
        after: list[Stage | None] = [*refining, self.first_decoder, *self.upscalers, self.decoder]
        return [*((stage,) for stage in before), tuple(self.sampling), *((stage,) for stage in after if stage)]

    @property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(stage for phase in self.phases for stage in phase)


def lay_out(
    setup: ModelOnDevice, settings: Settings, chunks: Sequence[int], catalogue: AvailableEngines, economy: MemorySavings
) -> Layout:
    """`chunks` are the prompt's and, if the job is guided, the negative's."""
    architecture, scale = setup.model.architecture, setup.model.architecture.vae.scale
    precision: Precision = "f16" if economy.narrow else setup.precision
    size = min(settings.batch_size, economy.most_images or settings.batch_size)
    batches = [min(size, settings.count - first) for first in range(0, settings.count, size)]
    paired = len(chunks) == 2 and chunks[0] == chunks[1] and not economy.in_turn
    lengths = chunks[:1] if paired else chunks
    guests: dict[str, AuxNetwork[Any]] = {
        name: AuxNetwork(name, addon.config) for name, addon in settings.addons.items()
    }
    controls = tuple(guest for name, guest in guests.items() if name.startswith("controlnet"))
    refiner, fallback = refiner_setup(setup, settings), not setup.backend.runs_only_engines

    def choices_for(
        width: int, height: int, images: int, among: AvailableEngines, forced: str | None
    ) -> tuple[Choice, ...]:
        among.check_name(forced)
        shapes = (Shape(width, height, images, 1 + paired, length) for length in lengths)
        return tuple(choose(among.engines, s, forced=forced, pinned=among.pinned, fallback=fallback) for s in shapes)

    def calls(choices: Sequence[Choice]) -> tuple[DenoiserCall, ...]:
        return tuple(
            DenoiserCall(n, paired, _tuned(choice), compiled=choice.engine.compiled if choice.engine else ())
            for n, choice in zip(lengths, choices, strict=True)
        )

    def split(width: int, height: int, images: int, *, last: bool) -> list[Group]:
        groups = []
        while images:
            together = images
            for _ in range(2):  # if the negative's engine takes fewer images, the prompt's is chosen again for those
                choices = choices_for(width, height, together, catalogue, settings.request.engine)
                together = min(choice.images_per_call for choice in choices)
                if all(choice.images_per_call == together for choice in choices):
                    break
            shape = (together, height // scale, width // scale, calls(choices), economy.hoisted)
            stage, refining = (
                DenoiserStage(precision, *shape, controls=controls, previewer=guests.get("previewer")),
                None,
            )
            if refiner and last:  # it takes over a group in mid-run, so it cannot split one
                own = choices_for(width, height, together, AvailableEngines.read(refiner.target), None)
                if any(choice.images_per_call < together for choice in own):
                    own = choices_for(width, height, together, AvailableEngines(), None)
                guest = AuxNetwork("refiner unet", refiner.model.architecture.unet)
                refining = Group(replace(stage, calls=calls(own), guest=guest, controls=()), own)
            groups.append(Group(stage, choices, refining))
            images -= together
        return groups

    def vae(of: Pass, *, decodes: bool = True, guest: AuxNetwork[TinyVaeConfig] | None = None) -> VaeStage:
        height, width = (min(side // scale, economy.tile or side) for side in (of.height, of.width))
        own = without_fp8(precision) if guest else setup.vae_precision(precision)
        return VaeStage(own, height, width, decodes, _tuned(of.choices[0]), guest)

    passes = [
        Pass(*sides, {n: split(*sides, n, last=number == len(settings.sizes)) for n in dict.fromkeys(batches)})
        for number, sides in enumerate(settings.sizes, 1)
    ]
    from_pixels = (settings.source is not None, settings.via_pixels)
    upscalers = []
    if guest := guests.get("upscaler"):
        tile = economy.tile and economy.tile * scale // 2  # in about the memory of the VAE's
        upscalers = upscaler_stages(guest, precision, settings.sizes[0], settings.sizes[1], tile)
    return Layout(
        economy=economy,
        batches=batches,
        text=text_stages(setup, settings.clip_skip),
        refiner_text=_refiner_text(setup, refiner, settings.clip_skip) if refiner else [],
        passes=passes,
        encoders={
            i: vae(p, decodes=False) for i, p in enumerate(passes) if from_pixels[i] or architecture.is_inpainting
        },
        first_decoder=vae(passes[0]) if settings.via_pixels else None,
        upscalers=upscalers,
        decoder=vae(passes[-1], guest=guests.get("taesd")),
        pixels=max(math.prod(settings.sizes[-1]), enlarged_pixels(upscalers, settings.sizes[0])),
    )


def refiner_setup(setup: ModelOnDevice, settings: Settings) -> ModelOnDevice | None:
    """It names the refiner's engines. Its stages are guests of the checkpoint's own planner."""
    return replace(setup, model=Model.of(settings.refiner)) if settings.refiner else None


def _tuned(choice: Choice) -> KernelChoices:
    return choice.engine.choices if choice.engine else _UNTUNED


def text_stages(setup: ModelOnDevice, clip_skip: int) -> list[TextStage]:
    architecture = setup.model.architecture
    skipped, normed = (1, False) if architecture.family == "sdxl" else (clip_skip - 1, True)
    return [
        TextStage(without_fp8(setup.precision), index, config.layers - skipped, normed)
        for index, config in enumerate(architecture.text_encoders)
    ]


def _refiner_text(base: ModelOnDevice, refiner: ModelOnDevice, clip_skip: int) -> list[TextStage]:
    """Its encoders are of the kind of the base model's last, so they take those parts of an embedding."""
    architecture = refiner.model.architecture
    first = len(base.model.architecture.text_encoders) - len(architecture.text_encoders)
    return [
        replace(s, encoder=first + s.encoder, guest=AuxNetwork(f"refiner {s.network}", s.config(architecture)))
        for s in text_stages(refiner, clip_skip)
    ]
