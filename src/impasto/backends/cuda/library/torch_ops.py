"""Every op in plain torch: the last resort, for what no other kernel takes and for when one fails to build.

Its temporaries come from torch's allocator, not from the arena. Ops run in bands, so those have a fixed bound.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import product

import torch
from torch.nn import functional

from impasto.backends.cuda.kernel import FP8_MAX, Kernel, Launch, Site
from impasto.backends.cuda.packing import GATE_BLOCK
from impasto.graph import ops

BAND = 1 << 22  # elements
TEMPORARY_BYTES = 416 << 20  # a few bands and cuDNN's workspace, in the graphs' pool and again outside it; measured
_ROW_FIELDS = ("x", "tail", "y", "residual", "out")

_Band = dict[str, torch.Tensor]


def exact_cudnn() -> AbstractContextManager[None]:
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)


def _launches(site: Site[ops.Op]) -> Iterator[Launch]:
    def launch() -> None:
        with exact_cudnn():
            _run(site)

    yield launch


KERNEL = Kernel("torch", _launches)


def _run(site: Site[ops.Op]) -> None:
    op = site.op
    match op:
        case ops.Attention():
            _attend(op, site)
        case ops.Conv():
            _convolve(op, site)
        case ops.GroupStats():
            site["out"].copy_(_group_affine(op, site))
        case ops.GroupNorm():
            affine = _group_affine(op, site)[:, :, None]
            for images, band in _bands(site):
                normed = torch.addcmul(affine[images, 1], _joined(band), affine[images, 0])
                band["out"].copy_(_activate(normed, "silu" if op.silu else None))
        case ops.Upsample():
            for down, across in product(range(2), repeat=2):
                phase = site["out"][:, down::2, across::2]
                phase.copy_(site["x"][:, : phase.shape[1], : phase.shape[2]])
        case ops.Repeat():
            site["out"].unflatten(0, (-1, 2)).copy_(site["x"][:, None])
        case _:
            for images, band in _bands(site):
                result = _by_row(op, site, _joined(band))
                if "image_bias" in site.tensors:
                    result = result + site["image_bias"][images, None]
                if isinstance(op, ops.Add | ops.AddScaled):
                    factor = op.scale * site.tensors.get("gain", 1) if isinstance(op, ops.AddScaled) else 1
                    result = result + band["y"].float() * factor
                band["out"].copy_(result + band["residual"] if "residual" in band else result)


def _bands(site: Site[ops.Op]) -> Iterator[tuple[slice, _Band]]:
    """Which images, and some of their rows as [images, rows, channels]."""
    fields = [f for f in _ROW_FIELDS if f in site.tensors and (f != "out" or not isinstance(site.op, ops.GroupStats))]
    whole = {field: site[field].view(len(site["x"]), -1, site[field].shape[-1]) for field in fields}
    (images, rows, _), most = whole["x"].shape, max(1, BAND // sum(t.shape[-1] for t in whole.values()))
    together = max(1, most // rows)
    for image, row in product(range(0, images, together), range(0, rows, most)):
        chosen = slice(image, image + together)
        yield chosen, {field: tensor[chosen, row : row + most] for field, tensor in whole.items()}


def _joined(band: _Band) -> torch.Tensor:
    return torch.cat([band["x"], band["tail"]], -1) if "tail" in band else band["x"]


def _by_row(op: ops.Op, site: Site[ops.Op], x: torch.Tensor) -> torch.Tensor:
    match op:
        case ops.Linear():
            if op.fp8:
                x = functional.linear(x.float(), site["weight"].float()) * site["scales"][0]
                x = x * site.tensors.get("x.scale", 1) + site.tensors.get("bias", 0)
            else:
                x = functional.linear(x, site["weight"], site.get("bias"))
            if op.activation == "geglu":
                x = x.unflatten(-1, (-1, 2, GATE_BLOCK)).transpose(-2, -3).flatten(-3)
            x = _activate(x, op.activation)
            return (x / site["out.scale"].copy_(site["scales"][1:])).clamp(-FP8_MAX, FP8_MAX) if op.out.fp8 else x
        case ops.LayerNorm():
            return functional.layer_norm(x, x.shape[-1:], site["gain"], site["bias"], op.eps)
        case ops.Activate():
            return _activate(x, op.activation)
        case ops.Rectify():
            return torch.where(x > 0, x, x * site.tensors.get("slopes", op.slope))
    return x


def _activate(x: torch.Tensor, activation: ops.Activation | None) -> torch.Tensor:
    if activation == "geglu":
        value, gate = x.chunk(2, -1)
        return value * functional.gelu(gate)
    if activation == "quick_gelu":
        return x * torch.sigmoid(1.702 * x)
    return {"silu": functional.silu, "gelu": functional.gelu}[activation](x) if activation else x  # type: ignore[operator]


def _group_affine(op: ops.GroupOp, site: Site[ops.Op]) -> torch.Tensor:
    """As GroupStats defines it. Sums are of differences from the first pixel, so the variance survives a large mean."""
    images, pixels = op.x.images, op.x.rows // op.x.images
    first = {f: site[f].view(images, pixels, -1)[:, 0] for f in ("x", "tail") if f in site.tensors}
    pivot = _joined(first).to(torch.float32, copy=True)
    total, squares = torch.zeros_like(pivot), torch.zeros_like(pivot)
    for chosen, band in _bands(site):
        differences = _joined(band) - pivot[chosen, None]
        total[chosen] += differences.sum(1)
        squares[chosen] += differences.square_().sum(1)

    def by_group(values: torch.Tensor) -> torch.Tensor:
        grouped = values.view(images, op.groups, -1)
        return grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1)

    added, offset = site.tensors.get("image_bias", 0), total / pixels
    means = pivot + offset + added
    mean = by_group(means)
    variance = by_group(squares / pixels - offset.square() + (means - mean).square()).clamp(min=0)
    scale = site["gain"] * (variance + op.eps).rsqrt()
    return torch.stack([scale, site["bias"] + (added - mean) * scale], 1)


def _attend(op: ops.Attention, site: Site[ops.Op]) -> None:
    """torch streams over the keys if heads are multiples of 8, and otherwise holds all the scores."""
    q, k, v, out = (
        site[name].view(op.q.images, -1, op.heads, op.head_size).transpose(1, 2) for name in ("q", "k", "v", "out")
    )
    held = op.heads * (op.keys if op.head_size % 8 else op.head_size)
    most = op.queries if op.causal else max(1, 2 * BAND // (op.q.images * held))
    for block, result in zip(q.split(most, 2), out.split(most, 2), strict=True):
        result.copy_(functional.scaled_dot_product_attention(block, k, v, is_causal=op.causal))


def _convolve(op: ops.Conv, site: Site[ops.Op]) -> None:
    """In bands of the lines that the filter walks, which for a folded upsampler are the input's."""
    (images, height, width, _), weight = op.x.shape, site["weight"].permute(0, 3, 1, 2)
    lines, most = height if op.upsample else op.out.shape[1], max(1, BAND // (width * sum(weight.shape[:2])))
    together = max(1, most // lines)
    bias = site["bias"].repeat(4) if op.upsample else site["bias"]
    for image, first in product(range(0, images, together), range(0, lines, most)):
        chosen, end = slice(image, image + together), min(first + most, lines)
        top, bottom = first * op.stride - op.pad, (end - 1) * op.stride - op.pad + 3
        x = _joined({f: site[f][chosen, max(top, 0) : bottom] for f in ("x", "tail") if f in site.tensors})
        x = functional.pad(x, (0, 0, op.pad, 1, max(-top, 0), max(bottom - height, 0)))
        result = functional.conv2d(x.permute(0, 3, 1, 2), weight, bias, op.stride).permute(0, 2, 3, 1)
        if op.upsample:
            for (down, across), phase in zip(product(range(2), repeat=2), result.chunk(4, -1), strict=True):
                target = site["out"][chosen, 2 * first + down : 2 * end : 2, across::2]
                target.copy_(phase[:, down : down + end - first, across : across + width])
            continue
        if op.image_bias:
            result += site["image_bias"][chosen, None, None]
        if op.residual:
            result += site["residual"][chosen, first:end]
        site["out"][chosen, first:end] = result
