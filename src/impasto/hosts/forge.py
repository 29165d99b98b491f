# mypy: disable-error-code="import-not-found"
"""Runs Forge's UNet and decoder. Forge activates an `sd_unet` option but never calls it, so each pass gets a patcher.

That patcher's model is a shallow copy whose UNet has no weights. So Forge leaves the real ones on the CPU, keeps its
scaling and its other extensions' wrappers, and frees our memory when it unloads the copy.
"""

import copy
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, cast
from weakref import WeakKeyDictionary, ref

import torch
from backend import memory_management
from backend.patcher.base import ModelPatcher
from backend.patcher.lora import merge_lora_to_weight
from backend.sampling.sampling_function import sampling_prepare
from torch import Tensor, nn

from impasto.hosts.adapter import Adapter
from impasto.hosts.ldm import LdmStandIn, require_unpatched
from impasto.hosts.ldm_decoder import LdmDecoder
from impasto.hosts.tensors import Change, UnsupportedError


class _Seat(LdmStandIn):
    twins_shape: tuple[int, ...] = ()

    def has_twins(self, patcher: Any, x: Tensor, options: Any) -> bool:
        """Forge repeats the step's latent for each prompt. Comparing the halves would wait for the card."""
        direct = "model_function_wrapper" not in patcher.model_options and not patcher.object_patches
        return direct and len(options.get("cond_or_uncond", ())) == 2 and x.shape == self.twins_shape

    def look_at(self, patcher: Any, model: Any) -> None:
        require_unpatched(patcher.model_options.get("transformer_options", {}))
        if any(name.startswith("diffusion_model") for name in patcher.object_patches):
            raise UnsupportedError("an extension has replaced a part of it")
        if any(type(control).__name__ == "ControlLora" for control in patcher.list_controlnets()):
            raise UnsupportedError("a Control-LoRA borrows its weights")
        self._loras, self._backup = patcher.lora_patches, model.lora_loader.backup
        self.refresh(model.diffusion_model, patcher.load_device, list(patcher.lora_patches))

    def source(self, name: str, weight: Tensor) -> tuple[Tensor, Change | None]:
        key = f"diffusion_model.{name}"
        weight = self._backup.get(key, weight)  # it is there if Forge has merged LoRAs into `weight`
        if not (loras := [lora for lora, changed in self._loras.items() if key in changed]):
            return weight, None
        patches = [patch for lora in loras for patch in self._loras[lora][key]]
        return weight, Change(loras, lambda base: merge_lora_to_weight(patches, base, key))


class _Decoder(LdmDecoder):
    def __init__(self, adapter: Adapter, vae: Any) -> None:
        super().__init__(adapter)
        self._placeholder = ModelPatcher(ImpastoMemory(adapter, vae.device), vae.device, vae.patcher.offload_device)

    def wrapper(self, vae: Any) -> Callable[..., Any]:
        """A function, which Forge's deep copies of a patcher's options leave as it is."""

        def decode(own: Callable[[Tensor], Any], latent: Tensor) -> Any:
            make_room = partial(memory_management.load_models_gpu, [self._placeholder])
            pixels = self.decode(vae.first_stage_model, latent, vae.device, vae.vae_dtype, make_room)
            if pixels is None:
                return own(latent)
            return ((pixels.to(vae.output_device).float() + 1) / 2).clamp_(0, 1).movedim(1, -1)

        return decode


class ForgeHook:
    def __init__(self, make_adapter: Callable[[], Adapter]) -> None:
        self._make_adapter = make_adapter
        self._seats: WeakKeyDictionary[Any, _Seat] = WeakKeyDictionary()  # by model, so a dropped checkpoint is freed
        self._decoders: WeakKeyDictionary[Any, _Decoder] = WeakKeyDictionary()

    def start_pass(self, objects: Any) -> None:
        """`objects` are the forge_objects of the pass. Forge calls this twice for each."""
        patcher, model = objects.unet, objects.unet.model
        if isinstance(model.diffusion_model, _UNet):
            return
        self._take_decoder(objects)
        if model not in self._seats:
            self._seats[model] = _Seat(self._make_adapter())
        seat = self._seats[model]
        seat.begin()
        with seat.declining():
            seat.look_at(patcher, model)
        if seat.declined:
            return

        loaded = memory_management.current_loaded_models
        for index in reversed(range(len(loaded))):
            other = loaded[index].model.model
            if other is model or isinstance(getattr(other, "diffusion_model", None), _UNet):
                stays = other is not model and other.diffusion_model.serves(model)
                loaded.pop(index).model_unload(avoid_model_moving=stays)
        light = copy.copy(model)
        light._modules = {**model._modules, "diffusion_model": _UNet(seat, model, objects)}
        light.lora_loader = SimpleNamespace(refresh=lambda **_: None)  # we merge them as we pack
        objects.unet = _with_model(patcher, light)
        size = sum(weight.numel() * max(2, weight.element_size()) for weight in model.parameters())
        objects.unet.add_extra_preserved_memory_during_sampling(max(0, size - seat.adapter.held_bytes))

    def start_step(self, latent: Tensor) -> None:
        for seat in self._seats.values():
            seat.twins_shape = (2 * len(latent), *latent.shape[1:])

    def release(self) -> None:
        for seat in (*self._seats.values(), *self._decoders.values()):
            seat.adapter.release()

    def _take_decoder(self, objects: Any) -> None:
        vae = objects.vae
        if memory_management.VAE_ALWAYS_TILED or "model_vae_decode_wrapper" in vae.patcher.model_options:
            return
        if vae.first_stage_model not in self._decoders:
            self._decoders[vae.first_stage_model] = _Decoder(self._make_adapter(), vae)
        objects.vae = vae.clone()
        objects.vae.patcher.set_model_vae_decode_wrapper(self._decoders[vae.first_stage_model].wrapper(vae))


def _with_model(patcher: Any, model: Any) -> Any:
    clone = patcher.clone()
    clone.model, clone.lora_loader = model, model.lora_loader
    return clone


class ImpastoMemory(nn.Module):
    """Has no weights. Moving it off the device frees the adapter's memory."""

    def __init__(self, adapter: Adapter, device: torch.device) -> None:
        super().__init__()
        self._adapter, self._device = adapter, device

    def _apply(self, change: Callable[[Tensor], Tensor], recurse: bool = True) -> "ImpastoMemory":
        here = torch.empty(0, device=self._device)
        if change(here).device != here.device:
            self._adapter.release()
        return self


class _UNet(ImpastoMemory):
    def __init__(self, seat: _Seat, model: Any, objects: Any) -> None:
        super().__init__(seat.adapter, objects.unet.load_device)
        # In a namespace, so that torch does not take the model for a child.
        self._host = SimpleNamespace(model=model, patcher=None)
        self._seat, self._objects = seat, ref(objects)

    def serves(self, model: Any) -> bool:
        return self._host.model is model

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_host"].model.diffusion_model, name)

    def forward(self, x: Tensor, timesteps: Any = None, context: Any = None, **options: Any) -> Any:
        def work() -> Tensor:
            seat.look_at(patcher, model)  # extensions that came after ours may have added to it
            require_unpatched(passed := options.get("transformer_options", {}))
            twins = seat.has_twins(patcher, x, passed)
            return seat.predict(x, timesteps, context, options.get("y"), options.get("control"), x.dtype, twins=twins)

        seat, model, patcher = self._seat, self._host.model, cast("Any", self._objects()).unet
        if not seat.declined:
            if (result := seat.attempt(model.diffusion_model, work)) is not None:
                return result
            self._host.patcher = _with_model(patcher, model)  # Forge unloads a patcher that nobody holds
            self._host.patcher.extra_preserved_memory_during_sampling = 0
            sampling_prepare(self._host.patcher, x)
        return model.diffusion_model(x, timesteps, context=context, **options)
