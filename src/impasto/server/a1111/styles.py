"""A1111's prompt styles, from the styles.csv in or beside the folder of models."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from impasto._text import decode_text
from impasto.server.http_errors import RefusedError
from impasto.text.prompts import MAX_CHARACTERS

_SLOT = "{prompt}"


class Style(NamedTuple):
    name: str
    prompt: str
    negative_prompt: str


def read_styles(models: Path | None) -> dict[str, Style]:
    places = (folder / "styles.csv" for folder in (models, models.parent)) if models else ()
    if not (path := next((each for each in places if each.is_file()), None)):
        return {}
    try:
        text = decode_text(path.read_bytes(), "replace")
        delimiter = max(",;\t", key=text.partition("\n")[0].count)  # spreadsheets write the locale's
        reader = csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter, restval="", skipinitialspace=True)
        reader.fieldnames = [name.strip().lower() for name in reader.fieldnames or ["name"]]
        rows = list(reader)
    except (OSError, csv.Error) as error:
        raise RefusedError(500, f"The server's styles.csv cannot be read: {error}.") from error
    if "name" not in reader.fieldnames:
        raise RefusedError(500, "The server's styles.csv must start with the line name,prompt,negative_prompt.")
    styles = (
        Style(row["name"], row.get("prompt", row.get("text", "")), row.get("negative_prompt", "")) for row in rows
    )
    return {style.name: style for style in styles if style.name and not style.name.startswith("#")}


def styled(prompt: str, negative: str, names: Sequence[str], models: Path | None) -> tuple[str, str]:
    """The prompts with each of the styles applied in turn."""
    names = [name for name in names if name not in ("", "None")]
    styles = read_styles(models) if names else {}
    for name in names:
        if name not in styles:
            text = f"styles has {name[:100]!r}, which is not among /sdapi/v1/prompt-styles."
            raise RefusedError(422, text, field="styles")
        if max(len(prompt), len(negative)) <= MAX_CHARACTERS:  # a longer one is refused later
            prompt, negative = _merged(prompt, styles[name].prompt), _merged(negative, styles[name].negative_prompt)
    return prompt, negative


def _merged(own: str, style: str) -> str:
    return style.replace(_SLOT, own) if _SLOT in style else ", ".join(filter(None, (own.strip(), style.strip())))
