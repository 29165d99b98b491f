"""`impasto convert`."""

from functools import partial
from typing import Annotated, Any

from typer import Argument, Option

from impasto._files import user_path
from impasto._units import format_bytes
from impasto.cli import console, options
from impasto.errors import RequestError


def convert(
    output: Annotated[str, Option("-o", "--output", metavar="FILE", help="Ends in .safetensors or .gguf.")],
    named: Annotated[str | None, Argument(metavar="[MODEL]", help="The same as -m.")] = None,
    model: options.Model = None,
    stored_type: Annotated[
        str,
        Option(
            "--type",
            metavar="NAME",
            parser=str.lower,
            help="auto, f16, bf16 or, for GGUF, q8_0, q5_0, q5_1, q4_0 or q4_1.",
        ),
    ] = "auto",
    vae: options.Vae = None,
    text_encoders: options.TextEncoders = None,
    variant: options.Variant = None,
    models: options.Models = None,
    loras: options.Loras = None,
    prediction: options.Prediction = None,
    force: Annotated[bool, Option("--force", help="Replace the output if it exists.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write a model as one safetensors or GGUF file.

    The type auto is f16 for SD models. A transformer's tensors keep their types, with quantised ones in 16 bits.
    """
    from impasto.checkpoints import convert
    from impasto.cli.loras import parse_lora
    from impasto.cli.progress import Display
    from impasto.pipeline.events import Note, Progress
    from impasto.pipeline.user_files import UserFiles

    if named is not None and model is not None:
        raise RequestError("Two models are named. Convert one at a time, and name the output with -o.")
    target = user_path(output)
    convert.check_target(target, stored_type, overwrite=force)
    uses = [parse_lora(text) for text in loras or ()]
    choices: dict[str, Any] = {"vae": vae, "text_encoders": text_encoders, "variant": variant, "prediction": prediction}
    opened = partial(UserFiles(models=models).open_checkpoint, model if named is None else named, **choices)
    checkpoint = opened(need_vae=False, need_text=False)
    if not checkpoint.architecture.comes_in_parts:
        checkpoint = checkpoint if all(checkpoint.tensors.values()) else opened()
        stored_type = "f16" if stored_type == "auto" else stored_type
    with Display() as display:

        def progress(done: int, total: int) -> None:
            display(Progress(f"Writing {target.name}, MiB", done >> 20, max(total >> 20, 1)))

        notes = convert.convert(checkpoint, target, stored_type, uses, overwrite=force, progress=progress)
        unsaid = checkpoint.part_notes if checkpoint.architecture.comes_in_parts else ()
        for text in (*(note for note in checkpoint.notes if note not in unsaid), *notes):
            display(Note(text))
    size = target.stat().st_size
    if as_json:
        console.emit({"path": str(target.absolute()), "type": stored_type, "bytes": size, "notes": display.notes})
    else:
        console.say(f"{target} ({format_bytes(size)})")
