"""Small ops that use just the variants of one form, take each branch of them, and leave tiles partly empty."""

from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from impasto.backends.opencl.lowering import Form
from impasto.backends.opencl.tiles import Method
from impasto.graph import ops
from impasto.graph.activations import Function
from impasto.graph.values import Value
from impasto.graph.weight import BLOCK_LAYOUTS, BlockType, Weight


def samples(form: Form) -> list[ops.Op]:
    # Winograd's kernels take any count of channels, so they get the harder one.
    odd = int(form.ragged or form.kernel.startswith("winograd"))
    makers = {"product": _products, "attention": _attention, "group norm": _group_norms, "norm": _norms}
    makers |= {"rope": _ropes, "hadamard": _hadamards, "pointwise": _pointwise, "copy tokens": _token_copies}
    makers |= {"emphasis": _emphases}
    return list(makers[form.kind](form, odd))


def _weight(name: str, *shape: int) -> Weight:
    return Weight((name,), shape)


def _view(name: str, *shape: int) -> Value:
    return Value(name, (*shape[:-1], shape[-1] + 12)).view(4, shape[-1])


def _products(form: Form, odd: int) -> Iterator[ops.Op]:
    method, layout = Method.named(form.kernel), BLOCK_LAYOUTS.get(form.stored)
    inputs, few, outputs = *((2 * layout.inputs, layout.inputs) if layout else (20 - odd, 4 - odd)), 12 - odd
    if not layout or form.stored in get_args(BlockType):  # the other formats hold only matrices
        yield from _convolutions(method, inputs, few, outputs, odd)
    if not method.side:
        yield from _linears(method, inputs, outputs, odd)


def _convolutions(method: Method, inputs: int, few: int, outputs: int, odd: int) -> Iterator[ops.Op]:
    out = Value("out", (2, 5, 6, outputs))
    filters = {"weight": _weight("weight", outputs, inputs, 3, 3), "bias": _weight("bias", outputs)}
    yield ops.Conv(
        out=out,
        x=Value("x", (2, 3, 3, inputs - 8 - odd)),
        tail=Value("tail", (2, 3, 3, 8 + odd)),
        affine=Value("affine", (2, 2, inputs), "f32"),
        silu=True,
        upsample=True,
        image_bias=_view("image_bias", 2, outputs),
        residual=Value("residual", out.shape),
        weight=filters["weight"],
        bias=filters["bias"],
    )
    if method.side:
        return
    x, out = Value("x", (1, 5, 6, few)), Value("out", (1, 2, 3, outputs))
    yield ops.Conv(out=out, x=x, stride=2, pad=0, weight=_weight("weight", outputs, few, 3, 3), bias=filters["bias"])


def _linears(method: Method, inputs: int, outputs: int, odd: int) -> Iterator[ops.Op]:
    """One has a second tile of rows, and the other of columns."""
    rows, columns = method.tile.tile_rows + 3, method.tile.tile_columns + 8 - 2 * odd
    x, out = Value("x", (1, rows, inputs)), Value("out", (1, rows, outputs))
    gate = _view("gate", 1, outputs)
    yield ops.Linear(out=out, x=x, weight=_weight("weight", outputs, inputs), activation="quick_gelu", gate=gate)
    x, out = Value("x", (3, inputs)), Value("out", (3, columns // 2))
    weight, bias = _weight("weight", columns, inputs), _weight("bias", columns)
    yield ops.Linear(out=out, x=x, weight=weight, bias=bias, activation="geglu")


def _attention(form: Form, odd: int) -> Iterator[ops.Op]:
    size = form.head or 44 - odd
    for images, heads, queries, keys, causal in ((2, 1, 3, 131, False), (1, 2, 19, 19, True)):
        q, k, v = _view("q", images, queries, heads * size), *(_view(name, images, keys, size) for name in "kv")
        if odd:
            q = Value("q", (*q.shape[:-1], q.channels + 4)).view(1, q.channels)
        biased = form.biased or (causal and not form.head)  # the plain kernel decides at run time
        bias = Value("bias", (1, heads, queries, keys), "f32") if biased else None
        yield ops.Attention(
            out=Value("out", q.shape), q=q, k=k, v=v, heads=heads, key_heads=1, causal=causal, bias=bias
        )


def _group_norms(form: Form, odd: int) -> Iterator[ops.Op]:
    yield ops.GroupNorm(
        out=Value("out", (2, 7, 5, 24)),
        x=Value("x", (2, 7, 5, 16 - odd)),
        tail=Value("tail", (2, 7, 5, 8 + odd)),
        image_bias=_view("image_bias", 2, 24),
        gain=_weight("gain", 24),
        bias=_weight("bias", 24),
        groups=4,
        eps=1e-5,
        silu=True,
    )


def _norms(form: Form, odd: int) -> Iterator[ops.Op]:
    size = 72 - odd
    x, gain, bias = Value("x", (2, 3, size)), _weight("gain", size), _weight("bias", size)
    yield ops.Norm(out=Value("out", x.shape), x=x, gain=gain, bias=bias, eps=1e-5)
    x, scale, shift = _view("x", 2, 3, 2 * size), _view("scale", 2, 2 * size), _view("shift", 2, 2 * size)
    yield ops.Norm(out=Value("out", x.shape), x=x, eps=1e-5, heads=2, rms=True, scale=scale, shift=shift)


def _ropes(form: Form, odd: int) -> Iterator[ops.Op]:
    x, rotations = _view("x", 4, 3, 12), Value("rotations", (2, 3, 6), "f32")
    for halves in (False, True):
        yield ops.Rope(out=Value("out", x.shape), x=x, rotations=rotations, halves=halves)


def _hadamards(form: Form, odd: int) -> Iterator[ops.Op]:
    for size in (16, 64, 256):
        yield ops.HadamardTransform(out=Value("out", (3, 3 * size)), x=Value("x", (3, 3 * size)), size=size)


def _emphases(form: Form, odd: int) -> Iterator[ops.Op]:
    shape = (2, 7, 11, 72 - odd)
    yield ops.Emphasis(out=Value("out", shape), x=Value("x", shape))


def _pointwise(form: Form, odd: int) -> Iterator[ops.Op]:
    channels = 12 - odd
    x, y = (_view(name, 2, 3, 5, channels) for name in "xy")
    scale, shift, gate = (_view(name, 2, channels) for name in ("scale", "shift", "gate"))
    copy = ops.Pointwise(out=Value("out", x.shape), x=x)
    yield from (replace(copy, activation=name, times=y) for name in get_args(Function))
    yield replace(copy, slopes=_weight("slopes", channels), y=y)
    yield replace(copy, scale=scale, shift=shift, y=y, gate=gate, factor=0.2, gain=Value("gain", (1, 1), "f32"))
    yield replace(copy, out=Value("out", (4, 5, 10, 2 * channels)), tail=y, upsample=True, repeat=True, slope=0.2)


def _token_copies(form: Form, odd: int) -> Iterator[ops.Op]:
    x, more = _view("x", 2, 5, 12 - odd), _view("more", 2, 4, 12 - odd)
    yield ops.CopyTokens(out=Value("out", (2, 6, x.channels)), x=x, more=more, first=2)
