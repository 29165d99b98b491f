"""Running the VAE on overlapping tiles of one size, and blending the results."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

OVERLAP = 8  # latent cells, at least
Floats = NDArray[np.float32]


def in_tiles(run: Callable[[Floats], Floats], image: Floats, tile: tuple[int, int], unit: int, out_unit: int) -> Floats:
    """`tile` is in latent cells. A cell is `unit` elements of the image, [h, w, c], and `out_unit` of the result."""
    cells = (image.shape[0] // unit, image.shape[1] // unit)
    rows, columns = (_spans(count, size, out_unit) for count, size in zip(cells, tile, strict=True))
    out = None
    for top, down in rows:
        for left, across in columns:
            part = run(image[top * unit : (top + tile[0]) * unit, left * unit : (left + tile[1]) * unit])
            if out is None:
                out = np.zeros((cells[0] * out_unit, cells[1] * out_unit, part.shape[-1]), np.float32)
            out[top * out_unit :, left * out_unit :][: len(down), : len(across)] += (
                part * np.outer(down, across)[..., None]
            )
    assert out is not None
    return out


def _spans(cells: int, size: int, unit: int) -> list[tuple[int, Floats]]:
    """Along one side: where each tile starts, and its share of each element. Shares fade towards a tile's edges."""
    count = 1 if size >= cells else -(-(cells - OVERLAP) // (size - OVERLAP))
    starts = [round(index * (cells - size) / max(1, count - 1)) for index in range(count)]
    steps = np.arange(1, size * unit + 1, dtype=np.float32)
    ramp, total = np.minimum(steps, steps[::-1]), np.zeros(cells * unit, np.float32)
    for start in starts:
        total[start * unit :][: len(ramp)] += ramp
    return [(start, np.divide(ramp, total[start * unit :][: len(ramp)])) for start in starts]
