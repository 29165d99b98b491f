"""What `impasto.accelerate` and `impasto.restore` do.

The pipeline, its UNet and its VAE stay the objects they are, and each gets a subclass for a class. So loading a LoRA,
saving and `from_pipe` work as before, and undoing it is putting the classes back.
"""

import logging
from typing import Any, get_args
from weakref import WeakKeyDictionary, WeakSet

from impasto.errors import ModelError, RequestError
from impasto.families.sd.configs import unet_config, vae_config
from impasto.graph.values import Precision
from impasto.hosts.adapter import Adapter
from impasto.hosts.diffusers_networks import Job, Network, Part, UNet, Vae, parts
from impasto.hosts.diffusers_weights import settings_of
from impasto.hosts.subclassing import extend, plain, reduced
from impasto.models.config import Architecture, VaeConfig

_log = logging.getLogger("impasto")
# With guidance, these are known to send the same latents twice.
_TWIN_PIPELINES = {
    f"StableDiffusion{family}{control}{task}Pipeline"
    for family in ("", "XL")
    for control in ("", "ControlNet")
    for task in ("", "Img2Img")
}
_precisions: "WeakKeyDictionary[Any, str]" = WeakKeyDictionary()  # of the accelerated pipelines
_refused: "WeakSet[Any]" = WeakSet()  # networks that stay the host's, as has been said


def take_over(pipe: Any, precision: str) -> None:
    if precision not in (names := ("auto", *get_args(Precision))):
        raise RequestError(f"Unknown precision {precision!r}. Choose from: {', '.join(names)}.")
    denoiser = pipe.unet
    if hasattr(denoiser, "_orig_mod"):
        raise ModelError("The pipeline's UNet is compiled. Use either torch.compile or impasto.accelerate.")
    if hasattr(denoiser, "_hf_hook"):
        raise ModelError("The pipeline offloads its models. Call pipe.remove_all_hooks() and pipe.to(device) first.")
    if denoiser not in parts or parts[denoiser].adapter.precision != precision or _has_new_network(pipe):
        config = unet_config(settings_of(denoiser, "UNet"))
        _free_networks(pipe)
        autoencoder = _supported_vae(vae := getattr(pipe, "vae", None))
        architecture = Architecture("sdxl" if config.added_width else "sd1", config, autoencoder or VaeConfig(), ())
        adapter = Adapter(precision, _log.info, _log.warning)
        parts[denoiser] = first = Part(adapter, architecture, denoiser, None)
        extend(denoiser, UNet)
        if autoencoder:
            parts[vae] = Part(adapter, architecture, vae, first)
            extend(vae, Vae)
    _precisions[pipe] = precision
    extend(pipe, _Pipeline)


def hand_back(pipe: Any) -> None:
    _free_networks(pipe)
    if _precisions.pop(pipe, None):
        pipe.__class__ = plain(pipe)


def _networks(pipe: Any) -> list[Any]:
    found = (getattr(pipe, name, None) for name in ("unet", "vae"))
    return [getattr(module, "_orig_mod", module) for module in found if module is not None]


def _has_new_network(pipe: Any) -> bool:
    return any(module not in parts and module not in _refused for module in _networks(pipe))


def _free_networks(pipe: Any) -> None:
    for module in _networks(pipe):
        if isinstance(module, Network):
            parts[module].adapter.release()
            parts.pop(module).move_in(module)
            module.__class__ = plain(module)


def _supported_vae(vae: Any) -> VaeConfig | None:
    if vae is None:
        return None
    if hasattr(vae, "_orig_mod") or not hasattr(vae, "to_json_string"):
        reason = "It is compiled, or not one of diffusers' models."
    else:
        try:
            return vae_config(settings_of(vae, "VAE"))
        except ModelError as error:
            reason = str(error).partition(" Use a plain")[0]
    _refused.add(getattr(vae, "_orig_mod", vae))
    _log.warning("The host's own VAE decodes. %s", reason)
    return None


def _follow_replacements(pipe: Any) -> None:
    """`pipe.vae = other` is how users change a VAE."""
    if _has_new_network(pipe):
        try:
            take_over(pipe, _precisions[pipe])
        except ModelError as error:
            _refused.update(module for module in _networks(pipe) if module not in parts)
            _log.warning("The pipeline's new network runs in diffusers. %s", error)


class _Pipeline:
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return reduced(self)

    def __call__(self: Any, *arguments: Any, **options: Any) -> Any:
        _follow_replacements(self)
        ours = [parts[module] for module in _networks(self) if module in parts]
        stock = type(self).__module__.startswith("diffusers.pipelines.")
        job = Job(
            undisturbed=stock and not any(map(callable, (*arguments, *options.values()))),
            has_twins=lambda: stock and type(self).__name__ in _TWIN_PIPELINES and self.do_classifier_free_guidance,
        )
        for part in ours:
            part.begin()
            part.job = job
        try:
            return plain(self).__call__(self, *arguments, **options)
        finally:
            for part in ours:
                part.job = None
