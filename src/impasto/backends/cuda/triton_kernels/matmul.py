"""Linear layers and convolutions as one tiled product, with all that follows them in its epilogue.

A convolution with too few tiles for the card splits its depth. The parts' sums go to scratch, and a second launch adds
them up in a fixed order and runs the epilogue.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from impasto.backends.cuda.card import Card
from impasto.backends.cuda.kernel import Kernel, Launch, Site, power_of_two
from impasto.backends.cuda.packing import GATE_BLOCK
from impasto.backends.cuda.product import Product
from impasto.backends.cuda.triton_kernels.common import TritonLaunch, await_inputs, quotient
from impasto.backends.cuda.triton_kernels.epilogue import (
    WIDEST_BLOCK,
    EpilogueTensors,
    finish,
    finish_tile,
    load_block,
    load_row_terms,
    load_terms,
    row_factors,
    store_channel_moments,
    store_row_moments,
)
from impasto.backends.cuda.triton_kernels.sums import add_described, add_flat, add_gathered, add_line
from impasto.backends.cuda.triton_kernels.tiles import NARROW, SMALL, TritonTile, TritonTiling, tilings, usual_tiles
from impasto.backends.cuda.unfuse import completed
from impasto.graph.ops import Conv, Linear
from impasto.graph.values import MOMENT_RUN, Precision, Value, ceil_div

_BAND = 2048  # rows: the tiles that run at once then cover about a square, and share their operands in L2
_MOST_ENTRIES = 20  # of a row's moments in a UNet, so that all its widths share their code
_ADDED_ROWS, _ADDED_COLUMNS = 16, 64  # that one program adds the parts of
_EPILOGUE_FIELDS = [field.replace("x_", "x.").replace("out_", "out.") for field in EpilogueTensors._fields]


@triton.jit
def _tile(band, down, across):
    """This program's tile. They go down `band` of them before they move across."""
    top = quotient(tl.program_id(0), band * across) * band
    within, tall = tl.program_id(0) - top * across, tl.minimum(band, down - top)
    column = quotient(within, tall)
    return top + within - column * tall, column


@triton.jit
def _place(down, span, BM: tl.constexpr):
    """The grid's axis 1 counts spans of rows, which no tile crosses. Rows past the end repeat the last."""
    token = down * BM + tl.arange(0, BM)
    return tl.program_id(1) * span + tl.minimum(token, span - 1), token < span, tl.minimum(token, span - 1)


@triton.jit
def _corner(row, phase, sizes):
    """The image, line and pixel of the first tap of a row, or of each of several."""
    _, _, out_height, out_width, stride, pad = sizes
    line = quotient(row, out_width)
    image, z = quotient(line, out_height), row - line * out_width
    return image, (line - image * out_height) * stride - pad + phase // 2, z * stride - pad + phase % 2


@triton.jit
def _windows(place, phase, sizes, SIDE: tl.constexpr):
    """Each row's first input pixel, a bit for each of its taps that is inside the picture, and its place in out."""
    height, width, _, out_width, _, _ = sizes
    row, live, token = place
    image, top, left = _corner(row, phase, sizes)
    taps = tl.zeros_like(row)
    for tap in tl.static_range(SIDE * SIDE):
        down, right = top + tap // SIDE, left + tap % SIDE
        taps |= tl.where(live & (down >= 0) & (down < height) & (right >= 0) & (right < width), 1 << tap, 0)
    if SIDE == 2:
        row = 2 * row + (quotient(row, out_width) + phase // 2) * 2 * out_width + phase % 2
    return (image * height + top) * width + left, taps, (row, live, token)


@triton.jit(do_not_specialize=["span", "band", "share", "x_entries", "row_entries", "channel_entries", "height",
                               "width", "out_height", "out_width", "stride", "pad"])  # fmt: skip
def _matmul(x, tail, weight, weight_rest, ends, span, band, share, x_entries, row_entries, channel_entries, columns,
            channels, tail_channels, image_stride, height, width, out_height, out_width, stride, pad, eps,
            SIDE: tl.constexpr, FLAT: tl.constexpr, RAGGED: tl.constexpr, DESCRIBED: tl.constexpr, SUMS: tl.constexpr,
            ACTIVATION: tl.constexpr, GATE: tl.constexpr, HEADS: tl.constexpr, X_ENTRIES: tl.constexpr,
            EARLY: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, REST: tl.constexpr, BK: tl.constexpr,
            OVERLAP: tl.constexpr):  # fmt: skip
    """SIDE is 1 for a linear layer, 3 for a convolution and 2 for a folded one, which has four phases.

    DESCRIBED says what comes through tensor descriptors: nothing, the "weights", or the "inputs" too.
    The grid's axis 2 counts the parts of the depth. Each writes a whole output, after that of the part before it.
    """
    phases: tl.constexpr = 4 if SIDE == 2 else 1
    down, across, part = tl.cdiv(span, BM), tl.cdiv(columns, BN + REST), tl.program_id(2)
    m, n = _tile(band, down, across * phases)
    phase, first, place = n % phases, n // phases * (BN + REST), _place(m, span, BM)
    pixel, taps, depth = place[0], place[0], channels + tail_channels
    sizes, top = (height, width, out_height, out_width, stride, pad), tl.program_id(1) * span + m * BM
    if SIDE > 1:
        pixel, taps, place = _windows(place, phase, sizes, SIDE)
    place, image_offset = (place[0] + part * span * phases, place[1], place[2]), tl.program_id(1) * image_stride

    await_inputs(OVERLAP)
    # The epilogue's inputs arrive while the tensor cores work, as far as registers allow.
    row_terms, terms = load_row_terms(ends, place, x_entries, X_ENTRIES), None
    if EARLY:
        main = load_terms(ends, place, image_offset, first, columns, BN, GATE)
        terms = main, load_terms(ends, place, image_offset, first + BN, columns, REST, GATE) if REST else main

    sums = tl.zeros((BM, BN), SUMS), tl.zeros((BM, REST if REST else 1), SUMS)
    if FLAT:
        sums = add_flat(sums, x, weight, pixel, taps, first, columns, width, FLAT, BK)
    elif DESCRIBED == "inputs" and SIDE > 1:
        corner = _corner(top, phase, sizes)
        sums = add_line(sums, x, weight, weight_rest, corner, phase * columns + first, channels, SIDE, REST, BK)
    elif DESCRIBED == "inputs":
        sums = add_described(sums, x, weight, weight_rest, top, first, channels, 0, part, share, REST, BK)
        if tail is not None:
            sums = add_described(sums, tail, weight, weight_rest, top, first, tail_channels, channels, part, share,
                                 REST, BK)  # fmt: skip
    else:
        own, end = phase * columns + first, (phase + 1) * columns
        sums = add_gathered(sums, x, weight, weight_rest, pixel, taps, own, end, width, channels, 0, depth, part, share,
                            SIDE, REST, BK, RAGGED, DESCRIBED == "weights")  # fmt: skip
        if tail is not None:
            sums = add_gathered(sums, tail, weight, weight_rest, pixel, taps, own, end, width, tail_channels, channels,
                                depth, part, share, SIDE, REST, BK, RAGGED, DESCRIBED == "weights")  # fmt: skip

    factors = row_factors(ends, row_terms, channels, eps)
    results = finish_tile(sums, ends, terms, factors, place, image_offset, first, columns, eps, ACTIVATION, GATE, HEADS)
    if ends.out_moments is not None:  # whether they are wanted depends on the size, so it is not a constant
        if SIDE == 1 and row_entries > 0:
            store_row_moments(ends.out_moments, results, place, first, columns, n, across, row_entries)
        if channel_entries > 0:
            moments = ends.out_moments + tl.program_id(1).to(tl.int64) * channel_entries * columns
            store_channel_moments(moments, results, first, columns, phase * down + m, phases * down, channel_entries)


@triton.jit(do_not_specialize=["span", "parts"])
def _add_parts(partial, ends, span, parts, columns, image_stride, BM: tl.constexpr, BN: tl.constexpr,
               OVERLAP: tl.constexpr):  # fmt: skip
    """`partial` is [parts, rows, columns], and a span is an image."""
    place, first, rows = _place(tl.program_id(0), span, BM), tl.program_id(2) * BN, tl.num_programs(1) * span
    await_inputs(OVERLAP)
    terms = load_terms(ends, place, tl.program_id(1) * image_stride, first, columns, BN, 0)
    sums = tl.zeros((BM, BN), tl.float32)
    for eight in range(0, parts, 8):
        for part in tl.static_range(8):
            own = place[0] + (eight + part) * rows, place[1] & (eight + part < parts), place[2]
            sums += load_block(partial, own, first, columns, BN)
    finish(sums, ends, terms, 0.0, place, first, columns, 0.0, None, 0, None)


def kernels(op: Conv | Linear, precision: Precision, card: Card) -> list[Kernel]:
    p, splits = Product.of(op), isinstance(op, Conv) and not op.out.moments
    return [kernel(tiling, op, precision) for tiling in tilings(p, card, in_float32=precision == "f32", splits=splits)]


def at_other_sizes(
    op: Conv | Linear, precision: Precision, card: Card, *, only_split: bool
) -> Iterator[tuple[Conv | Linear, Kernel]]:
    """Between them, these have all the code that the op's default may need at another size."""
    for tile in usual_tiles(Product.of(op), card, in_float32=precision == "f32"):
        if isinstance(op, Conv) and tile not in (NARROW, SMALL):
            yield op, kernel(TritonTiling(tile, 2), op, precision)
        if not only_split:
            sized = (_with_width(op, tile.rows), _with_width(op, 8)) if isinstance(op, Conv) else (op,)
            yield from ((other, kernel(TritonTiling(tile), other, precision)) for other in sized)


def _with_width(op: Conv, width: int) -> Conv:
    """The op for lines of so many pixels, which decides how a tile is fetched."""

    def sized(value: Value) -> Value:
        shape = (value.images, 16, width << (op.upsample and value is op.out), value.channels)
        return replace(value, shape=shape) if len(value.shape) == 4 else value

    return op.mapped(sized)


def kernel(tiling: TritonTiling, op: Conv | Linear, precision: Precision) -> Kernel:
    room = (tiling.parts > 1) * tiling.parts * op.out.rows * op.out.channels * 4
    has = {"moments", *["rotations"] * _rotates(tiling.tile, op)}
    return completed(Kernel(tiling.name, partial(_launches, tiling), room), op, precision, has=has)


def _rotates(tile: TritonTile, op: Conv | Linear) -> bool:
    """Each of a tile's blocks has to hold whole heads, and of only one of q, k and v."""
    if not isinstance(op, Linear) or not op.rotations or tile.columns != power_of_two(tile.columns):
        return False
    width = min(tile.columns, WIDEST_BLOCK.value)
    return width % op.rotations.channels == 0 and not any(n % width for n in op.head_channels)


def _heads(op: Conv | Linear) -> tuple[int, ...] | None:
    if not isinstance(op, Linear) or not op.rotations:
        return None
    return op.rotations.channels, *accumulate(op.head_channels), int(op.gain_offset)


def _launches(tiling: TritonTiling, site: Site[Conv | Linear]) -> Iterator[Launch]:
    out, ends = site.op.out, _ends(site)
    if tiling.parts == 1:
        yield _product(tiling, site, ends)
        return
    partial, _ = site.carve(torch.float32, tiling.parts, out.rows, out.channels)
    yield _product(tiling, site, EpilogueTensors(**dict.fromkeys(EpilogueTensors._fields) | {"out": partial}))
    yield TritonLaunch(
        site.card, _add_parts, (ceil_div(out.tokens, _ADDED_ROWS), out.images, ceil_div(out.channels, _ADDED_COLUMNS)),
        partial, ends._replace(out_moments=None), out.tokens, tiling.parts, out.channels, _image_stride(ends),
        BM=_ADDED_ROWS, BN=_ADDED_COLUMNS,
    )  # fmt: skip


def _ends(site: Site[Conv | Linear]) -> EpilogueTensors:
    op, p = site.op, Product.of(site.op)
    ends = EpilogueTensors(*(site.get(field) for field in _EPILOGUE_FIELDS))
    normed = isinstance(op, Linear) and op.norm_gain is not None
    if not (p.activation or p.is_wide or p.in_bytes or normed or op.out.moments or site.dtype == torch.float32):
        ends = ends._replace(out_moments=site.scratch[:0].view(torch.float32))  # the same code, which writes none
    if isinstance(op, Linear) and not op.rotations:
        ends = ends._replace(q_gain=None, k_gain=None, rotations=None)
    return ends if normed else ends._replace(x_moments=None)


def _image_stride(ends: EpilogueTensors) -> int:
    per_image = ends.image_bias if ends.gate is None else ends.gate
    return 0 if per_image is None else int(per_image.stride(0))


def _product(tiling: TritonTiling, site: Site[Conv | Linear], ends: EpilogueTensors) -> Launch:
    op, p, tile, x = site.op, Product.of(site.op), tiling.tile, site["x"]
    by_image = op.out.moments == "channel" or _image_stride(ends) > 0 or ends.rotations is not None
    span = p.rows // op.out.images if by_image and tiling.parts == 1 else p.rows
    flat = p.channels if p.side == 3 and p.channels < 16 and not p.tail_channels else 0
    shallow = x.dtype == torch.float32 or p.channels < 32
    depth, stages = (16 << p.in_bytes, 3) if shallow else tile.pipeline(site.card, x.itemsize)
    main, down = 1 << tile.columns.bit_length() - 1, ceil_div(span, tile.rows)
    described = None if shallow else _described(tiling, site)
    x_entries = ceil_div(p.channels, MOMENT_RUN)
    return TritonLaunch(
        site.card, _matmul, (down * ceil_div(p.columns, tile.columns) * p.phases, p.rows // span, tiling.parts),
        *_operands(site, described, tile, main, depth), ends,
        span, ceil_div(down, ceil_div(span, _BAND)) if p.columns * p.phases > _BAND // 2 else 1,
        ceil_div(p.side**2 * ceil_div(max(p.channels, p.tail_channels), depth), tiling.parts), x_entries,
        (op.out.moments == "row") * ceil_div(p.columns, MOMENT_RUN),
        (op.out.moments == "channel") * (op.out.tokens // MOMENT_RUN),
        p.columns, p.channels, p.tail_channels, _image_stride(ends),
        p.height, p.width, p.out_height, p.out_width, p.stride, p.pad,
        float(op.norm_eps if ends.rotations is None else op.head_eps) if isinstance(op, Linear) else 0.0,
        SIDE=p.side, FLAT=flat, RAGGED=bool(p.channels % depth or p.tail_channels % depth), DESCRIBED=described,
        SUMS=tl.int32 if x.dtype == torch.int8 else tl.float32, ACTIVATION=p.activation, GATE=GATE_BLOCK * p.gated,
        HEADS=_heads(op), X_ENTRIES=0 if ends.x_moments is None else max(_MOST_ENTRIES, x_entries),
        EARLY=tile.rows * tile.columns <= 80 * 32 * tile.warps,
        BM=tile.rows, BN=main, REST=tile.columns - main, BK=depth, num_warps=tile.warps, num_stages=stages,
    )  # fmt: skip


def _described(tiling: TritonTiling, site: Site[Conv | Linear]) -> str | None:
    """What the card's copy engine fetches, if it has one. It cannot gather a tile's pixels from several lines."""
    p = Product.of(site.op)
    if not site.card.copies_tiles or any(n * site["x"].itemsize % 16 for n in (p.channels, p.tail_channels)):
        return None
    in_line = p.out_width % tiling.tile.rows == 0 and (p.stride, p.tail_channels, tiling.parts) == (1, 0, 1)
    return "inputs" if p.side == 1 or in_line else "weights"


def _operands(
    site: Site[Conv | Linear], described: str | None, tile: TritonTile, main: int, depth: int
) -> Iterator[object]:
    """x, tail, and the weights of a tile's two blocks."""
    for tensor in (site["x"], site.get("tail")):
        if tensor is None or described != "inputs":
            yield tensor
        elif isinstance(site.op, Conv):
            yield TensorDescriptor.from_tensor(tensor, [1, 1, tile.rows, depth])
        else:
            yield TensorDescriptor.from_tensor(tensor.flatten(0, -2), [tile.rows, depth])
    if not described:
        yield from (site["weight"], None)
        return
    for width in (main, tile.columns - main):
        yield TensorDescriptor.from_tensor(site["weight"].flatten(1), [width, depth]) if width else None
