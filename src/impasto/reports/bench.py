"""Times a step of a job's denoiser or its decode, on the checkpoint's weights or on stand-ins."""

from collections import Counter
from dataclasses import dataclass, replace

from impasto._units import format_need, format_room
from impasto.errors import OutOfMemoryError
from impasto.pipeline.events import Note, OnEvent, Progress
from impasto.pipeline.stages import DenoiserStage, VaeStage
from impasto.reports.dry_run import DryRun, check_network
from impasto.reports.op_times import OpTime, median_seconds, repeatable_call, time_ops
from impasto.runtime.usage import usage_of, with_host
from impasto.tensors.files.storage_types import numpy_type
from impasto.tensors.seeded import seeded_tensors


@dataclass(frozen=True)
class Timing:
    seconds: float
    precision: str
    ops: list[OpTime]  # the dearest first


def run_benchmark(job: DryRun, network: str, on_event: OnEvent, *, ops: bool = False) -> Timing:
    """A step covers the whole batch, in however many calls; a decode, one image."""
    check_network(network)
    setup, backend, runs = job.setup, job.setup.backend, _runs(job, network)
    stages = list(runs)
    graphs, dtype = (part.graph for part in stages[0].parts()), numpy_type(setup.model.architecture.published_type)
    executor = setup.executor({network: setup.model.tensors.get(network) or seeded_tensors(graphs, dtype)})
    usage, free = with_host(usage_of(executor, stages), executor, stages), backend.free_bytes()
    needed = usage.total_bytes - usage.reserve_bytes
    if free is not None and needed > free:
        raise OutOfMemoryError(
            f"{job.describe(network)} needs {format_need(needed)}, and {backend.device} has {format_room(free)} "
            "free. Ask for a smaller size or batch, or pass --max-memory."
        )

    seconds, timed_ops = 0.0, []
    with backend.active():
        try:
            on_event(Progress("Preparing", 0, 1))
            backend.allow_pinned(usage.pinned_bytes)
            executor.prepare(stages)
            for done, (stage, count) in enumerate(runs.items()):
                on_event(Progress("Timing", done, len(runs)))
                seconds += count * median_seconds(executor, repeatable_call(executor, stage))
        finally:
            executor.release_all()
        for done, (stage, count) in enumerate(runs.items() if ops else ()):
            on_event(Progress("Timing each op", done, len(runs)))
            timed_ops += [_repeated(op, count) for op in time_ops(executor, stage)]
    for text in backend.take_notes():
        on_event(Note(text))
    return Timing(seconds, stages[0].precision, sorted(timed_ops, key=lambda op: -op.seconds))


def _runs(job: DryRun, network: str) -> Counter[DenoiserStage | VaeStage]:
    layout, last = job.layout, job.layout.passes[-1]
    if network == "unet":
        return Counter(group.stage for batch in layout.batches for group in last.groups[batch])
    return Counter([layout.decoder])


def _repeated(op: OpTime, times: int) -> OpTime:
    return replace(
        op, count=times * op.count, seconds=times * op.seconds, flops=times * op.flops, nbytes=times * op.nbytes
    )
