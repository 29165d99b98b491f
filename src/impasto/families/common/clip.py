"""CLIP as a text encoder: reading it, and running it on a prompt's chunks."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named, with_module
from impasto.families.common.outline import Outline, usual_heads
from impasto.families.common.tokens import embedded
from impasto.families.common.validate import (
    MAX_LAYERS,
    Network,
    checked,
    require_divisible,
    require_known,
    require_within,
    shapes_of,
)
from impasto.families.text import Encoding, TextEncoder, TokenizedPrompt
from impasto.graph.graph import Graph
from impasto.models.clip import CHUNK_LENGTH, POSITION_TABLE, TOKEN_TABLE, clip
from impasto.models.config import OPENCLIP_H, ClipConfig
from impasto.tensors.stored import Floats, Tensors
from impasto.text.prompts import Chunk, apply_emphasis
from impasto.text.tokenizer import BOS, EOS, encode
from impasto.text.vocabulary import Tokens

VOCABULARY = 49408
_PAD_TOKENS = {"!": 0, "<|endoftext|>": VOCABULARY - 1}
_OPENCLIP_ENDS = {
    "token_embedding": "embeddings.token_embedding",
    "ln_final": "final_layer_norm",
}
_OPENCLIP_LAYERS = {
    "ln_1": "layer_norm1",
    "ln_2": "layer_norm2",
    "attn.out_proj": "self_attn.out_proj",
    "mlp.c_fc": "mlp.fc1",
    "mlp.c_proj": "mlp.fc2",
}
_UNUSED = (
    r"(vision_model|visual|visual_projection)\..+|text_projection\.weight"
    r"|embeddings\.position_ids|logit_scale|attn_mask"
)
_OPENCLIP_BLOCK = re.compile(r"transformer\.resblocks\.([0-9]+)\.(.+)")


@dataclass(frozen=True)
class ClipEncoder(TextEncoder):
    """It takes one chunk at a time, so that a chunk's encoding depends on nothing else and can be kept."""

    config: ClipConfig
    layers: int  # how many of them give the hidden state
    normed: bool
    # Which of a textual inversion's vectors are for it, counted from the last: the refiner has only SDXL's second.
    place: int = -1

    vocabulary = "clip"

    def length(self, rows: int) -> int:
        return CHUNK_LENGTH

    def graph(self, length: int) -> Graph:
        return clip(self.config, 1, self.layers, normed=self.normed)

    def inputs(self, tensors: Tensors, piece: Chunk, length: int) -> Mapping[str, Floats]:
        distinct, places = np.unique(piece.ids(self.config.pad_token), return_inverse=True)
        rows = tensors[TOKEN_TABLE].read_rows(distinct).astype(np.float32)[places]
        piece.insert_embeddings(rows, self.place)
        rows += tensors[POSITION_TABLE].exact().read().astype(np.float32)[:CHUNK_LENGTH]
        return {"embeddings": rows[None]}

    def encoding(self, outputs: Mapping[str, Floats], piece: Chunk) -> Encoding:
        end = piece.ids(self.config.pad_token).index(EOS)
        pooled = outputs["projected"][0, end].copy() if "projected" in outputs else np.empty(0, np.float32)
        return Encoding(apply_emphasis(outputs["hidden"][0], piece.weights), pooled)

    def zeros(self, rows: int) -> Encoding:
        hidden = np.zeros((rows, self.config.width), np.float32)
        return Encoding(hidden, np.zeros(self.config.projection_width, np.float32))


@dataclass(frozen=True)
class ClipPooler(TextEncoder):
    """CLIP as FLUX.1 uses it: the prompt as typed, and only the last state at its end mark. `hidden` has no rows."""

    config: ClipConfig

    vocabulary = "pooled clip"

    def tokenize(self, text: str) -> TokenizedPrompt:
        """It gives no note, since it is normal for CLIP to see only the start of a prompt that T5 reads whole."""
        tokens = Tokens((BOS, *encode(text)[: CHUNK_LENGTH - 2], EOS), self.config.pad_token)
        return TokenizedPrompt({self.vocabulary: (tokens,)}, 0)

    def length(self, rows: int) -> int:
        return CHUNK_LENGTH

    def graph(self, length: int) -> Graph:
        return clip(replace(self.config, projection_width=0), 1, self.config.layers, normed=True)

    def inputs(self, tensors: Tensors, piece: Tokens, length: int) -> Mapping[str, Floats]:
        positions = tensors[POSITION_TABLE].exact().read().astype(np.float32)
        return {"embeddings": embedded(tensors[TOKEN_TABLE], piece, length).spread() + positions}

    def encoding(self, outputs: Mapping[str, Floats], piece: Tokens) -> Encoding:
        return replace(self.zeros(0), pooled=outputs["hidden"][0, piece.ids.index(EOS)].copy())

    def zeros(self, rows: int) -> Encoding:
        return Encoding(np.zeros((0, self.config.width), np.float32), np.zeros(self.config.width, np.float32))


@dataclass(frozen=True)
class ClipStates(ClipPooler):
    """CLIP as SD 3 uses it: the prompt as typed, its penultimate states, and its pooled output."""

    def graph(self, length: int) -> Graph:
        return clip(self.config, 1, self.config.layers - 1, normed=False, pooled=True)

    def inputs(self, tensors: Tensors, piece: Tokens, length: int) -> Mapping[str, Floats]:
        return super().inputs(tensors, piece._replace(pad=self.config.pad_token), length)

    def encoding(self, outputs: Mapping[str, Floats], piece: Tokens) -> Encoding:
        return Encoding(outputs["hidden"][0].copy(), outputs["projected"][0, piece.ids.index(EOS)].copy())

    def zeros(self, rows: int) -> Encoding:
        pooled = np.zeros(self.config.projection_width or self.config.width, np.float32)
        return Encoding(np.zeros((CHUNK_LENGTH, self.config.width), np.float32), pooled)


def clip_config(settings: JsonConfig, tokenizer: list[JsonConfig], standard: ClipConfig) -> ClipConfig:
    """`tokenizer` holds the files that may name the padding token; `standard` is the family's own encoder."""
    settings.require({"model_type": "clip_text_model", "max_position_embeddings": CHUNK_LENGTH})
    settings.require({"use_attention_mask": False})
    if settings.count("vocab_size", VOCABULARY) < VOCABULARY:
        raise settings.refusal("vocab_size")
    config = ClipConfig(
        width=settings.count("hidden_size", 512),
        heads=settings.count("num_attention_heads", 8),
        hidden_width=settings.count("intermediate_size", 2048),
        layers=settings.count("num_hidden_layers", 12),
        activation=settings.choice("hidden_act", "quick_gelu", ("gelu", "quick_gelu")),
        pad_token=standard.pad_token,
        projection_width=settings.count("projection_dim", 512) if standard.projection_width else 0,
        eps=settings.number("layer_norm_eps", 1e-5),
    )
    for source in tokenizer:
        if token := source.get("pad_token"):
            text = str(token.get("content") if isinstance(token, dict) else token)
            if text not in _PAD_TOKENS:
                raise source.refusal("pad_token")
            return replace(config, pad_token=_PAD_TOKENS[text])
    return config


def infer_clip(tensors: Named, standard: ClipConfig, heads: int = 0) -> ClipConfig:
    """`standard` is the published encoder whose place this one has."""
    outline = Outline("text encoder", tensors)
    width = outline.inputs(TOKEN_TABLE.removesuffix(".weight"))
    if width == standard.width:
        return standard
    return replace(
        standard,
        width=width,
        heads=heads or usual_heads("text encoder", width),
        hidden_width=outline.outputs("encoder.layers.0.mlp.fc1"),
        layers=outline.count("encoder.layers") - (standard is OPENCLIP_H),  # SD 2 never runs the last
        projection_width=outline.outputs("text_projection") if standard.projection_width else 0,
    )


def checked_clip(config: ClipConfig, tensors: Named, *, penultimate: bool = False) -> Network[ClipConfig]:
    """SDXL reads the `penultimate` layer, so what follows it is taken only where it is there and usable."""
    require_within("text encoder layers", config.layers, MAX_LAYERS)
    require_divisible("text encoder", config.width, config.heads, "heads")
    shapes = shapes_of(clip(config, 1, config.layers, normed=True))
    if penultimate:
        idle, usable = after_penultimate(config), {name: t.shape for name, t in tensors.items() if t.is_readable}
        shapes = {name: shape for name, shape in shapes.items() if name not in idle or usable.get(name) == shape}
    # Training sometimes appends rows for new words.
    rows = max((VOCABULARY, *tensors[TOKEN_TABLE].shape[:1])) if TOKEN_TABLE in tensors else VOCABULARY
    tables = {TOKEN_TABLE: (rows, config.width), POSITION_TABLE: (CHUNK_LENGTH, config.width)}
    return Network(config, checked("text encoder", {**tables, **shapes}, tensors))


def after_penultimate(config: ClipConfig) -> set[str]:
    """The tensors that never run when the penultimate layer is read. With a projection there are none."""
    whole, run = clip(config, 1, config.layers, normed=True), clip(config, 1, config.layers - 1, normed=False)
    return shapes_of(whole).keys() - shapes_of(run).keys()


def checked_lone_clip(config: ClipConfig, tensors: Named, *, penultimate: bool = False) -> Network[ClipConfig]:
    """As `checked_clip`, but a tensor that is not CLIP's is an error. SD 2 leaves a last layer unused."""
    network = checked_clip(config, tensors, penultimate=penultimate)
    whole = clip(config, 1, config.layers, normed=True)
    last = rf"|encoder\.layers\.{config.layers}\..+" * (config.activation == "gelu" and not config.projection_width)
    require_known("text encoder", tensors, {*network.tensors, *shapes_of(whole)}, _UNUSED + last)
    return network


def clip_names(tensors: Named) -> Named:
    """The tensors under the graph's names, from transformers' (with or without `text_model.`) or OpenCLIP's."""
    renamed = {}
    for name, tensor in tensors.items():
        if block := _OPENCLIP_BLOCK.fullmatch(name):
            layer, rest = f"encoder.layers.{block[1]}", block[2]
            if rest.startswith("attn.in_proj_") and tensor.shape and tensor.shape[0] % 3 == 0:
                for letter, part in zip("qkv", tensor.split(3), strict=True):
                    renamed[f"{layer}.self_attn.{letter}_proj.{rest.rpartition('_')[2]}"] = part
            else:
                renamed[f"{layer}.{with_module(rest, _OPENCLIP_LAYERS)}"] = tensor
        elif name == "positional_embedding":
            renamed["embeddings.position_embedding.weight"] = tensor
        elif name.removeprefix("text_model.") == "text_projection":  # x @ W, where a linear layer computes x @ W.T
            renamed["text_projection.weight"] = tensor.transposed()
        else:
            renamed[with_module(name.removeprefix("text_model."), _OPENCLIP_ENDS)] = tensor
    return renamed
