"""Compiled diffusers for gpu.py, in a process of its own: torch.compile, channels last, q/k/v fused, graphed.

The process prints the seconds that compiling took, then times each case whose name it reads.
"""

import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import torch._inductor.config
from diffusers.models.attention_processor import Attention, FusedAttnProcessor2_0
from gpu_cases import CASES, STEPS, Case
from gpu_models import NEGATIVE, PROMPT, diffusers_controlnet, diffusers_pipeline, diffusers_unet, diffusers_vae
from gpu_timing import burst_milliseconds
from torch.utils._pytree import tree_leaves, tree_map_only


class Graphed:
    """A module's forward for one set of input shapes, compiled at its first call and captured by `capture`."""

    def __init__(self, module: Any) -> None:
        module.to(memory_format=torch.channels_last)
        self._forward = torch.compile(module.forward, fullgraph=True, dynamic=False)
        self._inputs: Any = None
        self.graph: torch.cuda.CUDAGraph | None = None
        self.activation_bytes, self.compile_seconds = 0, 0.0

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self._inputs is None:
            self._inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.cuda().clone(), (arguments, options))
        for target, source in zip(tree_leaves(self._inputs), tree_leaves((arguments, options)), strict=True):
            if isinstance(target, torch.Tensor):
                target.copy_(source)
        if self.graph is None:
            began, result = time.perf_counter(), self._run()
            self.compile_seconds = self.compile_seconds or time.perf_counter() - began
            return result
        self.graph.replay()
        return self._result

    @torch.no_grad()
    def capture(self) -> None:
        for _ in range(3):
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
            self._run()
        self.activation_bytes = torch.cuda.max_memory_allocated() - held
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self._result = self._run()

    def _run(self) -> Any:
        return self._forward(*self._inputs[0], **self._inputs[1])


class Controlled(torch.nn.Module):
    """A ControlNet and the UNet, compiled as one."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.unet, self.controlnet = diffusers_unet(name), diffusers_controlnet(name)
        self.config = self.unet.config

    def fuse_qkv_projections(self) -> None:
        self.unet.fuse_qkv_projections()
        for module in self.controlnet.modules():  # diffusers offers this only for the UNet
            if isinstance(module, Attention):
                module.fuse_projections()
                module.set_processor(FusedAttnProcessor2_0())

    def forward(self, *inputs: torch.Tensor, **options: Any) -> Any:
        down, middle = self.controlnet(*inputs, **options)
        residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        return self.unet(*inputs[:3], **residuals, **options)


def graphed(module: Any) -> Graphed:
    if hasattr(module, "fuse_qkv_projections"):
        module.fuse_qkv_projections()
    module.forward = Graphed(module)
    return module.forward


def prepare(cases: dict[str, Case]) -> tuple[list[Graphed], Callable[..., object] | None]:
    """The networks, the timed one first, and the whole job, which shares its UNet with the step of the same size."""

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.float16, device="cuda")

    first = next(iter(cases.values()))
    cells = (first.height // 8, first.width // 8)
    if any(case.kind == "job" for case in cases.values()):
        pipeline = diffusers_pipeline(first.model)
        networks = [graphed(pipeline.unet), graphed(pipeline.vae.decoder)]
        settings = {"negative_prompt": NEGATIVE, "num_inference_steps": STEPS, "guidance_scale": 7}
        job = partial(pipeline, PROMPT, width=first.width, height=first.height, **settings)
        job(num_inference_steps=1)
        return networks, job
    if first.kind == "vae":
        network = graphed(diffusers_vae().decoder)
        network(noise(1, 4, *cells))
    else:
        module, rows = (Controlled if first.kind == "control" else diffusers_unet)(first.model), 2 * first.images
        added = {"text_embeds": noise(rows, 1280), "time_ids": noise(rows, 6)} if first.model == "sdxl" else None
        inputs = (noise(rows, 4, *cells), torch.tensor(500.0), noise(rows, 77, module.config.cross_attention_dim))
        hint = [noise(1, 3, first.height, first.width)] if first.kind == "control" else []
        network = graphed(module)
        network(*inputs, *hint, added_cond_kwargs=added, return_dict=False)
    return [network], None


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    torch.set_grad_enabled(False)
    torch._inductor.config.conv_1x1_as_mm = True
    networks, job = prepare({name: CASES[name] for name in sys.argv[1:]})
    torch.cuda.empty_cache()
    print(sum(network.compile_seconds for network in networks), file=answers, flush=True)
    torch.backends.cudnn.benchmark = True
    for name in map(str.strip, sys.stdin):
        # cuDNN times its kernels only now that the card is idle. Its choices are kept per thread, hence a new one.
        with ThreadPoolExecutor(1) as thread:
            list(thread.map(Graphed.capture, [network for network in networks if network.graph is None]))
        milliseconds = burst_milliseconds(job if CASES[name].kind == "job" else networks[0].graph.replay)
        print(milliseconds, networks[0].activation_bytes, file=answers, flush=True)


if __name__ == "__main__":
    main()
