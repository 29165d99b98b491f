"""Reads the file of `--prompts`, which has one prompt on each line."""

from impasto._files import user_path
from impasto._text import decode_text
from impasto.errors import RequestError
from impasto.text.prompts import parse_prompt

MAX_BYTES = 16 << 20
MAX_PROMPTS = 10_000


def read_prompts(path: str) -> list[str]:
    """The file's prompts. All are checked now, so that a long list does not stop half way."""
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
    prompts = {number: line for number, line in enumerate(lines, 1) if line}
    if not 1 <= len(prompts) <= MAX_PROMPTS:
        raise RequestError(f"{name} has {len(prompts):,} prompts. Give 1 to {MAX_PROMPTS:,}, one to a line.")
    for number, prompt in prompts.items():
        try:
            parse_prompt(prompt)
        except RequestError as error:
            raise RequestError(f"{name}, line {number}: {error}") from error
    return list(prompts.values())


def _decode(data: bytes) -> str | None:
    try:
        text = decode_text(data)
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text
