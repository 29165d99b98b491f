"""Builds and launches product.cu."""

import ctypes
from collections.abc import Collection, Iterator
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

import torch

from impasto.backends.cuda import driver
from impasto.backends.cuda.card import Card
from impasto.backends.cuda.hopper.sources import Divisor, assemble, divisor, wgmma
from impasto.backends.cuda.hopper.tiling import PATCH, WIDE_TILES, Tile, Tiling, ranked
from impasto.backends.cuda.kernel import FP8, Kernel, Launch, Site
from impasto.backends.cuda.modules import Module, ModuleLaunch
from impasto.backends.cuda.product import Product
from impasto.graph.ops import Conv, Linear
from impasto.graph.values import Precision, ceil_div

CANDIDATES = 6
EARLY_SLOTS = 3  # more would queue ahead of the first input, and delay the first product
HEAD = 128  # the size of the heads that the epilogue can rotate
_HEAD_AND_HALF = 192  # see work.cuh

_POINTERS = "out bias image_bias gate added affine norm_moments row_moments channel_moments scales x_scale"
_HEAD_POINTERS = "q_gain k_gain rotations"
_SIZES = "rows columns channels tail_channels side stride pad out_height out_width"
_INTEGERS = f"{_SIZES} bias_stride gated silu has_residual paired early units clusters down_first"
_DIVISORS = "cluster splits chunks inner across line lines pixels"


class ProductParams(ctypes.Structure):
    _fields_ = (
        *((name, driver.TensorMap) for name in ("x", "tail", "weight", "residual")),
        *((name, ctypes.c_void_p) for name in _POINTERS.split()),
        *((name, ctypes.c_int) for name in _INTEGERS.split()),
        *((name, Divisor) for name in _DIVISORS.split()),
        ("eps", ctypes.c_float),
        *((name, ctypes.c_void_p) for name in _HEAD_POINTERS.split()),
        *((name, Divisor) for name in ("band", "last_inner")),
        *((name, ctypes.c_int) for name in ("whole_bands", "tiles", "k_start", "v_start")),
        ("gain_offset", ctypes.c_float),
    )


class Extras(NamedTuple):
    """What only some products need is compiled in only where it is used, so that it costs others nothing."""

    has_gate: bool = False
    gelu_tanh: bool = False
    swiglu: bool = False
    rotates: bool = False
    wide: bool = False  # tiles are dealt out in bands, and what only UNets need is left out
    fp8: bool = False
    int8: bool = False
    gelu: bool = False  # the exact one, where it gates nothing
    adds: bool = False  # a wide product's residual
    norms: bool = False  # its rows have yet to be divided by their deviation

    @staticmethod
    def of(op: Conv | Linear) -> "Extras":
        if isinstance(op, Conv):
            return Extras()
        wide = Product.of(op).is_wide
        return Extras(
            has_gate=op.gate is not None,
            gelu_tanh=op.activation == "gelu_tanh",
            swiglu=op.activation == "silu",
            rotates=op.rotations is not None,
            wide=wide,
            fp8=op.fp8,
            int8=op.int8,
            gelu=op.activation == "gelu" and not op.glu,
            adds=wide and op.residual is not None,
            norms=op.norm_gain is not None,
        )


def supports(op: Conv | Linear, precision: Precision) -> bool:
    p = Product.of(op)
    widths = [p.channels, p.tail_channels]
    if isinstance(op, Conv) and op.image_bias:
        widths += [op.image_bias.start, op.image_bias.stride]
    if isinstance(op, Linear) and op.gate:
        widths += [op.gate.start, op.gate.stride]
    thin = isinstance(op, Conv) and p.columns < 8 and not (op.image_bias or op.residual or op.out.moments)
    widths += [] if thin else [op.out.channels]
    if p.is_wide and (op.out.moments or "norm_gain" in op.weights):
        return False
    activations = ("gelu", "gelu_tanh", "silu") if p.gated else (None, "gelu", "gelu_tanh")
    return precision != "f32" and p.activation in activations and all(n % 8 == 0 for n in widths)


def tilings(op: Conv | Linear, precision: Precision, card: Card) -> list[Tiling]:
    if not supports(op, precision):
        return []
    # Channel moments are added up within a warpgroup, which a split into more than two would tear apart.
    most_splits = 2 if op.out.moments == "channel" else 8
    found = ranked(Product.of(op), card.clusters, most_splits=most_splits, normed=op.affine is not None)
    tiles = _suitable([tiling.tile for tiling in found], op)
    return [tiling for tiling in found if tiling.tile in tiles][:CANDIDATES]


def _suitable(tiles: Collection[Tile], op: Conv | Linear) -> list[Tile]:
    """Those that do the op's rotations, if it has any and some can."""
    return [tile for tile in tiles if _rotates(tile, op)] or list(tiles)


def done_by(tile: Tile, op: Conv | Linear) -> set[str]:
    """What `completed` need not add."""
    return {"moments", *["affine"] * tile.halo, *["rotations"] * _rotates(tile, op)}


def _rotates(tile: Tile, op: Conv | Linear) -> bool:
    """A tile has to hold whole heads of only one of q, k and v, or a head of q or k and half a head of v."""
    if not isinstance(op, Linear) or not op.rotations or op.rotations.channels != HEAD:
        return False
    if tile.columns == _HEAD_AND_HALF:
        return len(set(op.head_channels)) == 1
    return tile.columns % HEAD == 0 and all(channels % tile.columns == 0 for channels in op.head_channels)


def kernel(tiling: Tiling) -> Kernel:
    return Kernel(tiling.name, partial(_launches, tiling))


@cache
def module(tile: Tile, dtype: torch.dtype, extras: Extras = Extras()) -> Module:  # noqa: B008 (it is a tuple)
    operands = FP8 if extras.fp8 else torch.int8 if extras.int8 else dtype
    settings = {"BN": tile.columns, "SLABS": tile.slabs, "ALTERNATE": tile.alternate, "HALO": tile.halo}
    settings |= {"STAGES": tile.stages, "BF16": dtype == torch.bfloat16}
    settings |= {name.upper(): setting for name, setting in extras._asdict().items()}
    names = [
        "work.cuh",
        "halo.cuh" if tile.halo else "gathered.cuh",
        "epilogue.cuh",
        "factors.cuh",
        "store.cuh",
        "product.cu",
    ]
    return Module(
        "product",
        assemble(settings, wgmma("wgmma", tile.columns, operands), names, ProductParams),
        384,
        tile.shared_bytes,
    )


def _launches(tiling: Tiling, site: Site[Conv | Linear]) -> Iterator[Launch]:
    clusters = tiling.units(Product.of(site.op))
    if tiling.splits == 1:  # persistent: each block takes every so-manyth tile
        clusters = min(clusters, site.card.clusters[tiling.cluster - 1])
    params = partial(_params, tiling, site, clusters)
    dtype, extras = site.dtype, Extras.of(site.op)
    tiles = _suitable(WIDE_TILES, site.op) if extras.wide else []
    code, *siblings = (module(tile, dtype, extras) for tile in (tiling.tile, *tiles))
    yield ModuleLaunch(site.card, code, params, (clusters * tiling.cluster,), tiling.cluster, siblings)


def _params(tiling: Tiling, site: Site[Conv | Linear], clusters: int) -> ProductParams:
    op, product, params = site.op, Product.of(site.op), driver.aligned_structure(ProductParams)
    _map_tensors(params, tiling, site)
    for field in ("out", "bias", "image_bias", "gate", "affine", "scales", "x.scale", *_HEAD_POINTERS.split()):
        setattr(params, field.replace(".", "_"), site.address(field))
    params.added = site.address("residual")
    for field in _SIZES.split():
        setattr(params, field, getattr(product, field))
    params.channels >>= product.in_bytes  # to all but the tensor cores, two bytes are one element
    if op.out.moments:
        setattr(params, f"{op.out.moments}_moments", site.address("out.moments"))
    if isinstance(op, Linear) and op.norm_gain:
        params.norm_moments, params.eps = site.address("x.moments"), op.norm_eps
    if isinstance(op, Linear) and op.rotations:
        params.eps, params.gain_offset = op.head_eps, op.gain_offset
        params.k_start, params.v_start = accumulate(op.head_channels)
    if isinstance(op, Conv) and op.image_bias:
        params.bias_stride = op.image_bias.stride
    if isinstance(op, Linear) and op.gate:
        params.bias_stride = op.gate.stride
    params.gated, params.silu, params.has_residual = product.gated, op.silu, op.residual is not None
    params.paired, params.units, params.clusters = tiling.paired, tiling.units(product), clusters
    # Weights that lie in the arena may be the work of the kernel before.
    in_arena = site["weight"].untyped_storage().data_ptr() == site.scratch.untyped_storage().data_ptr()
    params.early = 0 if in_arena else EARLY_SLOTS
    params.down_first = site["weight"].nbytes > site["x"].nbytes  # the larger operand is read once

    (down, across), (tall, wide) = tiling.grid(product), PATCH if tiling.tile.halo else (1, 1)
    inner = down if params.down_first else across * product.phases
    if product.is_wide:
        down, inner = ceil_div(product.rows, tiling.tile.rows), tiling.band(product)
        (params.whole_bands, rest), params.tiles = divmod(down, inner), down * across
        params.band, params.last_inner = divisor(inner * across), divisor(rest or inner)
    pixels = op.x.tokens if isinstance(op, Linear) else product.out_height * product.out_width
    places = (product.out_width // wide, product.out_height // tall, pixels)
    divisors = (tiling.cluster, tiling.splits, product.chunks, inner, across, *places)
    for field, value in zip(_DIVISORS.split(), divisors, strict=True):
        setattr(params, field, divisor(value))
    return params


def _map_tensors(params: ProductParams, tiling: Tiling, site: Site[Conv | Linear]) -> None:
    op, tile = site.op, tiling.tile
    in_thirds = tile.columns == _HEAD_AND_HALF and _rotates(tile, op)
    driver.map_boxes(params.weight, site["weight"].flatten(1), tile.columns // (3 if in_thirds else 1 + tiling.paired))
    for field in ("x", "tail", "residual"):
        into, tensor = getattr(params, field), site.get(field)
        if tensor is None:
            continue
        if tile.halo:
            driver.map_boxes(into, tensor, 1, *(side + 2 * (field != "residual") for side in PATCH))
        elif isinstance(op, Conv) and field != "residual":
            driver.map_pixels(into, tensor, tile.rows, op.stride, op.pad)
        else:
            driver.map_boxes(into, tensor.flatten(0, -2), tile.rows)
