"""Opens a request's controls. Each one's file says which kind of conditioner it is."""

from impasto.checkpoints.loading import is_control_network, open_controlnet
from impasto.errors import RequestError
from impasto.models.flux_controlnet import FluxControlConfig
from impasto.models.t2i_adapter import T2IAdapterConfig
from impasto.pipeline.conditioning.base import Conditioner
from impasto.pipeline.conditioning.control_latent import open_control_latent
from impasto.pipeline.conditioning.control_unit import controls_of, open_unit
from impasto.pipeline.conditioning.controlnet import unet_controlnet
from impasto.pipeline.conditioning.flux_controlnet import open_flux_controlnet
from impasto.pipeline.conditioning.t2i_adapter import T2IAdapter
from impasto.pipeline.file_cache import FileCache
from impasto.pipeline.images.source import Source
from impasto.pipeline.model import Model
from impasto.pipeline.request import Control, Request


def open_controls(request: Request, model: Model, source: Source | None, files: FileCache) -> list[Conditioner]:
    controls = controls_of(request)
    if model.architecture.needs_control and model.checkpoint and len(controls) > 1:
        raise RequestError(f"{model.checkpoint.name} takes one control picture. Drop the others.")
    return [_open(number, control, model, source, files) for number, control in enumerate(controls)]


def _open(number: int, control: Control, model: Model, source: Source | None, files: FileCache) -> Conditioner:
    architecture = model.architecture
    if architecture.needs_control or (architecture.control_input and not files.open(is_control_network, control.model)):
        return open_control_latent(open_unit(number, control, source), control, model.checkpoint)
    addon, unit = files.open(open_controlnet, control.model, architecture), open_unit(number, control, source)
    if isinstance(addon.config, FluxControlConfig):
        return open_flux_controlnet(unit, control, addon, architecture)
    if isinstance(addon.config, T2IAdapterConfig):
        unit.require_plain(addon.name, control.type)
        return T2IAdapter(unit, addon, None)
    return unet_controlnet(unit, control, addon, model, source, files)
