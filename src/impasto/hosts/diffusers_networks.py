"""diffusers' UNet and VAE with Impasto behind them. Each stays the object it was, and holds its weights on the CPU."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput
from torch import Tensor, nn

from impasto.families.base import Architecture
from impasto.families.sd.architecture import StableDiffusion
from impasto.hosts.adapter import Adapter
from impasto.hosts.diffusers_additions import ADDING_PROCESSORS, DiffusersAdditions
from impasto.hosts.diffusers_weights import read_weights
from impasto.hosts.subclassing import original_class, reduce_to_original
from impasto.hosts.takeover import Takeover
from impasto.hosts.tensors import HostTensor, UnsupportedError, check_against
from impasto.hosts.unet_ports import UNetInputs, sinusoids
from impasto.models.clip import CHUNK_LENGTH
from impasto.models.unet import unet


class PipelineCall(NamedTuple):
    """One call of a pipeline."""

    undisturbed: bool  # no callback or other foreign code runs, which could change a LoRA between two steps
    has_equal_halves: Callable[[], bool]


class DiffusersTakeover(Takeover):
    """Runs one network of diffusers.

    While its weights wait on the CPU, the module goes on reporting, and changing, the device and type in `placement`.
    """

    def __init__(self, adapter: Adapter, architecture: Architecture, module: Any) -> None:
        super().__init__(adapter)
        self.architecture = architecture
        self.placement: tuple[torch.device, torch.dtype] = (module.device, module.dtype)
        self.offloaded = False
        self.call: PipelineCall | None = None
        self._lora_scale = 1.0
        self.owes_cast = False  # whether a cast was put off while the weights were offloaded

    @property
    def denoiser(self) -> "DiffusersTakeover":
        """The takeover whose device, type and architecture the adapter follows."""
        return self

    def weights(
        self, module: nn.Module, device: torch.device, applied: Collection[str] = ()
    ) -> Mapping[str, HostTensor]:
        return read_weights(module, device, self.placement[1], self._lora_scale, applied)

    def offload(self, module: nn.Module) -> None:
        self.offloaded = False
        placement = self.placement
        super().offload(module)
        self.offloaded, self.placement = True, placement

    def reload(self, module: Any) -> None:
        if self.offloaded:
            self._convert(module, *self.placement)
            self.offloaded = False

    def apply_pending_dtype(self, module: Any) -> None:
        """Make the cast that was put off while the weights were offloaded, before anyone takes or replaces them."""
        if self.offloaded and self.owes_cast:
            self._convert(module, torch.device("cpu"), self.placement[1])

    def _convert(self, module: Any, device: torch.device, dtype: torch.dtype) -> None:
        """Only a cast that the user asked for is made, since some weights have other types than the module."""
        wanted, self.owes_cast = dtype if self.owes_cast else None, False
        with torch.inference_mode(next(module.parameters()).is_inference()):
            original_class(module)._apply(module, lambda t: t.to(device, wanted if t.is_floating_point() else None))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self, module: Any, given: Tensor, lora_scale: float, work: Callable[[], Tensor]) -> Tensor | None:
        """The result of `work`, or None if diffusers has to run the module, whose weights are then back in place."""

        def checked() -> Tensor:
            if torch.is_grad_enabled() and (module.training or given.requires_grad):
                raise UnsupportedError("gradients are wanted")
            device, dtype = self.denoiser.placement
            if given.device != device:
                raise UnsupportedError(f"its input is on {given.device} and the {self.denoiser.title} on {device}")
            self._lora_scale = lora_scale
            self.refresh(module, device, (lora_scale, device))
            self.adapter.place(self.denoiser.architecture, device, dtype)
            return work()

        if self.call is None:
            self.adapter.rescan_engines()
        if self.call is None or not (self.call.undisturbed or self.declined):
            self.recheck()
        result = self.attempt(module, checked)
        if result is None:
            self.reload(module)
        return result


class DiffusersUNetTakeover(DiffusersTakeover):
    architecture: StableDiffusion
    additions: DiffusersAdditions | None = None

    def read(self, module: nn.Module, device: torch.device) -> Mapping[str, HostTensor]:
        self.additions = additions = DiffusersAdditions(module)
        weights = self.weights(module, device, ADDING_PROCESSORS)
        tensors = {name: weight for name, weight in weights.items() if not additions.owns(name)}
        check_against([unet(self.architecture.unet, 1, 8, 8, CHUNK_LENGTH)], tensors)
        self._place_additions()
        return tensors

    def offload(self, module: nn.Module) -> None:
        super().offload(module)
        self._place_additions()

    def _place_additions(self) -> None:
        for part in self.additions.modules if self.additions else ():
            with torch.inference_mode(any(weight.is_inference() for weight in part.parameters())):
                part.to(*self.placement)


class DiffusersVaeTakeover(DiffusersTakeover):
    network, title = "vae", "VAE"

    def __init__(self, denoiser: DiffusersTakeover, module: Any) -> None:
        super().__init__(denoiser.adapter, denoiser.architecture, module)
        self._denoiser = denoiser

    @property
    def denoiser(self) -> DiffusersTakeover:
        return self._denoiser

    def read(self, module: nn.Module, device: torch.device) -> Mapping[str, HostTensor]:
        graphs = [self.architecture.decoder(1, 1), self.architecture.encoder(1, 1)]
        check_against(graphs, tensors := self.weights(module, device))
        return tensors


takeovers: "WeakKeyDictionary[Any, DiffusersTakeover]" = WeakKeyDictionary()


class AcceleratedModule:
    """A mixin that hides from diffusers that a module's weights are offloaded."""

    @property
    def device(self) -> torch.device:
        return takeovers[self].placement[0] if takeovers[self].offloaded else super().device  # type: ignore[misc]

    @property
    def dtype(self) -> torch.dtype:
        return takeovers[self].placement[1] if takeovers[self].offloaded else super().dtype  # type: ignore[misc]

    def _apply(self, change: Callable[[Tensor], Tensor], *arguments: Any, **options: Any) -> Any:
        """Record a `to`, `half` or `cuda`, and put it off if the weights are offloaded.

        SDXL's pipelines cast their VAE twice for each picture.
        """
        takeover = takeovers[self]
        probe = change(torch.empty(0, device=takeover.placement[0], dtype=takeover.placement[1]))
        if probe.device != takeover.placement[0] and takeover.offloaded:
            takeover.adapter.release()
            original_class(self)._apply(self, Tensor.cpu)  # an IP-Adapter's layers had stayed on the device
        casts = (
            probe.dtype != takeover.placement[1] or change(torch.empty(0, dtype=torch.float64)).dtype != torch.float64
        )
        takeover.owes_cast |= casts and takeover.offloaded
        takeover.placement = (probe.device, probe.dtype)
        return self if takeover.offloaded else original_class(self)._apply(self, change, *arguments, **options)

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        takeovers[self].apply_pending_dtype(self)
        return original_class(self).state_dict(self, *arguments, **options)

    def load_state_dict(self, *arguments: Any, **options: Any) -> Any:
        takeovers[self].apply_pending_dtype(self)
        return original_class(self).load_state_dict(self, *arguments, **options)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Reload the weights first, because a copy or a pickle is a plain diffusers module."""
        takeovers[self].reload(self)
        return reduce_to_original(self)


class AcceleratedUNet(AcceleratedModule):
    def forward(
        self: Any, sample: Tensor, timestep: Any, encoder_hidden_states: Tensor, *more: Any, **options: Any
    ) -> Any:
        def work() -> Tensor:
            if more:
                raise UnsupportedError("it was given more than three arguments by position")
            return takeover.adapter.predict(_inputs(takeover, sample, timestep, encoder_hidden_states, options))

        takeover = cast(DiffusersUNetTakeover, takeovers[self])
        scale = (options.get("cross_attention_kwargs") or {}).get("scale", 1.0)
        if (result := takeover.run(self, sample, scale, work)) is None:
            return original_class(self).forward(self, sample, timestep, encoder_hidden_states, *more, **options)
        return UNet2DConditionOutput(sample=result) if options.get("return_dict", True) else (result,)


def _inputs(
    takeover: DiffusersUNetTakeover, sample: Tensor, timestep: Any, context: Tensor, options: Mapping[str, Any]
) -> UNetInputs:
    given = {name: value for name, value in options.items() if value is not None and name != "return_dict"}
    given |= {name: True for name in given.pop("cross_attention_kwargs", ()) if name != "scale"}
    guidance, extra = given.pop("timestep_cond", None), given.pop("added_cond_kwargs", {})
    residuals = []
    if "down_block_additional_residuals" in given and "mid_block_additional_residual" in given:
        residuals = [*given.pop("down_block_additional_residuals"), given.pop("mid_block_additional_residual")]
    if given:
        raise UnsupportedError(f"it was given {', '.join(given)}")
    added, config = None, takeover.architecture.unet
    if config.added_width and extra.keys() >= {"text_embeds", "time_ids"}:
        sizes = sinusoids(extra["time_ids"], config.size_width, sample.device)
        added = torch.cat([extra["text_embeds"].float(), sizes.view(len(extra["text_embeds"]), -1)], 1)
    assert takeover.additions
    additions = takeover.additions.of_call(len(sample), extra.get("image_embeds"))
    equal_halves = bool(takeover.call and takeover.call.has_equal_halves())
    return UNetInputs(sample, timestep, context, added, guidance, residuals, equal_halves, additions)


class AcceleratedVae(AcceleratedModule):
    def decode(self: Any, z: Tensor, return_dict: bool = True, generator: Any = None) -> Any:
        pixels = self._through_impasto(z, self.tile_latent_min_size, Adapter.decode)
        if pixels is None:
            return original_class(self).decode(self, z.to(self.dtype), return_dict, generator)
        return DecoderOutput(sample=pixels) if return_dict else (pixels,)

    def encode(self: Any, x: Tensor, return_dict: bool = True) -> Any:
        moments = self._through_impasto(x, self.tile_sample_min_size, Adapter.encode)
        if moments is None:
            return original_class(self).encode(self, x, return_dict)
        distribution = DiagonalGaussianDistribution(moments)
        return AutoencoderKLOutput(latent_dist=distribution) if return_dict else (distribution,)

    def _through_impasto(
        self: Any, given: Tensor, tile: int, run: Callable[[Adapter, Tensor], Tensor]
    ) -> Tensor | None:
        def work() -> Tensor:
            if self.use_tiling and max(given.shape[2:]) > tile:
                raise UnsupportedError("tiling is on")
            # A pipeline that widens its VAE takes the type from a weight, which we left as it was.
            return run(takeovers[self].adapter, given.to(self.dtype))

        result: Tensor | None = takeovers[self].run(self, given, 1.0, work)
        return result
