"""Small seeded diffusers pipelines of Qwen-Image 2.1, Krea 2 and Qwen-Image, and the files that users have."""

import json
import re
from functools import cache
from pathlib import Path

import diffusers
import gguf
import torch
from transformers import BatchFeature
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from support.checkpoints import scratch
from support.oracles import seeded_module
from support.qwen_parts import qwen_vae, seeded_qwen3_vl, seeded_qwen25_vl
from support.text_encoders import qwen_tokenizer
from support.transformers import as_pipeline, save

FAMILIES = ("qwen-image-2.1", "krea2", "qwen-image")

_HEADS = {"attention_head_dim": 32, "num_attention_heads": 2, "num_layers": 2, "axes_dims_rope": (4, 14, 14)}
_KREA2 = _HEADS | {"num_key_value_heads": 1, "intermediate_size": 96, "axes_dims_rope": (8, 12, 12)}
_KREA2 |= {"text_hidden_dim": 32, "text_intermediate_size": 48}
_KREA2 |= {"text_num_attention_heads": 2, "text_num_key_value_heads": 2}
_QWEN = _HEADS | {"joint_attention_dim": 128}
# Each model's transformer, its small config, and its pipeline.
_MODELS = {
    "qwen-image-2.1": ("QwenImage21Transformer2DModel", _HEADS | {"context_in_dim": 48}, "QwenImage21Pipeline"),
    "krea2": ("Krea2Transformer2DModel", _KREA2, "Krea2Pipeline"),
    "krea2-raw": ("Krea2Transformer2DModel", _KREA2, "Krea2Pipeline"),
    "qwen-image": ("QwenImageTransformer2DModel", _QWEN, "QwenImagePipeline"),
    "qwen-image-edit": ("QwenImageTransformer2DModel", _QWEN, "QwenImageEditPipeline"),
    "qwen-image-edit-2509": ("QwenImageTransformer2DModel", _QWEN, "QwenImageEditPlusPipeline"),
    "qwen-image-edit-2511": ("QwenImageTransformer2DModel", _QWEN | {"zero_cond_t": True}, "QwenImageEditPlusPipeline"),
}
_QWEN_SCHEDULE = {"max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02}
_MARKS = {"<|vision_start|>": "<|unused 6|>", "<|vision_end|>": "<|unused 7|>", "<|image_pad|>": "<|unused 9|>"}
_PLACEHOLDER = 151655
_PIXELS = {"shortest_edge": 32**2, "longest_edge": 4096**2}


class Processor:
    """Qwen-VL's processor, made of transformers' parts, since its own class needs torchvision for videos."""

    def __init__(self, **settings):
        self._pictures, self.tokenizer = Qwen2VLImageProcessorPil(size=_PIXELS, **settings), self

    def encode(self, text):
        return qwen_tokenizer().encode(re.sub(r"<\|\w+\|>", lambda mark: _MARKS.get(mark[0], mark[0]), text))

    def apply_chat_template(self, messages, **options):
        return [self.encode(f"<|im_start|>system\n{messages[0]['content'][0]['text']}<|im_end|>\n")]

    def __call__(self, text, images=None, **options):
        seen = dict(self._pictures(images, return_tensors="pt")) if images else {}
        counts = iter(seen["image_grid_thw"].prod(1) // 4 if images else ())
        ids = torch.tensor([[x for x in self.encode(*text) for _ in range(next(counts) if x == _PLACEHOLDER else 1)]])
        kinds = (ids == _PLACEHOLDER).int()
        return BatchFeature(
            seen | {"input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_token_type_ids": kinds}
        )


@cache
def _encoder(kind):
    if kind == "Krea2Transformer2DModel":  # it reads the 35th state
        return seeded_qwen3_vl(hidden_size=32, num_hidden_layers=36).model
    if kind == "QwenImage21Transformer2DModel":
        return seeded_qwen3_vl(vision_blocks=27)

    def with_kinds(model, given, named):
        """diffusers does not pass these on, and transformers 5 then gives a picture the places of text."""
        return given, named | {"mm_token_type_ids": (named["input_ids"] == _PLACEHOLDER).int()}

    (model := seeded_qwen25_vl()).register_forward_pre_hook(with_kinds, with_kwargs=True)
    return model


@cache
def small_pipeline(name):
    """Shared between tests, so not to be changed."""
    kind, config, pipeline = _MODELS[name]
    transformer = seeded_module(getattr(diffusers, kind)(**config), "transformer")
    for key, tensor in transformer.state_dict().items():
        if "text_norm" in key or (name.startswith("krea2") and "norm" in key):  # these hold the gain less one
            tensor -= 1
    schedule = {"max_image_seq_len": 6400} if name.startswith("krea2") else _QWEN_SCHEDULE
    parts = {"transformer": transformer, "text_encoder": _encoder(kind), "vae": qwen_vae(1 + name.endswith("2.1"))}
    parts["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, **schedule)
    if name.endswith("2.1"):
        parts["processor"] = Processor(patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    else:
        parts["tokenizer"] = qwen_tokenizer()
        parts |= {"processor": Processor()} if "edit" in name else {"is_distilled": True} if name == "krea2" else {}
    return as_pipeline(pipeline, parts)


@cache
def small_folder(name):
    """`small_pipeline(name)` in diffusers' layout, without its tokenizer. Do not change it."""
    pipeline, folder = small_pipeline(name), Path(scratch().name) / f"folder-{list(_MODELS).index(name)}"
    for part in ("transformer", "vae", "scheduler"):
        getattr(pipeline, part).save_pretrained(folder / part)
    save(pipeline.text_encoder.state_dict(), folder / "text_encoder" / "model.safetensors")
    pipeline.text_encoder.config.save_pretrained(folder / "text_encoder")
    index = {"_class_name": type(pipeline).__name__, "is_distilled": name == "krea2"}
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def write_comfyui(name, models):
    """Writes the denoiser, the text encoder and the VAE into a `models` folder, and gives their paths."""
    pipeline = small_pipeline(name)
    denoiser = pipeline.transformer.state_dict()
    for key in [key for key in denoiser if "gate_layer" in key]:
        halves = denoiser.pop(key), denoiser.pop(key.replace("gate_layer", "proj"))
        denoiser[key.replace("gate_layer", "gate_up")] = torch.cat(halves)
    if name.endswith("2511"):
        denoiser["__index_timestep_zero__"] = torch.zeros(0)
    parts = {f"diffusion_models/{name}": denoiser, "text_encoders/encoder": pipeline.text_encoder.state_dict()}
    parts["vae/vae"] = pipeline.vae.state_dict()
    return [save(tensors, Path(models) / f"{place}.safetensors") for place, tensors in parts.items()]


@cache
def small_file(name):
    """The denoiser's file in a ComfyUI folder that holds the other parts too, written once. Do not change them."""
    return write_comfyui(name, Path(scratch().name) / f"comfyui-{name}")[0]


def write_mmproj(name, path):
    """The vision tower as llama.cpp converts it, under the names that the gguf package gives."""
    model = small_pipeline(name).text_encoder.model.visual
    names, writer = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 32), gguf.GGUFWriter(path, "clip")
    for key, tensor in model.state_dict().items():
        module, _, parameter = key.replace("linear_fc1", "mlp.0").replace("linear_fc2", "mlp.2").rpartition(".")
        if key == "patch_embed.proj.weight":
            parts = dict(zip(("v.patch_embd.weight", "v.patch_embd.weight.1"), tensor.unbind(2), strict=True))
        elif deep := re.match(r"deepstack_merger_list\.(\d)\.(?:linear_)?(.+)", key):
            parts = {f"v.deepstack.{model.deepstack_visual_indexes[int(deep[1])]}.{deep[2]}": tensor}
        elif module.startswith("merger."):
            parts = {(f"mm.{module[-1]}" if "mlp" in module else "v.post_ln") + f".{parameter}": tensor}
        elif "qkv" in key and not name.endswith("2.1"):
            own = (names.get_name(f"visual.{key.replace('qkv', x)}", (".weight", ".bias")) for x in "qkv")
            parts = dict(zip(own, tensor.chunk(3), strict=True))
        else:
            parts = {names.get_name(f"visual.{key}", (".weight", ".bias")): tensor}
        for own, part in parts.items():
            writer.add_tensor(own, part.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
