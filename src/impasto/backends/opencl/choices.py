"""Which kernels may run an op, and which is likely to be fastest. `impasto build` times the likeliest."""

from __future__ import annotations

from typing import TYPE_CHECKING

from impasto.backends.opencl import scratch
from impasto.backends.opencl.device import OpenClDevice
from impasto.backends.opencl.tiles import ATTENTION_TILES, PRODUCT_TILES, AttentionTile, Method
from impasto.graph.ops import Attention, Conv, Linear, Op
from impasto.graph.values import ceil_div

if TYPE_CHECKING:
    from impasto.backends.base import ConvMode

ONLY, PLAIN_PRODUCT, PLAIN_ATTENTION = "opencl", "direct plain", "plain"

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24)
_LEAST_STEPS = 4  # in each part of a split product
_MOST_OFFERED, _HOPELESS = 6, 1.6  # times the best estimate
_FEW_REGISTERS_SUMS, _MOST_SUMS = 40, 112
_SPILLING = 1.9  # how much slower a kernel is taken to be where its sums may not fit the registers

# Of one compute unit, in cycles. These and the products' counts below are fitted to an H200's timings of SD 1.5.
_LANES, _REGISTERS, _LAUNCH, _STEP_LATENCY, _BYTES_PER_CYCLE = 128, 65536, 17000, 450, 55


def kernels(op: Op, device: OpenClDevice, conv: ConvMode) -> list[str]:
    """An op's kernels, likeliest first. Phones get the plain one too: their local memory may be only a cache."""
    if not isinstance(op, Conv | Linear | Attention):
        return [ONLY]
    if device.is_cpu and not (conv == "winograd" and isinstance(op, Conv) and op.stride == op.pad == 1):
        return simpler(op)[-1:]  # PoCL takes minutes to compile a tiled kernel
    costs = estimates(op, device, conv)
    ranked = sorted(costs, key=costs.__getitem__)[:_MOST_OFFERED]
    ranked = [name for name in ranked if costs[name] <= _HOPELESS * costs[ranked[0]]]
    forced = conv == "winograd" and any(name.startswith("winograd") for name in ranked)
    return ranked if forced or (ranked and device.has_many_registers) else [*ranked, simpler(op)[-1]]


def simpler(op: Op) -> list[str]:
    """What takes over from a kernel that fails, in order. None needs scratch, and the last has no barrier."""
    if isinstance(op, Conv | Linear):
        return ["direct 32x64", PLAIN_PRODUCT]
    return [PLAIN_ATTENTION] if isinstance(op, Attention) else []


def estimates(op: Conv | Linear | Attention, device: OpenClDevice, conv: ConvMode = "auto") -> dict[str, float]:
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


def _product_cycles(op: Conv | Linear, method: Method, device: OpenClDevice) -> float:
    tile, (outputs, inputs) = method.tile, op.weight.shape[:2]
    steps, rows = ceil_div(inputs, tile.depth), op.out.rows
    input_loads, weight_loads = (
        ceil_div(n * tile.depth, 4 * tile.threads) for n in (tile.tile_rows, tile.tile_columns)
    )
    instructions = 36 + tile.depth * (tile.sums + 0.65 * (tile.rows // 4 + tile.quads))  # of one thread in one step
    registers = 51 + 1.5 * tile.sums + 3.8 * input_loads
    if method.side:
        rows = scratch.squares_per_pass(op, method, device.largest_allocation)
        passes, launches = ceil_div(scratch.squares(op, method.side), rows), 3
        instructions += 46 * input_loads + 170 * weight_loads
        registers += 8.5 * weight_loads
    else:
        steps = ceil_div(steps * (9 if isinstance(op, Conv) else 1), method.splits)
        passes, launches = 1, 1 + (method.splits > 1)
        instructions += input_loads * (93 + 38 * (bool(op.affine) + op.silu)) + 11 * weight_loads
    groups = ceil_div(rows, tile.tile_rows) * ceil_div(outputs, tile.tile_columns) * method.parts
    step = _step_cycles(instructions, registers, groups, tile.threads, device) * _spilling(tile.sums, device)
    moved = 2 * sum(scratch.product_bytes(op, method, device.largest_allocation))
    return passes * (launches * _LAUNCH + (steps + 1.6) * step + moved / (_BYTES_PER_CYCLE * device.units))


def _attention_cycles(op: Attention, tile: AttentionTile, device: OpenClDevice) -> float:
    keys, columns = tile.tile_keys // tile.lanes, ceil_div(op.head_size, tile.lanes)
    instructions = op.head_size * (tile.queries * keys + tile.queries + keys)
    instructions += tile.tile_keys * (tile.queries * columns + tile.queries + 4 * (columns // 4 + columns % 4))
    instructions += tile.queries * (8 * keys + 2 * tile.lanes + columns)
    instructions += 5 * op.head_size * (tile.tile_queries + 2 * tile.tile_keys) // tile.threads
    groups, sums = op.q.images * op.heads * ceil_div(op.queries, tile.tile_queries), tile.sums(op.head_size)
    step = _step_cycles(instructions, 80 + 1.5 * sums, groups, tile.threads, device)
    return ceil_div(op.keys, tile.tile_keys) * step * _spilling(sums // 2, device)  # half are idle at a time


def _step_cycles(instructions: float, registers: float, groups: int, threads: int, device: OpenClDevice) -> float:
    """Cycles per step on the busiest unit. The groups that its registers hold at once hide each other's waiting."""
    own = ceil_div(groups, device.units)
    rounds = ceil_div(own, max(1, int(_REGISTERS / (registers * threads))))
    return max(own * threads / _LANES, 1) * instructions + rounds * (_STEP_LATENCY + 0.36 * instructions)


def _spilling(sums: int, device: OpenClDevice) -> float:
    return _SPILLING if sums > _FEW_REGISTERS_SUMS and not device.has_many_registers else 1.0
