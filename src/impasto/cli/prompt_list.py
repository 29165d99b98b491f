"""Reads the file of `--prompts`, which has one prompt on each line."""

from collections.abc import Mapping
from typing import Any

from impasto._files import user_path
from impasto._text import decode_text
from impasto.errors import RequestError
from impasto.pipeline.batching import BatchPipeline
from impasto.pipeline.events import Note, OnEvent
from impasto.pipeline.request import Request

MAX_BYTES = 16 << 20
MAX_PROMPTS = 10_000


def read_prompts(path: str) -> dict[str, str]:
    """The file's prompts, each under the words that an error calls its line by."""
    name = path[:300]
    try:
        with user_path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RequestError(f"Cannot read the prompts in {name}: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise RequestError(f"{name} is larger than {MAX_BYTES >> 20} MiB. Split the list.")
    if (text := _decode(data)) is None:
        raise RequestError(f"{name} is not text in UTF-8, or in UTF-16 with a byte order mark. Save it as UTF-8.")
    # Files that were joined have a byte order mark inside.
    lines = (line.lstrip("\ufeff").strip() for line in text.split("\n"))
    prompts = {f"{name}, line {number}": line for number, line in enumerate(lines, 1) if line}
    if not 1 <= len(prompts) <= MAX_PROMPTS:
        raise RequestError(f"{name} has {len(prompts):,} prompts. Give 1 to {MAX_PROMPTS:,}, one to a line.")
    return prompts


def checked_prompts(
    listed: Mapping[str, str], pipeline: BatchPipeline, settings: Mapping[str, Any], on_event: OnEvent
) -> list[str]:
    """The prompts to draw, all of which the model is known to take. A line that is only a comment is not drawn."""
    prompts = pipeline.check_prompts(listed, Request(**settings))
    if not prompts:
        raise RequestError("Every line of the list of prompts is a comment. Write \\# for a # that is text.")
    if skipped := len(listed) - len(prompts):
        on_event(Note(f"Lines that hold only a comment are skipped: {skipped}. Write \\# for a # that is text."))
    return prompts


def _decode(data: bytes) -> str | None:
    try:
        text = decode_text(data)
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text
