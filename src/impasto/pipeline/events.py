"""What a job reports as it runs, and what it returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class Note:
    """Something that the user should know: which engine runs, what was assumed, what was given up to save memory."""

    text: str


@dataclass(frozen=True)
class Progress:
    task: str  # for people, such as "Sampling 512x512"
    done: int
    total: int


@dataclass(frozen=True)
class Picture:
    """One finished image. It is reported at once, so a job that stops later loses none."""

    image: Image
    seed: int
    parameters: str  # A1111's text, as it goes into a PNG


@dataclass(frozen=True)
class Preview:
    """What an image is expected to become, after `done` of its pass's `total` steps."""

    image: Image
    seed: int
    done: int
    total: int


Event = Note | Progress | Preview | Picture
OnEvent = Callable[[Event], None]


@dataclass(frozen=True)
class PassReport:
    width: int
    height: int
    engine: str | None
    seconds: float  # of sampling, for all images


@dataclass(frozen=True)
class Result:
    images: list[Image]
    seeds: list[int]
    parameters: list[str]
    passes: list[PassReport]
    notes: list[str]
