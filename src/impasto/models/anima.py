"""Anima's transformer: Cosmos-Predict2's blocks, and an adapter that makes their context from Qwen3's states."""

from collections.abc import Sequence
from dataclasses import dataclass

from impasto.graph.builder import Builder, Rewrite
from impasto.graph.graph import Graph
from impasto.graph.values import Rate, Value
from impasto.models.step_cache import LAST_BLOCK
from impasto.models.transformer import PATCH, ROTATIONS, Rotary, TransformerConfig, after_block

ADAPTER = "llm_adapter"
QUERY_TABLE = f"{ADAPTER}.embed.weight"  # by T5's ids. The host looks a prompt's rows up
MASK_CHANNELS = PATCH**2  # of a token, after the latent's. They mark padding, and no picture has any


def cosmos_rotary(head_size: int, stretch: float = 4.0) -> Rotary:
    """Time, rows and columns. A picture lies at time 0, so only the theta of rows and columns matters."""
    side = head_size // 6 * 2
    return Rotary((head_size - 2 * side, side, side), 10000.0 * stretch ** (side / max(side - 2, 1)))


@dataclass(frozen=True)
class AnimaConfig(TransformerConfig):
    width: int = 2048
    hidden_width: int = 8192
    blocks: int = 28
    rank: int = 256  # of the modulations
    channels: int = 64  # of a token
    context_width: int = 1024
    adapter_width: int = 1024
    adapter_hidden_width: int = 4096
    adapter_blocks: int = 6
    adapter_head_size: int = 64
    queries: int = 32128  # the rows of QUERY_TABLE
    rotary: Rotary = cosmos_rotary(128)  # noqa: RUF009 (it is frozen)
    eps: float = 1e-6


def anima(
    config: AnimaConfig,
    images: int,
    tokens: int,
    text_tokens: int,
    *,
    paired: bool = False,
    f16: bool = False,
    rewrites: Sequence[Rewrite] = (),
) -> Graph:
    """latent [images, tokens, channels] -> prediction [rows, tokens, channels]. It overflows float16."""
    g, rows, width = Builder(rewrites=rewrites), images * (1 + paired), config.width
    context = _adapter(g / ADAPTER, config, rows, text_tokens)
    time = g.input("time", rows, width, rate=Rate.TIMESTEP)
    shared = g.silu(g.linear("t_embedder.1.linear_1", time, width, bias=False))
    shared = g.linear("t_embedder.1.linear_2", shared, 3 * width, bias=False)
    time = g.silu(g.rms_norm("t_embedding_norm", time, config.eps))

    def modulated(own: Builder, x: Value, vectors: int) -> list[Value]:
        """x after its shift and scale, and then the gate if there is one."""
        mod = own.linear("2", own.linear("1", time, config.rank, bias=False), vectors * width, bias=False)
        mod = own.add(mod, shared if vectors == 3 else shared.view(0, mod.channels))
        shift, scale, *gate = own.split(mod, *[width] * vectors)
        return [own.modulate(own.normalise(x, config.eps), scale, shift), *gate]

    no_padding = g.input("no_padding", images, tokens, MASK_CHANNELS, rate=Rate.JOB)
    x = g.concat(g.input("latent", images, tokens, config.channels), no_padding)
    x = g.linear("x_embedder.proj.1", x, width, bias=False)
    x = g.repeat(x) if paired else x
    rotations = g.table(ROTATIONS, 1, tokens, config.head_size, rate=Rate.JOB)
    for index in range(config.blocks):
        block, before = g / f"blocks.{index}", x
        for name, source in (("self_attn", None), ("cross_attn", context)):
            h, gate = modulated(block / f"adaln_modulation_{name}", x, 3)
            h = _attention(block / name, h, source, config.head_size, config.eps, None if source else rotations)
            x = block.add_gated(x, block.linear(f"{name}.output_proj", h, width, bias=False), gate)
        h, gate = modulated(block / "adaln_modulation_mlp", x, 3)
        h = block.activate(block.linear("mlp.layer1", h, config.hidden_width, bias=False), "gelu")
        x = block.add_gated(x, block.linear("mlp.layer2", h, width, bias=False), gate)
        after_block(g, index, before, x, range(tokens))
    (x,) = modulated(g / "final_layer.adaln_modulation", g.tap(LAST_BLOCK, x), 2)
    return g.graph(prediction=g.linear("final_layer.linear", x, config.channels, bias=False))


def _adapter(g: Builder, config: AnimaConfig, rows: int, tokens: int) -> Value:
    """The inputs "queries" and "context" are padded to `tokens`, with a mask each. "kept" is 0 at padding."""
    width, size = config.adapter_width, config.adapter_head_size
    context = g.input("context", rows, tokens, config.context_width, rate=Rate.PROMPT)
    x, kept = (g.input(name, rows, tokens, width, rate=Rate.PROMPT) for name in ("queries", "kept"))
    masks = [g.table(name, rows, 1, 1, tokens, rate=Rate.PROMPT) for name in ("query_mask", "context_mask")]
    rotations = g.table("text_rotations", 1, tokens, size, rate=Rate.JOB)
    for index in range(config.adapter_blocks):
        block = g / f"blocks.{index}"
        for name, source, mask in zip(("self_attn", "cross_attn"), (None, context), masks, strict=True):
            h = _attention(block / name, block.rms_norm(f"norm_{name}", x), source, size, config.eps, rotations, mask)
            x = block.add(x, block.linear(f"{name}.o_proj", h, width, bias=False))
        h = block.activate(block.linear("mlp.0", block.rms_norm("norm_mlp", x), config.adapter_hidden_width), "gelu")
        x = block.add(x, block.linear("mlp.2", h, width))
    return g.multiply(g.rms_norm("norm", g.linear("out_proj", x, width)), kept)


def _attention(
    g: Builder,
    x: Value,
    source: Value | None,
    head_size: int,
    eps: float,
    rotations: Value | None,
    mask: Value | None = None,
) -> Value:
    heads = x.channels // head_size
    q, k, v = (g.linear(f"{n}_proj", x if n == "q" else source or x, x.channels, bias=False) for n in "qkv")
    q, k = g.rms_norm("q_norm", q, eps, heads=heads), g.rms_norm("k_norm", k, eps, heads=heads)
    if rotations:
        q, k = g.rope(q, rotations, halves=True), g.rope(k, rotations, halves=True)
    return g.attention(q, k, v, heads, bias=mask)
