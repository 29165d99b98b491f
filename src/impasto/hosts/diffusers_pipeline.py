"""The work of `impasto.accelerate` and `impasto.restore`.

The pipeline, its denoiser and its VAE stay the objects they are, and each gets a subclass for a class. So loading a
LoRA, saving and `from_pipe` work as before, and undoing it is putting the classes back.
"""

import logging
from dataclasses import replace
from typing import Any, get_args
from weakref import WeakKeyDictionary, WeakSet

from impasto.errors import ModelError, RequestError
from impasto.families.base import Architecture
from impasto.families.common.vae import vae_config
from impasto.families.sd.architecture import Sd1, Sdxl
from impasto.families.sd.configs import unet_config
from impasto.graph.values import Precision
from impasto.hosts.adapter import Adapter
from impasto.hosts.diffusers_networks import (
    AcceleratedModule,
    AcceleratedUNet,
    AcceleratedVae,
    DiffusersUNetTakeover,
    DiffusersVaeTakeover,
    PipelineCall,
    takeovers,
)
from impasto.hosts.diffusers_transformer import (
    AcceleratedTransformer,
    DiffusersTransformerTakeover,
    further_shapes,
    transformer_architecture,
)
from impasto.hosts.diffusers_weights import settings_of
from impasto.hosts.subclassing import extend, original_class, reduce_to_original
from impasto.models.config import VaeConfig
from impasto.pipeline.devices import DeviceOptions

_log = logging.getLogger("impasto")
_VAES = ("AutoencoderKL", "AutoencoderKLFlux2")
# With guidance, these pipelines are known to send the same latents twice.
_DOUBLING_PIPELINES = {
    f"StableDiffusion{family}{control}{task}Pipeline"
    for family in ("", "XL")
    for control in ("", "ControlNet")
    for task in ("", "Img2Img")
}
_settings: "WeakKeyDictionary[Any, tuple[str, str]]" = WeakKeyDictionary()  # each pipeline's precision and attention
_unsupported: "WeakSet[Any]" = WeakSet()  # networks that stay in diffusers, and have been warned of


def take_over(pipe: Any, precision: str, attention: str) -> None:
    attention = DeviceOptions(attention=attention).attention
    if precision not in (names := ("auto", *get_args(Precision))):
        raise RequestError(f"Unknown precision {precision!r}. Choose from: {', '.join(names)}.")
    denoiser = _denoiser(pipe)
    if hasattr(denoiser, "_orig_mod"):
        raise ModelError("The pipeline's denoiser is compiled. Use either torch.compile or impasto.accelerate.")
    if hasattr(denoiser, "_hf_hook"):
        raise ModelError("The pipeline offloads its models. Call pipe.remove_all_hooks() and pipe.to(device) first.")
    if denoiser not in takeovers or takeovers[denoiser].adapter.precision != precision or _has_new_network(pipe):
        is_unet = denoiser is getattr(pipe, "unet", None)
        architecture = _unet_architecture(denoiser) if is_unet else transformer_architecture(pipe)
        _free_networks(pipe)
        autoencoder = _supported_vae(vae := getattr(pipe, "vae", None))
        architecture = replace(architecture, vae=autoencoder or architecture.vae)
        adapter = Adapter(precision, _log.info, _log.warning)
        if is_unet:
            takeovers[denoiser] = DiffusersUNetTakeover(adapter, architecture, denoiser)
        else:
            takeovers[denoiser] = DiffusersTransformerTakeover(adapter, architecture, denoiser, further_shapes(pipe))
        extend(denoiser, AcceleratedUNet if is_unet else AcceleratedTransformer)
        if autoencoder:
            takeovers[vae] = DiffusersVaeTakeover(takeovers[denoiser], vae)
            extend(vae, AcceleratedVae)
    takeovers[denoiser].adapter.attention = attention
    _settings[pipe] = precision, attention
    extend(pipe, _AcceleratedPipeline)


def hand_back(pipe: Any) -> None:
    _free_networks(pipe)
    if _settings.pop(pipe, None):
        pipe.__class__ = original_class(pipe)


def _denoiser(pipe: Any) -> Any:
    return pipe.transformer if getattr(pipe, "unet", None) is None else pipe.unet


def _unet_architecture(module: Any) -> Architecture:
    settings = settings_of(module, "UNet")
    if settings.get("encoder_hid_dim_type") == "ip_image_proj":  # an IP-Adapter is no part of the design
        settings.values |= {"encoder_hid_dim_type": None, "encoder_hid_dim": None}
    config = unet_config(settings)
    return (Sdxl if config.added_width else Sd1)(VaeConfig(), config, ())


def _networks(pipe: Any) -> list[Any]:
    found = (getattr(pipe, name, None) for name in ("unet", "transformer", "vae"))
    return [getattr(module, "_orig_mod", module) for module in found if module is not None]


def _has_new_network(pipe: Any) -> bool:
    return any(module not in takeovers and module not in _unsupported for module in _networks(pipe))


def _free_networks(pipe: Any) -> None:
    for module in _networks(pipe):
        if isinstance(module, AcceleratedModule):
            takeovers[module].adapter.release()
            takeovers.pop(module).reload(module)
            module.__class__ = original_class(module)


def _supported_vae(vae: Any) -> VaeConfig | None:
    if vae is None:
        return None
    if hasattr(vae, "_orig_mod") or not hasattr(vae, "to_json_string"):
        reason = "It is compiled, or not one of diffusers' models."
    elif type(vae).__name__ not in _VAES:
        reason = f"Impasto does not take over a VAE of the class {type(vae).__name__}."
    else:
        try:
            return vae_config(settings_of(vae, "VAE"))
        except ModelError as error:
            reason = str(error).partition(" Use a plain")[0]
    _unsupported.add(getattr(vae, "_orig_mod", vae))
    _log.warning("The host's own VAE decodes. %s", reason)
    return None


def _follow_replacements(pipe: Any) -> None:
    """Take over a network that was put in since the last call. `pipe.vae = other` is how users change a VAE."""
    if _has_new_network(pipe):
        try:
            take_over(pipe, *_settings[pipe])
        except ModelError as error:
            _unsupported.update(module for module in _networks(pipe) if module not in takeovers)
            _log.warning("The pipeline's new network runs in diffusers. %s", error)


class _AcceleratedPipeline:
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return reduce_to_original(self)

    def __call__(self: Any, *arguments: Any, **options: Any) -> Any:
        _follow_replacements(self)
        active = [takeovers[module] for module in _networks(self) if module in takeovers]
        stock = type(self).__module__.startswith(("diffusers.pipelines.", "diffusers.modular_pipelines."))
        call = PipelineCall(
            undisturbed=stock and not any(map(callable, (*arguments, *options.values()))),
            has_equal_halves=lambda: (
                stock and type(self).__name__ in _DOUBLING_PIPELINES and self.do_classifier_free_guidance
            ),
        )
        for takeover in active:
            takeover.begin()
            takeover.call = call
        try:
            return original_class(self).__call__(self, *arguments, **options)
        finally:
            for takeover in active:
                takeover.call = None
