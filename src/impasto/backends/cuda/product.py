"""Linear layers and convolutions, seen as the one matrix product that our kernels compute."""

from dataclasses import dataclass

from impasto.graph.activations import Activation
from impasto.graph.ops import Conv, Linear
from impasto.graph.values import ceil_div

_WIDEST_UNET = 2048  # no linear layer of a UNet or of CLIP has more than this many inputs and outputs both


@dataclass(frozen=True)
class Product:
    """[rows, side x side x channels] times [columns, the same], once per phase.

    A linear layer has one long line of pixels. A folded upsampler has four phases, and its `out_height` and
    `out_width` are those of one phase.
    """

    rows: int
    columns: int
    channels: int
    tail_channels: int
    side: int
    height: int
    width: int
    out_height: int
    out_width: int
    stride: int = 1
    pad: int = 0
    activation: Activation | None = None  # with `gated`, that of the gate
    gated: bool = False
    in_bytes: bool = False  # whether its operands have 8 bits

    @property
    def phases(self) -> int:
        return 4 if self.side == 2 else 1

    @property
    def is_wide(self) -> bool:
        """Whether it is a large transformer's. Its rows may then be a prompt's, which must not call for new code."""
        return self.side == 1 and min(self.columns, self.channels + self.tail_channels) > _WIDEST_UNET

    @property
    def chunks(self) -> int:
        """The count of 128-byte runs of channels in one tap."""
        return ceil_div(self.channels, 64 << self.in_bytes) + ceil_div(self.tail_channels, 64)

    @property
    def steps(self) -> int:
        """The count of such runs in the whole depth."""
        return self.side**2 * self.chunks

    @staticmethod
    def of(op: Conv | Linear) -> "Product":
        sizes = (op.weight.shape[0], op.x.channels, op.tail.channels if op.tail else 0)
        if isinstance(op, Linear):
            activation = "gelu" if op.activation == "geglu" else op.activation
            line = (1, 1, op.x.rows, 1, op.x.rows, 1, 0)
            return Product(op.x.rows, *sizes, *line, activation, op.halves_channels, op.byte_type is not None)
        walked, side = (op.x, 2) if op.upsample else (op.out, 3)
        (_, height, width, _), (_, out_height, out_width, _) = op.x.shape, walked.shape
        return Product(walked.rows, *sizes, side, height, width, out_height, out_width, op.stride, op.pad)
