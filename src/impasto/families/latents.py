"""How a family's latents relate to its VAE's, and to colours."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from impasto.backends.base import Array
from impasto.graph.values import ceil_div
from impasto.models.config import VaeConfig
from impasto.models.qwen_vae import QwenVaeConfig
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
        """This format with what the VAE says of itself: a folder's scale and shift, or its latents' statistics."""
        if isinstance(config, QwenVaeConfig):
            return replace(self, mean=config.mean, deviation=config.deviation)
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

    def to_vae(self, latent: Array, upload: Callable[[Floats], Array] = np.asarray) -> Array:
        """`upload` takes numbers to the device that has the latent."""
        latent = latent / upload(np.array([self.scale], np.float32))  # torch would multiply by a float's reciprocal
        if self.mean:
            latent = latent * upload(_by_cell(self.deviation, latent)) + upload(_by_cell(self.mean, latent))
        return latent + self.shift

    def rough_colours(self, latent: Floats) -> Floats:
        """A pixel in about -1..1 for each cell of a latent, from as many of its channels as have colours."""
        colours, used = np.array(self.colours, np.float32), min(latent.shape[-1], len(self.colours) - 1)
        with np.errstate(invalid="ignore", over="ignore"):
            return np.asarray(np.einsum("hwc,cr->hwr", latent[..., :used], colours[:used]) + colours[-1])


def _by_cell(numbers: tuple[float, ...], latent: Array) -> Floats:
    height, width, channels = latent.shape[-3:]
    if len(numbers) == channels:
        return np.array(numbers, np.float32)
    patch = np.array(numbers, np.float32).reshape(channels, 2, 2).transpose(1, 2, 0)
    return np.tile(patch, (ceil_div(height, 2), ceil_div(width, 2), 1))[:height, :width]


# The colours are the least-squares fits that ComfyUI and InvokeAI publish.
# fmt: off
FLUX1_LATENTS = LatentFormat(scale=0.3611, shift=0.1159, colours=(
    (-0.0346, 0.0244, 0.0681), (0.0034, 0.0210, 0.0687), (0.0275, -0.0668, -0.0433), (-0.0174, 0.0160, 0.0617),
    (0.0859, 0.0721, 0.0329), (0.0004, 0.0383, 0.0115), (0.0405, 0.0861, 0.0915), (-0.0236, -0.0185, -0.0259),
    (-0.0245, 0.0250, 0.1180), (0.1008, 0.0755, -0.0421), (-0.0515, 0.0201, 0.0011), (0.0428, -0.0012, -0.0036),
    (0.0817, 0.0765, 0.0749), (-0.1264, -0.0522, -0.1103), (-0.0280, -0.0881, -0.0499), (-0.1262, -0.0982, -0.0778),
    (-0.0329, -0.0718, -0.0851),
))
SD3_LATENTS = LatentFormat(scale=1.5305, shift=0.0609, colours=(
    (-0.0922, -0.0175, 0.0749), (0.0311, 0.0633, 0.0954), (0.1994, 0.0927, 0.0458), (0.0856, 0.0339, 0.0902),
    (0.0587, 0.0272, -0.0496), (-0.0006, 0.1104, 0.0309), (0.0978, 0.0306, 0.0427), (-0.0042, 0.1038, 0.1358),
    (-0.0194, 0.0020, 0.0669), (-0.0488, 0.0130, -0.0268), (0.0922, 0.0988, 0.0951), (-0.0278, 0.0524, -0.0542),
    (0.0332, 0.0456, 0.0895), (-0.0069, -0.0030, -0.0810), (-0.0596, -0.0465, -0.0293), (-0.1448, -0.1463, -0.1189),
    (0.2394, 0.2135, 0.1925),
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
QWEN_LATENTS = LatentFormat(scale=1.0, colours=(
    (-0.1299, -0.1692, 0.2932), (0.0671, 0.0406, 0.0442), (0.3568, 0.2548, 0.1747), (0.0372, 0.2344, 0.1420),
    (0.0313, 0.0189, -0.0328), (0.0296, -0.0956, -0.0665), (-0.3477, -0.4059, -0.2925), (0.0166, 0.1902, 0.1975),
    (-0.0412, 0.0267, -0.1364), (-0.1293, 0.0740, 0.1636), (0.0680, 0.3019, 0.1128), (0.0032, 0.0581, 0.0639),
    (-0.1251, 0.0927, 0.1699), (0.0060, -0.0633, 0.0005), (0.3477, 0.2275, 0.2950), (0.1984, 0.0913, 0.1861),
    (-0.1835, -0.0868, -0.3360),
))
QWEN_21_LATENTS = LatentFormat(scale=1.0, colours=(
    (-0.0158, -0.0115, -0.0174), (0.0030, 0.0120, 0.0027), (0.0637, 0.0470, -0.0127), (0.0360, 0.0661, -0.0030),
    (0.0159, 0.0181, 0.0082), (0.0132, 0.0326, 0.0169), (0.0191, 0.0261, 0.0136), (-0.0146, -0.0276, -0.0361),
    (0.0187, -0.0024, -0.0072), (-0.1059, -0.0090, 0.0350), (-0.0195, -0.0226, -0.0138), (-0.0295, 0.0024, -0.0215),
    (0.0191, -0.0393, -0.0001), (-0.0144, -0.0166, -0.0272), (0.0389, 0.0430, 0.0445), (-0.0153, -0.0336, 0.0031),
    (0.0339, 0.0122, 0.0220), (-0.0136, -0.0078, -0.0120), (-0.0340, -0.0282, -0.0245), (-0.0133, -0.0176, -0.0133),
    (0.0109, -0.0087, 0.0096), (-0.0010, 0.0044, 0.0016), (0.0301, 0.0053, 0.0361), (-0.0281, -0.0205, -0.0032),
    (-0.0725, 0.0002, 0.0160), (-0.0036, 0.0158, 0.0807), (0.0087, 0.0040, -0.0053), (-0.0260, 0.0183, -0.0077),
    (-0.0039, -0.0035, -0.0107), (-0.0026, 0.0172, 0.0237), (0.0088, 0.0078, 0.0078), (-0.0087, -0.0310, -0.0122),
    (-0.0027, 0.0018, 0.0094), (-0.0064, 0.0292, -0.0256), (0.0594, 0.1049, 0.1180), (0.0103, -0.0103, -0.0026),
    (-0.0091, 0.0025, -0.0015), (0.0178, 0.0243, 0.0292), (-0.0063, -0.0012, 0.0202), (0.0452, 0.0246, 0.0143),
    (0.0149, 0.0270, 0.0052), (0.1484, 0.0801, 0.0804), (-0.0120, 0.0040, 0.0010), (0.0181, 0.0051, -0.0021),
    (0.0132, 0.0050, 0.0019), (0.0291, 0.0020, 0.0092), (0.0066, -0.0410, -0.1314), (-0.1153, -0.0629, -0.0802),
    (0.0258, 0.0378, 0.0298), (0.0375, 0.1139, 0.0468), (-0.0142, -0.0126, -0.0276), (0.0339, 0.0153, 0.0138),
    (0.0346, 0.0211, 0.0267), (0.0369, -0.0431, -0.0993), (-0.0052, -0.0092, 0.0056), (-0.0279, 0.0410, -0.0357),
    (0.0036, 0.0017, -0.0083), (-0.0441, -0.0367, -0.0454), (-0.0001, -0.0092, -0.0001), (-0.0222, -0.0183, -0.0051),
    (0.0039, 0.0053, -0.0184), (-0.0094, -0.0075, -0.0143), (-0.0066, -0.0088, -0.0063), (0.0220, 0.0074, 0.0100),
    (-0.1228, -0.1869, -0.3083),
))
# fmt: on
