"""`<lora:name:weight>` in a prompt, as A1111 writes it."""

import re
from dataclasses import dataclass

from impasto.errors import RequestError

MAX_LORAS = 64
MAX_STRENGTH = 1000

_TAG = re.compile(r"<(lora|lyco|hypernet):([^<>]+)>", re.IGNORECASE)
_POSITIONS = ("te", "unet")


@dataclass(frozen=True)
class LoraTag:
    name: str
    text: float = 1.0  # the strength in the text encoders
    unet: float = 1.0


def lora_tags(prompt: str) -> list[LoraTag]:
    """In the order written. `<lora:name:a>` is a for both strengths; `:a:b` and `:te=a:unet=b` set them apart."""
    tags = [tag for tag in _TAG.finditer(prompt) if _is_lora(tag)]
    if len(tags) > MAX_LORAS:
        raise RequestError(f"The prompt has {len(tags):,} LoRA tags. Use at most {MAX_LORAS}.")
    return [_parsed(tag) for tag in tags]


def without_tags(prompt: str) -> str:
    return _TAG.sub("", prompt)


def ignored_tags(prompt: str, *, negative: bool) -> list[str]:
    """A note for each tag, or part of one, that has no effect."""
    notes = []
    for tag in _TAG.finditer(prompt):
        if not _is_lora(tag):
            notes.append(f"{tag[0][:200]} is ignored: hypernetworks are not supported.")
        elif negative:
            notes.append(
                f"{tag[0][:200]} is ignored in the negative prompt. Put it in the prompt, with a weight below 0."
            )
        elif others := _fields(tag)[2]:
            notes.append(f"In {tag[0][:200]}, {':'.join(others)[:100]} is ignored: only te and unet are supported.")
    return list(dict.fromkeys(notes))


def _is_lora(tag: re.Match[str]) -> bool:
    return tag[1].lower() != "hypernet"


def _fields(tag: re.Match[str]) -> tuple[str, dict[str, str], list[str]]:
    """The name, the strengths as they are written, and what else there is."""
    name, *fields = (field.strip() for field in tag[2].split(":"))
    plain = [field for field in fields if "=" not in field]
    strengths, others = dict(zip(_POSITIONS, plain, strict=False)), plain[len(_POSITIONS) :]
    for field in fields:
        key, equals, value = field.partition("=")
        if equals and key.strip() in _POSITIONS:
            strengths[key.strip()] = value
        elif equals:
            others.append(field)
    return name, strengths, others


def _parsed(tag: re.Match[str]) -> LoraTag:
    name, strengths, _ = _fields(tag)
    if not name:
        raise RequestError(f"{tag[0][:200]} names no LoRA. Write it as <lora:name:0.8>.")
    text = strengths.get("te", "1")
    return LoraTag(name, _strength(text, tag), _strength(strengths.get("unet", text), tag))


def _strength(written: str, tag: re.Match[str]) -> float:
    try:
        if abs(strength := float(written)) <= MAX_STRENGTH:
            return strength
    except ValueError:
        pass
    raise RequestError(
        f"In {tag[0][:200]}, {written[:20]!r} is not a number within {MAX_STRENGTH} of zero. "
        "Write it as <lora:name:0.8>, with the name of a file in a LoRA folder."
    )
