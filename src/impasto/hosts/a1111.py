# mypy: disable-error-code="import-not-found"
"""Runs A1111's UNet. A1111 moves its own to the CPU and calls ours for as long as the `sd_unet` option is chosen."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from modules import devices, sd_unet, shared
from torch import Tensor, nn

from impasto.hosts.layers import has_foreign_forward
from impasto.hosts.ldm import LdmStandIn
from impasto.hosts.tensors import HostTensor, UnsupportedError


class A1111StandIn(LdmStandIn):
    def start_pass(self) -> None:
        self.begin()
        if has_foreign_forward(_host_unet()):  # then `forward` may never be called
            self.decline("an extension, such as ControlNet, has replaced its forward")
            _move_in()

    def read(self, module: nn.Module, device: torch.device) -> Mapping[str, HostTensor]:
        _merge_loras(module, device)
        return super().read(module, device)

    def forward(self, x: Tensor, timesteps: Tensor, context: Tensor, *more: Any, **options: Any) -> Any:
        def work() -> Tensor:
            if shared.loaded_hypernetworks:
                raise UnsupportedError("a hypernetwork is in use")
            if _loras() and getattr(shared.opts, "lora_functional", False):
                raise UnsupportedError("LoRAs are set to use the old method")
            self.refresh(module, x.device, _loras())
            return self.predict(x, timesteps, context, more[0] if more else options.get("y"), None, devices.dtype_unet)

        module = _host_unet()
        if not self.declined:
            if (result := self.attempt(module, work)) is not None:
                return result
            _move_in()
        ours, sd_unet.current_unet = sd_unet.current_unet, None
        try:
            return type(module).forward(module, x, timesteps, context, *more, **options)
        finally:
            sd_unet.current_unet = ours


def _host_unet() -> Any:
    return shared.sd_model.model.diffusion_model


def _move_in() -> None:
    if not shared.sd_model.lowvram:  # else A1111's own hooks do it
        _host_unet().to(devices.device)


def _loaded_networks() -> list[Any]:
    """`networks` is A1111's LoRA extension, which can be turned off."""
    return list(getattr(sys.modules.get("networks"), "loaded_networks", ()))


def _loras() -> tuple[object, ...]:
    return tuple((net.name, net.te_multiplier, net.unet_multiplier, net.dyn_dim) for net in _loaded_networks())


def _merge_loras(module: nn.Module, device: torch.device) -> None:
    """A1111 merges as each layer is called, so it is asked to do that now. It knows what a layer already has."""
    merge = getattr(sys.modules.get("networks"), "network_apply_weights", None)
    loras, networks = _loras(), _loaded_networks()
    for layer in module.modules() if merge else ():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.GroupNorm | nn.LayerNorm):
            name, home = getattr(layer, "network_layer_name", None), layer.weight.device
            # torch 2.1 cannot multiply float16 matrices on the CPU, and A1111 then skips the layer.
            if getattr(layer, "network_current_names", ()) != loras and any(name in net.modules for net in networks):
                layer.to(device)
            merge(layer)  # type: ignore[misc]
            layer.to(home)
