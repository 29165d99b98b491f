"""What a user can ask for, as it is given. `settings` checks it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from impasto._files import Location
from impasto.errors import RequestError
from impasto.pipeline.images.read import GivenPicture

MAX_COUNT = 10_000
MAX_STEPS = 999
MAX_CFG_SCALE = 100
SHIFTS = (0.01, 100)  # the least and the most
MAX_HIRES_SCALE = 8
MAX_ETA = 2
MAX_SEED_DELTA = 1 << 32
# A1111's names, in lower case.
LATENT_UPSCALERS = (
    "latent",
    *(f"latent ({way})" for way in ("antialiased", "bicubic", "bicubic antialiased", "nearest", "nearest-exact")),
)
UPSCALERS = (*LATENT_UPSCALERS, "lanczos", "nearest")
DEFAULT_REFINER_SWITCH = 0.8
HIRES_SIZES = ("hires_scale", "hires_width", "hires_height")  # any of these settings asks for hires fix


@dataclass(frozen=True)
class Control:
    """A ControlNet and its picture. It acts from `start` to `end`, as shares of each pass's steps."""

    model: Location
    image: GivenPicture
    _: KW_ONLY
    weight: float = 1.0
    start: float = 0.0
    end: float = 1.0
    preprocessor: str | None = None  # "canny", or with thresholds "canny:100:200"
    type: str | None = None  # such as "inpaint" or "shuffle"; by default, as the file's hash, config or name says
    mode: str = "balanced"  # or which is more important: "prompt" or "controlnet"
    crop_to_mask: bool = True  # with `only_masked`: whether the picture shows the whole image, and is cut like it


@dataclass(frozen=True)
class IPAdapter:
    """An IP-Adapter and its picture, or several pictures. It acts from `start` to `end`, as a `Control` does."""

    model: Location
    image: GivenPicture | Sequence[GivenPicture]
    _: KW_ONLY
    weight: float = 1.0
    start: float = 0.0
    end: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Request:
    """A job's settings, which docs/python.md describes. None leaves one to the model."""

    prompt: str = ""
    negative_prompt: str = ""
    width: int | None = None
    height: int | None = None
    steps: int | None = None
    cfg_scale: float | None = None
    guidance: float | None = None
    cfg_rescale: float | None = None
    pag_scale: float | None = None
    freeu: Sequence[float] | str | None = None
    freeu_version: int | None = None
    seamless: bool = False
    step_cache: float | None = None
    attention: str | None = None  # None leaves it to the pipeline
    seed: int | None = None
    variation_seed: int | None = None
    variation_strength: float | None = None
    count: int | None = None
    batch_size: int = 1
    sampler: str | None = None
    scheduler: str | None = None
    shift: float | None = None
    zero_terminal_snr: bool = False
    eta: float | None = None
    noise_seed_delta: int = 0
    rng: str = "philox"
    clip_skip: int = 1
    hires_scale: float | None = None
    hires_width: int | None = None
    hires_height: int | None = None
    hires_steps: int | None = None
    hires_strength: float | None = None
    hires_upscaler: Location | None = None
    hires_prompt: str | None = None
    hires_negative_prompt: str | None = None
    hires_sampler: str | None = None
    hires_scheduler: str | None = None
    engine: str | None = None
    strict: bool = False
    image: GivenPicture | None = None
    strength: float | None = None
    resize_mode: str | None = None
    mask: GivenPicture | None = None
    invert_mask: bool = False
    mask_blur: int | tuple[int, int] | None = None
    masked_content: str | None = None
    only_masked: bool = False
    mask_padding: int | None = None
    outpaint: Sequence[int] | str | None = None
    tile_size: int | None = None
    tile_overlap: int | None = None
    reference: GivenPicture | Sequence[GivenPicture] | None = None
    loras: Mapping[Location, float | tuple[float, float] | tuple[float, float, str]] | None = None
    control: Control | Sequence[Control] | None = None
    ip_adapter: IPAdapter | Sequence[IPAdapter] | None = None
    image_encoder: Location | Sequence[Location] | None = None
    refiner: Location | None = None
    refiner_switch: float | None = None
    taesd: Location | None = None
    preview_every: int | None = None
    previewer: Location | None = None

    def __post_init__(self) -> None:
        """An array cannot even be compared, which every check does. Pictures have a message of their own."""
        for name, value in vars(self).items():
            if getattr(value, "ndim", 0) and name not in ("image", "mask", "reference"):
                raise RequestError(f"The setting {name} is an array. Give it in Python's own types.")

    @property
    def is_hires(self) -> bool:
        return any(getattr(self, name) is not None for name in HIRES_SIZES)
