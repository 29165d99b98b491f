"""Seeded denoisers at their published sizes, as files for ComfyUI's own loader, which dynamic VRAM maps."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from impasto.families.base import DENOISER, DenoiserShape
from impasto.families.common.transformer import Transformer
from impasto.families.registry import published
from impasto.graph.weight import Weight
from impasto.tensors.stored import assumed_tensors

_CUT = {"blocks": 2, "double_blocks": 1, "single_blocks": 1}


def write_denoiser(name: str, path: Path, cut: bool) -> None:
    """A transformer that is `cut` keeps its width, and has only a block or two."""
    import torch
    from safetensors.torch import save_file

    architecture, training = published()[name]
    if isinstance(architecture, Transformer):
        shapes, dtype = _transformer_shapes(architecture, training, cut), torch.bfloat16
    else:
        shapes, dtype = _unet_shapes(architecture, name), torch.float16
    generator, weights = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(0), {}
    for key, shape in shapes.items():
        values = torch.randn(shape, generator=generator, device=generator.device)
        is_gain = key.endswith(("weight", "scale"))
        values = values * 0.2 + is_gain if values.ndim == 1 else values * values[0].numel() ** -0.5
        weights[key] = values.to("cpu", dtype)
    save_file(weights, path)


def _transformer_shapes(architecture: Any, training: Any, cut: bool) -> dict[str, tuple[int, ...]]:
    fewer = {field: count for field, count in _CUT.items() if cut and hasattr(architecture.config, field)}
    architecture = replace(architecture, config=replace(architecture.config, **fewer))
    tensors = assumed_tensors(Weight((name,), shape) for name, shape in architecture.shapes().items())
    entries = architecture.single_file(defaultdict(dict, {DENOISER: tensors}), training, gguf=False).entries
    return {entry.key: entry.shape for entry in entries}


def _unet_shapes(architecture: Any, name: str) -> dict[str, tuple[int, ...]]:
    """ComfyUI's loader takes diffusers' names, which are also Impasto's, but wants filters where the graph has none."""
    shapes = {weight.names[0]: weight.shape for weight in architecture.denoiser(DenoiserShape(1, 8, 8, 77)).weights}
    filters = ("conv_shortcut.weight", *("proj_in.weight", "proj_out.weight") * (name == "sd15"))
    return {key: (*shape, 1, 1) if key.endswith(filters) else shape for key, shape in shapes.items()}
