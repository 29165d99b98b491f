"""`impasto export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from impasto._units import format_bytes
from impasto.cli import console, options
from impasto.errors import RequestError

if TYPE_CHECKING:
    from impasto.weights.lora import LoraUse


def export(
    output: Annotated[str, Option("-o", "--output", metavar="DIR", help="The folder for unet.onnx and the others.")],
    model: options.Model = None,
    kind: Annotated[str, Option("--format", metavar="NAME", help="Only onnx.")] = "onnx",
    chosen: Annotated[
        list[str] | None, Option("--network", metavar="NAME", help="unet, vae or text; may be repeated. Default: all.")
    ] = None,
    precision: Annotated[str, Option("--precision", metavar="NAME", help="f32, f16 or bf16. auto is f32.")] = "auto",
    loras: Annotated[
        list[str] | None, Option("--lora", metavar="FILE[:STRENGTH]", help="Merge a LoRA; may be repeated.")
    ] = None,
    control: Annotated[bool, Option("--control-inputs", help="Let the UNet take a ControlNet's residuals.")] = False,
    clip_skip: Annotated[int, Option("--clip-skip", metavar="N", help="2 leaves out the last text layer.")] = 1,
    vae: options.Vae = None,
    as_json: options.Json = False,
) -> None:
    """Write a model's networks as ONNX, for any batch, size and prompt length."""
    from impasto.export import require_onnx

    if kind != "onnx":
        raise RequestError(f"Unknown format {kind!r}. Only onnx is exported; `impasto convert` writes checkpoints.")
    require_onnx()
    from impasto.cli.progress import Display
    from impasto.export.folder import NETWORKS, parts_of, write_folder
    from impasto.pipeline.events import Note, Progress
    from impasto.weights.loading import open_checkpoint
    from impasto.weights.lora import apply_loras

    wanted, precision = chosen or NETWORKS, "f32" if precision == "auto" else precision
    uses = [_lora_use(text) for text in loras or ()]
    checkpoint, notes = apply_loras(open_checkpoint(model, vae=vae, need_vae="vae" in wanted), uses)
    parts = parts_of(checkpoint, wanted, precision, control=control, clip_skip=clip_skip)
    if any(part.precision != precision for part in parts):
        notes.append("SDXL's VAE overflows float16, so it is written in float32.")
    with Display() as display:
        for text in (*checkpoint.notes, *notes):
            display(Note(text))
        written = write_folder(
            Path(output).expanduser(), parts, lambda name, *counts: display(Progress(f"Writing {name}", *counts))
        )
    sizes = [sum(path.stat().st_size for path in files) for files in written]
    if as_json:
        models = [
            {"files": list(map(str, files)), "bytes": size, "precision": part.precision, "inputs": part.draft.inputs}
            for part, files, size in zip(parts, written, sizes, strict=True)
        ]
        training = checkpoint.training
        facts = {"prediction": training.prediction, "latent_scale": training.latent_scale}
        console.emit({"models": models, **facts, "notes": display.notes})
    else:
        for files, size in zip(written, sizes, strict=True):
            console.say(f"{' with '.join(map(str, files))} ({format_bytes(size)})")


def _lora_use(text: str) -> "LoraUse":
    from impasto.text.lora_tags import MAX_STRENGTH
    from impasto.weights.lora import LoraUse

    name, _, number = text.rpartition(":")
    try:
        strength = float(number) if name else None
    except ValueError:  # the colon is a drive's
        strength = None
    if strength is None:
        return LoraUse(Path(text).expanduser())
    if not abs(strength) <= MAX_STRENGTH:
        raise RequestError(f"A LoRA's strength is within {MAX_STRENGTH} of zero, not {number}. Write it as FILE:0.8.")
    return LoraUse(Path(name).expanduser(), strength, strength)
