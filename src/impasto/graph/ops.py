"""The ops. Every op treats its images independently, sums in float32 and writes one value, `out`.

Fields marked "fused" are set only by passes, and only where the back end accepts the result. They apply in the order
listed. Only the fields in an op's `takes_views` may hold views.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, TypeVar

from impasto.graph.values import Value
from impasto.graph.weight import Weight

# gelu is the exact (erf) form. geglu halves the channels: the first half times gelu of the second.
Activation = Literal["silu", "gelu", "quick_gelu", "geglu"]
OpT = TypeVar("OpT", bound="Op")


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    takes_views: ClassVar[tuple[str, ...]] = ()
    # The input whose memory `out` may take over. Every kernel must be right when it does.
    in_place: ClassVar[str | None] = None

    out: Value

    @property
    def name(self) -> str:
        return self.out.name

    @property
    def operands(self) -> dict[str, Value]:
        return {field: value for field, value in vars(self).items() if isinstance(value, Value) and field != "out"}

    @property
    def weights(self) -> dict[str, Weight]:
        return {field: value for field, value in vars(self).items() if isinstance(value, Weight)}

    @property
    def flops(self) -> int:
        """Multiplications and additions by the textbook method; zero for ops that only move memory."""
        return 0

    def mapped(self: OpT, change: Callable[[Value], Value]) -> OpT:
        """The same op with `change` applied to its operands and its output."""
        changes: dict[str, Any] = {field: change(value) for field, value in self.operands.items()}
        return replace(self, out=change(self.out), **changes)


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(Op):
    """3x3 convolution of x: [images, height, width, in] with weight: [out, in, 3, 3].

    `pad` zeros go above and to the left; below and to the right there are as many as `out`'s size calls for. The
    zeros are added after the fused prologue.
    """

    takes_views = ("image_bias",)
    in_place = "residual"

    x: Value
    weight: Weight
    bias: Weight
    stride: int = 1
    pad: int = 1
    tail: Value | None = None  # fused: more input channels, after x's
    affine: Value | None = None  # fused: input * affine[image, 0] + affine[image, 1], see GroupStats
    silu: bool = False  # fused: on the input, after `affine`
    upsample: bool = False  # fused: the input is enlarged to out's size, see Upsample
    image_bias: Value | None = None  # fused: [images, out], added at every pixel
    residual: Value | None = None  # fused: added to the result

    @property
    def flops(self) -> int:
        return 2 * self.out.rows * self.weight.size


@dataclass(frozen=True, eq=False, kw_only=True)
class Linear(Op):
    """x: [..., in] times the transpose of weight: [out, in]. Serves 1x1 convolutions too."""

    in_place = "residual"

    x: Value
    weight: Weight
    bias: Weight | None = None
    norm_gain: Weight | None = None  # fused, with the next two: a layer norm of x, which carries its row moments
    norm_bias: Weight | None = None
    norm_eps: float = 0.0
    tail: Value | None = None  # fused, as in Conv
    affine: Value | None = None  # fused, as in Conv
    silu: bool = False  # fused, as in Conv
    activation: Activation | None = None  # fused: after the bias
    residual: Value | None = None  # fused: added to the result
    fp8: bool = False  # the weights, and x once it is normed, are rounded to FP8; x need not carry moments then

    @property
    def flops(self) -> int:
        return 2 * self.out.rows * self.weight.size


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupOp(Op):
    """Statistics are taken over each image's pixels and each of `groups` runs of channels."""

    takes_views = ("image_bias",)

    x: Value
    gain: Weight
    bias: Weight
    groups: int
    eps: float
    tail: Value | None = None  # fused: more channels, after x's; a group may straddle the two
    image_bias: Value | None = None  # fused: [images, channels], added to the input at every pixel


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupNorm(GroupOp):
    in_place = "x"

    silu: bool = False  # fused: on the result


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupStats(GroupOp):
    """A group norm not yet applied: out is float32 [images, 2, channels], and x * out[:, 0] + out[:, 1] is the norm."""


@dataclass(frozen=True, eq=False, kw_only=True)
class LayerNorm(Op):
    x: Value
    gain: Weight
    bias: Weight
    eps: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Op):
    """softmax(q k^T / sqrt(head size)) v. All axes between an operand's first and last count as its tokens."""

    takes_views = ("q", "k", "v")

    q: Value
    k: Value
    v: Value
    heads: int
    causal: bool = False

    @property
    def queries(self) -> int:
        return self.q.rows // self.q.images

    @property
    def keys(self) -> int:
        return self.k.rows // self.k.images

    @property
    def head_size(self) -> int:
        return self.q.channels // self.heads

    @property
    def flops(self) -> int:
        return 4 * self.q.rows * self.keys * self.q.channels


@dataclass(frozen=True, eq=False, kw_only=True)
class Activate(Op):
    x: Value
    activation: Activation


@dataclass(frozen=True, eq=False, kw_only=True)
class Rectify(Op):
    """x where it is positive, else x times `slope`, or times its channel's entry of `slopes` if there are such."""

    in_place = "x"

    x: Value
    slope: float = 0.0
    slopes: Weight | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class AddScaled(Op):
    """x + y * scale, and times gain[0, 0] if there is one: a factor that can change between runs of one plan."""

    in_place = "x"

    x: Value
    y: Value
    scale: float = 1.0
    gain: Value | None = None  # float32 [1, 1]


@dataclass(frozen=True, eq=False, kw_only=True)
class Add(Op):
    in_place = "x"

    x: Value
    y: Value


@dataclass(frozen=True, eq=False, kw_only=True)
class AddImageBias(Op):
    takes_views = ("image_bias",)
    in_place = "x"

    x: Value
    image_bias: Value


@dataclass(frozen=True, eq=False, kw_only=True)
class Concat(Op):
    x: Value
    tail: Value


@dataclass(frozen=True, eq=False, kw_only=True)
class Upsample(Op):
    """out[:, i, j] = x[:, i // 2, j // 2]. Each side doubles, less one where it has to meet an odd skip connection."""

    x: Value


@dataclass(frozen=True, eq=False, kw_only=True)
class Repeat(Op):
    """out[i] = x[i // 2]: each image twice in a row, once for the prompt and once for the negative."""

    x: Value
