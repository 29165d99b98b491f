"""A transformer's step at 1024x1024 beside compiled, graphed diffusers, in 16 and in 8 bits.

    python bench/gpu_transformers.py [MODEL...] [--modes MODE...] [--ops]

All modes have the same seeded weights and inputs. A model's 16-bit modes share a process, and so do its 8-bit ones. All
processes compile at once, and then take turns on the card, where each times its modes in interleaved rounds.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import gpu_transformer_peers as peers
import torch
from gpu_timing import burst_milliseconds
from support import full_size_transformers as full

from impasto.backends.cuda import dispatch
from impasto.backends.cuda.backend import CudaBackend
from impasto.backends.cuda.card import find_card
from impasto.families.base import DENOISER
from impasto.graph.ops import Linear
from impasto.graph.passes.eight_bits import EightBits
from impasto.graph.signature import signature
from impasto.pipeline.denoiser import Denoiser, Evaluation, Prompts
from impasto.runtime.executor import Executor
from impasto.runtime.planner import Planner

SECONDS = 0.5  # of a burst: the power limit makes the clock swing over several steps
MOST_STEPS = 64  # in one burst
# Each group's modes, in the order in which they take up memory. "portable" has the kernels of the other cards.
GROUPS = {"peer": ("bf16", "portable", "peer"), "fp8-peer": ("fp8-peer", "fp8", "fp8-attention", "int8")}
EIGHT_BITS: dict[str, dict[str, Any]] = {mode: {"products": mode} for mode in ("fp8", "int8")}
EIGHT_BITS["fp8-attention"] = {"products": "fp8", "attention": True}
EIGHT_BITS["as-stored"] = {"as_stored": True}  # for quantised tensors


class SharingBackend(CudaBackend):
    """A process's back ends load one set of weights, of which each packs what the others have not."""

    loaded: Any = None

    def load(self, *arguments: Any) -> Any:
        SharingBackend.loaded = SharingBackend.loaded or super().load(*arguments)
        return SharingBackend.loaded


class Steps:
    """Impasto's steps as a sampler takes them, with no engine. Making one plans and compiles, and takes no memory."""

    def __init__(
        self, name: str, mode: str, tensors: Mapping[str, Any], kind: type[CudaBackend] = SharingBackend
    ) -> None:
        card = find_card(0)
        self._backend = kind(replace(card, hopper=card.hopper and mode != "portable"))
        self._backend.take_notes()  # without Hopper's kernels it takes NVRTC to be missing
        self._call, self._executor = full.transformer_call(name), Executor(Planner(self._backend), {DENOISER: tensors})
        self._stage = self._call.stage("bf16", eight_bits=EightBits(**EIGHT_BITS.get(mode, {})))
        self._conditioning, plan = self._call.conditioning(tensors), self._executor.plan(self._stage).plan
        self.activation_bytes = plan.arena_bytes
        with self._backend.active():
            self._backend.compile(
                {signature(each.op): (each.op, each.kernel) for each in plan.calls()}.values(), "bf16"
            )

    def bind(self) -> "Steps":
        with self._backend.active():
            self._executor.prepare([self._stage])
            if not self._step()().isfinite().all():
                raise ArithmeticError("its result is not finite")
        for note in self._backend.take_notes():
            print(note)
        return self

    def milliseconds(self, seconds: float) -> float:
        with self._backend.active():
            return burst_milliseconds(self._step(), seconds)

    def prediction(self) -> Any:
        with self._backend.active():
            return self._call.run(self._executor, self._stage)

    @property
    def weights_bytes(self) -> int:
        return self._executor.weights_bytes([self._stage])

    def matrices(self) -> dict[str, torch.Tensor]:
        """The packed weights that are as diffusers has them, by its keys."""
        (planned, program), tensors, found = self._executor[self._stage], self._executor.tensors[DENOISER], {}
        for site in (site for routine in planned.graphs for site in program.sites(routine)):
            if isinstance(site.op, Linear) and not site.op.halves_channels:
                parts = [tensors[name] for name in site.op.weight.names]
                packed = zip(parts, site["weight"].split([part.shape[0] for part in parts]), strict=True)
                found |= {part.key: rows for part, rows in packed if part.is_whole}
        return found

    def print_ops(self) -> None:
        """Events between the ops keep them from overlapping, so the sum is a little more than a step."""
        planned, program = self._executor[self._stage]
        calls, launches = planned.plan.routines[planned.main].calls, []
        events = [torch.cuda.Event(enable_timing=True) for _ in range(len(calls) + 1)]
        with self._backend.active():
            for call, site in zip(calls, program.sites(planned.main), strict=True):
                kernels = {each.name: each for each in dispatch.candidates(call.op, "bf16", self._backend.card)}
                launches.append(list(kernels[call.kernel].launches(site)))
            step = self._step()
            for steps in (0, 3):  # the first time prepares the launches; then the host gets ahead of a warm card
                for _ in range(steps):
                    step()
                events[0].record()
                for own, event in zip(launches, events[1:], strict=True):
                    for launch in own:
                        launch()
                    event.record()
            torch.cuda.synchronize()
        spent = defaultdict(list)
        for call, (start, end) in zip(calls, pairwise(events), strict=True):
            spent[signature(call.op), call.kernel, call.op.flops].append(start.elapsed_time(end))
        print("      ms  count  TFLOP/s")
        for (key, kernel, flops), each in sorted(spent.items(), key=lambda pair: -sum(pair[1])):
            rate = f"{flops / statistics.mean(each) / 1e9:.0f}" if flops else ""
            print(f"  {sum(each):6.2f} {len(each):6} {rate:>8}  {key.family} {key.size}: {kernel}")

    def _step(self) -> Callable[[], Any]:
        prompts, timestep = Prompts((1.0,), [[[self._conditioning]]]), self._call.timestep
        evaluations = [Evaluation(0, timestep)] * MOST_STEPS
        denoise = Denoiser(self._backend, self._stage, self._executor[self._stage], prompts, evaluations, "flow")
        latent = self._backend.upload(self._call.latent)
        return lambda: denoise(latent, timestep / 1000)


@contextmanager
def reported(name: str, mode: str) -> Iterator[None]:
    """A mode that fails does not stop the others."""
    try:
        yield
    except Exception:
        print(f"{name} {mode} FAILED: {traceback.format_exc(-4)}")


def compiled(name: str, modes: Sequence[str]) -> dict[str, Steps | None]:
    """The modes that compile. A peer leaves only its code behind."""
    tensors, found = full.transformer_tensors(name), dict[str, Steps | None]()
    for mode in modes:
        with reported(name, mode):
            if mode in GROUPS:
                peers.Peer(name, fp8=mode == "fp8-peer", shallow=True).shares(0)
            found[mode] = None if mode in GROUPS else Steps(name, mode, tensors)
    torch.cuda.empty_cache()
    return found


def loaded(name: str, modes: Mapping[str, Steps | None]) -> dict[str, Any]:
    sides: dict[str, Any] = {}
    for mode, steps in modes.items():
        with reported(name, mode):
            shared = sides["bf16"].matrices() if mode == "peer" and "bf16" in sides else None
            sides[mode] = steps.bind() if steps else peers.Peer(name, fp8=mode == "fp8-peer", shared=shared)
        torch.cuda.empty_cache()
    return sides


def compare(name: str, sides: Mapping[str, Any], options: argparse.Namespace) -> None:
    """The card is warmed up first, by profiling the peer where there is one."""
    peer = next((mode for mode in sides if mode in GROUPS), None)
    shares = sides[peer].shares(SECONDS) if peer else [side.milliseconds(SECONDS) for side in list(sides.values())[:1]]
    rounds = [{mode: side.milliseconds(SECONDS) for mode, side in sides.items()} for _ in range(options.rounds)]
    ms = {mode: statistics.median(found[mode] for found in rounds) for mode in sides}
    for mode, side in sides.items():
        line = f"{name:15} {mode:14} {ms[mode]:6.1f} ms {side.activation_bytes / 2**20:5.0f} MiB"
        if mode == peer:
            line += "  " + ", ".join(f"{kind} {share * ms[peer]:.1f}" for kind, share in shares.items())
        elif peer:
            ratios, alone = [found[peer] / found[mode] for found in rounds], (1 - shares["rest"]) * ms[peer]
            line += f"  {ms[peer] / ms[mode]:.3f}x {peer} ({min(ratios):.2f}-{max(ratios):.2f}),"
            line += f" {ms[mode] / alone - 1:+.1%} on its products and attention alone"
        print(line)
    for mode in (mode for mode in options.ops if mode in sides):
        print(name, mode)
        sides[mode].print_ops()


def work(name: str, modes: Sequence[str], options: argparse.Namespace, turn: Any) -> None:
    """Reports when it has compiled, and then waits for the card."""
    found = compiled(name, modes)
    turn.send(None)
    turn.recv()
    compare(name, loaded(name, found), options)


def main() -> None:
    known = [mode for group in GROUPS.values() for mode in group]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=peers.MODELS, help=f"any of {', '.join(full.MODELS)}")
    parser.add_argument("--modes", nargs="+", choices=known, default=known)
    parser.add_argument("--ops", nargs="+", choices=set(known) - set(GROUPS), default=(), help="time these by op too")
    parser.add_argument("--rounds", type=int, default=3)
    options, context, workers = parser.parse_args(), multiprocessing.get_context("spawn"), []
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, median of {options.rounds} rounds", flush=True)
    for name, group in ((name, group) for name in options.models for group in GROUPS.values()):
        if modes := [mode for mode in group if mode in options.modes and (name in peers.MODELS or mode not in GROUPS)]:
            ours, theirs = context.Pipe()
            workers.append((context.Process(target=work, args=(name, modes, options, theirs), daemon=True), ours))
            workers[-1][0].start()
            theirs.close()
    for _, turn in workers:
        turn.poll(None)  # also ends when a process has died
    for process, turn in workers:
        if process.is_alive():
            turn.send(None)
        process.join()
    sys.exit(any(process.exitcode for process, _ in workers))


if __name__ == "__main__":
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the processes fill the cores already
    with tempfile.TemporaryDirectory() as home:
        os.environ.setdefault("IMPASTO_HOME", home)
        main()
