"""Compares this checkout with an earlier release: pixels, buffers and speed, and what that release stored.

    git worktree add ../release bc545db       # and, for the CPU, install it: see --python
    python bench/against_release.py ../release --device cuda

Each tree runs in processes of its own, through the documented Python API and command line alone. Both use one
IMPASTO_HOME, in which the earlier tree builds and pins the engines, as before an upgrade. The checkpoints are full-size
and seeded, with trained VAEs where those can be had. The exit status is 1 if anything stored fails to work.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from cpu_files import CACHE, ROOT, checkpoint, in_own_process
from PIL import Image

PROMPT = "a red circle and a (blue square:1.2) on a white background"
NEGATIVE = "blurry, low contrast"
PINNED = "pinned"
# Sizes by model, then steps and rounds. The CPU's are small, since a step there takes seconds.
DEFAULTS = {
    "cpu": ({"demo": 64, "sd15": 256, "sdxl": 256}, 2, 6),
    "cuda": ({"demo": 256, "sd15": 512, "sdxl": 1024}, 20, 10),
}
BUFFERS = ("weights_bytes", "compute_bytes", "conditioning_bytes", "arena_bytes", "largest_bytes", "total_bytes")
CONVERSIONS = {"safetensors": (), "gguf": ("--type", "q8_0")}


@dataclass(frozen=True)
class Tree:
    """A source tree, with the Python that runs it and the folder for its engines and files."""

    root: Path
    python: str
    home: Path

    @property
    def variables(self) -> dict[str, str]:
        paths = [str(self.root / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
        return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "IMPASTO_HOME": str(self.home)}

    def run(self, *arguments: object) -> str:
        command = [self.python, *map(str, arguments)]
        done = subprocess.run(command, env=self.variables, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"With {self.root}, this failed: {' '.join(command)}\n{done.stderr}")
        return done.stdout

    def impasto(self, *arguments: object) -> Any:
        return json.loads(self.run("-m", "impasto", *arguments, "--json"))

    def require_own_source(self) -> None:
        """An editable install wins over PYTHONPATH, and a tree would then be compared with itself."""
        found = Path(self.run("-c", "import impasto; print(impasto.__file__)").strip()).resolve()
        if not found.is_relative_to(self.root / "src"):
            sys.exit(f"{self.python} imports {found}, which is not in {self.root}. See --python.")


@dataclass(frozen=True)
class Case:
    name: str
    model: Path
    vae: Path | None
    device: str
    size: int
    steps: int

    @property
    def files(self) -> dict[str, str]:
        return {key: str(path) for key, path in (("model", self.model), ("vae", self.vae)) if path}

    @property
    def flags(self) -> list[str]:
        files = [f"--{key}={path}" for key, path in self.files.items()]
        return [*files, f"--device={self.device}", f"--width={self.size}", f"--height={self.size}"]


class Worker:
    """A process that keeps one tree's pipeline loaded, and runs the case's job whenever it is asked to."""

    def __init__(self, process: subprocess.Popen[str], picture: Path) -> None:
        self._process, self.picture = process, picture

    def job(self) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        print(self.picture, file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            sys.exit("A job failed, with the error above.")
        return json.loads(answer)


@contextmanager
def worker(tree: Tree, case: Case, picture: Path) -> Iterator[Worker]:
    settings = {"negative_prompt": NEGATIVE, "width": case.size, "height": case.size, "steps": case.steps, "seed": 7}
    command = [tree.python, __file__, "--serve", json.dumps([case.files | {"device": case.device}, settings])]
    with subprocess.Popen(
        command, env=tree.variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        yield Worker(child, picture)


def serve(options: dict[str, Any], settings: dict[str, Any]) -> None:
    """A worker's own side: a job for each path that it reads, and a line of JSON in answer."""
    import impasto

    with impasto.Pipeline.load(**options) as pipe:
        for path in sys.stdin:
            began = time.perf_counter()
            result = pipe.generate(PROMPT, **settings)
            whole, (sampled,) = time.perf_counter() - began, result.passes
            result.images[0].save(path.rstrip("\n"))
            seconds = {"sampling": sampled.seconds, "decoding and the rest": whole - sampled.seconds, "job": whole}
            print(json.dumps({"seconds": seconds, "engine": sampled.engine, "notes": list(result.notes)}), flush=True)


def trained_vae(name: str, folder: Path) -> tuple[Path | None, str]:
    """A folder for --vae, or None for the checkpoint's own, and what it holds."""
    from support import downloads, trained

    if name == "sdxl" and (rounded := trained.rounded_decoder()):
        rounded[0].save_pretrained(folder)
        return folder, "SDXL's trained decoder, rounded to 7 bits"
    try:
        return trained.hub_folder(name), trained.REPOSITORIES[name]
    except downloads.NotDownloadedError as error:
        return None, f"a seeded VAE ({error})"


def make_case(name: str, options: argparse.Namespace, home: Path) -> Case:
    sizes, steps, _ = DEFAULTS[options.device]
    model, vae, described = ROOT / "src" / "impasto" / "demo", None, "its own VAE"
    if name != "demo":
        model = checkpoint(options.cache, name, device=options.device)
        vae, described = in_own_process(trained_vae, name, home / f"{name}-vae")
    case = Case(name, model, vae, options.device, options.size or sizes[name], options.steps or steps)
    print(f"\n{name} at {case.size}x{case.size}, {case.steps} steps on {case.device}, with {described}")
    return case


def build_and_pin(tree: Tree, case: Case) -> None:
    """Of two engines with one range the first by name would win, so only the pin leads to the second."""
    profiles = [f"--profile=name={name},size={case.size}" for name in ("other", PINNED)]
    built = tree.impasto("build", case.model, *profiles, "--device", case.device)
    tree.impasto("engines", "pin", PINNED, "--model", case.model)
    print(
        f"  The earlier tree built and pinned an engine in {sum(each['seconds'] for each in built['engines']):.0f} s."
    )


def describe_pixels(earlier: Path, now: Path) -> str:
    with Image.open(earlier) as first, Image.open(now) as second:
        want, got = np.asarray(first, int), np.asarray(second, int)
    if want.shape != got.shape:
        sys.exit(f"{earlier.name} is {want.shape}, and {now.name} is {got.shape}.")
    gaps = np.abs(got - want)
    return (
        f"largest difference {gaps.max()} of 255, mean {gaps.mean():.4f} (the picture's deviation is {want.std():.0f})"
    )


def holds(fact: bool, claim: str) -> bool:
    print(f"  {claim}: {'yes' if fact else 'NO'}")
    return fact


def compare_jobs(trees: Sequence[Tree], case: Case, rounds: int) -> bool:
    pictures = [tree.home / f"{case.name}-{index}.png" for index, tree in enumerate(trees)]
    with ExitStack() as stack:
        workers = [stack.enter_context(worker(tree, case, path)) for tree, path in zip(trees, pictures, strict=True)]
        with ThreadPoolExecutor() as pool:  # the first job loads and compiles, and is not timed
            firsts = list(pool.map(Worker.job, workers))
        jobs: list[list[dict[str, Any]]] = [[], []]
        for turn in range(rounds):
            for index in (0, 1) if turn % 2 else (1, 0):  # so that drift favours neither
                jobs[index].append(workers[index].job())
    print(f"  Pixels: {describe_pixels(*pictures)}")
    for note in firsts[1]["notes"]:
        if note not in firsts[0]["notes"]:
            print(f"  New note: {note}")
    for part in firsts[0]["seconds"]:
        earlier, now = ([job["seconds"][part] for job in own] for own in jobs)
        print(f"  Time, {part}: {describe_times(earlier, now)}")
    return holds(all(job["engine"] == PINNED for own in jobs for job in own), "Both trees ran the pinned engine")


def describe_times(earlier: Sequence[float], now: Sequence[float]) -> str:
    ratios = [new / old for old, new in zip(earlier, now, strict=True)]
    low, middle, high = np.percentile(ratios, [25, 50, 75])
    return (
        f"{1e3 * statistics.median(earlier):.1f} -> {1e3 * statistics.median(now):.1f} ms; now / earlier {middle:.3f} "
        f"(quartiles {low:.3f} to {high:.3f}; fastest / fastest {min(now) / min(earlier):.3f}; {len(ratios)} rounds)"
    )


def compare_buffers(trees: Sequence[Tree], case: Case) -> None:
    with ThreadPoolExecutor() as pool:
        earlier, now = pool.map(lambda tree: tree.impasto("memory", *case.flags), trees)
    print(f"  {'MiB, earlier -> now':<20}", *(f"{key.removesuffix('_bytes'):>18}" for key in BUFFERS))
    rows = {"job": (earlier, now)} | {name: (old, now["networks"][name]) for name, old in earlier["networks"].items()}
    larger = []
    for name, (old, new) in rows.items():
        print(f"  {name:<20}", *(f"{old[key] / 2**20:.1f} -> {new[key] / 2**20:.1f}".rjust(18) for key in BUFFERS))
        larger += [f"{name}'s {key} by {new[key] - old[key]}" for key in BUFFERS if new[key] > old[key]]
    print(f"  Larger now: {', '.join(larger) or 'none'}")


def compare_kernels(trees: Sequence[Tree], case: Case) -> bool:
    """An engine's choice that is no longer understood falls to the default kernel in silence; here it shows."""
    earlier, now = Counter[str](), Counter[str]()
    for tree, calls in zip(trees, (earlier, now), strict=True):
        for op in tree.impasto("bench", *case.flags, "--ops")["ops"]:
            calls[op["kernel"]] += op["count"]
    for kernel in sorted(earlier | now):
        if earlier[kernel] != now[kernel]:
            print(f"  Calls of {kernel}: {earlier[kernel]} -> {now[kernel]}")
    return holds(earlier == now, f"A step calls the same kernels, {earlier.total()} times")


def repeat_from_files(trees: Sequence[Tree], case: Case, suffix: str) -> bool:
    """The earlier tree converts the model and draws with it; this one draws from that file and that PNG alone."""
    (earlier, now), home = trees, trees[0].home
    converted, vae = home / f"{case.name}-converted.{suffix}", [f"--vae={case.vae}"] if case.vae else []
    earlier.impasto("convert", case.model, "-o", converted, *vae, *CONVERSIONS[suffix])
    shared = ("-m", converted, "--device", case.device, "-o", home)
    settings = ("-W", case.size, "-H", case.size, "--steps", case.steps, "--cfg-scale", 5, "-s", 11, "-n", NEGATIVE)
    old = earlier.impasto("generate", PROMPT, *settings, "--sampler", "DPM++ 2M Karras", *shared)
    new = now.impasto("generate", "--from", old["images"][0], *shared)
    converted.unlink()
    pictures = [Path(each["images"][0]) for each in (old, new)]
    print(f"  Its {suffix} file and its PNG: {describe_pixels(*pictures)}")
    with Image.open(pictures[0]) as first, Image.open(pictures[1]) as second:
        texts = [picture.info["parameters"].rpartition(", Version: ")[0] for picture in (first, second)]
    # A later release may record more.
    return holds({""} != set(texts[0].split(", ")) <= set(texts[1].split(", ")), "The repeat records those parameters")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("earlier", type=Path, help="the earlier release's source tree")
    parser.add_argument("--python", default=sys.executable, help="the Python of an environment for that tree")
    parser.add_argument("--device", choices=DEFAULTS, default="cpu")
    parser.add_argument("--models", nargs="+", choices=("sd15", "sdxl", "demo"), default=("sd15", "sdxl"))
    parser.add_argument("--size", type=int, help="pixels; by default 256 on the CPU, and the model's own on a card")
    parser.add_argument("--steps", type=int, help="by default 2 on the CPU, and 20 on a card")
    parser.add_argument("--rounds", type=int, help="timed jobs of each tree; by default 6 on the CPU, and 10 on a card")
    parser.add_argument(
        "--convert", nargs="*", choices=CONVERSIONS, default=CONVERSIONS, help="formats, for the first model only"
    )
    parser.add_argument("--kernels", action="store_true", help="also compare the kernels that a step calls")
    parser.add_argument("--cache", type=Path, default=CACHE, help="where the seeded checkpoints are kept")
    return parser.parse_args()


def main() -> int:
    options, results = parse_options(), []
    with tempfile.TemporaryDirectory(prefix="impasto-release-") as folder:
        home = Path(folder)
        trees = [Tree(options.earlier.resolve(), options.python, home), Tree(ROOT, sys.executable, home)]
        for tree in trees:
            tree.require_own_source()
        for name in options.models:
            case = make_case(name, options, home)
            build_and_pin(trees[0], case)
            results.append(compare_jobs(trees, case, options.rounds or DEFAULTS[case.device][2]))
            compare_buffers(trees, case)
            if options.kernels:
                results.append(compare_kernels(trees, case))
            if name == options.models[0]:
                results += [repeat_from_files(trees, case, suffix) for suffix in options.convert]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(serve(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["--serve"] else main())
