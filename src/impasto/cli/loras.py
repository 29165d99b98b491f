"""Parses `--lora FILE[:WEIGHT]`."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from impasto.checkpoints.lora.apply import LoraUse
from impasto.errors import RequestError
from impasto.text.lora_tags import strengths

# A path, then its weights. A Windows drive's colon starts no weight, because a separator follows it.
_WEIGHTED = re.compile(r"(.*?)((?::[^:/\\]*)*)", re.DOTALL)


def parse_lora(text: str) -> LoraUse:
    whole = os.path.expanduser(text)  # noqa: PTH111 (pathlib's fails on an unknown user)
    parts = _WEIGHTED.fullmatch(whole)
    if not parts or os.path.isfile(whole):  # noqa: PTH113 (pathlib's fails on a name that is too long)
        return LoraUse(Path(whole))
    return LoraUse(Path(parts[1]), *strengths(parts[2].split(":")[1:], f"--lora {text}"))


def given_loras(texts: Iterable[str]) -> dict[str, tuple[float | str, ...]]:
    """Each LoRA's path with its text encoder's and UNet's weights, as the API takes them."""
    given: dict[str, tuple[float | str, ...]] = {}
    for use in map(parse_lora, texts):
        if (location := str(use.path)) in given:
            raise RequestError(f"--lora names {location[:300]} twice. Give it once, with the weight that you want.")
        given[location] = (use.text, use.unet) if use.blocks is None else (use.text, use.unet, use.blocks)
    return given
