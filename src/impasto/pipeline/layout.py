"""From a job's sizes to the stages that run it, and the engine of each."""

from collections.abc import Sequence
from dataclasses import dataclass

from impasto.engines.choices import KernelChoices
from impasto.engines.choosing import Choice, Shape, choose
from impasto.engines.engine import Engine
from impasto.graph.values import Precision
from impasto.pipeline.request import Settings
from impasto.pipeline.setup import Setup, without_fp8
from impasto.pipeline.stages import Stage, TextStage, UNetCall, UNetStage, VaeStage


@dataclass(frozen=True)
class Economy:
    """What a job gives up to use less memory. By default, nothing."""

    release: bool = False  # only one network is in memory at a time
    most_images: int | None = None
    in_turn: bool = False  # the prompt's and the negative's rows run one after the other
    hoisted: bool = True
    narrow: bool = False  # 16-bit activations where the precision is float32
    tile: int | None = None  # the VAE's largest side, in latent cells


@dataclass(frozen=True)
class Catalogue:
    """The engines of one target."""

    engines: Sequence[Engine] = ()
    pinned: str | None = None


@dataclass(frozen=True)
class Group:
    """Images that go through the UNet together."""

    stage: UNetStage
    choices: tuple[Choice, ...]  # one per call, the prompt's first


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
    economy: Economy
    batches: list[int]
    text: list[TextStage]
    passes: list[Pass]
    decoder: VaeStage
    round_trip: tuple[VaeStage, ...]  # Lanczos hires fix: the first pass's decoder and the second's encoder
    encoder: VaeStage | None  # for the picture that the job starts from

    @property
    def sampling(self) -> list[UNetStage]:
        return list(dict.fromkeys(g.stage for p in self.passes for groups in p.groups.values() for g in groups))

    @property
    def phases(self) -> list[tuple[Stage, ...]]:
        """Runs of stages that have to be ready together."""
        alone: list[Stage] = [*self.text, self.encoder] if self.encoder else [*self.text]
        return [*((stage,) for stage in alone), tuple(self.sampling), (*self.round_trip, self.decoder)]

    @property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(stage for phase in self.phases for stage in phase)


def lay_out(setup: Setup, settings: Settings, chunks: Sequence[int], catalogue: Catalogue, economy: Economy) -> Layout:
    """`chunks` are the prompt's and, if the job is guided, the negative's."""
    scale = setup.model.architecture.vae.scale
    precision: Precision = "f16" if economy.narrow else setup.precision
    size = min(settings.batch_size, economy.most_images or settings.batch_size)
    batches = [min(size, settings.count - first) for first in range(0, settings.count, size)]
    paired = len(chunks) == 2 and chunks[0] == chunks[1] and not economy.in_turn
    lengths = chunks[:1] if paired else chunks

    def split(width: int, height: int, images: int) -> list[Group]:
        groups = []
        while images:
            together = images
            for _ in range(2):  # if the negative's engine takes fewer images, the prompt's is chosen again for those
                shapes = [Shape(width, height, together, 1 + paired, length) for length in lengths]
                choices = [
                    choose(catalogue.engines, s, forced=settings.request.engine, pinned=catalogue.pinned)
                    for s in shapes
                ]
                together = min(choice.images_per_call for choice in choices)
                if all(choice.images_per_call == together for choice in choices):
                    break
            calls = tuple(UNetCall(n, paired, _tuned(choice)) for n, choice in zip(lengths, choices, strict=True))
            stage = UNetStage(precision, together, height // scale, width // scale, calls, economy.hoisted)
            groups.append(Group(stage, tuple(choices)))
            images -= together
        return groups

    def vae(of: Pass, *, decodes: bool = True) -> VaeStage:
        height, width = (min(side // scale, economy.tile or side) for side in (of.height, of.width))
        return VaeStage(setup.vae_precision(precision), height, width, decodes, _tuned(of.choices[0]))

    passes = [Pass(*sides, {n: split(*sides, n) for n in dict.fromkeys(batches)}) for sides in settings.sizes]
    round_trip = (vae(passes[0]), vae(passes[1], decodes=False)) if settings.lanczos else ()
    encoder = vae(passes[0], decodes=False) if settings.source else None
    text = text_stages(setup, settings.clip_skip, len(chunks))
    return Layout(economy, batches, text, passes, vae(passes[-1]), round_trip, encoder)


def _tuned(choice: Choice) -> KernelChoices:
    return choice.engine.choices if choice.engine else KernelChoices()


def text_stages(setup: Setup, clip_skip: int, chunks: int) -> list[TextStage]:
    """Longer prompts take several runs, so that their length makes no new plan."""
    architecture = setup.model.architecture
    skipped, normed = (1, False) if architecture.family == "sdxl" else (clip_skip - 1, True)
    return [
        TextStage(without_fp8(setup.precision), index, chunks, config.layers - skipped, normed)
        for index, config in enumerate(architecture.text_encoders)
    ]
