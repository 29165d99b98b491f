"""Qwen-Image and its Edit models, which read Qwen2.5-VL-7B."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
from PIL import Image

from impasto.backends.base import Array
from impasto.families.base import DENOISER, DenoiserShape, SingleFile, text_role
from impasto.families.common.all_in_one import DENOISER_PREFIX
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named
from impasto.families.common.layer_map import layer_map
from impasto.families.common.outline import Outline
from impasto.families.common.qwen_transformer import QWEN_SHIFT, QWEN_TERMINAL, QwenTransformer, with_area
from impasto.families.common.qwen_vae import QWEN_VAE
from impasto.families.common.qwen_vision import QWEN25_VL_7B_TOWER
from impasto.families.common.qwen_vl import PICTURE, QwenVlEncoder
from impasto.families.common.transformer import Grid, ModelVariant, read_rotary
from impasto.families.common.transformer_family import TransformerFamily
from impasto.families.common.validate import (
    MAX_LAYERS,
    Shapes,
    UnusableError,
    require_divisible,
    require_within,
    shapes_of,
)
from impasto.families.text import Encoding
from impasto.families.training import Training
from impasto.graph.builder import Rewrite
from impasto.graph.graph import Graph
from impasto.models.flux import FluxConfig
from impasto.models.qwen import QWEN25_VL_7B
from impasto.models.qwen_image import qwen_image
from impasto.models.transformer import ROTATIONS, Positions, centred, grid_positions
from impasto.tensors.files.writing import TensorEntry
from impasto.tensors.stored import Floats, Tensors

GLANCE_AREA = 384**2  # of each picture as the text encoder of 2509 and 2511 sees it

_EDITING = (
    "Describe the key features of the input image (color, shape, size, texture, objects, background), then explain how "
    "the user's text instruction should alter or modify the image. Generate a new image that meets the user's "
    "requirements while maintaining consistency with the original input where appropriate."
)
_EDITING_DROPPED = 64
_MARKER = "__index_timestep_zero__"  # of 2511's files
_PIPELINES = {"QwenImagePipeline": "base", "QwenImageEditPipeline": "edit", "QwenImageEditPlusPipeline": "edit-2509"}
_BASE = ModelVariant(50, 4, shift=QWEN_SHIFT, terminal=QWEN_TERMINAL, peer_shifts={"ComfyUI": math.exp(1.15)})
_ATTENTION = {
    "img": {**{f"to_{name}": name for name in "qkv"}, "norm_q": "q_norm", "norm_k": "k_norm", "to_out.0": "proj"},
    "txt": {
        **{f"add_{name}_proj": name for name in "qkv"},
        **{"norm_added_q": "q_norm", "norm_added_k": "k_norm", "to_add_out": "proj"},
    },
}


def _layers() -> dict[str, tuple[str, ...]]:
    layers = layer_map({"norm_out.linear": "final_layer.scale final_layer.shift", "proj_out": "final_layer.linear"})
    layers |= layer_map(
        {"linear_1": "in_layer", "linear_2": "out_layer"}, "time_text_embed.timestep_embedder.", "time_in."
    )
    for name, attention in _ATTENTION.items():
        own = {"mod.1": "mod", "mlp.net.0.proj": "mlp_up", "mlp.net.2": "mlp_down"}
        layers |= layer_map(attention, "transformer_blocks.#.attn.", f"double_blocks.#.{name}.")
        layers |= layer_map(own, f"transformer_blocks.#.{name}_", f"double_blocks.#.{name}.")
    return layers


@dataclass(frozen=True)
class QwenImageConfig(FluxConfig):
    marked: bool = field(default=False, compare=False, repr=False)  # whether the file says that it is 2511


@dataclass(frozen=True)
class QwenImage(QwenTransformer[QwenImageConfig]):
    variant: str = "base"

    family, title = "qwen-image", "Qwen-Image"
    usual = QwenImageConfig(
        double_blocks=60, single_blocks=0, context_width=QWEN25_VL_7B.width, pooled_width=0, embeds_guidance=False
    )
    usual_encoder, usual_vae = QwenVlEncoder(QWEN25_VL_7B, (QWEN25_VL_7B.layers,), tower=QWEN25_VL_7B_TOWER), QWEN_VAE
    overflows_f16 = (DENOISER, text_role(0))
    variants: ClassVar = {
        "base": _BASE._replace(names=r"^(?!.*edit).*qwen.?image"),
        "edit-2511": _BASE._replace(references=10, names="2511"),
        "edit-2509": _BASE._replace(references=10, names="2509|edit.?plus"),
        "edit": _BASE._replace(references=1, names="edit"),
    }
    diffusers_class = "QwenImageTransformer2DModel"
    own_layers = diffusers_layers = _layers()
    telling_layers = ("txt_norm", "double_blocks.0.img.mod", "double_blocks.0.txt.mlp_up")
    markers = (_MARKER,)
    gguf_name, quantised_stacks = "qwen_image", ("transformer_blocks.",)

    @classmethod
    def infer(cls, outline: Outline, tensors: Named, settings: JsonConfig | None) -> QwenImageConfig:
        if settings:
            settings.require({"patch_size": 2, "guidance_embeds": False, "use_layer3d_rope": False})
        config: QwenImageConfig = replace(
            cls.usual,
            width=outline.outputs("img_in"),
            hidden_width=outline.inputs("double_blocks.0.img.mlp_down"),
            double_blocks=outline.count("double_blocks"),
            context_width=outline.inputs("txt_in"),
            rotary=read_rotary(
                cls.usual.rotary, outline.length("double_blocks.0.img.q_norm"), settings, "axes_dims_rope"
            ),
            marked=outline.has(_MARKER) or bool(settings and settings.get("zero_cond_t")),
        )
        require_within("blocks", config.double_blocks, MAX_LAYERS)
        require_divisible("transformer", config.width, config.head_size, "channels of a head")
        if outline.has("time_text_embed.addition_t_embedding"):
            raise UnusableError("Qwen-Image-Layered is not supported. Use Qwen-Image or one of its Edit models.")
        return config

    def possible_variants(self) -> Sequence[str]:
        return ("edit-2511",) if self.config.marked else tuple(self.variants)

    def stated_variant(self, index: JsonConfig) -> str | None:
        return _PIPELINES.get(str(index.get("_class_name")))

    def for_variant(self, variant: str) -> QwenImage:
        return replace(self, variant=variant)

    def denoiser(self, shape: DenoiserShape, rewrites: Sequence[Rewrite] = ()) -> Graph:
        sizes = shape.images, (shape.height // self.patch) * (shape.width // self.patch), shape.tokens
        still = self.variant == "edit-2511"
        return qwen_image(self.config, *sizes, paired=shape.paired, still_references=still, rewrites=rewrites)

    def shapes(self) -> Shapes:
        """Files also hold the last block's layers for the text, whose result nothing reads."""
        count = self.config.double_blocks
        longer = qwen_image(replace(self.config, double_blocks=count + 1), 1, 1, 1)
        return {
            name: each for name, each in shapes_of(longer).items() if not name.startswith(f"double_blocks.{count}.")
        }

    def guided(self, sides: Sequence[tuple[float, Array]]) -> Sequence[tuple[float, Array]]:
        """Each token of the guided prediction gets the length that it has in the prompt's."""
        if len(sides) == 1:
            return sides
        own, whole = self.pack(sides[0][1]), self.pack(sum(weight * output for weight, output in sides))
        ratio = ((own * own).sum(-1) / ((whole * whole).sum(-1) + 1e-30)) ** 0.5
        return [(1.0, self.unpack(whole * ratio[..., None], *sides[0][1].shape[1:3]))]

    def positions(self, text_tokens: int, picture: Grid, *references: Grid) -> Positions:
        """Pictures lie about the origin, and text counts on all axes from beyond the largest."""
        grids = (picture, *references)
        text = max(map(max, grids)) // 2 + np.arange(text_tokens)[:, None].repeat(3, 1)
        return np.concatenate([text, *(grid_positions(index, *map(centred, grid)) for index, grid in enumerate(grids))])

    def conditioning(
        self, encodings: Sequence[Encoding], size: tuple[int, int], guidance: float, *, negative: bool
    ) -> Mapping[str, Floats]:
        context, zero = encodings[0].hidden, self.timestep_inputs([0])["time"][0]
        return {"context": context, "time_zero": zero, ROTATIONS: self.rotations(len(context), size)}

    def showing(self, pictures: Sequence[Image.Image]) -> QwenImage:
        if self.variant == "edit":
            labels, pictures = PICTURE, list(map(self.as_reference, pictures))
        else:
            labels = "".join(f"Picture {number + 1}: {PICTURE}" for number in range(len(pictures)))
            pictures = [with_area(picture, GLANCE_AREA) for picture in pictures]
        reader = replace(self.reader, system=_EDITING, dropped=_EDITING_DROPPED)
        return replace(self, text_encoders=(reader.showing(pictures, labels, self.vocabulary),))

    def single_file(self, tensors: Mapping[str, Tensors], training: Training, *, gguf: bool) -> SingleFile:
        file = super().single_file(tensors, training, gguf=gguf)
        prefix = DENOISER_PREFIX * file.entries[0].key.startswith(DENOISER_PREFIX)
        marker = TensorEntry(prefix + _MARKER, (1,) if gguf else (0,), type="f32")
        return file._replace(entries=file.entries + [marker] * (self.variant == "edit-2511"))


QWEN_IMAGE = TransformerFamily({"qwen-image": QwenImage.published()})
