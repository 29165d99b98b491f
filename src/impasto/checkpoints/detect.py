"""Tells from its tensors' names what a file is, so that the wrong file gets the right error."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from impasto.checkpoints.lookup import SUFFIXES
from impasto.families.common.folders import file_names
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.qwen_vae import QWEN_VAE_CLASSES
from impasto.families.registry import family_of_file, published
from impasto.tensors.files.tensor_file import TensorFile

_PASS_A_CHECKPOINT = "Pass a model of one of these families with -m: {}.".format(
    ", ".join(dict.fromkeys(architecture.title for architecture, _ in published().values()))
)
_PASS_WITH = "Pass it with {}. Pass a checkpoint with -m."


@dataclass(frozen=True)
class Kind:
    name: str
    phrase: str
    pattern: str  # searched for in the names, each of which follows a line break
    advice: str = _PASS_A_CHECKPOINT


CHECKPOINT = Kind("checkpoint", "a checkpoint", "")  # whatever a family claims
LONE_VAE = Kind(
    "vae",
    "a VAE",
    r"\n(first_stage_model\.)?decoder\.(conv_in\.weight|head\.0\.gamma)",
    _PASS_WITH.format("--vae"),
)
TEXT_ENCODER = Kind(
    "text encoder",
    "a text encoder",
    r"token_embedding\.weight|\nencoder\.block\.0\.|embed_tokens\.weight|\ntoken_embd\.|\nv\.patch_embd\.",
    _PASS_WITH.format("--text-encoder"),
)
LORA = Kind(
    "lora",
    "a LoRA",
    r"[._]lora[12]?[._](down|up|A|B)\.|\.(hada_w1_a|lokr_w1|oft_diag|oft_blocks)",
    _PASS_WITH.format("--lora"),
)
EMBEDDING = Kind(
    "embedding",
    "an embedding",
    r"\n(emb_params|string_to_param|clip_[lg]\n|<[^\n<>]{1,100}>\n)",
    "Write its name in a prompt, and pass its folder with --embedding-dir. Pass a checkpoint with -m.",
)
CONTROLNET = Kind(
    "controlnet", "a ControlNet", r"input_hint_block\.|controlnet_cond_embedding\.", _PASS_WITH.format("--control")
)
CONTROL_LORA = Kind("control lora", "a Control-LoRA", r"\nlora_controlnet\n", CONTROLNET.advice)
FLUX_CONTROLNET = Kind(
    "controlnet",
    "a ControlNet for FLUX.1",
    r"(?s)\A(?=.*\ncontrolnet_x_embedder\.)(?=.*\ntime_text_embed\.text_embedder\.)",
    CONTROLNET.advice,
)
T2I_ADAPTER = Kind(
    "t2i adapter", "a T2I-Adapter", r"\n(adapter[./])?body\.0\.(resnets\.0\.|body\.0\.)?block1\.", CONTROLNET.advice
)
IP_ADAPTER = Kind("ip adapter", "an IP-Adapter", r"\nip_adapter[./]", _PASS_WITH.format("--ip-adapter"))
IMAGE_ENCODER = Kind(
    "image encoder",
    "a CLIP image encoder",
    r"\n(vision_model\.)?embeddings\.class_embedding",
    _PASS_WITH.format("--image-encoder"),
)
TINY_VAE = Kind(
    "tiny vae",
    "a tiny VAE (TAESD)",
    r"\n((taesd_)?(de|en)coder\.(layers\.)?)?3\.conv\.4\.weight",
    _PASS_WITH.format("--taesd"),
)
UPSCALER = Kind(
    "upscaler",
    "an upscaler",
    r"\.(rdb|RDB)1\.conv1\.|\n(params(_ema)?\.)?body\.0\.weight",
    _PASS_WITH.format("--hires-upscaler"),
)

_OTHER_CONTROLS = {
    "a difference ControlNet": r"\ndifference\n",
    "a ControlNet-LLLite": r"\nlllite_unet_",
    "a ControlNet of XLabs' design": r"(?s)\A(?=.*\ncontrolnet_blocks\.)(?=.*\ninput_hint_block\.)",
    "a ControlNet of another family": r"\ncontrolnet_(blocks|x_embedder)\.",
    "an IP-Adapter for FLUX": r"\nip_adapter_proj_model\.",
}

# Each by its makers' names and by diffusers'. One that shares layers with another comes before it.
_OTHER_FAMILIES = {
    "Wan": r"head\.modulation|condition_embedder\.text_embedder\.",
    "HunyuanVideo or HunyuanImage": r"txt_in\.individual_token_refiner\.|context_embedder\.token_refiner\.",
    "Hunyuan-DiT": r"text_embedding_padding",
    "OmniGen 2": r"ref_image_refiner\.",
    "Lumina 2": r"noise_refiner\.0\.(adaLN_modulation\.1|norm1\.linear)\.",
    "HiDream": r"double_stream_blocks\.0\.block\.",
    "Sana": r"mlp\.inverted_conv\.|ff\.conv_inverted\.",
    "LTX-Video": r"patchify_proj\.|\ntime_embed\.emb\.timestep_embedder\.",
    "PixArt": r"[\n.]t_block\.1\.|adaln_single\.",
    "AuraFlow": r"double_layers\.0\.|joint_transformer_blocks\.",
    "Stable Cascade": r"clip_txt_(pooled_)?mapper\.",
    "Cosmos": r"adaln_modulation_self_attn\.|time_embed\.t_embedder\.",
    "Mochi": r"t5_yproj\.|time_embed\.caption_proj\.",
    "CogVideoX or CogView": r"patch_embed\.text_proj\.",
    "Chroma Radiance": r"nerf_blocks\.",
}

# The first match wins: a ControlNet holds half of a UNet.
_KINDS = (
    FLUX_CONTROLNET,
    *(Kind("other control", f"{what}, which is not supported", pattern) for what, pattern in _OTHER_CONTROLS.items()),
    CONTROL_LORA,
    T2I_ADAPTER,
    IP_ADAPTER,
    LORA,
    CONTROLNET,
    *(Kind("other model", f"{name}, a family that is not supported", mark) for name, mark in _OTHER_FAMILIES.items()),
    Kind("sd3", "a relative of SD 3 that is not supported", r"joint_blocks\.|pos_embed\.proj\."),
    Kind("flux", "a relative of FLUX that is not supported", r"double_blocks\.|single_transformer_blocks\."),
    Kind("other model", "a model of a family that is not supported", r"\nmodel\.diffusion_model\."),
    LONE_VAE,
    TEXT_ENCODER,
    IMAGE_ENCODER,
    EMBEDDING,
    TINY_VAE,
    UPSCALER,
)
_UNKNOWN = Kind("unknown", "a file of tensors that Impasto does not recognise", "")


def kind_of(file: TensorFile) -> Kind:
    return kind_of_names(file.tensors)


def kind_of_names(tensors: Collection[str]) -> Kind:
    if family_of_file(tensors):  # first, since a checkpoint may carry a LoRA or a ControlNet
        return CHECKPOINT
    names = "\n" + "\n".join(tensors) + "\n"
    return next((kind for kind in _KINDS if re.search(kind.pattern, names)), _UNKNOWN)


def what_folder_is(folder: Path) -> str:
    """The rest of a sentence about a folder that no family claims, with the way out."""
    index = JsonConfig(folder / "model_index.json", optional=True)
    if index.values:
        pipeline = str(index.get("_class_name", "model"))[:80]
        return f"is a {pipeline}, which is not supported. {_PASS_A_CHECKPOINT}"
    if name := JsonConfig(folder / "config.json", optional=True).get("_class_name"):
        if name in ("AutoencoderKL", "AutoencoderKLFlux2", *QWEN_VAE_CLASSES):
            return f"is a VAE. {LONE_VAE.advice}"
        return f"holds one {str(name)[:80]}. Pass the folder that holds model_index.json, or a checkpoint, with -m."
    files = [name for name in file_names(folder) if name.endswith(SUFFIXES)]
    advice = f"Name a file in it, such as {files[0]}" if files else "Name a checkpoint file or a diffusers folder"
    return f"is not a diffusers folder: it has no model_index.json. {advice}."
