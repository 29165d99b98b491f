"""How a family's latents relate to its VAE's, and to colours."""

from dataclasses import dataclass, replace

import numpy as np

from impasto.models.config import VaeConfig
from impasto.models.vae import MEAN_TABLE, VARIANCE_TABLE
from impasto.tensors.stored import Floats, Tensors


@dataclass(frozen=True)
class LatentFormat:
    """latent = (the VAE's - shift - mean) / deviation * scale. A latent is [height, width, channels], never packed."""

    scale: float
    # What each channel adds to red, green and blue, and then the colour of a latent of zeros.
    colours: tuple[tuple[float, float, float], ...]
    shift: float = 0.0
    # Both are empty, or have a number for each channel, or one for each (channel, row, column) of a 2x2 patch.
    mean: tuple[float, ...] = ()
    deviation: tuple[float, ...] = ()

    def with_vae(self, config: VaeConfig, tensors: Tensors) -> "LatentFormat":
        """This format with what the VAE says of itself: a folder's scale and shift, and FLUX.2's statistics."""
        stated = replace(self, scale=config.scaling, shift=config.shift) if self.shift and config.scaling else self
        if not config.statistics_eps:
            return stated
        mean, variance = (tensors[name].exact().read().astype(np.float32) for name in (MEAN_TABLE, VARIANCE_TABLE))
        with np.errstate(invalid="ignore"):  # infinity and NaN are looked for in results
            deviation = np.sqrt(variance + np.float32(config.statistics_eps))
        return replace(stated, mean=tuple(mean.tolist()), deviation=tuple(deviation.tolist()))

    def from_vae(self, mean: Floats) -> Floats:
        latent = mean - np.float32(self.shift)
        if self.mean:
            latent = (latent - _by_cell(self.mean, latent)) / _by_cell(self.deviation, latent)
        return latent * np.float32(self.scale)

    def to_vae(self, latent: Floats) -> Floats:
        latent = latent / np.float32(self.scale)
        if self.mean:
            latent = latent * _by_cell(self.deviation, latent) + _by_cell(self.mean, latent)
        return latent + np.float32(self.shift)

    def rough_colours(self, latent: Floats) -> Floats:
        """A pixel in about -1..1 for each cell of a latent, from as many of its channels as have colours."""
        colours, used = np.array(self.colours, np.float32), min(latent.shape[-1], len(self.colours) - 1)
        with np.errstate(invalid="ignore", over="ignore"):
            return np.asarray(np.einsum("hwc,cr->hwr", latent[..., :used], colours[:used]) + colours[-1])


def _by_cell(numbers: tuple[float, ...], latent: Floats) -> Floats:
    height, width, channels = latent.shape[-3:]
    if len(numbers) == channels:
        return np.array(numbers, np.float32)
    patch = np.array(numbers, np.float32).reshape(channels, 2, 2).transpose(1, 2, 0)
    return patch[np.arange(height)[:, None] % 2, np.arange(width) % 2]


# The colours are the least-squares fits that ComfyUI and InvokeAI publish.
# fmt: off
FLUX1_LATENTS = LatentFormat(scale=0.3611, shift=0.1159, colours=(
    (-0.0346, 0.0244, 0.0681), (0.0034, 0.0210, 0.0687), (0.0275, -0.0668, -0.0433), (-0.0174, 0.0160, 0.0617),
    (0.0859, 0.0721, 0.0329), (0.0004, 0.0383, 0.0115), (0.0405, 0.0861, 0.0915), (-0.0236, -0.0185, -0.0259),
    (-0.0245, 0.0250, 0.1180), (0.1008, 0.0755, -0.0421), (-0.0515, 0.0201, 0.0011), (0.0428, -0.0012, -0.0036),
    (0.0817, 0.0765, 0.0749), (-0.1264, -0.0522, -0.1103), (-0.0280, -0.0881, -0.0499), (-0.1262, -0.0982, -0.0778),
    (-0.0329, -0.0718, -0.0851),
))
FLUX2_LATENTS = LatentFormat(scale=1.0, colours=(
    (0.0058, 0.0113, 0.0073), (0.0495, 0.0443, 0.0836), (-0.0099, 0.0096, 0.0644), (0.2144, 0.3009, 0.3652),
    (0.0166, -0.0039, -0.0054), (0.0157, 0.0103, -0.0160), (-0.0398, 0.0902, -0.0235), (-0.0052, 0.0095, 0.0109),
    (-0.3527, -0.2712, -0.1666), (-0.0301, -0.0356, -0.0180), (-0.0107, 0.0078, 0.0013), (0.0746, 0.0090, -0.0941),
    (0.0156, 0.0169, 0.0070), (-0.0034, -0.0040, -0.0114), (0.0032, 0.0181, 0.0080), (-0.0939, -0.0008, 0.0186),
    (0.0018, 0.0043, 0.0104), (0.0284, 0.0056, -0.0127), (-0.0024, -0.0022, -0.0030), (0.1207, -0.0026, 0.0065),
    (0.0128, 0.0101, 0.0142), (0.0137, -0.0072, -0.0007), (0.0095, 0.0092, -0.0059), (0.0000, -0.0077, -0.0049),
    (-0.0465, -0.0204, -0.0312), (0.0095, 0.0012, -0.0066), (0.0290, -0.0034, 0.0025), (0.0220, 0.0169, -0.0048),
    (-0.0332, -0.0457, -0.0468), (-0.0085, 0.0389, 0.0609), (-0.0076, 0.0003, -0.0043), (-0.0111, -0.0460, -0.0614),
    (-0.0329, -0.0718, -0.0851),
))
# fmt: on
