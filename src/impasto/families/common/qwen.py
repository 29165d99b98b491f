"""Qwen3 or Qwen-VL as a text encoder: reading it, and running it on a prompt.

Its residual stream nears float16's limit, so an architecture lists this encoder's role in `overflows_f16`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from impasto.errors import ModelError
from impasto.families.common.json_config import SILU_NAMES, JsonConfig
from impasto.families.common.key_names import Named
from impasto.families.common.outline import Outline
from impasto.families.common.tokens import embedded, from_llama_cpp, gguf_setting, table_shape
from impasto.families.common.validate import (
    MAX_LAYERS,
    Network,
    UnusableError,
    checked,
    require_divisible,
    require_known,
    require_within,
    shapes_of,
)
from impasto.families.text import Encoding, Inputs, Lookup, TextEncoder, TokenizedPrompt
from impasto.graph.graph import Graph
from impasto.models.qwen import (
    QWEN3_4B,
    QWEN3_8B,
    QWEN3_VL_4B,
    QWEN3_VL_8B,
    QWEN25_VL_7B,
    TOKEN_TABLE,
    QwenConfig,
    qwen,
    qwen_rotations,
)
from impasto.tensors.stored import Floats, Tensors
from impasto.text.vocabulary import QWEN_VOCABULARY, Tokens, Vocabulary

MAX_TOKENS = 512
VISION = "visual."  # how the names of the vision tower's tensors start
_LENGTHS = (64, 128, 256, MAX_TOKENS)  # few, so that a new prompt seldom needs a new plan

_VISION_TYPES = {"qwen3_vl": "qwen3", "qwen2_5_vl": "qwen2"}
_PLAIN_ROPE = ("default", "mrope")  # text has one place on all of the second kind's axes
_GGUF_ENDS = {"token_embd": "embed_tokens", "output_norm": "norm", "output": "lm_head"}
_GGUF_LAYERS = {
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "attn_output": "self_attn.o_proj",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}


@dataclass(frozen=True)
class QwenEncoder(TextEncoder):
    """Z-Image's is QwenEncoder(config, (config.layers - 1,)), and FLUX.2 klein's has (9, 18, 27) and is `padded`."""

    config: QwenConfig
    states: tuple[int, ...]  # indices into transformers' hidden_states, joined along channels in this order
    padded: bool = False  # whether the encoding has MAX_TOKENS rows, or only the prompt's

    vocabulary = "qwen"
    host_bytes = 96 << 20  # the tokenizer takes 57 MiB, and each copy of klein's context 15

    def tokenize(self, text: str, vocabulary: Vocabulary = QWEN_VOCABULARY, *, thinking: bool) -> TokenizedPrompt:
        """The prompt in the chat template. Z-Image leaves `thinking` on, and FLUX.2 klein turns it off.

        As in their diffusers pipelines, a prompt that is too long loses the end of the template first.
        """
        if self.padded and vocabulary.pads_left:
            raise ModelError("The model's tokenizer pads on the left, which is not supported. Use the published one.")
        tokens, notes = vocabulary.tokens(vocabulary.chat(text, thinking=thinking), MAX_TOKENS)
        if not tokens.ids:
            raise ModelError("The model's chat template gives no tokens for this prompt. Use the published one.")
        return TokenizedPrompt({self.vocabulary: (tokens,)}, MAX_TOKENS if self.padded else len(tokens.ids), notes)

    def length(self, rows: int) -> int:
        return MAX_TOKENS if self.padded else next((length for length in _LENGTHS if length >= rows), MAX_TOKENS)

    def graph(self, length: int) -> Graph:
        # Padding comes last, so being causal hides it from the prompt. Only its own rows need a mask.
        return qwen(self.config, length, self.states, masked=self.padded)

    def inputs(self, tensors: Tensors, piece: Tokens, length: int) -> Inputs:
        inputs: dict[str, Floats | Lookup] = {
            "embeddings": embedded(tensors[TOKEN_TABLE], piece, length),
            "rotations": qwen_rotations(self.config, length),
        }
        if self.padded:
            inputs["mask"] = mask = np.zeros((1, 1, 1, length), np.float32)
            mask[..., len(piece.ids) :] = -np.inf
        return inputs

    def encoding(self, outputs: Mapping[str, Floats], piece: Tokens) -> Encoding:
        rows = MAX_TOKENS if self.padded else len(piece.ids)
        return Encoding(outputs["states"][0, :rows], np.empty(0, np.float32))

    def zeros(self, rows: int) -> Encoding:
        return Encoding(np.zeros((rows, len(self.states) * self.config.width), np.float32), np.empty(0, np.float32))


def qwen_config(settings: JsonConfig) -> QwenConfig:
    """From the config.json of Qwen3, or of Qwen2, Qwen-VL or Llama, whose layers differ only in norms and biases."""
    stated = settings.choice("model_type", "qwen3", ("qwen3", "qwen2", "llama", *_VISION_TYPES))
    kind, settings = _VISION_TYPES.get(stated, stated), settings.section("text_config")
    settings.choice("hidden_act", "silu", SILU_NAMES)
    settings.require({"attention_bias": False, "mlp_bias": False, "use_sliding_window": False})
    theta = settings.get("rope_theta", 10_000)
    for key in ("rope_scaling", "rope_parameters"):  # transformers 5 writes the second, with theta in it
        rope = settings.get(key, {})
        if not isinstance(rope, dict) or rope.get("rope_type", rope.get("type", "default")) not in _PLAIN_ROPE:
            raise settings.refusal(key)
        theta = rope.get("rope_theta", theta)
        if type(theta) not in (int, float) or not 1 < theta < 1e12:
            raise settings.refusal(key if "rope_theta" in rope else "rope_theta")
    width, heads = settings.count("hidden_size", 4096), settings.count("num_attention_heads", 32)
    return QwenConfig(
        width=width,
        heads=heads,
        key_heads=settings.count("num_key_value_heads", heads),
        head_size=settings.count("head_dim", 128 if kind == "qwen3" else width // heads),
        hidden_width=settings.count("intermediate_size", 22016),
        layers=settings.count("num_hidden_layers", 32),
        head_norms=kind == "qwen3",
        biases=kind == "qwen2",
        theta=float(theta),
        eps=settings.number("rms_norm_eps", 1e-6),
        vision=stated in _VISION_TYPES,
    )


def qwen_names(tensors: Named) -> Named:
    """The tensors under the graph's names, from transformers' (with or without `model.`) or llama.cpp's."""
    bare = {name.removeprefix("model.").removeprefix("language_model."): tensor for name, tensor in tensors.items()}
    return from_llama_cpp(bare, ("blk", "layers"), _GGUF_LAYERS, _GGUF_ENDS)


def infer_qwen(tensors: Named, *, vision: bool = False) -> QwenConfig:
    """The sizes from the shapes. A published model whose last layers were dropped keeps its count of them."""
    outline, attention = Outline("text encoder", tensors), "layers.0.self_attn"
    head_norms = outline.has(f"{attention}.q_norm")
    usual = QWEN25_VL_7B if not head_norms else QWEN3_VL_4B if vision else QWEN3_4B
    head_size = outline.length(f"{attention}.q_norm") if head_norms else usual.head_size
    first = tensors[f"{attention}.q_proj.weight"]
    queries, keys = outline.outputs(f"{attention}.q_proj"), outline.outputs(f"{attention}.k_proj")
    require_divisible("text encoder", keys, head_size, "channels of a head")
    config = replace(
        usual,
        width=outline.inputs(f"{attention}.q_proj"),
        heads=queries // head_size,
        key_heads=keys // head_size,
        head_size=head_size,
        hidden_width=outline.outputs("layers.0.mlp.up_proj"),
        layers=outline.count("layers"),
        theta=gguf_setting(first, "rope.freq_base", usual.theta),
        eps=gguf_setting(first, "attention.layer_norm_rms_epsilon", QwenConfig.eps),
    )
    whole = replace(config, layers=max(config.layers, usual.layers))
    return whole if whole in (QWEN3_4B, QWEN3_8B, QWEN3_VL_4B, QWEN3_VL_8B, QWEN25_VL_7B) else config


def checked_qwen(config: QwenConfig, tensors: Named, states: tuple[int, ...]) -> Network[QwenConfig]:
    """The tensors that these states need. Only the later layers, `lm_head` and a vision tower may be there too."""
    require_within("text encoder layers", config.layers, MAX_LAYERS)
    require_divisible("text encoder", config.heads, config.key_heads, "groups of heads")
    require_divisible("text encoder", config.head_size, 2, "halves of a head")
    if not 1 <= min(states) <= max(states) <= config.layers:
        raise UnusableError(
            f"the text encoder has {config.layers} layers, and the model reads the outputs of "
            f"{', '.join(map(str, states))}. Use the text encoder that was published with the model."
        )
    whole = {
        *shapes_of(qwen(config, 1, (config.layers,))),
        *(name for name in tensors if config.vision and name.startswith(VISION)),
    }
    known = {TOKEN_TABLE, "lm_head.weight", *whole}
    require_known(
        "text encoder", tensors, known, r"layers\.[0-9]+\.self_attn\.rotary_emb\.inv_freq|spiece_model|logit_scale"
    )
    shapes = {TOKEN_TABLE: table_shape(tensors, TOKEN_TABLE, config.width), **shapes_of(qwen(config, 1, states))}
    spare = {name: t for name, t in tensors.items() if name in whole and name not in shapes and t.is_readable}
    return Network(config, checked("text encoder", shapes, tensors), spare)
