"""The settings that a PNG records, under A1111's names."""

from collections.abc import Callable
from pathlib import Path

from impasto._version import __version__
from impasto.pipeline.model import ModelOnDevice
from impasto.pipeline.png_text.syntax import format_hashes, format_parameters, title
from impasto.pipeline.prepare import PreparedRequest
from impasto.sampling.schedules import schedule_label


def parameters_text(
    setup: ModelOnDevice, prepared: PreparedRequest, seed: int, hash_of: Callable[[Path], str | None]
) -> str:
    settings, request, model = prepared.settings, prepared.settings.request, setup.model.checkpoint
    assert model is not None
    fields: dict[str, object] = {
        "Steps": settings.steps,
        "Sampler": settings.sampler.label,
        "Schedule type": schedule_label(settings.scheduler),
        "Shift": settings.shift and f"{settings.shift:.10g}",
        "CFG scale": f"{settings.cfg_scale:.10g}",
        "Seed": seed,
        "Size": "{}x{}".format(*settings.sizes[0]),
        "Model hash": hash_of(model.path),
        "Model": model.name,
        "Prediction": model.given_prediction,
        "Clip skip": settings.clip_skip if settings.clip_skip > 1 else None,
        "RNG": {"philox": "NV", "cpu": "CPU"}[request.rng],
    }
    if settings.source:
        fields["Denoising strength"] = f"{settings.source.strength:.10g}"
    if request.hires_scale is not None:
        upscaler = settings.addons.get("upscaler")
        fields |= {
            "Denoising strength": f"{request.hires_strength:.10g}",
            "Hires upscale": f"{float(request.hires_scale):.10g}",
            "Hires steps": request.hires_steps or None,
            "Hires upscaler": upscaler.name if upscaler else "Lanczos" if settings.via_pixels else "Latent",
        }
    if settings.refiner:
        fields["Refiner"] = title(settings.refiner.name, hash_of(settings.refiner.path))
        fields["Refiner switch at"] = f"{settings.refiner_switch:.10g}"
    fields["Lora hashes"] = format_hashes((name, hash_of(use.path)) for name, use in prepared.named_loras)
    fields["TI hashes"] = format_hashes((each.name, each.digest) for each in prepared.embeddings)
    fields["Weight type"] = setup.options.type
    fields["VAE Decoder"] = "TAESD" if "taesd" in settings.addons else None
    for conditioner in settings.conditioners:
        fields |= conditioner.png_fields()
    return format_parameters(prepared.prompt, prepared.negative_prompt, fields | {"Version": f"Impasto {__version__}"})
