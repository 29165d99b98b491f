"""The UNet of the original LDM code, of which ComfyUI, A1111 and Forge each have a descendant."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from impasto.families.common.validate import UnusableError
from impasto.families.sd.architecture import ARCHITECTURES, Sd1, Sd2, Sdxl, StableDiffusion
from impasto.families.sd.infer_config import infer_unet
from impasto.families.sd.key_names import unet_names
from impasto.hosts.adapter import Adapter
from impasto.hosts.additions import UNetAddition
from impasto.hosts.layers import require_plain
from impasto.hosts.takeover import Takeover
from impasto.hosts.tensors import HostTensor, UnsupportedError, check_against, host_tensors
from impasto.hosts.unet_ports import UNetInputs
from impasto.models.clip import CHUNK_LENGTH
from impasto.models.config import CLIP_L, OPENCLIP_G, UNetConfig, VaeConfig
from impasto.models.unet import unet

_LAYERS = {
    *("Conv2d", "Dropout", "GroupNorm", "GroupNorm32", "Identity", "LayerNorm", "Linear", "SiLU"),
    *("ModuleList", "Sequential", "TimestepEmbedSequential"),
    *("Downsample", "ResBlock", "Upsample"),
    *("BasicTransformerBlock", "CrossAttention", "MemoryEfficientCrossAttention", "SpatialTransformer"),
    *("FeedForward", "GEGLU"),
    "ComfyAttention",  # this layer has no weights, and only picks the kernel
}
_PATCH_OPTIONS = ("patches", "patches_replace", "block_modifiers", "block_inner_modifiers", "rope_options")

Control = Mapping[str, list[Tensor | None]]


class LdmUNetTakeover(Takeover):
    def __init__(self, adapter: Adapter) -> None:
        super().__init__(adapter)
        self._architecture = ARCHITECTURES["sd15"]

    @property
    def architecture(self) -> StableDiffusion:
        """That of the weights that were read last."""
        return self._architecture

    def read(self, module: nn.Module, device: torch.device) -> Mapping[str, HostTensor]:
        require_ldm_unet(module)
        tensors = with_graph_names(host_tensors(module, device, self.widened, self.source))
        self._architecture = architecture_of(module, tensors)
        return tensors

    def predict(
        self,
        x: Tensor,
        timesteps: Tensor,
        context: Tensor,
        y: Tensor | None,
        control: Control | None,
        dtype: torch.dtype,
        *,
        equal_halves: bool = False,
        additions: Sequence[UNetAddition] = (),
    ) -> Tensor:
        """Run the UNet on the arguments of LDM's forward. `dtype` is the type that the host would compute in."""
        self.adapter.place(self._architecture, x.device, dtype)
        residuals = _residuals(control, self._architecture.unet) if control else ()
        return self.adapter.predict(
            UNetInputs(x, timesteps, context, y, residuals=residuals, equal_halves=equal_halves, additions=additions)
        )


def require_ldm_unet(module: nn.Module) -> None:
    if not hasattr(module, "input_blocks"):
        raise UnsupportedError("the model is not SD 1, SD 2 or SDXL")
    require_plain(module, lambda kind: kind.__name__ in _LAYERS)


def require_unpatched(options: Mapping[str, Any]) -> None:
    """Refuse a job whose `options`, the host's transformer_options, patch the model."""
    for key, value in options.items():
        if callable(value) or (key in _PATCH_OPTIONS and value):
            names = [name for name in value if value[name]] if key.startswith("patches") else [key]
            if names:
                raise UnsupportedError(f"the model is patched ({', '.join(map(str, names))})")


def with_graph_names(tensors: Mapping[str, HostTensor]) -> Mapping[str, HostTensor]:
    return cast("Mapping[str, HostTensor]", unet_names(cast("Any", tensors)))


def architecture_of(module: nn.Module, tensors: Mapping[str, HostTensor]) -> StableDiffusion:
    heads = {(layer.to_q.in_features, layer.heads) for layer in cast("Any", module).modules() if hasattr(layer, "to_q")}
    sd1 = all(count == 8 for _, count in heads)
    refiner = any(t.shape[1:] == (OPENCLIP_G.width,) for name, t in tensors.items() if "attn2.to_k" in name)
    try:
        config = infer_unet(
            cast("Any", tensors), Sd1 if sd1 else Sd2, [OPENCLIP_G] if refiner else [CLIP_L, OPENCLIP_G]
        )
    except UnusableError:
        raise UnsupportedError("the UNet is of an unknown design") from None
    halves_match = all(len(level.up) == len(level.down) + 1 for level in config.levels)
    if not halves_match or not heads <= {(level.channels, level.heads) for level in config.levels}:
        raise UnsupportedError("the UNet is of an unknown design")
    check_against([unet(config, 1, 8, 8, CHUNK_LENGTH)], tensors)
    return (Sdxl if config.added_width else Sd1 if sd1 else Sd2)(VaeConfig(), config, ())


def _residuals(control: Control, config: UNetConfig) -> list[Tensor | None]:
    """The control residual of each skip connection, then the middle block's. The host's lists are left as they are.

    The host pops each list from its end, so a short one fills the deepest skips.
    """
    if any(residual is not None for residual in control.get("input", ())):
        raise UnsupportedError("a T2I adapter adds to the UNet's first half")
    skips = sum(len(level.up) for level in config.levels)
    outputs: list[Tensor | None] = [*[None] * skips, *control.get("output", ())]
    return [*outputs[-skips:], [None, *control.get("middle", ())][-1]]
