"""What the transformers that read Qwen-VL and draw through a Qwen VAE share."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from PIL import Image

from impasto.errors import RequestError
from impasto.families.base import text_role
from impasto.families.common.qwen_vision import find_tower
from impasto.families.common.qwen_vl import QwenVlEncoder
from impasto.families.common.text_encoders import qwen_kind
from impasto.families.common.transformer import NATIVE_SIZE, ConfigT, Transformer
from impasto.families.common.validate import Network
from impasto.families.common.wanted import wanted_qwen, wanted_qwen_vae
from impasto.families.latents import QWEN_LATENTS, LatentFormat
from impasto.families.parts import PartFinder, Wanted
from impasto.families.text import TokenizedPrompt
from impasto.families.training import ShiftLine, Training
from impasto.models.config import VaeConfig
from impasto.models.embeddings import timestep_embedding
from impasto.models.qwen import QwenConfig
from impasto.models.qwen_vae import QwenVaeConfig
from impasto.models.transformer import TIME_WIDTH
from impasto.tensors.stored import Floats
from impasto.text.prompts import Embedding
from impasto.text.vocabulary import QWEN_VOCABULARY

QWEN_SHIFT, QWEN_TERMINAL = ShiftLine(256, 0.5, 8192, 0.9), 0.02  # the schedule of both Qwen-Images
REFERENCE_AREA = NATIVE_SIZE**2

_SIDE_STEP = 32
_MOST_RATIO = 16  # of a reference picture's sides


class QwenTransformer(Transformer[ConfigT]):
    usual_encoder: ClassVar[QwenVlEncoder]  # with a tower if the family edits
    usual_vae: ClassVar[QwenVaeConfig]
    overflows_f16: ClassVar[Collection[str]] = (text_role(0),)
    usual_tokens = (1, 128, 512)

    @classmethod
    def published(cls) -> QwenTransformer[ConfigT]:
        return cls(cls.usual_vae, cls.usual, (cls.usual_encoder,), QWEN_VOCABULARY)

    @classmethod
    def states(cls, text: QwenConfig) -> tuple[int, ...]:
        """The encoder's states that the model reads."""
        return (text.layers,)

    @classmethod
    def assemble(
        cls, config: ConfigT, parts: PartFinder
    ) -> tuple[QwenTransformer[ConfigT], Sequence[Network[Any] | None]]:
        usual = cls.usual_encoder
        width = config.context_width // len(usual.states)
        if not (found := parts.find(wanted_qwen(width, cls.states, qwen_kind(usual.config)))):
            encoder = replace(usual, config=replace(usual.config, width=width))
            return cls(cls.usual_vae, config, (encoder,), QWEN_VOCABULARY), [None]
        network = found.network
        tower = find_tower(network, parts) if usual.tower else None
        encoder = replace(
            usual, config=network.config, states=cls.states(network.config), tower=tower.config if tower else None
        )
        network = replace(network, tensors={**network.tensors, **(tower.tensors if tower else {})})
        return cls(cls.usual_vae, config, (encoder,), found.vocabulary), [network]

    def wanted_vae(self) -> Wanted[Network[VaeConfig]]:
        return wanted_qwen_vae(self.usual_vae)

    @property
    def reader(self) -> QwenVlEncoder:
        (encoder,) = self.text_encoders
        assert isinstance(encoder, QwenVlEncoder)
        return encoder

    def latent_format(self, training: Training) -> LatentFormat:
        return QWEN_LATENTS

    def tokenize(self, text: str, embeddings: Sequence[Embedding] = ()) -> TokenizedPrompt:
        return self.reader.prompt(text, self.vocabulary)

    def context_rows(self, tokens: int) -> int:
        return self.reader.rows(tokens)

    def timestep_inputs(self, timesteps: Sequence[float]) -> Mapping[str, Floats]:
        return {"time": timestep_embedding(timesteps, TIME_WIDTH)}

    def check_references(self, training: Training, count: int) -> None:
        super().check_references(training, count)
        if not self.reader.tower:
            raise RequestError(
                "The text encoder has no vision tower, which reference pictures need. Pass its mmproj file with a "
                "second --text-encoder, or put that file into the text_encoders folder."
            )

    def as_reference(self, picture: Image.Image) -> Image.Image:
        return with_area(picture, REFERENCE_AREA)


def with_area(picture: Image.Image, area: int) -> Image.Image:
    """The picture at about this many pixels, with sides that are multiples of 32."""
    if max(picture.size) > _MOST_RATIO * min(picture.size):
        raise RequestError(f"A reference picture may be at most {_MOST_RATIO} times as long as it is wide. Crop it.")
    width = math.sqrt(area * (ratio := picture.width / picture.height))
    across, down = (max(1, round(side / _SIDE_STEP)) * _SIDE_STEP for side in (width, width / ratio))
    return picture.resize((across, down), Image.Resampling.LANCZOS)
