"""Qwen-VL as a text encoder that is given a system turn, and may be shown pictures before the prompt."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from impasto.families.common.qwen import MAX_TOKENS, QwenEncoder
from impasto.families.common.tokens import embedded
from impasto.families.text import Encoding, Inputs, TokenizedPrompt
from impasto.graph.builder import Builder
from impasto.graph.graph import Graph
from impasto.graph.values import Value
from impasto.models.qwen import TOKEN_TABLE, qwen, qwen_rotations
from impasto.models.qwen_vision import MERGED, POSITION_TABLE, TowerConfig, tower, tower_inputs
from impasto.models.transformer import grid_positions
from impasto.tensors.stored import Floats, Tensors
from impasto.text.vocabulary import Tokens, Vocabulary

DESCRIBING = (
    "Describe the image by detailing the color, shape, size, texture, quantity, text, spatial relationships of the "
    "objects and background:"
)
PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"

_PLACEHOLDER = "<|image_pad|>"
_ANSWER = "<|im_end|>\n<|im_start|>assistant\n"
_LEAST_LENGTH = 64


class Sight(NamedTuple):
    """Where a picture lies among the encoder's tokens."""

    start: int
    rows: int
    columns: int

    @property
    def span(self) -> range:
        return range(self.start, self.start + self.rows * self.columns)


class Shown(NamedTuple):
    """All that one encoding depends on."""

    tokens: Tokens
    pictures: tuple[bytes, ...]  # in RGB


@dataclass(frozen=True)
class QwenVlEncoder(QwenEncoder):
    system: str = DESCRIBING
    dropped: int = 34  # the template's first tokens, which the denoiser is not given
    limit: int = MAX_TOKENS  # of the rows that a prompt gives, without those of pictures and their labels
    normed: bool = True  # whether the last layer's state has passed the final norm
    keeps_pictures: bool = True  # whether the encoding has the pictures' rows
    tower: TowerConfig | None = None
    # The rest is set by `showing`, for one job. The pixels are inputs, so they change no plan.
    labels: str = ""
    sights: tuple[Sight, ...] = ()
    pictures: tuple[bytes, ...] = field(default=(), compare=False, repr=False)

    def showing(self, pictures: Sequence[Image.Image], labels: str, vocabulary: Vocabulary) -> "QwenVlEncoder":
        """The encoder with RGB pictures before each prompt. `labels` is the text there, with a PICTURE for each."""
        assert self.tower
        side, sights, added = MERGED * self.tower.patch, [], 0
        grids = [[max(1, round(length / side)) for length in picture.size] for picture in pictures]
        for place, (columns, rows) in zip(self.places(labels, vocabulary), grids, strict=True):
            sights.append(Sight(place + added, rows, columns))
            added += rows * columns - 1
        fitted = (
            picture.resize((side * each.columns, side * each.rows), Image.Resampling.BICUBIC).tobytes()
            for picture, each in zip(pictures, sights, strict=True)
        )
        return replace(self, labels=labels, sights=tuple(sights), pictures=tuple(fitted))

    def places(self, labels: str, vocabulary: Vocabulary) -> list[int]:
        """Where the pictures of these labels lie in the template, while each is one token."""
        (placeholder,), head = _ids(vocabulary, _PLACEHOLDER), _ids(vocabulary, self._head + labels)
        return [place for place, token in enumerate(head) if token == placeholder]

    def prompt(self, text: str, vocabulary: Vocabulary) -> TokenizedPrompt:
        """A prompt that is too long is cut short, and the template stays whole."""
        answer, labelled = _ids(vocabulary, _ANSWER), len(_ids(vocabulary, self.labels)) if self.labels else 0
        most = self.dropped + labelled + self.limit - len(answer)
        tokens, notes = vocabulary.tokens(self._head + self.labels + text, most)
        ids = [*tokens.ids, *answer]
        for sight in self.sights:
            ids[sight.start : sight.start + 1] = [ids[sight.start]] * len(sight.span)
        piece, rows = Shown(Tokens(tuple(ids), tokens.pad), self.pictures), len(ids) - self.dropped - self._left_out
        return TokenizedPrompt({self.vocabulary: (piece,)}, rows, notes)

    def rows(self, tokens: int) -> int:
        """The rows of the encoding of a prompt that has this many tokens with its template."""
        before = self.sights[-1].span.stop + 1 - self.dropped - self._left_out if self.sights else 0
        return before + min(max(tokens, 1), self.limit)

    def length(self, rows: int) -> int:
        """Lengths are few, so that a new prompt seldom needs a new plan."""
        text = rows + self.dropped + self._left_out - self._picture_tokens
        return self._picture_tokens + max(_LEAST_LENGTH, min(1 << (text - 1).bit_length(), -(-text // 128) * 128))

    def graph(self, length: int) -> Graph:
        features: list[list[Value]] = []

        def with_pictures(g: Builder, layer: int, x: Value) -> Value:
            if self.tower and not layer:
                features.extend(tower(g, self.tower, f"{n}.", len(each.span)) for n, each in enumerate(self.sights))
            for sight, own in zip(self.sights, features, strict=True):
                x = _added_at(g, x, own[layer], sight.span) if layer < len(own) else x
            return x

        return qwen(self.config, length, self.states, normed=self.normed, before_layer=with_pictures)

    def inputs(self, tensors: Tensors, piece: Any, length: int) -> Inputs:
        embeddings = embedded(tensors[TOKEN_TABLE], piece.tokens, length).spread()
        inputs = {"embeddings": embeddings, "rotations": self._rotations(length)}
        for number, (sight, picture) in enumerate(zip(self.sights, piece.pictures, strict=True)):
            assert self.tower
            embeddings[0, sight.span] = 0
            pixels = np.frombuffer(picture, np.uint8).reshape(sight.rows * MERGED * self.tower.patch, -1, 3)
            table = tensors[POSITION_TABLE].exact().read().astype(np.float32) if self.tower.third else None
            inputs |= {f"{number}.{name}": each for name, each in tower_inputs(self.tower, pixels, table).items()}
        return inputs

    def encoding(self, outputs: Mapping[str, Floats], piece: Any) -> Encoding:
        whole = super().encoding(outputs, piece.tokens)
        pictures = () if self.keeps_pictures else (place for sight in self.sights for place in sight.span)
        return replace(whole, hidden=np.delete(whole.hidden, [*range(self.dropped), *pictures], axis=0))

    @property
    def _head(self) -> str:
        return f"<|im_start|>system\n{self.system}<|im_end|>\n<|im_start|>user\n"

    @property
    def _picture_tokens(self) -> int:
        return sum(len(sight.span) for sight in self.sights)

    @property
    def _left_out(self) -> int:
        return 0 if self.keeps_pictures else self._picture_tokens

    def _rotations(self, length: int) -> Floats:
        """Each pair of channels turns with one axis: time, row or column. Text has the same place on all three."""
        pairs = np.arange(count := self.config.head_size // 2)
        if self.config.head_norms:  # Qwen3-VL takes the axes in turn
            axes = np.where(pairs < count * 15 // 16, pairs % 3, 0)
        else:
            axes = np.searchsorted([count // 4, count * 5 // 8], pairs, side="right")
        places = np.concatenate(list(self._places(length)))[:, axes]
        by_place = qwen_rotations(self.config, length).reshape(length, count, 2)
        return np.asarray(by_place[places, pairs]).reshape(1, length, -1)

    def _places(self, length: int) -> Iterator[Any]:
        done = place = 0
        for sight in (*self.sights, Sight(length, 0, 0)):
            yield np.arange(place, place := place + sight.start - done)[:, None].repeat(3, 1)
            if sight.span:
                yield place + grid_positions(0, range(sight.rows), range(sight.columns))
            done, place = sight.span.stop, place + max(sight.rows, sight.columns)


def _ids(vocabulary: Vocabulary, text: str) -> tuple[int, ...]:
    return vocabulary.tokens(text, 4 * len(text))[0].ids


def _added_at(g: Builder, x: Value, features: Value, span: range) -> Value:
    before, own = g.slice_tokens(x, 0, span.start), g.slice_tokens(x, span.start, len(span))
    after = g.slice_tokens(x, span.stop, x.tokens - span.stop)
    return g.join_tokens(g.join_tokens(before, g.add(own, features)), after)
