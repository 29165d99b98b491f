"""The `parameters` text that A1111 keeps in a PNG: prompt, negative prompt, and a last line of settings."""

import json
import re
from collections.abc import Iterable, Mapping

from impasto.errors import RequestError

MAX_CHARACTERS = 1_000_000
REFERENCES_FIELD = "Reference images"
FIRST_PASS_FIELD = "First pass"  # there if hires fix started from a picture
OUTPAINT_FIELD = "Outpaint"
EXACT_FIELD = "Exact weights"
PRODUCTS_FIELD = "8-bit products"
OWN_SHIFT = "Automatic"  # the model's own, where the picture's maker would otherwise have used another
MAIN_FIELDS = frozenset({"Steps", "Sampler", "CFG scale", "Seed", "Size"})

_FEWEST_FIELDS = 3  # a last line with fewer is part of the prompt
_FIELD = re.compile(r'\b(\w[\w \-/]{0,63}): *("(?:\\.|[^\\"])*"|[^,]*)(?:,|$)')
_SETTINGS_LINE = re.compile(r"^Steps: \d+, Sampler: ", re.MULTILINE)
_TITLE = re.compile(r"(.*?)(?: \[([0-9a-f]{8,64})\])?", re.DOTALL)
_NEGATIVE = re.compile(r"(?:\A|\n)Negative prompt: ?")
# A prompt's own line that looks like the marker is indented by one more space, which changes no token.
_LOOKALIKE = re.compile(r"^(?= *Negative prompt:)", re.MULTILINE)
_INDENTED_LOOKALIKE = re.compile(r"^ (?= *Negative prompt:)", re.MULTILINE)


def format_parameters(prompt: str, negative: str, fields: Mapping[str, object]) -> str:
    """The parameters text, without fields that are None. With three or more, `parse_parameters` undoes it."""
    parts = [
        _LOOKALIKE.sub(" ", prompt),
        f"Negative prompt: {_LOOKALIKE.sub(' ', negative)}" if negative else "",
        ", ".join(f"{key}: {_quote(str(value))}" for key, value in fields.items() if value is not None),
    ]
    return "\n".join(filter(None, parts))


def parse_parameters(text: str) -> tuple[str, str, dict[str, str]]:
    """The prompt, the negative prompt and the fields of a parameters text."""
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"The parameters text has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}.")
    prompts, last_line = _split(text)
    fields = _FIELD.findall(last_line)
    if len(fields) < _FEWEST_FIELDS:
        prompts, fields = text.rstrip(), []
    prompt, negative = (_INDENTED_LOOKALIKE.sub("", part) for part in [*_NEGATIVE.split(prompts, maxsplit=1), ""][:2])
    return prompt, negative, {key: _unquote(value.strip()) for key, value in fields}


def has_settings(text: str) -> bool:
    """Whether a text is parameters, and not a caption or a camera's comment."""
    fields = _FIELD.findall(_split(text)[1]) if len(text) <= MAX_CHARACTERS else []
    return len(fields) >= _FEWEST_FIELDS and any(key in MAIN_FIELDS for key, _ in fields)


def _split(text: str) -> tuple[str, str]:
    """The prompts, and the line of settings. That is the last, unless an extension has added its own after it."""
    prompts, _, last_line = text.rstrip().rpartition("\n")
    if not last_line.startswith("Steps: ") and (starts := [line.start() for line in _SETTINGS_LINE.finditer(text)]):
        return text[: starts[-1]].removesuffix("\n"), text[starts[-1] :].partition("\n")[0]
    return prompts, last_line


def parse_fields(line: str) -> dict[str, str]:
    """The fields of a value that holds fields of its own, as a ControlNet's does."""
    return {key: _unquote(value.strip()) for key, value in _FIELD.findall(line)}


def plain(name: str) -> str:
    """The name without commas and colons, at which readers split a field within a field."""
    return name.replace(",", "").replace(":", "")


def format_hashes(files: Iterable[tuple[str, str | None]]) -> str | None:
    """The value of a field such as "Lora hashes", from names and hashes. Two files may have one name."""
    return ", ".join(dict.fromkeys(f"{plain(name)}: {plain(digest)}" for name, digest in files if digest)) or None


def parse_hashes(value: str) -> list[tuple[str, str]]:
    pairs = (pair.partition(":") for pair in value.split(","))
    return [(name.strip(), digest.strip()) for name, _, digest in pairs if digest]


def title(name: str, digest: str | None) -> str:
    return f"{name} [{digest}]" if digest else name


def parse_title(value: str) -> tuple[str, str | None]:
    match = _TITLE.fullmatch(value)
    assert match
    return match[1], match[2]


def _quote(value: str) -> str:
    is_plain = value and value == value.strip() and not re.search(r'[,:\n\r]|^"', value)
    return value if is_plain else json.dumps(value, ensure_ascii=False)


def _unquote(value: str) -> str:
    try:
        return str(json.loads(value)) if value.startswith('"') else value
    except ValueError:
        return value
