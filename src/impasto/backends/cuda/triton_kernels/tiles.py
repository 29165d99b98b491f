"""The ways to cut a product into Triton's tiles, and which of them suits a card."""

from dataclasses import dataclass

from impasto.backends.cuda.card import Card
from impasto.backends.cuda.product import Product
from impasto.graph.values import ceil_div

_MOST_BUFFERS = 5
_LEAST_SPLIT_STEPS = 8


@dataclass(frozen=True)
class TritonTile:
    rows: int
    columns: int
    warps: int

    @property
    def blocks_at_once(self) -> int:
        """The blocks that a processor's registers hold. One's epilogue then runs beside the other's products."""
        return 8 // self.warps

    def pipeline(self, card: Card, item_bytes: int) -> tuple[int, int]:
        """The channels of a step and Triton's count of stages, for as many blocks as run at once."""
        room = (card.shared_bytes + 1024) // self.blocks_at_once - 2048  # the driver and barriers take the rest
        line = 128 if 3 * 128 * (self.rows + self.columns) <= room else 64
        buffers = min(_MOST_BUFFERS, room // (line * (self.rows + self.columns)))
        # Where tensor cores take their operands from registers, Triton counts those as a stage.
        return line // item_bytes, buffers + (card.capability[0] not in (9, 10, 11))


@dataclass(frozen=True)
class TritonTiling:
    tile: TritonTile
    parts: int = 1  # that its depth is split into

    @property
    def name(self) -> str:
        return f"triton {self.tile.rows}x{self.tile.columns}" + f" split {self.parts}" * (self.parts > 1)

    def blocks(self, product: Product) -> int:
        tiles = ceil_div(product.rows, self.tile.rows) * ceil_div(product.columns, self.tile.columns)
        return tiles * product.phases * self.parts

    def cost(self, product: Product, card: Card) -> float:
        """About the cycles that the busiest processor takes, fitted to measurements."""
        tile, waves = self.tile, ceil_div(self.blocks(product), card.processors)
        step = tile.rows * tile.columns / 32 + (tile.rows + tile.columns) * (1 + product.in_bytes)
        adding = (self.parts > 1) * (3000 + waves * tile.rows * tile.columns / 4)
        return waves * (ceil_div(product.steps, self.parts) + 3) * step + adding


NARROW = TritonTile(128, 16, 4)
SMALL = TritonTile(64, 64, 4)
SHORT = TritonTile(64, 128, 4)
TALL = TritonTile(128, 64, 8)
SQUARE = TritonTile(128, 128, 4)
WIDE = TritonTile(128, 256, 8)
# 160 divides the widths of every UNet.
SMALL_UNET = TritonTile(64, 80, 4)
SHORT_UNET = TritonTile(64, 160, 4)
UNET = TritonTile(128, 160, 8)
GATED_UNET = TritonTile(128, 160, 4)


def usual_tiles(product: Product, card: Card, *, in_float32: bool) -> tuple[TritonTile, ...]:
    """Those that the default is one of at any size. They are few, because all are compiled when one is needed."""
    if product.columns <= 16:
        return (NARROW,)
    if in_float32 or product.channels < 32:
        return (SMALL,)
    if product.is_wide:
        return WIDE, SQUARE
    if product.in_bytes:
        return SQUARE, SHORT
    if product.side > 1:
        large = SQUARE if product.columns % 160 else UNET
        return (TALL, large) if product.side == 3 else (large,)
    if product.columns % 160:
        return SQUARE, SMALL
    # A gate's long epilogue is best hidden behind a second block, where two fit with full steps.
    return (GATED_UNET if product.gated and GATED_UNET.pipeline(card, 1)[0] == 128 else UNET), SMALL_UNET


def tilings(product: Product, card: Card, *, in_float32: bool, splits: bool) -> list[TritonTiling]:
    """The default, and then what the tuner may try."""
    usual = usual_tiles(product, card, in_float32=in_float32)
    found = [TritonTiling(tile) for tile in usual]
    if usual[0] in (NARROW, SMALL):
        return found
    if splits and not product.is_wide:
        found += [TritonTiling(tile, parts) for tile in usual if (parts := _parts(tile, product, card)) > 1]
    found.sort(key=lambda tiling: tiling.cost(product, card))
    others = (SQUARE, WIDE, SHORT) if product.in_bytes else (SQUARE, SMALL, TALL, WIDE)
    return found + [TritonTiling(tile) for tile in (*others, *[SHORT_UNET] * (UNET in usual)) if tile not in usual]


def _parts(tile: TritonTile, product: Product, card: Card) -> int:
    return min(card.processors // TritonTiling(tile).blocks(product), product.steps // _LEAST_SPLIT_STEPS)
