"""Parses `<lora:name:weight>` in a prompt, as A1111 writes it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from impasto.errors import RequestError

MAX_LORAS = 64
MAX_STRENGTH = 1000

TAG = re.compile(r"<(lora|lyco|hypernet):([^<>]+)>", re.IGNORECASE)
_BROKEN_TAG = re.compile(r"< *(lora|lyco) *:[^<>\n]{0,60}>?", re.IGNORECASE)
_POSITIONS = ("te", "unet")
_KEYS = {"te": "te", "unet": "unet", "lbw": "lbw", "w": "lbw"}
_BLOCK_WEIGHTS = re.compile(r"\s*[A-Z]|(?:[^,]*,){3}")  # a preset's name or a list, written without its key


@dataclass(frozen=True)
class LoraTag:
    name: str
    text: float = 1.0  # the strength in the text encoders
    unet: float = 1.0
    blocks: str | None = None  # the weights by block as they are written, which the family reads


def written_tags(prompt: str) -> list[str]:
    """The prompt's LoRA tags as they are written, in order."""
    tags = [tag[0] for tag in TAG.finditer(prompt) if _is_lora(tag)]
    if len(tags) > MAX_LORAS:
        raise RequestError(f"The prompt has {len(tags):,} LoRA tags. Use at most {MAX_LORAS}.")
    return tags


def parse_tag(written: str) -> LoraTag:
    """Parse one tag. `<lora:name:a>` sets both strengths to a; `:a:b` and `:te=a:unet=b` set them separately."""
    if not (name := tag_name(written)):
        raise RequestError(f"{written[:200]} names no LoRA. Write it as <lora:name:0.8>.")
    return LoraTag(name, *strengths(written[:-1].split(":")[2:], written))


def tag_name(written: str) -> str:
    return written[:-1].split(":")[1].strip()


def format_tag(name: str, text: float, unet: float, blocks: str | None = None) -> str:
    return f"<lora:{name}:{text:.10g}{'' if unet == text else f':{unet:.10g}'}{f':lbw={blocks}' if blocks else ''}>"


def without_tags(prompt: str) -> str:
    return TAG.sub("", prompt)


def check_tags(prompt: str, *, negative: bool) -> list[str]:
    """Refuse a tag that cannot be honoured. In the negative prompt A1111 loads nothing, so there it gets a note."""
    if negative:
        return [
            f"{tag[0][:200]} is ignored in the negative prompt, as in A1111. Use the prompt and a weight below 0."
            for tag in islice(TAG.finditer(prompt), MAX_LORAS)
        ]
    for tag in TAG.finditer(prompt):
        if not _is_lora(tag):
            raise RequestError(f"Hypernetworks are not supported. Remove {tag[0][:200]} from the prompt.")
    if broken := _BROKEN_TAG.search(without_tags(prompt)):
        raise RequestError(f"{broken[0][:200]!r} is not a whole LoRA tag. Write it as <lora:name:0.8>.")
    return []


def strengths(fields: Sequence[str], where: str) -> tuple[float, float, str | None]:
    """The text encoders' and the UNet's strengths and the block weights, from the fields after a name in `where`."""
    written, others = _split_fields(fields)
    if others:
        raise RequestError(f"In {where[:200]}, {':'.join(others)[:100]} is not supported. Use only te, unet and lbw.")
    text = written.get("te", "1")
    return _strength(text, where), _strength(written.get("unet", text), where), written.get("lbw")


def _is_lora(tag: re.Match[str]) -> bool:
    return tag[1].lower() != "hypernet"


def _split_fields(fields: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Split a tag's fields into the values of those that are known, still as text, and the others."""
    plain = [field for field in fields if "=" not in field]
    blocks = {"lbw": plain.pop().strip()} if plain[1:] and _BLOCK_WEIGHTS.match(plain[-1]) else {}
    written, others = dict(zip(_POSITIONS, plain, strict=False)) | blocks, plain[len(_POSITIONS) :]
    for field in fields:
        key, equals, value = field.partition("=")
        if equals and key.strip() in _KEYS:
            written[_KEYS[key.strip()]] = value.strip()
        elif equals:
            others.append(field)
    return written, others


def _strength(written: str, where: str) -> float:
    try:
        if abs(strength := float(written)) <= MAX_STRENGTH:
            return strength
    except ValueError:
        pass
    raise RequestError(
        f"In {where[:200]}, the weight {written[:20]!r} is not a number within {MAX_STRENGTH} of zero. "
        "Write the name, a colon and a weight such as 0.8."
    )
