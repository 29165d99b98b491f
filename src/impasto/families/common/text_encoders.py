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

EncoderKind = Literal["CLIP-L", "CLIP-G", "OpenCLIP-H", "T5", "Qwen3"]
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
_MODEL_TYPES = {"T5": "t5", "Qwen3": "qwen3"}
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
        elif not anchor["prefix"].endswith("encoder."):  # CLIP's layers have the same names
            found.append(_qwen(qwen_names(own)))
    return found


def encoder_designs(path: Path) -> set[Design]:
    """Those of the encoders in a file, in an encoder's folder, or in a diffusers folder. A folder needs no weights."""
    if path.is_dir():
        configs = (JsonConfig(each / "config.json", optional=True) for each in (path, *path.glob("text_encoder*")))
        return {(str(c.get("model_type")), str(c.get("hidden_size") or c.get("d_model"))) for c in configs if c.values}
    with naming(path.name):
        found = find_text_encoders(open_file(path).tensors)
    return {(_MODEL_TYPES.get(each.kind, "clip_text_model"), str(each.config.width)) for each in found}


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


def _qwen(tensors: Named) -> FoundEncoder:
    """Qwen3-VL's text layers have Qwen3's shapes and other weights, so only its vision tower or its name shows it."""
    stated = next(iter(tensors.values())).file.metadata.get("general.architecture", "")
    if "vl" in stated or any(name.startswith(("visual.", "language_model.")) for name in tensors):
        what = "a vision-language model, such as Qwen-VL"
    elif "layers.0.self_attn.q_norm.weight" not in tensors or stated.startswith("gemma"):
        what = "a language model other than Qwen3"
    else:
        return FoundEncoder("Qwen3", infer_qwen(tensors), tensors)
    raise UnusableError(f"this text encoder is {what}, which is not supported. Use the one published with the model.")
