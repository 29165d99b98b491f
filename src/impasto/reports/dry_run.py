"""A job laid out as `generate` would lay it out, but not run. Explaining, memory reports and timing start here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from impasto._files import Location
from impasto._units import parse_bytes
from impasto.checkpoints.embeddings import find_embeddings
from impasto.engines.available import AvailableEngines
from impasto.engines.profile import MAX_PROMPT_TOKENS
from impasto.errors import OutOfMemoryError, RequestError
from impasto.families.base import DENOISER
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.fitting import fit
from impasto.pipeline.guidance import Guidance
from impasto.pipeline.layout import Layout, MemorySavings, lay_out
from impasto.pipeline.model import NO_CHOICES, Model, ModelChoices, ModelOnDevice
from impasto.pipeline.request import Request
from impasto.pipeline.settings import Settings, settle
from impasto.pipeline.user_files import UserFiles
from impasto.runtime.executor import Executor

NETWORKS = ("unet", "vae")


@dataclass(frozen=True)
class DryRun:
    setup: ModelOnDevice
    settings: Settings
    layout: Layout
    notes: list[str]

    @property
    def engine(self) -> str | None:
        """The engine of the last pass, whose choices the decoder uses too."""
        engine = self.layout.passes[-1].choices[0].engine
        return engine.name if engine else None

    def describe(self, network: str | None = None) -> str:
        checkpoint, images = self.setup.model.checkpoint, self.settings.batch_size
        name = checkpoint.name if checkpoint else self.setup.target.architecture
        canvas = self.settings.canvas
        sizes = ["{}x{}".format(*canvas.sizes[index]) for index in canvas.passes]
        if canvas.tiles:
            sizes[-1] += " in tiles of {}x{}".format(*canvas.tiles.size)
        if network == "vae":
            return f"{name} VAE, {sizes[-1]}, one image at a time"
        batch = f"{images} image{'s' * (images > 1)}, {'guided' if self.settings.guided else 'unguided'}"
        part = {None: "", DENOISER: f" {self.setup.model.architecture.denoiser_title}"}.get(network, f" {network}")
        variant = f" ({variant})" if (variant := self.setup.model.training.variant) else ""
        return f"{name}{variant}{part}, {' then '.join(sizes)}, {batch}"

    def network_name(self, network: str) -> str:
        """What tables call a network. Flags and JSON call every denoiser unet."""
        return self.setup.model.architecture.denoiser_title.lower() if network == DENOISER else network

    def describe_device(self) -> str:
        kernels = f"engine {self.engine}" if self.engine else "default kernels"
        return f"{self.setup.precision} on {self.setup.backend.description}; {kernels}"


def open_setup(model: Location | None, options: DeviceOptions, choices: ModelChoices = NO_CHOICES) -> ModelOnDevice:
    """`model` may also be the name of an architecture."""
    return ModelOnDevice.open(Model.named(model, choices), options)


def dry_run(
    setup: ModelOnDevice,
    request: Request,
    *,
    tokens: int = 75,
    negative_tokens: int = 0,
    rows: Sequence[int] | None = None,
    max_memory: int | str | None = None,
    models: Location | None = None,
) -> DryRun:
    """The exact `rows` of context stand in for the request's prompts, and the counts of tokens for empty ones.

    What the device has free right now plays no part, but a card's size does.
    """
    for flag, count in (("--tokens", tokens), ("--negative-tokens", negative_tokens)):
        if not 0 <= count <= MAX_PROMPT_TOKENS:
            raise RequestError(f"{flag} must be from 0 to {MAX_PROMPT_TOKENS}, not {count}.")
    files, checkpoint = UserFiles(models=models), setup.model.checkpoint
    settings = settle(files.located(request, checkpoint), setup.model)
    setup = setup.with_attention(request.attention)
    rows = rows or _rows(setup, settings, files, tokens, negative_tokens)
    engines = AvailableEngines.read(setup.target)
    layouts = partial(lay_out, setup, settings, rows, engines, hires_rows=_hires_rows(setup, settings, files))
    parts = checkpoint.notes if checkpoint and checkpoint.architecture.comes_in_parts else ()
    notes = [*parts, *setup.notes, *settings.notes, *engines.notes]
    cap = parse_bytes(max_memory) if isinstance(max_memory, str) else max_memory
    executor = setup.executor(settings.aux_tensors)
    layout, fitting_notes = _fitted(executor, settings, layouts, cap)
    notes += [*fitting_notes, *setup.rounding_notes(map(executor.plan, layout.sampling))]
    return DryRun(setup, settings, layout, notes)


def _fitted(
    executor: Executor, settings: Settings, layouts: Callable[[MemorySavings], Layout], cap: int | None
) -> tuple[Layout, list[str]]:
    """A job that is too large for the whole card is still described, with a note."""
    uncapped = cap is None and executor.backend.largest_allocation is None
    if uncapped and executor.backend.capacity_bytes is None:
        return layouts(MemorySavings()), []
    try:
        fitted = fit(executor, settings, layouts, cap, within_free=False)
    except OutOfMemoryError as error:
        if not uncapped:
            raise
        return layouts(MemorySavings()), [str(error).splitlines()[0]]
    return fitted.layout, fitted.notes


def _rows(setup: ModelOnDevice, settings: Settings, files: UserFiles, tokens: int, negative_tokens: int) -> list[int]:
    architecture, request, checkpoint = (
        settings.prompting(setup.model.architecture),
        settings.request,
        setup.model.checkpoint,
    )
    if not request.prompt and not request.negative_prompt:
        counts = [tokens, *[negative_tokens] * settings.guided, *[tokens] * bool(settings.pag_scale)]
        return [architecture.context_rows(count) for count in counts]
    guidance = Guidance(settings, architecture)
    folders = files.folders("embedding", checkpoint) if checkpoint else ()
    given = {False: (request.prompt, tokens), True: (request.negative_prompt, negative_tokens)}
    return [
        side.rows if given[side.negative][0] else architecture.context_rows(given[side.negative][1])
        for side in guidance.sides(find_embeddings(guidance.texts, folders, architecture))
    ]


def _hires_rows(setup: ModelOnDevice, settings: Settings, files: UserFiles) -> list[int] | None:
    architecture, checkpoint = setup.model.architecture, setup.model.checkpoint
    if (second := Guidance(settings, architecture).for_hires()) is None:
        return None
    folders = files.folders("embedding", checkpoint) if checkpoint else ()
    return [side.rows for side in second.sides(find_embeddings(second.texts, folders, architecture))]


def check_network(network: str) -> None:
    if network not in NETWORKS:
        raise RequestError(f"Unknown network {network[:60]!r}. Choose {' or '.join(NETWORKS)}.")
