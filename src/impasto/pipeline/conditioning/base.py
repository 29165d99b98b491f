"""The conditioner seam: all that a job asks of something that steers it beside the prompt."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from impasto.backends.base import Backend
from impasto.checkpoints.lora.apply import LoraUse
from impasto.families.base import Architecture
from impasto.pipeline.denoiser import Steer
from impasto.pipeline.stages import Prelude, Wiring
from impasto.tensors.stored import Floats, Tensors


@dataclass(frozen=True)
class PassContext:
    """What a conditioner is told about one pass of a job."""

    backend: Backend
    size: tuple[int, int]  # the width and height in pixels: of a tile, if the pass has tiles
    steps: int
    source_latent: Floats | None  # of the picture that the job starts from
    encode: Callable[[Floats], Floats]  # pixels in -1..1 to their latent; only at the `encoded_sizes`
    run: Callable[[Prelude, Mapping[str, Floats]], dict[str, Floats]]  # from its inputs to its outputs; see `preludes`
    whole: tuple[int, int]  # the size of the pass's picture, before hires fix crops it
    corner: tuple[int, int]  # the left and top in it of what the networks see

    def cut(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """The networks' part of pixels that have the whole picture's size."""
        (left, top), (width, height) = self.corner, self.size
        return pixels[top : top + height, left : left + width]


class Conditioner(ABC):
    """A conditioner as one request asks for it, with its files open and its settings checked."""

    def encoded_sizes(self, size: tuple[int, int]) -> Sequence[tuple[int, int]]:
        """The sizes of the pictures that `prepare` encodes in a pass of this size."""
        return ()

    def preludes(self, size: tuple[int, int]) -> Sequence[Prelude]:
        """The networks that `prepare` runs in a pass of this size. They need not stay in memory afterwards."""
        return ()

    @property
    def natural_size(self) -> tuple[int, int] | None:
        """The size, or with one side given the proportions, of a job that starts from no picture."""
        return None

    @property
    def tensors(self) -> Mapping[str, Tensors]:
        """The weights of its own networks, by the names that its wiring and preludes give them."""
        return {}

    @property
    def loras(self) -> Sequence[LoraUse]:
        """The LoRAs that it puts on the checkpoint, after the request's own."""
        return ()

    @property
    def guidance(self) -> float | None:
        """The embedded guidance that a job gets if the request gives none."""
        return None

    @property
    def wiring(self) -> Wiring | None:
        """Its networks, and its change to the denoiser's graph. Equal wirings share plans and programs."""
        return None

    @property
    def batch_key(self) -> Hashable | None:
        """Requests can share a batch if their conditioners' keys are equal. With None, a request runs alone."""
        return None

    @property
    def is_solitary(self) -> bool:
        """Whether an image would depend on the others of its batch, so that each has to run alone."""
        return False

    @property
    def suspect(self) -> str | None:
        """What a message calls it, if it can be the cause of NaN."""
        return None

    def prompting(self, architecture: Architecture) -> Architecture:
        """The architecture that reads the job's prompts, whose text encoders may be shown pictures."""
        return architecture

    @abstractmethod
    def prepare(self, context: PassContext) -> Steer:
        """Get ready for one pass. This happens before sampling starts, so it may use the VAE."""

    def finish(self, image: Image.Image) -> Image.Image:
        """The final picture, given the decoded one."""
        return image

    def notes(self, size: tuple[int, int], steps: Sequence[int]) -> list[str]:
        """What the user should know, given the first pass's size and each pass's steps."""
        return []

    def png_fields(self) -> Mapping[str, object]:
        return {}
