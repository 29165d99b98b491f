"""The sinusoidal inputs of the UNet. They are computed on the host, where a timestep keeps all its digits."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def timestep_embedding(values: Sequence[float], width: int) -> NDArray[np.float32]:
    """[len(values), width]: cosines, then sines. SDXL embeds its sizes the same way."""
    half = width // 2
    angles = np.outer(values, 10000.0 ** (-np.arange(half) / half))
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)


def guidance_embedding(cfg_scale: float, width: int) -> NDArray[np.float32]:
    """[width]: how an LCM UNet is told the guidance scale that was distilled into it."""
    half = width // 2
    angles = 1000.0 * (cfg_scale - 1.0) * 10000.0 ** (-np.arange(half) / (half - 1))
    return np.concatenate([np.sin(angles), np.cos(angles)]).astype(np.float32)
