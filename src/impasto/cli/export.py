"""`impasto export`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Option

from impasto._files import user_path
from impasto._units import format_bytes
from impasto.cli import console, options
from impasto.errors import RequestError

if TYPE_CHECKING:
    from impasto.export.folder import OnnxModel
    from impasto.families.training import Prediction


def export(
    output: Annotated[
        str, Option("-o", "--output", metavar="PATH", help="The folder for unet.onnx and the others, or the bundle.")
    ],
    model: options.Model = None,
    kind: Annotated[str, Option("--format", metavar="NAME", help="onnx, or bundle for the C library.")] = "onnx",
    chosen: Annotated[
        list[str] | None, Option("--network", metavar="NAME", help="unet, vae or text; may be repeated. Default: all.")
    ] = None,
    precision: Annotated[str, Option("--precision", metavar="NAME", help="f32, f16 or bf16. auto is f32.")] = "auto",
    loras: options.Loras = None,
    control: Annotated[bool, Option("--control-inputs", help="Let the UNet take a ControlNet's residuals.")] = False,
    clip_skip: Annotated[int, Option("--clip-skip", metavar="N", help="2 leaves out the last text layer.")] = 1,
    vae: options.Vae = None,
    prediction: options.Prediction = None,
    sizes: Annotated[
        list[str] | None, Option("--size", metavar="WxH", help="A size that a bundle draws; may be repeated.")
    ] = None,
    tokens: Annotated[
        int | None, Option("--max-tokens", metavar="N", help="A bundle's longest prompt. Default: 300.")
    ] = None,
    no_opencl: Annotated[bool, Option("--no-opencl", help="Leave OpenCL out of a bundle.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write a model's networks as ONNX, or a bundle of plans for the C library."""
    from impasto.export import require_onnx

    own_flags: dict[str, dict[str, object]] = {
        "onnx": {"--network": chosen, "--precision": precision != "auto", "--lora": loras, "--vae": vae}
        | {"--control-inputs": control, "--clip-skip": clip_skip != 1, "--prediction": prediction},
        "bundle": {"--size": sizes, "--max-tokens": tokens is not None, "--no-opencl": no_opencl},
    }
    if own_flags.pop(kind.lower(), None) is None:
        raise RequestError(f"Unknown format {kind!r}. Choose onnx or bundle; `impasto convert` writes checkpoints.")
    for other, flags in own_flags.items():
        if stray := [flag for flag, given in flags.items() if given]:
            raise RequestError(f"{stray[0]} is only for the {other} format. Drop it, or pass --format {other}.")
    if kind.lower() == "bundle":
        _export_bundle(user_path(output).absolute(), model, sizes or (), tokens, opencl=not no_opencl, as_json=as_json)
        return
    require_onnx()
    from impasto.checkpoints.loading import open_checkpoint
    from impasto.checkpoints.lora.apply import apply_loras
    from impasto.cli.loras import parse_lora
    from impasto.cli.progress import Display
    from impasto.export.folder import NETWORKS, facts_of, parts_of, write_folder
    from impasto.families.sd.architecture import require_unet
    from impasto.pipeline.devices import DeviceOptions
    from impasto.pipeline.events import Note, Progress

    wanted = [name.lower() for name in chosen or NETWORKS]
    precision = DeviceOptions(precision=precision).precision
    precision = "f32" if precision == "auto" else precision
    uses = [parse_lora(text) for text in loras or ()]
    require_unet(open_checkpoint(model, vae=vae, need_vae=False, need_text=False).architecture, "Export to ONNX")
    opened = open_checkpoint(model, vae=vae, prediction=cast("Prediction | None", prediction), need_vae="vae" in wanted)
    checkpoint, notes = apply_loras(opened, uses)
    parts = parts_of(checkpoint, wanted, precision, control=control, clip_skip=clip_skip)
    if any(part.precision != precision for part in parts):
        notes.append("SDXL's VAE overflows float16, so it is written in float32.")
    notes += checkpoint.architecture.clip_skip(clip_skip)[1]
    folder = user_path(output).absolute()
    with Display() as display:
        for text in (*checkpoint.notes, *notes):
            display(Note(text))
        written = write_folder(folder, parts, lambda name, *counts: display(Progress(f"Writing {name}", *counts)))
    _report(parts, written, {**facts_of(checkpoint), "notes": display.notes}, as_json=as_json)


def _export_bundle(
    path: Path, named: str | None, sizes: Sequence[str], tokens: int | None, *, opencl: bool, as_json: bool
) -> None:
    from impasto.bundle.contents import USUAL_TOKENS, BundleSpec
    from impasto.bundle.writing import write_bundle
    from impasto.cli.progress import Display
    from impasto.families.sd.architecture import require_unet
    from impasto.pipeline.events import Progress
    from impasto.pipeline.model import Model

    model = Model.named(named)
    architecture = require_unet(model.architecture, "The C library")
    chosen = list(dict.fromkeys(map(_size, sizes or [str(model.training.native_size)])))
    spec = BundleSpec(architecture, model.training, chosen, USUAL_TOKENS if tokens is None else tokens, opencl)
    with Display() as display:
        nbytes = write_bundle(path, spec, lambda *counts: display(Progress("Planning", *counts)))
    if as_json:
        console.emit({"models": [{"files": [str(path)], "bytes": nbytes}], "notes": display.notes})
    else:
        listed = ", ".join("{}x{}".format(*size) for size in chosen)
        console.say(f"{path} ({format_bytes(nbytes)}): {architecture.title} at {listed}")


def _size(word: str) -> tuple[int, int]:
    if not (sides := re.fullmatch(r"([0-9]{1,9})(?:[xX]([0-9]{1,9}))?", word)):
        raise RequestError(f"{word[:40]!r} is not a size. Write it as --size 512x768.")
    return int(sides[1]), int(sides[2] or sides[1])


def _report(
    parts: Sequence["OnnxModel"], written: Sequence[Sequence[Path]], more_json: dict[str, Any], *, as_json: bool
) -> None:
    sizes = [sum(path.stat().st_size for path in files) for files in written]
    if as_json:
        models = [
            {"files": list(map(str, files)), "bytes": size, "precision": part.precision, "inputs": part.draft.inputs}
            for part, files, size in zip(parts, written, sizes, strict=True)
        ]
        console.emit({"models": models, **more_json})
    else:
        for files, size in zip(written, sizes, strict=True):
            console.say(f"{' with '.join(map(str, files))} ({format_bytes(size)})")
