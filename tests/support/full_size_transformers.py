"""The published transformers and their text encoders with seeded bfloat16 weights, for diffusers and for Impasto.

A weight is drawn on the card whenever it is needed, which is quicker than reading it. So a float32 oracle holds none of
its large matrices, and no file has to be written.
"""

from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

import diffusers
import ml_dtypes
import numpy as np
import torch
import transformers

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.families.base import DENOISER, VAE, text_role
from impasto.families.common.layer_map import stacked_in, with_parameter
from impasto.families.registry import published
from impasto.hosts.tensors import as_torch
from impasto.tensors.files.readers import open_file
from impasto.tensors.stored import ResidentTensor
from support.checkpoints import scratch
from support.more_transformers import spare_cosmos_torchvision
from support.oracles import clip_tokenizer, empty_network, seeded_tensor
from support.qwen_parts import qwen_vae
from support.text_encoders import QWEN_SIZES, qwen_tokenizer
from support.transformer_calls import StagedCall
from support.transformers import as_pipeline, flux1_vae, flux2_vae, save, t5_tokenizer

DEVICE, SIDE = "cuda", 1024
_KLEIN = {"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24, "joint_attention_dim": 7680}
_ANIMA = {"num_attention_heads": 16, "rope_scale": (1.0, 4.0, 4.0), "extra_pos_embed_type": None}


def _sd35(blocks, heads, table_side, **more):
    sizes = {"num_layers": blocks, "num_attention_heads": heads, "caption_projection_dim": 64 * heads}
    return sizes | {"pos_embed_max_size": table_side, "qk_norm": "rms_norm", "pooled_projection_dim": 2048} | more


# By the name of the architecture: diffusers' transformer, its config, its pipeline if whole jobs can be made here, and
# the tokens of a typical prompt.
MODELS = {
    "flux2-klein-4b": ("Flux2Transformer2DModel", _KLEIN | {"guidance_embeds": False}, "Flux2KleinPipeline", 512),
    "z-image": ("ZImageTransformer2DModel", {}, "ZImagePipeline", 64),
    "flux1": ("FluxTransformer2DModel", {"guidance_embeds": True}, "FluxPipeline", 512),
    "qwen-image-2.1": ("QwenImage21Transformer2DModel", {}, None, 117),
    "krea2": ("Krea2Transformer2DModel", {}, None, 117),
    "flux3-klein": ("Flux3Transformer2DModel", {"flow_map": True}, None, 320),
    "qwen-image": ("QwenImageTransformer2DModel", {}, "QwenImagePipeline", 117),
    "anima": ("CosmosTransformer3DModel", _ANIMA, None, 37),
    "chroma": ("ChromaTransformer2DModel", {}, None, 117),
    "sd35-large": ("SD3Transformer2DModel", _sd35(38, 38, 192), None, 333),
    "sd35-medium": ("SD3Transformer2DModel", _sd35(24, 24, 384, dual_attention_layers=tuple(range(13))), None, 333),
}
_QWEN = {"hidden_size": 2560, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
_QWEN |= {"intermediate_size": 9728, "num_hidden_layers": 36, "vocab_size": 151936}
_QWEN_VL = {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4, "head_dim": 128}
_QWEN_VL |= {"intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
_T5 = {"d_model": 4096, "num_heads": 64, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "vocab_size": 32128}
_VAE = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "norm_num_groups": 32}
_SCHEDULES = {
    "z-image": {"use_dynamic_shifting": False, "shift": 3.0},
    "qwen-image": {"max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02},
}
_LEAST_DRAWN = 1 << 22  # elements
_OFFSET_NORMS = ("Krea2RMSNorm", "QwenImage21ZeroCenterRMSNorm")  # these hold the gain less one
# By the end of a key: T5 folds attention's usual scale into its weights, and tables have to be large enough to show.
_FACTORS = {"SelfAttention.q.weight": 1 / 8, "distilled_guidance_layer.out_proj.weight": 1 / 4}
_FACTORS |= {"pos_embed.pos_embed": 4096, "scale_shift_table": 16}


class DrawnTensor(ResidentTensor):
    """A module's tensor, or the rows of it that one of Impasto's layers has."""

    dtype = np.dtype(ml_dtypes.bfloat16)

    def __init__(self, key, whole, shape=None, first=0, offset=0):
        self.shape, self.key, self._whole, self._first = tuple(shape or whole), key, tuple(whole), first
        self._offset = offset

    @property
    def resident(self):
        values = seeded_tensor(
            "full size", self.key.replace("encoder.embed_tokens", "shared"), self._whole, device=DEVICE
        )
        for factor in (factor for ending, factor in _FACTORS.items() if self.key.endswith(ending)):
            values *= factor
        values = values.view(-1, *self.shape[1:])[self._first :][: self.shape[0]]
        return (values + self._offset if self._offset else values).bfloat16()

    @property
    def is_whole(self):
        return self.shape == self._whole

    def rows(self, shape, first):
        return DrawnTensor(self.key, self._whole, shape, first, self._offset)

    def read_into(self, out):
        as_torch(out).view(self.shape).copy_(self.resident)

    def read_rows(self, rows):
        return self.resident[torch.as_tensor(rows).long()].float().cpu().numpy().astype(self.dtype)


class _DrawnLinear(torch.nn.Linear):
    weight = property(lambda self: self.tensor.resident.to(self.weight_type))


def drawn_tensors(module):
    tensors = {}
    for key, empty in module.state_dict().items():
        is_offset = type(module.get_submodule(key.rpartition(".")[0])).__name__ in _OFFSET_NORMS
        key = key.removeprefix("text_model.")
        tensors[key] = DrawnTensor(key, empty.shape, offset=-is_offset)
    return tensors


def filled(module, dtype, *, held=False, shared=None):
    """Gives an empty module its weights. Unless they are `held`, the large ones are drawn at each use.

    `shared` has those that are on the card already, by key.
    """
    tensors, in_float32 = drawn_tensors(module), set(getattr(module, "_keep_in_fp32_modules", None) or ())
    for path, layer in module.named_modules():
        own_type = dtype if in_float32.isdisjoint(path.split(".")) else torch.float32
        for name, empty in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
            tensor = tensors.get(f"{path}.{name}".removeprefix(".").removeprefix("text_model."))
            if not tensor:  # a buffer that is not in the state
                setattr(layer, name, empty if empty.is_meta else empty.to(DEVICE))
            elif not held and type(layer) is torch.nn.Linear and empty.numel() >= _LEAST_DRAWN:
                del layer.weight
                layer.__class__, layer.tensor, layer.weight_type = _DrawnLinear, tensor, own_type
            else:
                values = shared[tensor.key] if shared and tensor.key in shared else tensor.resident
                setattr(layer, name, torch.nn.Parameter(values.to(own_type), requires_grad=False))
        if hasattr(layer, "position_ids"):
            layer.position_ids = torch.arange(77, device=DEVICE)[None]
    if isinstance(module, transformers.PreTrainedModel) and hasattr(module, "rotary_emb"):
        module.rotary_emb = type(module.rotary_emb)(module.config).to(DEVICE)
    return module.eval()


@contextmanager
def _parameters_on_meta():
    """Unlike the meta device as the default, this leaves the tables that a module works out as it is made."""
    with torch.nn.modules.module.register_module_parameter_registration_hook(
        lambda module, name, parameter: torch.nn.Parameter(parameter.to("meta"))
    ):
        yield


def empty_transformer(name, *, edits=False):
    """Qwen-Image `edits` as 2511 does. Anima's has its adapter, under the name that its files give it."""
    kind, config, *_ = MODELS[name]
    with torch.device("meta") if name.startswith("sd35") else _parameters_on_meta():  # its table is in its state
        module = getattr(diffusers, kind)(**config | ({"zero_cond_t": edits} if name == "qwen-image" else {}))
        if name == "anima":
            spare_cosmos_torchvision()
            module.llm_adapter = diffusers.AnimaTextConditioner()
    return module


def empty_encoders(name):
    """For the models that have a pipeline. Without pictures, Qwen2.5-VL is Qwen2."""
    with torch.device("meta"):
        if name == "qwen-image":
            return [transformers.Qwen2Model(transformers.Qwen2Config(**QWEN_SIZES | _QWEN_VL))]
        if name != "flux1":
            return [transformers.Qwen3Model(transformers.Qwen3Config(**QWEN_SIZES | _QWEN))]
        t5 = transformers.T5EncoderModel(transformers.T5Config(**_T5, feed_forward_proj="gated-gelu"))
    return [empty_network("sd15", "text_encoder", full=True), t5]


def vae(name):
    if name.startswith("qwen-image"):
        return qwen_vae(1 + name.endswith("2.1"), full=True)
    return (flux2_vae if name.startswith("flux2") else flux1_vae)(**_VAE)


def vae_tensors(name):
    """Under the graph's names. They pass through a file, since reading one folds and cuts some."""
    path = save(vae(name).state_dict(), Path(mkdtemp(dir=scratch().name)) / "vae.safetensors")
    return architecture(name).wanted_vae().from_file(open_file(path)).tensors


def oracle_pipeline(name, dtype=torch.float32, *, held=False):
    """diffusers' pipeline."""
    parts = {"transformer": filled(empty_transformer(name), dtype, held=held), "vae": vae(name).to(DEVICE, dtype)}
    tokenizers = (clip_tokenizer(), t5_tokenizer()) if name == "flux1" else (qwen_tokenizer(),)
    for suffix, encoder, tokenizer in zip(("", "_2"), empty_encoders(name), tokenizers, strict=False):
        parts |= {f"text_encoder{suffix}": filled(encoder, dtype, held=held), f"tokenizer{suffix}": tokenizer}
    schedule = {"use_dynamic_shifting": True} | _SCHEDULES.get(name, {})
    return as_pipeline(MODELS[name][2], parts | {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler(**schedule)})


def architecture(name):
    return published()[name][0]


def transformer_tensors(name):
    """Under the graph's names."""
    layers, shapes, tensors = architecture(name).diffusers_layers, architecture(name).shapes(), {}
    for key, tensor in drawn_tensors(empty_transformer(name)).items():
        module, _, parameter = with_parameter(key).rpartition(".")
        first = 0
        for layer in stacked_in(layers, module, parameter, shapes):
            tensors[layer] = tensor.rows(shapes[layer], first)
            first += shapes[layer][0]
    return tensors


def checkpoint(name, path):
    """The networks of `oracle_pipeline`."""
    tensors = {text_role(index): drawn_tensors(encoder) for index, encoder in enumerate(empty_encoders(name))}
    tensors |= {VAE: vae_tensors(name), DENOISER: transformer_tensors(name)}
    return Checkpoint(name, path, "seeded", architecture(name), published()[name][1], tensors)


def transformer_call(name, *, edits=False):
    own = architecture(name).for_variant("edit-2511") if edits and name == "qwen-image" else architecture(name)
    return StagedCall(name, own, SIDE, MODELS[name][3], edits=edits)
