"""Running a network on overlapping tiles of one size, and blending the results."""

from collections.abc import Callable, Iterator

import numpy as np

from impasto.tensors.stored import Floats


def in_tiles(
    run: Callable[[Floats], Floats],
    image: Floats,
    tile: tuple[int, int],
    unit: int,
    out_unit: int,
    *,
    overlap: int,
    margin: int = 0,
) -> Floats:
    """Sizes are in cells. A cell is `unit` elements of the image, [h, w, c], and `out_unit` of the result.

    What lies within `margin` of a cut has seen the cut, and is thrown away.
    """
    cells = (image.shape[0] // unit, image.shape[1] // unit)
    out = None
    for top, left, shares in tile_shares(cells, tile, out_unit, overlap, margin):
        part = run(image[top * unit : (top + tile[0]) * unit, left * unit : (left + tile[1]) * unit])
        if out is None:
            out = np.zeros((cells[0] * out_unit, cells[1] * out_unit, part.shape[-1]), np.float32)
        out[top * out_unit :, left * out_unit :][: shares.shape[0], : shares.shape[1]] += part * shares
    assert out is not None
    return out


def tile_shares(
    cells: tuple[int, int], tile: tuple[int, int], unit: int, overlap: int, margin: int = 0
) -> Iterator[tuple[int, int, Floats]]:
    """Each tile's first row and column in cells, and its share of each element that it covers, as [h, w, 1]."""
    rows, columns = (_spans(count, size, unit, overlap, margin) for count, size in zip(cells, tile, strict=True))
    for top, down in rows:
        for left, across in columns:
            yield top, left, np.outer(down, across)[..., None]


def tile_count(cells: int, size: int, overlap: int) -> int:
    """How many tiles cover one side."""
    return 1 if size >= cells else -(-(cells - overlap) // (size - overlap))


def _spans(cells: int, size: int, unit: int, overlap: int, margin: int) -> list[tuple[int, Floats]]:
    """Along one side: where each tile starts, and its share of each element. Shares fade towards a tile's edges."""
    count = tile_count(cells, size, overlap)
    starts = [round(index * (cells - size) / max(1, count - 1)) for index in range(count)]
    steps = np.arange(1, size * unit + 1, dtype=np.float32)
    cut = np.maximum(steps - margin * unit, 0)
    ramps = [np.minimum(cut if start else steps, (cut if start + size < cells else steps)[::-1]) for start in starts]
    total = np.zeros(cells * unit, np.float32)
    for start, ramp in zip(starts, ramps, strict=True):
        total[start * unit :][: len(ramp)] += ramp
    return [(s, np.divide(ramp, total[s * unit :][: len(ramp)])) for s, ramp in zip(starts, ramps, strict=True)]
