"""SD 3.5's transformer: double blocks as in FLUX.1, with a table of positions in place of rotations."""

from collections.abc import Sequence
from dataclasses import dataclass

from impasto.graph.builder import Builder, Rewrite
from impasto.graph.graph import Graph
from impasto.graph.values import Rate, Value
from impasto.models.flux import F16_STREAM_SCALE, Blocks, FluxConfig, modulating_vector
from impasto.models.step_cache import LAST_BLOCK
from impasto.models.transformer import Rotary, after_block

POSITION_TABLE = "pos_embed.weight"  # a picture needs only its middle, so the host reads it


@dataclass(frozen=True)
class Sd3Config(FluxConfig):
    """The defaults are SD 3.5 large's."""

    width: int = 2432
    hidden_width: int = 9728
    double_blocks: int = 38
    single_blocks: int = 0
    pooled_width: int = 2048
    embeds_guidance: bool = False
    rotary: Rotary = Rotary((), 1.0)  # noqa: RUF009 (it is frozen)
    heads: int = 38
    table_side: int = 192  # in tokens
    dual_blocks: tuple[int, ...] = ()  # those in which the picture also attends to itself alone

    @property
    def head_size(self) -> int:
        return self.width // self.heads


def sd3(
    config: Sd3Config,
    images: int,
    tokens: int,
    text_tokens: int,
    *,
    paired: bool = False,
    f16: bool = False,
    rewrites: Sequence[Rewrite] = (),
) -> Graph:
    """As `flux`. "positions" holds the rows of POSITION_TABLE for the picture's tokens."""
    g, rows = Builder(rewrites=rewrites), images * (1 + paired)
    blocks = Blocks(config, g.silu(modulating_vector(g, config, rows)), F16_STREAM_SCALE if f16 else 1.0)
    text = blocks.embedded(g, "txt_in", g.input("context", rows, text_tokens, config.context_width, rate=Rate.PROMPT))
    image = g.linear("img_in", g.input("latent", images, tokens, config.in_channels), config.width)
    image = g.scaled(g.add(image, g.input("positions", *image.shape, rate=Rate.JOB)), blocks.stream_scale)
    image = g.repeat(image) if paired else image
    for index in range(config.double_blocks):
        options = {"is_last": index == config.double_blocks - 1, "is_dual": index in config.dual_blocks}
        text, after = _block(g / f"double_blocks.{index}", blocks, text, image, config.heads, **options)
        after_block(g, index, image, after, range(tokens))
        image = after
    return g.graph(prediction=blocks.final(g / "final_layer", g.tap(LAST_BLOCK, image)))


def _block(
    g: Builder, blocks: Blocks, text: Value, x: Value, heads: int, *, is_last: bool, is_dual: bool
) -> tuple[Value, Value]:
    """In the last block the text only serves as keys and values."""
    txt, img, dual = g / "txt", g / "img", g / "img.dual"
    mods, text_mods = blocks.modulations(img, 2 + is_dual), [] if is_last else blocks.modulations(txt, 2)
    h = blocks.shifted(txt, text) if is_last else blocks.modulated(txt, text, text_mods[0])
    streams = blocks.heads(txt, h), blocks.heads(img, blocks.modulated(img, x, mods[0]))
    q, k, v = (img.join_tokens(*both) for both in zip(*streams, strict=True))
    attended = img.attention(q, k, v, heads)
    alone = dual.attention(*blocks.heads(dual, blocks.modulated(dual, x, mods[2])), heads) if is_dual else None
    x = blocks.add_attended(img, x, img.slice_tokens(attended, text.tokens, x.tokens), mods[0])
    x = blocks.add_attended(dual, x, alone, mods[2]) if alone else x
    if not is_last:
        text = blocks.add_attended(txt, text, txt.slice_tokens(attended, 0, text.tokens), text_mods[0])
        text = blocks.feed_forward(txt, text, text_mods[1])
    return text, blocks.feed_forward(img, x, mods[1])
