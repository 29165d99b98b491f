"""Seeded LoRAs for the small transformers, as each program writes them."""

import copy
import re

import torch

from support.transformers import as_pipeline, own_names, small_pipeline

RANK = 4


def matrices(state, pattern=""):
    """The shape of each linear layer whose name has the pattern."""
    return {
        key.removesuffix(".weight"): tuple(tensor.shape)
        for key, tensor in state.items()
        if tensor.ndim == 2 and key.endswith(".weight") and re.search(pattern, key)
    }


def own_state(name):
    return own_names(name, small_pipeline(name).transformer.state_dict())


def low_rank(shapes, spell, down="lora_A.weight", up="lora_B.weight", *, alpha=None, seed=0):
    """`spell` gives the start of a layer's keys."""
    draw, tensors = torch.Generator().manual_seed(seed), {}
    for module, (rows, columns) in shapes.items():
        tensors[f"{spell(module)}.{down}"] = torch.randn(RANK, columns, generator=draw) / columns**0.5
        tensors[f"{spell(module)}.{up}"] = torch.randn(rows, RANK, generator=draw) * 0.15
        if alpha:
            tensors[f"{spell(module)}.alpha"] = torch.tensor(float(alpha))
    return tensors


def kohya(shapes, prefix="lora_unet_", **options):
    return low_rank(
        shapes, lambda module: prefix + module.replace(".", "_"), "lora_down.weight", "lora_up.weight", **options
    )


def control_lora(state):
    """As Black Forest Labs' Canny and Depth: every layer with its bias, whole gains, and a wider first layer."""
    shapes, draw = matrices(state), torch.Generator().manual_seed(1)
    shapes["img_in"] = (shapes["img_in"][0], 2 * shapes["img_in"][1])
    biases = {f"{module}.lora_B.bias": torch.randn(rows, generator=draw) / 9 for module, (rows, _) in shapes.items()}
    gains = {key: 0.5 + torch.rand(t.shape, generator=draw) for key, t in state.items() if key.endswith(".scale")}
    return low_rank(shapes, str) | biases | gains


def pipeline_copy(name, kind=None):
    """A pipeline that a LoRA may be loaded into."""
    shared = small_pipeline(name)
    own = {part: copy.deepcopy(getattr(shared, part)) for part in ("transformer", "text_encoder")}
    return as_pipeline(kind or type(shared).__name__, shared.components | own)
