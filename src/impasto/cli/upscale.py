"""`impasto upscale`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from typer import Argument, Option

from impasto.cli import console, options

if TYPE_CHECKING:
    from impasto.backends.base import ConvMode


def upscale(
    images: Annotated[list[str], Argument(metavar="IMAGE...", help="The pictures to enlarge.")],
    model: Annotated[str, Option("-m", "--model", metavar="FILE", help="An ESRGAN or Real-ESRGAN network.")],
    output: Annotated[
        str | None,
        Option("-o", "--output", metavar="PATH", help="A .png file or a folder. Default: IMAGE-upscaled.png, here."),
    ] = None,
    scale: Annotated[float | None, Option(metavar="X", help="From 1 to 16. Default: the network's own.")] = None,
    models: options.Models = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    conv: options.Conv = "auto",
    threads: options.Threads = None,
    max_memory: options.MaxMemory = None,
    as_json: options.Json = False,
) -> None:
    """Enlarge pictures with an ESRGAN network, and print their paths."""
    from impasto.cli.outputs import Outputs
    from impasto.cli.progress import Display
    from impasto.pipeline.images.read import read_picture
    from impasto.pipeline.upscaler import Upscaler

    images = options.matching_files(images)
    for image in images[1:]:  # all are checked now, so that a long list does not stop half way
        read_picture(image, "image")
    with Display() as display:
        outputs = Outputs(output, "", display, announce=not as_json)
        upscaler = Upscaler.load(
            model,
            device=device,
            precision=precision,
            threads=threads,
            conv=cast("ConvMode", conv),
            max_memory=max_memory,
            models=models,
        )
        with upscaler, outputs:
            for image in images:
                larger = upscaler.upscale(image, scale, on_event=outputs)
                outputs.save(larger, larger.info.get("parameters", ""), f"{Path(image).stem}-upscaled")
    if as_json:
        console.emit({"images": [str(path.absolute()) for path in outputs.paths], "notes": display.notes})
