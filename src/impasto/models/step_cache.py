"""First-block caching: where a denoiser's first block does what it did a step before, the others are taken to as well.

It needs two graphs of one denoiser. The whole one also puts out what its later blocks added. The probe runs only the
first block, adds that, and finishes the step.
"""

from impasto.graph.builder import Builder, Rewrite, Tap
from impasto.graph.values import Value

# The taps at the picture after the first block, near which is the picture before it, and after the last block.
FIRST_BLOCK, LAST_BLOCK = "first block", "last block"
FIRST_CHANGE, LATER_CHANGE = "first_change", "later_change"  # what the first block added, and what the others did


def recording() -> Rewrite:
    """A rewrite that adds the output LATER_CHANGE."""
    firsts = []

    def rewrite(g: Builder, tap: Tap, x: Value) -> Value:
        if tap.name == FIRST_BLOCK:
            firsts.append(x)
        elif tap.name == LAST_BLOCK:
            g.output(LATER_CHANGE, g.add_scaled(x, firsts[0], -1))
        return x

    return rewrite


def probing() -> Rewrite:
    """A rewrite that reads the input LATER_CHANGE in place of running the later blocks, and puts out FIRST_CHANGE."""
    firsts = []

    def rewrite(g: Builder, tap: Tap, x: Value) -> Value:
        if tap.name == FIRST_BLOCK:
            firsts.append(x)
            g.output(FIRST_CHANGE, g.add_scaled(x, tap.near[0], -1))
        return g.add(firsts[0], g.input(LATER_CHANGE, *x.shape)) if tap.name == LAST_BLOCK else x

    return rewrite
