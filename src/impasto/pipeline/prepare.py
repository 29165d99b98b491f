"""A request with its prompts read and its files found: all that can be checked without the device."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.embeddings import find_embeddings
from impasto.checkpoints.lora.apply import LoraUse
from impasto.pipeline.conditioning.control_latent import require_control
from impasto.pipeline.guidance import Guidance, Side
from impasto.pipeline.loras import LoraSearch, NamedLora
from impasto.pipeline.model import Model
from impasto.pipeline.request import Request
from impasto.pipeline.settings import Settings, settle
from impasto.pipeline.user_files import UserFiles
from impasto.text.prompts import Embedding


@dataclass(frozen=True, eq=False)
class PreparedRequest:
    settings: Settings
    prompt: str  # as the PNG records it, with a tag for every LoRA
    negative_prompt: str
    sides: tuple[Side, ...]
    named_loras: tuple[NamedLora, ...]
    embeddings: tuple[Embedding, ...]
    notes: tuple[str, ...]

    @property
    def loras(self) -> tuple[LoraUse, ...]:
        brought = (use for conditioner in self.settings.conditioners for use in conditioner.loras)
        return (*(lora.use for lora in self.named_loras), *brought)

    @property
    def rows(self) -> tuple[int, ...]:
        return tuple(side.rows for side in self.sides)

    @property
    def weights(self) -> tuple[float, ...]:
        return tuple(side.weight for side in self.sides)

    @property
    def key(self) -> Hashable:
        """Requests with equal keys differ only in their prompts, seeds and counts, so they can share a batch."""
        conditioners = tuple(conditioner.batch_key for conditioner in self.settings.conditioners)
        if self.settings.source or None in conditioners:
            return self
        own = {"prompt": "", "negative_prompt": "", "seed": None, "count": None, "batch_size": 1}
        shared = replace(self.settings.request, loras=None, control=None, **own)  # type: ignore[arg-type]
        return shared, self.rows, self.weights, self.loras, conditioners


def prepare_request(request: Request, checkpoint: Checkpoint, files: UserFiles) -> PreparedRequest:
    settings = settle(files.located(request, checkpoint), Model.of(checkpoint), files.cache)
    require_control(request, checkpoint)
    return prepare_prompts(settings, checkpoint, files, LoraSearch(checkpoint, files))


def prepare_prompts(
    settings: Settings, checkpoint: Checkpoint, files: UserFiles, search: LoraSearch
) -> PreparedRequest:
    guidance = Guidance(settings, checkpoint.architecture)
    loras, prompt = search.of_request(guidance.prompt, settings.request.loras)

    folders, bundles = files.folders("embedding", checkpoint), [lora.use.path for lora in loras]
    embeddings = find_embeddings(guidance.texts, folders, checkpoint.architecture, bundles)
    notes = [*settings.notes, *guidance.notes, *search.notes]
    if embeddings and files.embedding_folders is None:  # nobody asked for them
        notes.append(f"These words are read as embeddings: {', '.join(each.name for each in embeddings)}.")
    sides = guidance.sides(embeddings)
    notes += (note for side in sides for entry in side.entries for note in entry.notes)
    return PreparedRequest(
        settings, prompt, guidance.negative_prompt, sides, tuple(loras), tuple(embeddings), tuple(dict.fromkeys(notes))
    )
