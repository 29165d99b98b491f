"""The lists that clients ask for when they start. A path is given only within its folder."""

from typing import Any

from fastapi import APIRouter

from impasto.pipeline.conditioning.control_unit import MAX_CONTROLS
from impasto.pipeline.request import LATENT_UPSCALERS
from impasto.sampling.samplers import SAMPLERS, automatic_schedule
from impasto.sampling.schedules import SCHEDULES, schedule_label
from impasto.server.a1111.controlnet import MODULES
from impasto.server.a1111.scripts import ALWAYS_ON, CONTROLNET, SELECTABLE, upscaler_names
from impasto.server.a1111.styles import read_styles
from impasto.server.service import ServiceDep

router = APIRouter(tags=["A1111"])
Rows = list[dict[str, Any]]


@router.get("/sdapi/v1/sd-models")
def checkpoints(service: ServiceDep) -> Rows:
    """The checkpoints. A file's hash is known once it has been used."""
    return [
        {
            "title": entry.title,
            "model_name": entry.name,
            "hash": (digest := entry.sha256) and digest[:10],
            "sha256": digest,
            "filename": entry.file,
            "config": None,
        }
        for entry in service.model_index.entries("checkpoint")
    ]


@router.get("/sdapi/v1/samplers")
def samplers() -> Rows:
    return [
        {
            "name": each.label,
            "aliases": [each.name, *each.aliases],
            "options": {"scheduler": own} if (own := automatic_schedule(each)) else {},
        }
        for each in SAMPLERS
    ]


@router.get("/sdapi/v1/schedulers")
def schedulers() -> Rows:
    labels = {"automatic": "Automatic", **{name: schedule_label(name) for name in SCHEDULES}}
    rest = {"aliases": None, "default_rho": -1, "need_inner_model": False}
    return [{"name": name, "label": label, **rest} for name, label in labels.items()]


@router.get("/sdapi/v1/upscalers")
def upscalers(service: ServiceDep) -> Rows:
    names = upscaler_names(service.model_index)
    return [{"name": name, "model_name": None, "model_path": None, "model_url": None, "scale": None} for name in names]


@router.get("/sdapi/v1/latent-upscale-modes")
def latent_upscalers() -> Rows:
    return [{"name": name.capitalize()} for name in LATENT_UPSCALERS]


@router.get("/sdapi/v1/sd-vae")
def vaes(service: ServiceDep) -> Rows:
    return [{"model_name": entry.file, "filename": entry.file} for entry in service.model_index.entries("VAE")]


@router.get("/sdapi/v1/sd-modules")
def modules(service: ServiceDep) -> Rows:
    """The VAEs and text encoders, as Forge lists them for `forge_additional_modules`."""
    entries = service.model_index.entries("VAE") + service.model_index.entries("text encoder")
    return [{"model_name": entry.file, "filename": entry.file} for entry in entries]


@router.get("/sdapi/v1/loras")
def loras(service: ServiceDep) -> Rows:
    entries = service.model_index.entries("LoRA")
    return [{"name": entry.stem, "alias": entry.stem, "path": entry.file, "metadata": {}} for entry in entries]


@router.get("/sdapi/v1/embeddings")
def embeddings(service: ServiceDep) -> dict[str, Any]:
    """The embeddings. Their files are not opened, so their details are null."""
    details = dict.fromkeys(("step", "sd_checkpoint", "sd_checkpoint_name", "shape", "vectors"))
    return {"loaded": {entry.stem: details for entry in service.model_index.entries("embedding")}, "skipped": {}}


@router.get("/sdapi/v1/prompt-styles")
def styles(service: ServiceDep) -> Rows:
    return [style._asdict() for style in read_styles(service.model_index.folder.root).values()]


@router.get("/sdapi/v1/scripts")
def scripts() -> dict[str, list[str]]:
    return {"txt2img": [CONTROLNET, *ALWAYS_ON], "img2img": [*SELECTABLE, CONTROLNET, *ALWAYS_ON]}


@router.get("/sdapi/v1/cmd-flags")
def flags() -> dict[str, Any]:
    return {"api": True}


@router.get("/controlnet/model_list")
def controlnets(service: ServiceDep) -> dict[str, list[str]]:
    entries = service.model_index.entries("ControlNet") + service.model_index.entries("IP-Adapter")
    return {"model_list": [entry.name for entry in entries]}


@router.get("/controlnet/module_list")
def preprocessors() -> dict[str, list[str]]:
    return {"module_list": list(MODULES)}


@router.get("/controlnet/version")
def controlnet_version() -> dict[str, int]:
    """The version of the ControlNet extension's API. Clients ask for it to learn whether the extension is there."""
    return {"version": 3}


@router.get("/controlnet/settings")
def controlnet_settings() -> dict[str, int]:
    return {"control_net_unit_count": MAX_CONTROLS}


def _none() -> Rows:
    """Impasto has none of these."""
    return []


def _refresh() -> None:
    """There is nothing to do, since every list is read afresh."""


for _name in ("hypernetworks", "face-restorers", "realesrgan-models", "script-info", "extensions"):
    router.add_api_route(f"/sdapi/v1/{_name}", _none, name=_name)
for _name in ("refresh-checkpoints", "refresh-vae", "refresh-loras", "refresh-embeddings"):
    router.add_api_route(f"/sdapi/v1/{_name}", _refresh, name=_name, methods=["POST"])
