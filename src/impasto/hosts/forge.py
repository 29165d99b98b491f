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
from torch import Tensor

from impasto.hosts.adapter import Adapter
from impasto.hosts.ldm import LdmUNetTakeover, require_unpatched
from impasto.hosts.ldm_decoder import LdmVaeTakeover
from impasto.hosts.placeholder import Conversion, ImpastoMemory
from impasto.hosts.tensors import HostPatch, UnsupportedError


class _ForgeUNetTakeover(LdmUNetTakeover):
    doubled_shape: tuple[int, ...] = ()

    def has_equal_halves(self, patcher: Any, x: Tensor, options: Any) -> bool:
        """Whether `x` is sure to be one latent twice. Comparing its halves would wait for the card.

        Forge repeats the step's latent for each prompt.
        """
        direct = "model_function_wrapper" not in patcher.model_options and not patcher.object_patches
        return direct and len(options.get("cond_or_uncond", ())) == 2 and x.shape == self.doubled_shape

    def read_patcher(self, patcher: Any, model: Any) -> None:
        require_unpatched(patcher.model_options.get("transformer_options", {}))
        if any(name.startswith("diffusion_model") for name in patcher.object_patches):
            raise UnsupportedError("an extension has replaced a part of it")
        if any(type(control).__name__ == "ControlLora" for control in patcher.list_controlnets()):
            raise UnsupportedError("a Control-LoRA borrows its weights")
        self._loras, self._backup = patcher.lora_patches, model.lora_loader.backup
        self.refresh(model.diffusion_model, patcher.load_device, list(patcher.lora_patches))

    def source(self, name: str, weight: Tensor) -> tuple[Tensor, HostPatch | None]:
        key = f"diffusion_model.{name}"
        weight = self._backup.get(key, weight)  # a backup means that Forge has merged LoRAs into `weight`
        if not (loras := [lora for lora, changed in self._loras.items() if key in changed]):
            return weight, None
        patches = [patch for lora in loras for patch in self._loras[lora][key]]
        return weight, HostPatch(loras, lambda base: merge_lora_to_weight(patches, base, key))


class _ForgeVaeTakeover(LdmVaeTakeover):
    def __init__(self, adapter: Adapter, vae: Any) -> None:
        super().__init__(adapter)
        memory = ImpastoMemory(on_move=partial(_release_if_leaving, adapter, vae.device))
        self._placeholder = ModelPatcher(memory, vae.device, vae.patcher.offload_device)

    def wrapper(self, vae: Any) -> Callable[..., Any]:
        """The decode wrapper. It is a function, which Forge's deep copies of a patcher's options leave as it is."""

        def decode(original: Callable[[Tensor], Any], latent: Tensor) -> Any:
            make_room = partial(memory_management.load_models_gpu, [self._placeholder])
            pixels = self.decode(vae.first_stage_model, latent, vae.device, vae.vae_dtype, make_room)
            if pixels is None:
                return original(latent)
            return ((pixels.to(vae.output_device).float() + 1) / 2).clamp_(0, 1).movedim(1, -1)

        return decode


class ForgeHook:
    def __init__(self, make_adapter: Callable[[], Adapter]) -> None:
        self._make_adapter = make_adapter
        # The keys are the host's models, so a checkpoint that it drops is freed.
        self._unet_takeovers: WeakKeyDictionary[Any, _ForgeUNetTakeover] = WeakKeyDictionary()
        self._vae_takeovers: WeakKeyDictionary[Any, _ForgeVaeTakeover] = WeakKeyDictionary()

    def start_pass(self, objects: Any) -> None:
        """Put Impasto's UNet and decoder into `objects`, the pass's forge_objects. Forge calls this twice a pass."""
        patcher, model = objects.unet, objects.unet.model
        if isinstance(model.diffusion_model, _ProxyUNet):
            return
        self._take_over_vae(objects)
        if model not in self._unet_takeovers:
            self._unet_takeovers[model] = _ForgeUNetTakeover(self._make_adapter())
        takeover = self._unet_takeovers[model]
        takeover.begin()
        with takeover.declining():
            takeover.read_patcher(patcher, model)
        if takeover.declined:
            return

        loaded = memory_management.current_loaded_models
        for index in reversed(range(len(loaded))):
            other = loaded[index].model.model
            if other is model or isinstance(getattr(other, "diffusion_model", None), _ProxyUNet):
                stays = other is not model and other.diffusion_model.serves(model)
                loaded.pop(index).model_unload(avoid_model_moving=stays)
        proxy = copy.copy(model)
        proxy._modules = {**model._modules, "diffusion_model": _ProxyUNet(takeover, model, objects)}
        proxy.lora_loader = SimpleNamespace(refresh=lambda **_: None)  # LoRAs are merged as weights are packed
        objects.unet = _with_model(patcher, proxy)
        size = sum(weight.numel() * max(2, weight.element_size()) for weight in model.parameters())
        objects.unet.add_extra_preserved_memory_during_sampling(max(0, size - takeover.adapter.held_bytes))

    def start_step(self, latent: Tensor) -> None:
        for takeover in self._unet_takeovers.values():
            takeover.doubled_shape = (2 * len(latent), *latent.shape[1:])

    def release(self) -> None:
        for takeover in (*self._unet_takeovers.values(), *self._vae_takeovers.values()):
            takeover.adapter.release()

    def _take_over_vae(self, objects: Any) -> None:
        vae = objects.vae
        if memory_management.VAE_ALWAYS_TILED or "model_vae_decode_wrapper" in vae.patcher.model_options:
            return
        if vae.first_stage_model not in self._vae_takeovers:
            self._vae_takeovers[vae.first_stage_model] = _ForgeVaeTakeover(self._make_adapter(), vae)
        objects.vae = vae.clone()
        objects.vae.patcher.set_model_vae_decode_wrapper(self._vae_takeovers[vae.first_stage_model].wrapper(vae))


def _with_model(patcher: Any, model: Any) -> Any:
    clone = patcher.clone()
    clone.model, clone.lora_loader = model, model.lora_loader
    return clone


def _release_if_leaving(adapter: Adapter, device: torch.device, change: Conversion) -> None:
    """Free the adapter's memory if `change` moves tensors off the device, which is how Forge unloads a model."""
    probe = torch.empty(0, device=device)
    if change(probe).device != probe.device:
        adapter.release()


class _ProxyUNet(ImpastoMemory):
    """The weightless UNet that Forge loads and calls. It reads its attributes from the real one."""

    def __init__(self, takeover: _ForgeUNetTakeover, model: Any, objects: Any) -> None:
        super().__init__(on_move=partial(_release_if_leaving, takeover.adapter, objects.unet.load_device))
        # The namespace keeps torch from registering the model as a child.
        self._host = SimpleNamespace(model=model, patcher=None)
        self._takeover, self._objects = takeover, ref(objects)

    def serves(self, model: Any) -> bool:
        return self._host.model is model

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_host"].model.diffusion_model, name)

    def forward(self, x: Tensor, timesteps: Any = None, context: Any = None, **options: Any) -> Any:
        def work() -> Tensor:
            takeover.read_patcher(patcher, model)  # extensions that came after ours may have added to the patcher
            require_unpatched(passed := options.get("transformer_options", {}))
            equal_halves = takeover.has_equal_halves(patcher, x, passed)
            return takeover.predict(
                x, timesteps, context, options.get("y"), options.get("control"), x.dtype, equal_halves=equal_halves
            )

        takeover, model, patcher = self._takeover, self._host.model, cast("Any", self._objects()).unet
        if not takeover.declined:
            if (result := takeover.attempt(model.diffusion_model, work)) is not None:
                return result
            self._host.patcher = _with_model(patcher, model)  # Forge unloads a patcher that nobody holds
            self._host.patcher.extra_preserved_memory_during_sampling = 0
            sampling_prepare(self._host.patcher, x)
        return model.diffusion_model(x, timesteps, context=context, **options)
