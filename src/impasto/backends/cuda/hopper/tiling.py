"""The ways to cut a product into tiles, ranked by an estimate of their time. The tuner measures the best few."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from impasto.backends.cuda.product import Product
from impasto.graph.values import ceil_div

PATCH = (16, 8)  # lines and pixels of a tile in halo.cuh
BAND = 2304  # rows: the tiles that run at once then cover about a square, whose operands fit in L2
_SHARED_BYTES = 227 * 1024
_FIXED_BYTES = 10 * 1024 + 512  # the warps' staging areas, the columns' factors and the barriers
_PATCH_BYTES = 3 * 23 * 1024


@dataclass(frozen=True)
class Tile:
    """What is fixed when the kernel is compiled; see product.cu."""

    columns: int
    slabs: int
    alternate: bool
    halo: bool = False

    @property
    def rows(self) -> int:
        return 64 * self.slabs * (1 if self.alternate else 2)

    @property
    def slot_bytes(self) -> int:
        return 128 * (self.columns if self.halo else self.rows + self.columns)

    @property
    def stages(self) -> int:
        return min(16 if self.halo else 8, (_SHARED_BYTES - _FIXED_BYTES - _PATCH_BYTES * self.halo) // self.slot_bytes)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.slot_bytes + _FIXED_BYTES + _PATCH_BYTES * self.halo


TILES = (
    *(Tile(columns, 1, False) for columns in (8, 80, 128, 160, 256)),
    Tile(160, 2, False),
    *(Tile(columns, 1, True) for columns in (80, 160)),
    *(Tile(columns, 2, True) for columns in (128, 160)),
    *(Tile(columns, 1, False, halo=True) for columns in (8, 256)),
    *(Tile(columns, 2, True, halo=True) for columns in (128, 160)),
)
# The tiles of wide products, and the time that each takes for the same work when sustained: alone, and paired. At the
# power limit that follows the bytes that it fetches. They are few, because all are compiled when one is needed.
WIDE_TILES = {
    Tile(256, 1, False): (1.05, 1.0),
    Tile(192, 2, True): (1.05, 0.99),
    Tile(144, 2, False): (1.08, 1.06),
    Tile(128, 2, True): (1.3, 1.15),
}


@dataclass(frozen=True)
class Tiling:
    tile: Tile
    paired: bool = False
    splits: int = 1

    @property
    def name(self) -> str:
        words = ["wgmma", f"{self.tile.rows}x{self.tile.columns}"]
        words += ["halo"] * self.tile.halo + ["alternating"] * self.tile.alternate + ["paired"] * self.paired
        return " ".join(words + [f"split {self.splits}"] * (self.splits > 1))

    @property
    def cluster(self) -> int:
        return 2 if self.paired else self.splits

    def grid(self, product: Product) -> tuple[int, int]:
        """Units of work down the rows and across one phase's columns. A unit is what one cluster does at a time."""
        return ceil_div(product.rows, self.tile.rows * (1 + self.paired)), ceil_div(product.columns, self.tile.columns)

    def units(self, product: Product) -> int:
        down, across = self.grid(product)
        if product.is_wide:  # its pairs need not be in one column
            return ceil_div(ceil_div(product.rows, self.tile.rows) * across, 1 + self.paired)
        return down * across * product.phases

    def band(self, product: Product) -> int:
        """How many tiles a wide product goes down before it moves on to the next columns. It is even, to suit pairs."""
        return 2 * ceil_div(product.rows, 2 * self.tile.rows * ceil_div(product.rows, BAND))

    def cycles(self, product: Product, clusters: Sequence[int], normed: bool) -> float:
        """Fitted to measurements. A processor does 32 x 64 products a cycle. It takes in 76 bytes of weights, 50 of
        its input, or 36 where the copy engine gathers a convolution's taps.

        Long work runs at the card's power limit, so what saves energy saves time: norming a patch for more columns at
        once, and fetching weights once for two tiles. A short measurement shows neither.
        """
        tile, area = self.tile, self.tile.rows * self.tile.columns
        waves = ceil_div(self.units(product), clusters[self.cluster - 1])
        inputs, weights = 23040 / product.side**2 if tile.halo else 128 * tile.rows, 128 * tile.columns
        arriving = inputs / (50 if tile.halo or product.side == 1 else 36) + weights / 76
        step = max(area / 32 + (inputs + weights) / 500, arriving)
        step *= 0.94 + 16 / max(tile.columns, 128) if normed and tile.halo else 1
        if self.paired and (tile.halo or (tile.alternate and tile.slabs > 1)):
            step *= 0.99 if waves == 1 else 0.97
        if product.is_wide and waves > 1:
            step = area / 32 * WIDE_TILES[tile][self.paired]
        products, ends = ceil_div(product.steps, self.splits) * step, 450 + area / 19
        extra = (500 + area / 2.5) * (self.splits > 1) + 700 * self.paired
        if normed:  # in halo.cuh the first patch is waited for; otherwise the norm is a pass of its own
            extra += 1000 if tile.halo else 4000 + product.rows * product.chunks / 16
        if tile.alternate:
            return products + ends + (waves - 1) * max(products, (products + ends) / 2) + extra
        return waves * (products + ends) + extra


def fits_halo(product: Product) -> bool:
    whole = product.out_height % PATCH[0] == 0 and product.out_width % PATCH[1] == 0
    return product.side > 1 and (product.stride, product.pad) == (1, 1) and whole


def ranked(product: Product, clusters: Sequence[int], *, most_splits: int, normed: bool) -> list[Tiling]:
    return sorted(_tilings(product, clusters, most_splits), key=lambda tiling: tiling.cycles(product, clusters, normed))


def _tilings(product: Product, clusters: Sequence[int], most_splits: int) -> Iterator[Tiling]:
    for tile in WIDE_TILES if product.is_wide else TILES:
        if (tile.columns == 8) != (product.columns < 8) or (tile.halo and not fits_halo(product)):
            continue
        yield Tiling(tile)
        if product.rows > tile.rows and tile.columns > 8:
            yield Tiling(tile, paired=True)
        if tile.slabs == 1 and not (tile.alternate or tile.halo):
            tiles = Tiling(tile).units(product)
            fitting = [n for n in range(2, min(most_splits, product.steps) + 1) if tiles <= clusters[n - 1]]
            yield from (Tiling(tile, splits=splits) for splits in fitting[-3:])
