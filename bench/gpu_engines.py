"""What engines cost and gain on a card, from empty caches: python bench/gpu_engines.py"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from gpu_models import PROMPT, diffusers_pipeline
from gpu_timing import burst_milliseconds, yes_or_no
from support.internals import bound_stages, executor_of, setup_of

import impasto
from impasto.backends.cuda.backend import CudaBackend
from impasto.backends.cuda.program import CudaProgram
from impasto.engines.choose_engine import Shape, choose
from impasto.engines.store import EngineStore
from impasto.engines.tuned_kernels import KernelChoices
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.pipeline.stages import DenoiserCall, DenoiserStage
from impasto.reports.op_times import repeatable_call
from impasto.runtime.stage import PartId, RoutineId

PROFILES = [
    f"name={name},size={size},batch=1:1:4" for name, size in (("base", "512:512:768"), ("hires", "512:1024:1024"))
]
FIRST_IMAGE = """
import sys, time, torch, triton, impasto
load, start = impasto.Pipeline.load, time.perf_counter()
load(sys.argv[1], device="cuda").generate("a lighthouse", strict=True)
print(time.perf_counter() - start)
"""


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def report(what: str, value: float, unit: str) -> None:
    print(f"{what}: {value:.3g} {unit}", flush=True)


def building(first: Path, second: Path) -> None:
    def build(model: Path, profile: str) -> float:
        command = [sys.executable, "-m", "impasto", "build", str(model), "--profile", profile, "--device", "cuda"]
        return seconds(partial(subprocess.run, command, check=True, capture_output=True))

    report("First profile, the whole command", build(first, PROFILES[0]), "s")
    report("A further profile, the whole command", build(first, PROFILES[1]), "s")
    stamps = {engine.path: engine.path.stat().st_mtime_ns for engine in EngineStore().scan()[0]}
    idle = build(second, PROFILES[0])
    unchanged = stamps == {engine.path: engine.path.stat().st_mtime_ns for engine in EngineStore().scan()[0]}
    print(f"A further checkpoint builds nothing: {yes_or_no(unchanged)} ({idle:.1f} s to start and say so)")
    report("Largest engine file", max(path.stat().st_size for path in stamps) / 1e6, "MB")
    taken = subprocess.run([sys.executable, "-c", FIRST_IMAGE, str(first)], check=True, stdout=subprocess.PIPE).stdout
    report("A new process's first image, after imports", float(taken), "s")


def new_sizes(pipe: impasto.Pipeline) -> None:
    added = []
    for width, height in ((640, 640), (520, 712), (768, 512), (896, 1024)):
        job = partial(pipe.generate, PROMPT, width=width, height=height, steps=2, strict=True)
        added.append(seconds(job) - seconds(job))
    report(f"A new size adds, the worst of {', '.join(f'{value:.2f}' for value in added)}", max(added), "s")


def switching(pipe: impasto.Pipeline, folders: list[Path]) -> None:
    buffer = bytearray(64 << 20)

    def read(folder: Path) -> None:
        for path in folder.glob("*/*.safetensors"):
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    rounds = [(seconds(partial(read, folder)), seconds(partial(pipe.switch, folder))) for folder in folders * 3]
    reading, switch = map(statistics.median, zip(*rounds, strict=True))
    report(f"Switching checkpoint, {switch:.2f} s, against reading it from the page cache", switch / reading, "x")


def hires(pipe: impasto.Pipeline, peer: Callable[[], object]) -> None:
    job = partial(pipe.generate, PROMPT, batch_size=4, hires_scale=2, strict=True)
    marks: dict[str, float] = {}
    run, bind = CudaProgram.run, CudaBackend.bind

    def on_event(event: object) -> None:
        if isinstance(event, impasto.Progress) and event.task == "Sampling 512x512" and event.done == event.total:
            torch.cuda.synchronize()
            marks["ended"] = time.perf_counter()

    def marking(name: str, method: Callable[..., object], only: str = "") -> Callable[..., object]:
        def marked(self: object, first: object, *rest: object) -> object:
            if "ended" in marks and only in ("", first):
                marks.setdefault(name, time.perf_counter())
            return method(self, first, *rest)

        return marked

    gaps, bound = [], False
    with (
        mock.patch.object(CudaProgram, "run", marking("began", run, RoutineId(PartId("unet")))),
        mock.patch.object(CudaBackend, "bind", marking("bound", bind)),
    ):
        for _ in range(3):
            marks.clear()
            engines = [each.engine for each in job(steps=2, on_event=on_event).passes]
            gaps.append(1e3 * (marks["began"] - marks["ended"]))
            bound |= "bound" in marks
    print(f"Hires ran on {engines}, binding nothing in between: {yes_or_no(not bound)}")
    report("From pass one's last step to pass two's first", statistics.median(gaps), "ms")
    plans = [executor_of(pipe).arena_bytes([stage]) for stage in bound_stages(pipe)]
    arena = setup_of(pipe).backend.arena_bytes
    print(f"The arena, {arena / 2**20:.0f} MiB, is the largest plan's: {yes_or_no(arena == max(plans))}")
    peer()
    theirs, mine = map(statistics.median, zip(*((seconds(peer), seconds(job)) for _ in range(2)), strict=True))
    print(f"Four images, 20 + 20 steps: eager diffusers {theirs:.2f} s, Impasto {mine:.2f} s: {theirs / mine:.2f}x")


def diffusers_hires(pipeline: object) -> Callable[[], object]:
    from diffusers import StableDiffusionImg2ImgPipeline

    pipeline.unet.to(memory_format=torch.channels_last).fuse_qkv_projections()
    second = StableDiffusionImg2ImgPipeline(**pipeline.components, requires_safety_checker=False)
    second.set_progress_bar_config(disable=True)

    def job() -> object:
        small = pipeline([PROMPT] * 4, num_inference_steps=20, guidance_scale=7, output_type="latent").images
        larger = torch.nn.functional.interpolate(small, scale_factor=2, mode="bilinear")
        return second(
            [PROMPT] * 4, image=larger, strength=0.72, num_inference_steps=28, guidance_scale=7
        )  # the last 20

    return job


def table(pipe: impasto.Pipeline) -> None:
    engines = EngineStore().usable(setup_of(pipe).target)[0]
    print("Step in ms, by size and engine; * is the one chosen")
    for size, images in ((512, 1), (576, 1), (768, 1), (960, 1), (1024, 1), (512, 4)):
        choice = choose(engines, Shape(size, size, images))
        covering = {candidate.name for candidate in choice.candidates if candidate.covers}
        options = {"none": KernelChoices()} | {
            engine.name: engine.choices for engine in engines if engine.name in covering
        }
        stages = {
            name: DenoiserStage(
                ARCHITECTURES["sd15"], "f16", images, size // 8, size // 8, (DenoiserCall(77, True, c),)
            )
            for name, c in options.items()
        }
        with setup_of(pipe).backend.active():
            rounds = [
                {n: burst_milliseconds(repeatable_call(executor_of(pipe), s)) for n, s in stages.items()}
                for _ in range(3)
            ]
        ms = {name: statistics.median(found[name] for found in rounds) for name in stages}
        chosen = choice.engine.name
        kernels = {
            name: [call.kernel for call in setup_of(pipe).planner.plan(s).plan.calls()] for name, s in stages.items()
        }
        against_none = "the same kernels" if kernels[chosen] == kernels["none"] else f"{ms['none'] / ms[chosen]:.3f}x"
        cells = ", ".join(f"{name}{'*' * (name == chosen)} {value:.2f}" for name, value in ms.items())
        behind = ms[chosen] / min(ms.values()) - 1
        print(f"  {size} x{images}: {cells}; {behind:.1%} behind the best; against none: {against_none}")


def main(root: Path) -> None:
    for variable in ("IMPASTO_HOME", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"):
        os.environ[variable] = str(root / variable.lower())
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {os.cpu_count()} host cores, SD 1.5 in float16")
    theirs, folders = diffusers_pipeline("sd15"), [root / "first", root / "second"]
    for folder in folders:
        theirs.save_pretrained(folder)
    building(*folders)
    with impasto.Pipeline.load(folders[0], device="cuda") as pipe:
        pipe.generate(PROMPT, steps=1)
        new_sizes(pipe)
        switching(pipe, folders[::-1])
        table(pipe)
    with impasto.Pipeline.load(folders[0], device="cuda") as pipe:
        hires(pipe, diffusers_hires(theirs))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
