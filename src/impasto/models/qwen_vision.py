"""The vision towers of Qwen2.5-VL and Qwen3-VL, which turn a picture into tokens for their text layers."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from impasto.graph.builder import Builder
from impasto.graph.values import Value
from impasto.models.transformer import Rotary
from impasto.tensors.stored import Floats

POSITION_TABLE = "visual.pos_embed.weight"  # Qwen3-VL's. The host resamples it, so it never reaches a device
MERGED = 2  # a token is this many patches square
HEADS = 16

_EPS = 1e-6
_FRAMES = 2  # a picture is shown as this many equal frames
_WINDOW = 8  # the side, in patches, of the squares within which most of Qwen2.5-VL's blocks attend
_WHOLE_EVERY = 8  # of its blocks, the last of each so many attends to the whole picture
_CLIP_MEAN, _CLIP_DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True)
class TowerConfig:
    width: int
    hidden_width: int
    blocks: int
    patch: int  # in pixels
    out_width: int
    third: bool  # whether it is Qwen3-VL's
    deep: tuple[int, ...] = ()  # the blocks whose results are added after the first text layers
    # How an mmproj file has cut the layers, which cannot be joined without reading them.
    frames_apart: bool = False
    heads_apart: bool = False


def tower(g: Builder, config: TowerConfig, prefix: str, tokens: int) -> list[Value]:
    """A picture's features, [1, tokens, out], then those of the `deep` blocks. Inputs' names start with `prefix`."""
    g, count, size = g / "visual", tokens * MERGED**2, 3 * config.patch**2
    patches = g.input(f"{prefix}patches", 1, count, size * (1 if config.frames_apart else _FRAMES))
    x = g.linear("patch_embed.proj", patches, config.width, bias=config.third)
    if config.frames_apart:
        x = g.add(x, g.linear("patch_embed.second", patches, config.width, bias=False))
    if config.third:
        x = g.add(x, g.input(f"{prefix}places", 1, count, config.width))
    rotations = g.table(f"{prefix}rotations", 1, count, config.width // HEADS)
    windows, deep = None if config.third else g.table(f"{prefix}windows", 1, 1, count, count), list[Value]()
    for index in range(config.blocks):
        x = _block(g / f"blocks.{index}", x, rotations, windows if (index + 1) % _WHOLE_EVERY else None, config)
        if index in config.deep:
            merger = g / f"deepstack_merger_list.{len(deep)}"
            deep.append(_projected(merger, merger.layer_norm("norm", _merged(g, x), _EPS), config))
    x = _norm(g, "merger.norm" if config.third else "merger.ln_q", x, config)
    return [_projected(g / "merger", _merged(g, x), config), *deep]


def tower_inputs(config: TowerConfig, pixels: NDArray[np.uint8], table: Floats | None) -> Mapping[str, Floats]:
    """For RGB pixels whose sides are whole tokens. `table` is POSITION_TABLE's values."""
    mean, deviation = (0.5, 0.5) if config.third else (_CLIP_MEAN, _CLIP_DEVIATION)
    values = (pixels / np.float32(255) - np.asarray(mean, np.float32)) / np.asarray(deviation, np.float32)
    height, width = (side // config.patch for side in pixels.shape[:2])
    # The patches of one token lie together.
    grid = np.indices((height, width)).reshape(2, height // MERGED, MERGED, width // MERGED, MERGED)
    rows, columns = places = grid.swapaxes(2, 3).reshape(2, -1)
    patches = values.reshape(height, config.patch, width, config.patch, 3).transpose(0, 2, 4, 1, 3)[rows, columns]
    inputs = {
        "patches": patches[:, :, None].repeat(1 if config.frames_apart else _FRAMES, 2).reshape(len(rows), -1),
        "rotations": Rotary((config.width // HEADS // 2,) * 2, 10000.0).table(places.T),
    }
    if table is not None:
        inputs["places"] = _resampled(table, height, width)[rows, columns]
    else:
        window = rows // _WINDOW * width + columns // _WINDOW
        inputs["windows"] = np.where(window[:, None] == window, np.float32(0), np.float32(-np.inf))[None]
    return {name: array[None] for name, array in inputs.items()}


def _resampled(table: Floats, height: int, width: int) -> Floats:
    """A square table at another size, bilinearly and with its corners kept."""
    side = round(len(table) ** 0.5)
    down, across = (
        np.maximum(0, 1 - abs(np.linspace(0, side - 1, count)[:, None] - np.arange(side))).astype(np.float32)
        for count in (height, width)
    )
    return np.asarray(across @ (down @ table.reshape(side, -1)).reshape(height, side, -1))


def _norm(g: Builder, name: str, x: Value, config: TowerConfig) -> Value:
    return g.layer_norm(name, x, _EPS) if config.third else g.rms_norm(name, x, _EPS)


def _block(g: Builder, x: Value, rotations: Value, windows: Value | None, config: TowerConfig) -> Value:
    h, width = _norm(g, "norm1", x, config), config.width
    if config.heads_apart:
        q, k, v = (g.linear(f"attn.{name}", h, width) for name in "qkv")
    else:
        q, k, v = g.split(g.linear("attn.qkv", h, 3 * width), width, width, width)
    q, k = (g.rope(each, rotations, halves=True) for each in (q, k))
    x = g.add(x, g.linear("attn.proj", g.attention(q, k, v, HEADS, bias=windows), width))
    h = _norm(g, "norm2", x, config)
    if config.third:
        hidden = g.activate(g.linear("mlp.linear_fc1", h, config.hidden_width), "gelu_tanh")
        return g.add(x, g.linear("mlp.linear_fc2", hidden, width))
    gate, up = (g.linear(f"mlp.{name}_proj", h, config.hidden_width) for name in ("gate", "up"))
    return g.add(x, g.linear("mlp.down_proj", g.gated(gate, "silu", up), width))


def _merged(g: Builder, x: Value) -> Value:
    return g.reshape(x, 1, x.tokens // MERGED**2, x.channels * MERGED**2)


def _projected(g: Builder, x: Value, config: TowerConfig) -> Value:
    first, second = ("linear_fc1", "linear_fc2") if config.third else ("mlp.0", "mlp.2")
    return g.linear(second, g.activate(g.linear(first, x, x.channels), "gelu"), config.out_width)
