"""Which kernels may run an op, and which is likely to be fastest. `impasto build` times the likeliest."""

from __future__ import annotations

from typing import TYPE_CHECKING

from impasto.backends.opencl import scratch
from impasto.backends.opencl.device import Device
from impasto.backends.opencl.tiles import ATTENTION_TILES, PRODUCT_TILES, AttentionTile, Method, ceil_div
from impasto.graph.ops import Attention, Conv, Linear, Op

if TYPE_CHECKING:
    from impasto.backends.devices import ConvMode

ONLY, PLAIN_PRODUCT, PLAIN_ATTENTION = "opencl", "direct plain", "plain"

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24)
_LEAST_STEPS = 4  # in each part of a split product
_MOST_OFFERED, _HOPELESS = 8, 2.0  # times the best estimate
_FEW_REGISTERS_SUMS, _MOST_SUMS = 40, 160
_SPILLING = 1.9  # how much slower a kernel is taken to be where its sums may not fit the registers

# In cycles of one compute unit, which is taken to issue 128 threads' instructions in each.
_LANES, _LAUNCH, _STEP_LATENCY, _BYTES_PER_CYCLE = 128, 6000, 400, 16


def kernels(op: Op, device: Device, conv: ConvMode) -> list[str]:
    """The likeliest first. The plain kernel is always among them: it wins where local memory is only a cache."""
    if not isinstance(op, Conv | Linear | Attention):
        return [ONLY]
    costs = estimates(op, device, conv)
    ranked = sorted(costs, key=costs.__getitem__)[:_MOST_OFFERED]
    ranked = [name for name in ranked if costs[name] <= _HOPELESS * costs[ranked[0]]]
    plain = simpler(op)[-1]
    if ranked and ranked[0].startswith("winograd") and conv == "winograd":
        return ranked
    return [plain, *ranked] if device.is_cpu else [*ranked, plain]


def simpler(op: Op) -> list[str]:
    """What takes over from a kernel that fails, in order. None needs scratch, and the last has no barrier."""
    if isinstance(op, Conv | Linear):
        return ["direct 32x64", PLAIN_PRODUCT]
    return [PLAIN_ATTENTION] if isinstance(op, Attention) else []


def estimates(op: Conv | Linear | Attention, device: Device, conv: ConvMode = "auto") -> dict[str, float]:
    """Cycles for every tiled kernel that can run the op."""
    if isinstance(op, Attention):
        return {
            name: _attention_cycles(op, tile, device)
            for name, tile in ATTENTION_TILES.items()
            if tile.threads <= device.largest_group
            and tile.sums(op.head_size) <= _MOST_SUMS
            and tile.staging(op.head_size)
        }
    tiles = [name for name, tile in PRODUCT_TILES.items() if tile.staged and tile.threads <= device.largest_group]
    methods = []
    if isinstance(op, Conv) and (op.stride, op.pad) == (1, 1) and conv in ("auto", "winograd"):
        methods += [Method(tile, side) for tile in tiles for side in (2, 4)]
    if conv != "winograd" or not methods:
        room = scratch.budget(op, device.largest_allocation) // (4 * op.out.rows * (op.weight.shape[0] + 3))
        for tile in tiles:
            most = min(room, op.weight.size // op.weight.shape[0] // (_LEAST_STEPS * PRODUCT_TILES[tile].depth))
            methods += [Method(tile, 0, splits) for splits in _SPLITS if splits <= max(most, 1)]
    return {str(method): _product_cycles(op, method, device) for method in methods}


def _product_cycles(op: Conv | Linear, method: Method, device: Device) -> float:
    tile, (outputs, inputs) = method.tile, op.weight.shape[:2]
    steps, rows, passes, others = ceil_div(inputs, tile.depth), op.out.rows, 1.0, 0.0
    moving = sum(scratch.product_bytes(op, method, device.largest_allocation)) / (_BYTES_PER_CYCLE * device.units)
    if method.side:
        rows = scratch.squares_per_pass(op, method, device.largest_allocation)
        passes, others = ceil_div(scratch.squares(op, method.side), rows), 2 * (_LAUNCH + moving)
    else:
        steps = ceil_div(steps * (9 if isinstance(op, Conv) else 1), method.splits)
        others = (method.splits > 1) * (_LAUNCH + 2 * moving)

    # One thread's instructions for one step.
    input_loads, weight_loads = (
        ceil_div(n * tile.depth, 4 * tile.threads) for n in (tile.tile_rows, tile.tile_columns)
    )
    step = tile.depth * (tile.sums + 4 * (tile.rows // 4 + tile.quads))
    step += input_loads * (25 + (not method.side) * (20 * bool(op.affine) + 30 * op.silu))
    step += weight_loads * (110 if method.side else 15)
    groups = ceil_div(rows, tile.tile_rows) * ceil_div(outputs, tile.tile_columns) * method.parts
    cycles = (steps + 2) * _step_cycles(step, groups, tile.threads, tile.sums, device)
    return passes * (_LAUNCH + cycles + others)


def _attention_cycles(op: Attention, tile: AttentionTile, device: Device) -> float:
    keys, columns = tile.tile_keys // tile.lanes, ceil_div(op.head_size, tile.lanes)
    step = op.head_size * (tile.queries * keys + tile.queries + keys)
    step += tile.tile_keys * (tile.queries * columns + tile.queries + 4 * (columns // 4 + columns % 4))
    step += tile.queries * (8 * keys + 2 * tile.lanes + columns)
    step += 5 * op.head_size * (tile.tile_queries + 2 * tile.tile_keys) // tile.threads
    groups = op.q.images * op.heads * ceil_div(op.queries, tile.tile_queries)
    sums = tile.sums(op.head_size) // 2  # scores and results are not worked on together
    return ceil_div(op.keys, tile.tile_keys) * _step_cycles(step, groups, tile.threads, sums, device)


def _step_cycles(instructions: int, groups: int, threads: int, sums: int, device: Device) -> float:
    """The busiest unit's. Its groups hide each other's waiting, as far as there are several."""
    together = ceil_div(groups, device.units) * threads / _LANES
    spills = sums > _FEW_REGISTERS_SUMS and not device.has_many_registers
    return (max(together, 1) * instructions + _STEP_LATENCY + instructions / 4) * (_SPILLING if spills else 1)
