"""Impasto's own routes. They are public: within v1, fields are added and never changed."""

import asyncio
from dataclasses import asdict, replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from impasto._files import Location
from impasto._version import __version__
from impasto.checkpoints.control_type import CONTROL_TYPES, HINTS
from impasto.engines.engine import Engine
from impasto.engines.presets import PRESETS, preset
from impasto.engines.profile import MAX_SIZE, Profile, parse_profile
from impasto.engines.store import EngineStore
from impasto.errors import RequestError
from impasto.families.sd.architecture import StableDiffusion
from impasto.pipeline import request as pipeline
from impasto.pipeline.builds.profiles import profile_for
from impasto.pipeline.builds.queue import BuildRequest
from impasto.pipeline.model import Model, is_architecture_name
from impasto.pipeline.settings import settle
from impasto.sampling.samplers import SAMPLERS
from impasto.sampling.schedules import schedule_label
from impasto.server import config
from impasto.server.a1111 import routes as a1111
from impasto.server.a1111.bodies import OwnGeneration
from impasto.server.a1111.translate import translate_body
from impasto.server.adapters import adapter_entries, control_names
from impasto.server.http_errors import RefusedError
from impasto.server.model_index import ModelIndex
from impasto.server.service import Service, ServiceDep
from impasto.server.streaming import JsonLinesResponse, stream
from impasto.server.tasks import BuildTask, EstimateRequest
from impasto.server.users import ANONYMOUS, AdminDep, Client, ClientDep

router = APIRouter(prefix="/impasto/v1", tags=["Impasto"])
_MOST_PROFILES = 64
_LIMITS = {
    "body_bytes": config.MAX_BODY_BYTES,
    "body_items": config.MAX_BODY_ITEMS,
    "input_pixels": config.MAX_INPUT_PIXELS,
    "side": MAX_SIZE,
    "pixels": config.MAX_PIXELS,
    "total_pixels": config.MAX_TOTAL_PIXELS,
    "steps": config.MAX_STEPS,
    "batch_size": config.MAX_BATCH_SIZE,
    "images": config.MAX_IMAGES,
}


class Builds(BaseModel):
    model_config = ConfigDict(extra="forbid")

    models: list[str] = Field(
        [], max_length=10_000, description="Checkpoints or architectures. Default: the one in use."
    )
    presets: Annotated[list[str], Field(max_length=_MOST_PROFILES)] = []
    profiles: Annotated[list[str], Field(max_length=_MOST_PROFILES)] = []
    force: bool = False


class EngineName(BaseModel):
    """An engine's name. The other fields are needed only where several engines share it."""

    model_config = ConfigDict(extra="forbid")

    name: str
    architecture: str | None = None
    device: str | None = None
    precision: str | None = None


@router.get("/info")
async def info(service: ServiceDep, client: ClientDep, model: str = "", variant: str = "") -> dict[str, Any]:
    """The limits, the presets, and the usual settings of a checkpoint: by default, of the one in use."""

    def describe() -> dict[str, Any]:
        options = service.options[client.user.name]
        entry = service.model_index.find("checkpoint", model, "model") if model else options.model
        checkpoint = service.validator.checkpoint(
            replace(options.for_model(entry).choice, variant=variant[:40] or None)
        )
        opened = Model.of(checkpoint)
        presets = {name: [_described(each, opened) for each in profiles] for name, profiles in PRESETS.items()}
        return {
            "model": {"name": entry.file, **_usual_settings(opened), **_abilities(opened, service.model_index)},
            "presets": presets,
        }

    return {
        "version": __version__,
        **await service.validator.run(describe),
        "user": {"name": client.user.name, "is_admin": client.user.is_admin, "is_shared": client.user == ANONYMOUS},
        "limits": {**_LIMITS, "queue": service.config.max_queue, "quota_bytes": service.config.quota},
    }


@router.post("/generate", response_class=JsonLinesResponse)
async def generate(body: OwnGeneration, service: ServiceDep, client: ClientDep) -> JsonLinesResponse:
    """txt2img or img2img, with its progress, previews and pictures as lines of JSON. Hang up to stop it."""
    return stream(await a1111.start(body, service, client), service)


@router.post("/explain")
async def explain(body: OwnGeneration, service: ServiceDep, client: ClientDep) -> dict[str, Any]:
    """Which engine each pass of this request would use, and why."""
    return await _estimate("explain", body, service, client)


@router.post("/memory")
async def memory(body: OwnGeneration, service: ServiceDep, client: ClientDep) -> dict[str, Any]:
    """How much memory this request would take."""
    return await _estimate("memory", body, service, client)


@router.post("/builds", response_class=JsonLinesResponse)
async def build(body: Builds, service: ServiceDep, client: AdminDep) -> JsonLinesResponse:
    """Builds every profile once for each architecture among the models, and reports in lines of JSON."""

    def task() -> BuildTask:
        profiles = (*(each for name in body.presets for each in preset(name[:80])), *map(parse_profile, body.profiles))
        models = [_model_to_build(name, service) for name in dict.fromkeys(body.models)]
        models = models or [service.options[client.user.name].model.path]
        return BuildTask(tuple(BuildRequest(model, profiles) for model in models), body.force)

    return stream(await service.start_task(task, client), service)


@router.get("/engines")
def list_engines() -> list[dict[str, Any]]:
    store = EngineStore()
    return [_engine(engine, store) for engine in store.scan()[0]]


@router.post("/engines/{action}")
async def change_engine(
    action: Literal["pin", "unpin", "remove"], body: EngineName, _: AdminDep
) -> list[dict[str, Any]]:
    """Pins, unpins or removes an engine, and returns all engines as they are afterwards."""
    store = EngineStore()
    if not any(engine["name"] == body.name for engine in await asyncio.to_thread(list_engines)):
        raise RefusedError(404, f"No engine is named {body.name[:100]!r}.", field="name")
    await asyncio.to_thread(getattr(store, action), **body.model_dump())
    return await asyncio.to_thread(list_engines)


def _usual_settings(model: Model) -> dict[str, Any]:
    settings = settle(pipeline.Request(), model)
    return {
        "width": settings.sizes[0][0],
        "height": settings.sizes[0][1],
        "steps": settings.steps,
        "cfg_scale": settings.cfg_scale,
        "sampler_name": settings.sampler.label,
        "scheduler": schedule_label(settings.scheduler),
        "guidance": settings.guidance,
        "strength": model.architecture.defaults(model.training).strength,
        "variant": model.training.variant,
        "sampler_cfg_scales": {
            each.label: settle(pipeline.Request(sampler=each.name), model).cfg_scale
            for each in SAMPLERS
            if each.cfgpp and not model.architecture.embeds_cfg_scale
        },
    }


def _abilities(model: Model, model_index: ModelIndex) -> dict[str, Any]:
    """A list of files is None if the model takes none of their kind."""
    architecture, checkpoint = model.architecture, model.checkpoint
    assert checkpoint
    is_unet = isinstance(architecture, StableDiffusion)
    return {
        "is_unet": is_unet,
        "size_step": architecture.size_step,
        "variants": list(architecture.possible_variants()),
        "references": architecture.most_references(model.training),
        "max_clip_skip": architecture.clip_skip(architecture.max_clip_skip)[0],
        "controls": control_names(checkpoint, model_index) if is_unet or architecture.control_input else None,
        "ip_adapters": [entry.name for entry in adapter_entries(model_index)] if is_unet else None,
        "control_types": [*HINTS, *CONTROL_TYPES],
    }


def _described(profile: Profile, model: Model) -> str:
    """What a preset's profile covers when it is built for this model, or why it cannot be."""
    try:
        return profile_for(model, profile).describe()
    except RequestError as error:
        return str(error)


async def _estimate(
    topic: Literal["explain", "memory"], body: OwnGeneration, service: Service, client: Client
) -> dict[str, Any]:
    options, validator = service.options[client.user.name], service.validator
    with service.jobs.reserve(client):
        async with service.estimating:
            task = await validator.run(lambda: validator.validate(translate_body(body, options, validator)))
            result = await service.pool.estimate(EstimateRequest(topic, task))
    public: dict[str, Any] = service.for_client.of_json(result)
    return public


def _model_to_build(name: str, service: Service) -> Location | None:
    """The checkpoint of this name, or else the architecture."""
    try:
        return service.model_index.find("checkpoint", name, "models").path
    except RefusedError:
        if is_architecture_name(name):
            return name
        raise


def _engine(engine: Engine, store: EngineStore) -> dict[str, Any]:
    profile = engine.profile
    return {
        "name": engine.name,
        **asdict(engine.target),
        "profile": profile.spec(),
        **{axis: getattr(profile, axis)._asdict() for axis in ("width", "height", "batch", "tokens")},
        "memory_bytes": engine.memory_bytes,
        "pinned": store.pinned(engine.target) == engine.name,
    }
