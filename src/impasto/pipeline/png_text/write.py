"""The settings that a PNG records, under A1111's names."""

from collections.abc import Callable
from pathlib import Path

from impasto._version import __version__
from impasto.pipeline.conditioning.controlnet import OpenControl
from impasto.pipeline.model import ModelOnDevice
from impasto.pipeline.png_text.syntax import format_hashes, format_parameters, plain, title
from impasto.pipeline.prepare import PreparedRequest
from impasto.sampling.schedules import schedule_label


def parameters_text(
    setup: ModelOnDevice, order: PreparedRequest, seed: int, hash_of: Callable[[Path], str | None]
) -> str:
    settings, request, model = order.settings, order.settings.request, setup.model.checkpoint
    assert model is not None
    fields: dict[str, object] = {
        "Steps": settings.steps,
        "Sampler": settings.sampler.label,
        "Schedule type": schedule_label(settings.scheduler),
        "CFG scale": f"{settings.cfg_scale:.10g}",
        "Seed": seed,
        "Size": "{}x{}".format(*settings.sizes[0]),
        "Model hash": hash_of(model.path),
        "Model": model.name,
        "Clip skip": settings.clip_skip if settings.clip_skip > 1 else None,
        "RNG": {"philox": "NV", "cpu": "CPU"}[request.rng],
    }
    if settings.source:
        fields["Denoising strength"] = f"{settings.source.strength:.10g}"
        fields["Mask blur"] = None if settings.source.mask is None else 0  # how A1111's text shows inpainting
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
    fields["Lora hashes"] = format_hashes((name, hash_of(use.path)) for name, use in order.named_loras)
    fields["TI hashes"] = format_hashes((each.name, each.digest) for each in order.embeddings)
    fields["Weight type"] = setup.options.type
    fields["VAE Decoder"] = "TAESD" if "taesd" in settings.addons else None
    fields |= {f"ControlNet {number}": _control(control) for number, control in enumerate(settings.controls)}
    return format_parameters(order.prompt, request.negative_prompt, fields | {"Version": f"Impasto {__version__}"})


def _control(control: OpenControl) -> str:
    """As A1111's ControlNet extension writes a unit."""
    low, high = control.thresholds or (None, None)
    fields = {
        "Module": "canny" if control.thresholds else "none",
        "Model": title(plain(control.addon.name), control.digest),
        "Weight": control.weight,
        "Resize Mode": "Crop and Resize",
        "Threshold A": low,
        "Threshold B": high,
        "Guidance Start": control.start,
        "Guidance End": control.end,
        "Pixel Perfect": True,
        "Control Mode": "Balanced",
    }
    return ", ".join(f"{key}: {value}" for key, value in fields.items() if value is not None)
