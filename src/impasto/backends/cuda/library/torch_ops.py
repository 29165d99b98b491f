"""Every op in plain torch: the last resort, for what no other kernel takes and for when one fails to build.

Its temporaries come from torch's allocator, not from the arena. Ops run in bands, so those have a fixed bound.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch.nn import functional

from impasto.backends.cuda.kernel import Kernel, Launch, Site
from impasto.backends.cuda.packing import GATE_BLOCK
from impasto.backends.cuda.rounding import rotated, rounded
from impasto.graph import ops
from impasto.graph.activations import Activation, Function
from impasto.graph.coverage import Coverage

BAND = 1 << 22  # elements
TEMPORARY_BYTES = 416 << 20  # a few bands and cuDNN's workspace, in the graphs' pool and again outside it; measured
_ROW_FIELDS = ("x", "tail", "times", "y", "residual", "out", "x.scale", "out.scale")

# `completed` adds the products' prologues, rotations and moments, and `by_run` their `skip` and `lead`.
COVERAGE = Coverage(
    "The CUDA back end",
    {
        ops.Conv: "stride pad tail affine silu upsample image_bias residual band above moments",
        ops.Linear: "bias norm_gain norm_bias norm_eps tail affine silu activation gate residual fp8 moments "
        "skip glu q_gain k_gain head_eps rotations lead key_channels gain_offset int8 hadamard",
        ops.Quantise: "tail moments fp8 int8 hadamard",
        ops.HadamardTransform: "moments",
        ops.Emphasis: "",
        ops.GroupNorm: "tail image_bias silu moments",
        ops.GroupStats: "tail image_bias earlier running moments",
        ops.Norm: "heads rms gain bias scale shift gate residual moments fp8 int8 hadamard "
        "next_gain next_scale next_out",
        ops.Rope: "halves moments",
        ops.Attention: "causal key_heads scale bias cross eight_bit moments",
        ops.Pointwise: "tail upsample repeat activation slope slopes times scale shift y gate factor gain moments",
        ops.CopyTokens: "more first moments",
    },
)

_Band = dict[str, torch.Tensor]


def is_band(op: ops.Op) -> bool:
    """Whether the op is one band's share of a convolution or of a norm's statistics, which only torch runs."""
    return not op.options.isdisjoint(("band", "earlier", "running"))


def exact_cudnn() -> AbstractContextManager[None]:
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)


def _launches(site: Site[ops.Op]) -> Iterator[Launch]:
    COVERAGE.require(site.op)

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
        case ops.Linear():
            for images, band in _bands(site):
                band["out"].copy_(_linear(op, site, images, band))
        case ops.Norm():
            for images, band in _bands(site):
                normed = _modulated(_normalised(op, site, band["x"]), site, images)
                _store(_gated_and_added(normed, site, images, band), band, op.hadamard)
            if op.next_out:
                own = {field[5:]: tensor for field, tensor in site.tensors.items() if field.startswith("next_")}
                second = ops.Norm(out=op.next_out, x=op.out, eps=op.eps, rms=True, hadamard=op.hadamard)
                _run(replace(site, op=second, tensors=own | {"x": site["out"]}))
        case ops.Quantise():
            for _, band in _bands(site):
                _store(_joined(band), band, op.hadamard)
        case ops.HadamardTransform():
            for _, band in _bands(site):
                band["out"].copy_(rotated(band["x"], op.size))
        case ops.Emphasis():
            means = _by_token(site["x"]).mean(-1, keepdim=True, dtype=torch.float32)
            least, greatest = means.aminmax(dim=1, keepdim=True)
            levels = (means - least) / (greatest - least).clamp(1e-30)
            torch.mul(_by_token(site["x"]), levels, out=_by_token(site["out"]))
        case ops.Rope():
            _rotate(op, site)
        case ops.Pointwise():
            _pointwise(op, site)
        case ops.CopyTokens():
            for field, source, target, count in op.runs():
                # Without its axis, torch sees that a single image's run which lies in place needs no copy.
                run = _by_token(site[field]).narrow(1, source, count).squeeze(0)
                _by_token(site["out"]).narrow(1, target, count).squeeze(0).copy_(run)
        case _:
            raise NotImplementedError(type(op))


def _by_token(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(len(tensor), -1, tensor.shape[-1])


def _bands(site: Site[ops.Op]) -> Iterator[tuple[slice, _Band]]:
    """Which images, and some of their rows as [images, rows, channels]."""
    fields = [f for f in _ROW_FIELDS if f in site.tensors and (f != "out" or not isinstance(site.op, ops.GroupStats))]
    whole = {field: _by_token(site[field]) for field in fields}
    (images, rows, _), most = whole["x"].shape, max(1, BAND // sum(t.shape[-1] for t in whole.values()))
    together = max(1, most // rows)
    for image, row in product(range(0, images, together), range(0, rows, most)):
        chosen = slice(image, image + together)
        yield chosen, {field: tensor[chosen, row : row + most] for field, tensor in whole.items()}


def _joined(band: _Band) -> torch.Tensor:
    return torch.cat([band["x"], band["tail"]], -1) if "tail" in band else band["x"]


def _store(values: torch.Tensor, band: _Band, hadamard: int) -> None:
    if "out.scale" in band:
        values, band["out.scale"][...] = rounded(values, band["out"].dtype, hadamard)
    band["out"].copy_(values)


def _linear(op: ops.Linear, site: Site[ops.Op], images: slice, band: _Band) -> torch.Tensor:
    x = _joined(band)
    if op.byte_type:  # some rows at a time, since they are widened
        parts = site["weight"].split(max(1, BAND // op.x.channels))
        x = torch.cat([functional.linear(x.float(), part.float()) for part in parts], -1)
        x = x * band["x.scale"] * site["scales"] + site.tensors.get("bias", 0)
    else:
        x = functional.linear(x, site["weight"], site.get("bias"))
    if op.halves_channels:
        x = x.unflatten(-1, (-1, 2, GATE_BLOCK)).transpose(-2, -3).flatten(-3)
    x = x.chunk(2, -1)[0] * _activate(x.chunk(2, -1)[1], op.activation) if op.glu else _activate(x, op.activation)
    return _gated_and_added(x, site, images, band)


def _gated_and_added(x: torch.Tensor, site: Site[ops.Op], images: slice, band: _Band) -> torch.Tensor:
    if "gate" in site.tensors:
        x = x.float() * site["gate"][images, None]
    return x + band["residual"] if "residual" in band else x


def _normalised(op: ops.Norm, site: Site[ops.Op], x: torch.Tensor) -> torch.Tensor:
    if op.is_layer_norm:
        return functional.layer_norm(x, x.shape[-1:], site["gain"], site["bias"], op.eps)
    heads = x.unflatten(-1, (op.heads, -1)).float()
    if not op.rms:
        heads = heads - heads.mean(-1, keepdim=True)
    heads = heads * (heads.square().mean(-1, keepdim=True) + op.eps).rsqrt()
    return torch.flatten(heads * site.tensors.get("gain", 1) + site.tensors.get("bias", 0), -2)


def _modulated(x: torch.Tensor, site: Site[ops.Op], images: slice) -> torch.Tensor:
    if "scale" in site.tensors:
        x = x * (1 + site["scale"][images, None].float())
    return x + site["shift"][images, None] if "shift" in site.tensors else x


def _rotate(op: ops.Rope, site: Site[ops.Op]) -> None:
    x, out = (_by_token(site[field]).unflatten(-1, (op.heads, -1)) for field in ("x", "out"))
    pairs, axis = ((2, -1), -2) if op.halves else ((-1, 2), -1)
    most, sharers = max(1, BAND // op.x.channels), op.x.images // op.rotations.images
    for image, first in product(range(op.x.images), range(0, op.x.tokens, most)):
        tokens = slice(first, first + most)
        cos, sin = site["rotations"][image // sharers, tokens, None].unflatten(-1, (-1, 2)).unbind(-1)
        a, b = x[image, tokens].unflatten(-1, pairs).unbind(axis)
        out[image, tokens] = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)


def _pointwise(op: ops.Pointwise, site: Site[ops.Op]) -> None:
    if op.upsample or op.repeat:
        _spread(op, site)
        if op.options <= {"tail", "upsample", "repeat"}:
            return
        tensors = {field: tensor for field, tensor in site.tensors.items() if field != "tail"}
        site = replace(site, tensors=tensors | {"x": site["out"]})
    for images, band in _bands(site):
        x = _activate(_joined(band).float(), op.activation)
        if op.slopes or op.slope is not None:
            x = torch.where(x > 0, x, x * (site["slopes"] if op.slopes else op.slope or 0.0))
        x = _modulated(x * band["times"] if op.times else x, site, images)
        if op.y:
            y = band["y"].float() * site["gate"][images, None] if op.gate else band["y"].float()
            x = x + y * (op.factor * site.tensors.get("gain", 1))
        band["out"].copy_(x)


def _spread(op: ops.Pointwise, site: Site[ops.Op]) -> None:
    """Writes x and tail to `out`, upsampled and repeated."""
    sources = [site[field][:, None] for field in ("x", "tail") if field in site.tensors]
    targets = site["out"].unflatten(0, (op.x.images, -1)).split([x.shape[-1] for x in sources], -1)
    for x, out in zip(sources, targets, strict=True):
        if not op.upsample:
            out.copy_(x)
            continue
        for down, across in product(range(2), repeat=2):
            phase = out[:, :, down::2, across::2]
            phase.copy_(x[:, :, : phase.shape[2], : phase.shape[3]])


_FUNCTIONS: dict[Function, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "tanh": torch.tanh,
}


def _activate(x: torch.Tensor, activation: Activation | None) -> torch.Tensor:
    if activation == "geglu":
        value, gate = x.chunk(2, -1)
        return value * functional.gelu(gate)
    return _FUNCTIONS[activation](x) if activation else x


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
    if is_band(op):
        width, seen = means.shape[1] // op.groups, torch.full_like(mean, pixels)
        if "earlier" in site.tensors:
            before, their_mean, their_variance = (
                site["earlier"][..., None].expand(-1, -1, -1, width).flatten(2).unbind(1)
            )
            seen, distance = seen + before, their_mean - mean
            variance = (pixels * variance + before * (their_variance + distance.square() * pixels / seen)) / seen
            mean = mean + distance * before / seen
        if "running" in op.options:
            return torch.stack([seen, mean, variance], 1)[..., ::width]
    scale = site["gain"] * (variance + op.eps).rsqrt()
    return torch.stack([scale, site["bias"] + (added - mean) * scale], 1)


def _attend(op: ops.Attention, site: Site[ops.Op]) -> None:
    """torch streams over the keys if heads are multiples of 8, and otherwise holds all the scores."""
    q, k, v, out = (
        _by_token(site[name]).unflatten(-1, (-1, op.head_size)).transpose(1, 2) for name in ("q", "k", "v", "out")
    )
    if op.bias:
        _attend_with_bias(op, site["bias"], q, k, v, out)
        return
    held = op.heads * (op.keys if op.head_size % 8 else op.head_size)
    most = op.queries if op.causal else max(1, 2 * BAND // (op.q.images * held))
    # The torches that some hosts pin have no such argument.
    scaling: dict[str, Any] = {} if op.scale is None else {"scale": op.scale}
    for member, first in product(range(op.group), range(0, op.queries, most)):
        block = slice(None), slice(member, None, op.group), slice(first, first + most)
        out[block] = functional.scaled_dot_product_attention(q[block], k, v, None, 0.0, op.causal, **scaling)


def _attend_with_bias(op: ops.Attention, bias: torch.Tensor, *operands: torch.Tensor) -> None:
    """In float32, a head at a time: torch's own kernels would round the bias to the queries' type."""
    q, k, v, out = operands
    bias, most = bias.expand(-1, op.heads, op.queries, -1), max(1, BAND // op.keys)
    for image, head, first in product(range(op.q.images), range(op.heads), range(0, op.queries, most)):
        block = head, slice(first, first + most)
        scores = q[image][block].float() @ k[image, head // op.group].float().T / op.divisor
        scores += bias[image * len(bias) // op.q.images][block]
        if op.causal:
            scores += torch.full_like(scores, -torch.inf).triu(first + 1)
        out[image][block] = scores.softmax(-1) @ v[image, head // op.group].float()


def _convolve(op: ops.Conv, site: Site[ops.Op]) -> None:
    """In bands of the lines that the filter walks, which for a folded upsampler are the input's."""
    (images, height, width, _), weight = op.x.shape, site["weight"].permute(0, 3, 1, 2)
    lines, most = op.out.shape[1] >> op.upsample, max(1, BAND // (width * sum(weight.shape[:2])))
    together, shift = max(1, most // lines), (op.above >> op.upsample) - op.pad
    bias = site["bias"].repeat(4) if op.upsample else site["bias"]
    for image, first in product(range(0, images, together), range(0, lines, most)):
        chosen, end = slice(image, image + together), min(first + most, lines)
        top, bottom = first * op.stride + shift, (end - 1) * op.stride + shift + 3
        x = _joined({f: site[f][chosen, max(top, 0) : bottom] for f in ("x", "tail") if f in site.tensors})
        if op.affine:  # only in a band; elsewhere `completed` has applied it
            scale, offset = site["affine"][chosen, :, None, None].unbind(1)
            x = _activate(torch.addcmul(offset, x, scale), "silu" if op.silu else None).to(x.dtype)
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
