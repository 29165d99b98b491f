"""Times Impasto beside other programs on the CPU. docs/performance-cpu.md gives the method and the results.

Each program has a process of its own. All of a suite's are loaded first, and then take turns, round after round.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import distributions
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import psutil
from cpu_files import CACHE, IMPASTO, SPAWN
from cpu_programs import Diffusers, HalfThreads, Impasto, OpenVino, Program, StableDiffusionCpp, Timed, Work

from impasto.backends.cpu.processor import usable_cpus
from impasto.pipeline.devices import open_backend

PEERS = ("diffusers", "torch", "openvino", "stable_diffusion_cpp_python")
BUSY_CORES = 0.1  # a time is marked if other processes took more than this meanwhile


class Entry(NamedTuple):
    name: str
    program: Program


@dataclass(frozen=True)
class Suite:
    model: str
    network: str
    entries: list[Entry]


def suites(home: Path) -> dict[str, Suite]:
    """The suites by name. Each program has the settings that were fastest on the CPU that the docs describe."""
    ours, built = Entry("Impasto", Impasto()), Entry("Impasto, with an engine", Impasto(home=home))
    step = [
        Entry("OpenVINO", OpenVino()),
        Entry("diffusers", Diffusers()),
        Entry("stable-diffusion.cpp, float32", StableDiffusionCpp("f32")),
        Entry("stable-diffusion.cpp, the file's type", StableDiffusionCpp()),
    ]
    vae = [
        Entry("OpenVINO", OpenVino()),
        Entry("diffusers", Diffusers()),
        Entry("stable-diffusion.cpp", StableDiffusionCpp()),
    ]
    im2col = Entry("Impasto, im2col", Impasto(conv="im2col"))
    threads = [
        Entry("Impasto, half the threads", HalfThreads(Impasto())),
        Entry("OpenVINO", OpenVino()),
        Entry("OpenVINO, half the threads", HalfThreads(OpenVino())),
    ]
    bfloat16 = [
        Entry("Impasto, bfloat16", Impasto("bf16")),
        Entry("OpenVINO, bfloat16", OpenVino("bf16")),
        Entry("Impasto, float32", Impasto()),
        Entry("OpenVINO, float32", OpenVino()),
    ]
    return {
        "step": Suite("sd15", "unet", [ours, *step]),
        "vae": Suite("sd15", "vae", [ours, built, *vae]),
        "own": Suite("sd15", "unet", [ours, built, im2col]),
        "threads": Suite("sd15", "unet", [ours, *threads]),
        "sdxl": Suite("sdxl", "unet", [ours, Entry("OpenVINO", OpenVino(compressed=True))]),
        "int8": Suite("sdxl", "unet", [Entry("Impasto, int8", Impasto("int8")), ours]),
        "bf16": Suite("sd15", "unet", [*bfloat16, Entry("Impasto, int8", Impasto("int8"))]),
        "vae-bf16": Suite("sd15", "vae", bfloat16),
    }


def serve(program: Program, work: Work, pipe: Connection) -> None:
    start = time.perf_counter()
    run = program.load(work)
    pipe.send(time.perf_counter() - start)
    while pipe.recv():
        pipe.send(run())


@contextmanager
def loaded(entry: Entry, work: Work) -> Iterator[Timed]:
    ours, theirs = SPAWN.Pipe()
    process = SPAWN.Process(target=serve, args=(entry.program, work, theirs))
    process.start()
    theirs.close()  # so that its death is an error here, and no endless wait

    def run() -> float:
        own, before = psutil.Process(process.pid), busy_seconds()
        before -= sum(own.cpu_times()[:2])
        ours.send(True)
        seconds = ours.recv()
        others = (busy_seconds() - sum(own.cpu_times()[:2]) - before) / seconds
        warning = f" (other processes took {others:.2f} cores)" if others > BUSY_CORES else ""
        print(f"  {entry.name}: {seconds:.2f} s{warning}", file=sys.stderr)
        return seconds

    try:
        print(f"  {entry.name}: loaded in {ours.recv():.0f} s", file=sys.stderr)
        yield run
    finally:
        process.kill()
        process.join()


def busy_seconds() -> float:
    times = psutil.cpu_times()
    return sum(getattr(times, kind, 0.0) for kind in ("user", "nice", "system", "steal"))


def race(entries: list[Entry], work: Work, rounds: int, *, pause: bool) -> list[list[float]]:
    """Each entry's time in each round."""
    with ExitStack() as stack:
        runs = [stack.enter_context(loaded(entry, work)) for entry in entries]
        if pause:
            input("Loaded. Press Enter when the machine is idle.\n")
        by_round = [[run() for run in runs] for _ in range(rounds)]
    return [list(times) for times in zip(*by_round, strict=True)]


def report(entries: list[Entry], times: list[list[float]]) -> None:
    """Prints a table of each entry's best round, since the first also warms up and a disturbance can only add time."""
    print("| Program | Best, s | Each round | Ratio | In each round |\n|---|---|---|---|---|")
    for entry, own in zip(entries, times, strict=True):
        ratio = min(own) / min(times[0])
        rounds = ", ".join(f"{seconds:.2f}" for seconds in own)
        ratios = ", ".join(f"{seconds / first:.2f}" for seconds, first in zip(own, times[0], strict=True))
        print(f"| {entry.name} | {min(own):.2f} | {rounds} | {ratio:.2f} | {ratios} |", flush=True)


def build_engine(home: Path, size: int, threads: int) -> None:
    start = time.perf_counter()
    command = [*IMPASTO, "build", "sd15", "--profile", f"size={size}", "--device", "cpu", "--precision", "f32"]
    environment = os.environ | {"IMPASTO_HOME": str(home)}
    subprocess.run([*command, "-t", str(threads)], env=environment, stdout=sys.stderr, check=True)
    print(f"\n`impasto build` took {time.perf_counter() - start:.1f} s from empty caches.")


def describe(threads: int) -> bool:
    """Prints the CPU, the versions and the default precisions, and says whether the CPU has bfloat16."""
    import openvino

    backend, core = open_backend("cpu", threads=threads), openvino.Core()
    print(backend.description)
    print(", ".join(f"{found.name} {found.version}" for name in PEERS for found in distributions(name=name)))
    default = core.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    print(f"Default precision: Impasto {backend.precisions[0]}, OpenVINO {default}, diffusers f32")
    return "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        known = suites(home)
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("suites", nargs="+", choices=known)
        parser.add_argument("--rounds", type=int, default=3)
        parser.add_argument("--size", type=int, default=512, help="in pixels")
        parser.add_argument("--threads", type=int, default=usable_cpus())
        parser.add_argument("--cache", type=Path, default=CACHE, help="where seeded and converted models are kept")
        parser.add_argument("--pause", action="store_true", help="wait for Enter between loading and timing")
        options = parser.parse_args()

        has_bfloat16 = describe(options.threads)
        if any(entry.program == Impasto(home=home) for name in options.suites for entry in known[name].entries):
            build_engine(home, options.size, options.threads)
        for name in options.suites:
            suite = known[name]
            print(f"\n{name}: {suite.model} {suite.network} at {options.size}x{options.size}\n", flush=True)
            if name.endswith("bf16") and not has_bfloat16:
                print("Not measured: this CPU has no bfloat16 arithmetic.")
                continue
            work = Work(suite.model, suite.network, options.size, options.threads, options.cache)
            report(suite.entries, race(suite.entries, work, options.rounds, pause=options.pause))


if __name__ == "__main__":
    main()
