"""The commands, by name."""

from typing import Annotated

import typer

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


app.command(cls=options.WithControls)(generate.generate)
app.command(cls=options.Command)(upscale.upscale)
app.command(cls=options.Command)(build.build)
app.command(cls=options.Command)(export.export)
app.add_typer(engines.app, name="engines")
app.command(cls=options.Command)(explain.explain)
app.command(cls=options.WithControls)(memory.memory)
app.command(cls=options.Command)(bench.bench)
app.command(cls=options.Command)(inspect.inspect)
app.command(cls=options.Command)(convert.convert)
app.command(cls=serve.Command)(serve.serve)
app.command(cls=options.Command)(doctor.doctor)
