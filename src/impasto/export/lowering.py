"""From a graph, as the builder made it, to ONNX nodes that work at every batch, size and prompt length.

Only counts of channels are taken from the graph; every other length is read at run time. ONNX convolves
[images, channels, height, width], here called planes, and multiplies [images, tokens, channels], called rows. A value
stays in the form that made it until a reader needs the other.
"""

import math
from collections.abc import Mapping

import numpy as np

from impasto.export.onnx_graph import FLOAT32, OnnxGraph
from impasto.graph import ops
from impasto.graph.activations import Function
from impasto.graph.coverage import Coverage
from impasto.graph.graph import Graph
from impasto.graph.values import Value
from impasto.graph.weight import Weight

COVERAGE = Coverage(
    "The ONNX export",
    {
        ops.Conv: "stride pad",
        ops.Linear: "bias",
        ops.GroupNorm: "",
        ops.Norm: "gain bias",
        ops.Attention: "causal scale cross",
        ops.Pointwise: "tail upsample activation slope slopes times shift y factor gain",
    },
    "Run this network on one of Impasto's own devices.",
)


def lower(draft: OnnxGraph, graph: Graph, inputs: Mapping[str, str]) -> dict[str, str]:
    """The tensor of each output, given that of each input. Pictures come and go as planes.

    Pictures that are equally large in `graph` are taken to be so at every size, so trace it where its levels differ.
    """
    lowering = _OnnxLowering(draft, graph)
    for value in graph.inputs:
        lowering.keep(value, inputs[value.name], planes=_is_picture(value))
    for op in graph.ops:
        draft.scope = op.name
        lowering.add(op)
    return {name: lowering.tensor(value, planes=_is_picture(value)) for name, value in graph.outputs.items()}


def _is_picture(value: Value) -> bool:
    return len(value.shape) == 4


class _OnnxLowering:
    def __init__(self, draft: OnnxGraph, graph: Graph) -> None:
        self._draft, self._node, self._readers = draft, draft.node, graph.readers()
        self._forms: dict[Value, dict[bool, str]] = {}  # by whether it is planes; the one that was made comes first
        self._first_of_size: dict[tuple[int, ...], str] = {}
        self._sides: dict[tuple[int, ...], str] = {}

    def keep(self, value: Value, tensor: str, *, planes: bool) -> None:
        self._forms.setdefault(value, {})[planes] = tensor
        if planes:
            self._first_of_size.setdefault(value.shape[1:3], tensor)

    def tensor(self, value: Value, *, planes: bool) -> str:
        if value.base:
            bounds = value.start, value.start + value.channels, 1 if planes else -1
            return self._node("Slice", self.tensor(value.base, planes=planes), *map(self._draft.integers, bounds))
        forms, integers = self._forms[value], self._draft.integers
        if planes and planes not in forms:
            shape = self._node("Concat", integers(0, value.channels), self._sides_of(value), axis=0)
            forms[planes] = self._node("Reshape", self._node("Transpose", forms[False], perm=(0, 2, 1)), shape)
        elif planes not in forms:
            flat = self._node("Reshape", forms[True], integers(0, value.channels, -1))
            forms[planes] = self._node("Transpose", flat, perm=(0, 2, 1))
        return forms[planes]

    def add(self, op: ops.Op) -> None:
        COVERAGE.require(op)
        planes = self._wants_planes(op)
        given = {field: self.tensor(x, planes=planes and _is_picture(x)) for field, x in op.operands.items()}
        self.keep(op.out, self._emit(op, given, planes), planes=planes)

    def _wants_planes(self, op: ops.Op) -> bool:
        if isinstance(op, ops.Conv | ops.GroupNorm):
            return True
        if isinstance(op, ops.Pointwise) and (op.upsample or op.shift):
            return _is_picture(op.out)
        by_token = ops.Norm | ops.Attention
        if isinstance(op, by_token):
            return False
        if isinstance(op, ops.Linear) and any(isinstance(reader, by_token) for reader in self._readers[op.out]):
            return False
        return next(iter(self._forms[op.operands["x"].root]))

    def _emit(self, op: ops.Op, given: Mapping[str, str], planes: bool) -> str:
        node, x = self._node, given.get("x", "")
        match op:
            case ops.Conv():
                filters = self._weight(op.weight), self._weight(op.bias)
                pads, strides = (op.pad, op.pad, 1, 1), (op.stride, op.stride)
                return node("Conv", x, *filters, kernel_shape=(3, 3), pads=pads, strides=strides)
            case ops.Linear() if planes:
                biases = [self._weight(op.bias)] if op.bias else []
                return node("Conv", x, self._weight(op.weight, (*op.weight.shape, 1, 1)), *biases, kernel_shape=(1, 1))
            case ops.Linear():
                # Runtimes fold the transpose, and the file keeps the checkpoint's order, which a refit relies on.
                product = node("MatMul", x, node("Transpose", self._weight(op.weight), perm=(1, 0)))
                return node("Add", product, self._weight(op.bias)) if op.bias else product
            case ops.GroupNorm():
                return self._group_norm(op, x)
            case ops.Norm():
                return self._layer_norm(op, x)
            case ops.Attention():
                return self._attention(op, given)
            case ops.Pointwise():
                return self._pointwise(op, given, planes)
        raise NotImplementedError(type(op))

    def _pointwise(self, op: ops.Pointwise, given: Mapping[str, str], planes: bool) -> str:
        draft, node, x = self._draft, self._node, given["x"]
        if op.tail:
            x = node("Concat", x, given["tail"], axis=1 if planes else -1)
        if op.upsample:
            x = self._upsample(op, x)
        if op.activation:
            x = self._activate(x, op.activation)
        if op.slopes:
            x = node("PRelu", x, self._weight(op.slopes, (op.out.channels, 1, 1) if planes else None))
        elif op.slope is not None:
            x = node("LeakyRelu", x, alpha=float(op.slope))
        if op.times:
            x = node("Mul", given["times"], x)
        if op.shift:
            axes = (2, 3) if planes else range(1, len(op.out.shape) - 1)
            x = node("Add", x, node("Unsqueeze", given["shift"], draft.integers(*axes)) if axes else given["shift"])
        if op.y:
            y = given["y"] if op.factor == 1 else node("Mul", given["y"], draft.constant(op.factor))
            x = node("Add", x, node("Mul", y, given["gain"]) if op.gain else y)
        return x

    def _layer_norm(self, op: ops.Norm, x: str) -> str:
        draft = self._draft
        gain = self._weight(op.gain, wide=True) if op.gain else draft.constant(np.ones(op.x.channels), FLOAT32)
        biases = [self._weight(op.bias, wide=True)] if op.bias else []
        return draft.narrow(self._node("LayerNormalization", draft.widen(x), gain, *biases, axis=-1, epsilon=op.eps))

    def _weight(self, weight: Weight, shape: tuple[int, ...] | None = None, *, wide: bool = False) -> str:
        (name,) = weight.names
        return self._draft.weight(name, shape or weight.shape, FLOAT32 if wide else None)

    def _sides_of(self, value: Value) -> str:
        size = value.shape[1:3]
        if size not in self._sides:
            shape, integers = self._node("Shape", self._first_of_size[size]), self._draft.integers
            self._sides[size] = self._node("Slice", shape, integers(2), integers(4))
        return self._sides[size]

    def _group_norm(self, op: ops.GroupNorm, x: str) -> str:
        """ONNX's own GroupNormalization changed its meaning in operator set 21. Every runtime knows this spelling."""
        draft, node = self._draft, self._node
        grouped = node("Reshape", draft.widen(x), draft.integers(0, op.groups, -1))
        ones, zeros = (draft.constant(np.full(op.groups, fill), FLOAT32) for fill in (1, 0))
        normed = node("Reshape", node("InstanceNormalization", grouped, ones, zeros, epsilon=op.eps), node("Shape", x))
        gain, bias = (self._weight(weight, (op.out.channels, 1, 1), wide=True) for weight in (op.gain, op.bias))
        return draft.narrow(node("Add", node("Mul", normed, gain), bias))

    def _attention(self, op: ops.Attention, given: Mapping[str, str]) -> str:
        draft, node = self._draft, self._node
        q, k, v = (
            node("Transpose", node("Reshape", given[field], draft.integers(0, 0, op.heads, op.head_size)), perm=order)
            for field, order in (("q", (0, 2, 1, 3)), ("k", (0, 2, 3, 1)), ("v", (0, 2, 1, 3)))
        )
        # Scaled before the product, where float16 would overflow first.
        scores = node("MatMul", node("Mul", q, draft.constant(1 / op.divisor)), k)
        if op.causal:  # only the text encoders, whose length is fixed
            scores = node("Add", scores, draft.constant(np.where(np.tri(op.queries, op.keys), 0, -np.inf)))
        mixed = node("Transpose", node("MatMul", node("Softmax", scores, axis=-1), v), perm=(0, 2, 1, 3))
        return node("Reshape", mixed, draft.integers(0, 0, op.out.channels))

    def _activate(self, x: str, activation: Function) -> str:
        node, constant = self._node, self._draft.constant
        match activation:
            case "silu":
                return node("Mul", x, node("Sigmoid", x))
            case "gelu":
                erf = node("Erf", node("Div", x, constant(math.sqrt(2))))
                return node("Mul", node("Mul", x, node("Add", erf, constant(1))), constant(0.5))
            case "quick_gelu":
                return node("Mul", x, node("Sigmoid", node("Mul", x, constant(1.702))))
            case "gelu_tanh":
                stretch = node("Add", node("Mul", node("Mul", x, x), constant(0.07135481627)), constant(1.59576912))
                return node("Mul", x, node("Sigmoid", node("Mul", x, stretch)))
            case "tanh":
                return node("Tanh", x)

    def _upsample(self, op: ops.Pointwise, x: str) -> str:
        draft, node = self._draft, self._node
        nearest = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        if op.out.shape[1:3] not in self._first_of_size:
            return node("Resize", x, "", draft.constant((1, 1, 2, 2), FLOAT32), **nearest)
        # To the size of the skip connection, which may be odd: floor(i n / (2n - 1)) is i // 2 too.
        leading = node("Slice", node("Shape", x), draft.integers(0), draft.integers(2))
        return node("Resize", x, "", "", node("Concat", leading, self._sides_of(op.out), axis=0), **nearest)
