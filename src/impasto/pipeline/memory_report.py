"""The memory of a job or of one of its networks, from plans and file headers alone."""

from dataclasses import dataclass

from impasto.pipeline.executor import Executor
from impasto.pipeline.fitting import Usage, job_usage, usage_of
from impasto.pipeline.forecast import Forecast, check_network
from impasto.pipeline.stages import Stage


@dataclass(frozen=True)
class MemoryReport:
    usage: Usage
    networks: dict[str, Usage]  # each as if it ran alone
    largest: Stage  # the one whose plan sizes the arena


def report_memory(job: Forecast, network: str | None = None) -> MemoryReport:
    if network is not None:
        check_network(network)
    executor = Executor(job.setup.planner, job.setup.model.tensors)
    stages = [stage for stage in job.layout.stages if network in (None, stage.network)]
    networks = {
        name: usage_of(executor, [stage for stage in stages if stage.network == name])
        for name in dict.fromkeys(stage.network for stage in stages)
    }
    usage = networks[network] if network else job_usage(executor, job.layout)
    largest = next(stage for stage in stages if executor.arena_bytes([stage]) == usage.arena_bytes)
    return MemoryReport(usage, networks, largest)
