"""The published text encoders and VAEs that families share, as parts to be found."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from impasto.families.common.clip import checked_lone_clip, clip_config, clip_names
from impasto.families.common.folders import folder_tensors
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named
from impasto.families.common.outline import Outline
from impasto.families.common.qwen import checked_qwen, qwen_config, qwen_names
from impasto.families.common.record import clip_section, read_record
from impasto.families.common.t5 import checked_t5, t5_config, t5_names
from impasto.families.common.text_encoders import MODEL_TYPES, EncoderKind, find_text_encoders, stated_width
from impasto.families.common.tokens import read_vocabulary
from impasto.families.common.twin_vaes import TWINS
from impasto.families.common.vae import read_vae_file, read_vae_folder
from impasto.families.common.validate import Network
from impasto.families.parts import Wanted
from impasto.models.config import CLIP_L, OPENCLIP_G, OPENCLIP_H, ClipConfig, VaeConfig
from impasto.models.qwen import QwenConfig
from impasto.models.qwen_vae import QwenVaeConfig
from impasto.models.t5 import T5Config
from impasto.tensors.files.tensor_file import TensorFile
from impasto.text.vocabulary import QWEN_VOCABULARY, T5_VOCABULARY, Vocabulary

ConfigT = TypeVar("ConfigT", ClipConfig, QwenConfig, T5Config)

_FLUX_ENCODERS = "in comfyanonymous/flux_text_encoders"
_CLIPS: dict[ClipConfig, tuple[EncoderKind, str, str]] = {
    CLIP_L: ("CLIP-L", "clipl", f"clip_l.safetensors {_FLUX_ENCODERS}"),
    OPENCLIP_G: ("CLIP-G", "clipg", "the folder text_encoder_2 of stabilityai/stable-diffusion-xl-base-1.0"),
    OPENCLIP_H: ("OpenCLIP-H", "cliph", "the folder text_encoder of any SD 2 model in diffusers' layout"),
}
# Each Qwen's sizes by their widths, and where they are published. The first stands for any other width.
_QWENS: dict[EncoderKind, dict[int, tuple[str, str]]] = {
    "Qwen3": {
        2560: ("4B", "qwen_3_4b.safetensors in Comfy-Org/z_image_turbo"),
        4096: ("8B", "qwen_3_8b.safetensors in Comfy-Org/flux2-klein-9B"),
        1024: ("0.6B", "qwen_3_06b_base.safetensors in circlestone-labs/Anima"),
    },
    "Qwen3-VL": {
        2560: ("4B", "qwen3vl_4b_bf16.safetensors in Comfy-Org/Krea-2"),
        4096: ("8B", "qwen3vl_8b_bf16.safetensors in Comfy-Org/Qwen-Image-2.1"),
    },
    "Qwen2.5-VL": {3584: ("7B", "qwen_2.5_vl_7b_fp8_scaled.safetensors in Comfy-Org/Qwen-Image_ComfyUI")},
}


@dataclass(frozen=True)
class FoundText(Generic[ConfigT]):
    network: Network[ConfigT]
    vocabulary: Vocabulary


def wanted_qwen(
    width: int, states: Callable[[QwenConfig], tuple[int, ...]], kind: EncoderKind = "Qwen3"
) -> Wanted[FoundText[QwenConfig]]:
    """A Qwen of this kind and width, checked as far as the `states` that are read."""
    sizes = _QWENS[kind]
    size, published = sizes.get(width) or next(iter(sizes.values()))

    def found(config: QwenConfig, tensors: Named, vocabulary: Vocabulary) -> FoundText[QwenConfig]:
        return FoundText(checked_qwen(config, tensors, states(config)), vocabulary)

    def from_folder(folder: Path) -> FoundText[QwenConfig] | None:
        if not (settings := _settings(folder, MODEL_TYPES[kind], width)):
            return None
        vocabulary = read_vocabulary(_tokenizer(folder), QWEN_VOCABULARY)
        return found(qwen_config(settings), qwen_names(folder_tensors(folder)), vocabulary)

    name, plain = f"{kind}-{size}", kind == "Qwen3"
    return Wanted(
        "text encoder",
        name,
        published,
        "text_encoder",
        _in_file(kind, "qwen", width, lambda config, tensors: found(config, tensors, QWEN_VOCABULARY)),
        from_folder,
        re.sub(r"\W", "", name.lower()) + ("" if plain else "(instruct)?"),
        "vl|embedding" if plain else "embedding|reranker",
    )


def wanted_t5(width: int, subfolder: str) -> Wanted[FoundText[T5Config]]:
    def from_folder(folder: Path) -> FoundText[T5Config] | None:
        if not (settings := _settings(folder, "t5", width)):
            return None
        network = checked_t5(t5_config(settings), t5_names(folder_tensors(folder)))
        return FoundText(network, read_vocabulary(_tokenizer(folder), T5_VOCABULARY))

    from_file = _in_file(
        "T5", "t5", width, lambda config, tensors: FoundText(checked_t5(config, tensors), T5_VOCABULARY)
    )
    published, names = f"t5xxl_fp16.safetensors {_FLUX_ENCODERS}", "t5(v11)?xxl(encoder|enconly)?"
    return Wanted("text encoder", "T5-XXL", published, subfolder, from_file, from_folder, names, "oldt5|pile|umt5")


def wanted_clip(
    standard: ClipConfig, width: int | None, subfolder: str, *, penultimate: bool = False, projected: bool = False
) -> Wanted[Network[ClipConfig]]:
    """A CLIP in the place of the published one, `standard`. With no `width`, its kind decides whether it fits.

    With `projected`, a CLIP-L keeps the projection that a folder has, or that `convert` took over from one.
    """
    name, usual_names, published = _CLIPS[standard]

    def checked(config: ClipConfig, tensors: Named, *, trusted: bool) -> Network[ClipConfig]:
        if projected and trusted and "text_projection.weight" in tensors:
            config = replace(config, projection_width=Outline("text encoder", tensors).outputs("text_projection"))
        return checked_lone_clip(config, tensors, penultimate=penultimate)

    def from_file(file: TensorFile) -> Network[ClipConfig] | None:
        for kind, config, tensors in find_text_encoders(file.tensors):
            if isinstance(config, ClipConfig) and (config.width == width if width else kind == name):
                projection = config.projection_width if standard.projection_width else 0
                own = replace(config, activation=standard.activation, pad_token=standard.pad_token)
                own = (record := read_record(file)).correct(clip_section(second=standard is OPENCLIP_G), own)
                return checked(replace(own, projection_width=projection), tensors, trusted=bool(record.sections))
        return None

    def from_folder(folder: Path) -> Network[ClipConfig] | None:
        if not _settings(folder, "clip_text_model", width or standard.width):
            return None
        return checked(folder_clip_config(folder, standard), clip_names(folder_tensors(folder)), trusted=True)

    return Wanted("text encoder", name, published, subfolder, from_file, from_folder, usual_names)


def folder_clip_config(folder: Path, standard: ClipConfig) -> ClipConfig:
    names = ("special_tokens_map.json", "tokenizer_config.json")
    tokenizer = [JsonConfig(_tokenizer(folder) / name, optional=True) for name in names]
    return clip_config(JsonConfig(folder / "config.json"), tokenizer, standard)


def wanted_vae(usual: VaeConfig, name: str, published: str, usual_names: str) -> Wanted[Network[VaeConfig]]:
    is_qwen = isinstance(usual, QwenVaeConfig)

    def from_file(file: TensorFile) -> Network[VaeConfig] | None:
        firsts = ("decoder.conv_in.weight", "decoder.conv1.weight")
        first = next((tensor for key, tensor in file.tensors.items() if key.endswith(firsts)), None)
        same_design = any(key.endswith(".gamma") and "decoder." in key for key in file.tensors) == is_qwen
        return read_vae_file(file) if first and same_design and first.shape[1:2] == (usual.latent_channels,) else None

    others = "(?<![a-z])wan" if is_qwen else "$^"
    if usual.origin:  # shapes do not tell the twins apart, so only a file whose name does is borrowed
        others = f"^(?!.*({TWINS[usual.origin].names}))"
    return Wanted("VAE", name, published, "vae", from_file, read_vae_folder, usual_names, others)


def wanted_flux1_vae(usual: VaeConfig) -> Wanted[Network[VaeConfig]]:
    published = "ae.safetensors in black-forest-labs/FLUX.1-schnell"
    return wanted_vae(usual, "FLUX.1's", published, "(flux1?|zimage(turbo)?)?ae|(flux1?|zimage(turbo)?)vae")


def wanted_qwen_vae(usual: VaeConfig) -> Wanted[Network[VaeConfig]]:
    """`usual` is QWEN_VAE or QWEN_21_VAE."""
    if isinstance(usual, QwenVaeConfig) and usual.shortcuts:
        published = "qwen_image_2.1_vae_bf16.safetensors in Comfy-Org/Qwen-Image-2.1"
        return wanted_vae(usual, "Qwen-Image 2.1's", published, "qwenimage21vae")
    published = "qwen_image_vae.safetensors in Comfy-Org/Qwen-Image_ComfyUI"
    return wanted_vae(usual, "Qwen-Image's", published, "qwenimagevae")


def _in_file(
    kind: EncoderKind, section: str, width: int, found: Callable[[Any, Named], FoundText[ConfigT]]
) -> Callable[[TensorFile], FoundText[ConfigT] | None]:
    def from_file(file: TensorFile) -> FoundText[ConfigT] | None:
        fitting = (each for each in find_text_encoders(file.tensors) if (each.kind, each.config.width) == (kind, width))
        return next(
            (found(read_record(file).correct(section, cast(Any, each.config)), each.tensors) for each in fitting), None
        )

    return from_file


def _settings(folder: Path, model_type: str, width: int) -> JsonConfig | None:
    """The folder's config, if it is that of such an encoder."""
    settings = JsonConfig(folder / "config.json")
    return settings if (settings.get("model_type"), stated_width(settings)) == (model_type, width) else None


def _tokenizer(encoder: Path) -> Path:
    """diffusers keeps a tokenizer in a folder beside its encoder's, and transformers in the same one."""
    return encoder.with_name(encoder.name.replace("text_encoder", "tokenizer"))
