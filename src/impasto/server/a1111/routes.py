"""The routes that make pictures and change settings."""

import asyncio
import json
from functools import partial
from typing import Any

from fastapi import APIRouter, Response
from pybase64 import b64encode
from pydantic import BaseModel

from impasto.pipeline.png_text.migrate import migrated
from impasto.pipeline.png_text.recipe import Recipe
from impasto.pipeline.png_text.syntax import parse_parameters
from impasto.server import pictures
from impasto.server.a1111.bodies import Generation
from impasto.server.a1111.translate import translate_body
from impasto.server.http_errors import RefusedError
from impasto.server.job import ServerJob
from impasto.server.model_index import ModelChoice
from impasto.server.recipes import syntax_for
from impasto.server.service import Keeping, Service, ServiceDep
from impasto.server.tasks import EncodedPicture, GenerateTask
from impasto.server.users import Client, ClientDep

router = APIRouter(prefix="/sdapi/v1", tags=["A1111"])


class Generated(BaseModel):
    images: list[str]
    parameters: dict[str, Any]
    info: str


class Inspected(BaseModel):
    image: str


async def start(body: Generation, service: Service, client: Client) -> ServerJob:
    parse = partial(translate_body, body, service.options[client.user.name], service.validator)
    job = await service.start_job(
        parse, client, Keeping() if body.save_images and not body.do_not_save_samples else None
    )
    job.label = str(body.force_task_id)[:200]
    await keep_overrides(body, service, client)
    return job


async def keep_overrides(body: Generation, service: Service, client: Client) -> None:
    if not body.override_settings_restore_afterwards:
        await set_options(body.override_settings, service, client)


@router.post("/txt2img", response_model=Generated)
async def txt2img(body: Generation, service: ServiceDep, client: ClientDep) -> Response:
    """As in A1111, img2img's fields are ignored."""
    return await _generate(body.model_copy(update={"init_images": [], "mask": "", "outpaint": None}), service, client)


@router.post("/img2img", response_model=Generated)
async def img2img(body: Generation, service: ServiceDep, client: ClientDep) -> Response:
    if not body.init_images:
        raise RefusedError(404, "init_images is missing. Send a picture in base64.", field="init_images")
    return await _generate(body, service, client)


@router.get("/options")
async def get_options(service: ServiceDep, client: ClientDep) -> dict[str, Any]:
    return await asyncio.to_thread(service.options[client.user.name].as_json)


@router.post("/options")
async def set_options(given: dict[str, Any], service: ServiceDep, client: ClientDep) -> None:
    """Changes the user's settings. If any is refused, none is changed."""

    def change() -> None:
        before = service.options[client.user.name]
        options = before.changed(given, service.model_index)
        if options.module_vae or options.text_encoders:  # Forge's clients set the model and these in either order
            service.model_index.reference(ModelChoice(options.model)).open(whole=False)
        elif options.choice != before.choice:
            service.validator.checkpoint(options.choice)
        service.options[client.user.name] = options

    await service.validator.run(change)


@router.post("/png-info")
async def png_info(body: Inspected, service: ServiceDep, client: ClientDep) -> dict[str, Any]:
    def read() -> dict[str, Any]:
        info = pictures.decode(body.image, "image").info
        items = {key: value for key, value in info.items() if isinstance(key, str) and isinstance(value, str)}
        text = items.pop("parameters", "")
        syntax = syntax_for(Recipe.parse(text), service.options[client.user.name], service.validator) if text else None
        prompt, negative, fields = migrated(*parse_parameters(text), syntax.as_typed if syntax else None)
        for key in ("Size", "Hires resize"):
            if "x" in fields.get(key, ""):
                fields[f"{key}-1"], _, fields[f"{key}-2"] = fields.pop(key).partition("x")
        parameters = {"Prompt": prompt, "Negative prompt": negative, **fields} if text else {}
        return {"info": text, "items": items, "parameters": parameters}

    with service.jobs.reserve(client):
        return await service.validator.run(read)


async def _generate(body: Generation, service: Service, client: Client) -> Response:
    job = await start(body, service, client)
    made = await job.result()
    notes = "".join(f"{service.for_client(note)}\n" for note in job.notes)
    rest = json.dumps({"parameters": body.echo(), "info": json.dumps(_info(body, job, made, notes))})
    # Base64 needs no escaping, and a JSON encoder would hold the GIL for milliseconds a picture to find that out.
    sent = [each for each in made if body.send_images or (job.stored and each.number not in job.saved)]
    images = [part for each in sent for part in (b",", b'"', b64encode(each.data), b'"')]
    return Response(b"".join([b'{"images": [', *images[1:], b"], ", rest[1:].encode()]), media_type="application/json")


def _info(body: Generation, job: ServerJob, made: list[EncodedPicture], notes: str) -> dict[str, Any]:
    assert isinstance(job.task, GenerateTask)
    request, (width, height) = job.task.request, job.task.sizes[0]
    subseed = request.variation_seed
    fields = parse_parameters(made[0].parameters)[2] if made else {}
    return {
        "prompt": request.prompt,
        "all_prompts": [request.prompt] * len(made),
        "negative_prompt": request.negative_prompt,
        "all_negative_prompts": [request.negative_prompt] * len(made),
        "seed": request.seed,
        "all_seeds": [each.seed for each in made],
        "subseed": -1 if subseed is None else subseed,
        "all_subseeds": [-1 if subseed is None else subseed + each.number for each in made],
        "subseed_strength": request.variation_strength or 0,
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
        "denoising_strength": request.hires_strength if request.is_hires else request.strength,
        "extra_generation_params": {},
        "index_of_first_image": 0,
        "infotexts": [each.parameters for each in made],
        "styles": body.styles,
        "clip_skip": request.clip_skip,
        "version": fields.get("Version"),
        "interrupted": job.stopped,
        "comments": notes,
    }
