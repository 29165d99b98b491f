"""What each op means. `evaluate` takes the op's operands and weights under their field names."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.graph import ops

Tensor = NDArray[Any]
_QUERY_BLOCK = 1024  # bounds the score matrix


def evaluate(op: ops.Op, given: Mapping[str, Tensor]) -> Tensor:
    match op:
        case ops.Conv():
            return _epilogue(_convolve(op, _prologue(op, given), given["weight"]), given)
        case ops.Linear():
            x = _prologue(op, given)
            return _epilogue(_product(x, given["weight"]), given, op.activation)
        case ops.GroupStats():
            return _group_affine(op, given).astype(np.float32)
        case ops.GroupNorm():
            out = _scale_and_shift(_joined(given), _group_affine(op, given)).astype(np.float32)
            return _activate(out, "silu") if op.silu else out
        case ops.LayerNorm():
            return _layer_norm(given["x"], given["gain"], given["bias"], op.eps)
        case ops.Attention():
            return _attend(op, given)
        case ops.Activate():
            return _activate(given["x"], op.activation)
        case ops.Rectify():
            return np.where(given["x"] > 0, given["x"], given["x"] * given.get("slopes", op.slope))
        case ops.AddScaled():
            return np.asarray(given["x"] + given["y"] * (op.scale * (given["gain"][0, 0] if op.gain else 1)))
        case ops.Add():
            return np.asarray(given["x"] + given["y"])
        case ops.AddImageBias():
            return _epilogue(given["x"], given)
        case ops.Concat():
            return _joined(given)
        case ops.Upsample():
            return _enlarge(given["x"], op.out.shape)
        case ops.Repeat():
            return given["x"].repeat(2, axis=0)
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
        x = _layer_norm(x, given["norm_gain"], given["norm_bias"], op.norm_eps)
    if op.affine:
        x = _scale_and_shift(x, given["affine"])
    return _activate(x, "silu") if op.silu else x


def _epilogue(x: Tensor, given: Mapping[str, Tensor], activation: ops.Activation | None = None) -> Tensor:
    if "bias" in given:
        x = x + given["bias"]
    if activation:
        x = _activate(x, activation)
    if "image_bias" in given:
        x = x + _per_image(given["image_bias"], x)
    return x + given["residual"] if "residual" in given else x


def _convolve(op: ops.Conv, x: Tensor, weight: Tensor) -> Tensor:
    if op.upsample:
        x = _enlarge(x, op.out.shape)
    x = np.pad(x, ((0, 0), (op.pad, 1), (op.pad, 1), (0, 0)))
    _, height, width, _ = op.out.shape
    out = np.zeros(op.out.shape, np.float32)
    for dy, dx in np.ndindex(3, 3):
        out += _product(x[:, dy :: op.stride, dx :: op.stride][:, :height, :width], weight[:, :, dy, dx])
    return out


def _layer_norm(x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    centred = x - x.mean(-1, keepdims=True)
    return np.asarray(centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + eps) * gain + bias)


def _group_affine(op: ops.GroupOp, given: Mapping[str, Tensor]) -> Tensor:
    x = _joined(given).astype(np.float64)
    images, channels = len(x), x.shape[-1]
    added = given.get("image_bias", np.zeros((images, channels)))
    grouped = (x + _per_image(added, x)).reshape(images, -1, op.groups, channels // op.groups)
    mean, variance = (stat(grouped, axis=(1, 3)).repeat(channels // op.groups, axis=1) for stat in (np.mean, np.var))
    scale = given["gain"] / np.sqrt(variance + op.eps)
    return np.stack([scale, given["bias"] + (added - mean) * scale], axis=1)


def _attend(op: ops.Attention, given: Mapping[str, Tensor]) -> Tensor:
    q, k, v = (given[name].reshape(op.q.images, -1, op.heads, op.head_size) for name in "qkv")
    out = np.empty(q.shape, np.float32)
    for image, head in np.ndindex(op.q.images, op.heads):
        for first in range(0, op.queries, _QUERY_BLOCK):
            block = slice(first, first + _QUERY_BLOCK)
            scores = q[image, block, head] @ k[image, :, head].T / math.sqrt(op.head_size)
            if op.causal:
                scores[~np.tri(len(scores), op.keys, first, dtype=bool)] = -np.inf
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            out[image, block, head] = shares @ v[image, :, head] / shares.sum(-1, keepdims=True)
    return out.reshape(op.out.shape)


def _activate(x: Tensor, activation: ops.Activation) -> Tensor:
    if activation == "geglu":
        value, gate = np.split(x, 2, axis=-1)
        return np.asarray(value * _activate(gate, "gelu"))
    if activation == "gelu":
        return np.asarray(x * (1 + _erf(x / math.sqrt(2))) / 2)
    slope = 1.702 if activation == "quick_gelu" else 1.0
    return np.asarray(x * (1 + np.tanh(slope * x / 2)) / 2)  # the logistic function, in a form that cannot overflow


def _erf(x: Tensor) -> Tensor:
    """The error function, which NumPy lacks. Abramowitz and Stegun's formula 7.1.26 is within 1.5e-7."""
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return np.asarray(np.sign(x) * (1 - series * np.exp(-x * x)))
