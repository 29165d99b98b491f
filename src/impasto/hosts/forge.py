"""Runs the UNet and decoder of Forge and its forks. They never call an `sd_unet` option, so each pass gets a patcher.

That patcher's model is a shallow copy whose UNet has no weights. So the host leaves the real ones on the CPU, and keeps
its scaling and its other extensions' wrappers. Forge frees our memory when it unloads the copy. The forks forget the
copy with its pass, so they are given a placeholder to unload.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, cast
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from impasto.hosts.adapter import Adapter
from impasto.hosts.forks import Fork, has_lora_loader, lora_identity, lora_patches, original_weights
from impasto.hosts.ldm import LdmUNetTakeover, require_unpatched
from impasto.hosts.ldm_decoder import LdmVaeTakeover
from impasto.hosts.placeholder import Conversion, ImpastoMemory
from impasto.hosts.tensors import HostPatch, HostTensor, UnsupportedError

# What a patcher with the proxy has of its own.
_OF_THE_MODEL = {
    *("model", "lora_loader", "backup", "object_patches_backup", "size"),
    "extra_preserved_memory_during_sampling",
}


class _ForgeUNetTakeover(LdmUNetTakeover):
    doubled_shape: tuple[int, ...] = ()

    def __init__(self, adapter: Adapter, fork: Fork, patcher: Any) -> None:
        super().__init__(adapter)
        self.fork = fork
        self.placeholder = (
            None if has_lora_loader(patcher) else _placeholder(fork, adapter, patcher, patcher.load_device)
        )

    def has_equal_halves(self, patcher: Any, x: Tensor, options: Any) -> bool:
        """Whether `x` is sure to be one latent twice. Comparing its halves would wait for the card.

        Forge repeats the step's latent for each prompt.
        """
        direct = "model_function_wrapper" not in patcher.model_options and not patcher.object_patches
        return direct and len(options.get("cond_or_uncond", ())) == 2 and x.shape == self.doubled_shape

    def read_patcher(self, patcher: Any, original: Any) -> None:
        """`original` is the host's own patcher, and `patcher` the pass's, which may be a clone with the proxy."""
        require_unpatched(patcher.model_options.get("transformer_options", {}))
        replaced = any(name.startswith("diffusion_model") for name in patcher.object_patches)
        if replaced or any(getattr(patcher, name, None) for name in ("weight_wrapper_patches", "injections")):
            raise UnsupportedError("an extension has replaced a part of it")
        if any(type(control).__name__ == "ControlLora" for control in patcher.list_controlnets()):
            raise UnsupportedError("a Control-LoRA borrows its weights")
        self._patchers = patcher, original
        try:
            self.refresh(original.model.diffusion_model, patcher.load_device, lora_identity(patcher))
        finally:  # they refer to the model, which would then never be freed
            del self._patchers

    def read(self, module: nn.Module, device: torch.device) -> Mapping[str, HostTensor]:
        self._patches, self._originals = lora_patches(self._patchers[0]), original_weights(self._patchers[1])
        return super().read(module, device)

    def source(self, name: str, weight: Tensor) -> tuple[Tensor, HostPatch | None]:
        key = f"diffusion_model.{name}"
        weight, patches, merge = self._originals.get(key, weight), list(self._patches.get(key, ())), self.fork.merge
        return weight, HostPatch([*map(id, patches)], lambda base: merge(patches, base, key)) if patches else None


class _ForgeVaeTakeover(LdmVaeTakeover):
    def __init__(self, adapter: Adapter, fork: Fork, vae: Any) -> None:
        super().__init__(adapter)
        self._make_room = partial(fork.memory.load_models_gpu, [_placeholder(fork, adapter, vae.patcher, vae.device)])

    def wrapper(self, vae: Any) -> Callable[..., Any]:
        """The decode wrapper. It is a function, which Forge's deep copies of a patcher's options leave as it is."""

        def decode(original: Callable[[Tensor], Any], latent: Tensor) -> Any:
            pixels = self.decode(vae.first_stage_model, latent, vae.device, vae.vae_dtype, self._make_room)
            if pixels is None:
                return original(latent)
            return ((pixels.to(vae.output_device).float() + 1) / 2).clamp_(0, 1).movedim(1, -1)

        return decode


class ForgeHook:
    def __init__(self, fork: Fork, make_adapter: Callable[[], Adapter]) -> None:
        self._fork, self._make_adapter = fork, make_adapter
        # The keys are the host's models, so a checkpoint that it drops is freed.
        self._unet_takeovers: WeakKeyDictionary[Any, _ForgeUNetTakeover] = WeakKeyDictionary()
        self._vae_takeovers: WeakKeyDictionary[Any, _ForgeVaeTakeover] = WeakKeyDictionary()

    def start_pass(self, objects: Any) -> None:
        """Put Impasto's UNet and decoder into `objects`, the pass's forge_objects. Forge calls this twice a pass.

        If this fails, `objects` is as it was.
        """
        if not isinstance(objects.unet.model.diffusion_model, _ProxyUNet):
            objects.unet, objects.vae = self._unet(objects), self._vae(objects.vae)

    def start_step(self, latent: Tensor) -> None:
        for takeover in self._unet_takeovers.values():
            takeover.doubled_shape = (2 * len(latent), *latent.shape[1:])

    def release(self) -> None:
        for takeover in (*self._unet_takeovers.values(), *self._vae_takeovers.values()):
            takeover.adapter.release()

    def _unet(self, objects: Any) -> Any:
        patcher, model = objects.unet, objects.unet.model
        if model not in self._unet_takeovers:
            self._unet_takeovers[model] = _ForgeUNetTakeover(self._make_adapter(), self._fork, patcher)
        takeover = self._unet_takeovers[model]
        takeover.begin()
        with takeover.declining():
            takeover.read_patcher(patcher, patcher)
        if takeover.declined:
            return patcher

        if self._unload(patcher):  # that replaces some tensors, and the old ones may be the card's
            takeover.forget_weights()
        proxy = copy.copy(model)
        proxy._modules = {**model._modules, "diffusion_model": _ProxyUNet(takeover, objects)}
        clone = patcher.clone()
        clone.model = proxy
        if has_lora_loader(patcher):
            clone.lora_loader = proxy.lora_loader = SimpleNamespace(refresh=lambda **_: None)
        else:  # with no parent and no backups, unloading the clone leaves the real model alone
            clone.parent, clone.size, clone.backup, clone.object_patches_backup = None, 0, {}, {}
            clone.add_extra_model_patcher_during_sampling(takeover.placeholder)
        size = sum(weight.numel() * max(2, weight.element_size()) for weight in model.parameters())
        clone.add_extra_preserved_memory_during_sampling(max(0, size - takeover.adapter.held_bytes))
        return clone

    def _unload(self, patcher: Any) -> bool:
        """Unload the host's own UNet and the proxies of earlier passes. Returns whether the first was loaded."""
        loaded, model, found = self._fork.memory.current_loaded_models, patcher.model, False
        for index in reversed(range(len(loaded))):
            other = getattr(loaded[index].model, "model", None)
            is_proxy = isinstance(getattr(other, "diffusion_model", None), _ProxyUNet)
            if other is model or is_proxy:
                stays = is_proxy and cast("Any", other).diffusion_model.serves(model)
                loaded.pop(index).model_unload(**{"avoid_model_moving": stays} if has_lora_loader(patcher) else {})
                found |= other is model
        return found

    def _vae(self, vae: Any) -> Any:
        if self._fork.memory.VAE_ALWAYS_TILED or "model_vae_decode_wrapper" in vae.patcher.model_options:
            return vae
        if vae.first_stage_model not in self._vae_takeovers:
            self._vae_takeovers[vae.first_stage_model] = _ForgeVaeTakeover(self._make_adapter(), self._fork, vae)
        wrapper = self._vae_takeovers[vae.first_stage_model].wrapper(vae)
        if has_lora_loader(vae.patcher) and hasattr(vae, "decode_inner"):  # only Forge's own calls a wrapper
            (clone := vae.clone()).patcher.set_model_vae_decode_wrapper(wrapper)
        else:
            (clone := copy.copy(vae)).decode = partial(wrapper, vae.decode)
        return clone


def _placeholder(fork: Fork, adapter: Adapter, patcher: Any, device: torch.device) -> Any:
    memory = ImpastoMemory(on_move=partial(_release_if_leaving, adapter, device))
    return fork.patcher_class(memory, device, patcher.offload_device)


def _release_if_leaving(adapter: Adapter, device: torch.device, change: Conversion) -> None:
    """Free the adapter's memory if `change` moves tensors off the device, which is how Forge unloads a model."""
    probe = torch.empty(0, device=device)
    if change(probe).device != probe.device:
        adapter.release()


class _ProxyUNet(ImpastoMemory):
    """The weightless UNet that Forge loads and calls. It reads its attributes from the real one."""

    def __init__(self, takeover: _ForgeUNetTakeover, objects: Any) -> None:
        release = partial(_release_if_leaving, takeover.adapter, objects.unet.load_device)
        super().__init__(on_move=None if takeover.placeholder else release)
        # The namespace keeps torch from registering the model as a child.
        self._host = SimpleNamespace(model=objects.unet.model, original=objects.unet, patcher=None)
        self._takeover, self._objects = takeover, ref(objects)

    def serves(self, model: Any) -> bool:
        return self._host.model is model

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_host"].model.diffusion_model, name)

    def modules(self, *arguments: Any, **options: Any) -> Any:
        """The real layers, to which Forge Neo applies seamless tiling. A walk from the whole model does not ask."""
        return self._host.model.diffusion_model.modules(*arguments, **options)

    def load_state_dict(self, *arguments: Any, **options: Any) -> Any:
        """Forge Neo loads a refiner's weights into the UNet in the middle of a pass."""
        self._takeover.forget_weights()
        return self._host.model.diffusion_model.load_state_dict(*arguments, **options)

    def forward(self, x: Tensor, timesteps: Any = None, context: Any = None, **options: Any) -> Any:
        def work() -> Tensor:
            takeover.read_patcher(patcher, self._host.original)  # later extensions may have added to the patcher
            require_unpatched(passed := options.get("transformer_options", {}))
            equal_halves = takeover.has_equal_halves(patcher, x, passed)
            return takeover.predict(
                x, timesteps, context, options.get("y"), options.get("control"), x.dtype, equal_halves=equal_halves
            )

        takeover, model, patcher = self._takeover, self._host.model, cast("Any", self._objects()).unet
        if not takeover.declined:
            if (result := takeover.attempt(model.diffusion_model, work)) is not None:
                return result
            self._host.patcher = self._with_weights(patcher)  # Forge unloads a patcher that nobody holds
            takeover.fork.prepare(self._host.patcher, x)
        return model.diffusion_model(x, timesteps, context=context, **options)

    def _with_weights(self, patcher: Any) -> Any:
        """A clone of the pass's patcher that has the real model again."""
        clone, original = patcher.clone(), self._host.original
        for name in _OF_THE_MODEL & vars(original).keys():
            setattr(clone, name, getattr(original, name))
        clone.parent = original
        return clone
