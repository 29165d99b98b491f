"""The routes that make pictures, follow them and change settings."""

import asyncio
import json
import time
from typing import Any

from fastapi import APIRouter, Request, Response
from pybase64 import b64encode
from pydantic import BaseModel

from impasto.pipeline.png_text.migrate import migrated
from impasto.pipeline.png_text.syntax import parse_parameters
from impasto.server import pictures
from impasto.server.a1111.bodies import Generation
from impasto.server.a1111.translate import translate_body
from impasto.server.http_errors import RefusedError
from impasto.server.jobs import ServerJob
from impasto.server.model_index import ModelChoice
from impasto.server.service import Service, ServiceDep
from impasto.server.tasks import EncodedPicture, GenerateTask
from impasto.server.validation import ParsedRequest

router = APIRouter(prefix="/sdapi/v1", tags=["A1111"])


class Generated(BaseModel):
    images: list[str]
    parameters: dict[str, Any]
    info: str


class Inspected(BaseModel):
    image: str


def parse_body(body: Generation, service: Service) -> ParsedRequest:
    return translate_body(body, service.options, service.validator, service.config.outputs)


async def start(body: Generation, service: Service, client: Request) -> ServerJob:
    job = await service.start_job(lambda: parse_body(body, service), client)
    if not body.override_settings_restore_afterwards:
        await set_options(body.override_settings, service)
    return job


@router.post("/txt2img", response_model=Generated)
async def txt2img(body: Generation, service: ServiceDep, client: Request) -> Response:
    """As in A1111, img2img's fields are ignored."""
    return await _generate(body.model_copy(update={"init_images": [], "mask": ""}), service, client)


@router.post("/img2img", response_model=Generated)
async def img2img(body: Generation, service: ServiceDep, client: Request) -> Response:
    if not body.init_images:
        raise RefusedError(404, "init_images is missing. Send a picture in base64.", field="init_images")
    return await _generate(body, service, client)


@router.get("/progress")
async def progress(service: ServiceDep, skip_current_image: bool = False) -> dict[str, Any]:
    """The progress of the oldest running job."""
    jobs = service.jobs
    job = next(iter(jobs.running), None)
    steps, done, preview = (job.sampling, job.fraction, job.preview) if job else (None, 0.0, None)
    elapsed = time.monotonic() - job.began if job and job.began else 0.0
    doing = job.progress.task if job and job.progress else ""
    return {
        "progress": max(done, 0.01) if jobs.all else 0.0,  # clients take 0 to mean idle
        "eta_relative": elapsed / done - elapsed if done else 0.0,
        "state": {
            "skipped": bool(job and job.skipping),
            "interrupted": bool(job and job.stopped),
            "stopping_generation": False,
            "job": doing,
            "job_count": len(jobs.all),
            "job_timestamp": time.strftime("%Y%m%d%H%M%S", time.localtime(time.time() - elapsed)) if job else "0",
            "job_no": 0,
            "sampling_step": steps.done if steps else 0,
            "sampling_steps": steps.total if steps else 0,
        },
        "current_image": pictures.preview_base64(preview.image) if preview and not skip_current_image else None,
        "textinfo": service.for_client(doing) or None,
    }


@router.post("/interrupt")
async def interrupt(service: ServiceDep) -> dict[str, Any]:
    """Stops the pictures that are being made. Their requests return those that were finished."""
    for job in _generating_jobs(service):
        job.stop()
    return {}


@router.post("/skip")
async def skip(service: ServiceDep) -> None:
    """Gives up the batch that is being made. A request with `n_iter` goes on with its next."""
    for job in _generating_jobs(service):
        job.skip()


@router.get("/options")
async def get_options(service: ServiceDep) -> dict[str, Any]:
    return await asyncio.to_thread(service.options.as_json)


@router.post("/options")
async def set_options(given: dict[str, Any], service: ServiceDep) -> None:
    """Changes settings. If any is refused, none is changed."""

    def change() -> None:
        options = service.options.changed(given, service.model_index)
        if options.module_vae or options.text_encoders:  # Forge's clients set the model and these in either order
            service.model_index.reference(ModelChoice(options.model)).open(whole=False)
        elif options.choice != service.options.choice:
            service.validator.checkpoint(options.choice)
        service.options = options

    await service.validator.run(change)


@router.post("/png-info")
async def png_info(body: Inspected, service: ServiceDep) -> dict[str, Any]:
    def read() -> dict[str, Any]:
        info = pictures.decode(body.image, "image").info
        items = {key: value for key, value in info.items() if isinstance(key, str) and isinstance(value, str)}
        text = items.pop("parameters", "")
        prompt, negative, fields = migrated(*parse_parameters(text))
        for key in ("Size", "Hires resize"):
            if "x" in fields.get(key, ""):
                fields[f"{key}-1"], _, fields[f"{key}-2"] = fields.pop(key).partition("x")
        parameters = {"Prompt": prompt, "Negative prompt": negative, **fields} if text else {}
        return {"info": text, "items": items, "parameters": parameters}

    with service.jobs.reserve():
        return await service.validator.run(read)


def _generating_jobs(service: Service) -> list[ServerJob]:
    return [job for job in service.jobs.running if isinstance(job.task, GenerateTask)]


async def _generate(body: Generation, service: Service, client: Request) -> Response:
    job = await start(body, service, client)
    made = await job.result()
    notes = "".join(f"{service.for_client(note)}\n" for note in job.notes)
    rest = json.dumps({"parameters": body.echo(), "info": json.dumps(_info(job, made, notes))})
    # Base64 needs no escaping, and a JSON encoder would hold the GIL for milliseconds a picture to find that out.
    sent = [each for each in made if body.send_images or each.unsaved]
    images = [part for each in sent for part in (b",", b'"', b64encode(each.data), b'"')]
    return Response(b"".join([b'{"images": [', *images[1:], b"], ", rest[1:].encode()]), media_type="application/json")


def _info(job: ServerJob, made: list[EncodedPicture], notes: str) -> dict[str, Any]:
    assert isinstance(job.task, GenerateTask)
    request, (width, height) = job.task.request, job.task.sizes[0]
    fields = parse_parameters(made[0].parameters)[2] if made else {}
    return {
        "prompt": request.prompt,
        "all_prompts": [request.prompt] * len(made),
        "negative_prompt": request.negative_prompt,
        "all_negative_prompts": [request.negative_prompt] * len(made),
        "seed": request.seed,
        "all_seeds": [each.seed for each in made],
        "subseed": -1,
        "all_subseeds": [-1] * len(made),
        "subseed_strength": 0,
        "width": width,
        "height": height,
        "sampler_name": fields.get("Sampler"),
        "cfg_scale": request.cfg_scale,
        "steps": request.steps,
        "batch_size": request.batch_size,
        "restore_faces": False,
        "sd_model_name": fields.get("Model"),
        "sd_model_hash": fields.get("Model hash"),
        "sd_vae_name": fields.get("VAE"),
        "denoising_strength": request.hires_strength if request.hires_scale else request.strength,
        "extra_generation_params": {},
        "index_of_first_image": 0,
        "infotexts": [each.parameters for each in made],
        "styles": [],
        "clip_skip": request.clip_skip,
        "version": fields.get("Version"),
        "interrupted": job.stopped,
        "comments": notes,
    }
