"""FreeU as a setting of a job."""

from collections.abc import Hashable
from dataclasses import dataclass

from impasto.errors import RequestError
from impasto.families.sd.architecture import require_unet
from impasto.graph.builder import Rewrite
from impasto.models.freeu import FreeUScales, freeing, freeu_inputs
from impasto.pipeline.checks import real, several, whole
from impasto.pipeline.conditioning.base import Conditioner, PassContext
from impasto.pipeline.denoiser import Denoiser, Steer, Steering
from impasto.pipeline.file_cache import FileCache
from impasto.pipeline.images.source import Source
from impasto.pipeline.model import Model
from impasto.pipeline.request import Request
from impasto.pipeline.stages import Wiring

MAX_SCALE = 10


@dataclass(frozen=True)
class FreeUWiring(Wiring):
    version: int = 1
    by_width: bool = False  # see `freeing`

    title, refines = "FreeU", True

    def rewrite(self) -> Rewrite:
        return freeing(self.version, self.by_width)


@dataclass(frozen=True)
class FreeU(Conditioner):
    scales: FreeUScales
    version: int

    @property
    def wiring(self) -> Wiring:
        return FreeUWiring(self.version, by_width=self.version == 2)  # as the programs that have each version do

    @property
    def batch_key(self) -> Hashable:
        return self

    @property
    def suspect(self) -> str:
        return "FreeU"

    def prepare(self, context: PassContext) -> Steer:
        return self._write

    def _write(self, denoiser: Denoiser) -> Steering:
        for runner in denoiser.calls:
            for name, array in freeu_inputs(runner.inputs, self.scales).items():
                runner.write(name, denoiser.backend.upload(array))
        return Steering()


def freeu_scales(request: Request) -> FreeUScales | None:
    if request.freeu is None:
        return None
    given = several("FreeU setting", request.freeu, ("B1", "B2", "S1", "S2"))
    return FreeUScales(*(real("FreeU factor", each, 0, MAX_SCALE, default=1) for each in given))


def freeu_version(request: Request) -> int:
    if request.freeu is None and request.freeu_version is not None:
        raise RequestError("--freeu-version was given without FreeU's factors. Add them with --freeu.")
    return whole("FreeU version", request.freeu_version, 1, 2, default=1)


def open_freeu(request: Request, model: Model, source: Source | None, files: FileCache) -> list[Conditioner]:
    scales, version = freeu_scales(request), freeu_version(request)
    if scales is None:
        return []
    require_unet(model.architecture, "FreeU")
    return [FreeU(scales, version)]
