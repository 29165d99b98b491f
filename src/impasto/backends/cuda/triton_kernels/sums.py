"""The loops that add up a tile of a product.

A tile is one block of columns and perhaps a second, REST wide: Triton's blocks are powers of two, and 128 + 32 divides
a UNet's widths. `sums` holds both. Each loop takes `share` steps of BK channels, after those of the parts before it.
"""

import triton
import triton.language as tl


@triton.jit
def _dot(a, b, sums):
    return tl.dot(a, b, sums, input_precision="ieee", out_dtype=sums.dtype)


@triton.jit
def _next(tap, chunk, chunks):
    return tl.where(chunk + 1 == chunks, tap + 1, tap), tl.where(chunk + 1 == chunks, 0, chunk + 1)


@triton.jit
def _weight_rows(weight, first, columns, stride, WIDTH: tl.constexpr, BK: tl.constexpr):
    return weight + tl.arange(0, BK)[:, None] + tl.minimum(first + tl.arange(0, WIDTH), columns - 1)[None, :] * stride


@triton.jit
def add_gathered(sums, x, weight, weight_rest, pixel, taps, first, columns, width, channels, start, depth, part, share,
                 SIDE: tl.constexpr, REST: tl.constexpr, BK: tl.constexpr, RAGGED: tl.constexpr,
                 DESCRIBED: tl.constexpr):  # fmt: skip
    """The SIDE x SIDE taps of one input. Bit t of `taps` says whether a row has tap t.

    A tap takes `depth` elements of a row of weights, and this input's are those from `start` on.
    """
    main, rest = sums
    BN: tl.constexpr = main.shape[1]
    lane, chunks = tl.arange(0, BK), tl.cdiv(channels, BK)
    x += pixel.to(tl.int64)[:, None] * channels + lane[None, :]
    if not DESCRIBED:
        weight_rest = _weight_rows(weight + start, first + BN, columns, SIDE * SIDE * depth, REST if REST else 1, BK)
        weight = _weight_rows(weight + start, first, columns, SIDE * SIDE * depth, BN, BK)
    tap, chunk = part * share // chunks, part * share % chunks
    for step in range(part * share, tl.minimum((part + 1) * share, SIDE * SIDE * chunks)):
        k = (step if SIDE == 1 else chunk) * BK
        real = k + lane < channels if RAGGED else tl.full((BK,), True, tl.int1)
        if SIDE == 1:
            a = tl.load(x + k, real[None, :], 0.0)
        else:
            inside = (taps & (1 << tap) != 0)[:, None] & real[None, :]
            a = tl.load(x + ((tap // SIDE * width + tap % SIDE) * channels + k), inside, 0.0)
            k += tap * depth
            tap, chunk = _next(tap, chunk, chunks)
        b = weight.load([first, start + k]).T if DESCRIBED else tl.load(weight + k, real[:, None], 0.0)
        if REST:
            if DESCRIBED:
                rest = _dot(a, weight_rest.load([first + BN, start + k]).T, rest)
            else:
                rest = _dot(a, tl.load(weight_rest + k, real[:, None], 0.0), rest)
        main = _dot(a, b, main)
    return main, rest


@triton.jit
def add_flat(sums, x, weight, pixel, taps, first, columns, width, CHANNELS: tl.constexpr, BK: tl.constexpr):
    """A 3x3 window of so few channels that taps have to share a step."""
    main, rest = sums
    weight += tl.minimum(first + tl.arange(0, main.shape[1]), columns - 1)[None, :] * (9 * CHANNELS)
    for step in tl.static_range((9 * CHANNELS + BK - 1) // BK):
        k = step * BK + tl.arange(0, BK)
        tap, real = (k // CHANNELS)[None, :], k < 9 * CHANNELS
        at = (pixel[:, None] + tap // 3 * width + tap % 3).to(tl.int64) * CHANNELS + (k % CHANNELS)[None, :]
        a = tl.load(x + at, real[None, :] & (taps[:, None] >> tap & 1 != 0), 0.0)
        main = _dot(a, tl.load(weight + k[:, None], real[:, None], 0.0), main)
    return main, rest


@triton.jit
def add_described(sums, x, weight, weight_rest, top, first, channels, start, part, share, REST: tl.constexpr,
                  BK: tl.constexpr):  # fmt: skip
    """One input of a linear layer, whose channels are the weights' from `start` on, through tensor descriptors."""
    main, rest = sums
    for step in range(part * share, tl.minimum((part + 1) * share, tl.cdiv(channels, BK))):
        a, b = x.load([top, step * BK]), weight.load([first, start + step * BK])
        if REST:
            rest = _dot(a, weight_rest.load([first + main.shape[1], start + step * BK]).T, rest)
        main = _dot(a, b.T, main)
    return main, rest


@triton.jit
def add_line(sums, x, weight, weight_rest, corner, first, channels, SIDE: tl.constexpr, REST: tl.constexpr,
             BK: tl.constexpr):  # fmt: skip
    """A convolution's tile that lies in one line of pixels, through tensor descriptors, which pad it with zeros."""
    main, rest = sums
    image, top, left = corner
    tap, chunk, chunks = 0, 0, tl.cdiv(channels, BK)
    for _ in range(SIDE * SIDE * chunks):
        a = x.load([image, top + tap // SIDE, left + tap % SIDE, chunk * BK]).reshape(main.shape[0], BK)
        k = tap * channels + chunk * BK
        b = weight.load([first, k])
        tap, chunk = _next(tap, chunk, chunks)
        if REST:
            rest = _dot(a, weight_rest.load([first + main.shape[1], k]).T, rest)
        main = _dot(a, b.T, main)
    return main, rest
