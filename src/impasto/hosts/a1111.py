# mypy: disable-error-code="import-not-found"
"""Runs A1111's UNet. A1111 moves its own to the CPU and calls ours for as long as the `sd_unet` option is chosen."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import ref

import torch
from modules import devices, extensions, lowvram, script_callbacks, sd_hijack_unet, sd_unet, shared
from torch import Tensor, nn

from impasto.hosts.adapter import Adapter
from impasto.hosts.layers import has_foreign_forward
from impasto.hosts.ldm import LdmUNetTakeover
from impasto.hosts.tensors import HostTensor, UnsupportedError

_HYPERTILE = "__webui_hypertile_params"


class A1111Hook:
    """Keeps a takeover for the loaded checkpoint. A1111 switches between cached ones without telling the option."""

    def __init__(self, make_adapter: Callable[[], Adapter]) -> None:
        self._make_adapter = make_adapter
        self._takeover: _A1111Takeover | None = None

    def takeover(self) -> "_A1111Takeover":
        if self._takeover is None or self._takeover.model is not shared.sd_model:
            self.release()
            self._takeover = _A1111Takeover(self._make_adapter(), shared.sd_model)
        return self._takeover

    def release(self) -> None:
        if self._takeover:
            self._takeover.close()
        self._takeover = None


class _A1111Takeover(LdmUNetTakeover):
    def __init__(self, adapter: Adapter, model: Any) -> None:
        super().__init__(adapter)
        self.model, self._module = model, model.model.diffusion_model
        # These become weak references to the running job and pass, once a step has run.
        self._job: Callable[[], object] = lambda: None
        self._pass: Callable[[], object] = lambda: None
        self._doubled_shape: tuple[int, ...] | None = None
        self._module._apply = self._intercept_move

    def close(self) -> None:
        """Free Impasto's memory and give the module back to A1111."""
        self.adapter.release()
        del self._module._apply
        if self.model is shared.sd_model:
            self._reload()

    def start_step(self, step: Any) -> None:
        """Notice a new job or pass by its denoiser, because jobs that extensions start often run no scripts."""
        denoiser, self._doubled_shape = step.denoiser, _doubled_shape(step)
        if self._job() is not denoiser.p:
            self.begin()
        elif self._pass() is not denoiser:
            self.recheck()
            self.adapter.begin()
        self._job, self._pass = ref(denoiser.p), ref(denoiser)
        if not self.declined:
            with self.declining():
                _require_option_is_used(self._module)

    def forward(self, x: Tensor, timesteps: Tensor, context: Tensor, *more: Any, **options: Any) -> Any:
        def work() -> Tensor:
            if torch.is_grad_enabled():  # gradients are never on while sampling
                raise UnsupportedError("training needs gradients")
            if _extensions_act_between_steps():
                self.recheck()
            if not self._checked:
                _require_unpatched(module)
            self.refresh(module, x.device, _lora_settings())
            self._require_even_sides(x)
            y = more[0] if more else options.get("y")
            equal_halves = self._doubled_shape == (len(x), *x.shape[2:])
            return self.predict(x, timesteps, context, y, None, devices.dtype_unet, equal_halves=equal_halves)

        module = self._module
        if (result := self.attempt(module, work)) is not None:
            return result
        option, sd_unet.current_unet = sd_unet.current_unet, None
        try:
            return type(module).forward(module, x, timesteps, context, *more, **options)
        finally:
            sd_unet.current_unet = option

    def read(self, module: nn.Module, device: torch.device) -> Mapping[str, HostTensor]:
        _merge_loras(module, device)
        with _without_hypertile(module):
            return super().read(module, device)

    def decline(self, reason: str) -> None:
        super().decline(reason)
        self._reload()

    def offload(self, module: nn.Module) -> None:
        type(self._module)._apply(module, Tensor.cpu)

    def _reload(self) -> None:
        """Move the host's weights back to where A1111 believes them to be."""
        if shared.cmd_opts.lowvram:  # A1111's hooks fetch the other parts
            for name, part in self._module.named_children():
                if name in ("label_emb", "out"):
                    part.to(devices.device)
        elif not self.model.lowvram or lowvram.module_in_gpu is self.model.model:
            self._module.to(devices.device)

    def _intercept_move(self, change: Callable[[Tensor], Tensor], *more: Any, **options: Any) -> Any:
        """Replaces the module's `_apply`, since A1111 moves the whole model, at every job with --medvram.

        A move onto the card is skipped while Impasto runs the UNet. A move off it frees Impasto's memory.
        """
        here, there = torch.empty(0, device="cpu"), torch.empty(0, device=devices.device)
        arrived = change(here)
        if not self.declined and here.device != arrived.device == there.device and arrived.dtype == here.dtype:
            return self._module
        if change(there).device != there.device:
            self.adapter.release()
        return type(self._module)._apply(self._module, change, *more, **options)

    def _require_even_sides(self, latent: Tensor) -> None:
        """Refuse a size that gives a skip connection an odd side.

        A1111 then crops after the upsampler's filter, and other programs before it, which gives another picture.
        """
        cells = 2 ** (len(self.architecture.unet.levels) - 1)
        if any(side % cells for side in latent.shape[2:]):
            step = cells * self.architecture.vae.scale
            raise UnsupportedError(f"a side is not a multiple of {step}, and A1111 has its own way with such edges")


def _require_option_is_used(module: nn.Module) -> None:
    """Refuse a module that A1111 would run without calling the option, though it has moved the weights off the card."""
    if not hasattr(module, "input_blocks"):
        raise UnsupportedError("the model is not SD 1, SD 2 or SDXL")
    if has_foreign_forward(module):
        raise UnsupportedError("an extension, such as ControlNet, has replaced its forward")
    _require_stock_class(type(module))


def _require_unpatched(module: nn.Module) -> None:
    """Refuse the changes by A1111 and its extensions that `require_ldm_unet` cannot see in the layers."""
    if shared.cmd_opts.lowvram:
        raise UnsupportedError("--lowvram keeps most of it off the card")
    if shared.loaded_hypernetworks:
        raise UnsupportedError("a hypernetwork is in use")
    if _lora_settings() and getattr(shared.opts, "lora_functional", False):
        raise UnsupportedError("LoRAs are set to use the old method")
    if "cat" in vars(sd_hijack_unet.th):  # FreeU's patch is there even while it is off
        freeu = getattr(sys.modules.get("lib_free_u.global_state"), "instance", None)
        if getattr(freeu, "enable", True):
            raise UnsupportedError("an extension, such as FreeU, changes its skip connections")
    layers = list(module.modules())
    if any(vars(layer)[_HYPERTILE].enabled for layer in layers if _HYPERTILE in vars(layer)):
        raise UnsupportedError("Hypertile is on")
    if any(type(layer).__name__ == "ToMeBlock" for layer in layers):
        raise UnsupportedError("token merging is on")
    for kind in dict.fromkeys(map(type, layers)):
        _require_stock_class(kind)


def _require_stock_class(kind: Any) -> None:
    """Refuse a layer class whose `forward` is an extension's.

    A1111 patches these classes itself, for LoRAs and attention kernels, so what counts is whose code it is.
    """
    file = getattr(getattr(kind.forward, "__code__", None), "co_filename", "")
    for extension in extensions.active():
        if not extension.is_builtin and file.startswith(extension.path) and Path(file).is_relative_to(extension.path):
            raise UnsupportedError(f"the extension {extension.name} has replaced {kind.__name__}.forward")


def _doubled_shape(step: Any) -> tuple[int, ...] | None:
    """The rows and sides of the step's one call, if that is sure to be one latent twice.

    Comparing the halves would wait for the card.
    """
    prompts, negatives = step.text_cond.shape, step.text_uncond.shape
    at_once = prompts == negatives and len(step.x) == 2 * prompts[0] and shared.opts.batch_cond_uncond
    return (len(step.x), *step.x.shape[2:]) if at_once and not _extensions_act_between_steps() else None


def _extensions_act_between_steps() -> bool:
    """Whether an extension, such as PAG, has a step callback beside ours. It may then hook a layer at any call."""
    callbacks = script_callbacks.callback_map
    return len(callbacks["callbacks_cfg_denoiser"]) + len(callbacks["callbacks_cfg_denoised"]) > 1


@contextmanager
def _without_hypertile(module: nn.Module) -> Iterator[None]:
    """Take Hypertile's wrappers off for a while. They stay after it is turned off, and only call what they wrap."""
    wrappers = {
        layer: layer.forward
        for layer in module.modules()
        if _HYPERTILE in vars(layer) and getattr(layer.forward, "__wrapped__", None) is vars(layer)[_HYPERTILE].forward
    }
    try:
        for layer in wrappers:
            vars(layer)["forward"] = vars(layer)[_HYPERTILE].forward
        yield
    finally:
        for layer, wrapper in wrappers.items():
            vars(layer)["forward"] = wrapper


def _loaded_networks() -> list[Any]:
    """The active LoRAs. They are in `networks`, A1111's LoRA extension, which can be turned off."""
    return list(getattr(sys.modules.get("networks"), "loaded_networks", ()))


def _lora_settings() -> tuple[object, ...]:
    return tuple((net.name, net.te_multiplier, net.unet_multiplier, net.dyn_dim) for net in _loaded_networks())


def _merge_loras(module: nn.Module, device: torch.device) -> None:
    """Have A1111 merge its LoRAs now, and not as each layer is called. It knows what a layer already has."""
    merge = getattr(sys.modules.get("networks"), "network_apply_weights", None)
    loras, networks = _lora_settings(), _loaded_networks()
    for layer in module.modules() if merge else ():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.GroupNorm | nn.LayerNorm):
            name, home = getattr(layer, "network_layer_name", None), layer.weight.device
            # torch 2.1 cannot multiply float16 matrices on the CPU, and A1111 then skips the layer.
            if getattr(layer, "network_current_names", ()) != loras and any(name in net.modules for net in networks):
                layer.to(device)
            merge(layer)  # type: ignore[misc]
            layer.to(home)
