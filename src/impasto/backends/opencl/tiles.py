"""The shapes of the tiled kernels. product.cl and attention.cl say what each number means."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from impasto.graph.values import ceil_div

LOCAL_BYTES = 32_000  # drivers keep a little of the 32 KB that OpenCL promises
SMALL_GROUP = 64  # every driver we know of takes this many threads for any kernel


def padded(channels: int) -> int:
    return ceil_div(channels, 4) * 4


@dataclass(frozen=True)
class ProductTile:
    tile_rows: int
    tile_columns: int
    depth: int
    rows: int
    quads: int
    staged: bool = True

    @property
    def sums(self) -> int:
        """The count of sums in each thread's registers."""
        return 4 * self.rows * self.quads

    @property
    def threads(self) -> int:
        return self.tile_rows * self.tile_columns // self.sums


PRODUCT_TILES = {
    "128x64": ProductTile(128, 64, 16, 8, 2),
    "128x64s": ProductTile(128, 64, 8, 8, 2),
    "64x128": ProductTile(64, 128, 16, 8, 2),
    "64x64w": ProductTile(64, 64, 8, 8, 2),
    "64x64": ProductTile(64, 64, 16, 8, 1),
    "32x128": ProductTile(32, 128, 8, 8, 1),
    "32x64": ProductTile(32, 64, 16, 4, 1),
    "128x8": ProductTile(128, 8, 16, 4, 1),
    "plain": ProductTile(32, 64, 4, 4, 2, staged=False),
}


class Method(NamedTuple):
    """How a product is run: "direct 64x64", "direct 64x64/4" with the depth in four parts, or "winograd4 64x64"."""

    tile_name: str
    side: int = 0  # of Winograd's squares
    splits: int = 1

    def __str__(self) -> str:
        kind = f"winograd{self.side}" if self.side else "direct"
        return f"{kind} {self.tile_name}" + (f"/{self.splits}" if self.splits > 1 else "")

    @staticmethod
    def named(name: str) -> Method:
        kind, _, rest = name.partition(" ")
        tile, _, splits = rest.partition("/")
        return Method(tile, 0 if kind == "direct" else int(kind.removeprefix("winograd")), int(splits or 1))

    @property
    def tile(self) -> ProductTile:
        return PRODUCT_TILES[self.tile_name]

    @property
    def parts(self) -> int:
        return (self.side + 2) ** 2 if self.side else self.splits


@dataclass(frozen=True)
class AttentionTile:
    tile_queries: int
    tile_keys: int
    queries: int
    lanes: int

    @property
    def threads(self) -> int:
        return self.tile_queries // self.queries * self.lanes

    def sums(self, head: int) -> int:
        """The count of scores and results in each thread's registers."""
        return self.queries * (self.tile_keys // self.lanes + ceil_div(head, self.lanes))

    @cache  # noqa: B019 - there are a handful, and they live for good
    def staging(self, head: int) -> dict[str, int] | None:
        """The largest runs of channels and of keys that local memory holds, or None if the head is too wide."""
        room = LOCAL_BYTES // 16 - self.tile_queries // 4 * self.lanes  # in quads
        depths = (padded(ceil_div(head, runs)) for runs in range(1, head + 1))
        depth = next(depth for depth in depths if (self.tile_queries + self.tile_keys) * (depth // 4 | 1) <= room)
        room -= self.tile_keys * (self.tile_queries // 4 | 1)
        most = room // (ceil_div(head, self.lanes) * self.lanes // 4)
        values = max((n for n in range(4, most + 1, 4) if self.tile_keys % n == 0), default=0)
        return {"depth": depth, "values": values, "run": 4 if values % 8 else 8} if values else None


ATTENTION_TILES = {
    "64x64w": AttentionTile(64, 64, 8, 8),
    "64x64": AttentionTile(64, 64, 4, 8),
    "128x32": AttentionTile(128, 32, 8, 4),
    "64x40": AttentionTile(64, 40, 4, 8),  # two of these hold a prompt's 77 keys
    "32x80": AttentionTile(32, 80, 4, 16),
    "32x64": AttentionTile(32, 64, 4, 16),
    "32x32": AttentionTile(32, 32, 4, 8),
    "16x128": AttentionTile(16, 128, 4, 32),
}
PLAIN_COLUMNS = 40  # of the result, for each thread of plain_attention.cl
