"""The op suite that every back end runs: seeded ops with awkward sizes and every mix of fused fields."""

import random
import zlib

import ml_dtypes
import numpy as np

from impasto.backends.reference.kernels import evaluate
from impasto.graph import ops
from impasto.graph.graph import Graph
from impasto.graph.values import Value
from impasto.graph.weight import Weight
from support.running import random_inputs, random_tensors, relative_error, run_graph

OP_LIMITS = {"f32": 2e-5, "f16": 1.5e-3, "bf16": 1.2e-2}
_NUMPY_TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
_SIDES = (1, 2, 3, 5, 8, 9, 13, 16, 21)
_ODD_WIDTHS = (3, 4, 7, 20, 33, 70)
_EVEN_WIDTHS = (8, 16, 40, 64, 96, 136)


def _weight(name, *shape):
    return Weight((name,), shape)


def _view(name, shape):
    return Value(name, (*shape[:-1], shape[-1] + 24)).view(8, shape[-1])


def _input_fields(rng, lead, widths, fuse):
    """x and the fused fields that Conv and Linear share, and the count of input channels."""
    fields = {"x": Value("x", (*lead, rng.choice(widths)))}
    if fuse("tail"):
        fields["tail"] = Value("tail", (*lead, rng.choice(widths)))
    channels = sum(value.channels for value in fields.values())
    if fuse("affine"):
        fields |= {"affine": Value("affine", (lead[0], 2, channels), float32=True), "silu": rng.random() < 0.7}
    return fields, channels


def _conv(rng, widths, fuse):
    images, height, width, outputs = rng.randint(1, 3), rng.choice(_SIDES), rng.choice(_SIDES), rng.choice(widths)
    fields, channels = _input_fields(rng, (images, height, width), widths, fuse)
    if min(height, width) > 1 and rng.random() < 0.25:
        pad = rng.randint(0, 1)
        fields |= {"stride": 2, "pad": pad}
        height, width = (height + pad - 2) // 2 + 1, (width + pad - 2) // 2 + 1
    elif fuse("upsample"):
        fields["upsample"] = True
        height, width = (2 * side - (rng.random() < 0.2) for side in (height, width))
    out = Value("out", (images, height, width, outputs))
    if fuse("image_bias"):
        fields["image_bias"] = _view("image_bias", (images, outputs))
    if fuse("residual"):
        fields["residual"] = Value("residual", out.shape)
    return ops.Conv(out=out, weight=_weight("w", outputs, channels, 3, 3), bias=_weight("bias", outputs), **fields)


def _linear(rng, widths, fuse):
    lead, outputs = (rng.randint(1, 3), *rng.choices(_SIDES, k=rng.randint(0, 2))), rng.choice(widths)
    fields, channels = _input_fields(rng, lead, widths, fuse)
    out = Value("out", (*lead, outputs))
    if fuse("activation"):
        fields["activation"] = rng.choice(("silu", "gelu", "quick_gelu", "geglu", "geglu"))
        outputs *= 2 if fields["activation"] == "geglu" else 1
    if fuse("residual"):
        fields["residual"] = Value("residual", out.shape)
    bias = _weight("bias", outputs) if rng.random() < 0.7 else None
    return ops.Linear(out=out, weight=_weight("w", outputs, channels), bias=bias, **fields)


def _group_norm(rng, widths, fuse):
    lead, groups = (rng.randint(1, 3), rng.choice(_SIDES), rng.choice(_SIDES[2:])), rng.choice((1, 3, 8, 32))
    channels = groups * rng.choice((2, 3, 4, 10))
    split = rng.choice([width for width in (1, *widths) if width < channels]) if fuse("tail") else channels
    fields = {"x": Value("x", (*lead, split)), "gain": _weight("gain", channels), "bias": _weight("bias", channels)}
    if split < channels:
        fields["tail"] = Value("tail", (*lead, channels - split))
    if fuse("image_bias"):
        fields["image_bias"] = _view("image_bias", (lead[0], channels))
    if fuse("stats"):
        return ops.GroupStats(out=Value("out", (lead[0], 2, channels), True), groups=groups, eps=1e-5, **fields)
    return ops.GroupNorm(out=Value("out", (*lead, channels)), groups=groups, eps=1e-5, silu=fuse("silu"), **fields)


def _layer_norm(rng, widths, fuse):
    x = Value("x", (rng.randint(1, 3), rng.choice(_SIDES), rng.choice((*widths, 320))))
    gain, bias = _weight("gain", x.channels), _weight("bias", x.channels)
    return ops.LayerNorm(out=Value("out", x.shape), x=x, gain=gain, bias=bias, eps=1e-5)


def _attention(rng, widths, fuse):
    images, heads, size = rng.randint(1, 2), rng.randint(1, 3), rng.choice((*widths[:4], 80, 160, 512))
    queries, causal = rng.choice((1, 5, 64, 77, 150, 300)), rng.random() < 0.2
    keys = queries if causal else rng.choice((1, 77, 154, 270, queries))
    q, k, v = (_view(name, (images, n, heads * size)) for name, n in zip("qkv", (queries, keys, keys), strict=True))
    return ops.Attention(out=Value("out", q.shape), q=q, k=k, v=v, heads=heads, causal=causal)


def _elementwise(rng, widths, fuse):
    images, height, width, channels = rng.randint(1, 3), rng.choice(_SIDES), rng.choice(_SIDES), rng.choice(widths)
    x, y, out = (Value(name, (images, height, width, channels)) for name in ("x", "y", "out"))
    wide = (images, height, width, 2 * channels)
    larger = (images, 2 * height - rng.randint(0, 1), 2 * width - rng.randint(0, 1), channels)
    return rng.choice(
        [
            ops.Activate(out=out, x=x, activation=rng.choice(("silu", "gelu", "quick_gelu"))),
            ops.Activate(out=out, x=Value("x", wide), activation="geglu"),
            ops.Add(out=out, x=x, y=y),
            ops.AddImageBias(out=out, x=x, image_bias=_view("image_bias", (images, channels))),
            ops.Concat(out=Value("out", wide), x=x, tail=y),
            ops.Upsample(out=Value("out", larger), x=x),
            ops.Repeat(out=out.with_images(2 * images), x=x),
        ]
    )


def _scaling(rng, widths, fuse):
    shape = (rng.randint(1, 3), rng.choice(_SIDES), rng.choice(_SIDES), rng.choice(widths))
    x, y, out = (Value(name, shape) for name in ("x", "y", "out"))
    return rng.choice(
        [
            ops.Rectify(out=out, x=x, slope=rng.choice((0.0, 0.2))),
            ops.Rectify(out=out, x=x, slopes=_weight("slopes", x.channels)),
            ops.AddScaled(out=out, x=x, y=y, scale=0.2),
            ops.AddScaled(out=out, x=x, y=y, scale=rng.choice((1.0, -0.5)), gain=Value("gain", (1, 1), float32=True)),
        ]
    )


KINDS = {
    "conv": _conv,
    "linear": _linear,
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "attention": _attention,
    "elementwise": _elementwise,
    "scaling": _scaling,
}


def random_op(kind, seed, backend, precision="f32"):
    """An op of this kind that the back end accepts. Even seeds have channel counts that are multiples of 8."""
    rng = random.Random(f"{kind} {seed}")
    while True:
        op = KINDS[kind](rng, _ODD_WIDTHS if seed % 2 else _EVEN_WIDTHS, lambda field: rng.random() < 0.4)
        if backend.accepts(op, precision):
            return op


def op_error(backend, op, kernel, precision, *, stored=np.float16, offset=0.0, scale=1.0):
    """The kernel's error against the reference, on inputs that the precision holds exactly.

    An operand that the op may overwrite is first made a temporary, so that the planner does run the op in place.
    """
    graph = Graph((op,), {"out": op.out})
    seed = zlib.crc32(repr(op.out.shape).encode())
    tensors, inputs = random_tensors(graph, seed, stored), random_inputs(graph, seed)
    exact = _NUMPY_TYPES[backend.storage(precision)]
    inputs = {name: (scale * array + offset).astype(exact).astype(np.float32) for name, array in inputs.items()}
    given = {field: inputs[v.name][..., v.start : v.start + v.channels] for field, v in op.operands.items()}
    given |= {field: tensors[weight.names[0]].read().astype(np.float32) for field, weight in op.weights.items()}
    want = evaluate(op, given)

    if (donor := op.operands.get(op.in_place or "")) and donor.shape == op.out.shape:
        source, zero, out = Value(donor.name, donor.shape), Value("zero", donor.shape), Value("copy", donor.shape)
        inputs["zero"] = np.zeros(donor.shape, np.float32)
        graph = Graph((ops.Add(out=donor, x=source, y=zero), op, ops.Add(out=out, x=op.out, y=zero)), {"out": out})

    def pick(other):
        return kernel if other is op else backend.kernels(other, precision)[0]

    return relative_error(run_graph(backend, graph, tensors, inputs, precision, passes=False, kernel=pick)["out"], want)
