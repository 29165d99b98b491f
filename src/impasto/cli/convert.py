"""`impasto convert`."""

from typing import TYPE_CHECKING, Annotated, cast

from typer import Argument, Option

from impasto._files import user_path
from impasto._units import format_bytes
from impasto.cli import console, options
from impasto.errors import RequestError

if TYPE_CHECKING:
    from impasto.families.training import Prediction


def convert(
    output: Annotated[str, Option("-o", "--output", metavar="FILE", help="Ends in .safetensors or .gguf.")],
    named: Annotated[str | None, Argument(metavar="[MODEL]", help="The same as -m.")] = None,
    model: options.Model = None,
    stored_type: Annotated[
        str,
        Option("--type", metavar="NAME", parser=str.lower, help="f16 or, for GGUF, q8_0, q5_0, q5_1, q4_0 or q4_1."),
    ] = "f16",
    vae: options.Vae = None,
    loras: options.Loras = None,
    prediction: options.Prediction = None,
    force: Annotated[bool, Option("--force", help="Replace the output if it exists.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write a model as one float16 safetensors file or as GGUF."""
    from impasto.checkpoints import convert
    from impasto.checkpoints.loading import open_checkpoint
    from impasto.cli.loras import parse_lora
    from impasto.cli.progress import Display
    from impasto.pipeline.events import Note, Progress

    if named is not None and model is not None:
        raise RequestError("Two models are named. Convert one at a time, and name the output with -o.")
    target = user_path(output)
    convert.check_target(target, stored_type, overwrite=force)
    uses = [parse_lora(text) for text in loras or ()]
    source = model if named is None else named
    checkpoint = open_checkpoint(source, vae=vae, prediction=cast("Prediction | None", prediction))
    with Display() as display:

        def progress(done: int, total: int) -> None:
            display(Progress(f"Writing {target.name}, MiB", done >> 20, max(total >> 20, 1)))

        notes = convert.convert(checkpoint, target, stored_type, uses, overwrite=force, progress=progress)
        for text in (*checkpoint.notes, *notes):
            display(Note(text))
    size = target.stat().st_size
    if as_json:
        console.emit({"path": str(target.absolute()), "type": stored_type, "bytes": size, "notes": display.notes})
    else:
        console.say(f"{target} ({format_bytes(size)})")
