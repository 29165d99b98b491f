"""Perturbed-attention guidance (Ahn et al. 2024): rows whose pixels attend only to themselves in the UNet's middle."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from impasto.graph.builder import Builder, Rewrite, Tap
from impasto.graph.values import Rate, Value
from impasto.models.blocks import SELF_ATTENTION
from impasto.tensors.stored import Floats

_DROPPED, _ADDED = "perturbed_attention", "perturbed_values"


def perturbing() -> Rewrite:
    """A rewrite of the UNet. `perturbed_inputs` says which rows it acts on, so all can share a batch."""
    shares = cache(lambda name, *shape: Builder().input(name, *shape, rate=Rate.JOB))

    def rewrite(g: Builder, tap: Tap, x: Value) -> Value:
        if tap.name != SELF_ATTENTION or not g.path.startswith("mid_block."):
            return x
        return perturbed(g, tap, x, shares(_DROPPED, x.images, x.channels), shares(_ADDED, x.images, x.channels))

    return rewrite


def perturbed(g: Builder, tap: Tap, x: Value, dropped: Value, added: Value) -> Value:
    """A self-attention's result, with its values in its place in the rows where `dropped` is -1 and `added` is 1."""
    values = tap.near[2].view(0, x.channels)  # read as a view, they stay in one product with q and k
    return g.add_gated(g.modulate(x, dropped), values, added)


def perturbed_inputs(rows: Sequence[bool]) -> dict[str, Floats]:
    """The rewrite's inputs, to be broadcast along their channels, given which of a call's rows are perturbed."""
    column = np.array(rows, np.float32)[:, None]
    return {_DROPPED: -column, _ADDED: column}
