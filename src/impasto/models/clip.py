"""The text encoders: CLIP-L, OpenCLIP-H and OpenCLIP-G."""

from impasto.graph.builder import Builder
from impasto.graph.graph import Graph
from impasto.graph.values import Value
from impasto.models.config import ClipConfig

CHUNK_LENGTH = 77  # 75 tokens between a start and an end mark

# A prompt needs a few rows of a table of 49,408, so the host looks them up and the table never reaches a device.
TOKEN_TABLE = "embeddings.token_embedding.weight"
POSITION_TABLE = "embeddings.position_embedding.weight"


def clip(config: ClipConfig, chunks: int, layers: int, *, normed: bool, pooled: bool = False) -> Graph:
    """embeddings [chunks, 77, width], the sum of both tables' rows -> hidden, the state after `layers` layers.

    If the config has a projection there is also `projected`, for every token; the pooled prompt is its row at the
    first end-of-text token. It always comes from the last layer. With `pooled`, a CLIP with no projection has it too.
    """
    g = Builder()
    states = [g.input("embeddings", chunks, CHUNK_LENGTH, config.width)]
    for index in range(config.layers):
        states.append(_layer(g / f"encoder.layers.{index}", states[-1], config))
    outputs = {"hidden": g.layer_norm("final_layer_norm", states[layers], config.eps) if normed else states[layers]}
    if config.projection_width:
        last = g.layer_norm("final_layer_norm", states[-1], config.eps)
        outputs["projected"] = g.linear("text_projection", last, config.projection_width, bias=False)
    elif pooled:
        outputs["projected"] = g.layer_norm("final_layer_norm", states[-1], config.eps)
    return g.graph(**outputs)


def _layer(g: Builder, x: Value, config: ClipConfig) -> Value:
    h = g.layer_norm("layer_norm1", x, config.eps)
    q, k, v = (g.linear(f"self_attn.{name}_proj", h, config.width) for name in "qkv")
    x = g.add(x, g.linear("self_attn.out_proj", g.attention(q, k, v, config.heads, causal=True), config.width))
    h = g.linear("mlp.fc1", g.layer_norm("layer_norm2", x, config.eps), config.hidden_width)
    return g.add(x, g.linear("mlp.fc2", g.activate(h, config.activation), config.width))
