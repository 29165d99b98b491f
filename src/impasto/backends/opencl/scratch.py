"""What each kernel needs in the arena while it runs."""

from impasto.backends.opencl.tiles import Method, padded
from impasto.graph import ops
from impasto.graph.values import aligned, ceil_div

_SLICE_PIXELS, _SLICE_FLOATS = 16, 1 << 18  # a group norm's slices: the least pixels in one, and the most sums in all


def budget(op: ops.Conv | ops.Linear, largest_allocation: int) -> int:
    """The scratch that a product may use. Much less would leave a large GPU idle; more would raise the peak."""
    per_image = min(24 << 20, (8 << 20) + 3 * op.out.data_bytes("f32") // op.out.images)
    return min(per_image * op.out.images, largest_allocation)


def squares(op: ops.Op, side: int) -> int:
    images, height, width, _ = op.out.shape
    return images * ceil_div(height, side) * ceil_div(width, side)


def squares_per_pass(op: ops.Conv | ops.Linear, method: Method, largest_allocation: int) -> int:
    """How many squares Winograd takes at once: what the budget holds, in whole tiles and passes of about one size."""
    outputs, inputs = op.weight.shape[:2]
    most = max(1, (budget(op, largest_allocation) - 512) // (4 * method.parts * (padded(inputs) + padded(outputs))))
    count, rows = squares(op, method.side), method.tile.tile_rows
    if count <= most or most < rows:
        return min(count, most)
    passes = ceil_div(count, most // rows * rows)
    return ceil_div(count, passes * rows) * rows


def product_bytes(op: ops.Conv | ops.Linear, method: Method, largest_allocation: int) -> tuple[int, int]:
    """The bytes of Winograd's transformed input, and of the partial sums that follow it."""
    outputs, inputs = (4 * method.parts * padded(channels) for channels in op.weight.shape[:2])
    if method.side:
        count = squares_per_pass(op, method, largest_allocation)
        return aligned(count * inputs), count * outputs
    return 0, op.out.rows * outputs if method.splits > 1 else 0


def slices(op: ops.GroupOp) -> int:
    return max(1, min(op.x.rows // op.x.images // _SLICE_PIXELS, _SLICE_FLOATS // op.gain.size))


def group_sums_bytes(op: ops.GroupOp) -> int:
    return aligned(op.x.images * slices(op) * 8 * padded(op.gain.size))


def scratch_bytes(op: ops.Op, kernel: str, largest_allocation: int) -> int:
    if isinstance(op, ops.Conv | ops.Linear):
        return sum(product_bytes(op, Method.named(kernel), largest_allocation))
    if isinstance(op, ops.GroupOp):
        return group_sums_bytes(op) + isinstance(op, ops.GroupNorm) * op.x.images * 8 * op.gain.size
    return 4 * op.x.rows if isinstance(op, ops.Emphasis) else 0
