"""A request with its prompts read and its files found: all that can be checked without the device."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.embeddings import find_embeddings
from impasto.checkpoints.lora.apply import LoraUse
from impasto.pipeline.loras import LoraSearch, NamedLora
from impasto.pipeline.request import Request, Settings, settle
from impasto.pipeline.user_files import UserFiles
from impasto.text.prompts import Chunk, Embedding, parse_prompt, unsupported_syntax


@dataclass(frozen=True, eq=False)
class PreparedRequest:
    settings: Settings
    prompt: str  # as the PNG records it, with a tag for every LoRA
    sides: tuple[list[Chunk], ...]  # the prompt's chunks and, if guided, the negative's
    named_loras: tuple[NamedLora, ...]
    embeddings: tuple[Embedding, ...]
    notes: tuple[str, ...]

    @property
    def loras(self) -> tuple[LoraUse, ...]:
        return tuple(lora.use for lora in self.named_loras)

    @property
    def key(self) -> Hashable:
        """Orders with equal keys differ only in their prompts, seeds and counts, so they can share a batch."""
        if self.settings.source or self.settings.controls:
            return self
        own = {"prompt": "", "negative_prompt": "", "seed": None, "count": None, "batch_size": 1}
        shared = replace(self.settings.request, loras=None, control=None, **own)  # type: ignore[arg-type]
        return shared, tuple(map(len, self.sides)), self.loras


def prepare_request(request: Request, checkpoint: Checkpoint, library: UserFiles) -> PreparedRequest:
    settings = settle(request, checkpoint.architecture, checkpoint.training, library.shelf)
    texts = [request.prompt, request.negative_prompt][: 1 + settings.guided]
    notes = [note for side, text in enumerate(texts) for note in unsupported_syntax(text, negative=bool(side))]
    search = LoraSearch(checkpoint, library)
    loras, prompt = search.of_request(request.prompt, request.loras)

    folders, bundles = library.folders("embedding", checkpoint), [lora.use.path for lora in loras]
    embeddings, skipped = find_embeddings(texts, folders, checkpoint.architecture, bundles)
    notes = [*settings.notes, *notes, *search.notes, *skipped]
    if embeddings and library.embedding_folders is None:  # nobody asked for them
        notes.append(f"These words are read as embeddings: {', '.join(each.name for each in embeddings)}.")
    sides = tuple(parse_prompt(text, embeddings) for text in texts)
    return PreparedRequest(settings, prompt, sides, tuple(loras), tuple(embeddings), tuple(dict.fromkeys(notes)))
