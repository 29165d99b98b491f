"""Finds the text encoders in a file that has no config, whether it is one encoder or a whole checkpoint."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

from impasto.families.common.clip import clip_names, infer_clip
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.key_names import Named, under
from impasto.families.common.qwen import infer_qwen, qwen_names
from impasto.families.common.t5 import infer_t5, t5_names
from impasto.families.common.validate import UnusableError, naming
from impasto.models.clip import TOKEN_TABLE
from impasto.models.config import CLIP_L, OPENCLIP_G, OPENCLIP_H, ClipConfig
from impasto.models.qwen import QwenConfig
from impasto.models.t5 import T5Config
from impasto.tensors.files.readers import open_file

EncoderKind = Literal["CLIP-L", "CLIP-G", "OpenCLIP-H", "T5", "Qwen3", "Qwen3-VL", "Qwen2.5-VL"]
Design = tuple[str, str]  # an encoder's model_type and width, as transformers' configs have them

# One key that each design has and no other, after any prefix.
_ANCHOR = re.compile(
    r"(?P<prefix>(?:.+?\.)??)(?:"
    r"(?P<clip>(?:text_model\.)?(?:embeddings\.)?token_embedding)"
    r"|(?P<t5>encoder\.block\.0\.layer\.0\.SelfAttention\.q|enc\.blk\.0\.attn_q)"
    r"|(?P<qwen>(?:model\.)?(?:language_model\.)?layers\.0\.self_attn\.q_proj|blk\.0\.attn_q)"
    r")\.weight"
)
_ANCHOR_ENDS = ("token_embedding.weight", ".q.weight", "attn_q.weight", "q_proj.weight")
MODEL_TYPES = {"T5": "t5", "Qwen3": "qwen3", "Qwen3-VL": "qwen3_vl", "Qwen2.5-VL": "qwen2_5_vl"}
_CLIPS: dict[EncoderKind, ClipConfig] = {"CLIP-L": CLIP_L, "CLIP-G": OPENCLIP_G, "OpenCLIP-H": OPENCLIP_H}


class FoundEncoder(NamedTuple):
    """Pass `config` and `tensors` on to `checked_lone_clip`, `checked_t5` or `checked_qwen`."""

    kind: EncoderKind
    config: ClipConfig | T5Config | QwenConfig
    tensors: Named  # all under its prefix, with the graph's names


def find_text_encoders(tensors: Named) -> list[FoundEncoder]:
    """The encoders among a file's tensors, in its order. A language model of another design is an UnusableError."""
    found = []
    for anchor in (_ANCHOR.fullmatch(name) for name in tensors if name.endswith(_ANCHOR_ENDS)):
        if anchor is None:
            continue
        own = _own(tensors, anchor["prefix"])
        if anchor["clip"]:
            found.append(_clip(clip_names(own)))
        elif anchor["t5"]:
            found.append(FoundEncoder("T5", infer_t5(own := t5_names(own)), own))
        elif not anchor["prefix"].endswith("encoder.") and anchor["prefix"] != "v.":  # CLIP's and an mmproj's layers
            found.append(_qwen(own))
    return found


def encoder_designs(path: Path) -> set[Design]:
    """Those of the encoders in a file, in an encoder's folder, or in a diffusers folder. A folder needs no weights."""
    if path.is_dir():
        configs = (JsonConfig(each / "config.json", optional=True) for each in (path, *path.glob("text_encoder*")))
        return {(str(each.get("model_type")), str(stated_width(each))) for each in configs if each.values}
    with naming(path.name):
        found = find_text_encoders(open_file(path).tensors)
    return {(MODEL_TYPES.get(each.kind, "clip_text_model"), str(each.config.width)) for each in found}


def stated_width(settings: JsonConfig) -> object:
    return settings.section("text_config").get("hidden_size") or settings.get("d_model")


def qwen_kind(config: QwenConfig) -> EncoderKind:
    return "Qwen3" if not config.vision else "Qwen3-VL" if config.head_norms else "Qwen2.5-VL"


def _own(tensors: Named, prefix: str) -> Named:
    """ComfyUI keeps an encoder under NAME.transformer., and such things as its logit_scale under NAME."""
    if not prefix.endswith(".transformer."):
        return under(tensors, prefix)
    own = under(tensors, prefix.removesuffix("transformer."))
    return {name.removeprefix("transformer."): tensor for name, tensor in own.items()}


def _clip(tensors: Named) -> FoundEncoder:
    """One of an unpublished width counts as CLIP-G if it has a projection, and else as CLIP-L."""
    widths = (kind for kind, config in _CLIPS.items() if tensors[TOKEN_TABLE].shape[1:] == (config.width,))
    likely: EncoderKind = "CLIP-G" if "text_projection.weight" in tensors else "CLIP-L"
    kind = next(widths, likely)
    return FoundEncoder(kind, infer_clip(tensors, _CLIPS[kind]), tensors)


def _qwen(found: Named) -> FoundEncoder:
    """Qwen3-VL's text layers have Qwen3's shapes and other weights, so only its vision tower or its names show it."""
    stated, tensors = next(iter(found.values())).file.metadata.get("general.architecture", ""), qwen_names(found)
    vision = "vl" in stated or any(re.match(r"(model\.)?(visual|language_model)\.", name) for name in found)
    marks = ("q_norm.weight", "q_proj.bias") if vision else ("q_norm.weight",)
    if stated.startswith("gemma") or not any(f"layers.0.self_attn.{mark}" in tensors for mark in marks):
        raise UnusableError(
            "this text encoder is a language model other than Qwen3 and Qwen-VL, which is not supported. "
            "Use the one published with the model."
        )
    return FoundEncoder(qwen_kind(config := infer_qwen(tensors, vision=vision)), config, tensors)
