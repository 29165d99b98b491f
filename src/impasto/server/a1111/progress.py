"""The routes by which a user follows and stops their own requests."""

import time
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel

from impasto.server import pictures
from impasto.server.job import ServerJob
from impasto.server.service import Service, ServiceDep
from impasto.server.tasks import BuildTask
from impasto.server.users import Client, ClientDep

router = APIRouter(tags=["A1111"])


class TaskProgress(BaseModel):
    id_task: str | int | None = None
    id_live_preview: int = -1
    live_preview: bool = True


@router.get("/sdapi/v1/progress")
async def progress(service: ServiceDep, client: ClientDep, skip_current_image: bool = False) -> dict[str, Any]:
    """The progress of the user's oldest running job."""
    jobs = service.jobs.of(client.user)
    job = next((each for each in jobs if each.began), None)
    steps, done, preview = (job.sampling, job.fraction, job.preview) if job else (None, 0.0, None)
    elapsed = time.monotonic() - job.began if job and job.began else 0.0
    doing = service.for_client(job.progress.task) if job and job.progress else ""
    return {
        "progress": max(done, 0.01) if jobs else 0.0,  # clients take 0 to mean idle
        "eta_relative": job.seconds_left if job else 0.0,
        "state": {
            "skipped": bool(job and job.skipping),
            "interrupted": bool(job and job.stopped),
            "stopping_generation": False,
            "job": doing,
            "job_count": len(jobs),
            "job_timestamp": time.strftime("%Y%m%d%H%M%S", time.localtime(time.time() - elapsed)) if job else "0",
            "job_no": 0,
            "sampling_step": steps.done if steps else 0,
            "sampling_steps": steps.total if steps else 0,
        },
        "current_image": pictures.preview_base64(preview.image) if preview and not skip_current_image else None,
        "textinfo": doing or None,
    }


@router.post("/internal/progress")
async def task_progress(body: TaskProgress, service: ServiceDep, client: ClientDep) -> dict[str, Any]:
    """The progress of the request that was sent with this `force_task_id`, or of the job with this id."""
    name, jobs = str(body.id_task or ""), service.jobs.of(client.user)
    job = _named(jobs, name) if name else None
    state = {
        "active": bool(job and job.began),
        "queued": bool(job and not job.began),
        "completed": not job and (client.user.id, name) in service.jobs.recent,
    }
    if not job or not job.began:
        waiting = [each for each in jobs if not each.began]
        text = f"In queue: {waiting.index(job) + 1}/{len(waiting)}" if job else "Waiting..."
        return {**state, "progress": None, "eta": None, "live_preview": None, "id_live_preview": -1, "textinfo": text}
    preview = job.preview if body.live_preview and job.preview_count != body.id_live_preview else None
    return {
        **state,
        "progress": job.fraction,
        "eta": job.seconds_left or None,
        "live_preview": preview and f"data:image/png;base64,{pictures.preview_base64(preview.image)}",
        "id_live_preview": job.preview_count if preview else body.id_live_preview,
        "textinfo": job.progress and service.for_client(job.progress.task),
    }


@router.get("/queue/status")
async def queue_status(service: ServiceDep, client: ClientDep) -> dict[str, Any]:
    """How many of the user's requests wait, in the form of Gradio's estimate."""
    jobs = service.jobs.of(client.user)
    unknown = dict.fromkeys(("rank", "rank_eta", "avg_event_process_time", "avg_event_concurrent_process_time"))
    waiting, left = sum(not job.began for job in jobs), max((job.seconds_left for job in jobs), default=0.0)
    return {"msg": "estimation", "queue_size": waiting, "queue_eta": left, **unknown}


@router.post("/sdapi/v1/interrupt")
async def interrupt(service: ServiceDep, client: ClientDep, id_task: str = "") -> dict[str, Any]:
    """Stops one of the user's requests, which returns its finished pictures: the named one, or else the oldest."""
    if job := _current(service, client, id_task):
        job.stop()
    return {}


@router.post("/sdapi/v1/skip")
async def skip(service: ServiceDep, client: ClientDep, id_task: str = "") -> None:
    """Gives up the batch that is being made for that request. One with `n_iter` goes on with its next."""
    if job := _current(service, client, id_task):
        job.skip()


def _current(service: Service, client: Client, name: str) -> ServerJob | None:
    jobs = [job for job in service.jobs.of(client.user) if not isinstance(job.task, BuildTask)]
    return _named(jobs, name) if name else next(iter(jobs), None)


def _named(jobs: list[ServerJob], name: str) -> ServerJob | None:
    return next((job for job in jobs if name in (job.label, job.id)), None)
