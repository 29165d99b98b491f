"""Every op in plain torch: the last resort, for old cards and for when another kernel fails to build.

Its temporaries come from torch's allocator, not from the arena.
"""

from collections.abc import Iterator

import torch
from torch.nn import functional

from impasto.backends.cuda.kernel import Kernel, Launch, Site
from impasto.backends.cuda.packing import GATE_BLOCK
from impasto.graph import ops


def _launches(site: Site[ops.Op]) -> Iterator[Launch]:
    def launch() -> None:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            site["out"].copy_(_evaluate(site).reshape(site.op.out.shape))

    yield launch


KERNEL = Kernel("torch", _launches)


def _evaluate(site: Site[ops.Op]) -> torch.Tensor:
    op = site.op
    if isinstance(op, ops.Attention):
        q, k, v = (site[name].reshape(op.q.images, -1, op.heads, op.head_size).transpose(1, 2) for name in "qkv")
        return functional.scaled_dot_product_attention(q, k, v, is_causal=op.causal).transpose(1, 2)
    x = torch.cat([site["x"], site["tail"]], -1) if "tail" in site.tensors else site["x"]
    match op:
        case ops.Conv():
            return _with_sums(_convolve(op, x, site["weight"], site["bias"]), site)
        case ops.Linear():
            x = functional.linear(x, site["weight"], site.get("bias"))
            if op.activation == "geglu":
                x = x.unflatten(-1, (-1, 2, GATE_BLOCK)).transpose(-2, -3).flatten(-3)
            return _with_sums(_activate(x, op.activation), site)
        case ops.GroupNorm():
            x = _with_sums(x.float(), site).movedim(-1, 1)
            x = functional.group_norm(x, op.groups, site["gain"].float(), site["bias"].float(), op.eps)
            return _activate(x.movedim(1, -1), "silu" if op.silu else None)
        case ops.GroupStats():
            grouped = _with_sums(x.float(), site).reshape(len(x), -1, op.groups, x.shape[-1] // op.groups)
            variance, mean = (
                s.repeat_interleave(grouped.shape[-1], 1) for s in torch.var_mean(grouped, (1, 3), correction=0)
            )
            scale = site["gain"] * (variance + op.eps).rsqrt()
            return torch.stack([scale, site["bias"] + (site.tensors.get("image_bias", 0) - mean) * scale], 1)
        case ops.LayerNorm():
            return functional.layer_norm(x, x.shape[-1:], site["gain"], site["bias"], op.eps)
        case ops.Activate():
            return _activate(x, op.activation)
        case ops.Upsample():
            return x.repeat_interleave(2, 1).repeat_interleave(2, 2)[:, : op.out.shape[1], : op.out.shape[2]]
        case ops.Repeat():
            return x.repeat_interleave(2, 0)
    return _with_sums(x, site)


def _with_sums(x: torch.Tensor, site: Site[ops.Op]) -> torch.Tensor:
    if (bias := site.get("image_bias")) is not None:
        x = x + bias[:, None, None]
    return sum((site[name] for name in ("y", "residual") if name in site.tensors), x)


def _activate(x: torch.Tensor, activation: ops.Activation | None) -> torch.Tensor:
    if activation == "geglu":
        value, gate = x.chunk(2, -1)
        return value * functional.gelu(gate)
    if activation == "quick_gelu":
        return x * torch.sigmoid(1.702 * x)
    return {"silu": functional.silu, "gelu": functional.gelu}[activation](x) if activation else x  # type: ignore[operator]


def _convolve(op: ops.Conv, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    x, weight = x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2)
    if op.upsample:
        images, height, width, _ = op.x.shape
        phases = functional.conv2d(x, weight, bias.repeat(4), padding=1).permute(0, 2, 3, 1).chunk(4, -1)
        out = x.new_empty(op.out.shape).view(images, height, 2, width, 2, -1)
        for phase, values in enumerate(phases):
            down, across = divmod(phase, 2)
            out[:, :, down, :, across] = values[:, down : down + height, across : across + width]
        return out.view(op.out.shape)
    if not op.pad:
        x = functional.pad(x, (0, 1, 0, 1))
    return functional.conv2d(x, weight, bias, op.stride, op.pad).permute(0, 2, 3, 1)
