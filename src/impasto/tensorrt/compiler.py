"""A UNet and its profiles to one TensorRT plan. This needs no torch, and with TensorRT-RTX no card."""

import hashlib
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from impasto.engines.profile import Profile
from impasto.engines.selection import ShapeRange
from impasto.errors import DeviceError, EngineError
from impasto.families.sd.architecture import StableDiffusion
from impasto.graph.values import Precision
from impasto.models.clip import CHUNK_LENGTH
from impasto.tensorrt import card
from impasto.tensorrt.library import Built, TensorRTLibrary
from impasto.tensors.stored import Tensors

NETWORK_VERSION = 1  # raise it when the exported UNet changes so that old plans cannot be fed or refitted
_TURING = (7, 5)


class Compiler:
    def __init__(self, library: TensorRTLibrary) -> None:
        self.library, self._card = library, card.identify()
        if self._card is None and not library.is_rtx:
            raise DeviceError(
                f"{library.name} builds on the card that will run the engine, and torch finds none. "
                "See `impasto doctor`, or install tensorrt-rtx in its place, which builds without one."
            )
        capability = self._card.capability if self._card else (8, 0)
        self.precisions: tuple[Precision, ...] = ("f16", "bf16", "f32") if capability >= (8, 0) else ("f16", "f32")
        # TensorRT-RTX's plans run on every system and on every card that it supports, unless they are for Turing.
        self._for_turing = library.is_rtx and capability == _TURING
        if library.is_rtx or self._card is None:
            where = " for Turing" * self._for_turing
        else:
            where = f" for {self._card.name} on {sys.platform}"
        self.fingerprint = f"{library.name}{where}, network {NETWORK_VERSION}"

    @property
    def can_refit(self) -> bool:
        """Without a driver, TensorRT-RTX 1.7 fails on any engine that is to be refitted."""
        return self._card is not None

    def compile(
        self,
        architecture: StableDiffusion,
        precision: Precision,
        profiles: Sequence[Profile],
        tensors: Tensors | None,
        folder: Path,
        progress: Callable[[int, int], None],
    ) -> Built:
        """The plan holds `tensors`; without them it holds no weights, and is refitted. `folder` is for scratch."""
        from impasto.export.networks import bare_unet, traced_unet
        from impasto.export.writing import write_model
        from impasto.tensors.seeded import seeded_tensors

        draft, model = bare_unet(architecture.unet, precision), folder / "unet.onnx"
        write_model(model, draft, tensors or seeded_tensors([traced_unet(architecture.unet)]))
        ranges = [
            {name: _range(dims, profile, architecture.vae.scale) for name, dims in draft.inputs.items()}
            for profile in profiles
        ]
        refittable = () if tensors else list(draft.weights)
        built = self.library.build(model, ranges, refittable, for_turing=self._for_turing, progress=progress)
        if self._card:
            # TensorRT-RTX builds beside cards that it will not run on; the builder's figures then have to do.
            with suppress(EngineError, MemoryError):
                engine = self.library.load(built.plan)
                return built._replace(workspaces=[engine.workspace_bytes(number) for number in range(len(profiles))])
        if not built.workspaces:
            raise EngineError(f"{self.library.name} did not say what memory the engine needs. Build where it can run.")
        return built


def weights_digest(tensors: Tensors) -> str:
    """A digest of the values, so that a checkpoint may be moved or renamed. It reads them all."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(f"{name} {tensors[name].dtype.name} ".encode())
        digest.update(tensors[name].read().reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _range(dims: Sequence[int | str], profile: Profile, scale: int) -> ShapeRange:
    lengths = {
        "batch": list(profile.rows),
        "height": [side // scale for side in profile.height],
        "width": [side // scale for side in profile.width],
        "tokens": [CHUNK_LENGTH * chunks for chunks in profile.chunks],
    }
    return ShapeRange(*(tuple(lengths[d][corner] if isinstance(d, str) else d for d in dims) for corner in range(3)))
