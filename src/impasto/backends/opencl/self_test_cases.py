"""Small ops that use just the variants of one form, take each branch of them, and leave tiles partly empty."""

from collections.abc import Iterator

from impasto.backends.opencl.lowering import Form
from impasto.backends.opencl.packing import QUANTISED
from impasto.backends.opencl.tiles import Method
from impasto.graph import ops
from impasto.graph.values import Value
from impasto.graph.weight import Weight


def samples(form: Form) -> list[ops.Op]:
    # Winograd's kernels take any count of channels, so they get the harder one.
    odd = int(form.ragged or form.kernel.startswith("winograd"))
    makers = {"product": _products, "attention": _attention, "group norm": _group_norms, "layer norm": _layer_norms}
    return list(makers.get(form.kind, _copies)(form, odd))


def _weight(name: str, *shape: int) -> Weight:
    return Weight((name,), shape)


def _view(name: str, *shape: int) -> Value:
    return Value(name, (*shape[:-1], shape[-1] + 12)).view(4, shape[-1])


def _products(form: Form, odd: int) -> Iterator[ops.Op]:
    method = Method.named(form.kernel)
    inputs, few, outputs = *((64, 32) if form.stored in QUANTISED else (20 - odd, 4 - odd)), 12 - odd
    out = Value("out", (2, 5, 6, outputs))
    filters = {"weight": _weight("weight", outputs, inputs, 3, 3), "bias": _weight("bias", outputs)}
    yield ops.Conv(
        out=out,
        x=Value("x", (2, 3, 3, inputs - 8 - odd)),
        tail=Value("tail", (2, 3, 3, 8 + odd)),
        affine=Value("affine", (2, 2, inputs), float32=True),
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
    # One has a second tile of rows, and the other of columns.
    rows, columns = method.tile.tile_rows + 3, method.tile.tile_columns + 8 - 2 * odd
    x, out = Value("x", (1, rows, inputs)), Value("out", (1, rows, outputs))
    yield ops.Linear(out=out, x=x, weight=_weight("weight", outputs, inputs), activation="quick_gelu")
    x, out = Value("x", (3, inputs)), Value("out", (3, columns // 2))
    weight, bias = _weight("weight", columns, inputs), _weight("bias", columns)
    yield ops.Linear(out=out, x=x, weight=weight, bias=bias, activation="geglu")


def _attention(form: Form, odd: int) -> Iterator[ops.Op]:
    size = form.head or 44 - odd
    for images, heads, queries, keys, causal in ((2, 1, 3, 131, False), (1, 2, 19, 19, True)):
        q, k, v = (_view(name, images, n, heads * size) for name, n in (("q", queries), ("k", keys), ("v", keys)))
        if odd:
            q = Value("q", (*q.shape[:-1], q.channels + 4)).view(1, q.channels)
        yield ops.Attention(out=Value("out", q.shape), q=q, k=k, v=v, heads=heads, causal=causal)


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


def _layer_norms(form: Form, odd: int) -> Iterator[ops.Op]:
    x = Value("x", (2, 3, 72 - odd))
    gain, bias = _weight("gain", x.channels), _weight("bias", x.channels)
    yield ops.LayerNorm(out=Value("out", x.shape), x=x, gain=gain, bias=bias, eps=1e-5)


def _copies(form: Form, odd: int) -> Iterator[ops.Op]:
    channels = 12 - odd
    x, y, out = (Value(name, (2, 3, 5, channels)) for name in ("x", "y", "out"))
    yield ops.Activate(out=out, x=Value("x", (2, 3, 5, 2 * channels)), activation="geglu")
    yield ops.Activate(out=out, x=x, activation="gelu")
    yield ops.Rectify(out=out, x=x, slopes=_weight("slopes", channels))
    yield ops.AddScaled(out=out, x=x, y=y, scale=0.2, gain=Value("gain", (1, 1), float32=True))
    yield ops.Add(out=out, x=x, y=y)
    yield ops.AddImageBias(out=out, x=x, image_bias=_view("image_bias", 2, channels))
    yield ops.Concat(out=Value("out", (2, 3, 5, 2 * channels)), x=x, tail=y)
    yield ops.Upsample(out=Value("out", (2, 5, 10, channels)), x=x)
    yield ops.Repeat(out=out.with_images(4), x=x)
