"""A request with its prompts read and its files found: all that can be checked without the device."""

import os
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from impasto.errors import RequestError
from impasto.pipeline.checking import check_location, real
from impasto.pipeline.library import Library
from impasto.pipeline.request import Request, Settings, settle
from impasto.text.lora_tags import lora_tags
from impasto.text.prompts import Chunk, parse_prompt, unsupported_syntax
from impasto.weights.checkpoint import Checkpoint
from impasto.weights.embeddings import find_embeddings
from impasto.weights.finding import find_file
from impasto.weights.lora import LoraUse

MAX_LORA_WEIGHT = 100


@dataclass(frozen=True, eq=False)
class Order:
    settings: Settings
    prompt: str  # as the PNG records it, with a tag for every LoRA
    sides: tuple[list[Chunk], ...]  # the prompt's chunks and, if guided, the negative's
    loras: tuple[LoraUse, ...]
    notes: tuple[str, ...]

    @property
    def key(self) -> Hashable:
        """Orders with equal keys differ only in their prompts, seeds and counts, so they can share a batch."""
        if self.settings.source or self.settings.controls:
            return self
        own = {"prompt": "", "negative_prompt": "", "seed": None, "count": None, "batch_size": 1}
        shared = replace(self.settings.request, loras=None, control=None, **own)  # type: ignore[arg-type]
        return shared, tuple(map(len, self.sides)), self.loras


def take_order(request: Request, checkpoint: Checkpoint, library: Library) -> Order:
    settings = settle(request, checkpoint.architecture, checkpoint.training, library.shelf)
    texts = [request.prompt, request.negative_prompt][: 1 + settings.guided]
    notes = [note for side, text in enumerate(texts) for note in unsupported_syntax(text, negative=bool(side))]
    tags, folders = lora_tags(request.prompt), library.lora_folders
    notes += (f"The LoRA {tag.name} is ignored: say where it is with --lora-dir." for tag in tags if not folders)
    given = list(_given_loras(request.loras, library))
    loras = (*(LoraUse(find_file(tag.name, folders), tag.text, tag.unet) for tag in tags if folders), *given)
    prompt = " ".join([request.prompt, *(f"<lora:{use.path.stem}:{use.unet:.10g}>" for use in given)])

    bundles = [use.path for use in loras]
    embeddings, found = find_embeddings(texts, library.embedding_folders, checkpoint.architecture, bundles)
    sides = tuple(parse_prompt(text, embeddings) for text in texts)
    return Order(settings, prompt, sides, loras, tuple(dict.fromkeys([*settings.notes, *notes, *found])))


def _given_loras(given: object, library: Library) -> Iterator[LoraUse]:
    if given is not None and not isinstance(given, Mapping):
        raise RequestError(f'The loras must be a dict such as {{"ink.safetensors": 0.8}}, not {type(given).__name__}.')
    for location, weight in (given or {}).items():
        check_location("LoRA", location)
        weight = real("LoRA weight", weight, -MAX_LORA_WEIGHT, MAX_LORA_WEIGHT, default=1)
        path = os.path.expanduser(location)  # noqa: PTH111 (pathlib's fails on an unknown user)
        if os.path.isfile(path):  # noqa: PTH113 (pathlib's fails on a name that is too long)
            yield LoraUse(Path(path).absolute(), weight, weight)
        elif library.lora_folders and isinstance(location, str):
            yield LoraUse(find_file(location, library.lora_folders), weight, weight)
        else:
            raise RequestError(f"There is no LoRA file {path[:300]}. Give its path, or its name and a lora_dir.")
