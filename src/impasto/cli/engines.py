"""`impasto engines list|remove|pin|unpin|import`."""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from impasto._files import user_path
from impasto._units import format_bytes
from impasto.cli import console, options
from impasto.cli.build import engine_fields, run_builds, show_plans

if TYPE_CHECKING:
    from impasto.engines.nvidia import ImportedProfile
    from impasto.engines.store import EngineStore

app = typer.Typer(rich_markup_mode=None)

_Name = Annotated[str, Argument(metavar="NAME", help="As `impasto engines list` shows it.")]
_Model = Annotated[
    str | None,
    Option("-m", "--model", metavar="MODEL", help="If engines share the name: a model, or an architecture as listed."),
]
_Device = Annotated[
    str | None, Option("--device", metavar="TEXT", help="If they share it: any part of the device as listed.")
]
_Precision = Annotated[
    str | None,
    Option("--precision", metavar="NAME", parser=str.lower, help="If they share it: the precision as listed."),
]


@app.callback(invoke_without_command=True)
def engines(context: typer.Context) -> None:
    """List, remove, pin and import engines."""
    if context.invoked_subcommand is None:
        console.say(context.get_help())


@app.command("list")
def list_engines(as_json: options.Json = False) -> None:
    """Show the engines that are built."""
    store = _store()
    found, problems = store.scan()
    for problem in problems:
        console.note(problem.message)
    if as_json:
        console.emit([{**engine_fields(e), "pinned": store.pinned(e.target) == e.name} for e in found])
        return
    if not found:
        console.note(f"There are no engines in {store.root}. `impasto build` makes them.")
    for index, (target, group) in enumerate(groupby(found, lambda engine: engine.target)):
        pinned, own = store.pinned(target), list(group)
        console.say("\n" * (index > 0) + str(target))
        rows = [
            (e.name + " (pinned)" * (e.name == pinned), e.profile.describe(), format_bytes(e.memory_bytes)) for e in own
        ]
        console.table(("Engine", "Covers", "Memory"), rows, right={2})
        show_plans(own)


@app.command(cls=options.PlainHelpCommand)
def remove(
    name: _Name,
    model: _Model = None,
    device: _Device = None,
    precision: _Precision = None,
    as_json: options.Json = False,
) -> None:
    """Delete an engine, and its pin."""
    store = _store()
    engine = store.remove(name, architecture=_architecture(store, model), device=device, precision=precision)
    if as_json:
        console.emit(engine_fields(engine))
    else:
        console.say(f"Removed {engine.name} ({engine.target}). Its profile was {engine.profile.spec()}")


@app.command(cls=options.PlainHelpCommand)
def pin(
    name: _Name,
    model: _Model = None,
    device: _Device = None,
    precision: _Precision = None,
    as_json: options.Json = False,
) -> None:
    """Prefer an engine wherever it covers a pass."""
    store = _store()
    engine = store.pin(name, architecture=_architecture(store, model), device=device, precision=precision)
    if as_json:
        console.emit(engine_fields(engine))
    else:
        console.say(f"Pinned {engine.name} ({engine.target}). It now runs all of: {engine.profile.describe()}.")


@app.command(cls=options.PlainHelpCommand)
def unpin(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="Default: every pin.")] = None,
    model: _Model = None,
    device: _Device = None,
    precision: _Precision = None,
    as_json: options.Json = False,
) -> None:
    """Go back to choosing the closest engine."""
    from dataclasses import asdict

    store = _store()
    dropped = store.unpin(name, architecture=_architecture(store, model), device=device, precision=precision)
    if as_json:
        console.emit([{"name": pinned, **asdict(target)} for target, pinned in dropped.items()])
    else:
        console.say("\n".join(f"Unpinned {n} ({target})." for target, n in dropped.items()) or "Nothing was pinned.")


@app.command("import", cls=options.PlainHelpCommand)
def import_profiles(
    context: typer.Context,
    registry: Annotated[str, Argument(metavar="FILE", help="models/Unet-trt/model.json, or a folder above it.")],
    build: Annotated[bool, Option("--build", help="Run the commands instead of printing them.")] = False,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    conv: options.Conv = "auto",
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Take over the profiles of NVIDIA's TensorRT extension.

    Prints the commands that build them, one for each architecture.
    """
    from impasto.engines.nvidia import import_registry
    from impasto.pipeline.builds.queue import BuildRequest

    imported = import_registry(user_path(registry))
    device_options = options.device_options(device, precision, threads, conv)
    requests = [
        BuildRequest(name, tuple(dict.fromkeys(item.profile for item in imported if item.architecture == name)))
        for name in dict.fromkeys(item.architecture for item in imported)
        if name
    ]
    _summarise_import(imported, sum(len(request.profiles) for request in requests))
    profiles = [{**item._asdict(), "profile": item.profile.spec()} for item in imported]
    commands = [device_options.build_command(request.model, request.profiles) for request in requests]
    if build:
        flags = options.flags_of(context.command)
        run_builds(requests, device_options, flags, as_json=as_json, profiles=profiles, commands=commands)
    elif as_json:
        console.emit({"profiles": profiles, "commands": commands})
    else:
        for command in commands:
            console.say(command)


def _summarise_import(imported: Sequence["ImportedProfile"], profiles: int) -> None:
    console.note(
        f"{console.counted(len(imported), 'engine')} of "
        f"{console.counted(len({item.checkpoint for item in imported}), 'checkpoint')} come to "
        f"{console.counted(profiles, 'profile')}. "
        "An engine serves every checkpoint of its architecture."
    )
    for item in imported:
        if item.architecture is None:
            console.note(
                f"Left out {item.checkpoint}: its inputs are not those of SD 1, SD 2 or SDXL text to image. "
                f"Its profile is {item.profile.spec()}"
            )


def _store() -> "EngineStore":
    from impasto.engines.store import EngineStore

    return EngineStore()


def _architecture(store: "EngineStore", model: str | None) -> str | None:
    """The architecture's key that -m stands for. It may be given as the list shows it, or by a model."""
    if model is None or any(engine.target.architecture == model for engine in store.scan()[0]):
        return model
    from impasto.pipeline.model import Model

    return Model.named(model).architecture.key
