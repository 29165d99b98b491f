"""Why each pass of a job gets the engine that it gets."""

from dataclasses import dataclass
from typing import Any

from impasto.engines.choose_engine import Assessment, Choice
from impasto.pipeline.layout import Pass
from impasto.reports.dry_run import DryRun


@dataclass(frozen=True)
class Explanation:
    """The choice of engine for one kind of call to the denoiser."""

    width: int
    height: int
    engine: str | None
    range: str | None  # the engine's, in pixels, images and tokens
    images_per_call: int
    summary: str  # the line that `generate` reports
    build_command: str | None  # on a miss
    candidates: tuple[Assessment, ...]  # the best first

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "candidates": [candidate._asdict() for candidate in self.candidates]}


def explain_passes(job: DryRun) -> list[list[Explanation]]:
    """For each pass, the prompt's call first. A negative of another length, or the rest of a split batch, follows."""

    def explained(each: Pass, choice: Choice) -> Explanation:
        engine, suggested = choice.engine, choice.suggested_profile
        return Explanation(
            width=each.width,
            height=each.height,
            engine=engine.name if engine else None,
            range=engine.profile.describe() if engine else None,
            images_per_call=choice.images_per_call,
            summary=choice.summary,
            build_command=job.setup.build_command(suggested) if suggested else None,
            candidates=choice.candidates,
        )

    return [[explained(each, choice) for choice in each.choices] for each in job.layout.passes]
