"""What a product does with a tile's sums: scales, bias, activation, rotations, gate, residual and moments.

`place` is a tile's rows of the output, which of them exist, and their tokens. `ends` are the `EpilogueTensors`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from impasto.backends.cuda.triton_kernels.common import activate

WIDEST_BLOCK = tl.constexpr(128)  # the epilogue of a wider one would not fit the registers


class EpilogueTensors(NamedTuple):
    """Those that an op lacks are None, and their code is left out."""

    x_moments: Any
    x_scale: Any
    scales: Any
    bias: Any
    image_bias: Any
    gate: Any
    residual: Any
    q_gain: Any
    k_gain: Any
    rotations: Any
    out: Any
    out_moments: Any


@triton.jit
def _block(place, first, columns, WIDTH: tl.constexpr):
    row, live, _ = place
    column = first + tl.arange(0, WIDTH)
    return row.to(tl.int64)[:, None] * columns + column[None, :], live[:, None] & (column < columns)[None, :]


@triton.jit
def load_block(matrix, place, first, columns, WIDTH: tl.constexpr):
    at, mask = _block(place, first, columns, WIDTH)
    return tl.load(matrix + at, mask, 0.0)


@triton.jit
def store_block(matrix, block, place, first, columns):
    at, mask = _block(place, first, columns, block.shape[1])
    tl.store(matrix + at, block, mask)


@triton.jit
def _load_vector(vector, first, columns, WIDTH: tl.constexpr):
    column = first + tl.arange(0, WIDTH)
    return tl.load(vector + column, column < columns, 0.0)[None, :]


@triton.jit
def load_terms(ends, place, image_offset, first, columns, WIDTH: tl.constexpr, GATE: tl.constexpr):
    """A block's bias, its image's bias or gate, and its residual, as they are stored."""
    bias, own, added = 0.0, 0.0, 0.0
    if ends.bias is not None:
        bias = _load_vector(ends.bias, first, columns, WIDTH)
    if ends.image_bias is not None:
        own = _load_vector(ends.image_bias + image_offset, first, columns, WIDTH)
    halves: tl.constexpr = 2 if GATE else 1
    if ends.gate is not None:
        own = _load_vector(ends.gate + image_offset, first // halves, columns // halves, WIDTH // halves)
    if ends.residual is not None:
        added = load_block(ends.residual, place, first // halves, columns // halves, WIDTH // halves)
    return bias, own, added


@triton.jit
def load_row_terms(ends, place, entries, ENTRIES: tl.constexpr):
    """The scales of rounded rows, or the moments of rows that are to be normed. A thread gets all of a row's."""
    terms = place[:0]
    if ends.x_scale is not None:
        terms += (tl.load(ends.x_scale + place[0]),)
    if ends.x_moments is not None:
        at = ends.x_moments + place[0].to(tl.int64)[:, None] * (2 * entries) + tl.arange(0, 2)[None, :]
        for entry in tl.static_range(ENTRIES):
            terms += (tl.load(at + 2 * entry, entry < entries, 0.0),)
    return terms


@triton.jit
def row_factors(ends, terms, channels, eps):
    """A layer norm's gain, bias and centring are in the weights, so only the division by the deviation is left."""
    factors = terms[0] if len(terms) > 0 else 0.0
    if ends.x_moments is not None:
        for entry in tl.static_range(1, len(terms)):
            factors += terms[entry]
        mean, square = (factors / channels).split()
        factors = tl.rsqrt(tl.maximum(square - mean * mean, 0.0) + eps)
    return factors


@triton.jit
def _gated(sums, ACTIVATION: tl.constexpr, RUN: tl.constexpr):
    """Values and gates alternate in runs of RUN columns."""
    rows: tl.constexpr = sums.shape[0]
    half: tl.constexpr = sums.shape[1] // 2
    value, gate = sums.reshape(rows, half // RUN, 2, RUN).permute(0, 1, 3, 2).split()
    return (value * activate(gate, ACTIVATION)).reshape(rows, half)


@triton.jit
def _rotated(sums, gain, rotations, token, eps, HEAD: tl.constexpr, OFFSET: tl.constexpr):
    """The RMS norm and then the rotation of each head in a tile of q or k."""
    rows: tl.constexpr = sums.shape[0]
    heads: tl.constexpr = sums.shape[1] // HEAD
    lane = tl.arange(0, HEAD)
    cos, sin = tl.load(rotations + token[:, None] * HEAD + lane[None, :]).reshape(rows, 1, HEAD // 2, 2).split()
    values = sums.reshape(rows, heads, HEAD)
    values *= tl.rsqrt(tl.sum(values * values, 2, keep_dims=True) / HEAD + eps)
    values *= (tl.load(gain + lane).to(tl.float32) + OFFSET)[None, None, :]
    a, b = values.reshape(rows, heads, HEAD // 2, 2).split()
    return tl.join(a * cos - b * sin, a * sin + b * cos).reshape(rows, heads * HEAD)


@triton.jit
def finish(sums, ends, terms, factors, place, first, columns, eps, ACTIVATION: tl.constexpr, GATE: tl.constexpr,
           HEADS: tl.constexpr):  # fmt: skip
    """Stores and returns a block's results. HEADS: a head's size, where k and v start, and the gains' offset."""
    bias, own, added = terms
    result = sums.to(tl.float32)
    if ends.x_scale is not None or ends.x_moments is not None:
        result *= factors[:, None]
    if ends.scales is not None:
        result *= _load_vector(ends.scales, first, columns, sums.shape[1])
    if ends.bias is not None:
        result += bias.to(tl.float32)
    if GATE:
        result = _gated(result, ACTIVATION, GATE)
        first, columns = tl.multiple_of(first // 2, GATE), tl.multiple_of(columns // 2, GATE)
    else:
        result = activate(result, ACTIVATION)
    if ends.gate is not None:
        result *= own.to(tl.float32)
    if ends.image_bias is not None:
        result += own.to(tl.float32)
    if ends.residual is not None:
        result += added.to(tl.float32)
    if ends.rotations is None:
        store_block(ends.out, result, place, first, columns)
    elif first < HEADS[2]:
        gain = tl.where(first < HEADS[1], ends.q_gain, ends.k_gain)
        heads = _rotated(result, gain, ends.rotations, place[2], eps, HEADS[0], HEADS[3])
        store_block(ends.out, heads, place, first, columns)
    else:
        store_block(ends.out, result, place, first, columns)
    return result


@triton.jit
def finish_tile(sums, ends, terms, factors, place, image_offset, first, columns, eps, ACTIVATION: tl.constexpr,
                GATE: tl.constexpr, HEADS: tl.constexpr):  # fmt: skip
    """Finishes a tile block by block, and returns the blocks. `terms` are theirs, or None if they are still to load."""
    main, rest = sums
    blocks = sums[:1]
    if main.shape[1] > WIDEST_BLOCK:
        left, right = main.reshape(main.shape[0], 2, WIDEST_BLOCK).permute(0, 2, 1).split()
        blocks = (left, right)
    if rest.shape[1] > 1:
        blocks += (rest,)
    results = sums[:0]
    if terms is None and ends.residual is None:  # vectors take few registers, so all blocks wait for theirs at once
        terms = sums[:0]
        for index in tl.static_range(len(blocks)):
            start = first + index * blocks[0].shape[1]
            terms += (load_terms(ends, place, image_offset, start, columns, blocks[index].shape[1], GATE),)
    for index in tl.static_range(len(blocks)):
        start = first + index * blocks[0].shape[1]
        if terms is None:
            own = load_terms(ends, place, image_offset, start, columns, blocks[index].shape[1], GATE)
        else:
            own = terms[index]
        results += (finish(blocks[index], ends, own, factors, place, start, columns, eps, ACTIVATION, GATE, HEADS),)
    return results


@triton.jit
def store_row_moments(moments, blocks, place, first, columns, tile, tiles, entries):
    """A row has at least as many entries as tiles, and those that are left over get zeros."""
    total, squares = 0.0, 0.0
    for index in tl.static_range(len(blocks)):
        column = first + index * blocks[0].shape[1] + tl.arange(0, blocks[index].shape[1])
        values = tl.where((column < columns)[None, :], blocks[index], 0.0)
        total, squares = total + tl.sum(values, 1), squares + tl.sum(values * values, 1)
    at = moments + place[0].to(tl.int64)[:, None] * (2 * entries) + tl.arange(0, 2)[None, :]
    sums = tl.join(total, squares)
    for entry in range(tile, entries, tiles):
        tl.store(at + 2 * entry, tl.where(entry == tile, sums, 0.0), place[1][:, None])


@triton.jit
def store_channel_moments(moments, blocks, first, columns, tile, tiles, entries):
    """The same for one image's `moments`. Its pixels fill whole tiles."""
    for index in tl.static_range(len(blocks)):
        block = blocks[index]
        column = first + index * blocks[0].shape[1] + tl.arange(0, block.shape[1])
        even, odd = block.reshape(block.shape[0], block.shape[1] // 2, 2).split()
        sums = tl.join(tl.sum(even + odd, 0), tl.sum(even * even + odd * odd, 0)).reshape(block.shape[1])
        for entry in range(tile, entries, tiles):
            tl.store(moments + entry * columns + column, tl.where(entry == tile, sums, 0.0), column < columns)
