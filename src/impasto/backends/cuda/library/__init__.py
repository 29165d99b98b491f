"""NVIDIA's and torch's ready-made kernels."""

from impasto.graph.values import aligned


def workspace_bytes(out_elements: int) -> int:
    """What a library may use: room to split the sums of a small result, fixed so that planning needs no library."""
    return aligned(min(16 << 20, max(1 << 20, 64 * out_elements)))
