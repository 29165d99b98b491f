"""CLIP's text encoders (CLIP-L, OpenCLIP-H and OpenCLIP-G), and its vision encoder."""

from impasto.graph.builder import Builder
from impasto.graph.graph import Graph
from impasto.graph.values import Value
from impasto.models.config import ClipConfig, ClipVisionConfig

CHUNK_LENGTH = 77  # 75 tokens between a start and an end mark

# A prompt needs a few rows of a table of 49,408, so the host looks them up and the table never reaches a device.
TOKEN_TABLE = "embeddings.token_embedding.weight"
POSITION_TABLE = "embeddings.position_embedding.weight"
CLASS_TABLE, PATCH_LAYER = "embeddings.class_embedding", "embeddings.patch_embedding"  # of the vision encoder


def clip(config: ClipConfig, chunks: int, layers: int, *, normed: bool, pooled: bool = False) -> Graph:
    """embeddings [chunks, 77, width], the sum of both tables' rows -> hidden, the state after `layers` layers.

    If the config has a projection there is also `projected`, for every token; the pooled prompt is its row at the
    first end-of-text token. It always comes from the last layer. With `pooled`, a CLIP with no projection has it too.
    """
    g = Builder()
    states = [g.input("embeddings", chunks, CHUNK_LENGTH, config.width)]
    for index in range(config.layers):
        states.append(_layer(g / f"encoder.layers.{index}", states[-1], config, causal=True))
    outputs = {"hidden": g.layer_norm("final_layer_norm", states[layers], config.eps) if normed else states[layers]}
    if config.projection_width:
        last = g.layer_norm("final_layer_norm", states[-1], config.eps)
        outputs["projected"] = g.linear("text_projection", last, config.projection_width, bias=False)
    elif pooled:
        outputs["projected"] = g.layer_norm("final_layer_norm", states[-1], config.eps)
    return g.graph(**outputs)


def clip_vision(config: ClipVisionConfig, pooled: bool) -> Graph:
    """One picture -> embedding: [1, 1, projection] if `pooled`, or else the tokens before the last layer.

    The input patches is [1, tokens, 3 patch²], with zeros for the class token. The input positions is POSITION_TABLE,
    with CLASS_TABLE added to its first row.
    """
    g = Builder()
    x = g.linear(PATCH_LAYER, g.input("patches", 1, config.tokens, 3 * config.patch**2), config.width, bias=False)
    x = g.layer_norm("pre_layrnorm", g.add(g.input("positions", *x.shape), x), config.eps)
    for index in range(config.layers - (not pooled)):
        x = _layer(g / f"encoder.layers.{index}", x, config, causal=False)
    if pooled:
        x = g.layer_norm("post_layernorm", g.slice_tokens(x, 0, 1), config.eps)
        x = g.linear("visual_projection", x, config.projection_width, bias=False)
    return g.graph(embedding=x)


def _layer(g: Builder, x: Value, config: ClipConfig | ClipVisionConfig, *, causal: bool) -> Value:
    h = g.layer_norm("layer_norm1", x, config.eps)
    q, k, v = (g.linear(f"self_attn.{name}_proj", h, config.width) for name in "qkv")
    x = g.add(x, g.linear("self_attn.out_proj", g.attention(q, k, v, config.heads, causal=causal), config.width))
    h = g.linear("mlp.fc1", g.layer_norm("layer_norm2", x, config.eps), config.hidden_width)
    return g.add(x, g.linear("mlp.fc2", g.activate(h, config.activation), config.width))
