"""Z-Image's transformer: picture and text are refined apart, and then pass one stack of blocks together."""

from collections.abc import Sequence
from dataclasses import dataclass

from impasto.graph.builder import Builder, Rewrite
from impasto.graph.graph import Graph
from impasto.graph.values import Rate, Value, ceil_div
from impasto.models.step_cache import LAST_BLOCK
from impasto.models.transformer import (
    ROTATIONS,
    TIME_WIDTH,
    Rotary,
    TransformerConfig,
    after_block,
    embedder,
    normed_heads,
    rotary_attention,
    swiglu,
)

TOKEN_MULTIPLE = 32  # picture and text are each filled up to this with a learned token, which is attended to
# What trained attention and feed-forward layers put out passes float16's range. A norm follows each, so it can shrink.
_F16_BRANCH_SCALE = 1 / 128


@dataclass(frozen=True)
class ZImageConfig(TransformerConfig):
    width: int = 3840
    hidden_width: int = 10240
    blocks: int = 30
    refiner_blocks: int = 2
    channels: int = 64  # of a token
    context_width: int = 2560
    embedder_width: int = 1024
    rotary: Rotary = Rotary((32, 48, 48), 256.0)  # noqa: RUF009 (it is frozen)
    eps: float = 1e-5


def padded(tokens: int) -> int:
    return ceil_div(tokens, TOKEN_MULTIPLE) * TOKEN_MULTIPLE


def z_image(
    config: ZImageConfig,
    images: int,
    tokens: int,
    text_tokens: int,
    *,
    paired: bool = False,
    f16: bool = False,
    rewrites: Sequence[Rewrite] = (),
) -> Graph:
    """latent [images, tokens, channels] -> prediction [rows, tokens, channels], which is minus the velocity.

    `text_tokens` counts the padding. There, "context" and "text_kept" are 0 and "text_padding" is 1.
    """
    g, rows, scale = Builder(rewrites=rewrites), images * (1 + paired), _F16_BRANCH_SCALE if f16 else 1.0
    time = g.input("time", images, TIME_WIDTH, rate=Rate.TIMESTEP)
    time = embedder(g / "t_embedder", time, config.embedder_width, min(config.width, TIME_WIDTH))

    def refined(name: str, x: Value, table: str, time: Value | None, count: int) -> Value:
        rotations = g.table(table, 1, x.tokens, config.head_size, rate=Rate.JOB)
        for index in range(count):
            before, x = x, _block(g / f"{name}.{index}", x, time, rotations, config, scale)
            if table == ROTATIONS:
                after_block(g, index, before, x, range(tokens))
        return x

    image = g.linear("x_embedder", g.input("latent", images, tokens, config.channels), config.width)
    if spare := padded(tokens) - tokens:
        ones = g.input("image_padding", images, spare, 1, rate=Rate.JOB)
        image = g.join_tokens(image, g.learned_token("x_pad_token.weight", ones, config.width))
    image = refined("noise_refiner", image, "image_rotations", time, config.refiner_blocks)
    if paired:  # nothing so far has seen the prompt
        image, time = g.repeat(image), g.repeat(time)
    text = refined(
        "context_refiner", _text(g, config, rows, text_tokens), "text_rotations", None, config.refiner_blocks
    )
    x = refined("layers", g.join_tokens(image, text), ROTATIONS, time, config.blocks)

    g /= "final_layer"
    x = g.tap(LAST_BLOCK, g.slice_tokens(x, 0, tokens))
    x = g.modulate(g.normalise(x), g.linear("mod", g.silu(time), config.width))
    return g.graph(prediction=g.linear("linear", x, config.channels))


def _text(g: Builder, config: ZImageConfig, rows: int, tokens: int) -> Value:
    context = g.input("context", rows, tokens, config.context_width, rate=Rate.PROMPT)
    x = g.linear("cap_embedder.1", g.rms_norm("cap_embedder.0", context, config.eps), config.width, bias=False)
    # A real token gets the layer's bias, and padding the learned token in its place.
    for name, weight in (("text_kept", "cap_embedder.1.bias"), ("text_padding", "cap_pad_token.weight")):
        x = g.add(x, g.learned_token(weight, g.input(name, rows, tokens, 1, rate=Rate.PROMPT), config.width))
    return x


def _block(g: Builder, x: Value, time: Value | None, rotations: Value, config: ZImageConfig, scale: float) -> Value:
    width = config.width
    mods = g.split(g.linear("mod", time, 4 * width), *[width] * 4) if time else []

    def attention(h: Value) -> Value:
        q, k, v = normed_heads(g, h, width // config.head_size, 1e-5, bias=False)
        return g.linear("proj", g.scaled(rotary_attention(g, q, k, v, rotations), scale), width, bias=False)

    def feed_forward(h: Value) -> Value:
        return g.linear("mlp_down", swiglu(g, h, config.hidden_width, scale), width, bias=False)

    for at, name, branch in ((0, "attention", attention), (2, "ffn", feed_forward)):
        h = g.rms_norm(f"{name}_norm1", x, config.eps)
        h = g.rms_norm(f"{name}_norm2", branch(g.modulate(h, mods[at]) if mods else h), config.eps * scale**2)
        x = g.add_gated(x, h, g.activate(mods[at + 1], "tanh")) if mods else g.add(x, h)
    return x
