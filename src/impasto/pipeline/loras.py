"""The LoRAs that a request names, by tag or by path."""

import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from impasto._files import user_path
from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.lookup import LoraFinder
from impasto.checkpoints.lora.apply import LoraUse, block_weigher
from impasto.errors import RequestError
from impasto.pipeline.checks import check_location, real
from impasto.pipeline.user_files import UserFiles
from impasto.text.lora_tags import MAX_LORAS, MAX_STRENGTH, format_tag, parse_tag, tag_name, written_tags


class NamedLora(NamedTuple):
    name: str  # what a tag calls it
    use: LoraUse


class LoraSearch:
    """Finds a request's LoRAs. It lists the folders once, and only if a name has to be looked up."""

    def __init__(self, checkpoint: Checkpoint, files: UserFiles) -> None:
        self._checkpoint, self._guessing = checkpoint, files.lora_folders is None
        self._files = files
        self.notes: list[str] = []

    @cached_property
    def _finder(self) -> LoraFinder:
        return LoraFinder(self._files.folders("LoRA", self._checkpoint))

    def of_request(self, prompt: str, given: object) -> tuple[list[NamedLora], str]:
        """The LoRAs, and the prompt with a tag for each of those that are `given` apart from it.

        Those replace tags of their name, so that a prompt from a PNG does not apply them twice.
        """
        if given is not None and not isinstance(given, Mapping):
            kind = type(given).__name__
            raise RequestError(f'The loras must be a dict such as {{"ink.safetensors": 0.8}}, not {kind}.')
        if len(given or {}) > MAX_LORAS:
            raise RequestError(f"{len(given or {}):,} LoRAs were given, and the most is {MAX_LORAS}.")
        others = [self._given(*each) for each in (given or {}).items()]
        tags = [format_tag(name, use.text, use.unet, use.blocks) for name, use in others]
        for written in written_tags(prompt):
            if tag_name(written) in (lora.name for lora in others):
                prompt = prompt.replace(written, "").rstrip()
                if written not in tags:
                    self.notes.append(f"{written[:200]} is ignored: that LoRA is also given apart from the prompt.")
        loras = [*self._tagged(prompt), *others]
        for lora in loras:
            block_weigher(self._checkpoint, lora.use)  # so that wrong block weights are refused before the job waits
        return loras, " ".join([prompt, *tags])

    def _tagged(self, prompt: str) -> list[NamedLora]:
        tags = map(parse_tag, written_tags(prompt))
        return [NamedLora(tag.name, LoraUse(self._find(tag.name), tag.text, tag.unet, tag.blocks)) for tag in tags]

    def _given(self, location: str | os.PathLike[str], strength: object) -> NamedLora:
        check_location("LoRA", location)
        blocks = None
        if isinstance(strength, tuple | list) and len(strength) == 3 and isinstance(strength[-1], str):
            strength, blocks = strength[:2], strength[-1]
        pair = strength if isinstance(strength, tuple | list) and len(strength) == 2 else (strength, strength)
        text, unet = (real("LoRA weight", each, -MAX_STRENGTH, MAX_STRENGTH, default=1) for each in pair)
        written = str(user_path(location))
        if os.path.isfile(written):  # noqa: PTH113 (pathlib's fails on a name that is too long)
            name = self._finder.name_of(path := Path(written).absolute())
        elif self._finder.folders and isinstance(location, str):
            name, path = location, self._find(location)
        else:
            raise RequestError(f"There is no LoRA file {written[:300]}. Give its path, or its name and --lora-dir.")
        return NamedLora(re.sub("[:<>]", "_", name), LoraUse(path, text, unet, blocks))

    def _find(self, name: str) -> Path:
        path = self._finder.find(name)
        if self._guessing:
            self.notes.append(f"The LoRA {name} is {path}.")
        return path
