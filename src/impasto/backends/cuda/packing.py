"""How weights lie on the card. Every kernel of an op reads the same layout, so an engine never repacks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch

from impasto.backends.cuda.kernel import DTYPES
from impasto.backends.cuda.rounding import rounded
from impasto.graph.encoding import TILE, WeightEncoding
from impasto.graph.ops import Conv, Linear, Op
from impasto.graph.values import ByteType, Precision, aligned
from impasto.graph.weight import Weight, layout_name

GATE_BLOCK = 8  # a tensor core's thread holds the same columns of every run of 8
_BAND = 4 << 20  # elements that are widened to float32 at a time; a small card has no room for a whole matrix

Placed = Mapping[str, torch.Tensor]
_Fields = dict[str, tuple[tuple[int, ...], torch.dtype]]


@dataclass(frozen=True)
class Packing:
    """One op's weights, and how they are rearranged.

    filter: [out, 3, 3, in].
    folded: [4 x out, 2, 2, in]. Enlarging by 2 and then filtering equals four 2x2 filters, one per output phase.
    gated: a gated layer's value and gate rows alternate in runs of GATE_BLOCK, so that one thread holds both.
    A fused layer norm's gain and bias go into the matrix and its bias. The rows are also centred, which subtracts the
    input's mean; all that is left for a kernel is to divide by the input's deviation.
    With a `byte_type`, the rows are rotated by `hadamard` and rounded, and "scales" holds each one's scale.
    With an `encoding`, its parts stand for "weight", as in the file. A LoRA adds widen.cu's "up", "down" and "owners".
    """

    sources: tuple[tuple[str, Weight], ...]
    layout: Literal["plain", "filter", "folded", "gated"]
    byte_type: ByteType | None = None
    hadamard: int = 0

    @staticmethod
    def of(op: Op) -> "Packing":
        sources = tuple(op.weights.items())
        if isinstance(op, Conv):
            return Packing(sources, "folded" if op.upsample else "filter")
        if isinstance(op, Linear):
            return Packing(sources, "gated" if op.halves_channels else "plain", op.byte_type, op.hadamard)
        return Packing(sources, "plain")

    @property
    def weights(self) -> list[Weight]:
        return [weight for _, weight in self.sources]

    @property
    def matrix(self) -> Weight:
        return dict(self.sources)["weight"]

    @property
    def vectors(self) -> "Packing":
        """All but the matrix."""
        sources = tuple(source for source in self.sources if source[0] != "weight")
        return Packing(sources, "gated" if self.layout == "gated" else "plain")

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        """The shape in which kernels read "weight"."""
        outputs, inputs = self.matrix.shape[:2]
        filters = {"filter": (outputs, 3, 3, inputs), "folded": (4 * outputs, 2, 2, inputs)}
        return filters.get(self.layout, self.matrix.shape)

    @cached_property
    def is_as_stored(self) -> bool:
        return (
            self.layout == "plain" and not (self.byte_type or self.encoding) and "norm_gain" not in dict(self.sources)
        )

    @cached_property
    def encoding(self) -> WeightEncoding | None:
        """How the matrix stays quantised, if it is widened for each product."""
        return None if self.byte_type else self._stored

    @property
    def copies_codes(self) -> bool:
        """Whether a product in 8 bits takes the stored codes as they are."""
        if not (stored := self._stored) or stored.rank:
            return False
        return (layout_name(stored.codes), stored.rotation) == (self.byte_type, self.hadamard)

    @property
    def _stored(self) -> WeightEncoding | None:
        """A matrix that packing computes with is widened once, as it is packed."""
        sources = dict(self.sources)
        if "weight" not in sources or "norm_gain" in sources or self.layout == "folded":
            return None
        return None if self.matrix.format == "float" else WeightEncoding.named(self.matrix.format)

    def nbytes(self, precision: Precision) -> int:
        return sum(aligned(math.prod(shape) * dtype.itemsize) for shape, dtype in self._fields(precision).values())

    def place(self, memory: torch.Tensor, offset: int, precision: Precision) -> dict[str, torch.Tensor]:
        placed = {}
        for field, (shape, dtype) in self._fields(precision).items():
            nbytes = math.prod(shape) * dtype.itemsize
            placed[field] = memory[offset : offset + nbytes].view(dtype).view(shape)
            offset += aligned(nbytes)
        return placed

    def write(self, stored: Placed, placed: Placed, *, dither: bool = False) -> None:
        """Fill `placed` from whole weights in their own shapes, which are left as they are.

        `dither` is for rounding to 8 bits what a LoRA has moved only a little from its stored codes.
        """
        if self.layout in ("filter", "folded"):
            placed["bias"].copy_(stored["bias"])
            (_fold if self.layout == "folded" else torch.Tensor.copy_)(
                placed["weight"], stored["weight"].permute(0, 2, 3, 1)
            )
        elif self.byte_type:
            wide = {**placed, "weight": torch.empty_like(placed["weight"], dtype=stored["weight"].dtype)}
            self._write_matrix(stored, wide)
            self._narrow(wide["weight"], placed, dither)
        else:
            self._write_matrix(stored, placed)

    def write_rows(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """Copy what has an entry for each of the matrix's rows."""
        source, target = self._paired(source, target)
        target.copy_(source)

    def _paired(self, source: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Views in which each stored row meets its packed place."""
        if self.layout != "gated":
            return source, target
        return source.unflatten(0, (2, -1, GATE_BLOCK)).transpose(0, 1), target.unflatten(0, (-1, 2, GATE_BLOCK))

    def _fields(self, precision: Precision) -> _Fields:
        shapes = {field: weight.shape for field, weight in self.sources}
        if "weight" in shapes:
            shapes["weight"] = self.matrix_shape
        if "norm_gain" in shapes:
            shapes = {"weight": shapes["weight"], "bias": shapes["weight"][:1]}
        fields = {field: (shape, DTYPES[precision]) for field, shape in shapes.items()}
        if self.byte_type:
            fields["weight"] = (shapes["weight"], DTYPES[self.byte_type])
            fields["scales"] = (shapes["weight"][:1], torch.float32)
        elif encoding := self.encoding:
            del fields["weight"]
            fields |= _encoded_fields(encoding, self.matrix, DTYPES[precision])
        return fields

    def _write_matrix(self, stored: Placed, placed: Placed) -> None:
        for field in placed.keys() & {"q_gain", "k_gain"}:
            placed[field].copy_(stored[field])
        if "norm_gain" not in stored:
            for field in stored.keys() & {"weight", "bias"}:
                self.write_rows(stored[field], placed[field])
            return
        matrix, targets = self._paired(stored["weight"], placed["weight"])
        bias, bias_target = self._paired(stored.get("bias", torch.zeros_like(placed["bias"])), placed["bias"])
        gain, shift = stored["norm_gain"].float(), stored["norm_bias"].float()
        rows = math.ceil(len(matrix) / math.ceil(matrix.numel() / _BAND))
        biases = []
        for source, target in zip(matrix.split(rows), targets.split(rows), strict=True):
            biases.append((source * shift).sum(-1))
            scaled = source * gain
            torch.sub(scaled, scaled.mean(-1, keepdim=True), out=target)
        bias_target.copy_(torch.cat(biases) + bias)

    def _narrow(self, matrix: torch.Tensor, placed: Placed, dither: bool) -> None:
        noise = torch.Generator(matrix.device).manual_seed(0) if dither else None
        rows = max(1, _BAND // matrix.shape[1])
        for first in range(0, len(matrix), rows):
            band = slice(first, first + rows)
            values, scales = rounded(matrix[band], placed["weight"].dtype, self.hadamard, noise)
            placed["weight"][band], placed["scales"][band] = values, scales[:, 0]


def _encoded_fields(encoding: WeightEncoding, matrix: Weight, dtype: torch.dtype) -> _Fields:
    (rows, inputs, *_), rank = matrix.shape, encoding.rank
    parts = encoding.parts(rows, matrix.size).items()
    fields: _Fields = {name: ((length,), getattr(torch, kind)) for name, (length, kind) in parts}
    if rank:
        fields |= {"up": ((rows, rank), dtype), "down": ((len(matrix.names), inputs, rank), dtype)}
        fields["owners"] = ((rows // TILE,), torch.int32)
    return fields


def _fold(folded: torch.Tensor, taps: torch.Tensor) -> None:
    """Along one axis, an even output sees its input pixel through taps 1 and 2, an odd one through taps 0 and 1."""
    runs = ((slice(0, 1), slice(1, 3)), (slice(0, 2), slice(2, 3)))
    for phase, part in enumerate(folded.chunk(4)):
        for y, down in enumerate(runs[phase // 2]):
            for x, across in enumerate(runs[phase % 2]):
                part[:, y, x] = taps[:, down, across].sum((1, 2), dtype=torch.float32)
