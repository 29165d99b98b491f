"""Turning a profile into an engine: time the candidates at its opt, and compile what its whole range can need."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from impasto._units import format_bytes
from impasto.engines.engine import Engine
from impasto.engines.profile import Profile, Range
from impasto.engines.store import EngineStore
from impasto.engines.timings import TimingCache
from impasto.engines.tuned_kernels import KernelChoices
from impasto.engines.tuning import gain, tune
from impasto.errors import OutOfMemoryError
from impasto.families.base import DENOISER, VAE
from impasto.graph.encoding import EIGHT_BIT_CODES
from impasto.graph.ops import Linear, Op
from impasto.graph.signature import Signature, signature
from impasto.graph.values import Precision
from impasto.graph.weight import WeightFormat
from impasto.pipeline.conditioning.reference import ReferenceWiring
from impasto.pipeline.events import Note, OnEvent, Progress
from impasto.pipeline.layout import text_stages
from impasto.pipeline.model import ModelOnDevice
from impasto.pipeline.stages import DenoiserCall, DenoiserStage, VaeStage
from impasto.runtime.stage import Stage
from impasto.tensors.stored import formats_of

StoredFormats = frozenset[tuple[str, WeightFormat]]  # of one denoiser's quantised tensors


def eight_bit_formats(setup: ModelOnDevice) -> list[StoredFormats]:
    """The denoiser's formats, if its file puts products in 8 bits. No choice for floats can stand in for those."""
    if not setup.eight_bits or not setup.eight_bits.as_stored:
        return []
    formats = formats_of(setup.model.tensors.get(DENOISER, {}), setup.backend.weight_formats)
    return [] if set(formats.values()).isdisjoint(EIGHT_BIT_CODES) else [frozenset(formats.items())]


def build(
    setup: ModelOnDevice,
    profile: Profile,
    store: EngineStore,
    on_event: OnEvent,
    *,
    force: bool = False,
    stored: Collection[StoredFormats] = (),
) -> tuple[Engine, bool]:
    """The engine, and whether it had to be built. The 8-bit products of denoisers so `stored` are tuned too."""

    def progress(done: int, total: int) -> None:
        on_event(Progress(f"Tuning {profile.name}", done, total))

    waiting = Note(f"Another process is building {profile.name}; waiting for it.")
    with store.building(setup.target, profile.name, on_wait=lambda: on_event(waiting)):
        found = store.find(setup.target, profile.name)
        if found and found.profile == profile and not force:
            return found, False
        if found and found.profile != profile:
            on_event(Note(f"Replacing engine {profile.name}, which was {found.profile.spec()}"))
        try:
            with setup.backend.active():
                engine = _tuned(setup, profile, stored, progress, force)
        except MemoryError as error:
            raise OutOfMemoryError(
                f"{setup.backend.device} ran out of memory while tuning {profile.name}. Lower the profile's opt."
            ) from error
        for text in setup.backend.take_notes():
            on_event(Note(text))
        return store.save(engine), True


def _tuned(
    setup: ModelOnDevice,
    profile: Profile,
    stored: Collection[StoredFormats],
    progress: Callable[[int, int], None],
    fresh: bool,
) -> Engine:
    backend, planner, architecture = setup.backend, setup.planner, setup.model.architecture
    paired = (profile.guided is not False, profile.guided is not False, True)
    corners = [
        _stages(setup, *corner)
        for corner in zip(profile.width, profile.height, profile.batch, profile.tokens, paired, strict=True)
    ]
    best, others = corners[1], list(_samples(setup, profile))
    _check_room(setup, profile, best)
    _compile(setup, best, [*others, *text_stages(setup, 1, [architecture.context_rows(profile.tokens.opt)])])

    def ops_of(stages: Sequence[Stage], precision: Precision) -> list[Op]:
        own = [stage for stage in stages if stage.precision == precision]
        return [op for stage in own for op in (*planner.plan(stage).ops, *_stored_products(setup, stage, stored))]

    timed_on = f"{backend.fingerprint}, kernels {backend.kernels_version}"
    caches = {stage.precision: TimingCache(timed_on, stage.precision, fresh=fresh) for stage in best}
    winners: dict[Signature, str] = {}
    for precision, cache in caches.items():
        winners |= tune(backend, ops_of(best, precision), precision, cache, progress, ends=ops_of(others, precision))
    choices = KernelChoices(winners)

    denoiser = best[0]
    step_ops = [call.op for call in planner.plan(denoiser).step_calls]
    gained = gain(backend, step_ops, denoiser.precision, caches[denoiser.precision], choices)
    tuned = (replace(unet, calls=(replace(unet.calls[0], choices=choices),)) for unet, _ in corners)
    memory = Range(*(planner.plan(stage).plan.arena_bytes + backend.fixed_scratch_bytes for stage in tuned))
    units = architecture.context_width, architecture.vae.scale
    return Engine(profile, setup.target, *units, choices, memory, gain=gained)


def _stored_products(setup: ModelOnDevice, stage: Stage, stored: Collection[StoredFormats]) -> Iterator[Op]:
    for formats in stored if isinstance(stage, DenoiserStage) else ():
        ops = setup.planner.plan(stage, frozenset({(stage.slots[0], formats)})).ops
        yield from (op for op in ops if isinstance(op, Linear) and op.byte_type)


def _compile(setup: ModelOnDevice, best: Sequence[Stage], others: Sequence[Stage]) -> None:
    """Compile every candidate at opt, and the default kernels of the other stages."""
    work: dict[Precision, dict[tuple[Signature, str], Op]] = {}
    for stage in [*best, *others]:
        wanted = work.setdefault(stage.precision, {})
        for op in {signature(op): op for op in setup.planner.plan(stage).ops}.values():
            kernels = setup.backend.kernels(op, stage.precision)
            wanted |= {(signature(op), kernel): op for kernel in (kernels if stage in best else kernels[:1])}
    for precision, wanted in work.items():
        setup.backend.compile([(op, kernel) for (_, kernel), op in wanted.items()], precision)


def _check_room(setup: ModelOnDevice, profile: Profile, best: Sequence[Stage]) -> None:
    """A system that overcommits kills the process where a card would raise, so this is asked before tuning."""
    needed, free = max(setup.planner.plan(stage).plan.arena_bytes for stage in best), setup.backend.free_bytes()
    if free is not None and needed > free:
        raise OutOfMemoryError(
            f"Tuning {profile.name} needs {format_bytes(needed)} at its opt, and {setup.backend.device} has "
            f"{format_bytes(free)} free. Lower the profile's opt."
        )


def _stages(
    setup: ModelOnDevice, width: int, height: int, images: int, tokens: int, paired: bool = True
) -> tuple[DenoiserStage, VaeStage]:
    architecture = setup.model.architecture
    cells = [max(1, side // architecture.vae.scale) for side in (height, width)]
    call = DenoiserCall(architecture.context_rows(tokens), paired)
    further = tokens - call.tokens if architecture.takes_references else 0
    wirings = (ReferenceWiring((further,)),) if further > 0 else ()
    shape = (images, cells[0], cells[1], (call,))
    precision = setup.safe_precision(DENOISER)
    denoiser = DenoiserStage(architecture, precision, *shape, wirings=wirings, eight_bits=setup.eight_bits)
    return denoiser, VaeStage(architecture, setup.safe_precision(VAE), cells[0], cells[1])


def _samples(setup: ModelOnDevice, profile: Profile) -> Iterator[Stage]:
    """Kernels take sizes at run time, but which ones run depends on how large and how even the sizes are."""
    low, high = (profile.width.min, profile.height.min), (profile.width.max, profile.height.max)
    yield from _stages(setup, *low, profile.batch.min, profile.tokens.min, paired=False)
    yield from _stages(setup, *high, profile.batch.max, profile.tokens.max)
    if low != high:
        least, paired = setup.model.architecture.size_step, profile.guided is not False
        for sides, step in ((low, least), (high, -least), (high, -8 * least)):
            width, height = (min(max(side + step, a), b) for side, a, b in zip(sides, low, high, strict=True))
            yield from _stages(setup, width, height, profile.batch.min, profile.tokens.min, paired)
