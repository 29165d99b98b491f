"""Impasto beside compiled, graphed diffusers on one card: python bench/gpu.py [CASE...]

diffusers compiles a model's cases side by side, which takes minutes. Then one thing runs at a time, in interleaved
rounds. Each model has a process of its own, because both models' cases together would not fit on a card of 80 GB.
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import gpu_hosts
import torch
from gpu_cases import CASES, STEPS, Case
from gpu_models import NEGATIVE, PROMPT, checkpoint, controlnet_tensors
from gpu_timing import burst_milliseconds, step_milliseconds
from PIL import Image
from support.internals import executor_of, setup_of
from support.loras import write_arrays

from impasto import Control
from impasto.backends.cuda.backend import CudaBackend
from impasto.backends.cuda.card import find_card
from impasto.engines.profile import Profile, Range
from impasto.engines.store import EngineStore
from impasto.engines.tuned_kernels import KernelChoices
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.pipeline.builds.tune import build
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.pipeline import Pipeline
from impasto.pipeline.stages import DenoiserCall, DenoiserStage, VaeStage
from impasto.reports.op_times import repeatable_call

ROUNDS = 5
_JOBS = itertools.count()


@cache
def pipeline(model: str, variant: str = "") -> Pipeline:
    options = DeviceOptions("cuda", "fp8" if variant == "fp8" else "f16")
    backend = None
    if variant == "portable":  # under another name, so that it shares no engine or timings with the card's own kernels
        card = find_card(0)
        backend = CudaBackend(replace(card, name=f"{card.name} without Hopper's kernels", hopper=False))
    return Pipeline(ModelOnDevice.open(Model.of(checkpoint(model)), options, backend), None)


@cache
def control(case: Case) -> Control:
    path = Path(os.environ["IMPASTO_HOME"]) / f"control-{case.model}.safetensors"
    write_arrays(path, {key: tensor.read() for key, tensor in controlnet_tensors(case.model).items()})
    return Control(path, Image.effect_noise((case.width, case.height), 64))


def stage(case: Case, choices: KernelChoices) -> DenoiserStage | VaeStage:
    cells = (case.height // 8, case.width // 8)
    if case.kind == "vae":
        return VaeStage(ARCHITECTURES[case.model], "f16", *cells, choices=choices)
    calls, eight_bits = (DenoiserCall(77, True, choices),), setup_of(pipeline(case.model, case.variant)).eight_bits
    return DenoiserStage(ARCHITECTURES[case.model], "f16", case.images, *cells, calls, eight_bits=eight_bits)


def ours(case: Case, choices: KernelChoices) -> float:
    pipe = pipeline(case.model, case.variant)
    job = partial(pipe.generate, width=case.width, height=case.height)
    if case.kind == "job":  # a prompt of its own each time, so that its encoding is not remembered
        job = partial(job, steps=STEPS, strict=True)
        return burst_milliseconds(lambda: job(f"{PROMPT} {next(_JOBS)}", negative_prompt=f"{NEGATIVE} {next(_JOBS)}"))
    if case.kind == "control":
        return step_milliseconds(partial(job, PROMPT, control=control(case)), 40 * 512**2 // case.width**2)
    with setup_of(pipe).backend.active():
        return burst_milliseconds(repeatable_call(executor_of(pipe), stage(case, choices)))


def tuned(case: Case) -> KernelChoices:
    profile = Profile("", *map(Range.static, (case.width, case.height, case.images)))
    return build(setup_of(pipeline(case.model, case.variant)), profile, EngineStore(), lambda event: None)[0].choices


def start_peers(names: list[str]) -> dict[str, subprocess.Popen[str]]:
    together = defaultdict(list)
    for name in names:
        together[(CASES[name].kind.replace("job", "step"), *CASES[name][1:5])].append(name)
    peers = {}
    for group in together.values():
        command = [sys.executable, str(Path(__file__).with_name("gpu_peer.py")), *group]
        peers |= dict.fromkeys(
            group, subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
    return peers


def ask(peer: subprocess.Popen[str], name: str) -> list[float]:
    """Has compiled diffusers run a case, and returns its milliseconds and its bytes of activations."""
    print(name, file=peer.stdin, flush=True)
    return [float(word) for word in peer.stdout.readline().split()]


def compare(name: str, peer: subprocess.Popen[str]) -> None:
    case = CASES[name]
    choices, activation_bytes = tuned(case), ask(peer, name)[1]
    timers = {"peer": lambda: ask(peer, name)[0], "engine": partial(ours, case, choices)}
    if case.kind in ("step", "vae") and choices:
        timers["default"] = partial(ours, case, KernelChoices())
    rounds = [{who: timer() for who, timer in timers.items()} for _ in range(1 + ROUNDS)][1:]
    ms = {who: statistics.median(found[who] for found in rounds) for who in timers}
    ratios = [found["peer"] / found["engine"] for found in rounds]
    ratio = ms["peer"] / ms["engine"]
    line = f"{name:16} compiled diffusers {ms['peer']:7.2f} ms, Impasto {ms['engine']:7.2f} ms: {ratio:.3f}x"
    line += f" ({min(ratios):.2f}-{max(ratios):.2f})"
    if "default" in ms:
        arena = executor_of(pipeline(case.model, case.variant)).arena_bytes([stage(case, choices)])
        line += f"; no engine {ms['default']:.2f} ms; arena {arena / 2**20:.0f} MiB"
        line += f", compiled diffusers' activations {activation_bytes / 2**20:.0f}"
    print(line, flush=True)


def compare_all(names: list[str]) -> None:
    peers = start_peers(names)
    hosts = {name: gpu_hosts.start(name) for name in names if CASES[name].kind == "job"}
    try:
        for case in (CASES[name] for name in names if CASES[name].kind != "job"):  # load and compile meanwhile
            ours(case, KernelChoices())
        ready = {peer: peer.stdout.readline() for peer in dict.fromkeys(peers.values())}
        hosts_ready = {name: host.stdout.readline() for name, host in hosts.items()}
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, float16, median of {ROUNDS} rounds")
        for name, peer in peers.items():
            if ready[peer]:
                compare(name, peer)
                if name in hosts:
                    timer = partial(lambda peer, name: ask(peer, name)[0], peer, name)
                    gpu_hosts.compare(name, hosts[name], hosts_ready[name], timer, float(ready[peer]), ROUNDS)
            else:
                print(f"{name:16} compiled diffusers failed")
    finally:
        for process in (*peers.values(), *hosts.values()):
            process.kill()


def main() -> None:
    names = sys.argv[1:] or list(CASES)
    models = dict.fromkeys(CASES[name].model for name in names)
    if len(models) > 1:
        for model in models:
            subprocess.run([sys.executable, __file__, *(n for n in names if CASES[n].model == model)], check=True)
        return
    with tempfile.TemporaryDirectory() as home:
        os.environ["IMPASTO_HOME"] = home
        compare_all(names)


if __name__ == "__main__":
    main()
