"""The published transformers and their text encoders with seeded bfloat16 weights, for diffusers and for Impasto.

A weight is drawn on the card whenever it is needed, which is quicker than reading it. So a float32 oracle holds none of
its large matrices, and no file has to be written.
"""

import diffusers
import ml_dtypes
import numpy as np
import torch
import transformers

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.families.base import DENOISER, VAE, DenoiserShape, text_role
from impasto.families.common.layer_map import stacked_in
from impasto.families.common.validate import shapes_of
from impasto.families.registry import published
from impasto.hosts.tensors import as_torch
from impasto.tensors.stored import ArrayTensor, ResidentTensor
from support.oracles import clip_tokenizer, empty_network, plain_state, seeded_tensor
from support.text_encoders import QWEN_SIZES, qwen_tokenizer
from support.transformers import TransformerCall, as_pipeline, flux1_vae, flux2_vae, t5_tokenizer

DEVICE, SIDE = "cuda", 1024
_KLEIN = {"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24, "joint_attention_dim": 7680}
# By the name of the architecture: diffusers' transformer, its config, its pipeline, and the tokens of a typical prompt.
MODELS = {
    "flux2-klein-4b": ("Flux2Transformer2DModel", _KLEIN | {"guidance_embeds": False}, "Flux2KleinPipeline", 512),
    "z-image": ("ZImageTransformer2DModel", {}, "ZImagePipeline", 64),
    "flux1": ("FluxTransformer2DModel", {"guidance_embeds": True}, "FluxPipeline", 512),
}
_QWEN = {"hidden_size": 2560, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
_QWEN |= {"intermediate_size": 9728, "num_hidden_layers": 36, "vocab_size": 151936}
_T5 = {"d_model": 4096, "num_heads": 64, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "vocab_size": 32128}
_VAE = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "norm_num_groups": 32}
_LEAST_DRAWN = 1 << 22  # elements


class DrawnTensor(ResidentTensor):
    """A module's tensor, or the rows of it that one of Impasto's layers has."""

    dtype = np.dtype(ml_dtypes.bfloat16)

    def __init__(self, key, whole, shape=None, first=0):
        self.shape, self._key, self._whole, self._first = tuple(shape or whole), key, tuple(whole), first

    @property
    def resident(self):
        values = seeded_tensor(
            "full size", self._key.replace("encoder.embed_tokens", "shared"), self._whole, device=DEVICE
        )
        if self._key.endswith("SelfAttention.q.weight"):  # T5 folds attention's usual scale into its weights
            values /= 8
        return values.view(-1, *self.shape[1:])[self._first :][: self.shape[0]].bfloat16()

    def read_into(self, out):
        as_torch(out).view(self.shape).copy_(self.resident)

    def read_rows(self, rows):
        return self.resident[torch.as_tensor(rows).long()].float().cpu().numpy().astype(self.dtype)


class _DrawnLinear(torch.nn.Linear):
    weight = property(lambda self: self.tensor.resident.to(self.weight_type))


def drawn_tensors(module):
    return {key: DrawnTensor(key, empty.shape) for key, empty in plain_state(module).items()}


def filled(module, dtype, *, held=False):
    """Gives a module on the meta device its weights. Unless they are `held`, the large ones are drawn at each use."""
    for path, layer in module.named_modules():
        for name, empty in list(layer.named_parameters(recurse=False)):
            tensor = DrawnTensor(f"{path}.{name}".removeprefix(".").removeprefix("text_model."), empty.shape)
            if not held and type(layer) is torch.nn.Linear and empty.numel() >= _LEAST_DRAWN:
                del layer.weight
                layer.__class__, layer.tensor, layer.weight_type = _DrawnLinear, tensor, dtype
            else:
                setattr(layer, name, torch.nn.Parameter(tensor.resident.to(dtype), requires_grad=False))
        if hasattr(layer, "position_ids"):  # buffers that are not in the state
            layer.position_ids = torch.arange(77, device=DEVICE)[None]
    if hasattr(module, "rotary_emb"):
        module.rotary_emb = type(module.rotary_emb)(module.config).to(DEVICE)
    return module.eval()


def empty_transformer(name):
    kind, config, *_ = MODELS[name]
    with torch.device("meta"):
        return getattr(diffusers, kind)(**config)


def empty_encoders(name):
    with torch.device("meta"):
        if name != "flux1":
            return [transformers.Qwen3Model(transformers.Qwen3Config(**QWEN_SIZES | _QWEN))]
        t5 = transformers.T5EncoderModel(transformers.T5Config(**_T5, feed_forward_proj="gated-gelu"))
    return [empty_network("sd15", "text_encoder", full=True), t5]


def vae(name):
    return (flux2_vae if name.startswith("flux2") else flux1_vae)(**_VAE)


def oracle_pipeline(name):
    """diffusers' pipeline in float32."""
    shifts = {"shift": 3.0} if name == "z-image" else {"use_dynamic_shifting": True}
    parts = {"transformer": filled(empty_transformer(name), torch.float32), "vae": vae(name).to(DEVICE)}
    tokenizers = (clip_tokenizer(), t5_tokenizer()) if name == "flux1" else (qwen_tokenizer(),)
    for suffix, encoder, tokenizer in zip(("", "_2"), empty_encoders(name), tokenizers, strict=False):
        parts |= {f"text_encoder{suffix}": filled(encoder, torch.float32), f"tokenizer{suffix}": tokenizer}
    return as_pipeline(MODELS[name][2], parts | {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler(**shifts)})


def transformer_tensors(name):
    """Under the graph's names."""
    architecture, tensors = published()[name][0], {}
    shapes = shapes_of(architecture.denoiser(DenoiserShape(1, 2, 2, 1)))
    for key, empty in empty_transformer(name).state_dict().items():
        module, _, parameter = (f"{key}.weight" if key.endswith("token") else key).rpartition(".")
        first = 0
        for layer in stacked_in(architecture.diffusers_layers, module, parameter, shapes):
            tensors[layer] = DrawnTensor(key, empty.shape, shapes[layer], first)
            first += shapes[layer][0]
    return tensors


def checkpoint(name, path):
    """The networks of `oracle_pipeline`, for a model whose VAE needs nothing done to its tensors as it is read."""
    tensors = {text_role(index): drawn_tensors(encoder) for index, encoder in enumerate(empty_encoders(name))}
    tensors[VAE] = {key: ArrayTensor(tensor.numpy()) for key, tensor in vae(name).state_dict().items()}
    return Checkpoint(name, path, "seeded", *published()[name], tensors | {DENOISER: transformer_tensors(name)})


def transformer_call(name):
    """Its timestep and guidance are exact in bfloat16, to which diffusers rounds them."""
    architecture = published()[name][0]
    cells = SIDE // architecture.vae.scale
    return TransformerCall(name, architecture, cells, cells, MODELS[name][3], timestep=500.0, guidance=4.0)
