"""Times the C library beside Python and measures its memory, on Linux. docs/c-library.md has the method and results."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cpu_files import CACHE, IMPASTO, ROOT, checkpoint
from PIL import Image

PROMPT = "a lighthouse at dusk"
THREADS = "2"
# Python's job, which reports its steps as impasto-run does.
PYTHON_JOB = """
import sys, impasto
model, prompt, steps, threads, output = sys.argv[1:]
def report(event):
    if isinstance(event, impasto.Progress):
        print(event.task.split()[0], f"{event.done}/{event.total}", file=sys.stderr, flush=True)
pipe = impasto.Pipeline.load(model, device="cpu", precision="f32", threads=int(threads))
pipe.generate(prompt, steps=int(steps), seed=1, on_event=report).images[0].save(output)
"""


class Run(NamedTuple):
    seconds: float
    step_seconds: float  # the shortest but for the first, which also reads the prompt's keys and values
    decode_seconds: float  # from the last step on, so that loading the VAE counts wherever it is done
    peak_mib: float
    pixels: np.ndarray


def measured(command: list[object], picture: Path, steps: int) -> Run:
    """A job from the start of its process to its end."""
    start, times = time.perf_counter(), {}
    environment = os.environ | {"IMPASTO_HOME": str(picture.parent)}
    with subprocess.Popen(
        list(map(str, command)), env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as child:
        for line in child.stderr:
            times[line.strip()] = time.perf_counter()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("\n".join(times))
    seconds, ends = time.perf_counter() - start, [times[f"Sampling {step + 1}/{steps}"] for step in range(steps)]
    decode = times["Decoding 1/1"] - ends[-1]
    return Run(seconds, min(np.diff(ends)), decode, usage.ru_maxrss / 1024, np.asarray(Image.open(picture), int))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, default=ROOT / "build" / "impasto-run", help="the program")
    parser.add_argument("--cache", type=Path, default=CACHE, help="where the seeded checkpoint is kept")
    parser.add_argument("--bundle", type=Path, help="one for SD 1.5 at 512; by default it is exported")
    parser.add_argument("--steps", type=int, default=3, help="at least 2")
    parser.add_argument("--rounds", type=int, default=2, help="of Python and the library in turn; the best counts")
    parser.add_argument("--caps", type=int, nargs="*", default=[400], metavar="MIB")
    options = parser.parse_args()
    model = checkpoint(options.cache, "sd15")
    with tempfile.TemporaryDirectory(dir=options.cache) as name:
        picture, bundle = Path(name, "out.png"), options.bundle or Path(name, "sd15.impasto")
        if not options.bundle:
            subprocess.run([*IMPASTO, "export", "--format", "bundle", "-m", "sd15", "-o", bundle], check=True)
        own = [options.run, PROMPT, "--bundle", bundle, "-m", model, "--steps", options.steps, "--seed", 1]
        own += ["-t", THREADS, "-o", picture, "--force", "--cache", name]
        commands = {"Python": [sys.executable, "-c", PYTHON_JOB, model, PROMPT, options.steps, THREADS, picture]}
        commands["Library"] = own
        commands |= {f"Library under {cap} MiB": [*own, "--max-memory", f"{cap}MiB"] for cap in options.caps}
        runs: dict[str, list[Run]] = {label: [] for label in commands}
        for label in [*["Python", "Library"] * options.rounds, *list(commands)[2:]]:
            runs[label].append(measured(commands[label], picture, options.steps))

        print("| | Whole job, s | Step, s | Decode, s | Peak RSS, MiB | Predicted, MiB | Largest gap to Python |")
        print("|---" * 7 + "|")
        for label, found in runs.items():
            times = (f"{min(run[part] for run in found):.2f}" for part in range(3))
            asking = list(map(str, [*commands[label], "--memory"]))
            predicted = "" if label == "Python" else f"{int(subprocess.check_output(asking)) / 2**20:.0f}"
            peak, gap = max(run.peak_mib for run in found), np.abs(found[0].pixels - runs["Python"][0].pixels).max()
            print("|", " | ".join([label, *times, f"{peak:.0f}", predicted, str(gap)]), "|")


if __name__ == "__main__":
    main()
