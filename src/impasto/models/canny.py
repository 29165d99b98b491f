"""Canny's edge detector, pixel for pixel as OpenCV's, on which the ControlNets were trained.

OpenCV itself is a large compiled package to install for one function.
"""

import numpy as np
from numpy.typing import NDArray

_TAN_22_5 = 13573  # times 2 ** 15: directions are told apart in whole numbers


def canny(picture: NDArray[np.uint8], low: float = 100, high: float = 200) -> NDArray[np.uint8]:
    """picture: [height, width] or [height, width, channels] -> [height, width], 255 on edges and 0 elsewhere."""
    dx, dy = _gradient(np.atleast_3d(picture))
    magnitude = np.abs(dx) + np.abs(dy)
    candidates = _ridges(dx, dy, magnitude) & (magnitude > min(low, high))
    return _connected(candidates, candidates & (magnitude > max(low, high))).astype(np.uint8) * np.uint8(255)


def _gradient(picture: NDArray[np.uint8]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Sobel's, of the channel in which it is steepest."""
    padded = np.pad(picture, ((1, 1), (1, 1), (0, 0)), mode="edge").astype(np.int16)
    across, down = padded[:, 2:] - padded[:, :-2], padded[2:] - padded[:-2]
    dx = across[:-2] + 2 * across[1:-1] + across[2:]
    dy = down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
    steepest = (np.abs(dx) + np.abs(dy)).argmax(axis=2)[..., None]
    dx, dy = (np.take_along_axis(d, steepest, axis=2)[..., 0] for d in (dx, dy))
    return dx.astype(np.int32), dy.astype(np.int32)


def _ridges(dx: NDArray[np.int32], dy: NDArray[np.int32], magnitude: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Where the magnitude peaks along the gradient. Of two equal pixels in a row or column, the first counts."""
    height, width = magnitude.shape
    padded = np.pad(magnitude, 1)

    def peaks(down: int, right: int) -> NDArray[np.bool_]:
        before = padded[1 - down :, 1 - right :][:height, :width]
        after = padded[1 + down :, 1 + right :][:height, :width]
        return (magnitude > before) & (magnitude > after if down and right else magnitude >= after)

    run, rise = np.abs(dx), np.abs(dy) << 15
    shallow, steep = rise < run * _TAN_22_5, rise > run * (_TAN_22_5 + (2 << 15))
    return np.select([shallow, steep, (dx < 0) == (dy < 0)], [peaks(0, 1), peaks(1, 0), peaks(1, 1)], peaks(1, -1))


def _connected(candidates: NDArray[np.bool_], seeds: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The candidates that touch a seed, through other candidates. Each pixel is visited once."""
    stride = candidates.shape[1] + 2
    neighbours = np.add.outer([-stride, 0, stride], [-1, 0, 1]).ravel()
    waiting = np.pad(candidates & ~seeds, 1).ravel()
    front = np.flatnonzero(np.pad(seeds, 1))
    while front.size:
        near = (front[:, None] + neighbours).ravel()
        front = np.unique(near[waiting[near]])
        waiting[front] = False
    return candidates & ~waiting.reshape(-1, stride)[1:-1, 1:-1]
