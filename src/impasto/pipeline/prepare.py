"""A request with its prompts read and its files found: all that can be checked without the device."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.embeddings import find_embeddings
from impasto.checkpoints.lora.apply import LoraUse
from impasto.families.text import TokenizedPrompt
from impasto.pipeline.loras import LoraSearch, NamedLora
from impasto.pipeline.model import Model
from impasto.pipeline.request import Request
from impasto.pipeline.settings import Settings, settle
from impasto.pipeline.user_files import UserFiles
from impasto.text.prompts import Embedding, unsupported_syntax


@dataclass(frozen=True, eq=False)
class PreparedRequest:
    settings: Settings
    prompt: str  # as the PNG records it, with a tag for every LoRA
    sides: tuple[TokenizedPrompt, ...]  # the prompt and, if the job is guided, the negative
    named_loras: tuple[NamedLora, ...]
    embeddings: tuple[Embedding, ...]
    notes: tuple[str, ...]

    @property
    def loras(self) -> tuple[LoraUse, ...]:
        return tuple(lora.use for lora in self.named_loras)

    @property
    def rows(self) -> tuple[int, ...]:
        return tuple(side.rows for side in self.sides)

    @property
    def key(self) -> Hashable:
        """Requests with equal keys differ only in their prompts, seeds and counts, so they can share a batch."""
        conditioners = tuple(conditioner.batch_key for conditioner in self.settings.conditioners)
        if self.settings.source or None in conditioners:
            return self
        own = {"prompt": "", "negative_prompt": "", "seed": None, "count": None, "batch_size": 1}
        shared = replace(self.settings.request, loras=None, control=None, **own)  # type: ignore[arg-type]
        return shared, self.rows, self.loras, conditioners


def prepare_request(request: Request, checkpoint: Checkpoint, files: UserFiles) -> PreparedRequest:
    settings = settle(files.located(request, checkpoint), Model.of(checkpoint), files.cache)
    texts = [request.prompt, request.negative_prompt][: 1 + settings.guided]
    notes = [note for side, text in enumerate(texts) for note in unsupported_syntax(text, negative=bool(side))]
    search = LoraSearch(checkpoint, files)
    loras, prompt = search.of_request(request.prompt, request.loras)

    folders, bundles = files.folders("embedding", checkpoint), [lora.use.path for lora in loras]
    embeddings, skipped = find_embeddings(texts, folders, checkpoint.architecture, bundles)
    notes = [*settings.notes, *notes, *search.notes, *skipped]
    if embeddings and files.embedding_folders is None:  # nobody asked for them
        notes.append(f"These words are read as embeddings: {', '.join(each.name for each in embeddings)}.")
    sides = tuple(checkpoint.architecture.tokenize(text, embeddings) for text in texts)
    notes += (note for side in sides for note in side.notes)
    return PreparedRequest(settings, prompt, sides, tuple(loras), tuple(embeddings), tuple(dict.fromkeys(notes)))
