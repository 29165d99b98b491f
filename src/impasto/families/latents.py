"""How a family's latents relate to its VAE's, and to colours."""

from dataclasses import dataclass

import numpy as np

from impasto.tensors.stored import Floats


@dataclass(frozen=True)
class LatentFormat:
    scale: float
    # What each channel adds to red, green and blue, and then the colour of a latent of zeros.
    colours: tuple[tuple[float, float, float], ...]

    def from_vae(self, mean: Floats) -> Floats:
        return mean * np.float32(self.scale)

    def to_vae(self, latent: Floats) -> Floats:
        return latent / np.float32(self.scale)

    def rough_colours(self, latent: Floats) -> Floats:
        """A pixel in about -1..1 for each cell of a latent [height, width, channels]."""
        colours = np.array(self.colours, np.float32)
        with np.errstate(invalid="ignore", over="ignore"):
            return np.asarray(np.einsum("hwc,cr->hwr", latent, colours[:-1]) + colours[-1])
