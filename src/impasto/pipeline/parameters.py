"""The settings that a PNG records, under A1111's names."""

from impasto._version import __version__
from impasto.pipeline.infotext import format_parameters
from impasto.pipeline.request import Settings
from impasto.sampling.schedules import schedule_label


def parameters_text(settings: Settings, seed: int, model: str, model_hash: str | None) -> str:
    request = settings.request
    fields: dict[str, object] = {
        "Steps": settings.steps,
        "Sampler": settings.sampler.label,
        "Schedule type": schedule_label(settings.scheduler),
        "CFG scale": f"{settings.cfg_scale:.10g}",
        "Seed": seed,
        "Size": "{}x{}".format(*settings.sizes[0]),
        "Model hash": model_hash,
        "Model": model,
        "Clip skip": settings.clip_skip if settings.clip_skip > 1 else None,
        "RNG": {"philox": "NV", "cpu": "CPU"}[request.rng],
    }
    if settings.source:
        fields["Denoising strength"] = f"{settings.source.strength:.10g}"
        fields["Mask blur"] = None if settings.source.mask is None else 0  # how A1111's text shows inpainting
    if request.hires_scale is not None:
        fields |= {
            "Denoising strength": f"{request.hires_strength:.10g}",
            "Hires upscale": f"{float(request.hires_scale):.10g}",
            "Hires steps": request.hires_steps or None,
            "Hires upscaler": "Lanczos" if settings.lanczos else "Latent",
        }
    return format_parameters(request.prompt, request.negative_prompt, fields | {"Version": f"Impasto {__version__}"})
