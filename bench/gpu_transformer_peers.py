"""diffusers' transformers at their fastest: blocks under torch.compile, cuDNN's attention, and a CUDA graph."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache
from gpu_timing import burst_milliseconds
from support import full_size_transformers as full
from torch.nn.attention import SDPBackend, sdpa_kernel

MODELS = ("flux2-klein-4b", "z-image", "flux1", "qwen-image-2.1", "krea2", "flux3-klein")
ATTENTION = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
LEAST_FP8_SIDE = 2048
_SEPARATE = ("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj")


def _to_fp8(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = rows.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / 448
    return (rows / scales).to(torch.float8_e4m3fn), scales


class Fp8Linear(torch.nn.Module):
    """A linear layer with a scale for each token and each output channel."""

    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        (self.weight, self.scales), self.bias = _to_fp8(layer.weight), layer.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows, scales = _to_fp8(x.flatten(0, -2))
        product = torch._scaled_mm(
            rows, self.weight.t(), scales, self.scales.t(), self.bias, out_dtype=x.dtype, use_fast_accum=True
        )
        return product.unflatten(0, x.shape[:-1])


def compile_blocks(name: str, module: Any, *, fp8: bool = False) -> None:
    """q, k and v are fused where diffusers can. In FP8, the blocks' large layers are replaced, but for modulations."""
    if name.startswith("flux"):
        module.fuse_qkv_projections()
        for layer in [each for each in module.modules() if getattr(each, "fused_projections", False)]:
            for unused in _SEPARATE:
                setattr(layer, unused, None)
    for block in [each for each in module.modules() if type(each).__name__ in module._repeated_blocks]:
        for path in [path for path, layer in block.named_modules() if fp8 and _suits_fp8(path, layer)]:
            block.set_submodule(path, Fp8Linear(block.get_submodule(path)))
    torch._dynamo.config.fail_on_recompile_limit_hit = True  # or the block would run uncompiled
    module.compile_repeated_blocks(dynamic=False)


def _suits_fp8(path: str, layer: torch.nn.Module) -> bool:
    is_modulation = "norm" in path or "mod" in path
    return isinstance(layer, torch.nn.Linear) and min(layer.weight.shape) >= LEAST_FP8_SIDE and not is_modulation


class Peer:
    """`shared` holds weights that are on the card already. A `shallow` one serves only to compile the blocks."""

    def __init__(
        self, name: str, *, fp8: bool, shared: Mapping[str, torch.Tensor] | None = None, shallow: bool = False
    ) -> None:
        module = full.empty_transformer(name)
        for blocks in [each for each in module.modules() if shallow and isinstance(each, torch.nn.ModuleList)]:
            if type(blocks[0]).__name__ in module._repeated_blocks:
                del blocks[2:]
        full.filled(module, torch.bfloat16, held=True, shared=shared)
        inputs = full.transformer_call(name).diffusers_inputs(module)
        with torch.no_grad(), sdpa_kernel(ATTENTION, set_priority=True):
            call = _cached_step(module, inputs) if name == "qwen-image-2.1" else lambda: module(**inputs)
            compile_blocks(name, module, fp8=fp8)
            call()
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
            call()
            self.activation_bytes, self._graph = torch.cuda.max_memory_allocated() - held, torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                call()
        self._call = call  # the graph has only the addresses of what it reads

    def milliseconds(self, seconds: float) -> float:
        return burst_milliseconds(self._graph.replay, seconds)

    def shares(self, seconds: float) -> dict[str, float]:
        """The share of its kernels' time that goes to products, to attention and to all else, in a burst."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.milliseconds(seconds)
        spent: Counter[str] = Counter()
        for event in profile.profiler.kineto_results.events():
            if event.device_type() == torch.autograd.DeviceType.CUDA:
                spent[_kind(event.name().lower())] += event.duration_ns()
        return {kind: spent[kind] / spent.total() for kind in ("products", "attention", "rest")}


def _kind(kernel: str) -> str:
    if kernel.startswith("triton"):  # they are named for the ops around them
        return "rest"
    if any(word in kernel for word in ("sdpa", "flash", "fmha")):
        return "attention"
    return "products" if any(word in kernel for word in ("gemm", "nvjet", "cutlass")) else "rest"


def _cached_step(module: Any, inputs: Mapping[str, Any]) -> Callable[[], object]:
    """A step of Qwen-Image 2.1 after the first, which reads the prompt's keys and values from diffusers' cache.

    Its `forward` reads masks back to the host, so no graph can hold that. What it gives the blocks is kept instead,
    and only they and the layers at both ends are run.
    """
    cache, given = QwenImage21KVCache(len(module.transformer_blocks)), dict[str, Any]()
    module(**inputs, kv_cache=cache, kv_cache_mode="extract")
    with module.transformer_blocks[0].register_forward_pre_hook(lambda *call: given.update(call[2]), with_kwargs=True):
        module(**inputs, kv_cache=cache, kv_cache_mode="cached")
    times = torch.cat([inputs["timestep"], torch.zeros_like(inputs["timestep"])])

    def step() -> object:
        x = module.img_in(inputs["hidden_states"])
        modulation = module.modulation(time := module.time_text_embed(times, x))
        for block, own in zip(module.transformer_blocks, cache.layer_caches, strict=True):
            x = block(**given | {"hidden_states": x, "modulation": modulation, "layer_cache": own})
        return module.proj_out(module.norm_out(x, time, given["target_token_mask"]))

    return step
