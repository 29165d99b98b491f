"""The sizes of the UNet families' networks and of the add-ons. Nothing here depends on a checkpoint's values."""

from dataclasses import dataclass, field
from typing import Literal

INPAINTING_CHANNELS = 9
HOLLOW = -1  # as a count of transformer layers: none, but the norm and projections around them, as in small ControlNets


@dataclass(frozen=True)
class Level:
    """One resolution of the UNet. `down` and `up` give each residual block's count of transformer layers."""

    channels: int
    heads: int
    down: tuple[int, ...]
    up: tuple[int, ...]


@dataclass(frozen=True)
class UNetConfig:
    levels: tuple[Level, ...]  # from the largest picture to the smallest
    # Transformer layers after each residual block of the middle: (1, 0) usually, (0,) in SSD-1B, () in BK-SDM.
    middle: tuple[int, ...]
    context_width: int
    time_width: int
    in_channels: int = 4  # 9 in an inpainting model
    out_channels: int = 4
    groups: int = 32
    eps: float = 1e-5
    added_width: int = 0  # SDXL: the pooled prompt followed by the sinusoids of six sizes (five in the refiner)
    size_width: int = 0  # SDXL: the width of each of those sinusoids
    guidance_width: int = 0  # LCM: the width of the guidance scale's embedding


@dataclass(frozen=True)
class VaeConfig:
    channels: tuple[int, ...] = (128, 256, 512, 512)
    blocks: int = 2  # residual blocks per level of the encoder; the decoder has one more
    latent_channels: int = 4
    groups: int = 32
    quant_convs: bool = True  # whether a 1x1 convolution lies on each side of the latent
    decoder_channels: tuple[int, ...] = ()  # where they are not the encoder's
    statistics_eps: float = 0  # if set, the VAE holds the mean and variance of its latents' 2x2 patches
    # From a folder's config, if that states a shift. See `LatentFormat.with_vae`.
    scaling: float = 0
    shift: float = 0
    origin: str = field(default="", compare=False)  # whose it is, where that is known and shapes do not show it
    pixel_channels: int = 3  # 4 with alpha

    @property
    def scale(self) -> int:
        """Pixels per latent cell, along one side."""
        return 1 << (len(self.channels) - 1)


@dataclass(frozen=True)
class ClipConfig:
    width: int
    heads: int
    hidden_width: int
    # The layers that the architecture defines for a prompt: 23 for SD 2, whose files may hold an unused 24th.
    layers: int
    activation: Literal["gelu", "quick_gelu"]
    pad_token: int
    projection_width: int = 0  # of the pooled output; 0 where it is not used
    eps: float = 1e-5


@dataclass(frozen=True)
class ClipVisionConfig:
    width: int
    heads: int
    hidden_width: int
    layers: int
    activation: Literal["gelu", "quick_gelu"]
    patch: int  # a token's side in pixels
    side: int  # the picture's side in tokens
    projection_width: int  # of the pooled output; 0 if the file has none
    eps: float = 1e-5

    @property
    def tokens(self) -> int:
        return 1 + self.side**2


@dataclass(frozen=True)
class ControlNetConfig:
    encoder: UNetConfig  # its levels have no `up`
    hint_channels: tuple[int, ...] = (16, 32, 96, 256)  # at each resolution, from the picture's to the latent's
    bgr: bool = False  # whether it wants its picture's channels reversed
    tasks: int = 0  # of a union ControlNet: the kinds of hint that it can be told of
    task_layers: int = 0  # the layers in which it mixes the hint's mean with its kind
    task_width: int = 0  # of the sinusoid that says whether a kind is on

    @property
    def scale(self) -> int:
        """Pixels of the hint per latent cell, along one side."""
        return 1 << (len(self.hint_channels) - 1)


@dataclass(frozen=True)
class TinyVaeConfig:
    """One half of TAESD."""

    channels: int
    blocks: tuple[int, ...]  # at each resolution, in the order that they run
    latent_channels: int = 4
    pooled: bool = False  # whether the blocks at the latent's resolution have a group norm's branch, as in taef2

    @property
    def scale(self) -> int:
        return 1 << (len(self.blocks) - 1)


@dataclass(frozen=True)
class UpscalerConfig:
    """ESRGAN's RRDBNet or, without `growth`, Real-ESRGAN's compact network."""

    scale: int
    channels: int
    blocks: int  # residual-in-residual blocks, or the compact network's inner convolutions
    growth: int = 0  # the channels that each layer of a dense block adds
    unshuffle: int = 1  # the side of the squares of pixels that are folded into the input's channels


def _levels(channels: tuple[int, ...], heads: tuple[int, ...], depths: tuple[int, ...]) -> tuple[Level, ...]:
    return tuple(Level(c, h, (d,) * 2, (d,) * 3) for c, h, d in zip(channels, heads, depths, strict=True))


FLUX1_VAE = VaeConfig(latent_channels=16, quant_convs=False, origin="FLUX.1")
SD3_VAE = VaeConfig(latent_channels=16, quant_convs=False, origin="SD 3")
FLUX2_VAE = VaeConfig(latent_channels=32, statistics_eps=1e-4)

CLIP_L = ClipConfig(768, 12, 3072, 12, "quick_gelu", pad_token=49407)
OPENCLIP_H = ClipConfig(1024, 16, 4096, 23, "gelu", pad_token=0)
OPENCLIP_G = ClipConfig(1280, 20, 5120, 32, "gelu", pad_token=0, projection_width=1280)

SD15_UNET = UNetConfig(_levels((320, 640, 1280, 1280), (8, 8, 8, 8), (1, 1, 1, 0)), (1, 0), 768, 1280)
SD21_UNET = UNetConfig(_levels((320, 640, 1280, 1280), (5, 10, 20, 20), (1, 1, 1, 0)), (1, 0), 1024, 1280)
SDXL_UNET = UNetConfig(
    _levels((320, 640, 1280), (5, 10, 20), (0, 2, 10)), (10, 0), 2048, 1280, added_width=2816, size_width=256
)
