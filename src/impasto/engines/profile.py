"""Ranges of size, batch and prompt length, in users' units, and the text that spells them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from impasto.engines.selection import ShapeRange
from impasto.errors import RequestError

# A UNet's profiles count prompts in CLIP's chunks: 75 tokens, which take 77 rows of context.
TOKENS_PER_CHUNK, ROWS_PER_CHUNK = 75, 77
LATENT_CHANNELS = 4
SIZE_STEP = 8

MAX_SIZE = 16384
MAX_BATCH = 256
MAX_TOKENS = 1 << 16  # a prompt and ten reference pictures take some 41,500
MAX_PROMPT_TOKENS = 128 * TOKENS_PER_CHUNK
MAX_NAME_LENGTH = 80
MAX_SPEC_LENGTH = 1000

_KEYS = ("name", "size", "width", "height", "batch", "tokens", "guided")
_GUIDED = {"yes": True, "no": False}
_EXAMPLE = "name=hires,size=512:1024:1024,batch=1:1:4,tokens=75:75:150"


class Range(NamedTuple):
    min: int
    opt: int
    max: int

    @staticmethod
    def static(value: int) -> Range:
        return Range(value, value, value)

    def __str__(self) -> str:
        return str(self.opt) if self.min == self.max else f"{self.min}:{self.opt}:{self.max}"


DEFAULT_BATCH = Range(1, 1, 1)
DEFAULT_TOKENS = Range(75, 75, 150)


@dataclass(frozen=True)
class Profile:
    """Pixels, images and prompt tokens. An empty name is replaced by one that spells the ranges."""

    name: str
    width: Range
    height: Range
    batch: Range = DEFAULT_BATCH
    tokens: Range = DEFAULT_TOKENS
    guided: bool | None = None  # whether opt has two rows for each image; None is a UNet's yes
    chunked: bool = True  # whether tokens come in CLIP's chunks; a transformer's count singly, references' too
    named: bool = field(default=False, compare=False)  # whether the user chose the name

    def __post_init__(self) -> None:
        for key, sides in self._sizes().items():
            _check_range(key, sides, SIZE_STEP, MAX_SIZE, "pixels")
            for side in sides:
                if spare := side % SIZE_STEP:
                    raise RequestError(
                        f"The profile's {key} {side} is not a multiple of {SIZE_STEP}; "
                        f"use {side - spare} or {side - spare + SIZE_STEP}."
                    )
        _check_range("batch", self.batch, 1, MAX_BATCH, "images")
        _check_range("tokens", self.tokens, 1, MAX_TOKENS, "tokens")
        if not self.name:
            object.__setattr__(self, "name", self._default_name())
        _check_name(self.name)

    def spec(self) -> str:
        """The text that `parse_profile` turns back into this profile."""
        ranges = {**self._sizes(), "batch": self.batch, "tokens": self.tokens}
        guided = [f"guided={word}" for word, meaning in _GUIDED.items() if meaning is self.guided]
        return ",".join([f"name={self.name}", *(f"{key}={value}" for key, value in ranges.items()), *guided])

    def for_transformer(self, tokens: Range, *, guided: bool, references: int = 0) -> Profile:
        """This profile with a transformer's own count of tokens, and its usual guidance unless the profile has one.

        `references` are further tokens at opt and max. What sets it apart from a plain build goes into its name.
        """
        marks = "_guided" * (guided and self.guided is None) + f"_r{references}" * (references > 0)
        return replace(
            self,
            name=self.name if self.named else self.name[: MAX_NAME_LENGTH - len(marks)] + marks,
            tokens=Range(tokens.min, tokens.opt + references, tokens.max + references),
            guided=guided if self.guided is None else self.guided,
            chunked=False,
        )

    def describe(self) -> str:
        """What the profile really covers: a UNet's tokens come in whole chunks, so a max of 100 serves up to 150."""
        size = f"{self.width.min}x{self.height.min}"
        if (self.width.min, self.height.min) != (self.width.max, self.height.max):
            size += f" to {self.width.max}x{self.height.max} (best at {self.width.opt}x{self.height.opt})"
        images = f"{span(self.batch.min, self.batch.max)} image{'s' * (self.batch.max > 1)}"
        return f"{size}, {images}, {token_span(self.chunks.min, self.chunks.max, self.chunked)} tokens"

    @property
    def rows(self) -> Range:
        """The rows of one call to the denoiser: two for a guided image, but one for an unguided or split call."""
        return Range(self.batch.min, (1 if self.guided is False else 2) * self.batch.opt, 2 * self.batch.max)

    @property
    def chunks(self) -> Range:
        """The tokens in the units that they come in."""
        return Range(*map(chunks_for, self.tokens)) if self.chunked else self.tokens

    def shapes(self, context_width: int, scale: int = 8) -> dict[str, ShapeRange]:
        corners = [
            denoiser_shapes(*corner, context_width, scale, self.chunked)
            for corner in zip(self.width, self.height, self.rows, self.chunks, strict=True)
        ]
        return {name: ShapeRange(*(corner[name] for corner in corners)) for name in corners[0]}

    def _sizes(self) -> dict[str, Range]:
        return {"size": self.width} if self.width == self.height else {"width": self.width, "height": self.height}

    def _default_name(self) -> str:
        """Different ranges get different names, so that one unnamed profile never replaces another."""
        square_range = self.width == self.height and self.width.min != self.width.max
        name = str(self.width) if square_range else f"{self.width}x{self.height}"
        if self.batch != DEFAULT_BATCH:
            name += f"_b{self.batch}"
        if self.tokens != DEFAULT_TOKENS:
            name += f"_t{self.tokens}"
        if self.guided is not None:
            name += "_guided" if self.guided else "_unguided"
        return name.replace(":", "-")


def chunks_for(tokens: int) -> int:
    return max(1, -(-tokens // TOKENS_PER_CHUNK))


def denoiser_shapes(
    width: int, height: int, rows: int, chunks: int, context_width: int, scale: int, chunked: bool = True
) -> dict[str, tuple[int, ...]]:
    return {
        "latent": (rows, LATENT_CHANNELS, height // scale, width // scale),
        "context": (rows, ROWS_PER_CHUNK * chunks if chunked else chunks, context_width),
    }


def span(low: int, high: int) -> str:
    return str(low) if low == high else f"{low}-{high}"


def token_span(low_chunks: int, high_chunks: int, chunked: bool = True) -> str:
    chunk = TOKENS_PER_CHUNK if chunked else 1
    most = high_chunks * chunk
    return f"up to {most}" if low_chunks == 1 else span((low_chunks - 1) * chunk + 1, most)


def parse_profile(text: str) -> Profile:
    """From comma-separated key=value pairs. A range is min:opt:max, or one number for all three."""
    if len(text) > MAX_SPEC_LENGTH:
        raise RequestError(f"A profile is at most {MAX_SPEC_LENGTH} characters; this one has {len(text)}.")
    settings: dict[str, str] = {}
    for part in filter(None, map(str.strip, text.split(","))):
        key, equals, value = map(str.strip, part.partition("="))
        key = key.lower()
        if not equals:
            raise RequestError(f"{part!r} in the profile is not key=value. A profile looks like {_EXAMPLE}")
        if key not in _KEYS:
            raise RequestError(f"Unknown profile key {key!r}; the keys are {', '.join(_KEYS)}.")
        if key in settings:
            raise RequestError(f"The profile gives {key} twice; keep one.")
        settings[key] = value

    if "name" in settings:
        _check_name(settings["name"])
    if (guided := settings.pop("guided", None)) is not None and guided.lower() not in _GUIDED:
        raise RequestError(f"The profile's guided is {guided!r}; give yes or no.")
    ranges = {key: _parse_range(key, value) for key, value in settings.items() if key != "name"}
    width, height = (ranges.get(side, ranges.get("size")) for side in ("width", "height"))
    if width is None or height is None:
        missing = "size" if width is height else "width" if width is None else "height"
        raise RequestError(f"The profile has no {missing}; give size=, or width= and height=, as in {_EXAMPLE}")
    if ranges.keys() >= {"size", "width", "height"}:
        raise RequestError("The profile gives size as well as width and height, which replace it; drop size.")
    batch, tokens = ranges.get("batch", DEFAULT_BATCH), ranges.get("tokens", DEFAULT_TOKENS)
    name = settings.get("name", "")
    return Profile(name, width, height, batch, tokens, _GUIDED.get(str(guided).lower()), named=bool(name))


def _parse_range(key: str, text: str) -> Range:
    numbers = [number.strip() for number in text.split(":")]
    if len(numbers) not in (1, 3) or not all(number.isdecimal() for number in numbers):
        hint = " For a picture that is not square, give width= and height=." if "x" in text.lower() else ""
        raise RequestError(f"The profile's {key} is {text!r}; give one whole number, or three as min:opt:max.{hint}")
    return Range(*map(int, numbers)) if len(numbers) == 3 else Range.static(int(numbers[0]))


def _check_range(key: str, values: Range, least: int, most: int, unit: str) -> None:
    for value in values:
        if not least <= value <= most:
            raise RequestError(f"The profile's {key} {value} is out of range; use {least} to {most} {unit}.")
    for lower, upper in (("min", "opt"), ("opt", "max")):
        if (low := getattr(values, lower)) > (high := getattr(values, upper)):
            raise RequestError(
                f"The profile's {key} has {lower} {low} above {upper} {high}; write it as min:opt:max, smallest first."
            )


def _check_name(name: str) -> None:
    # Names are typed after --engine and printed in commands, so they hold nothing that a shell or a spec would split.
    if len(name) > MAX_NAME_LENGTH or not re.fullmatch(r"\w[\w.+-]*", name):
        raise RequestError(
            f"The profile's name {name!r} cannot be used; give 1 to {MAX_NAME_LENGTH} letters, digits and _ . + - "
            "that start with a letter or a digit."
        )
