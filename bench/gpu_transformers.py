"""A transformer's step at 1024x1024 beside compiled, graphed diffusers: python bench/gpu_transformers.py [MODEL...]

Both have the same seeded bfloat16 weights and inputs. They run one at a time, in interleaved rounds. A table then gives
the time that each kind of op takes within Impasto's step.
"""

import gc
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import torch
from gpu_timing import burst_milliseconds
from support import full_size_transformers as full
from torch.nn.attention import SDPBackend, sdpa_kernel

from impasto.backends.cuda import dispatch
from impasto.engines.timings import TimingCache
from impasto.engines.tuned_kernels import KernelChoices
from impasto.engines.tuning import tune
from impasto.families.base import DENOISER
from impasto.graph.signature import signature
from impasto.pipeline.denoiser import Denoiser, Evaluation, Prompts
from impasto.pipeline.devices import open_backend
from impasto.pipeline.stages import DenoiserCall, DenoiserStage
from impasto.runtime.executor import Executor
from impasto.runtime.planner import Planner

ROUNDS = 5
SECONDS = 0.5  # of a burst: the power limit makes the clock swing over several steps
MOST_STEPS = 256  # in one burst


def compiled_diffusers(name: str) -> tuple[Callable[[], None], int]:
    """One call as a CUDA graph, with its blocks compiled and cuDNN's attention, and the bytes of its activations."""
    module = full.filled(full.empty_transformer(name), torch.bfloat16, held=True)
    inputs = full.transformer_call(name).diffusers_inputs(module)
    if name == "flux1":  # klein's single blocks come fused, and diffusers has no such method for Z-Image
        module.fuse_qkv_projections()
        for layer in (each for each in module.modules() if getattr(each, "fused_projections", False)):
            for unused in ("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj"):
                setattr(layer, unused, None)
    module.compile_repeated_blocks(dynamic=False)
    with torch.no_grad(), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for _ in range(3):
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
            module(**inputs)
        activation_bytes, graph = torch.cuda.max_memory_allocated() - held, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            module(**inputs)
    graph.reads = module, inputs  # it has only their addresses
    return graph.replay, activation_bytes


class Steps:
    """Impasto's steps as a sampler takes them, with the default kernels and with tuned ones."""

    def __init__(self, name: str) -> None:
        self.backend, self._call = open_backend(full.DEVICE), full.transformer_call(name)
        self._executor = Executor(Planner(self.backend), {DENOISER: full.transformer_tensors(name)})
        self.default = self._stage(KernelChoices())
        with self.backend.active():
            ops = self._executor.plan(self.default).ops
            self.tuned = self._stage(tune(self.backend, ops, "bf16", TimingCache(self.backend.fingerprint, "bf16")))
            self._executor.prepare([self.default, self.tuned])
        self.arena_bytes = self._executor.arena_bytes([self.tuned])

    def milliseconds(self, stage: DenoiserStage) -> float:
        with self.backend.active():
            return burst_milliseconds(self._step(stage), SECONDS)

    def print_ops(self, stage: DenoiserStage) -> None:
        """Events between the ops keep them from overlapping, so the sum is a little more than a step."""
        planned, program = self._executor[stage]
        calls, launches = planned.plan.routines[planned.main].calls, []
        events = [torch.cuda.Event(enable_timing=True) for _ in range(len(calls) + 1)]
        with self.backend.active():
            for call, site in zip(calls, program.sites(planned.main), strict=True):
                kernels = {each.name: each for each in dispatch.candidates(call.op, "bf16", self.backend.card)}
                launches.append(list(kernels[call.kernel].launches(site)))
            step = self._step(stage)
            for steps in (1, 8):  # the first time prepares the launches; then the host gets ahead of a warm card
                for _ in range(steps):
                    step()
                events[0].record()
                for own, event in zip(launches, events[1:], strict=True):
                    for launch in own:
                        launch()
                    event.record()
            torch.cuda.synchronize()
        spent = defaultdict(list)
        for call, (start, end) in zip(calls, pairwise(events), strict=True):
            spent[signature(call.op), call.kernel, call.op.flops].append(start.elapsed_time(end))
        print("      ms  count  TFLOP/s")
        for (key, kernel, flops), each in sorted(spent.items(), key=lambda pair: -sum(pair[1])):
            rate = f"{flops / statistics.mean(each) / 1e9:.0f}" if flops else ""
            print(f"  {sum(each):6.2f} {len(each):6} {rate:>8}  {key.family} {key.size}: {kernel}")

    def _stage(self, choices: KernelChoices) -> DenoiserStage:
        call = DenoiserCall(len(self._call.conditioning()["context"]), False, choices)
        return DenoiserStage(self._call.architecture, "bf16", 1, *self._call.latent.shape[1:3], (call,))

    def _step(self, stage: DenoiserStage) -> Callable[[], object]:
        prompts, timestep = Prompts((1.0,), [[[self._call.conditioning()]]]), self._call.timestep
        evaluations = [Evaluation(0, timestep)] * MOST_STEPS
        denoise = Denoiser(self.backend, stage, self._executor[stage], prompts, evaluations, "flow")
        latent = self.backend.upload(self._call.latent)
        return lambda: denoise(latent, timestep / 1000)


def compare(name: str) -> None:
    ours = Steps(name)
    replay, activation_bytes = compiled_diffusers(name)
    timers = {
        "peer": lambda: burst_milliseconds(replay, SECONDS),
        "tuned": lambda: ours.milliseconds(ours.tuned),
        "default": lambda: ours.milliseconds(ours.default),
    }
    rounds = [{who: timer() for who, timer in timers.items()} for _ in range(1 + ROUNDS)][1:]
    ms = {who: statistics.median(found[who] for found in rounds) for who in timers}
    ratios = [found["peer"] / found["tuned"] for found in rounds]
    print(
        f"{name:15} compiled diffusers {ms['peer']:6.1f} ms, Impasto {ms['tuned']:6.1f} ms: "
        f"{ms['peer'] / ms['tuned']:.3f}x ({min(ratios):.2f}-{max(ratios):.2f}); no engine {ms['default']:.1f} ms; "
        f"arena {ours.arena_bytes / 2**20:.0f} MiB, compiled diffusers' activations {activation_bytes / 2**20:.0f}",
        *ours.backend.take_notes(),
    )
    ours.print_ops(ours.tuned)


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bfloat16, median of {ROUNDS} rounds")
    for name in sys.argv[1:] or full.MODELS:
        compare(name)
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["IMPASTO_HOME"] = home
        main()
