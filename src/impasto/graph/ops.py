"""The ops. Every op treats its images independently, sums in float32 and writes a value, `out`.

Fields marked "fused" are set only by passes, and only where the back end accepts the result. Fields apply in the order
listed. Only the fields in an op's `takes_views` may hold views.

A table is a float32 input whose first axis divides the count of images: each entry serves an equal run of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields, replace
from functools import cache, cached_property
from typing import Any, ClassVar, TypeVar

from impasto.graph.activations import Activation, Function
from impasto.graph.values import ByteType, Value
from impasto.graph.weight import Weight

OpT = TypeVar("OpT", bound="Op")


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    takes_views: ClassVar[tuple[str, ...]] = ()
    in_float32: ClassVar[tuple[str, ...]] = ()  # the fields whose values are float32 at every precision
    # The input whose memory `out` may take over. Every kernel must be right when it does.
    in_place: ClassVar[str | None] = None
    also_writes: ClassVar[str | None] = None  # an operand that is a second result; see pair_norms.py

    out: Value

    @property
    def name(self) -> str:
        return self.out.name

    @property
    def settings(self) -> dict[str, Any]:
        """Every field by name, in order."""
        return {field: value for field, value in vars(self).items() if field != "operands"}

    @cached_property  # every pass asks every op
    def operands(self) -> Mapping[str, Value]:
        return {field: value for field, value in vars(self).items() if isinstance(value, Value) and field != "out"}

    @property
    def results(self) -> tuple[Value, ...]:
        return (self.out, second) if (second := self.operands.get(self.also_writes or "")) else (self.out,)

    @property
    def weights(self) -> dict[str, Weight]:
        return {field: value for field, value in vars(self).items() if isinstance(value, Weight)}

    @property
    def options(self) -> set[str]:
        """The optional fields that are in use: those that differ from their defaults."""
        settings = vars(self)
        return {field for field, default in self._defaults() if settings[field] != default}

    @classmethod
    @cache
    def _defaults(cls) -> tuple[tuple[str, object], ...]:
        return tuple((field.name, field.default) for field in fields(cls) if field.default is not MISSING)

    @property
    def flops(self) -> int:
        """Multiplications and additions by the textbook method; zero for ops that only move memory."""
        return 0

    def mapped(self: OpT, change: Callable[[Value], Value]) -> OpT:
        """The same op with `change` applied to its operands and its output."""
        changes: dict[str, Any] = {field: change(value) for field, value in self.operands.items()}
        out = change(self.out)
        return self if out is self.out and changes == self.operands else replace(self, out=out, **changes)


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(Op):
    """3x3 convolution of x: [images, height, width, in] with weight: [out, in, 3, 3].

    `pad` zeros go above and to the left; below and to the right there are as many as `out`'s size calls for. The
    zeros are added after the fused prologue.
    """

    takes_views = ("image_bias",)
    in_float32 = ("affine",)
    in_place = "residual"

    x: Value
    weight: Weight
    bias: Weight
    stride: int = 1
    pad: int = 1
    tail: Value | None = None  # fused: more input channels, after x's
    affine: Value | None = None  # fused: input * affine[image, 0] + affine[image, 1], see GroupStats
    silu: bool = False  # fused: on the input, after `affine`
    upsample: bool = False  # fused: the input is enlarged to out's size, as in Pointwise
    image_bias: Value | None = None  # fused: [images, out], added at every pixel
    residual: Value | None = None  # fused: added to the result
    band: bool = False  # `out` is some rows of a picture, and x has the rows above and below them that the picture has
    above: int = 0  # for a band: the input's rows, once it is enlarged, that lie above out's

    @property
    def flops(self) -> int:
        return 2 * self.out.rows * self.weight.size


@dataclass(frozen=True, eq=False, kw_only=True)
class Linear(Op):
    """x: [..., in] times the transpose of weight: [out, in]. Serves 1x1 convolutions too."""

    takes_views = ("gate",)
    in_float32 = ("affine", "rotations")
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
    skip: int = 0  # fused: so many of each image's first tokens are left out
    activation: Activation | None = None  # fused: after the bias
    glu: bool = False  # fused: only the second half of the channels is activated, and multiplies the first
    # Fused, all four: the thirds of the channels are q, k and v. Each head of q and k gets an RMS norm and then Rope,
    # from one table whose first rows are those of out's tokens.
    q_gain: Weight | None = None
    k_gain: Weight | None = None
    head_eps: float = 0.0
    rotations: Value | None = None
    gate: Value | None = None  # fused: [images, out], multiplied at every pixel
    residual: Value | None = None  # fused: added to the result
    # The weights are rounded to this type, with a scale for each output. So is x, unless it has yet to be normed:
    # then it needs no moments.
    fp8: bool = False
    lead: Value | None = None  # fused: tokens that go into `out` as they are, before each image's results
    int8: bool = False  # as `fp8`
    hadamard: int = 0  # with `int8`: both operands are rotated before they are rounded, as in HadamardTransform
    key_channels: int = 0  # with `rotations`: those of k and of v, where they are fewer than q's
    gain_offset: bool = False  # with `rotations`: both gains are stored less one

    @property
    def head_channels(self) -> tuple[int, int]:
        """With `rotations`: the channels of q, and those of each of k and v."""
        keys = self.key_channels or self.out.channels // 3
        return self.out.channels - 2 * keys, keys

    @property
    def byte_type(self) -> ByteType | None:
        return "fp8" if self.fp8 else "int8" if self.int8 else None

    @property
    def halves_channels(self) -> bool:
        return self.glu or self.activation == "geglu"

    @property
    def flops(self) -> int:
        return 2 * (self.out.rows - (self.lead.rows if self.lead else 0)) * self.weight.size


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

    @property
    def application(self) -> Pointwise:
        """The pass that writes `out`, but for the affine map that it applies to its input."""
        return Pointwise(out=self.out, x=self.x, tail=self.tail, activation="silu" if self.silu else None)


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupStats(GroupOp):
    """A group norm not yet applied: out is float32 [images, 2, channels], and x * out[:, 0] + out[:, 1] is the norm.

    A picture in bands has one such op for each, and they hand on moments: [images, 3, groups], holding the count of
    pixels, the mean and the variance.
    """

    in_float32 = ("out", "earlier")

    earlier: Value | None = None  # the moments of the bands before, which count too
    running: bool = False  # `out` is the moments so far


@dataclass(frozen=True, eq=False, kw_only=True)
class Norm(Op):
    """Each of a token's `heads` runs of channels, less its mean, over sqrt(its mean square + eps)."""

    takes_views = ("x", "scale", "shift", "gate", "next_scale")
    in_place = "residual"
    also_writes = "next_out"

    x: Value
    eps: float
    heads: int = 1
    rms: bool = False  # the mean is not subtracted
    gain: Weight | None = None  # [head size], multiplied
    bias: Weight | None = None  # [head size], added
    scale: Value | None = None  # fused, as in Pointwise
    shift: Value | None = None  # fused, as in Pointwise
    gate: Value | None = None  # fused, as in Linear
    residual: Value | None = None  # fused: added to the result
    hadamard: int = 0  # fused, with a result in 8 bits: as in Quantise
    # Fused, all three: a second RMS norm, of `out`.
    next_gain: Weight | None = None
    next_scale: Value | None = None
    next_out: Value | None = None

    @property
    def head_size(self) -> int:
        return self.x.channels // self.heads

    @property
    def is_layer_norm(self) -> bool:
        """Whether it is the plain kind, of a whole value, which the linear layer after it may absorb."""
        return self.options == {"gain", "bias"} and self.x.base is None


@dataclass(frozen=True, eq=False, kw_only=True)
class Rope(Op):
    """Rotary positions: each pair (a, b) of a head's channels becomes (a cos - b sin, a sin + b cos)."""

    takes_views = ("x",)
    in_float32 = ("rotations",)

    x: Value
    rotations: Value  # a table, [..., tokens, head size]: the first pair's cosine and sine, then the second's...
    halves: bool = False  # a pair's channels lie half a head apart, as in Llama and Qwen, and not side by side

    @property
    def head_size(self) -> int:
        return self.rotations.channels

    @property
    def heads(self) -> int:
        return self.x.channels // self.head_size


@dataclass(frozen=True, eq=False, kw_only=True)
class HadamardTransform(Op):
    """Each run of `size` channels times ConvRot's Hadamard matrix, by which the weights that read it are rotated."""

    x: Value
    size: int  # 16, 64 or 256

    @property
    def runs(self) -> int:
        return self.x.rows * self.x.channels // self.size


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantise(Op):
    """Rounds each token to out's 8-bit type, scaled so that its largest element is the type's largest."""

    x: Value
    tail: Value | None = None  # more channels, after x's
    hadamard: int = 0  # the size of a HadamardTransform that comes first


@dataclass(frozen=True, eq=False, kw_only=True)
class Emphasis(Op):
    """Each pixel times its level: the mean of its channels, rescaled to run from 0 to 1 over its image.

    In an image whose means are all equal, the level is 0.
    """

    x: Value


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Op):
    """softmax(q k^T * scale + bias) v. All axes between an operand's first and last count as its tokens."""

    takes_views = ("q", "k", "v")
    in_float32 = ("bias",)

    q: Value
    k: Value
    v: Value
    heads: int
    causal: bool = False  # query i sees keys 0 to i
    key_heads: int | None = None  # of k and v, where they have fewer: each serves a run of q's heads
    scale: float | None = None  # positive; 1 / sqrt(head size) if it is left out
    # A table, [..., heads or 1, queries or 1, keys]. Minus infinity masks a key; every query must keep one.
    bias: Value | None = None
    cross: bool = False  # the keys are a prompt's few and do not grow with the picture; it only steers tiling
    eight_bit: bool = False  # a kernel may round q, k, v and the softmax's result to 8 bits

    @property
    def queries(self) -> int:
        return self.q.tokens

    @property
    def keys(self) -> int:
        return self.k.tokens

    @property
    def head_size(self) -> int:
        return self.q.channels // self.heads

    @property
    def group(self) -> int:
        """How many of q's heads share one head of k and v."""
        return self.heads // (self.key_heads or self.heads)

    @property
    def divisor(self) -> float:
        """What the products of queries and keys are divided by."""
        return math.sqrt(self.head_size) if self.scale is None else 1 / self.scale

    @property
    def bias_strides(self) -> tuple[int, int, int, int]:
        """The images that share a table, and the elements between tables, heads and queries: 0 where they share."""
        tables, heads, queries, keys = self.bias.shape if self.bias else (1, 1, 1, 0)
        return self.q.images // tables, heads * queries * keys, (heads > 1) * queries * keys, (queries > 1) * keys

    @property
    def flops(self) -> int:
        return 4 * self.q.rows * self.keys * self.q.channels


@dataclass(frozen=True, eq=False, kw_only=True)
class Pointwise(Op):
    """activation(x) * times * (1 + scale) + shift + y * gate * factor * gain, leaving out what is not given.

    With no field but x it is a copy. `times` and `y` have out's shape. `scale`, `shift` and `gate` are
    [images, channels], and apply at every pixel.
    """

    takes_views = ("x", "tail", "times", "scale", "shift", "y", "gate")
    in_float32 = ("gain",)
    in_place = "x"

    x: Value
    tail: Value | None = None  # more channels, after x's
    # Pixel (i, j) is read from (i // 2, j // 2). Each side doubles, less one where it meets an odd skip connection.
    upsample: bool = False
    repeat: bool = False  # image i is read from i // 2: once for the prompt and once for the negative
    activation: Function | None = None
    slope: float | None = None  # what is negative is multiplied by this,
    slopes: Weight | None = None  # or by its channel's entry of these
    times: Value | None = None
    scale: Value | None = None
    shift: Value | None = None
    y: Value | None = None
    gate: Value | None = None
    factor: float = 1.0
    gain: Value | None = None  # [1, 1]: a factor that can change between runs of one plan


@dataclass(frozen=True, eq=False, kw_only=True)
class CopyTokens(Op):
    """Joins and slices along tokens: x's tokens, then those of `more`, from `first` on and as many as `out` has."""

    takes_views = ("x", "more")

    x: Value
    more: Value | None = None
    first: int = 0

    def runs(self) -> list[tuple[str, int, int, int]]:
        """For each operand that is read: its field, its first token, where in `out` that goes, and how many do."""
        from_x = min(max(self.x.tokens - self.first, 0), self.out.tokens)
        in_more = max(self.first - self.x.tokens, 0)
        both = ("x", self.first, 0, from_x), ("more", in_more, from_x, self.out.tokens - from_x)
        return [run for run in both if run[3]]
