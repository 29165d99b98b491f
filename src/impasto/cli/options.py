"""The flags that several commands share. The pipeline checks their values, so its messages are the API's too."""

import glob
import os
import re
from collections.abc import Iterable
from itertools import chain, islice
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Option
from typer.core import TyperCommand

from impasto._files import user_path
from impasto.errors import RequestError

if TYPE_CHECKING:
    from impasto.backends.base import ConvMode
    from impasto.graph.weight import BlockType
    from impasto.pipeline.devices import DeviceOptions
    from impasto.pipeline.images.read import GivenPicture
    from impasto.pipeline.model import ModelChoices

_MODELS = "A checkpoint file (.safetensors, .ckpt, .gguf), a diffusers folder or a Hugging Face id"
ARCHITECTURES = "sd15, sd21, sdxl, z-image, flux1, flux2-klein-4b or another in docs/transformers.md"

Model = Annotated[str | None, Option("-m", "--model", metavar="MODEL", help=f"{_MODELS}. Default: the demo model.")]
ModelOrArchitecture = Annotated[
    str | None,
    Option("-m", "--model", metavar="MODEL", help=f"{_MODELS}; or {ARCHITECTURES}. Default: the demo model."),
]
Models = Annotated[
    str | None,
    Option("--models", metavar="DIR", help="A1111's or ComfyUI's models folder. Its files go by their names."),
]
Reference = Annotated[
    list[str] | None,
    Option("--reference", metavar="IMAGE", help="A picture to edit or to draw from, for a model that can. Repeatable."),
]
SizedReference = Annotated[
    list[str] | None,
    Option("--reference", metavar="IMAGE", help="A reference picture, or its size as 1024x768. Repeatable."),
]
TextEncoders = Annotated[
    list[str] | None,
    Option("--text-encoder", metavar="FILE", help="One that the model lacks, or in place of its own. Repeatable."),
]
Variant = Annotated[
    str | None,
    Option("--variant", metavar="NAME", help="Such as base, turbo or kontext, where the model's file cannot tell."),
]
Vae = Annotated[
    str | None,
    Option(
        "--vae", metavar="FILE", help="Another VAE, or none for the model's own. Default: MODEL.vae.pt if there is one."
    ),
]

Width = Annotated[
    int | None,
    Option("-W", "--width", metavar="PIXELS", help="A multiple of 8, or 16 for transformers. Default: native."),
]
Height = Annotated[
    int | None,
    Option("-H", "--height", metavar="PIXELS", help="A multiple of 8, or 16 for transformers. Default: native."),
]
BatchSize = Annotated[int, Option("--batch-size", metavar="N", help="Images that are made together.")]
CfgScale = Annotated[
    float | None,
    Option("--cfg-scale", metavar="X", help="Guidance; 1 runs one row per image. Default: the model's, such as 7."),
]
PagScale = Annotated[
    float | None,
    Option("--pag-scale", metavar="X", help="UNets: perturbed-attention guidance, such as 3. It adds a row."),
]
FreeU = Annotated[str | None, Option("--freeu", metavar="B1,B2,S1,S2", help="UNets: FreeU, such as 1.3,1.4,0.9,0.2.")]
FreeUVersion = Annotated[
    int | None, Option("--freeu-version", metavar="N", help="1 as in diffusers, or 2 as in Forge. Default: 1.")
]
Seamless = Annotated[bool, Option("--seamless/--no-seamless", help="UNets: make opposite edges meet, for a texture.")]
StepCache = Annotated[
    float | None,
    Option("--step-cache", metavar="X", help="Skip most of a step whose first block changed by less, such as 0.1."),
]
_SAMPLERS = (
    "euler, euler_a, heun, lms, dpm2, dpm2_a, dpm++2s_a, dpm++2m, dpm++sde, dpm++2m_sde, dpm++2m_sde_heun, "
    "dpm++3m_sde, restart, unipc, ddim, plms, lcm, euler_cfg++, euler_a_cfg++, dpm++2s_a_cfg++, dpm++2m_cfg++ or "
    "ddim_cfg++"
)
Sampler = Annotated[
    str | None,
    Option("--sampler", metavar="NAME", help=f"{_SAMPLERS}; or A1111's name. Default: euler, or the model's own."),
]
Tokens = Annotated[int, Option("--tokens", metavar="N", help="The prompt's length.")]
CountedPrompt = Annotated[
    str | None,
    Option("--prompt", "-p", metavar="TEXT", help="In place of --tokens. Its parts count too."),
]
CountedNegative = Annotated[
    str | None, Option("--negative-prompt", "-n", metavar="TEXT", help="In place of --negative-tokens.")
]
NegativeTokens = Annotated[int, Option("--negative-tokens", metavar="N", help="The negative prompt's length.")]
HiresPrompt = Annotated[str | None, Option("--hires-prompt", metavar="TEXT", help="Default: the first pass's.")]
HiresNegative = Annotated[
    str | None, Option("--hires-negative-prompt", metavar="TEXT", help="Default: the first pass's.")
]
HiresSampler = Annotated[str | None, Option("--hires-sampler", metavar="NAME", help="Default: the first pass's.")]
HiresScale = Annotated[
    float | None, Option("--hires-scale", metavar="X", help="Enlarge by this much, and sample a second pass.")
]
HiresWidth = Annotated[
    int | None, Option("--hires-width", metavar="PIXELS", help="In place of --hires-scale: the second pass's width.")
]
HiresHeight = Annotated[
    int | None, Option("--hires-height", metavar="PIXELS", help="Or its height. Both together crop the first picture.")
]
Image = Annotated[
    str | None, Option("-i", "--image", metavar="FILE", help="Start from this picture, by default at its size.")
]
Mask = Annotated[str | None, Option("--mask", metavar="FILE", help="Repaint the picture only where this is white.")]
OnlyMasked = Annotated[
    bool,
    Option("--only-masked/--whole-picture", help="Draw just the masked area, enlarged to -W and -H, and put it back."),
]
Outpaint = Annotated[
    str | None, Option("--outpaint", metavar="LEFT,TOP,RIGHT,BOTTOM", help="Extend -i's picture by so many pixels.")
]
TileSize = Annotated[
    int | None, Option("--tile-size", metavar="N", help="Redraw -i's picture, or the hires pass, in blended tiles.")
]
HiresUpscaler = Annotated[
    str | None,
    Option(
        "--hires-upscaler",
        metavar="NAME",
        help='latent, another of A1111\'s such as "Latent (nearest)" or lanczos, or an ESRGAN file. '
        "Default: latent, or lanczos for -i and tiles.",
    ),
]
Control = Annotated[  # the list holds models and pictures in turn: see ControlNetCommand
    list[str] | None,
    Option("--control", metavar="MODEL IMAGE", help="A ControlNet and its picture. It may be repeated."),
]
ControlType = Annotated[
    list[str] | None,
    Option(
        "--control-type",
        metavar="NAME",
        help="plain, inpaint, inpaint-black, inpaint-white or shuffle; or a union ControlNet's kind of hint, such as "
        "depth. Default: by its name.",
    ),
]
IPAdapter = Annotated[  # likewise
    list[str] | None,
    Option("--ip-adapter", metavar="MODEL IMAGE", help="An IP-Adapter and a picture to draw like. It may be repeated."),
]
ImageEncoders = Annotated[
    list[str] | None,
    Option("--image-encoder", metavar="FILE", help="The CLIP that IP-Adapters need. Default: found in clip_vision."),
]
Refiner = Annotated[str | None, Option("--refiner", metavar="MODEL", help="A model that takes over the last steps.")]
Taesd = Annotated[str | None, Option("--taesd", metavar="FILE", help="Decode with TAESD: faster, with less detail.")]
Engine = Annotated[
    str | None, Option("--engine", metavar="NAME", help="Use this engine in place of the closest, or none.")
]

Device = Annotated[
    str, Option("--device", metavar="NAME", help="auto, cpu, cuda[:N], opencl[:N], tensorrt or reference.")
]
Precision = Annotated[str, Option("--precision", metavar="NAME", help="auto, f32, f16, bf16, fp8 or int8.")]
Attention = Annotated[
    str, Option("--attention", metavar="NAME", help="auto, or 8bit: faster for transformers on NVIDIA cards.")
]
Conv = Annotated[str, Option("--conv", metavar="NAME", help="On the CPU and OpenCL: auto, winograd, direct or im2col.")]
Prediction = Annotated[
    str | None, Option("--prediction", metavar="NAME", help="eps, v, x0 or flow. Default: what the model says.")
]
Type = Annotated[
    str | None, Option("--type", metavar="NAME", help="Quantise the weights on load: q8_0, q5_0, q5_1, q4_0 or q4_1.")
]
Loras = Annotated[
    list[str] | None,
    Option("--lora", metavar="FILE[:WEIGHT]", help="A LoRA. FILE:TEXT:UNET sets two weights. It may be repeated."),
]
Threads = Annotated[
    int | None, Option("-t", "--threads", metavar="N", help="CPU threads. Default: all that are usable.")
]
MaxMemory = Annotated[
    str | None, Option("--max-memory", metavar="SIZE", help="Fit the job into this much, such as 3GiB.")
]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON value.")]


class PlainHelpCommand(TyperCommand):
    """A command whose help shows each argument as its metavar. Each release of typer decorates them differently."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(each.metavar or "" for each in self.params if each.param_type_name == "argument")]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for each in self.get_params(ctx):
            if record := each.get_help_record(ctx):
                name = (each.metavar or "").strip("[].") if each.param_type_name == "argument" else record[0]
                sections.setdefault(f"{each.param_type_name.title()}s", []).append((name, record[1]))
        for title, rows in sorted(sections.items()):
            with formatter.section(title):
                formatter.write_dl(rows)


class ControlNetCommand(PlainHelpCommand):
    """A command that takes `--control MODEL IMAGE` and `--ip-adapter MODEL IMAGE`.

    typer has no flag that takes two values and may be repeated, so it is given the flag before each value.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        rest = iter(args)
        for word in rest:
            flag, _, joined = word.partition("=")
            if flag in ("--control", "--ip-adapter"):
                values = list(islice(chain([joined] if joined else [], rest), 2))
                if any(value.startswith("--") for value in values):
                    ctx.fail(f"{flag} takes two values. Write {flag} MODEL IMAGE")
                words += [each for value in values for each in (flag, value)] or [flag]
            else:
                words += [word, *rest] if word == "--" else [word]
        return super().parse_args(ctx, words)


def flags_of(command: Any) -> set[str]:
    return {flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-"}


def matching_files(words: Iterable[str]) -> list[str]:
    """Expand * and ? in file names, which Windows' shells do not.

    A word that names a file, or matches none, is kept as it is. Brackets count as part of a name.
    """
    found: list[str] = []
    for word in words:
        path = str(user_path(word))
        matches = glob.glob(path.replace("[", "[[]")) if {"*", "?"} & set(word) else []  # noqa: PTH207 (it may be absolute)
        found += sorted(matches) if matches and not os.path.lexists(path) else [word]
    return found


def device_options(
    device: str, precision: str, threads: int | None, conv: str, block_type: str | None = None, attention: str = "auto"
) -> "DeviceOptions":
    from impasto.pipeline.devices import DeviceOptions

    mode, blocks = cast("ConvMode", conv), cast("BlockType | None", block_type)
    return DeviceOptions(device, precision, threads, mode, blocks, attention)


def model_choices(
    vae: str | None, text_encoders: list[str] | None, variant: str | None, models: str | None
) -> "ModelChoices":
    from impasto.pipeline.model import ModelChoices

    return ModelChoices(vae, tuple(text_encoders or ()), variant, models)


def sized_references(words: list[str] | None) -> tuple["GivenPicture", ...]:
    """The pictures that --reference names, with a blank one for each size. A file of that name comes first."""
    from PIL.Image import new

    from impasto.pipeline.images.read import MAX_PIXELS

    def picture(word: str) -> "GivenPicture":
        if not (size := re.fullmatch(r"([0-9]{1,9})[xX]([0-9]{1,9})", word)) or os.path.lexists(word):
            return word
        if not 0 < int(size[1]) * int(size[2]) <= MAX_PIXELS:
            raise RequestError(f"A reference picture has 1 to {MAX_PIXELS:,} pixels, so it cannot be {word}.")
        return new("L", (int(size[1]), int(size[2])))

    return tuple(map(picture, words or ()))
