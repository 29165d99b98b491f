"""Decoding for the VAE of the original LDM code. Encoding, which is rarer, stays with the host."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from impasto.families.common.vae import infer_vae, vae_names
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.hosts.adapter import Adapter
from impasto.hosts.layers import require_plain
from impasto.hosts.takeover import Takeover
from impasto.hosts.tensors import HostTensor, UnsupportedError, check_against
from impasto.models.vae import vae_decoder

_LAYERS = {
    *("Conv2d", "Dropout", "GroupNorm", "Module", "ModuleList", "SiLU"),
    *("AttnBlock", "Decoder", "ResnetBlock", "Upsample"),
}
_OWN = ("decoder.", "post_quant_conv.")


class LdmVaeTakeover(Takeover):
    network, title = "vae", "VAE"

    def __init__(self, adapter: Adapter) -> None:
        super().__init__(adapter)
        self._architecture = ARCHITECTURES["sd15"]  # its UNet is never planned

    def read(self, module: Any, device: torch.device) -> Mapping[str, HostTensor]:
        weights = {name: weight for name, weight in module.named_parameters() if name.startswith(_OWN)}
        if not {"post_quant_conv.weight", "decoder.mid.attn_1.q.weight"} <= weights.keys():
            raise UnsupportedError("it is not of SD's design")
        if "decode" in vars(module):
            raise UnsupportedError("its decoding has been replaced")
        parts = nn.ModuleDict({"decoder": module.decoder, "post_quant_conv": module.post_quant_conv})
        require_plain(parts, lambda kind: kind.__name__ in _LAYERS)
        named: Any = vae_names(cast("Any", {name: HostTensor(weight, device) for name, weight in weights.items()}))
        self._architecture = replace(self._architecture, vae=infer_vae(named))
        check_against([vae_decoder(self._architecture.vae, 1, 1, 1)], named)
        return cast("Mapping[str, HostTensor]", named)

    def offload(self, module: nn.Module) -> None:
        """Do nothing: the host loads its VAE onto the card only when it decodes itself."""

    def decode(
        self,
        module: nn.Module,
        latent: Tensor,
        device: torch.device,
        dtype: torch.dtype,
        make_room: Callable[[int], None],
    ) -> Tensor | None:
        """Pixels in about -1..1 on the latent's device, or None if the host has to decode.

        `make_room` is called with the bytes that the host should free first.
        """

        def work() -> Tensor:
            self.refresh(module, device, None)
            if latent.ndim != 4 or latent.shape[1] != self._architecture.vae.latent_channels:
                raise UnsupportedError(f"the latent has the shape {list(latent.shape)}")
            moved = latent.to(device, dtype)
            self.adapter.place(self._architecture, moved.device, dtype)
            make_room(self.adapter.missing_bytes(*latent.shape[2:]))
            # Room was made for one picture, and an animation has hundreds.
            return torch.cat([self.adapter.decode(image).to(latent.device) for image in moved[:, None]])

        self.begin()
        return self.attempt(module, work)
