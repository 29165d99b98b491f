"""What networks are written against. It names weights by their path and knows no device and no fusion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from impasto.graph import ops
from impasto.graph.graph import Graph
from impasto.graph.values import Rate, Value
from impasto.graph.weight import Weight


class Tap(NamedTuple):
    """A named point of a network, at which a conditioner may change the value that flows on."""

    name: str
    number: int  # among the network's taps of that name


# Gets a builder for the graph, the tap and its value. Returns the value to go on with: at other taps, the same one.
Rewrite = Callable[["Builder", Tap, Value], Value]


class Builder:
    def __init__(self, path: str = "", emitted: list[ops.Op] | None = None, rewrites: Sequence[Rewrite] = ()) -> None:
        self._path, self._rewrites = path, rewrites
        self._ops = [] if emitted is None else emitted

    def __truediv__(self, name: str) -> Builder:
        """A builder for the same graph whose weights lie under `name`."""
        return Builder(self._name(name), self._ops, self._rewrites)

    def input(self, name: str, *shape: int, rate: Rate = Rate.STEP) -> Value:
        return Value(name, shape, rate=rate)

    def gain(self, name: str) -> Value:
        """An input of one float32 number, for `add_scaled`."""
        return Value(name, (1, 1), float32=True)

    def tap(self, name: str, x: Value, number: int = 0) -> Value:
        for rewrite in self._rewrites:
            x = rewrite(self, Tap(name, number), x)
        return x

    def graph(self, **outputs: Value) -> Graph:
        return Graph((), outputs).with_ops(self._ops)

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

    def group_norm(self, name: str, x: Value, groups: int, eps: float) -> Value:
        gain, bias = self._weight(name, "weight", x.channels), self._weight(name, "bias", x.channels)
        out = self._value(name, x.shape)
        return self._emit(ops.GroupNorm(out=out, x=x, gain=gain, bias=bias, groups=groups, eps=eps))

    def layer_norm(self, name: str, x: Value, eps: float = 1e-5) -> Value:
        gain, bias = self._weight(name, "weight", x.channels), self._weight(name, "bias", x.channels)
        return self._emit(ops.LayerNorm(out=self._value(name, x.shape), x=x, gain=gain, bias=bias, eps=eps))

    def attention(self, q: Value, k: Value, v: Value, heads: int, *, causal: bool = False) -> Value:
        out = self._value("attention", q.shape)
        return self._emit(ops.Attention(out=out, q=q, k=k, v=v, heads=heads, causal=causal))

    def activate(self, x: Value, activation: ops.Activation) -> Value:
        channels = x.channels // 2 if activation == "geglu" else x.channels
        out = Value(x.name, (*x.shape[:-1], channels))
        return self._emit(ops.Activate(out=out, x=x, activation=activation))

    def silu(self, x: Value) -> Value:
        return self.activate(x, "silu")

    def rectify(self, x: Value, slope: float = 0.0) -> Value:
        return self._emit(ops.Rectify(out=Value(x.name, x.shape), x=x, slope=slope))

    def prelu(self, name: str, x: Value) -> Value:
        slopes = self._weight(name, "weight", x.channels)
        return self._emit(ops.Rectify(out=self._value(name, x.shape), x=x, slopes=slopes))

    def add_scaled(self, x: Value, y: Value, scale: float = 1.0, gain: Value | None = None) -> Value:
        assert x.shape == y.shape, (x, y)
        return self._emit(ops.AddScaled(out=Value(y.name, x.shape), x=x, y=y, scale=scale, gain=gain))

    def add(self, x: Value, y: Value) -> Value:
        assert x.shape == y.shape, (x, y)
        return self._emit(ops.Add(out=Value(y.name, x.shape), x=x, y=y))

    def add_image_bias(self, x: Value, bias: Value) -> Value:
        assert bias.shape == (x.images, x.channels), (x, bias)
        return self._emit(ops.AddImageBias(out=Value(x.name, x.shape), x=x, image_bias=bias))

    def concat(self, x: Value, tail: Value) -> Value:
        assert x.shape[:-1] == tail.shape[:-1], (x, tail)
        out = self._value("concat", (*x.shape[:-1], x.channels + tail.channels))
        return self._emit(ops.Concat(out=out, x=x, tail=tail))

    def upsample(self, x: Value, height: int, width: int) -> Value:
        assert ((height + 1) // 2, (width + 1) // 2) == x.shape[1:3], (x, height, width)
        return self._emit(ops.Upsample(out=self._value("upsample", (x.images, height, width, x.channels)), x=x))

    def repeat(self, x: Value) -> Value:
        return self._emit(ops.Repeat(out=x.with_images(2 * x.images), x=x))

    def _name(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name

    def _value(self, name: str, shape: tuple[int, ...]) -> Value:
        return Value(self._name(name), shape)

    def _weight(self, layer: str, kind: str, *shape: int) -> Weight:
        return Weight((f"{self._name(layer)}.{kind}",), shape)

    def _emit(self, op: ops.Op) -> Value:
        self._ops.append(op)
        return op.out
