"""What networks are written against. It names weights by their path and knows no device and no fusion."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

from impasto.graph import ops
from impasto.graph.activations import Activation, Function
from impasto.graph.graph import Graph
from impasto.graph.values import Rate, Value
from impasto.graph.weight import Weight


class Tap(NamedTuple):
    """A named point of a network, at which a conditioner may change the value that flows on."""

    name: str
    number: int  # which of the network's taps of that name; the builder's `path` may tell too
    near: tuple[Value, ...] = ()  # other values at that point, which a rewrite may read


# Gets a builder for the graph, the tap and its value. Returns the value to go on with: at other taps, the same one.
Rewrite = Callable[["Builder", Tap, Value], Value]


class Builder:
    def __init__(self, path: str = "", rewrites: Sequence[Rewrite] = ()) -> None:
        self.path, self._rewrites = path, rewrites
        self._ops: list[ops.Op] = []
        self._outputs: dict[str, Value] = {}

    def __truediv__(self, name: str) -> Builder:
        """A builder for the same graph whose weights lie under `name`."""
        below = copy(self)
        below.path = self._name(name)
        return below

    def input(self, name: str, *shape: int, rate: Rate = Rate.STEP) -> Value:
        return Value(name, shape, rate=rate)

    def gain(self, name: str) -> Value:
        """An input of one float32 number, for `add_scaled`."""
        return Value(name, (1, 1), "f32")

    def table(self, name: str, *shape: int, rate: Rate = Rate.STEP) -> Value:
        """An input that stays in float32 at every precision, for `rope` or as attention's bias."""
        return Value(name, shape, "f32", rate=rate)

    def tap(self, name: str, x: Value, number: int = 0, near: tuple[Value, ...] = ()) -> Value:
        for rewrite in self._rewrites:
            x = rewrite(self, Tap(name, number, near), x)
        return x

    def output(self, name: str, x: Value) -> None:
        """Give the graph another output, as a rewrite may."""
        self._outputs[name] = x

    def graph(self, **outputs: Value) -> Graph:
        whole = {name: self._whole(value) for name, value in (outputs | self._outputs).items()}
        return Graph((), whole).with_ops(self._ops)

    def conv(self, name: str, x: Value, channels: int, *, stride: int = 1, pad: int = 1) -> Value:
        """A 3x3 convolution with `pad` zeros above and to the left, and one below and to the right."""
        height, width = ((side + pad - 2) // stride + 1 for side in x.shape[1:3])
        out = self._value(name, (x.images, height, width, channels))
        weight, bias = self._weight(name, "weight", channels, x.channels, 3, 3), self._weight(name, "bias", channels)
        return self._emit(ops.Conv(out=out, x=x, weight=weight, bias=bias, stride=stride, pad=pad))

    def linear(self, name: str, x: Value, channels: int, *, bias: bool = True) -> Value:
        out = self._value(name, (*x.shape[:-1], channels))
        weight = self._weight(name, "weight", channels, x.channels)
        offset = self._weight(name, "bias", channels) if bias else None
        return self._emit(ops.Linear(out=out, x=x, weight=weight, bias=offset))

    def linears(self, x: Value, layers: Mapping[str, int]) -> Value:
        """The results of several layers without biases, side by side. `layers` has each one's channels."""
        weight = Weight.stack([self._weight(name, "weight", channels, x.channels) for name, channels in layers.items()])
        out = self._value(next(iter(layers)), (*x.shape[:-1], weight.shape[0]))
        return self._emit(ops.Linear(out=out, x=x, weight=weight))

    def learned_token(self, weight: str, counts: Value, channels: int) -> Value:
        """The vector of that name, times each token's entry of `counts`: [images, tokens, 1]."""
        out = self._value(weight, (*counts.shape[:-1], channels))
        return self._emit(ops.Linear(out=out, x=counts, weight=Weight((self._name(weight),), (channels, 1))))

    def group_norm(self, name: str, x: Value, groups: int, eps: float) -> Value:
        gain, bias = self._weight(name, "weight", x.channels), self._weight(name, "bias", x.channels)
        out = self._value(name, x.shape)
        return self._emit(ops.GroupNorm(out=out, x=x, gain=gain, bias=bias, groups=groups, eps=eps))

    def layer_norm(self, name: str, x: Value, eps: float = 1e-5) -> Value:
        gain, bias = self._weight(name, "weight", x.channels), self._weight(name, "bias", x.channels)
        return self._emit(ops.Norm(out=self._value(name, x.shape), x=x, gain=gain, bias=bias, eps=eps))

    def rms_norm(self, name: str, x: Value, eps: float = 1e-6, *, heads: int = 1) -> Value:
        """An RMS norm of each head. All heads share one gain."""
        assert x.channels % heads == 0, (x, heads)
        gain = self._weight(name, "weight", x.channels // heads)
        return self._emit(ops.Norm(out=self._value(name, x.shape), x=x, eps=eps, heads=heads, rms=True, gain=gain))

    def normalise(self, x: Value, eps: float = 1e-6, *, rms: bool = False, heads: int = 1) -> Value:
        """A layer norm or an RMS norm that has no weights."""
        return self._emit(ops.Norm(out=self._value("norm", x.shape), x=x, eps=eps, heads=heads, rms=rms))

    def rope(self, x: Value, rotations: Value, *, halves: bool = False) -> Value:
        """Rotate each head by a `table` of [tables, tokens, head size]: a cosine and a sine for each pair."""
        tables, tokens, size = rotations.shape
        assert (x.images % tables, x.tokens, x.channels % size, size % 2) == (0, tokens, 0, 0), (x, rotations)
        return self._emit(ops.Rope(out=Value(x.name, x.shape), x=x, rotations=rotations, halves=halves))

    def emphasis(self, x: Value) -> Value:
        return self._emit(ops.Emphasis(out=self._value("emphasis", x.shape), x=x))

    def attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        heads: int,
        *,
        causal: bool = False,
        cross: bool = False,
        scale: float | None = None,
        bias: Value | None = None,
    ) -> Value:
        """`heads` counts q's; k and v may have fewer. `bias` is a `table`: see the op for it and the other options."""
        group, rest = divmod(q.channels, k.channels)
        assert (rest, heads % group, q.channels % heads, k.shape, k.images) == (0, 0, 0, v.shape, q.images), (q, k, v)
        assert scale is None or scale > 0, scale
        if bias:
            tables, by_head, by_query, keys = bias.shape
            assert q.images % tables == 0 and by_head in (1, heads) and by_query in (1, q.tokens), (q, bias)
            assert keys == k.tokens, (k, bias)
        out, key_heads = self._value("attention", q.shape), heads // group if group > 1 else None
        op = ops.Attention(out=out, q=q, k=k, v=v, heads=heads, key_heads=key_heads)
        return self._emit(replace(op, causal=causal, cross=cross, scale=scale, bias=bias))

    def activate(self, x: Value, activation: Activation) -> Value:
        if activation == "geglu":
            value, gate = self.split(x, x.channels // 2, x.channels // 2)
            return self.gated(gate, "gelu", value)
        return self._emit(ops.Pointwise(out=Value(x.name, x.shape), x=x, activation=activation))

    def gated(self, x: Value, activation: Function, times: Value) -> Value:
        """activation(x) * times. With silu that is SwiGLU."""
        assert x.shape == times.shape, (x, times)
        return self._emit(ops.Pointwise(out=Value(x.name, x.shape), x=x, activation=activation, times=times))

    def sigmoid_gated(self, half_x: Value, half_times: Value) -> Value:
        """sigmoid(x) * times, by way of tanh, from half of each."""
        out = Value(half_x.name, half_x.shape)
        return self._emit(ops.Pointwise(out=out, x=half_x, activation="tanh", times=half_times, y=half_times))

    def multiply(self, x: Value, times: Value) -> Value:
        assert x.shape == times.shape, (x, times)
        return self._emit(ops.Pointwise(out=Value(x.name, x.shape), x=x, times=times))

    def silu(self, x: Value) -> Value:
        return self.activate(x, "silu")

    def rectify(self, x: Value, slope: float = 0.0) -> Value:
        return self._emit(ops.Pointwise(out=Value(x.name, x.shape), x=x, slope=slope))

    def prelu(self, name: str, x: Value) -> Value:
        slopes = self._weight(name, "weight", x.channels)
        return self._emit(ops.Pointwise(out=self._value(name, x.shape), x=x, slopes=slopes))

    def modulate(self, x: Value, scale: Value, shift: Value | None = None) -> Value:
        """x * (1 + scale) + shift, where both are [images, channels]."""
        assert scale.shape == (shift or scale).shape == (x.images, x.channels), (x, scale, shift)
        return self._emit(ops.Pointwise(out=Value(x.name, x.shape), x=x, scale=scale, shift=shift))

    def add_scaled(self, x: Value, y: Value, scale: float = 1.0, gain: Value | None = None) -> Value:
        assert x.shape == y.shape, (x, y)
        return self._emit(ops.Pointwise(out=Value(y.name, x.shape), x=x, y=y, factor=scale, gain=gain))

    def scaled(self, x: Value, factor: float) -> Value:
        """x * factor, which is exact for a power of two. It keeps values within float16's range."""
        return x if factor == 1 else self.add_scaled(x, x, factor - 1)

    def add_gated(self, x: Value, y: Value, gate: Value) -> Value:
        """x + y * gate, where the gate is [images, channels]."""
        assert (x.shape, gate.shape) == (y.shape, (x.images, x.channels)), (x, y, gate)
        return self._emit(ops.Pointwise(out=Value(y.name, x.shape), x=x, y=y, gate=gate))

    def add(self, x: Value, y: Value) -> Value:
        return self.add_scaled(x, y)

    def add_image_bias(self, x: Value, bias: Value) -> Value:
        assert bias.shape == (x.images, x.channels), (x, bias)
        return self._emit(ops.Pointwise(out=Value(x.name, x.shape), x=x, shift=bias))

    def concat(self, x: Value, tail: Value) -> Value:
        assert x.shape[:-1] == tail.shape[:-1], (x, tail)
        out = self._value("concat", (*x.shape[:-1], x.channels + tail.channels))
        return self._emit(ops.Pointwise(out=out, x=x, tail=tail))

    def split(self, x: Value, *channels: int) -> list[Value]:
        """Runs of x's channels, as views. They cost nothing where the op that reads them takes views."""
        assert sum(channels) == x.channels, (x, channels)
        return [x.view(end - count, count) for count, end in zip(channels, accumulate(channels), strict=True)]

    def join_tokens(self, x: Value, more: Value) -> Value:
        """[images, tokens, channels]: each image's tokens of x, then of `more`."""
        assert (x.images, x.channels) == (more.images, more.channels), (x, more)
        out = self._value("join", (x.images, x.tokens + more.tokens, x.channels))
        return self._emit(ops.CopyTokens(out=out, x=x, more=more))

    def slice_tokens(self, x: Value, first: int, count: int) -> Value:
        """[images, count, channels]: each image's tokens from `first` on."""
        assert 0 <= first < first + count <= x.tokens, (x, first, count)
        return self._emit(ops.CopyTokens(out=Value(x.name, (x.images, count, x.channels)), x=x, first=first))

    def token(self, x: Value, index: int) -> Value:
        """[images, channels]: one of each image's tokens, as a vector that can modulate."""
        assert 0 <= index < x.tokens, (x, index)
        return self._emit(ops.CopyTokens(out=Value(x.name, (x.images, x.channels)), x=x, first=index))

    def upsample(self, x: Value, height: int, width: int) -> Value:
        assert ((height + 1) // 2, (width + 1) // 2) == x.shape[1:3], (x, height, width)
        if (height, width) == x.shape[1:3]:  # one pixel; a kernel would be asked to enlarge it in place
            return x
        out = self._value("upsample", (x.images, height, width, x.channels))
        return self._emit(ops.Pointwise(out=out, x=x, upsample=True))

    def copy(self, x: Value) -> Value:
        """Linear layers that read the copy are not stacked with those that read x."""
        return self._emit(ops.Pointwise(out=Value(x.name, x.shape), x=x))

    def reshape(self, x: Value, *shape: int) -> Value:
        """A copy of x's elements in another shape. They must not come from `repeat` or the timestep alone."""
        assert math.prod(shape) == math.prod(x.shape), (x, shape)
        return self.copy(Value(x.name, shape, base=self._whole(x)))

    def repeat(self, x: Value) -> Value:
        x = self._whole(x)  # `delay_repeats` hands it to whatever reads the result
        return self._emit(ops.Pointwise(out=x.with_images(2 * x.images), x=x, repeat=True))

    def _name(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def _value(self, name: str, shape: tuple[int, ...]) -> Value:
        return Value(self._name(name), shape)

    def _weight(self, layer: str, kind: str, *shape: int) -> Weight:
        return Weight((f"{self._name(layer)}.{kind}",), shape)

    def _emit(self, op: ops.Op) -> Value:
        """Views are copied for the fields that cannot take them."""
        views = {field: value for field, value in op.operands.items() if value.base and field not in op.takes_views}
        copies: dict[str, Any] = {field: self._whole(view) for field, view in views.items()}
        self._ops.append(replace(op, **copies) if copies else op)
        return op.out

    def _whole(self, x: Value) -> Value:
        return self.copy(x) if x.base else x
