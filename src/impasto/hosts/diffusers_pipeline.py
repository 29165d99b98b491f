"""What `impasto.accelerate` and `impasto.restore` do.

The pipeline, its UNet and its VAE stay the objects they are, and each gets a subclass for a class, as in torch's
`parametrize`. So loading a LoRA, saving and `from_pipe` work as before, and undoing it is putting the classes back.
"""

import logging
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple, get_args
from weakref import WeakKeyDictionary

import torch
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput
from torch import Tensor, nn

from impasto.errors import ModelError, RequestError
from impasto.graph.values import Precision
from impasto.hosts.adapter import Adapter
from impasto.hosts.diffusers_weights import read_weights, settings_of
from impasto.hosts.stand_in import StandIn
from impasto.hosts.tensors import HostTensor, UnsupportedError, check_against
from impasto.hosts.unet_ports import UNetInputs, sinusoids
from impasto.models.clip import CHUNK_LENGTH
from impasto.models.config import Architecture, VaeConfig
from impasto.models.unet import unet
from impasto.models.vae import vae_decoder, vae_encoder
from impasto.weights.configs import unet_config, vae_config

_log = logging.getLogger("impasto")
# With guidance, these are known to send the same latents twice.
_TWIN_PIPELINES = {
    f"StableDiffusion{family}{control}{task}Pipeline"
    for family in ("", "XL")
    for control in ("", "ControlNet")
    for task in ("", "Img2Img")
}


def take_over(pipe: Any, precision: str) -> None:
    if precision not in (names := ("auto", *get_args(Precision))):
        raise RequestError(f"Unknown precision {precision!r}. Choose from: {', '.join(names)}.")
    denoiser, vae = pipe.unet, getattr(pipe, "vae", None)
    if hasattr(denoiser, "_orig_mod"):
        raise ModelError("The pipeline's UNet is compiled. Use either torch.compile or impasto.accelerate.")
    if hasattr(denoiser, "_hf_hook"):
        raise ModelError("The pipeline offloads its models. Call pipe.remove_all_hooks() and pipe.to(device) first.")
    if denoiser not in _parts or _parts[denoiser].adapter.precision != precision:
        config = unet_config(settings_of(denoiser, "UNet"))
        hand_back(pipe)
        autoencoder = _supported_vae(vae)
        architecture = Architecture("sdxl" if config.added_width else "sd1", config, autoencoder or VaeConfig(), ())
        adapter = Adapter(precision, _log.info, _log.warning)
        _parts[denoiser] = first = _Part(adapter, architecture, denoiser, None)
        _extend(denoiser, _UNet)
        if autoencoder:
            _parts[vae] = _Part(adapter, architecture, vae, first)
            _extend(vae, _Vae)
    _extend(pipe, _Pipeline)


def hand_back(pipe: Any) -> None:
    for module in (pipe.unet, getattr(pipe, "vae", None)):
        if isinstance(module, _Network):
            if part := _parts.get(module):
                part.adapter.release()
                part.move_in(module)
                del _parts[module]
            module.__class__ = _plain(module)
    if isinstance(pipe, _Pipeline):
        pipe.__class__ = _plain(pipe)


def _supported_vae(vae: Any) -> VaeConfig | None:
    if not hasattr(vae, "to_json_string") or hasattr(vae, "_orig_mod"):
        return None
    try:
        return vae_config(settings_of(vae, "VAE"))
    except ModelError as error:
        _log.warning("The host's own VAE decodes. %s", str(error).partition(" Use a plain")[0])
        return None


def _extend(instance: Any, mixin: type) -> None:
    if not isinstance(instance, mixin):
        instance.__class__ = _subclass(mixin, instance.__class__)


def _plain(instance: object) -> Any:
    """The class that it had before."""
    return type(instance).__bases__[1]


@cache
def _subclass(mixin: type, base: type) -> type:
    """Under the base's name, which diffusers writes into saved models."""
    return type(base.__name__, (mixin, base), {"__module__": base.__module__})


class _Job(NamedTuple):
    """One call of a pipeline."""

    undisturbed: bool  # no callback or other foreign code runs, which could change a LoRA between two steps
    has_twins: Callable[[], bool]


class _Part(StandIn):
    """While its weights wait on the CPU, a module goes on reporting, and changing, where and what they would be."""

    def __init__(self, adapter: Adapter, architecture: Architecture, module: Any, denoiser: "_Part | None") -> None:
        super().__init__(adapter)
        self.network, self.title = ("vae", "VAE") if denoiser else ("unet", "UNet")
        self.architecture, self._denoiser = architecture, denoiser
        self.place: tuple[torch.device, torch.dtype] = (module.device, module.dtype)
        self.parked = False
        self.job: _Job | None = None
        self._lora_scale = 1.0

    def read(self, module: nn.Module, device: torch.device) -> Mapping[str, HostTensor]:
        tensors, model = read_weights(module, device, self._lora_scale), self.architecture
        if self._denoiser:
            graphs = [vae_decoder(model.vae, 1, 1, 1), vae_encoder(model.vae, 1, model.vae.scale, model.vae.scale)]
        else:
            graphs = [unet(model.unet, 1, 8, 8, CHUNK_LENGTH)]
        check_against(graphs, tensors)
        return tensors

    def move_out(self, module: nn.Module) -> None:
        self.parked = False
        place = self.place
        super().move_out(module)
        self.parked, self.place = True, place

    def move_in(self, module: Any) -> None:
        if self.parked:
            self.parked = False
            with torch.inference_mode(next(module.parameters()).is_inference()):
                nn.Module.to(module, *self.place)

    def run(self, module: Any, given: Tensor, lora_scale: float, work: Callable[[], Tensor]) -> Tensor | None:
        def checked() -> Tensor:
            if torch.is_grad_enabled() and (module.training or given.requires_grad):
                raise UnsupportedError("gradients are wanted")
            device, dtype = (self._denoiser or self).place
            if given.device != device:
                raise UnsupportedError(f"its input is on {given.device} and the UNet on {device}")
            self._lora_scale = lora_scale
            self.refresh(module, device, (lora_scale, device))
            self.adapter.place(self.architecture, device, dtype)
            return work()

        if self.job is None:
            self.adapter.notice_engines()
        if self.job is None or not (self.job.undisturbed or self.declined):
            self.look_again()
        result = self.attempt(module, checked)
        if result is None:
            self.move_in(module)
        return result


_parts: "WeakKeyDictionary[Any, _Part]" = WeakKeyDictionary()  # a module's copy has none, and runs as diffusers made it


class _Pipeline:
    def __call__(self: Any, *arguments: Any, **options: Any) -> Any:
        parts = [_parts[module] for module in (self.unet, self.vae) if module is not None and module in _parts]
        stock = type(self).__module__.startswith("diffusers.pipelines.")
        job = _Job(
            undisturbed=stock and not any(map(callable, (*arguments, *options.values()))),
            has_twins=lambda: stock and type(self).__name__ in _TWIN_PIPELINES and self.do_classifier_free_guidance,
        )
        for part in parts:
            part.begin()
            part.job = job
        try:
            return _plain(self).__call__(self, *arguments, **options)
        finally:
            for part in parts:
                part.job = None


class _Network:
    @property
    def device(self) -> torch.device:
        part = _parts.get(self)
        return part.place[0] if part and part.parked else super().device  # type: ignore[misc]

    @property
    def dtype(self) -> torch.dtype:
        part = _parts.get(self)
        return part.place[1] if part and part.parked else super().dtype  # type: ignore[misc]

    def _apply(self, change: Callable[[Tensor], Tensor], *arguments: Any, **options: Any) -> Any:
        """Every `to`, `half` and `cuda` comes here. SDXL's pipelines convert their VAE twice for each picture."""
        if part := _parts.get(self):
            probe = change(torch.empty(0, device=part.place[0], dtype=part.place[1]))
            if probe.device != part.place[0] and part.parked:
                part.adapter.release()
            part.place = (probe.device, probe.dtype)
            if part.parked:
                return self
        return super()._apply(change, *arguments, **options)  # type: ignore[misc]


class _UNet(_Network):
    def forward(
        self: Any, sample: Tensor, timestep: Any, encoder_hidden_states: Tensor, *more: Any, **options: Any
    ) -> Any:
        def work() -> Tensor:
            if more:
                raise UnsupportedError("it was given more than three arguments by position")
            assert part
            return part.adapter.predict(_inputs(part, sample, timestep, encoder_hidden_states, options))

        part, scale = _parts.get(self), (options.get("cross_attention_kwargs") or {}).get("scale", 1.0)
        if part is None or (result := part.run(self, sample, scale, work)) is None:
            return _plain(self).forward(self, sample, timestep, encoder_hidden_states, *more, **options)
        return UNet2DConditionOutput(sample=result) if options.get("return_dict", True) else (result,)


def _inputs(part: _Part, sample: Tensor, timestep: Any, context: Tensor, options: Mapping[str, Any]) -> UNetInputs:
    given = {name: value for name, value in options.items() if value is not None and name != "return_dict"}
    given |= {name: True for name in given.pop("cross_attention_kwargs", ()) if name != "scale"}
    guidance, extra = given.pop("timestep_cond", None), given.pop("added_cond_kwargs", {})
    residuals = []
    if "down_block_additional_residuals" in given and "mid_block_additional_residual" in given:
        residuals = [*given.pop("down_block_additional_residuals"), given.pop("mid_block_additional_residual")]
    if given:
        raise UnsupportedError(f"it was given {', '.join(given)}")
    added, config = None, part.architecture.unet
    if config.added_width and extra.keys() >= {"text_embeds", "time_ids"}:
        sizes = sinusoids(extra["time_ids"], config.size_width, sample.device)
        added = torch.cat([extra["text_embeds"].float(), sizes.view(len(extra["text_embeds"]), -1)], 1)
    return UNetInputs(sample, timestep, context, added, guidance, residuals, bool(part.job and part.job.has_twins()))


class _Vae(_Network):
    def decode(self: Any, z: Tensor, return_dict: bool = True, generator: Any = None) -> Any:
        pixels = self._through_impasto(z, self.tile_latent_min_size, Adapter.decode)
        if pixels is None:
            return _plain(self).decode(self, z.to(self.dtype), return_dict, generator)
        return DecoderOutput(sample=pixels) if return_dict else (pixels,)

    def encode(self: Any, x: Tensor, return_dict: bool = True) -> Any:
        moments = self._through_impasto(x, self.tile_sample_min_size, Adapter.encode)
        if moments is None:
            return _plain(self).encode(self, x, return_dict)
        distribution = DiagonalGaussianDistribution(moments)
        return AutoencoderKLOutput(latent_dist=distribution) if return_dict else (distribution,)

    def _through_impasto(
        self: Any, given: Tensor, tile: int, run: Callable[[Adapter, Tensor], Tensor]
    ) -> Tensor | None:
        def work() -> Tensor:
            if self.use_tiling and max(given.shape[2:]) > tile:
                raise UnsupportedError("tiling is on")
            # A pipeline that widens its VAE takes the type from a weight, which we left as it was.
            return run(_parts[self].adapter, given.to(self.dtype))

        return _parts[self].run(self, given, 1.0, work) if self in _parts else None
