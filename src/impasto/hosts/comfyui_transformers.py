"""ComfyUI's transformers: checking that a module is as ComfyUI made it, and translating its calls."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from impasto.families.common.transformer import Grid, Transformer
from impasto.families.hosted import COMFYUI, HostedDenoiser
from impasto.hosts.adapter import Adapter
from impasto.hosts.layers import has_foreign_forward, require_plain
from impasto.hosts.takeover import Takeover
from impasto.hosts.tensors import UnsupportedError, host_tensors
from impasto.hosts.transformer import guidance_of, read_transformer, require_understood, take_zeros, timesteps_of
from impasto.hosts.transformer_ports import TransformerInputs
from impasto.tensors.stored import Tensors

_PACKAGES = ("comfy.", "einops.", "torch.nn.")
_OPERATIONS = ("Conv2d", "Embedding", "LayerNorm", "Linear", "RMSNorm")  # loaders such as ComfyUI-GGUF bring their own
_METHODS = ("forward_orig", "forward_core_with_concat", "patchify_and_embed", "process_img", "_forward")


class ComfyTransformerTakeover(Takeover):
    title = "transformer"
    found: HostedDenoiser

    @property
    def architecture(self) -> Transformer[Any]:
        """That of the weights that were read last."""
        return self.found.architecture

    def read(self, module: nn.Module, device: torch.device) -> Tensors:
        if (name := type(module).__name__) not in (each.host_class for each in COMFYUI.values()):
            raise UnsupportedError(
                f"the model is not SD 1, SD 2 or SDXL, nor a transformer that Impasto knows ({name})"
            )
        weights = host_tensors(module, device, self.widened, self.source)
        self.found, tensors = read_transformer(COMFYUI, module, weights)
        prefix = f"{self.found.calling.prompt_part}."
        self._prompt_weights = {name.removeprefix(prefix): t for name, t in weights.items() if name.startswith(prefix)}
        self._device = device
        self.require_stock(module)
        if not hasattr(module, "_forward") and has_foreign_forward(module):  # Impasto's own would take its place
            raise UnsupportedError("another node has replaced its forward")
        return tensors

    def require_stock(self, module: nn.Module) -> None:
        require_plain(module, _is_known, lambda layer: layer is prompt_part_of(module))
        rotary = self.architecture.rotary
        for layer in (vars(layer) for layer in module.children()):
            if "axes_dim" in layer and (tuple(layer["axes_dim"]), layer["theta"]) != (rotary.axes, rotary.theta):
                raise UnsupportedError(f"its positions are not rotated as in {self.architecture.title}")

    def run_prompt_part(self, part: nn.Module, *arguments: Any, **options: Any) -> Any:
        """The host's weights are not loaded, so the part is lent them, with their LoRAs, for this one call."""
        weights = {name: each.resident.to(self._device, self.widened) for name, each in self._prompt_weights.items()}
        return torch.func.functional_call(part, weights, arguments, options)

    def call(self, module: nn.Module, x: Tensor, times: Tensor, arguments: Mapping[str, Any]) -> Tensor:
        """The module's output. `arguments` are the rest of its forward's, by name, without the options."""
        _require_own_methods(module)
        self.adapter.place(self.architecture, x.device, x.dtype)
        return _velocity(self.adapter, self.found, module, x, times, dict(arguments))


def prompt_part_of(module: nn.Module) -> nn.Module | None:
    """The child that ComfyUI calls by itself before sampling, if this kind of model has one."""
    parts = (each.prompt_part for each in COMFYUI.values() if each.host_class == type(module).__name__)
    return getattr(module, name, None) if (name := next(parts, None)) else None


def _is_known(kind: type) -> bool:
    return kind.__module__.startswith(_PACKAGES) or kind.__name__ in _OPERATIONS


def _require_own_methods(module: nn.Module) -> None:
    """Nodes such as TeaCache and PuLID put their own code in a method's place, some only for the length of a call."""
    for name in _METHODS:
        if (method := getattr(module, name, None)) and not getattr(method, "__module__", "").startswith("comfy."):
            raise UnsupportedError(f"another node has replaced its {name}")


def _velocity(
    adapter: Adapter, found: HostedDenoiser, module: Any, x: Tensor, times: Tensor, given: dict[str, Any]
) -> Tensor:
    architecture, calling, _ = found
    take_zeros(given, calling)
    context, pooled, guidance = given.pop("context"), given.pop("y", None), guidance_of(given.pop("guidance", None), x)
    mask = given.get("attention_mask")
    if mask is not None and mask.ndim == 2 and not mask.is_floating_point() and mask.all():
        del given["attention_mask"]
    references = given.pop("ref_latents", None) or ()
    method = given.pop("ref_latents_method", None) or getattr(
        getattr(module, "params", module), "default_ref_method", ""
    )
    require_understood(given, calling.ignored)
    if references:
        way = calling.reference_methods.get(method)
        if way is None or len(references) > (way.most or len(references)):
            raise UnsupportedError(f"reference pictures are placed by the method {method!r}")
        architecture = architecture.for_variant(way.variant)
    is_packed = getattr(module, "patch_size", architecture.patch) < architecture.patch
    (tokens, grid), *others = (_packed(architecture, latent, is_packed) for latent in (x, *references))
    joined = torch.cat([each.expand(len(x), -1, -1) for each, _ in others], 1) if others else None
    grids, timesteps = (grid, *(own for _, own in others)), timesteps_of(times, calling, x)
    prediction = adapter.transform(
        TransformerInputs(architecture, grids, tokens, timesteps, context, pooled, guidance, joined)
    )
    if is_packed:
        return torch.unflatten(prediction.transpose(1, 2), 2, grid)
    cells: Tensor = architecture.unpack(prediction, *(side * architecture.patch for side in grid)).movedim(-1, 1)
    cells = cells[..., : x.shape[-2], : x.shape[-1]]
    return cells[:, :, None] if x.ndim == 5 else cells


def _packed(architecture: Transformer[Any], latent: Tensor, is_packed: bool) -> tuple[Tensor, Grid]:
    """A latent's tokens. `is_packed` says that each of its cells is one already."""
    if latent.ndim == 5 and latent.shape[2] != 1:
        raise UnsupportedError(f"the latent has {latent.shape[2]} frames")
    latent = latent[:, :, 0] if latent.ndim == 5 else latent
    height, width = latent.shape[2:]
    if is_packed:
        return latent.flatten(2).transpose(1, 2), (height, width)
    patch = architecture.patch
    if height % patch or width % patch:  # ComfyUI fills a token up from the opposite edge
        latent = nn.functional.pad(latent, (0, -width % patch, 0, -height % patch), mode="circular")
    return architecture.pack(latent.movedim(1, -1)), (latent.shape[2] // patch, latent.shape[3] // patch)
