"""A diffusers pipeline under impasto.accelerate, beside the compiled one. gpu.py runs it for its whole-job cases.

The pipeline has a process of its own, which starts with empty kernel caches while diffusers compiles. That process
prints the seconds until it was ready, then times a job for each line that it reads.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
from gpu_cases import CASES, STEPS
from gpu_models import NEGATIVE, PROMPT, diffusers_pipeline
from gpu_timing import burst_milliseconds

import impasto


def start(name: str) -> subprocess.Popen[str]:
    return subprocess.Popen([sys.executable, __file__, name], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def compare(
    name: str, hosted: subprocess.Popen[str], ready: str, peer: Callable[[], float], compiling: float, rounds: int
) -> None:
    """Prints the times of both pipelines' jobs.

    `ready` is the first line from `hosted`. `peer` times compiled diffusers, which took `compiling` seconds to compile.
    """

    def ours() -> float:
        print(file=hosted.stdin, flush=True)
        return float(hosted.stdout.readline() or "nan")

    if not ready:
        print(f"{name:16} impasto.accelerate failed")
        return
    found = [(peer(), ours()) for _ in range(1 + rounds)][1:]
    theirs, own = map(statistics.median, zip(*found, strict=True))
    ratios, (seconds, mebibytes) = [a / b for a, b in found], map(float, ready.split())
    print(
        f"{name:16} compiled diffusers {theirs:7.2f} ms, accelerated diffusers {own:7.2f} ms: {theirs / own:.2f}x "
        f"({min(ratios):.2f}-{max(ratios):.2f}); "
        f"ready in {seconds:.1f} s, compiled diffusers in {compiling:.0f} s; holds {mebibytes:.0f} MiB",
        flush=True,
    )


def main(name: str, empty: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    case, home = CASES[name], os.environ["IMPASTO_HOME"]
    os.environ |= {"IMPASTO_HOME": empty, "TRITON_CACHE_DIR": empty}
    pipeline = diffusers_pipeline(case.model)
    settings = {"negative_prompt": NEGATIVE, "num_inference_steps": STEPS, "guidance_scale": 7}
    job = partial(pipeline, PROMPT, width=case.width, height=case.height, **settings)

    began = time.perf_counter()
    impasto.accelerate(pipeline)
    for _ in range(2):  # the VAE enlarges the arena, so the second job captures the UNet again
        job(num_inference_steps=1)
    seconds = time.perf_counter() - began
    assert next(pipeline.unet.parameters()).is_cpu, "diffusers ran the UNet itself"
    torch.cuda.empty_cache()
    print(seconds, torch.cuda.memory_allocated() / 2**20, file=answers, flush=True)

    os.environ["IMPASTO_HOME"] = home  # where gpu.py builds the engine
    for _ in sys.stdin:
        print(burst_milliseconds(job), file=answers, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], folder)
