"""What `explain` and `memory` answer in JSON, on the command line and from the server alike."""

from dataclasses import asdict
from typing import Any

from impasto.reports.dry_run import DryRun
from impasto.reports.explain import explain_passes
from impasto.reports.memory import MemoryReport
from impasto.runtime.usage import Usage

_HOST_FIELDS = ("host_bytes", "pinned_bytes")  # they are the whole job's


def explanation_json(job: DryRun) -> dict[str, Any]:
    passes = [
        {**first.as_json(), "other_calls": [call.as_json() for call in others]}
        for first, *others in explain_passes(job)
    ]
    return {**asdict(job.setup.target), "passes": passes, "notes": job.notes}


def memory_json(job: DryRun, report: MemoryReport) -> dict[str, Any]:
    networks = {_key(name): _fields(usage) for name, usage in report.networks.items()}
    host = {name: getattr(report.usage, name) for name in _HOST_FIELDS}
    return {**_fields(report.usage), **host, "networks": networks, "engine": job.engine, "notes": job.notes}


def _key(network: str) -> str:
    """A network's name as in `inspect`'s JSON, and in a diffusers folder."""
    return network.replace("text encoder 1", "text encoder").replace(" ", "_")


def _fields(usage: Usage) -> dict[str, Any]:
    own = {name: value for name, value in asdict(usage).items() if name not in _HOST_FIELDS}
    return {**own, "total_bytes": usage.total_bytes}
