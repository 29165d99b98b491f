"""The OpenCL figures in docs/opencl.md: a step and a decode, each kernel's share of the peak, and CLBlast beside them.

python bench/opencl.py --peak-tflops 66.9
"""

import argparse
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from opencl_peer import ClBlast

from impasto.engines.timings import TimingCache
from impasto.engines.tuning import tune
from impasto.graph.ops import Attention, Conv, Linear
from impasto.graph.signature import signature
from impasto.pipeline.devices import open_backend
from impasto.pipeline.model import Model
from impasto.pipeline.stages import DenoiserCall, DenoiserStage, VaeStage
from impasto.reports.op_times import median_seconds, repeatable_call
from impasto.runtime.executor import Executor
from impasto.runtime.planner import Planner
from impasto.tensors.seeded import seeded_tensors

CASES = {"sd15-step": 512, "sd15-decode": 512, "sdxl-step": 1024, "demo-step": 32}
BUFFERS = [("sd15", 256), ("sd15", 384), ("sd15", 512), ("sdxl", 256), ("sdxl", 384), ("sdxl", 512), ("sdxl", 1024)]


def architecture_of(model):
    return Model.named(None if model == "demo" else model).architecture


def time_case(name, backend, precision, cache):
    """Prints the times with default and with tuned kernels, and returns the tuned calls."""
    model, network = name.split("-")
    planner, cells = Planner(backend), CASES[name] // 8
    stage = DenoiserStage(architecture_of(model), precision, 1, cells, cells, (DenoiserCall(77, True),))
    if network == "decode":
        stage = VaeStage(architecture_of(model), precision, cells, cells)
    executor = Executor(planner, {part.slot.network: seeded_tensors([part.graph]) for part in stage.parts()})

    start = time.perf_counter()
    call = repeatable_call(executor, stage)
    ready = time.perf_counter() - start
    print(f"{name} {precision}: {1e3 * median_seconds(executor, call):.1f} ms by default; ready in {ready:.1f} s")

    start = time.perf_counter()
    choices = tune(backend, [call.op for call in planner.plan(stage).step_calls], precision, cache)
    built = time.perf_counter() - start
    stage = replace(
        stage, **{"choices": choices} if network == "decode" else {"calls": (DenoiserCall(77, True, choices),)}
    )
    seconds, calls = median_seconds(executor, repeatable_call(executor, stage)), planner.plan(stage).step_calls
    rate = sum(call.op.flops for call in calls) / seconds / 1e12
    print(f"{name} {precision}: {1e3 * seconds:.1f} ms tuned, {rate:.1f} TFLOP/s; tuning took {built:.1f} s")
    executor.release_all()
    return calls


def kind_of(call):
    if isinstance(call.op, Attention):
        return f"attention, head {call.op.head_size}, {'self' if call.op.queries == call.op.keys else 'cross'}"
    if isinstance(call.op, Conv):
        return f"convolution, {call.kernel.partition(' ')[0]}"
    return "linear" if isinstance(call.op, Linear) else "norms and copies"


def compare_kernels(calls, backend, precision, peak, peer):
    """Times each distinct op alone. Its share of the peak counts multiplications done, not those Winograd saves."""
    counts = Counter(signature(call.op) for call in calls)
    totals = defaultdict(Counter)
    for key, call in {signature(call.op): call for call in calls}.items():
        ours = backend.measure(call.op, [call.kernel], precision)[call.kernel]
        theirs = min(peer.seconds(call.op).values(), default=ours) if peer else 0
        done = call.op.flops * {"winograd2": 16 / 36, "winograd4": 36 / 144}.get(call.kernel.partition(" ")[0], 1)
        figures = {"calls": 1, "ours": ours, "theirs": theirs, "done": done}
        for row in (kind_of(call), "all"):
            totals[row].update({name: counts[key] * figure for name, figure in figures.items()})
    print("| Kernel | Calls | ms | Share of the peak | CLBlast, ms |\n|---|---|---|---|---|")
    for kind, total in sorted(totals.items(), key=lambda item: -item[1]["ours"]):
        share = total["done"] / total["ours"] / peak
        theirs = f"{1e3 * total['theirs']:.1f}" if peer else ""
        print(f"| {kind} | {total['calls']} | {1e3 * total['ours']:.1f} | {share:.0%} | {theirs} |")


def print_buffers(backend):
    stages = [
        (f"{m} {n}", DenoiserStage(architecture_of(m), "f32", 1, n // 8, n // 8, (DenoiserCall(77, False),)))
        for m, n in BUFFERS
    ]
    for label, stage in [*stages, ("VAE 512", VaeStage(architecture_of("sd15"), "f32", 64, 64))]:
        plan = Planner(backend).plan(stage).plan
        print(f"compute buffer, {label}: {(plan.arena_bytes - plan.conditioning_bytes) / 2**20:.1f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["sd15-step", "sd15-decode", "sdxl-step"], help=", ".join(CASES))
    parser.add_argument("--device", default="opencl")
    parser.add_argument("--precision", default="f32")
    parser.add_argument("--peak-tflops", type=float, required=True, help="the device's, in float32")
    parser.add_argument("--clblast", help="the library's path, if it is not installed")
    options = parser.parse_args()

    backend = open_backend(options.device)
    print(f"{backend.description}; {backend.chip.units} units at {backend.chip.megahertz} MHz")
    try:
        peer = ClBlast(backend.context, options.clblast)
    except OSError as error:
        peer = print(error)
    with tempfile.TemporaryDirectory() as folder, backend.active():
        cache = TimingCache(backend.fingerprint, options.precision, Path(folder))
        for name in options.cases:
            calls = time_case(name, backend, options.precision, cache)
            for note in backend.take_notes():
                print(note)
            compared = peer if name == options.cases[0] else None
            compare_kernels(calls, backend, options.precision, 1e12 * options.peak_tflops, compared)
    print_buffers(backend)


if __name__ == "__main__":
    main()
