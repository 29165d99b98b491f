"""Krea 2, Turbo and Raw, which reads twelve states of Qwen3-VL-4B and has Qwen-Image's VAE."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from impasto.families.base import SingleFile
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named
from impasto.families.common.layer_map import layer_map
from impasto.families.common.outline import Outline
from impasto.families.common.qwen_transformer import QwenTransformer
from impasto.families.common.qwen_vae import QWEN_VAE
from impasto.families.common.qwen_vl import QwenVlEncoder
from impasto.families.common.transformer import UNDISTILLED, Grid, ModelVariant, read_rotary
from impasto.families.common.transformer_family import TransformerFamily
from impasto.families.common.validate import MAX_LAYERS, UnusableError, require_divisible, require_within
from impasto.families.text import Encoding
from impasto.families.training import ShiftLine, Training
from impasto.models.krea2 import BlockSizes, Krea2Config, krea2
from impasto.models.qwen import QWEN3_VL_4B, QwenConfig
from impasto.models.transformer import ROTATIONS, Positions, grid_positions
from impasto.tensors.stored import Floats, Tensors

_STATES = tuple(range(2, 36, 3))
_TURBO_SHIFT = math.exp(1.15)
_STACKS = {  # under the model's own names, and diffusers'
    "blocks": "transformer_blocks",
    **{f"txtfusion.{name}_blocks": f"text_fusion.{name}_blocks" for name in ("layerwise", "refiner")},
}
_MLP = ("gate", "up", "down")
_DIFFUSERS_BLOCK = {
    **{f"attn.to_{name}": f"attn.w{name}" for name in "qkv"},
    **{f"attn.norm_{name}": f"attn.qknorm.{name}norm" for name in "qk"},
    **{f"ff.{name}": f"mlp_{name}" for name in _MLP},
    **{"attn.to_gate": "attn.gate", "attn.to_out.0": "attn.wo"},
    **{"norm1": "prenorm", "norm2": "postnorm", "scale_shift_table": "mod.lin"},
}
_DIFFUSERS_ENDS = {
    **{"img_in": "first", "time_embed.linear_1": "tmlp.0", "time_embed.linear_2": "tmlp.2", "time_mod_proj": "tproj.1"},
    **{"txt_in.norm": "txtmlp.0", "txt_in.linear_1": "txtmlp.1", "txt_in.linear_2": "txtmlp.3"},
    **{"final_layer.linear": "last.linear", "final_layer.norm": "last.norm"},
    **{"final_layer.scale_shift_table": "last.modulation.lin", "text_fusion.projector": "txtfusion.projector"},
}


def _in_stacks(block: Mapping[str, str], paths: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    maps = (layer_map(block, f"{stored}.#.", f"{own}.#.") for own, stored in paths.items())
    return {module: layers for each in maps for module, layers in each.items()}


def _block_sizes(outline: Outline, block: str) -> BlockSizes:
    width, head_size = outline.outputs(f"{block}.attn.wq"), outline.length(f"{block}.attn.qknorm.qnorm")
    sizes = BlockSizes(width, outline.outputs(f"{block}.attn.wk"), outline.inputs(f"{block}.mlp_down"), head_size)
    require_divisible("transformer", sizes.key_width, head_size, "channels of a head")
    require_divisible("transformer", width, sizes.key_width, "channels of keys")
    return sizes


class Krea2(QwenTransformer[Krea2Config]):
    family, title = "krea2", "Krea 2"
    usual, usual_encoder, usual_vae = Krea2Config(), QwenVlEncoder(QWEN3_VL_4B, _STATES), QWEN_VAE
    variants: ClassVar = {
        "turbo": ModelVariant(8, shift=_TURBO_SHIFT, keeps_shift=True, names=rf"^(?!.*{UNDISTILLED}).*turbo"),
        "raw": ModelVariant(
            28,
            5.5,
            shift=ShiftLine(256, 0.5, 6400, 1.15),
            names=rf"(?<![a-z])raw(?![a-z])|base|{UNDISTILLED}",
            peer_shifts={"ComfyUI": _TURBO_SHIFT},
        ),
    }
    diffusers_class = "Krea2Transformer2DModel"
    own_layers = _in_stacks({f"mlp.{name}": f"mlp_{name}" for name in _MLP}, {own: own for own in _STACKS})
    diffusers_layers = layer_map(_DIFFUSERS_ENDS) | _in_stacks(_DIFFUSERS_BLOCK, _STACKS)
    telling_layers = ("txtfusion.projector", "tproj.1", "last.linear")
    gguf_name, quantised_stacks = "krea2", ("blocks.",)
    network = krea2

    @classmethod
    def infer(cls, outline: Outline, tensors: Named, settings: JsonConfig | None) -> Krea2Config:
        main = _block_sizes(outline, "blocks.0")
        config = Krea2Config(
            main=main,
            text=_block_sizes(outline, "txtfusion.layerwise_blocks.0"),
            blocks=outline.count("blocks"),
            state_blocks=outline.count("txtfusion.layerwise_blocks"),
            refiner_blocks=outline.count("txtfusion.refiner_blocks"),
            states=outline.inputs("txtfusion.projector"),
            channels=outline.inputs("first"),
            rotary=read_rotary(cls.usual.rotary, main.head_size, settings, "axes_dims_rope"),
            eps=settings.number("norm_eps", cls.usual.eps) if settings else cls.usual.eps,
        )
        require_within("blocks of a kind", max(config.blocks, config.state_blocks, config.refiner_blocks), MAX_LAYERS)
        if (config.states, config.channels) != (len(_STATES), cls.usual.channels):
            raise UnusableError("this Krea 2 has other inputs than the published one, which is not supported.")
        return config

    @classmethod
    def states(cls, text: QwenConfig) -> tuple[int, ...]:
        return _STATES

    def stated_variant(self, index: JsonConfig) -> str | None:
        index.choice("text_encoder_select_layers", list(_STATES), [list(_STATES)])
        return ("turbo" if index.get("is_distilled") else "raw") if index.values else None

    def positions(self, text_tokens: int, picture: Grid, *references: Grid) -> Positions:
        return np.concatenate([np.zeros((text_tokens, 3), int), grid_positions(0, *map(range, picture))])

    def conditioning(
        self, encodings: Sequence[Encoding], size: tuple[int, int], guidance: float, *, negative: bool
    ) -> Mapping[str, Floats]:
        return {
            "context": (context := encodings[0].hidden),
            "one": np.ones(1, np.float32),
            "minus_half": np.full(self.config.main.width, -1 / 2, np.float32),
            "state_picks": np.eye(self.config.states, dtype=np.float32).repeat(self.config.text.width, axis=0),
            ROTATIONS: self.rotations(len(context), size),
        }

    def own_key(self, name: str) -> str:
        return re.sub(r"(norm|txtmlp\.0)\.weight$", r"\1.scale", name).replace(".lin.weight", ".lin")

    def single_file(self, tensors: Mapping[str, Tensors], training: Training, *, gguf: bool) -> SingleFile:
        """The last layer's table has two rows in the makers' files, and those of the blocks have one."""
        file, shape = super().single_file(tensors, training, gguf=gguf), (2, self.config.main.width)
        entries = [replace(each, shape=shape) if each.key.endswith("modulation.lin") else each for each in file.entries]
        return file._replace(entries=entries)


KREA2 = TransformerFamily({"krea2": Krea2.published()})
