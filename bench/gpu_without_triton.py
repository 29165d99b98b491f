"""The kernels for where Triton is missing, beside what runs there otherwise: python bench/gpu_without_triton.py

torch.compile needs Triton too, so diffusers runs uncompiled, in the faster of two memory formats. diffusers is also
timed as a CUDA graph, which leaves only the card's own time, as on a card too slow to wait for Python.
"""

import os
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from gpu_cases import CASES, Case
from gpu_models import checkpoint, diffusers_unet, diffusers_vae
from gpu_timing import burst_milliseconds
from support.internals import executor_of

from impasto.backends.cuda.backend import CudaBackend
from impasto.backends.cuda.card import find_card
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.pipeline import Pipeline
from impasto.pipeline.stages import DenoiserCall, DenoiserStage, VaeStage
from impasto.reports.op_times import repeatable_call

NAMES = ("sd15-step", "sd15-batch-1024", "sdxl-step", "vae-1024")
ROUNDS = 3
Timer = Callable[[], float]


def ours(case: Case, **card: bool) -> Timer:
    backend = CudaBackend(replace(find_card(0), hopper=False, triton=False, cudnn=False, **card))
    pipe = Pipeline(ModelOnDevice.open(Model.of(checkpoint(case.model)), DeviceOptions("cuda", "f16"), backend), None)
    cells = (case.height // 8, case.width // 8)
    stage = (
        VaeStage(ARCHITECTURES[case.model], "f16", *cells)
        if case.kind == "vae"
        else DenoiserStage(ARCHITECTURES[case.model], "f16", case.images, *cells, (DenoiserCall(77, True),))
    )

    def timer() -> float:
        with backend.active():
            milliseconds = burst_milliseconds(repeatable_call(executor_of(pipe), stage))
        assert not [note for note in backend.take_notes() if "takes over" in note]
        return milliseconds

    return timer


def peer(case: Case, layout: torch.memory_format) -> tuple[Timer, Timer]:
    """Timers for uncompiled diffusers: called plainly, and as a CUDA graph."""

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.float16, device="cuda")

    rows, cells = 2 * case.images, (case.height // 8, case.width // 8)
    if case.kind == "vae":
        call = partial(diffusers_vae().decoder.to(memory_format=layout), noise(1, 4, *cells))
    else:
        unet = diffusers_unet(case.model).to(memory_format=layout)
        unet.fuse_qkv_projections()
        added = {"text_embeds": noise(rows, 1280), "time_ids": noise(rows, 6)} if case.model == "sdxl" else None
        inputs = (noise(rows, 4, *cells), noise(1) + 500, noise(rows, 77, unet.config.cross_attention_dim))
        call = partial(unet, *inputs, added_cond_kwargs=added)
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return partial(burst_milliseconds, call), partial(burst_milliseconds, graph.replay)


def compare(name: str) -> None:
    case = CASES[name]
    timers = [ours(case), *peer(case, torch.contiguous_format), *peer(case, torch.channels_last)]
    rounds = [[timer() for timer in timers] for _ in range(1 + ROUNDS)][1:]
    own, *theirs = map(statistics.median, zip(*rounds, strict=True))
    plain, graphed = min(theirs[::2]), min(theirs[1::2])
    print(
        f"{name:16} Impasto {own:7.2f} ms; diffusers {plain:7.2f} ms: {plain / own:.2f}x; "
        f"graphed {graphed:7.2f} ms: {graphed / own:.2f}x",
        flush=True,
    )


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, float16, median of {ROUNDS} rounds")
    with tempfile.TemporaryDirectory() as home:
        os.environ["IMPASTO_HOME"] = home
        for name in NAMES:
            compare(name)
