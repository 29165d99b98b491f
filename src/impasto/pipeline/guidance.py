"""From a request's prompts to the sides of its guidance: the texts that the denoiser is run on, and their weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

from impasto.errors import RequestError
from impasto.families.base import Architecture
from impasto.families.text import TokenizedPrompt
from impasto.pipeline.denoiser import Role
from impasto.pipeline.settings import Settings
from impasto.sampling.samplers import evaluations
from impasto.text.editing import Timeline
from impasto.text.lora_tags import check_tags
from impasto.text.prompts import Embedding
from impasto.text.syntax import PromptPart

MAX_ROWS = 40_000  # of context, over all of a request's entries; the host holds their encodings for the whole job


@dataclass(frozen=True, eq=False)
class Side:
    """The prompt, one of its parts, or the negative. The estimate is the weighted sum of the sides' predictions."""

    weight: float
    entries: tuple[TokenizedPrompt, ...]  # all of one length, so that one plan runs them
    schedule: tuple[tuple[int, ...], ...]  # for each pass, the entry of each call; the last holds from there on
    role: Role = Role.PROMPT
    blank: bool = False  # whether it is a negative in which nothing was written

    @property
    def negative(self) -> bool:
        return self.role is Role.NEGATIVE

    @property
    def rows(self) -> int:
        return self.entries[0].rows


class Guidance:
    """A request's prompts, read by its family's syntax but not yet tokenized."""

    def __init__(self, settings: Settings, architecture: Architecture) -> None:
        self._settings, self._plain = settings, architecture
        self._architecture, syntax, request = settings.prompting(architecture), architecture.syntax, settings.request
        random, timelines = Random(settings.seed), _timelines(settings)
        self.prompt, self.notes = syntax.resolve(request.prompt, random)
        self.notes += check_tags(self.prompt, negative=False)
        parts, notes = syntax.parts(self.prompt, timelines, negative=False)
        self.notes += notes
        scale = settings.cfg_scale * (settings.sampler.cfgpp or 1) if settings.guided else 1
        self._parts, self._scale = parts, scale

        # The weights add up to 1, so parts that weigh more or less need the negative even without guidance.
        rest = 1 - math.fsum(scale * part.weight for part in self._parts)
        self._negative: PromptPart | None = None
        self.negative_prompt = request.negative_prompt
        if settings.guided or abs(rest) > 1e-9:
            self.negative_prompt, notes = syntax.resolve(request.negative_prompt, random)
            [negative], more = syntax.parts(self.negative_prompt, timelines, negative=True)
            self._negative = negative._replace(weight=rest)
            self.notes += [*notes, *check_tags(self.negative_prompt, negative=True), *more]
        elif request.negative_prompt.strip():
            where = "on this model" if architecture.embeds_cfg_scale else "at guidance 1 or less"
            self.notes.append(f"The negative prompt has no effect {where}.")

    def for_hires(self) -> "Guidance | None":
        """The second pass's, if it has prompts of its own."""
        request = self._settings.request
        if not request.hires_prompt and not request.hires_negative_prompt:
            return None
        prompt, negative = request.hires_prompt or self.prompt, request.hires_negative_prompt or self.negative_prompt
        own = replace(request, prompt=prompt, negative_prompt=negative)
        return Guidance(replace(self._settings, request=own), self._plain)

    @property
    def texts(self) -> list[str]:
        """Every text that will be encoded."""
        return [text for part in (*self._parts, self._negative) if part for text in part.entries]

    def sides(self, embeddings: Sequence[Embedding] = ()) -> tuple[Side, ...]:
        """The prompt's parts then the negative if it is needed, and then with PAG each part again."""
        sides, pag = [], self._settings.pag_scale
        for part in filter(None, (*self._parts, self._negative)):
            places, negative = {text: place for place, text in enumerate(part.entries)}, part is self._negative
            entries = tuple(self._architecture.tokenize_schedule(list(places), embeddings))
            schedule = tuple(tuple(places[text] for text in texts) for texts in part.texts)
            if negative:
                sides.append(Side(part.weight, entries, schedule, Role.NEGATIVE, not self.negative_prompt.strip()))
            else:
                sides.append(Side((self._scale + pag) * part.weight, entries, schedule))
            if sum(side.rows * len(side.entries) for side in sides) > MAX_ROWS:
                raise RequestError(
                    f"The prompts' parts and the texts that they change into take over {MAX_ROWS:,} tokens in all. "
                    "Shorten them, or use fewer BREAKs, ANDs, [a|b] and [from:to:when]."
                )
        pairs = zip(sides, self._parts if pag else (), strict=False)
        return (*sides, *(replace(side, weight=-pag * part.weight, role=Role.PERTURBED) for side, part in pairs))


def _timelines(settings: Settings) -> list[Timeline]:
    orders = [2 if len(evaluations(each, (4.0, 2.0, 1.0, 0.0))) > 4 else 1 for each in settings.solving.samplers]
    steps_run = settings.source.steps_run(settings.steps) if settings.source else settings.steps
    first, hires = Timeline(orders[0] * settings.steps, orders[0] * steps_run), orders[-1] * settings.hires_steps
    return [first, Timeline(hires, hires, first.length)][: len(settings.sizes)]
