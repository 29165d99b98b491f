"""Perturbed-attention guidance. `Guidance` adds its side, and this makes the UNet treat that side's rows."""

from collections.abc import Hashable
from dataclasses import dataclass

from impasto.errors import RequestError
from impasto.families.sd.architecture import require_unet
from impasto.graph.builder import Rewrite
from impasto.models.perturbed import perturbed_inputs, perturbing
from impasto.pipeline.checks import real
from impasto.pipeline.conditioning.base import Conditioner, PassContext
from impasto.pipeline.denoiser import Denoiser, Role, Steer, Steering
from impasto.pipeline.file_cache import FileCache
from impasto.pipeline.images.source import Source
from impasto.pipeline.model import Model
from impasto.pipeline.request import MAX_CFG_SCALE, Request
from impasto.pipeline.stages import Wiring


@dataclass(frozen=True)
class PerturbedWiring(Wiring):
    title, refines = "perturbed-attention guidance", True

    def rewrite(self) -> Rewrite:
        return perturbing()


class PerturbedAttention(Conditioner):
    @property
    def wiring(self) -> Wiring:
        return PerturbedWiring()

    @property
    def batch_key(self) -> Hashable:
        return self.wiring

    def prepare(self, context: PassContext) -> Steer:
        return self._write

    def _write(self, denoiser: Denoiser) -> Steering:
        for call, runner in enumerate(denoiser.calls):
            rows = [role is Role.PERTURBED for role in denoiser.roles(call)] * denoiser.stage.images
            for name, column in perturbed_inputs(rows).items():
                runner.write(name, denoiser.backend.upload(column))
        return Steering()


def pag_scale(request: Request) -> float:
    return real("PAG scale", request.pag_scale, 0, MAX_CFG_SCALE, default=0)


def open_perturbed(request: Request, model: Model, source: Source | None, files: FileCache) -> list[Conditioner]:
    if not pag_scale(request):
        return []
    if max(require_unet(model.architecture, "Perturbed-attention guidance").unet.middle, default=0) < 1:
        raise RequestError("This pruned UNet has no attention in its middle for PAG to perturb. Drop --pag-scale.")
    return [PerturbedAttention()]
