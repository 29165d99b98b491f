"""A1111's routes that report and free memory."""

import sys
from functools import partial
from typing import Any

import psutil
from fastapi import APIRouter

from impasto.server.service import ServiceDep
from impasto.server.users import AdminDep, ClientDep

router = APIRouter(prefix="/sdapi/v1", tags=["A1111"])
# torch's counters, by A1111's names for them.
_COUNTERS = {"active": "active", "allocated": "allocated", "reserved": "reserved", "inactive": "inactive_split"}


@router.get("/memory")
def memory() -> dict[str, Any]:
    """The memory of the server's own process, and of its card if it uses one."""
    machine = psutil.virtual_memory()
    ram = {"free": machine.available, "used": psutil.Process().memory_info().rss, "total": machine.total}
    if not (torch := sys.modules.get("torch")) or not torch.cuda.is_initialized():
        return {"ram": ram, "cuda": {"error": "unavailable"}}
    devices = range(torch.cuda.device_count())
    device = max(devices, key=torch.cuda.memory_reserved)
    (free, total), counts = torch.cuda.mem_get_info(device), torch.cuda.memory_stats(device)
    cuda = {
        name: {kind: counts.get(f"{counter}_bytes.all.{kind}", 0) for kind in ("current", "peak")}
        for name, counter in _COUNTERS.items()
    }
    events = {"retries": counts.get("num_alloc_retries", 0), "oom": counts.get("num_ooms", 0)}
    return {
        "ram": ram,
        "cuda": {"system": {"free": free, "used": total - free, "total": total}, **cuda, "events": events},
    }


@router.post("/unload-checkpoint")
async def unload(service: ServiceDep, client: AdminDep) -> dict[str, Any]:
    """Frees each device once its running job has ended. The next job loads what it needs."""
    with service.jobs.reserve(client):
        await service.pool.unload()
    return {}


@router.post("/reload-checkpoint")
async def reload(service: ServiceDep, client: ClientDep) -> dict[str, Any]:
    """Loads the user's checkpoint ahead of its next job."""
    job = await service.start_task(partial(service.validator.warming, service.options[client.user.name].choice), client)
    await job.result()
    return {}
