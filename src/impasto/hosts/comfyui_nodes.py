# mypy: disable-error-code="import-not-found"
"""Impasto's nodes for ComfyUI. Workflows store their class names."""

import logging
from typing import Any, get_args

import torch

from impasto.engines.presets import PRESETS
from impasto.engines.store import EngineStore
from impasto.errors import ModelError
from impasto.graph.values import Precision
from impasto.hosts.adapter import device_options, usual_model
from impasto.hosts.engine_actions import requested_profiles
from impasto.hosts.tensors import UnsupportedError
from impasto.hosts.versions import first_missing, unknown_host
from impasto.pipeline.builds.profiles import profile_for
from impasto.pipeline.builds.tune import build
from impasto.pipeline.devices import AttentionMode
from impasto.pipeline.events import Event, Note, Progress
from impasto.pipeline.model import ModelOnDevice

_PRECISION = (
    ["auto", *get_args(Precision)],
    {"tooltip": "auto is the type that ComfyUI would compute in. An engine serves the precision it was built for."},
)
_ATTENTION = {
    "attention": (
        list(get_args(AttentionMode)),
        {"tooltip": "8bit speeds up transformers on NVIDIA cards, and changes the picture slightly."},
    )
}
_NO_PRESET = "none"
_log = logging.getLogger("impasto")
_NEEDED = {
    "comfy.lora": "calculate_weight",
    "comfy.model_management": "current_loaded_models free_memory load_models_gpu loaded_models "
    "minimum_inference_memory unload_all_models",
    "comfy.model_patcher": "ModelPatcher.add_wrapper_with_key ModelPatcher.add_callback_with_key",
    "comfy.patcher_extension": "CallbacksMP.ON_DETACH WrappersMP.PREPARE_SAMPLING WrappersMP.DIFFUSION_MODEL",
}

# In a ComfyUI that lacks any of those the nodes pass their inputs on, so that workflows still run.
if _missing := first_missing(_NEEDED):
    _log.warning("Impasto: %s", unknown_host("ComfyUI", _missing))
else:
    import comfy.model_management
    import comfy.utils

    from impasto.hosts.comfyui import accelerated_model, accelerated_vae, architecture_of_model, compute_dtype


class ImpastoModel:
    DESCRIPTION = "Runs the model's UNet or transformer on Impasto. The console names each pass's engine."
    CATEGORY, FUNCTION, RETURN_TYPES = "Impasto", "run", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",), "precision": _PRECISION}, "optional": _ATTENTION}

    def run(self, model: Any, precision: str = "auto", attention: str = "auto") -> tuple[Any]:
        return (model if _missing else accelerated_model(model, precision, attention),)


class ImpastoVae:
    DESCRIPTION = "Lets Impasto run VAE Decode for the VAE of SD 1, SD 2 or SDXL."
    CATEGORY, FUNCTION, RETURN_TYPES = "Impasto", "run", ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae": ("VAE",)}}

    def run(self, vae: Any) -> tuple[Any]:
        if _missing:
            return (vae,)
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
                    {"tooltip": "Sizes to tune for: 512 or hires for SD 1, sdxl for SDXL, 1024 for transformers."},
                ),
                "profiles": ("STRING", {"default": "", **profiles}),
                "precision": _PRECISION,
            },
            "optional": _ATTENTION,
        }

    def run(
        self, model: Any, preset: str, profiles: str = "", precision: str = "auto", attention: str = "auto"
    ) -> dict[str, Any]:
        if _missing:
            return {"ui": {"text": [unknown_host("ComfyUI", _missing)]}, "result": (model,)}
        requested = requested_profiles([] if preset == _NO_PRESET else [preset], profiles)
        try:
            described = usual_model(architecture_of_model(model))
            setup = ModelOnDevice.open(described, device_options(model.load_device, compute_dtype(model), precision))
        except UnsupportedError as error:
            raise ModelError(f"No engine can be built, because {error}.") from None
        setup = setup.with_attention(attention)
        requested = tuple(profile_for(described, profile) for profile in requested)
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
