"""What FLUX.1 and FLUX.2 share: their layers' names, and reading their sizes."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named
from impasto.families.common.layer_map import layer_map
from impasto.families.common.outline import Outline
from impasto.families.common.transformer import Transformer, read_rotary
from impasto.families.common.validate import MAX_LAYERS, require_divisible, require_within
from impasto.families.text import Encoding
from impasto.models.embeddings import timestep_embedding
from impasto.models.flux import FluxConfig, flux
from impasto.models.transformer import ROTATIONS
from impasto.tensors.stored import Floats

_OWN_NORMS = {"norm.query_norm": "q_norm", "norm.key_norm": "k_norm"}
_OWN_STREAM = {
    **{f"attn.{module}": layer for module, layer in _OWN_NORMS.items()},
    **{"mod.lin": "mod", "attn.qkv": "q k v", "attn.proj": "proj", "mlp.0": "mlp_gate mlp_up", "mlp.2": "mlp_down"},
}
_OWN_LAYERS = {
    **layer_map(_OWN_STREAM, "double_blocks.#.img_", "double_blocks.#.img."),
    **layer_map(_OWN_STREAM, "double_blocks.#.txt_", "double_blocks.#.txt."),
    **layer_map(
        {**_OWN_NORMS, "modulation.lin": "mod", "linear1": "q k v mlp_gate mlp_up", "linear2": "proj"},
        "single_blocks.#.",
        "single_blocks.#.",
    ),
    **layer_map({"adaLN_modulation.1": "shift scale"}, "final_layer.", "final_layer."),
    **layer_map({"double_stream_modulation_img.lin": "img.mod", "double_stream_modulation_txt.lin": "txt.mod"}),
    **layer_map({"single_stream_modulation.lin": "single.mod"}),
}
_HEADS = {"attn.to_q": "q", "attn.to_k": "k", "attn.to_v": "v", "attn.norm_q": "q_norm", "attn.norm_k": "k_norm"}
_TEXT_HEADS = {
    **{f"attn.add_{name}_proj": name for name in "qkv"},
    **{f"attn.norm_added_{name}": f"{name}_norm" for name in "qk"},
}


def diffusers_layers(
    embedders: str, ends: Mapping[str, str], feed_forward: Mapping[str, str], single: Mapping[str, str]
) -> dict[str, tuple[str, ...]]:
    """The map for diffusers' names, given those that differ between the two designs."""
    vectors = {"timestep": "time_in", "guidance": "guidance_in", "text": "vector_in"}
    ends = {
        **ends,
        **{f"{embedders}.{name}_embedder.linear_1": f"{layer}.in_layer" for name, layer in vectors.items()},
        **{f"{embedders}.{name}_embedder.linear_2": f"{layer}.out_layer" for name, layer in vectors.items()},
        **{"x_embedder": "img_in", "context_embedder": "txt_in", "proj_out": "final_layer.linear"},
        "norm_out.linear": "final_layer.scale final_layer.shift",  # the other way round than in FLUX's own files
    }
    image = {**_HEADS, "norm1.linear": "mod", "attn.to_out.0": "proj"}
    text = {**_TEXT_HEADS, "norm1_context.linear": "mod", "attn.to_add_out": "proj"}
    image |= {f"ff.{module}": layers for module, layers in feed_forward.items()}
    text |= {f"ff_context.{module}": layers for module, layers in feed_forward.items()}
    return {
        **layer_map(ends),
        **layer_map(image, "transformer_blocks.#.", "double_blocks.#.img."),
        **layer_map(text, "transformer_blocks.#.", "double_blocks.#.txt."),
        **layer_map({**_HEADS, **single}, "single_transformer_blocks.#.", "single_blocks.#."),
    }


class Flux(Transformer[FluxConfig]):
    usual: ClassVar[FluxConfig]
    time_layer: ClassVar[str] = "time_in.in_layer"  # the first that sees the timestep
    own_layers = _OWN_LAYERS
    gguf_name = "flux"
    quantised_stacks: ClassVar[tuple[str, ...]] = ("double_blocks.", "single_blocks.")
    network = flux

    @classmethod
    def infer(cls, outline: Outline, tensors: Named, settings: JsonConfig | None) -> FluxConfig:
        if settings:
            settings.require({"patch_size": 1})
        head_size = outline.length("double_blocks.0.img.q_norm")
        config = FluxConfig(
            width=outline.outputs("img_in"),
            hidden_width=outline.inputs("double_blocks.0.img.mlp_down"),
            double_blocks=outline.count("double_blocks"),
            single_blocks=outline.count("single_blocks"),
            in_channels=outline.inputs("img_in"),
            out_channels=outline.outputs("final_layer.linear"),
            context_width=outline.inputs("txt_in"),
            pooled_width=outline.inputs("vector_in.in_layer") if cls.usual.pooled_width else 0,
            time_width=outline.inputs(cls.time_layer),
            embeds_guidance=outline.has("guidance_in.in_layer"),
            second_design=cls.usual.second_design,
            rotary=read_rotary(cls.usual.rotary, head_size, settings, "axes_dims_rope"),
            eps=settings.number("eps", cls.usual.eps) if settings else cls.usual.eps,
        )
        require_within("blocks of a kind", max(config.double_blocks, config.single_blocks), MAX_LAYERS)
        require_divisible("transformer", config.width, config.head_size, "channels of a head")
        return config

    def own_key(self, name: str) -> str:
        return name.replace("_norm.weight", "_norm.scale")

    def conditioning(
        self, encodings: Sequence[Encoding], size: tuple[int, int], guidance: float, *, negative: bool
    ) -> Mapping[str, Floats]:
        return {
            "context": (context := encodings[-1].hidden),
            "vector": encodings[0].pooled,
            "guidance": timestep_embedding([1000 * guidance], self.config.time_width)[0],
            ROTATIONS: self.rotations(len(context), size),
        }

    def timestep_inputs(self, timesteps: Sequence[float]) -> Mapping[str, Floats]:
        return {"time": timestep_embedding(timesteps, self.config.time_width)}
