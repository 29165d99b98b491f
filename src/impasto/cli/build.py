"""`impasto build`."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from impasto._advice import usable_advice
from impasto._units import format_bytes
from impasto.cli import console, options

if TYPE_CHECKING:
    from impasto.engines.engine import Engine
    from impasto.pipeline.builds.queue import BuildRequest, BuildResult
    from impasto.pipeline.devices import DeviceOptions

_MOST_MODELS_SHOWN = 3
_EXAMPLE = "size=512:768:1024,batch=1:1:4"


def build(
    context: typer.Context,
    named: Annotated[
        list[str] | None,
        Argument(
            metavar="[MODEL]...",
            help="A checkpoint, a diffusers folder, a folder of checkpoints, or "
            f"{options.ARCHITECTURES}. Default: the demo.",
        ),
    ] = None,
    more_models: Annotated[list[str] | None, Option("-m", "--model", metavar="MODEL", help="Another MODEL.")] = None,
    presets: Annotated[
        list[str] | None,
        Option("--preset", metavar="NAME", help="512, 768, 1024, 256-512, 512-768, 768-1024, hires or sdxl."),
    ] = None,
    specs: Annotated[
        list[str] | None,
        Option(
            "--profile",
            metavar="SPEC",
            help=f"Ranges as min:opt:max, such as {_EXAMPLE}. The other keys are width, height, tokens, guided, name.",
        ),
    ] = None,
    reference: options.SizedReference = None,
    text_encoders: options.TextEncoders = None,
    variant: options.Variant = None,
    models: options.Models = None,
    force: Annotated[bool, Option("--force", help="Tune again what is already built.")] = False,
    no_refit: Annotated[
        bool, Option("--no-refit", help="For TensorRT: one engine per checkpoint, with its weights built in.")
    ] = False,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    attention: options.Attention = "auto",
    conv: options.Conv = "auto",
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Tune engines for ranges of sizes.

    Every --preset and --profile is built once for each architecture among the models; both may be repeated. With
    neither, a model gets its native size.
    """
    from impasto.engines.presets import preset
    from impasto.engines.profile import parse_profile
    from impasto.pipeline.builds.queue import BuildRequest

    profiles = (*(profile for name in presets or () for profile in preset(name)), *map(parse_profile, specs or ()))
    found: Sequence[str | None] = options.matching_files([*(named or ()), *(more_models or ())])
    choices, references = (
        options.model_choices(None, text_encoders, variant, models),
        options.sized_references(reference),
    )
    requests = [BuildRequest(model, profiles, choices, references) for model in found or [None]]
    device_options = options.device_options(device, precision, threads, conv, attention=attention)
    run_builds(
        requests, device_options, options.flags_of(context.command), force=force, refit=not no_refit, as_json=as_json
    )


def run_builds(
    requests: Sequence["BuildRequest"],
    device: "DeviceOptions",
    flags: Collection[str],
    *,
    force: bool = False,
    refit: bool = True,
    as_json: bool,
    **more_json: Any,
) -> None:
    """Build the engines and print the outcome. The exit status is 1 if any failed.

    `flags` are those that advice may name. `more_json` is added to --json.
    """
    from impasto.cli.progress import Display
    from impasto.engines.store import EngineStore
    from impasto.pipeline.builds.queue import build_all
    from impasto.pipeline.events import Event, Note

    def usable(text: str) -> str:
        return usable_advice(text, flags.__contains__)

    with Display() as display:

        def show(event: Event) -> None:
            display(Note(usable(event.text)) if isinstance(event, Note) else event)

        report = build_all(requests, device, EngineStore(), show, force=force, refit=refit)
    if as_json:
        engines = [
            {**engine_fields(item.engine), "built": item.built, "seconds": item.seconds, "models": item.models}
            for item in report.engines
        ]
        failures = [{"subject": subject, "message": usable(message)} for subject, message in report.failures]
        console.emit({"engines": engines, "failures": failures, "notes": display.notes, **more_json})
    else:
        _show_engines(report.engines)
    if report.failures:
        subjects = ", ".join(failure.subject for failure in report.failures)
        console.error(f"Not built, for the reason{'s' * (len(report.failures) > 1)} above: {subjects}")
        raise typer.Exit(1)


def _show_engines(finished: Sequence["BuildResult"]) -> None:
    for target in dict.fromkeys(item.engine.target for item in finished):
        own = [item for item in finished if item.engine.target == target]
        models = list(dict.fromkeys(model for item in own for model in item.models))
        more = f" and {len(models) - _MOST_MODELS_SHOWN} more" * (len(models) > _MOST_MODELS_SHOWN)
        console.paragraph(f"\nFor {', '.join(models[:_MOST_MODELS_SHOWN])}{more} ({target})")
        rows = [
            (
                engine.name,
                engine.profile.describe(),
                format_bytes(engine.memory_bytes),
                "" if engine.gain is None else f"{engine.gain:.2f}x",
                f"built in {seconds:.1f} s" if built else "already built",
            )
            for engine, built, seconds, _ in own
        ]
        console.table(("Engine", "Covers", "Memory", "Gain", "Status"), rows, right={2, 3})
        show_plans([item.engine for item in {item.engine.name: item for item in own}.values()])


def show_plans(engines: Sequence["Engine"]) -> None:
    """Print the TensorRT plan files of these engines. Other engines have none."""
    for file in {file.path: file for engine in engines for file in engine.compiled}.values():
        size = format_bytes(file.path.stat().st_size) if file.path.exists() else "missing"
        weights = f"with the weights of {file.model}" if file.weights else "refitted for each checkpoint"
        console.say(f"TensorRT plan, {weights}: {file.path} ({size})")


def engine_fields(engine: "Engine") -> dict[str, Any]:
    """An engine as --json shows it."""
    return {
        "name": engine.name,
        "profile": engine.profile.spec(),
        "memory_bytes": engine.memory_bytes,
        "gain": engine.gain,
        "path": str(engine.path),
        "architecture": engine.target.architecture,
        "device": engine.target.device,
        "precision": engine.target.precision,
        "plans": [
            {"path": str(file.path), "profile": file.profile, "weights_of": file.model or None}
            for file in engine.compiled
        ],
    }
