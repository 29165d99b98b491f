"""diffusers' UNet and VAE with Impasto behind them. Each stays the object it was, and holds its weights on the CPU."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput
from torch import Tensor, nn

from impasto.hosts.adapter import Adapter
from impasto.hosts.diffusers_weights import read_weights
from impasto.hosts.subclassing import plain, reduced
from impasto.hosts.takeover import StandIn
from impasto.hosts.tensors import HostTensor, UnsupportedError, check_against
from impasto.hosts.unet_ports import UNetInputs, sinusoids
from impasto.models.clip import CHUNK_LENGTH
from impasto.models.config import Architecture
from impasto.models.unet import unet
from impasto.models.vae import vae_decoder, vae_encoder


class Job(NamedTuple):
    """One call of a pipeline."""

    undisturbed: bool  # no callback or other foreign code runs, which could change a LoRA between two steps
    has_twins: Callable[[], bool]


class Part(StandIn):
    """While its weights wait on the CPU, a module goes on reporting, and changing, where and what they would be."""

    def __init__(self, adapter: Adapter, architecture: Architecture, module: Any, denoiser: "Part | None") -> None:
        super().__init__(adapter)
        self.network, self.title = ("vae", "VAE") if denoiser else ("unet", "UNet")
        self.architecture, self._denoiser = architecture, denoiser
        self.place: tuple[torch.device, torch.dtype] = (module.device, module.dtype)
        self.parked = False
        self.job: Job | None = None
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
            self._convert(module, *self.place)
            self.parked = False

    def settle_type(self, module: Any) -> None:
        """Make the conversion that was put off, before anyone takes or replaces the weights."""
        if self.parked and next(module.parameters()).dtype != self.place[1]:
            self._convert(module, torch.device("cpu"), self.place[1])

    def _convert(self, module: Any, device: torch.device, dtype: torch.dtype) -> None:
        with torch.inference_mode(next(module.parameters()).is_inference()):
            plain(module)._apply(module, lambda t: t.to(device, dtype if t.is_floating_point() else None))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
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


parts: "WeakKeyDictionary[Any, Part]" = WeakKeyDictionary()


class Network:
    @property
    def device(self) -> torch.device:
        return parts[self].place[0] if parts[self].parked else super().device  # type: ignore[misc]

    @property
    def dtype(self) -> torch.dtype:
        return parts[self].place[1] if parts[self].parked else super().dtype  # type: ignore[misc]

    def _apply(self, change: Callable[[Tensor], Tensor], *arguments: Any, **options: Any) -> Any:
        """Every `to`, `half` and `cuda` comes here. SDXL's pipelines convert their VAE twice for each picture."""
        part = parts[self]
        probe = change(torch.empty(0, device=part.place[0], dtype=part.place[1]))
        if probe.device != part.place[0] and part.parked:
            part.adapter.release()
        part.place = (probe.device, probe.dtype)
        return self if part.parked else plain(self)._apply(self, change, *arguments, **options)

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        parts[self].settle_type(self)
        return plain(self).state_dict(self, *arguments, **options)

    def load_state_dict(self, *arguments: Any, **options: Any) -> Any:
        parts[self].settle_type(self)
        return plain(self).load_state_dict(self, *arguments, **options)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy runs as diffusers made it, so it needs its weights in their place."""
        parts[self].move_in(self)
        return reduced(self)


class UNet(Network):
    def forward(
        self: Any, sample: Tensor, timestep: Any, encoder_hidden_states: Tensor, *more: Any, **options: Any
    ) -> Any:
        def work() -> Tensor:
            if more:
                raise UnsupportedError("it was given more than three arguments by position")
            return part.adapter.predict(_inputs(part, sample, timestep, encoder_hidden_states, options))

        part, scale = parts[self], (options.get("cross_attention_kwargs") or {}).get("scale", 1.0)
        if (result := part.run(self, sample, scale, work)) is None:
            return plain(self).forward(self, sample, timestep, encoder_hidden_states, *more, **options)
        return UNet2DConditionOutput(sample=result) if options.get("return_dict", True) else (result,)


def _inputs(part: Part, sample: Tensor, timestep: Any, context: Tensor, options: Mapping[str, Any]) -> UNetInputs:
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


class Vae(Network):
    def decode(self: Any, z: Tensor, return_dict: bool = True, generator: Any = None) -> Any:
        pixels = self._through_impasto(z, self.tile_latent_min_size, Adapter.decode)
        if pixels is None:
            return plain(self).decode(self, z.to(self.dtype), return_dict, generator)
        return DecoderOutput(sample=pixels) if return_dict else (pixels,)

    def encode(self: Any, x: Tensor, return_dict: bool = True) -> Any:
        moments = self._through_impasto(x, self.tile_sample_min_size, Adapter.encode)
        if moments is None:
            return plain(self).encode(self, x, return_dict)
        distribution = DiagonalGaussianDistribution(moments)
        return AutoencoderKLOutput(latent_dist=distribution) if return_dict else (distribution,)

    def _through_impasto(
        self: Any, given: Tensor, tile: int, run: Callable[[Adapter, Tensor], Tensor]
    ) -> Tensor | None:
        def work() -> Tensor:
            if self.use_tiling and max(given.shape[2:]) > tile:
                raise UnsupportedError("tiling is on")
            # A pipeline that widens its VAE takes the type from a weight, which we left as it was.
            return run(parts[self].adapter, given.to(self.dtype))

        result: Tensor | None = parts[self].run(self, given, 1.0, work)
        return result
