"""A request with its prompts read and its files found: all that can be checked without the device."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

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

# The settings that each image of a batch has for itself, or that a batch's key holds in another form.
_UNSHARED = (
    *("prompt", "negative_prompt", "hires_prompt", "hires_negative_prompt"),
    *("seed", "variation_seed", "count", "batch_size", "loras", "control", "ip_adapter", "image_encoder"),
    *("freeu", "freeu_version"),
)


class HiresPrompts(NamedTuple):
    """The second pass's prompts as the PNG records them, where they are not the first one's."""

    prompt: str | None
    negative_prompt: str | None
    sides: tuple[Side, ...]
    named_loras: tuple[NamedLora, ...]


@dataclass(frozen=True, eq=False)
class PreparedRequest:
    settings: Settings
    prompt: str  # as the PNG records it, with a tag for every LoRA
    negative_prompt: str
    sides: tuple[Side, ...]
    named_loras: tuple[NamedLora, ...]
    embeddings: tuple[Embedding, ...]
    notes: tuple[str, ...]
    hires: HiresPrompts | None = None

    def sides_in(self, index: int) -> tuple[Side, ...]:
        """The sides of one pass."""
        return self.hires.sides if index and self.hires else self.sides

    @property
    def hires_rows(self) -> tuple[int, ...]:
        return tuple(side.rows for side in self.sides_in(1))

    def loras_in(self, index: int) -> tuple[LoraUse, ...]:
        """The LoRAs of one pass."""
        named = self.hires.named_loras if index and self.hires else self.named_loras
        return (*(lora.use for lora in named), *(use for each in self.settings.conditioners for use in each.loras))

    @property
    def loras(self) -> tuple[LoraUse, ...]:
        """The LoRAs of all passes."""
        first = self.loras_in(0)
        return (*first, *(use for use in self.loras_in(1) if use not in first))

    @property
    def all_named_loras(self) -> tuple[NamedLora, ...]:
        return (*self.named_loras, *(self.hires.named_loras if self.hires else ()))

    @property
    def rows(self) -> tuple[int, ...]:
        return tuple(side.rows for side in self.sides)

    @property
    def key(self) -> Hashable:
        """Requests with equal keys differ only in their prompts, seeds and counts, so they can share a batch."""
        conditioners = tuple(conditioner.batch_key for conditioner in self.settings.conditioners)
        if self.settings.request.image is not None or None in conditioners:
            return self
        shared = replace(self.settings.request, **{name: getattr(Request, name) for name in _UNSHARED})
        sides = tuple(tuple((side.rows, side.weight) for side in self.sides_in(index)) for index in (0, 1))
        return shared, sides, self.loras_in(0), self.loras_in(1), conditioners


def prepare_request(request: Request, checkpoint: Checkpoint, files: UserFiles) -> PreparedRequest:
    settings = settle(files.located(request, checkpoint), Model.of(checkpoint), files.cache)
    require_control(request, checkpoint)
    return prepare_prompts(settings, checkpoint, files, LoraSearch(checkpoint, files))


def prepare_prompts(
    settings: Settings, checkpoint: Checkpoint, files: UserFiles, search: LoraSearch
) -> PreparedRequest:
    guidance = Guidance(settings, checkpoint.architecture)
    second, (loras, prompt) = guidance.for_hires(), search.of_request(guidance.prompt, settings.request.loras)
    hires_loras, hires_prompt = search.of_request(second.prompt, settings.request.loras) if second else (loras, prompt)

    folders, bundles = files.folders("embedding", checkpoint), [lora.use.path for lora in (*loras, *hires_loras)]
    texts = [*guidance.texts, *(second.texts if second else ())]
    embeddings = find_embeddings(texts, folders, checkpoint.architecture, list(dict.fromkeys(bundles)))
    notes = [*settings.notes, *guidance.notes, *(second.notes if second else ()), *search.notes]
    if embeddings and files.embedding_folders is None:  # nobody asked for them
        notes.append(f"These words are read as embeddings: {', '.join(each.name for each in embeddings)}.")
    if dropped := [lora.name for lora in loras if all(lora.name != other.name for other in hires_loras)]:
        notes.append(f"The hires prompt has no tag for {', '.join(dropped)}, so the second pass runs without.")
    sides, hires = guidance.sides(embeddings), None
    if second:
        pairs = ((hires_prompt, prompt), (second.negative_prompt, guidance.negative_prompt))
        own_prompt, own_negative = (None if own == first else own for own, first in pairs)
        hires = HiresPrompts(own_prompt, own_negative, second.sides(embeddings), tuple(hires_loras))
    entries = (entry for side in (*sides, *(hires.sides if hires else ())) for entry in side.entries)
    distinct = tuple(dict.fromkeys([*notes, *(note for entry in entries for note in entry.notes)]))
    return PreparedRequest(
        settings, prompt, guidance.negative_prompt, sides, tuple(loras), tuple(embeddings), distinct, hires
    )
