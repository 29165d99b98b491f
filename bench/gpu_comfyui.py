"""ComfyUI's KSampler with and without the Impasto node: python bench/gpu_comfyui.py PATH_TO_COMFYUI [MODEL...]

Run it with ComfyUI's Python. Each contender has a process of its own, because ComfyUI's flags are global, and starts as
ComfyUI does, so with dynamic VRAM where that is the default. A model's contenders get ready side by side; then one runs
at a time, in interleaved rounds. Impasto runs with no engine built.

If default ComfyUI runs, each line also gives the relative error of one step's latent against it in float32. Every
contender holds the model on the card, so a smaller card needs --peers.
"""

import argparse
import itertools
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cpu_files import in_own_process
from gpu_cases import STEPS
from gpu_comfyui_files import write_denoiser

DEFAULT, OURS, EXACT = "default", "Impasto node", "float32"
TRIAL_SIZE, TRIAL_STEPS = 64, 2
_BLOCKS = ("ResBlock", "SpatialTransformer", "DoubleStreamBlock", "SingleStreamBlock", "JointTransformerBlock")


class Workload(NamedTuple):
    size: int
    steps: int
    cfg_scale: float
    context: tuple[int, int]  # the prompt's rows and channels
    latent: tuple[int, int]  # its channels, and the pixels along a cell
    fast: tuple[str, ...]  # ComfyUI's fastest flags that keep the model's precision


_FLOAT16 = ("--fast", "--highvram")  # float16 accumulation too, which is less exact than Impasto's
_BFLOAT16 = ("--fast", "autotune", "--highvram")  # all of --fast would run the model in float16
WORKLOADS = {
    "sd15": Workload(512, STEPS, 7, (77, 768), (4, 8), _FLOAT16),
    "sdxl": Workload(1024, STEPS, 7, (77, 2048), (4, 8), _FLOAT16),
    "z-image": Workload(1024, 8, 1, (128, 2560), (16, 8), _BFLOAT16),
    "flux2-klein-4b": Workload(1024, 4, 1, (512, 7680), (128, 16), _BFLOAT16),
}


class Contender(NamedTuple):
    is_fast: bool = False
    compiler: str | None = None  # TorchCompileModel's back end
    by_block: bool = False  # inductor on each block, as some custom nodes do: it compiles in a fraction of the time


# The compilers run with the fast flags too.
CONTENDERS = {
    DEFAULT: Contender(),
    "fast": Contender(True),
    "inductor": Contender(True, "inductor"),
    "cudagraphs": Contender(True, "cudagraphs"),
    "blocks": Contender(True, by_block=True),
    OURS: Contender(),
}


def start_comfyui(folder: Path, flags: tuple[str, ...]) -> None:
    """All that ComfyUI does before it opens its port."""
    sys.path.insert(0, str(folder))
    sys.argv[1:] = [*flags, "--disable-all-custom-nodes"]
    import comfy.options

    comfy.options.enable_args_parsing()
    import cuda_malloc  # noqa: F401  it chooses the allocator, before torch is imported

    # isort: split
    import main  # noqa: F401  and this starts dynamic VRAM

    # isort: split
    import comfy.utils

    comfy.utils.PROGRESS_BAR_ENABLED = False


def compile_blocks(denoiser: Any, backend: str = "inductor") -> None:
    import torch
    from comfy_extras.nodes_torch_compile import skip_torch_compile_dict

    torch._dynamo.config.recompile_limit = 64  # a UNet's residual blocks have many shapes
    for block in (layer for layer in denoiser.modules() if type(layer).__name__ in _BLOCKS):
        block.compile(backend=backend, dynamic=False, options={"guard_filter_fn": skip_torch_compile_dict})


def loaded_model(file: Path, who: str) -> Any:
    import comfy.sd
    from comfy_extras.nodes_torch_compile import TorchCompileModel

    from impasto.hosts.comfyui_nodes import ImpastoModel

    def refuse(record: logging.LogRecord) -> bool:
        assert "host's own" not in record.getMessage(), record.getMessage()
        return True

    model = comfy.sd.load_diffusion_model(str(file))
    if compiler := CONTENDERS[who].compiler:
        (model,) = TorchCompileModel.execute(model, compiler).args
    if CONTENDERS[who].by_block:
        compile_blocks(model.model.diffusion_model)
    logging.getLogger("impasto").addFilter(refuse)  # a job that is handed back fails
    return ImpastoModel().run(model)[0] if who == OURS else model


def sampler(model: Any, work: Workload) -> Callable[[int], Any]:
    """A job of so many steps. Each has another prompt than the last, so that none profits from it."""
    import nodes
    import torch

    def prompt() -> list[Any]:
        pooled = {"pooled_output": torch.randn(1, 1280)} if work.context[1] == 2048 else {}
        return [[torch.randn(1, *work.context), pooled]]

    torch.manual_seed(0)
    prompts, (channels, cell) = itertools.cycle([(prompt(), prompt()) for _ in range(2)]), work.latent
    empty = {"samples": torch.zeros(1, channels, work.size // cell, work.size // cell)}
    return lambda steps: nodes.KSampler().sample(
        model, 7, steps, work.cfg_scale, "euler", "simple", *next(prompts), empty
    )[0]["samples"]


def serve(given: argparse.Namespace, name: str, who: str) -> None:
    """Prints a contender's first job's seconds, then a job's milliseconds and peak bytes for each line read."""
    answers, work = os.fdopen(os.dup(1), "w"), workload(name, given.cpu)
    os.dup2(2, 1)
    start_comfyui(given.comfyui, ("--cpu",) if given.cpu else work.fast * CONTENDERS[who].is_fast)
    import comfy.model_management
    import torch
    from gpu_timing import burst_milliseconds

    with torch.inference_mode():
        model = loaded_model(given.folder / f"{name}.safetensors", who)
        if who == DEFAULT:
            (exact := model.clone()).set_model_compute_dtype(torch.float32)
            np.save(given.folder / f"{EXACT}.npy", sampler(exact, work)(1).cpu().numpy())
            comfy.model_management.unload_all_models()
        job, began = sampler(model, work), time.perf_counter()
        np.save(given.folder / f"{who}.npy", job(1).float().cpu().numpy())
        assert job(work.steps).isfinite().all()
        print(time.perf_counter() - began, file=answers, flush=True)
        for _ in sys.stdin:
            if given.cpu:
                began = time.perf_counter()
                job(work.steps)
                print(1e3 * (time.perf_counter() - began), 0, file=answers, flush=True)
                continue
            torch.cuda.reset_peak_memory_stats()
            milliseconds = burst_milliseconds(lambda: job(work.steps))
            mapped = model.loaded_size() if getattr(model, "is_dynamic", bool)() else 0  # torch does not count it
            print(milliseconds, torch.cuda.max_memory_allocated() + mapped, file=answers, flush=True)


def workload(name: str, trial: bool) -> Workload:
    return WORKLOADS[name]._replace(size=TRIAL_SIZE, steps=TRIAL_STEPS) if trial else WORKLOADS[name]


def ask(process: subprocess.Popen[str]) -> list[float]:
    print(file=process.stdin, flush=True)
    return [float(word) for word in (process.stdout.readline() or "nan nan").split()]


def compare(given: argparse.Namespace, processes: dict[str, Any], firsts: dict[str, str | None]) -> None:
    """Times the contenders in turns and prints the results.

    `firsts` has each contender's first line: empty if it failed, None if it was not waited for.
    """
    ready = [who for who, first in firsts.items() if first]
    rounds = [{who: ask(processes[who]) for who in ready} for _ in range(given.rounds)]
    times = {who: [found[who][0] for found in rounds] for who in ready}
    medians = {who: statistics.median(own) for who, own in times.items()}
    latents, ours = {who: np.load(given.folder / f"{who}.npy") for who in ready}, medians.get(OURS, float("nan"))
    exact = np.load(given.folder / f"{EXACT}.npy") if DEFAULT in ready else None
    for who, first in firsts.items():
        if not first:
            print(f"  {who:18} {'was not ready in time' if first is None else 'failed: see its traceback'}")
            continue
        error = "" if exact is None else f"; error {np.linalg.norm(latents[who] - exact) / np.linalg.norm(exact):.1e}"
        print(
            f"  {who:18}{medians[who]:7.1f} ms ({min(times[who]):.0f}-{max(times[who]):.0f}), "
            f"{medians[who] / ours:.2f}x ours; peak {rounds[-1][who][1] / 2**20:.0f} MiB; "
            f"ready in {float(first):.0f} s{error}"
        )
    if fastest := min((who for who in ready if who != OURS), key=medians.get, default=None):
        print(f"  Impasto is {medians[fastest] / ours:.2f}x as fast as the fastest of these, {fastest}.", flush=True)


def run(given: argparse.Namespace, name: str) -> None:
    def start(who: str) -> subprocess.Popen[str]:
        command = [sys.executable, __file__, given.comfyui, name, f"--serve={who}", f"--folder={given.folder}"]
        return subprocess.Popen(
            command + ["--cpu"] * given.cpu, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    work, file = workload(name, given.cpu), given.folder / f"{name}.safetensors"
    in_own_process(write_denoiser, name, file, given.cpu)
    processes = {who: start(who) for who in (*([DEFAULT] if given.cpu else given.peers), OURS)}
    with ThreadPoolExecutor(len(processes)) as pool:
        try:
            lines = {who: pool.submit(process.stdout.readline) for who, process in processes.items()}
            ready = wait(lines.values(), given.patience).done
            for who in (who for who, line in lines.items() if line not in ready):
                processes[who].kill()  # its compiling would slow the others down
            print(f"{name}, {work.size}x{work.size}, {work.steps} steps")
            compare(given, processes, {who: line.result() if line in ready else None for who, line in lines.items()})
        finally:
            for process in processes.values():
                process.kill()
                process.wait()
    file.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", type=Path)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(WORKLOADS)}; by default, all")
    peers = [who for who in CONTENDERS if who != OURS]
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers, help="those to run beside the node")
    parser.add_argument("--patience", type=float, metavar="SECONDS", help="leave out those that take longer to compile")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu", action="store_true", help="try the script without a card, on tiny jobs and cut models")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(arguments, *arguments.models, arguments.serve)
    else:
        with tempfile.TemporaryDirectory() as home:
            os.environ["IMPASTO_HOME"], arguments.folder = home, Path(home)
            for model in arguments.models or WORKLOADS:
                run(arguments, model)
