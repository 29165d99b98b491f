"""diffusers' denoisers under its group offloading, for gpu_streaming.py. All weights are pinned and prefetched."""

import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from gpu_models import diffusers_unet
from support import full_size_transformers as full
from torch.nn.attention import SDPBackend, sdpa_kernel

KINDS = {"leaf_level": {}, "block_level": {"num_blocks_per_group": 1}}


def offloaded_calls(model: str) -> Iterator[tuple[str, Callable[[], None]]]:
    """For each kind of offloading, a step at 1024x1024. It has run twice, since the first run records the order."""
    for kind, options in KINDS.items():
        module, inputs = _denoiser(model)
        streams = {"use_stream": True, "non_blocking": True, "record_stream": True}
        module.enable_group_offload(torch.device("cuda"), offload_type=kind, **streams, **options)
        call = partial(_call, module, inputs)
        for _ in range(2):
            call()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        yield kind, call
        del module, call
        gc.collect()


def _denoiser(model: str) -> tuple[Any, dict[str, Any]]:
    if model in full.MODELS:
        module = full.filled(full.empty_transformer(model), torch.bfloat16, held=True)
        return module, full.transformer_call(model).diffusers_inputs(module)
    noise = partial(torch.randn, dtype=torch.float16, device="cuda")
    inputs = {"sample": noise(2, 4, 128, 128), "timestep": 500.0, "encoder_hidden_states": noise(2, 77, 2048)}
    return diffusers_unet(model), inputs | {
        "added_cond_kwargs": {"text_embeds": noise(2, 1280), "time_ids": noise(2, 6)}
    }


@torch.no_grad()
def _call(module: Any, inputs: dict[str, Any]) -> None:
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], set_priority=True):
        module(**inputs)
