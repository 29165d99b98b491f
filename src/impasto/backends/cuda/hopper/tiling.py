"""The ways to cut a product into tiles, ranked by an estimate of their time. The tuner measures the best few."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from impasto.backends.cuda.kernel import ceil_div
from impasto.backends.cuda.product import Product

_SHARED_BYTES = 227 * 1024
_FIXED_BYTES = 8 * 1024 + 128  # the warps' staging areas and the barriers


@dataclass(frozen=True)
class Tile:
    """What is fixed when the kernel is compiled; see product.cu."""

    columns: int
    slabs: int
    alternate: bool

    @property
    def rows(self) -> int:
        return 64 * self.slabs * (1 if self.alternate else 2)

    @property
    def slot_bytes(self) -> int:
        return 128 * (self.rows + self.columns)

    @property
    def stages(self) -> int:
        return min(8, (_SHARED_BYTES - _FIXED_BYTES) // self.slot_bytes)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.slot_bytes + _FIXED_BYTES


TILES = (
    *(Tile(columns, 1, False) for columns in (80, 128, 160, 256)),
    *(Tile(columns, 2, False) for columns in (128, 160)),
    *(Tile(columns, 1, True) for columns in (80, 160)),
    *(Tile(columns, 2, True) for columns in (128, 160)),
)


@dataclass(frozen=True)
class Tiling:
    tile: Tile
    paired: bool = False
    splits: int = 1

    @property
    def name(self) -> str:
        words = ["wgmma", f"{self.tile.rows}x{self.tile.columns}"]
        words += ["alternating"] * self.tile.alternate + ["paired"] * self.paired
        return " ".join(words + [f"split {self.splits}"] * (self.splits > 1))

    @property
    def cluster(self) -> int:
        return 2 if self.paired else self.splits

    def grid(self, product: Product) -> tuple[int, int]:
        """Units of work down the rows and across one phase's columns. A unit is what one cluster does at a time."""
        return ceil_div(product.rows, self.tile.rows * (1 + self.paired)), ceil_div(product.columns, self.tile.columns)

    def units(self, product: Product) -> int:
        down, across = self.grid(product)
        return down * across * product.phases

    def cycles(self, product: Product, clusters: Sequence[int]) -> float:
        tile, area = self.tile, self.tile.rows * self.tile.columns
        waves = ceil_div(self.units(product), clusters[self.cluster - 1])
        step = max(area / 32, tile.slot_bytes / (56 if self.paired else 50))
        products = ceil_div(_steps(product), self.splits) * step
        ends = 600 + area / (8 if tile.alternate else 14)
        exchange = (1500 + area / 12) * (self.splits > 1) + 400 * self.paired
        if tile.alternate:
            return products + ends + (waves - 1) * max(products, (products + ends) / 2) + exchange
        return waves * (products + ends + exchange * (self.splits > 1)) + 400 * self.paired


def ranked(product: Product, clusters: Sequence[int], *, most_splits: int) -> list[Tiling]:
    return sorted(_tilings(product, clusters, most_splits), key=lambda tiling: tiling.cycles(product, clusters))


def _tilings(product: Product, clusters: Sequence[int], most_splits: int) -> Iterator[Tiling]:
    for tile in TILES:
        yield Tiling(tile)
        if product.rows > tile.rows:
            yield Tiling(tile, paired=True)
        if tile.slabs == 1 and not tile.alternate:
            tiles = Tiling(tile).units(product)
            fitting = [n for n in range(2, min(most_splits, _steps(product)) + 1) if tiles <= clusters[n - 1]]
            yield from (Tiling(tile, splits=splits) for splits in fitting[-3:])


def _steps(product: Product) -> int:
    return product.side**2 * (ceil_div(product.channels, 64) + ceil_div(product.tail_channels, 64))
