"""Qwen-Image 2.1, which draws and edits pictures with alpha, and reads Qwen3-VL-8B."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import ClassVar

import numpy as np
from PIL import Image

from impasto.families.base import DenoiserShape
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named
from impasto.families.common.layer_map import layer_map
from impasto.families.common.outline import Outline
from impasto.families.common.qwen_transformer import QWEN_SHIFT, QWEN_TERMINAL, QwenTransformer
from impasto.families.common.qwen_vae import QWEN_21_VAE
from impasto.families.common.qwen_vision import QWEN3_VL_8B_TOWER
from impasto.families.common.qwen_vl import PICTURE, QwenVlEncoder
from impasto.families.common.transformer import UNDISTILLED, Grid, ModelVariant, read_rotary
from impasto.families.common.transformer_family import TransformerFamily
from impasto.families.common.validate import MAX_LAYERS, UnusableError, require_divisible, require_within
from impasto.families.latents import QWEN_21_LATENTS, LatentFormat
from impasto.families.text import Encoding, TokenizedPrompt
from impasto.families.training import Training
from impasto.graph.builder import Rewrite
from impasto.graph.graph import Graph
from impasto.models.qwen import QWEN3_VL_8B
from impasto.models.qwen_image21 import QwenImage21Config, qwen_image21, table_names
from impasto.models.transformer import Positions, centred, grid_positions
from impasto.tensors.stored import Floats
from impasto.text.prompts import Embedding

_ENCODER = QwenVlEncoder(
    QWEN3_VL_8B,
    (QWEN3_VL_8B.layers,),
    system="Comprehend and analyze the provided prompt.",
    dropped=14,
    limit=2048,
    normed=False,
    keeps_pictures=False,  # their latents take their place
    tower=QWEN3_VL_8B_TOWER,
)
_BASE_NAMES = rf"^(?!.*turbo).*qwen.?image|{UNDISTILLED}"
_TURBO_SIGMAS = (1.0, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568)
_BLOCK = {
    **{f"attn.to_{name}": name for name in "qkv"},
    **{"attn.norm_q": "q_norm", "attn.norm_k": "k_norm", "attn.to_out.0": "proj", "img_mlp.out": "mlp_down"},
}


def _layers(feed_forward: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    time = {"linear_1": "in_layer", "linear_2": "out_layer"}
    blocks = layer_map({**_BLOCK, **feed_forward}, "transformer_blocks.#.", "blocks.#.")
    return blocks | layer_map(time, "time_text_embed.timestep_embedder.", "time_in.")


def _labels(count: int) -> str:
    return " ".join(f"<image{number + 1}>{PICTURE}" for number in range(count))


class QwenImage21(QwenTransformer[QwenImage21Config]):
    family, title = "qwen-image-2.1", "Qwen-Image 2.1"
    usual, usual_encoder, usual_vae = QwenImage21Config(), _ENCODER, QWEN_21_VAE
    variants: ClassVar = {
        "base": ModelVariant(40, shift=QWEN_SHIFT, terminal=QWEN_TERMINAL, references=10, names=_BASE_NAMES),
        "turbo": ModelVariant(8, shift=1, sigmas=_TURBO_SIGMAS, references=10, names="turbo"),
    }
    diffusers_class = "QwenImage21Transformer2DModel"
    own_layers = _layers({"img_mlp.gate_up": "mlp_gate mlp_up"})
    diffusers_layers = _layers({"img_mlp.gate_layer": "mlp_gate", "img_mlp.proj": "mlp_up"})
    telling_layers = ("txt_in.text_norm", "modulation.1", "img_in")
    gguf_name, quantised_stacks = "qwen_image21", ("transformer_blocks.",)
    patch = 1

    @classmethod
    def infer(cls, outline: Outline, tensors: Named, settings: JsonConfig | None) -> QwenImage21Config:
        if settings:
            settings.require({"patch_size": 1, "causal_condition": True})
        config = QwenImage21Config(
            width=outline.outputs("img_in"),
            hidden_width=outline.inputs("blocks.0.mlp_down"),
            blocks=outline.count("blocks"),
            channels=outline.inputs("img_in"),
            context_width=outline.inputs("txt_in.in_layer"),
            rotary=read_rotary(cls.usual.rotary, outline.length("blocks.0.q_norm"), settings, "axes_dims_rope"),
            eps=settings.number("eps", cls.usual.eps) if settings else cls.usual.eps,
        )
        require_within("blocks", config.blocks, MAX_LAYERS)
        require_divisible("transformer", config.width, config.head_size, "channels of a head")
        if config.channels != cls.usual.channels:
            raise UnusableError("this Qwen-Image 2.1 has other inputs than the published one, which is not supported.")
        return config

    def stated_variant(self, index: JsonConfig) -> str | None:
        return "turbo" if index.get("sample_sigmas") else "base" if index.values else None

    def latent_format(self, training: Training) -> LatentFormat:
        return QWEN_21_LATENTS

    def denoiser(self, shape: DenoiserShape, rewrites: Sequence[Rewrite] = ()) -> Graph:
        spans = self._spans(shape.references)
        text = max(shape.tokens, spans[-1].stop + 1 - sum(shape.references)) if spans else shape.tokens
        tokens = shape.height * shape.width
        return qwen_image21(
            self.config,
            shape.images,
            tokens,
            text,
            paired=shape.paired,
            f16=shape.f16,
            references=spans,
            rewrites=rewrites,
        )

    def tokenize(self, text: str, embeddings: Sequence[Embedding] = ()) -> TokenizedPrompt:
        return super().tokenize(text or " ")

    def positions(self, text_tokens: int, picture: Grid, *references: Grid) -> Positions:
        """Text counts on all axes. A picture lies about the origin, and takes as many places as its longer side."""
        counts = [math.prod(grid) for grid in references]
        starts = [*(span.start for span in self._spans(counts)), text_tokens + sum(counts)]
        runs, done, place = list[Positions](), 0, 0
        for start, grid in zip(starts, (*references, picture), strict=True):
            runs.append(np.arange(place, place := place + start - done)[:, None].repeat(3, 1))
            runs.append(grid_positions(place, *map(centred, grid)))
            done, place = start + math.prod(grid), place + max(grid)
        return np.concatenate(runs)

    def conditioning(
        self, encodings: Sequence[Encoding], size: tuple[int, int], guidance: float, *, negative: bool
    ) -> Mapping[str, Floats]:
        context, zero = encodings[0].hidden, self.timestep_inputs([0])["time"][0]
        return {"context": context, "time_zero": zero, **self.reference_tables(len(context), size, ())}

    def reference_tables(
        self, text_tokens: int, size: tuple[int, int], references: Sequence[tuple[int, int]]
    ) -> Mapping[str, Floats]:
        tables = np.split(self.rotations(text_tokens, size, *references), [-self.tokens_in(size)])
        return dict(zip(table_names(references=bool(references)), tables, strict=True))

    def showing(self, pictures: Sequence[Image.Image]) -> QwenImage21:
        pictures = list(map(self.as_reference, pictures))
        flat = (Image.alpha_composite(Image.new("RGBA", each.size, "white"), each).convert("RGB") for each in pictures)
        return replace(self, text_encoders=(self.reader.showing(list(flat), _labels(len(pictures)), self.vocabulary),))

    def _spans(self, counts: Sequence[int]) -> list[range]:
        """Where reference pictures of so many tokens lie in the prefix."""
        places = self.reader.places(_labels(len(counts)), self.vocabulary) if counts else []
        added = accumulate((count - 1 for count in counts), initial=-self.reader.dropped)
        return [range(at + more, at + more + count) for at, more, count in zip(places, added, counts, strict=False)]


QWEN_IMAGE_21 = TransformerFamily({"qwen-image-2.1": QwenImage21.published()})
