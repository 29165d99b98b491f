"""The op suite that every back end runs: seeded ops with awkward sizes and every mix of fused fields."""

import random
import zlib
from typing import get_args

import ml_dtypes
import numpy as np

from impasto.backends.reference.kernels import evaluate
from impasto.graph import ops
from impasto.graph.activations import Activation, Function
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


def _maybe_view(rng, name, shape):
    return _view(name, shape) if rng.random() < 0.5 else Value(name, shape)


def _per_image(names, fuse, like):
    return {name: _view(name, (like.images, like.channels)) for name in names if fuse(name)}


def _input_fields(rng, lead, widths, fuse):
    """x and the fused fields that Conv and Linear share, and the count of input channels."""
    fields = {"x": Value("x", (*lead, rng.choice(widths)))}
    if fuse("tail"):
        fields["tail"] = Value("tail", (*lead, rng.choice(widths)))
    channels = sum(value.channels for value in fields.values())
    if fuse("affine"):
        fields |= {"affine": Value("affine", (lead[0], 2, channels), "f32"), "silu": rng.random() < 0.7}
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
        fields["activation"] = rng.choice((*get_args(Activation), "geglu"))
        outputs *= 2 if fields["activation"] == "geglu" else 1
    if fuse("gate"):
        fields["gate"] = _view("gate", (out.images, out.channels))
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
        return ops.GroupStats(out=Value("out", (lead[0], 2, channels), "f32"), groups=groups, eps=1e-5, **fields)
    return ops.GroupNorm(out=Value("out", (*lead, channels)), groups=groups, eps=1e-5, silu=fuse("silu"), **fields)


def _norm(rng, widths, fuse):
    lead, size = (rng.randint(1, 3), rng.choice(_SIDES)), rng.choice((*widths, 320))
    if fuse("layer norm"):
        x, weights = Value("x", (*lead, size)), {name: _weight(name, size) for name in ("gain", "bias")}
        return ops.Norm(out=Value("out", x.shape), x=x, eps=1e-5, **weights)
    heads = rng.choice((1, 1, 3))
    x, weights = (
        _maybe_view(rng, "x", (*lead, heads * size)),
        {n: _weight(n, size) for n in ("gain", "bias") if fuse(n)},
    )
    modulation = _per_image(("scale", "shift"), fuse, x)
    return ops.Norm(out=Value("out", x.shape), x=x, eps=1e-5, heads=heads, rms=fuse("rms"), **weights, **modulation)


def _rope(rng, widths, fuse):
    tables, tokens, size = rng.randint(1, 2), rng.choice((*_SIDES, 70)), 2 * rng.choice(widths)
    x = _maybe_view(rng, "x", (tables * rng.randint(1, 2), tokens, rng.randint(1, 3) * size))
    rotations = Value("rotations", (tables, tokens, size), "f32")
    return ops.Rope(out=Value("out", x.shape), x=x, rotations=rotations, halves=fuse("halves"))


def _emphasis(rng, widths, fuse):
    shape = (rng.randint(1, 3), rng.choice(_SIDES), rng.choice(_SIDES[2:]), rng.choice((*widths, 320)))
    return ops.Emphasis(out=Value("out", shape), x=Value("x", shape))


def _attention(rng, widths, fuse):
    images, heads, size = rng.randint(1, 2), rng.randint(1, 3), rng.choice((*widths[:4], 80, 160, 512))
    queries, causal = rng.choice((1, 5, 64, 77, 150, 300)), rng.random() < 0.2
    keys = queries if causal else rng.choice((1, 77, 154, 270, queries))
    fields = {"heads": heads, "causal": causal, "cross": keys != queries and rng.random() < 0.7}
    if size < 80 and fuse("key_heads"):
        fields |= {"heads": 2 * heads, "key_heads": heads}
    if fuse("scale"):
        fields["scale"] = rng.choice((0.5, 1.25)) / size**0.5
    if fuse("bias"):
        shape = (*(rng.choice((1, n, n)) for n in (images, fields["heads"], queries)), keys)
        fields["bias"] = Value("bias", shape, "f32")
    q, k, v = (
        _view("q", (images, queries, fields["heads"] * size)),
        *(_view(n, (images, keys, heads * size)) for n in "kv"),
    )
    return ops.Attention(out=Value("out", q.shape), q=q, k=k, v=v, **fields)


def _pointwise(rng, widths, fuse):
    """Half of them have few fields, as networks' own do."""
    share = rng.choice((0.15, 0.5))

    def has(field):
        return rng.random() < share

    images, height, width = lead = rng.randint(1, 3), rng.choice(_SIDES), rng.choice(_SIDES)
    fields = {
        name: _maybe_view(rng, name, (*lead, rng.choice(widths))) for name in ("x", "tail") if name == "x" or has(name)
    }
    channels, upsample, repeat = sum(value.channels for value in fields.values()), has("upsample"), has("repeat")
    sides = (2 * side - rng.randint(0, 1) if upsample else side for side in (height, width))
    out = Value("out", (images << repeat, *sides, channels))
    fields |= {name: _maybe_view(rng, name, out.shape) for name in ("times", "y") if has(name)}
    fields |= _per_image(("scale", "shift", *["gate"] * ("y" in fields)), has, out)
    if fuse("activation"):
        fields["activation"] = rng.choice(get_args(Function))
    if has("rectify"):
        fields |= rng.choice(({"slope": 0.0}, {"slope": 0.2}, {"slopes": _weight("slopes", channels)}))
    if "y" in fields:
        fields |= {
            "factor": rng.choice((1.0, 0.2, -0.5)),
            "gain": Value("gain", (1, 1), "f32") if fuse("gain") else None,
        }
    return ops.Pointwise(out=out, upsample=upsample, repeat=repeat, **fields)


def _copy_tokens(rng, widths, fuse):
    images, channels = rng.randint(1, 3), rng.choice(widths)
    names = ("x", "more")[: rng.choice((1, 2, 2))]
    fields = {name: _maybe_view(rng, name, (images, rng.choice((*_SIDES, 70)), channels)) for name in names}
    tokens = sum(value.tokens for value in fields.values())
    first = rng.randrange(tokens) if fuse("first") else 0
    count = rng.randint(1, tokens - first) if fuse("count") else tokens - first
    return ops.CopyTokens(out=Value("out", (images, count, channels)), first=first, **fields)


KINDS = {
    "conv": _conv,
    "linear": _linear,
    "group_norm": _group_norm,
    "norm": _norm,
    "rope": _rope,
    "emphasis": _emphasis,
    "attention": _attention,
    "pointwise": _pointwise,
    "copy_tokens": _copy_tokens,
}


def random_op(kind, seed, backend, precision="f32"):
    """An op of this kind that the back end accepts. Even seeds have channel counts that are multiples of 8."""
    rng = random.Random(f"{kind} {seed}")
    while True:
        op = KINDS[kind](rng, _ODD_WIDTHS if seed % 2 else _EVEN_WIDTHS, lambda field: rng.random() < 0.4)
        if backend.accepts(op, precision):
            return op


def traits(op):
    """What an op asks of a kernel: its class, and with that its optional fields, its activation and its views."""
    views = (f"view {field}" for field, value in op.operands.items() if value.base)
    return {(type(op), trait) for trait in (None, *op.options, *views, getattr(op, "activation", None))}


def covering_ops(kind, backend, precision="f32", seeds=range(100), wanted=lambda op: True):
    """A few small ops that between them have every trait of the seeds' ops, for back ends that are slow to test."""
    drawn = [op for seed in seeds if wanted(op := random_op(kind, seed, backend, precision))]
    drawn = sorted((op for op in drawn if op.out.images > 1 and op.out.tokens > 1), key=lambda op: op.flops)
    left, chosen = set().union(*map(traits, drawn)), []
    while left:
        chosen.append(max(drawn, key=lambda op: len(traits(op) & left)))
        left -= traits(chosen[-1])
    return chosen


def _mask(bias, causal):
    """Hides a third of the keys. Every other row loses most of its first keys too, as under padding on the left."""
    rows = bias.reshape(-1, bias.shape[-1])
    rows[:, 1:-1][np.random.default_rng(0).random(rows[:, 1:-1].shape) < 1 / 3] = -np.inf
    if not causal:
        rows[::2, : rows.shape[1] * 3 // 4] = -np.inf


def op_arrays(op, storage="f32", *, stored=np.float16, offset=0.0, scale=1.0):
    """Seeded weights, inputs that `storage` holds exactly, and both under the op's field names."""
    graph = Graph((op,), {"out": op.out})
    seed = zlib.crc32(repr(op.out.shape).encode())
    tensors, inputs = random_tensors(graph, seed, stored), random_inputs(graph, seed)
    exact = _NUMPY_TYPES[storage]
    inputs = {name: (scale * array + offset).astype(exact).astype(np.float32) for name, array in inputs.items()}
    if isinstance(op, ops.Attention) and op.bias:
        _mask(inputs[op.bias.name], op.causal)
    given = {field: inputs[v.name][..., v.start : v.start + v.channels] for field, v in op.operands.items()}
    given |= {field: tensors[weight.names[0]].read().astype(np.float32) for field, weight in op.weights.items()}
    return tensors, inputs, given


def op_error(backend, op, kernel, precision, **options):
    """The kernel's error against the reference, on inputs that the precision holds exactly.

    An operand that the op may overwrite is first made a temporary, so that the planner does run the op in place.
    """
    graph = Graph((op,), {"out": op.out})
    tensors, inputs, given = op_arrays(op, backend.storage(precision), **options)
    want = evaluate(op, given)

    if (donor := op.operands.get(op.in_place or "")) and donor.shape == op.out.shape and not donor.base:
        source, zero, out = Value(donor.name, donor.shape), Value("zero", donor.shape), Value("copy", donor.shape)
        inputs["zero"] = np.zeros(donor.shape, np.float32)
        graph = Graph(
            (ops.Pointwise(out=donor, x=source, y=zero), op, ops.Pointwise(out=out, x=op.out, y=zero)), {"out": out}
        )

    def pick(other):
        return kernel if other is op else backend.kernels(other, precision)[0]

    return relative_error(run_graph(backend, graph, tensors, inputs, precision, passes=False, kernel=pick)["out"], want)


def transformer_ops(images, tokens, width, head_size):
    """One op for each fusion that only the passes make of a transformer's blocks. `width` is a multiple of the head."""
    x, out, gate = (
        Value("x", (images, tokens, width)),
        Value("out", (images, tokens, width)),
        _view("gate", (images, width)),
    )
    added = {"gate": gate, "residual": Value("residual", out.shape)}

    def linear(outputs, x=x, out=out, **fields):
        return ops.Linear(out=out, x=x, weight=_weight("w", outputs, width), bias=_weight("bias", outputs), **fields)

    heads = {name: _weight(name, head_size) for name in ("q_gain", "k_gain")} | {"head_eps": 0.1}
    heads["rotations"] = Value("rotations", (1, tokens + 9, head_size), "f32")
    fewer = {"key_channels": width, "gain_offset": True}
    lead, joined = Value("lead", (images, 7, 3 * width)), Value("out", (images, 7 + tokens, 3 * width))
    return {
        "swiglu": linear(2 * width, activation="silu", glu=True),
        "gated tanh gelu": linear(2 * width, activation="gelu_tanh", glu=True),
        "rotations": linear(3 * width, out=Value("out", (images, tokens, 3 * width)), **heads),
        "fewer keys": linear(4 * width, out=Value("out", (images, tokens, 4 * width)), **fewer, **heads),
        "gelu": linear(width, activation="gelu"),
        "lead": linear(3 * width, out=joined, lead=lead, **heads),
        "skip": linear(width, x=Value("x", (images, 3 + tokens, width)), skip=3, **added),
        "sum": linear(width, residual=added["residual"]),
        "norm": ops.Norm(out=out, x=x, eps=1e-5, rms=True, gain=_weight("gain", width), **added),
    }
