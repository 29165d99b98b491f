# mypy: disable-error-code="import-not-found"
"""Impasto's nodes for ComfyUI. Workflows store their class names."""

import logging
from typing import Any, get_args

import comfy.model_management
import comfy.utils
import torch

from impasto.engines.presets import PRESETS
from impasto.engines.store import EngineStore
from impasto.errors import ModelError
from impasto.families.training import Training
from impasto.graph.values import Precision
from impasto.hosts.adapter import device_options
from impasto.hosts.comfyui import accelerated_model, accelerated_vae, compute_dtype
from impasto.hosts.engine_actions import requested_profiles
from impasto.hosts.ldm import architecture_of, require_ldm_unet, with_graph_names
from impasto.hosts.tensors import HostTensor, UnsupportedError
from impasto.pipeline.builds.tune import build
from impasto.pipeline.events import Event, Note, Progress
from impasto.pipeline.model import Model, ModelOnDevice

_PRECISION = (
    ["auto", *get_args(Precision)],
    {"tooltip": "auto is the type that ComfyUI would compute in. An engine serves the precision it was built for."},
)
_NO_PRESET = "none"
_log = logging.getLogger("impasto")


class ImpastoModel:
    DESCRIPTION = "Runs the UNet of an SD 1, SD 2 or SDXL model on Impasto. The console names each pass's engine."
    CATEGORY, FUNCTION, RETURN_TYPES = "Impasto", "run", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",), "precision": _PRECISION}}

    def run(self, model: Any, precision: str = "auto") -> tuple[Any]:
        return (accelerated_model(model, precision),)


class ImpastoVae:
    DESCRIPTION = "Lets Impasto run VAE Decode for the VAE of SD 1, SD 2 or SDXL."
    CATEGORY, FUNCTION, RETURN_TYPES = "Impasto", "run", ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae": ("VAE",)}}

    def run(self, vae: Any) -> tuple[Any]:
        vae.throw_exception_if_invalid()
        return (accelerated_vae(vae),)


class ImpastoBuild:
    DESCRIPTION = "Tunes engines for this model's architecture, once. Any checkpoint or LoRA of it then uses them."
    CATEGORY, FUNCTION, RETURN_TYPES, OUTPUT_NODE = "Impasto", "run", ("MODEL",), True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        profiles = {"multiline": True, "tooltip": "One a line, such as name=hires,size=512:1024:1024,batch=1:1:4"}
        return {
            "required": {
                "model": ("MODEL",),
                "preset": (
                    [*PRESETS, _NO_PRESET],
                    {"tooltip": "Sizes to tune for: 512 or hires for SD 1, sdxl for SDXL."},
                ),
                "profiles": ("STRING", {"default": "", **profiles}),
                "precision": _PRECISION,
            }
        }

    def run(self, model: Any, preset: str, profiles: str = "", precision: str = "auto") -> dict[str, Any]:
        requested = requested_profiles([] if preset == _NO_PRESET else [preset], profiles)
        module, device = model.get_model_object("diffusion_model"), model.load_device
        try:
            require_ldm_unet(module)
            tensors = with_graph_names({name: HostTensor(weight, device) for name, weight in module.named_parameters()})
            described = Model(architecture_of(module, tensors), Training())
            setup = ModelOnDevice.open(described, device_options(device, compute_dtype(model), precision))
        except UnsupportedError as error:
            raise ModelError(f"No engine can be built, because {error}.") from None
        store, bar, lines = EngineStore(), comfy.utils.ProgressBar(1), []
        store.check_writable()

        def report(event: Event) -> None:
            comfy.model_management.throw_exception_if_processing_interrupted()
            if isinstance(event, Progress):
                bar.update_absolute(event.done, event.total)
            elif isinstance(event, Note):
                _log.warning("Impasto: %s", event.text)

        if any((found := store.find(setup.target, p.name)) is None or found.profile != p for p in requested):
            comfy.model_management.unload_all_models()  # ComfyUI fills the card with models it may want again
        with torch.inference_mode(False):
            for profile in requested:
                engine, built = build(setup, profile, store, report)
                lines.append(f"Engine {engine.name} [{profile.describe()}] is {'now' if built else 'already'} built.")
                _log.info("Impasto: %s", lines[-1])
        return {"ui": {"text": lines}, "result": (model,)}


NODE_CLASS_MAPPINGS = {"ImpastoModel": ImpastoModel, "ImpastoVae": ImpastoVae, "ImpastoBuild": ImpastoBuild}
NODE_DISPLAY_NAME_MAPPINGS = {
    "ImpastoModel": "Impasto",
    "ImpastoVae": "Impasto VAE",
    "ImpastoBuild": "Impasto: Build Engines",
}
