"""The typer application, in which each command is registered."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import typer

from impasto._advice import usable_advice
from impasto._version import __version__
from impasto.cli import (
    bench,
    build,
    console,
    convert,
    doctor,
    engines,
    explain,
    export,
    generate,
    inspect,
    memory,
    options,
    serve,
    upscale,
)

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


@app.callback(invoke_without_command=True)
def impasto(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Stable Diffusion on GPUs and CPUs. To start: impasto generate "a red circle"."""
    if version:
        console.say(f"impasto {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        console.say(context.get_help())


app.command(cls=options.ControlNetCommand)(generate.generate)
app.command(cls=options.PlainHelpCommand)(upscale.upscale)
app.command(cls=options.PlainHelpCommand)(build.build)
app.command(cls=options.PlainHelpCommand)(export.export)
app.add_typer(engines.app, name="engines")
app.command(cls=options.PlainHelpCommand)(explain.explain)
app.command(cls=options.ControlNetCommand)(memory.memory)
app.command(cls=options.PlainHelpCommand)(bench.bench)
app.command(cls=options.PlainHelpCommand)(inspect.inspect)
app.command(cls=options.PlainHelpCommand)(convert.convert)
app.command(cls=serve.ServeCommand)(serve.serve)
app.command(cls=options.PlainHelpCommand)(doctor.doctor)


def flags_by_command() -> dict[tuple[str, ...], set[str]]:
    """Each command's words, such as ("engines", "pin"), and its flags."""

    def walk(words: tuple[str, ...], command: Any) -> Iterator[tuple[tuple[str, ...], set[str]]]:
        yield words, options.flags_of(command)
        for name, child in getattr(command, "commands", {}).items():
            yield from walk((*words, name), child)

    return dict(walk((), typer.main.get_command(app)))


def usable_in(arguments: Sequence[str], message: str) -> str:
    """The message without advice that needs another command's flag."""
    flags = flags_by_command()
    own = flags[max((words for words in flags if tuple(arguments[: len(words)]) == words), key=len)]
    return usable_advice(message, lambda flag: flag in own or not any(flag in others for others in flags.values()))
