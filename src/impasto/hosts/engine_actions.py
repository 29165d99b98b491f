"""Building and keeping engines from a host's forms. Each action answers in plain text, whatever went wrong."""

from collections.abc import Callable, Sequence

from impasto._units import format_bytes
from impasto.engines.engine import Engine
from impasto.engines.presets import preset
from impasto.engines.profile import Profile, parse_profile
from impasto.engines.store import EngineStore
from impasto.errors import ImpastoError, RequestError
from impasto.pipeline.builds.queue import BuildRequest, build_all
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.events import Event, Note, Progress

COLUMNS = ("Engine", "Covers", "Memory", "Built for", "Pinned")


def requested_profiles(presets: Sequence[str], specs: str) -> tuple[Profile, ...]:
    """The presets' profiles and those in `specs`, which has one on each line, without repeats."""
    written = [parse_profile(line.strip()) for line in specs.splitlines() if line.strip()]
    if not presets and not written:
        raise RequestError("Choose a preset, or write a profile such as size=512:768:1024.")
    return tuple(dict.fromkeys([*(profile for name in presets for profile in preset(name)), *written]))


def build_engines(
    files: Sequence[str],
    presets: Sequence[str],
    specs: str,
    options: Callable[[], DeviceOptions],
    on_progress: Callable[[Progress], None],
) -> str:
    lines = []

    def report(event: Event) -> None:
        if isinstance(event, Progress):
            on_progress(event)
        elif isinstance(event, Note):
            lines.append(event.text)

    if not files:
        return "Choose at least one checkpoint."
    try:
        profiles = requested_profiles(presets, specs)
        finished = build_all([BuildRequest(file, profiles) for file in files], options(), EngineStore(), report).engines
    except ImpastoError as error:
        return "\n".join([*lines, str(error)])
    for engine, built, seconds, models in finished:
        status = f"built in {seconds:.1f} s" if built else "already built"
        lines.append(f"{engine.name} for {', '.join(models)}: {status}.")
    return "\n".join(lines)


def label(engine: Engine) -> str:
    return f"{engine.name} ({engine.target})"


def listing() -> tuple[list[list[str]], list[str], str]:
    """The table's rows, each engine's label, and the messages about damaged files."""
    store = EngineStore()
    engines, problems = store.scan()
    rows = [_table_row(engine, store) for engine in engines]
    return rows, [label(engine) for engine in engines], "\n".join(map(str, problems))


def _table_row(engine: Engine, store: EngineStore) -> list[str]:
    pinned = "yes" if store.pinned(engine.target) == engine.name else ""
    return [engine.name, engine.profile.describe(), format_bytes(engine.memory_bytes), str(engine.target), pinned]


def manage(action: str, chosen: str | None) -> str:
    """Pin, unpin or remove the engine with this label."""
    store = EngineStore()
    engine = next((engine for engine in store.scan()[0] if label(engine) == chosen), None)
    if engine is None:
        return "Choose an engine from the list."
    actions = {"Pin": (store.pin, "Pinned"), "Unpin": (store.unpin, "Unpinned"), "Remove": (store.remove, "Removed")}
    act, done = actions[action]
    target = engine.target
    try:
        act(engine.name, architecture=target.architecture, device=target.device, precision=target.precision)
    except ImpastoError as error:
        return str(error)
    return f"{done} {chosen}."
