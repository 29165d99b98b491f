"""What each op means. `evaluate` takes the op's operands and weights under their field names."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.graph import ops
from impasto.graph.activations import Activation, Function
from impasto.graph.coverage import Coverage
from impasto.tensors.files.scaled import rotation

Tensor = NDArray[Any]
_QUERY_BLOCK = 1024  # bounds the score matrix

# Statistics come from the values themselves, so moments that they carry change nothing.
COVERAGE = Coverage(
    "The reference back end",
    {
        ops.Conv: "stride pad tail affine silu upsample image_bias residual band above moments",
        ops.Linear: "bias norm_gain norm_bias norm_eps tail affine silu activation gate residual moments "
        "skip glu q_gain k_gain head_eps rotations lead key_channels gain_offset",
        ops.GroupNorm: "tail image_bias silu moments",
        ops.GroupStats: "tail image_bias earlier running moments",
        ops.Norm: "heads rms gain bias scale shift gate residual moments",
        ops.Rope: "halves moments",
        ops.HadamardTransform: "",
        ops.Emphasis: "",
        ops.Attention: "causal key_heads scale bias cross eight_bit moments",
        ops.Pointwise: "tail upsample repeat activation slope slopes times scale shift y gate factor gain moments",
        ops.CopyTokens: "more first moments",
    },
)


def evaluate(op: ops.Op, given: Mapping[str, Tensor]) -> Tensor:
    COVERAGE.require(op)
    match op:
        case ops.Conv():
            return _epilogue(_convolve(op, _prologue(op, given), given["weight"]) + given["bias"], given)
        case ops.Linear():
            return _linear(op, given)
        case ops.GroupStats():
            return _group_affine(op, given).astype(np.float32)
        case ops.GroupNorm():
            out = _scale_and_shift(_joined(given), _group_affine(op, given)).astype(np.float32)
            return _activate(out, "silu") if op.silu else out
        case ops.Norm():
            heads = _normalised(_by_head(given["x"], op.head_size), op.eps, rms=op.rms)
            normed = (heads * given.get("gain", 1) + given.get("bias", 0)).reshape(op.out.shape)
            return _epilogue(_modulated(normed, given), given)
        case ops.Rope():
            table = given["rotations"].repeat(op.x.images // op.rotations.images, axis=0)
            return _rotated(_by_head(given["x"], op.head_size), table, halves=op.halves).reshape(op.out.shape)
        case ops.HadamardTransform():
            return np.asarray(given["x"].reshape(-1, op.size) @ rotation(op.size)).reshape(op.out.shape)
        case ops.Emphasis():
            means = given["x"].mean(-1, np.float64, keepdims=True)
            means -= means.min(pixels := tuple(range(1, means.ndim)), keepdims=True)
            return np.asarray(given["x"] * means / means.max(pixels, keepdims=True).clip(1e-30), np.float32)
        case ops.Attention():
            return _attend(op, given)
        case ops.Pointwise():
            return _pointwise(op, given)
        case ops.CopyTokens():
            parts = [given[field].reshape(op.out.images, -1, op.out.channels) for field in op.operands]
            return np.concatenate(parts, axis=1)[:, op.first : op.first + op.out.tokens].reshape(op.out.shape)
    raise NotImplementedError(type(op))


def _product(x: Tensor, weight: Tensor) -> Tensor:
    rows: Tensor = x.reshape(-1, x.shape[-1]) @ np.ascontiguousarray(weight).T
    return rows.reshape(*x.shape[:-1], -1)


def _per_image(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(len(values), *[1] * (like.ndim - 2), -1)


def _joined(given: Mapping[str, Tensor]) -> Tensor:
    return np.concatenate([given["x"], given["tail"]], axis=-1) if "tail" in given else given["x"]


def _scale_and_shift(x: Tensor, affine: Tensor) -> Tensor:
    return np.asarray(x * _per_image(affine[:, 0], x) + _per_image(affine[:, 1], x))


def _enlarge(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x.repeat(2, axis=1).repeat(2, axis=2)[:, : shape[1], : shape[2]]


def _prologue(op: ops.Conv | ops.Linear, given: Mapping[str, Tensor]) -> Tensor:
    x = _joined(given)
    if isinstance(op, ops.Linear) and op.norm_gain:
        x = _normalised(x, op.norm_eps) * given["norm_gain"] + given["norm_bias"]
    if op.affine:
        x = _scale_and_shift(x, given["affine"])
    return _activate(x, "silu") if op.silu else x


def _linear(op: ops.Linear, given: Mapping[str, Tensor]) -> Tensor:
    x = _product(_prologue(op, given)[:, op.skip :], given["weight"]) + given.get("bias", 0)
    if op.activation:
        times, x = np.split(x, 2, axis=-1) if op.glu else (1, x)
        x = times * _activate(x, op.activation)
    if op.rotations:
        table = given["rotations"][:, op.lead.tokens if op.lead else 0 : op.out.tokens]
        q, k, v = (_by_head(each, op.rotations.channels) for each in np.split(x, np.cumsum(op.head_channels), axis=-1))
        normed = (
            _normalised(q, op.head_eps, rms=True) * (given["q_gain"] + op.gain_offset),
            _normalised(k, op.head_eps, rms=True) * (given["k_gain"] + op.gain_offset),
        )
        x = np.concatenate([*(_rotated(each, table) for each in normed), v], axis=2).reshape(x.shape)
    x = _epilogue(x, given)
    return np.concatenate([given["lead"], x], axis=1) if op.lead else x


def _epilogue(x: Tensor, given: Mapping[str, Tensor]) -> Tensor:
    if "gate" in given:
        x = x * _per_image(given["gate"], x)
    if "image_bias" in given:
        x = x + _per_image(given["image_bias"], x)
    return x + given["residual"] if "residual" in given else x


def _convolve(op: ops.Conv, x: Tensor, weight: Tensor) -> Tensor:
    _, height, width, _ = op.out.shape
    if op.upsample:
        x = _enlarge(x, (len(x), 2 * x.shape[1] - height % 2, width))
    x = np.pad(x, ((0, 0), (op.pad, 1), (op.pad, 1), (0, 0)))[:, op.above :]
    out = np.zeros(op.out.shape, np.float32)
    for dy, dx in np.ndindex(3, 3):
        out += _product(x[:, dy :: op.stride, dx :: op.stride][:, :height, :width], weight[:, :, dy, dx])
    return out


def _pointwise(op: ops.Pointwise, given: Mapping[str, Tensor]) -> Tensor:
    x = _joined(given).repeat(1 + op.repeat, axis=0)
    if op.upsample:
        x = _enlarge(x, op.out.shape)
    if op.activation:
        x = _activate(x, op.activation)
    if op.slopes or op.slope is not None:
        x = np.where(x > 0, x, x * given.get("slopes", op.slope))
    x = _modulated(x * given.get("times", 1), given)
    if op.y:
        gate = _per_image(given["gate"], x) if op.gate else 1
        x = x + given["y"] * (gate * op.factor * (given["gain"][0, 0] if op.gain else 1))
    return x


def _modulated(x: Tensor, given: Mapping[str, Tensor]) -> Tensor:
    if "scale" in given:
        x = x * (1 + _per_image(given["scale"], x))
    return x + _per_image(given["shift"], x) if "shift" in given else x


def _by_head(x: Tensor, size: int) -> Tensor:
    """As [images, tokens, heads, size]."""
    return x.reshape(len(x), -1, x.shape[-1] // size, size)


def _normalised(x: Tensor, eps: float, *, rms: bool = False) -> Tensor:
    centred = x if rms else x - x.mean(-1, keepdims=True)
    return np.asarray(centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + eps))


def _rotated(x: Tensor, table: Tensor, *, halves: bool = False) -> Tensor:
    """x is `_by_head`."""
    half, cos, sin = x.shape[-1] // 2, table[:, :, None, 0::2], table[:, :, None, 1::2]
    a, b = (slice(half), slice(half, None)) if halves else (slice(0, None, 2), slice(1, None, 2))
    out = np.empty(x.shape, np.float32)
    out[..., a], out[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., a] * sin + x[..., b] * cos
    return out


def _group_affine(op: ops.GroupOp, given: Mapping[str, Tensor]) -> Tensor:
    x = _joined(given).astype(np.float64)
    images, channels = len(x), x.shape[-1]
    added = given.get("image_bias", np.zeros((images, channels)))
    grouped = (x + _per_image(added, x)).reshape(images, -1, op.groups, channels // op.groups)
    mean, variance = grouped.mean((1, 3)), grouped.var((1, 3))
    count = np.full_like(mean, grouped.shape[1])
    if "earlier" in given:
        counts, means, variances = np.stack([given["earlier"], np.stack([count, mean, variance], 1)]).transpose(
            2, 0, 1, 3
        )
        count, mean = counts.sum(0), np.average(means, 0, counts)
        variance = np.average(variances + (means - mean) ** 2, 0, counts)
    if isinstance(op, ops.GroupStats) and op.running:
        return np.stack([count, mean, variance], axis=1)
    mean, variance = (each.repeat(channels // op.groups, axis=1) for each in (mean, variance))
    scale = given["gain"] / np.sqrt(variance + op.eps)
    return np.stack([scale, given["bias"] + (added - mean) * scale], axis=1)


def _attend(op: ops.Attention, given: Mapping[str, Tensor]) -> Tensor:
    q, k, v = (_by_head(given[name], op.head_size) for name in "qkv")
    out = np.empty(q.shape, np.float32)
    for image, head in np.ndindex(op.q.images, op.heads):
        for first in range(0, op.queries, _QUERY_BLOCK):
            block = slice(first, first + _QUERY_BLOCK)
            scores = q[image, block, head] @ k[image, :, head // op.group].T / op.divisor
            if op.bias:
                table = given["bias"][image * op.bias.images // op.q.images]
                scores += np.broadcast_to(table, (op.heads, op.queries, op.keys))[head, block]
            if op.causal:
                scores[~np.tri(len(scores), op.keys, first, dtype=bool)] = -np.inf
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            out[image, block, head] = shares @ v[image, :, head // op.group] / shares.sum(-1, keepdims=True)
    return out.reshape(op.out.shape)


def _activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == "geglu":
        value, gate = np.split(x, 2, axis=-1)
        return np.asarray(value * _activate(gate, "gelu"))
    return _FUNCTIONS[activation](x)


_FUNCTIONS: dict[Function, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: x * _logistic(x),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "quick_gelu": lambda x: x * _logistic(1.702 * x),
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "tanh": np.tanh,
}


def _logistic(x: Tensor) -> Tensor:
    """In a form that cannot overflow."""
    return np.asarray((1 + np.tanh(x / 2)) / 2)


def _erf(x: Tensor) -> Tensor:
    """The error function, which NumPy lacks. Abramowitz and Stegun's formula 7.1.26 is within 1.5e-7."""
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return np.asarray(np.sign(x) * (1 - series * np.exp(-x * x)))
