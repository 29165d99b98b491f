"""The memory of a job or of one of its networks, from plans and file headers alone."""

from dataclasses import dataclass, replace

from impasto.graph.plan import Plan
from impasto.pipeline.fitting import job_usage
from impasto.reports.dry_run import DryRun, check_network
from impasto.runtime.stage import Stage
from impasto.runtime.usage import Usage, usage_of, with_host


@dataclass(frozen=True)
class MemoryReport:
    usage: Usage
    networks: dict[str, Usage]  # each one's weights, with the buffers of the stages that it runs in
    largest: Plan  # the plan that sizes the arena
    largest_network: str  # the main network of that plan


def report_memory(job: DryRun, network: str | None = None) -> MemoryReport:
    if network is not None:
        check_network(network)
    executor = job.setup.executor(job.settings.aux_tensors)
    stages = [stage for stage in job.layout.stages if network in (None, stage.slots[0].network)]
    homes: dict[str, list[Stage]] = {}
    for stage in stages:
        for slot in stage.slots:
            homes.setdefault(slot.network, []).append(stage)
    networks = {name: usage_of(executor, own, network=name) for name, own in homes.items()}
    usage = with_host(usage_of(executor, stages), executor, stages) if network else job_usage(executor, job.layout)
    if usage.host_bytes is not None:
        compiling = executor.backend.compiling_bytes(executor.plan(stage).plan for stage in stages)
        usage = replace(usage, host_bytes=usage.host_bytes + compiling)
    largest = next(stage for stage in stages if executor.arena_bytes([stage]) == usage.arena_bytes)
    return MemoryReport(usage, networks, executor.plan(largest).plan, largest.slots[0].network)
