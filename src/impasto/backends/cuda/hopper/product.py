"""Builds and launches product.cu."""

import ctypes
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from functools import cache, partial
from importlib.resources import files

import torch

from impasto.backends.cuda.card import Card
from impasto.backends.cuda.hopper import driver, nvrtc
from impasto.backends.cuda.hopper.tiling import Tile, Tiling, ranked
from impasto.backends.cuda.kernel import CompiledLaunch, Kernel, Launch, Site
from impasto.backends.cuda.product import Product
from impasto.graph.ops import Conv, Linear
from impasto.graph.values import Precision

CANDIDATES = 8
MOST_PREFETCH_BYTES = 16 << 20  # a third of L2, so that the running product keeps its own operands there

_POINTERS = "out bias image_bias residual norm_moments row_moments channel_moments upcoming"
_INTEGERS = (
    "upcoming_lines rows columns channels tail_channels side stride pad out_height out_width "
    "bias_stride gated paired splits down across down_first"
)


class Params(ctypes.Structure):
    _fields_ = (
        *((name, driver.TensorMap) for name in ("x", "tail", "weight")),
        *((name, ctypes.c_void_p) for name in _POINTERS.split()),
        *((name, ctypes.c_int) for name in _INTEGERS.split()),
        ("eps", ctypes.c_float),
        ("padding", ctypes.c_char * 56),
    )


def supports(op: Conv | Linear, precision: Precision) -> bool:
    p = Product.of(op)
    widths = (p.channels, p.tail_channels, op.out.channels, op.out.stride)
    views = (op.image_bias.start, op.image_bias.stride) if isinstance(op, Conv) and op.image_bias else ()
    return precision != "f32" and p.activation in (None, "geglu") and all(n % 8 == 0 for n in (*widths, *views))


def kernels(op: Conv | Linear, precision: Precision, card: Card) -> list[Kernel]:
    if not supports(op, precision):
        return []
    # Channel moments are added up within a warpgroup, which a split into more than two would tear apart.
    tilings = ranked(Product.of(op), card.clusters, most_splits=2 if op.out.moments == "channel" else 8)
    return [Kernel(tiling.name, partial(_launches, tiling)) for tiling in tilings[:CANDIDATES]]


def source(tile: Tile, dtype: torch.dtype) -> str:
    bf16, count = dtype == torch.bfloat16, tile.columns // 2
    settings = {
        "BN": tile.columns,
        "SLABS": tile.slabs,
        "ALTERNATE": tile.alternate,
        "STAGES": tile.stages,
        "BF16": bf16,
    }
    kind = "bf16" if bf16 else "f16"
    # The instruction names each of its registers, so C++ templates cannot write it.
    registers = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    wgmma = (
        f'INLINE void wgmma(float (&sums)[{count}], uint64 a, uint64 b) {{ asm volatile("wgmma.mma_async.sync.aligned'
        f'.m64n{tile.columns}k16.f32.{kind}.{kind} {{{registers}}}, %{count}, %{count + 1}, 1, 1, 1, 0, 0;"'
        f' : {outputs} : "l"(a), "l"(b)); }}'
    )
    ptx, kernel = (files(__package__).joinpath(name).read_text("utf-8") for name in ("ptx.cuh", "product.cu"))
    mirrored = f"static_assert(sizeof(Params) == {ctypes.sizeof(Params)});"
    defines = (f"#define {name} {int(value)}" for name, value in settings.items())
    return "\n".join((*defines, ptx.replace("#pragma once", ""), wgmma, kernel, mirrored))


_compiling: dict[tuple[Tile, torch.dtype], Future[bytes]] = {}


def compile_tile(tile: Tile, dtype: torch.dtype, pool: Executor) -> None:
    if (tile, dtype) not in _compiling:
        _compiling[tile, dtype] = pool.submit(nvrtc.cubin, source(tile, dtype))


@cache
def function(tile: Tile, dtype: torch.dtype, device: torch.device) -> driver.Function:
    started = _compiling.get((tile, dtype))
    binary = started.result() if started else nvrtc.cubin(source(tile, dtype))
    return driver.Function(binary, "product", 384, tile.shared_bytes)


class _ProductLaunch(CompiledLaunch):
    def __init__(self, tiling: Tiling, site: Site[Conv | Linear]) -> None:
        self._tiling, self._site = tiling, site
        product = Product.of(site.op)
        clusters = tiling.units(product)
        if tiling.splits == 1:  # persistent: each block takes every so-manyth tile
            clusters = min(clusters, site.card.clusters[tiling.cluster - 1])
        self._blocks = clusters * tiling.cluster
        self._params: Params | None = None

    def compile(self, pool: Executor) -> None:
        compile_tile(self._tiling.tile, self._site.dtype, pool)

    def __call__(self) -> None:
        card = self._site.card
        self._params = self._params or _params(self._tiling, self._site)
        loaded = function(self._tiling.tile, self._site.dtype, card.device)
        loaded.launch(self._params, self._blocks, self._tiling.cluster, overlap=card.overlaps_launches)


def _launches(tiling: Tiling, site: Site[Conv | Linear]) -> Iterator[Launch]:
    yield _ProductLaunch(tiling, site)


def _params(tiling: Tiling, site: Site[Conv | Linear]) -> Params:
    op, tile, product = site.op, tiling.tile, Product.of(site.op)
    params = driver.aligned_structure(Params)
    for field in ("x", "tail"):
        if (tensor := site.get(field)) is None:
            continue
        if isinstance(op, Conv):
            driver.map_pixels(getattr(params, field), tensor, tile.rows, op.stride, op.pad)
        else:
            driver.map_rows(getattr(params, field), tensor.flatten(0, -2), tile.rows)
    driver.map_rows(params.weight, site["weight"].flatten(1), tile.columns // (1 + tiling.paired))

    for field in ("out", "bias", "image_bias", "residual"):
        setattr(params, field, site.address(field))
    for field in ("rows", "columns", "channels", "tail_channels", "side", "stride", "pad", "out_height", "out_width"):
        setattr(params, field, getattr(product, field))
    if op.out.moments:
        setattr(params, f"{op.out.moments}_moments", site.address("out.moments"))
    if isinstance(op, Linear) and op.norm_gain:
        params.norm_moments, params.eps = site.address("x.moments"), op.norm_eps
    if isinstance(op, Conv) and op.image_bias:
        params.bias_stride = op.image_bias.stride
    if site.upcoming is not None:
        params.upcoming = site.upcoming.data_ptr()
        params.upcoming_lines = min(site.upcoming.nbytes, MOST_PREFETCH_BYTES) // 128
    params.gated, params.paired, params.splits = product.activation == "geglu", tiling.paired, tiling.splits
    params.down, params.across = tiling.grid(product)
    params.down_first = site["weight"].nbytes > site["x"].nbytes  # the larger operand is read once
    return params
