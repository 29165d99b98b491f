"""The Pointwise op. Few are left once a graph is fused."""

from collections.abc import Iterator

import triton
import triton.language as tl

from impasto.backends.cuda.kernel import Kernel, Launch, Site, row_stride
from impasto.backends.cuda.triton_kernels.common import TritonLaunch, activate, await_inputs, load_rows, modulate
from impasto.graph.ops import Pointwise
from impasto.graph.values import ceil_div

_ROWS, _COLUMNS = 32, 64
_VIEWS = ("x", "tail", "times", "scale", "shift", "y", "gate")


@triton.jit(do_not_specialize=["rows", "pixels", "width", "in_pixels", "in_width"])
def _pointwise(x, tail, times, scale, shift, y, gate, gain, slopes, out, rows, pixels, width, in_pixels, in_width,
               slope, factor, X_STRIDE: tl.constexpr, TAIL_STRIDE: tl.constexpr, TIMES_STRIDE: tl.constexpr,
               SCALE_STRIDE: tl.constexpr, SHIFT_STRIDE: tl.constexpr, Y_STRIDE: tl.constexpr,
               GATE_STRIDE: tl.constexpr, SPLIT: tl.constexpr, CHANNELS: tl.constexpr, UPSAMPLE: tl.constexpr,
               REPEAT: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
               OVERLAP: tl.constexpr):  # fmt: skip
    await_inputs(OVERLAP)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    image, pixel, mask = row // pixels, row % pixels, (row < rows) & (channel < CHANNELS)
    source = row
    if UPSAMPLE:
        pixel = pixel // width // 2 * in_width + pixel % width // 2
    if UPSAMPLE or REPEAT:
        source = (image // 2 if REPEAT else image) * in_pixels + pixel
    source, row = source.to(tl.int64), row.to(tl.int64)

    values = load_rows(x, source, X_STRIDE, channel, mask & (channel < SPLIT))
    if tail is not None:
        others = load_rows(tail, source, TAIL_STRIDE, channel - SPLIT, mask & (channel >= SPLIT))
        values = tl.where(channel < SPLIT, values, others)
    values = activate(values, ACTIVATION)
    if slopes is not None:
        values = tl.where(values > 0, values, values * tl.load(slopes + channel, channel < CHANNELS, 0.0))
    elif slope is not None:
        values = tl.where(values > 0, values, values * slope)
    if times is not None:
        values *= load_rows(times, row, TIMES_STRIDE, channel, mask)
    values = modulate(values, scale, shift, image, channel, mask, SCALE_STRIDE, SHIFT_STRIDE)
    if gain is not None:
        factor *= tl.load(gain)
    if y is not None:
        added = load_rows(y, row, Y_STRIDE, channel, mask)
        if gate is not None:
            added *= load_rows(gate, image, GATE_STRIDE, channel, mask)
        values += added * factor
    tl.store(out + row * CHANNELS + channel, values, mask)


def _launches(site: Site[Pointwise]) -> Iterator[Launch]:
    op, x, out = site.op, site.op.x, site.op.out
    yield TritonLaunch(
        site.card, _pointwise, (ceil_div(out.rows, _ROWS), ceil_div(out.channels, _COLUMNS)),
        *map(site.get, (*_VIEWS, "gain", "slopes", "out")),
        out.rows, out.tokens, out.shape[-2], x.tokens, x.shape[-2],
        None if op.slope is None else float(op.slope), float(op.factor),
        **{f"{field.upper()}_STRIDE": row_stride(site.get(field)) for field in _VIEWS},
        SPLIT=x.channels, CHANNELS=out.channels, UPSAMPLE=op.upsample, REPEAT=op.repeat, ACTIVATION=op.activation,
        ROWS=_ROWS, COLUMNS=_COLUMNS,
    )  # fmt: skip


KERNEL = Kernel("triton", _launches)
