"""ComfyUI's KSampler with and without the Impasto node: python bench/gpu_comfyui.py PATH_TO_COMFYUI [MODEL...]

Run it with ComfyUI's Python. Each contender has a process of its own, because ComfyUI's flags are global. They get
ready side by side; then one runs at a time, in interleaved rounds. Impasto runs with no engine built.
"""

import argparse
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

from gpu_cases import STEPS

ROUNDS = 5
SIZES = {"sd15": 512, "sdxl": 1024}
OURS = "Impasto node"


class Contender(NamedTuple):
    flags: tuple[str, ...] = ()
    compiler: str | None = None  # TorchCompileModel's back end


CONTENDERS = {
    "default": Contender(),
    "--fast": Contender(("--fast",)),  # float16 accumulation and cuDNN's autotuning
    "--fast, inductor": Contender(("--fast",), "inductor"),
    "--fast, cudagraphs": Contender(("--fast",), "cudagraphs"),
    OURS: Contender(),
}


def seeded_model(name: str) -> Any:
    """A seeded UNet as ComfyUI's model. ComfyUI's loader takes diffusers' names, which are also Impasto's."""
    import comfy.model_management
    import comfy.sd
    import torch
    from gpu_models import checkpoint

    weights, device = {}, comfy.model_management.get_torch_device()
    for key, tensor in checkpoint(name).tensors["unet"].items():
        values = torch.randn(tensor.shape, device=device)
        values = values * 0.2 + key.endswith("weight") if values.ndim == 1 else values * values[0].numel() ** -0.5
        is_filter = "conv_shortcut" in key or (name == "sd15" and ".proj_" in key)
        weights[key] = (values[..., None, None] if is_filter and values.ndim == 2 else values).half().cpu()
    return comfy.sd.load_diffusion_model_state_dict(weights)


def sampler(name: str, who: str) -> Callable[[], Any]:
    import nodes
    import torch
    from comfy_extras.nodes_torch_compile import TorchCompileModel

    from impasto.families.sd.architecture import ARCHITECTURES
    from impasto.hosts.comfyui_nodes import ImpastoModel

    torch.manual_seed(0)
    model, width = seeded_model(name), ARCHITECTURES[name].unet.context_width
    if compiler := CONTENDERS[who].compiler:
        (model,) = TorchCompileModel.execute(model, compiler).args
    if who == OURS:
        (model,) = ImpastoModel().run(model)
    prompts = [[[torch.randn(1, 77, width), {"pooled_output": torch.randn(1, 1280)}]] for _ in range(2)]
    (empty,) = nodes.EmptyLatentImage().generate(SIZES[name], SIZES[name])
    return lambda: nodes.KSampler().sample(model, 7, STEPS, 7.0, "euler", "normal", *prompts, empty)[0]["samples"]


def serve(comfyui: str, name: str, who: str) -> None:
    """Prints a contender's first job's seconds, then a job's milliseconds and peak bytes for each line read."""
    answers, sys.stdout = sys.stdout, sys.stderr
    sys.path.insert(0, comfyui)
    sys.argv[1:] = CONTENDERS[who].flags
    import comfy.options

    comfy.options.enable_args_parsing()
    import cuda_malloc  # noqa: F401  it chooses the allocator, before torch is imported

    # isort: split
    import comfy.utils
    import torch
    from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
    from gpu_timing import burst_milliseconds

    comfy.utils.PROGRESS_BAR_ENABLED = False
    if who == OURS:
        UNetModel._forward = None  # so that a job that is handed back fails
    with torch.inference_mode():
        job, began = sampler(name, who), time.perf_counter()
        assert job().isfinite().all()
        first = time.perf_counter() - began
        job()
        print(first, file=answers, flush=True)
        for _ in sys.stdin:
            torch.cuda.reset_peak_memory_stats()
            print(burst_milliseconds(job), torch.cuda.max_memory_allocated(), file=answers, flush=True)


def ask(process: subprocess.Popen[str]) -> list[float]:
    print(file=process.stdin, flush=True)
    return [float(word) for word in (process.stdout.readline() or "nan nan").split()]


def compare(name: str, processes: dict[str, subprocess.Popen[str]], firsts: dict[str, str | None]) -> None:
    """Times the contenders in turns and prints the results.

    `firsts` has each contender's first line: empty if it failed, None if it was not waited for.
    """
    rounds = [{who: ask(process) for who, process in processes.items() if firsts[who]} for _ in range(ROUNDS)]
    times = {who: [found[who][0] for found in rounds] for who in rounds[0]}
    ours = statistics.median(times.get(OURS, [float("nan")]))
    print(f"{name}, {SIZES[name]}x{SIZES[name]}, {STEPS} steps")
    for who, first in firsts.items():
        if not first:
            print(f"  {who:20} {'was not ready in time' if first is None else 'failed: see its traceback'}")
            continue
        median, peak = statistics.median(times[who]), rounds[-1][who][1] / 2**20
        print(
            f"  {who:20}{median:7.1f} ms ({min(times[who]):.0f}-{max(times[who]):.0f}), {median / ours:.2f}x ours; "
            f"peak {peak:.0f} MiB; first job {float(first):.0f} s",
            flush=True,
        )


def main(comfyui: Path, models: list[str], patience: float | None) -> None:
    def start(name: str, who: str) -> subprocess.Popen[str]:
        command = [sys.executable, __file__, str(comfyui), name, "--serve=" + who]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    processes = {(name, who): start(name, who) for name in models for who in CONTENDERS}
    with ThreadPoolExecutor(len(processes)) as pool:
        try:
            lines = {key: pool.submit(process.stdout.readline) for key, process in processes.items()}
            ready = wait(lines.values(), patience).done
            for key, line in lines.items():
                if line not in ready:
                    processes[key].kill()  # its compiling would slow the others down
            for name in models:
                firsts = {who: lines[name, who].result() if lines[name, who] in ready else None for who in CONTENDERS}
                compare(name, {who: processes[name, who] for who in CONTENDERS}, firsts)
        finally:
            for process in processes.values():
                process.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", type=Path)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(SIZES)}; by default, all")
    parser.add_argument("--patience", type=float, metavar="SECONDS", help="leave out those that take longer to compile")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.serve:
        serve(str(given.comfyui), *given.models, given.serve)
    else:
        with tempfile.TemporaryDirectory() as home:
            os.environ["IMPASTO_HOME"] = home
            main(given.comfyui, given.models or list(SIZES), given.patience)
