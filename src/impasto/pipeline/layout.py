"""From a job's sizes to the stages that run it, and the engine of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from impasto.engines.available import AvailableEngines
from impasto.engines.choose_engine import Choice, Shape, choose
from impasto.engines.tuned_kernels import KernelChoices
from impasto.errors import DeviceError
from impasto.families.base import DENOISER, VAE, Architecture, text_role
from impasto.graph.values import without_8_bits
from impasto.models.config import TinyVaeConfig
from impasto.pipeline.canvas import Canvas
from impasto.pipeline.images.hires import WRAP_MARGIN
from impasto.pipeline.images.upscale import enlarged_pixels, upscaler_stages
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.settings import REFINER, Settings
from impasto.pipeline.stages import (
    AuxNetwork,
    DenoiserCall,
    DenoiserStage,
    Prelude,
    PreludeStage,
    TextStage,
    UpscalerStage,
    VaeStage,
)
from impasto.runtime.stage import Stage

NO_ENGINE = "none"  # as an engine's name: the default kernels, whatever is built
_UNTUNED = KernelChoices()  # one object, so that stages compare without looking into it


@dataclass(frozen=True)
class MemorySavings:
    """What a job gives up to use less memory. By default, nothing. Each costs time, and none changes the picture."""

    release: bool = False  # only one network is in memory at a time
    most_images: int | None = None
    in_turn: bool = False  # the prompt's and the negative's rows run one after the other
    hoisted: bool = True
    streamed: bool = False  # weights are read from their files as they are needed,
    resident: tuple[tuple[str, float], ...] = ()  # but for this share of each of these networks'
    spill_above: int | None = None  # the VAE and the upscaler keep values of more bytes than this in a file

    def share(self, network: str) -> float:
        """The share of the weights that is resident in the stages whose main network this is."""
        return dict(self.resident).get(network, 0.0) if self.streamed else 1.0


@dataclass(frozen=True)
class Group:
    """Images that go through the denoiser together."""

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
        """The distinct choices of engine. The first is the prompt's, for the first images."""
        found = (choice for groups in self.groups.values() for group in groups for choice in group.choices)
        return list({choice.summary: choice for choice in found}.values())


@dataclass(frozen=True)
class Layout:
    savings: MemorySavings
    batches: list[int]
    text: list[TextStage]  # the model's, then the refiner's
    preludes: dict[Prelude, PreludeStage]
    passes: list[Pass]
    encoders: dict[tuple[int, int], VaeStage]  # by the width and height of the pictures that are encoded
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
        before: list[Stage] = [*self.text, *self.preludes.values(), *self.encoders.values()]
        refining = (group.refining.stage for group in self.groups if group.refining)
        after: list[Stage | None] = [*refining, self.first_decoder, *self.upscalers, self.decoder]
        return [*((stage,) for stage in before), tuple(self.sampling), *((stage,) for stage in after if stage)]

    @property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(stage for phase in self.phases for stage in phase)


def lay_out(
    setup: ModelOnDevice,
    settings: Settings,
    rows: Sequence[int],
    engines: AvailableEngines,
    savings: MemorySavings,
    *,
    hires_rows: Sequence[int] | None = None,
) -> Layout:
    """`rows` are the lengths of the sides' contexts: the prompt's parts, the negative, and PAG's, where they run."""
    architecture, precision, canvas = setup.model.architecture, setup.working_precision, settings.canvas
    size = 1 if settings.one_by_one else min(settings.batch_size, savings.most_images or settings.batch_size)
    batches = [min(size, settings.count - first) for first in range(0, settings.count, size)]
    passes, lengths = [], list[int]()
    for index in canvas.passes:
        own_rows, sides, last = (index and hires_rows) or rows, canvas.window(index), index == canvas.passes[-1]
        splitter = _BatchSplitter(setup, settings, own_rows, engines, savings)
        passes.append(Pass(*sides, {n: splitter.split(*sides, n, last=last) for n in dict.fromkeys(batches)}))
        lengths += own_rows

    def vae(size: tuple[int, int], *, decodes: bool = True, tiny: AuxNetwork[TinyVaeConfig] | None = None) -> VaeStage:
        of = next((each for each in passes if (each.width, each.height) == size), passes[0])
        height, width = (side // architecture.vae.scale for side in size[::-1])
        own = without_8_bits(precision) if tiny else setup.safe_precision(VAE)
        saved = savings.share(tiny.network if tiny else VAE), savings.spill_above
        return VaeStage(
            architecture, own, height, width, decodes, _tuned(of.choices[0]), tiny, *saved, settings.seamless
        )

    upscalers = []
    if upscaler := _aux_network(settings, "upscaler"):
        margin = WRAP_MARGIN * settings.seamless
        rounds = upscaler_stages(upscaler, precision, canvas.sizes[0], canvas.enlarged, savings.spill_above, margin)
        upscalers = [replace(stage, resident=savings.share(upscaler.network)) for stage in rounds]
    text = text_stages(setup, settings.clip_skip, lengths, prompting=settings.prompting(architecture))
    if refiner := refiner_setup(setup, settings):
        text += text_stages(refiner, settings.clip_skip, lengths, REFINER)
    windows = [canvas.window(index) for index in canvas.passes]
    encoded = windows[-1:] if canvas.source or settings.via_pixels else [*canvas.sizes[: bool(canvas.first_picture)]]
    encoded += (size for each in settings.conditioners for own in windows for size in each.encoded_sizes(own))
    preludes = (prelude for each in settings.conditioners for own in windows for prelude in each.preludes(own))
    return Layout(
        savings=savings,
        batches=batches,
        text=[replace(stage, resident=savings.share(stage.network)) for stage in text],
        preludes={
            each: PreludeStage(without_8_bits(precision), each, savings.share(each.network)) for each in preludes
        },
        passes=passes,
        encoders={size: vae(size, decodes=False) for size in encoded},
        first_decoder=vae(canvas.sizes[0]) if settings.via_pixels and not canvas.first_picture else None,
        upscalers=upscalers,
        decoder=vae(windows[-1], tiny=_aux_network(settings, "taesd")),
        pixels=_held_pixels(canvas, upscalers, on_host=setup.backend.device in ("cpu", "reference")),
    )


def _held_pixels(canvas: Canvas, upscalers: Sequence[UpscalerStage], *, on_host: bool) -> int:
    """Tiles are blended on the host, in half the bytes for each pixel that a picture takes on its way out."""
    whole, enlarged = (
        max(map(math.prod, (canvas.enlarged, canvas.output_size))),
        enlarged_pixels(upscalers, canvas.sizes[0]),
    )
    if not canvas.tiles:
        return max(whole, enlarged)
    return max(math.prod(canvas.tiles.size), on_host * max(whole // 2, enlarged * bool(upscalers)))


class _BatchSplitter:
    """Splits a batch into the groups that its engines take, each with its stage."""

    def __init__(
        self,
        setup: ModelOnDevice,
        settings: Settings,
        rows: Sequence[int],
        engines: AvailableEngines,
        savings: MemorySavings,
    ) -> None:
        self._setup, self._settings, self._engines, self._savings = setup, settings, engines, savings
        plain = 1 + settings.guided + bool(settings.pag_scale)  # the sides of a prompt that has no parts
        self._rows = plain if list(rows) == [rows[0]] * plain and not savings.in_turn else 1  # of an image in a call
        self._lengths = rows[:: self._rows]
        self._wirings = tuple(wiring for each in settings.conditioners if (wiring := each.wiring))
        if (self._wirings or settings.seamless) and setup.backend.runs_only_engines:
            what = self._wirings[0].title if self._wirings else "seamless tiling"
            raise DeviceError(f"{setup.backend.device} cannot run {what}. Use the device cuda for that.")

    def split(self, width: int, height: int, images: int, *, last: bool) -> list[Group]:
        groups, refiner = [], refiner_setup(self._setup, self._settings) if last else None
        while images:
            together = images
            for _ in range(2):  # if the negative's engine takes fewer images, the prompt's is chosen again for those
                choices = self._choose(width, height, together, self._engines, self._settings.request.engine)
                together = min(choice.images_per_call for choice in choices)
                if all(choice.images_per_call == together for choice in choices):
                    break
            stage = self._stage(width, height, together, choices)
            groups.append(Group(stage, choices, self._refining(refiner, stage, width, height) if refiner else None))
            images -= together
        return groups

    def _stage(self, width: int, height: int, images: int, choices: Sequence[Choice]) -> DenoiserStage:
        setup, scale = self._setup, self._setup.model.architecture.vae.scale
        return DenoiserStage(
            setup.model.architecture,
            setup.safe_precision(DENOISER),
            images,
            height // scale,
            width // scale,
            self._calls(choices),
            hoisted=self._savings.hoisted and not setup.backend.runs_only_engines,
            wirings=self._wirings,
            previewer=_aux_network(self._settings, "previewer"),
            resident=self._savings.share(DENOISER),
            seamless=self._settings.seamless,
            eight_bits=setup.eight_bits,
        )

    def _refining(self, refiner: ModelOnDevice, stage: DenoiserStage, width: int, height: int) -> Group:
        """The refiner takes over a group in mid-run, so it cannot split one."""
        forced = NO_ENGINE if self._settings.request.engine == NO_ENGINE else None
        choices = self._choose(width, height, stage.images, AvailableEngines.read(refiner.target), forced)
        if any(choice.images_per_call < stage.images for choice in choices):
            choices = self._choose(width, height, stage.images, AvailableEngines(), None)
        architecture, network, calls = refiner.model.architecture, REFINER.format(DENOISER), self._calls(choices)
        wirings = tuple(wiring for wiring in stage.wirings if wiring.refines)
        own = replace(stage, architecture=architecture, network=network, calls=calls, wirings=wirings)
        return Group(replace(own, resident=self._savings.share(network)), choices)

    def _choose(
        self, width: int, height: int, images: int, among: AvailableEngines, forced: str | None
    ) -> tuple[Choice, ...]:
        if unwanted := forced == NO_ENGINE and all(engine.name != forced for engine in among.engines):
            among, forced = AvailableEngines(), None
        among.check_name(forced)
        added = sum(wiring.tokens for wiring in self._wirings)
        model = self._setup.model
        chunks = (model.architecture.profile_chunks(rows + added) for rows in self._lengths)
        shapes = (Shape(width, height, images, min(self._rows, 2), count, model.usual_tokens) for count in chunks)
        fallback = not self._setup.backend.runs_only_engines
        if unwanted:
            return tuple(
                Choice(None, images, (), f"{shape}: no engine, as --engine none asks.", None) for shape in shapes
            )
        return tuple(choose(among.engines, s, forced=forced, pinned=among.pinned, fallback=fallback) for s in shapes)

    def _calls(self, choices: Sequence[Choice]) -> tuple[DenoiserCall, ...]:
        paired, tripled = self._rows == 2, self._rows == 3
        return tuple(
            DenoiserCall(length, paired, _tuned(choice), choice.engine.compiled if choice.engine else (), tripled)
            for length, choice in zip(self._lengths, choices, strict=True)
        )


def refiner_setup(setup: ModelOnDevice, settings: Settings) -> ModelOnDevice | None:
    """The refiner on the model's device. It shares the model's planner, and has engines of its own."""
    return replace(setup, model=Model.of(settings.refiner)) if settings.refiner else None


def text_stages(
    setup: ModelOnDevice,
    clip_skip: int,
    rows: Sequence[int],
    naming: str = "{}",
    *,
    prompting: Architecture | None = None,
) -> list[TextStage]:
    """For each text encoder, a stage for each length that prompts of these `rows` need."""
    return [
        TextStage(setup.safe_precision(text_role(index)), naming.format(text_role(index)), encoder, length)
        for index, encoder in enumerate((prompting or setup.model.architecture).encoders(clip_skip))
        for length in dict.fromkeys(map(encoder.length, rows))
    ]


def _aux_network(settings: Settings, network: str) -> AuxNetwork[Any] | None:
    return AuxNetwork(network, settings.addons[network].config) if network in settings.addons else None


def _tuned(choice: Choice) -> KernelChoices:
    return choice.engine.choices if choice.engine else _UNTUNED
