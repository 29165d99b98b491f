"""The ops that only move and add values, as one kernel. Few are left once a graph is fused."""

from collections.abc import Iterator

import triton
import triton.language as tl

from impasto.backends.cuda.kernel import Kernel, Launch, Site
from impasto.backends.cuda.triton_kernels.common import TritonLaunch, activate, await_inputs, load_joined
from impasto.graph import ops
from impasto.graph.values import Precision, ceil_div

_ROWS, _COLUMNS = 32, 64


@triton.jit(do_not_specialize=["rows", "pixels", "width", "in_pixels", "in_width"])
def _elementwise(x, tail, y, image_bias, gain, slopes, out, rows, pixels, width, in_pixels, in_width, bias_stride,
                 factor, SPLIT: tl.constexpr, CHANNELS: tl.constexpr, MOVE: tl.constexpr, ACTIVATION: tl.constexpr,
                 ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr):  # fmt: skip
    await_inputs(OVERLAP)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    image, pixel, mask = row // pixels, row % pixels, (row < rows) & (channel < CHANNELS)
    source = row
    if MOVE == "Repeat":
        source = image // 2 * pixels + pixel
    elif MOVE == "Upsample":
        source = image * in_pixels + pixel // width // 2 * in_width + pixel % width // 2
    source, at = source.to(tl.int64), row.to(tl.int64) * CHANNELS + channel
    if ACTIVATION == "geglu":
        gate = tl.load(x + (2 * source + 1) * CHANNELS + channel, mask, 0.0).to(tl.float32)
        values = tl.load(x + 2 * source * CHANNELS + channel, mask, 0.0).to(tl.float32) * activate(gate, "gelu")
    else:
        values = activate(load_joined(x, tail, source, channel, mask, SPLIT, CHANNELS), ACTIVATION)
    if slopes is not None:
        values = tl.where(values > 0, values, values * tl.load(slopes + channel, channel < CHANNELS, 0.0))
    elif MOVE == "Rectify":
        values = tl.where(values > 0, values, values * factor)
    if gain is not None:
        factor *= tl.load(gain)
    if y is not None:
        values += tl.load(y + at, mask, 0.0).to(tl.float32) * factor
    if image_bias is not None:
        values += tl.load(image_bias + image * bias_stride + channel, mask, 0.0)
    tl.store(out + at, values, mask)


def kernels(op: ops.Op, precision: Precision) -> list[Kernel]:
    return [Kernel("triton", launches)]


def launches(site: Site[ops.Op]) -> Iterator[Launch]:
    op, image_bias = site.op, site.get("image_bias")
    x, out = op.operands["x"], op.out
    yield TritonLaunch(
        site.card, _elementwise, (ceil_div(out.rows, _ROWS), ceil_div(out.channels, _COLUMNS)),
        *map(site.get, ("x", "tail", "y", "image_bias", "gain", "slopes", "out")),
        out.rows, out.rows // out.images, out.shape[-2], x.rows // x.images, x.shape[-2],
        0 if image_bias is None else image_bias.stride(0),
        float(op.slope if isinstance(op, ops.Rectify) else op.scale if isinstance(op, ops.AddScaled) else 1),
        SPLIT=x.channels, CHANNELS=out.channels, MOVE=type(op).__name__,
        ACTIVATION=op.activation if isinstance(op, ops.Activate) else None, ROWS=_ROWS, COLUMNS=_COLUMNS,
    )  # fmt: skip
