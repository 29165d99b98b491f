"""Respells the prompts that a picture records, so that they mean today what they meant to the program that drew it.

Version 1 of Impasto's parameters comes from before schedules, AND, comments and block weights were read. A record
says that it is of version 2 only where the two read it differently.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress

from impasto.errors import RequestError
from impasto.pipeline.png_text.syntax import parse_hashes, plain
from impasto.text.editing import NUMBER
from impasto.text.lora_tags import TAG, format_tag, parse_tag, without_tags
from impasto.text.preprocessing import SLASHES
from impasto.text.prompts import MAX_CHARACTERS

VERSION_FIELD, VERSION = "Prompt syntax", "2"

# Each pattern ends with the mark that has to be escaped.
_SCHEDULES = rf"\||:(?=\s*{NUMBER}\s*\])"
_AND, _HASH = r"\bAND\b", "#"
_SLASHES = rf"(?={SLASHES}|/\*)/"
_BRACES = r"\{(?=[^|]*\|)"
_EMBEDDING = r"\bembedding:(?!\s*[+-]?[.\d]+\s*\))"
_BROKEN_TAG = r"(?i:< *l(?=(?:ora|yco) *:))"

# For each program, the marks that were text to it.
_VERSION_1 = (_SCHEDULES, _AND, _HASH, _SLASHES, _EMBEDDING, _BROKEN_TAG)
_WEB_UI = (_SLASHES, _BRACES, _EMBEDDING, _BROKEN_TAG)
_COMFYUI = (r"[\[\]]|\bBREAK\b", _AND, _HASH, _SLASHES, _BRACES, _BROKEN_TAG)
_PROGRAMS = {r"v1\.[0-7]\.": (*_WEB_UI, _HASH), r"[vf]?\d+\.\d": _WEB_UI, "ComfyUI": _COMFYUI}
# Other programs write these for transformers, which take a prompt as it is typed.
_TRANSFORMER_FIELDS = {"Distilled CFG Scale", "Shift", "Text encoder 1", "Module 2"}


def migrated(
    prompt: str, negative: str, fields: Mapping[str, str], as_typed: bool | None = None
) -> tuple[str, str, dict[str, str]]:
    """The result of `parse_parameters` in today's spelling.

    `as_typed` is whether the model takes prompts as they are typed. Without it, that is guessed from the fields.
    """
    program = fields.get("Version", "")
    marks: Collection[str] = ()
    if program.startswith("Impasto"):
        if VERSION_FIELD not in fields:
            prompt, negative = _from_version_1(prompt, negative, fields.get("Lora hashes", ""))
    elif not (_TRANSFORMER_FIELDS & fields.keys() if as_typed is None else as_typed):
        marks = next((marks for pattern, marks in _PROGRAMS.items() if re.match(pattern, program)), ())
    others = {key: value for key, value in fields.items() if key != VERSION_FIELD}
    others |= {key: _escaped(fields[key], marks) for key in ("Hires prompt", "Hires negative prompt") if key in fields}
    return _escaped(prompt, marks), _escaped(negative, marks), others


def version_field(prompt: str, negative: str, lora_hashes: str) -> dict[str, str]:
    """The field that keeps a new record from being read as one of version 1, if it needs that."""
    return {} if _from_version_1(prompt, negative, lora_hashes) == (prompt, negative) else {VERSION_FIELD: VERSION}


def _from_version_1(prompt: str, negative: str, lora_hashes: str) -> tuple[str, str]:
    applied = {name for name, _ in parse_hashes(lora_hashes)}
    prompt = TAG.sub(lambda tag: _as_applied(tag, applied), prompt)
    return _escaped(prompt, _VERSION_1), _escaped(negative, _VERSION_1)


def _as_applied(tag: re.Match[str], applied: Collection[str]) -> str:
    """Version 1 read only a tag's two strengths, and passed over a tag that was malformed or found no file."""
    name, *fields = tag[2].split(":")
    known = [field for field in fields if "=" not in field][:2]
    known += [field for field in fields if "=" in field and field.partition("=")[0].strip() in ("te", "unet")]
    if tag[1].lower() != "hypernet" and plain(name).strip() in applied:
        with suppress(RequestError):
            if (read := parse_tag(f"<lora:{':'.join([name, *known])}>")).blocks is None:
                return tag[0] if len(known) == len(fields) else format_tag(read.name, read.text, read.unet)
    return ""


def _escaped(text: str, marks: Collection[str]) -> str:
    """Tags are cut out before the rest is read, so they are set aside here too, and go to the end."""

    def escape(match: re.Match[str]) -> str:
        if not (mark := match["mark"]):
            return match[0]
        return mark.lower() if mark in ("AND", "BREAK") else f"{mark[:-1]}\\{mark[-1]}"

    if not marks or len(text) > MAX_CHARACTERS:  # no job takes a longer one
        return text
    bare = without_tags(text)
    if (escaped := re.sub(rf"\\[^\w<]|(?P<mark>{'|'.join(marks)})", escape, bare)) == bare:
        return text
    return " ".join([escaped, *(tag[0] for tag in TAG.finditer(text))])
