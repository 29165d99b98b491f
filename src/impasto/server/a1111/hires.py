"""The fields of an A1111 request that describe hires fix."""

from pathlib import Path
from typing import Any

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.pipeline.request import UPSCALERS
from impasto.server.a1111.bodies import Generation
from impasto.server.a1111.sources import rounded_down
from impasto.server.a1111.styles import styled
from impasto.server.http_errors import RefusedError, unsupported
from impasto.server.model_index import ModelEntry, ModelIndex


def hires_settings(
    body: Generation, sampling: dict[str, Any], model: ModelEntry, checkpoint: Checkpoint, model_index: ModelIndex
) -> dict[str, Any]:
    """The request's keywords. `sampling` are those of the first pass."""
    same = {
        "hr_checkpoint_name": ("", "Use same checkpoint", model.title, model.file, model.name),
        "hr_cfg": (None, sampling["cfg_scale"]),
        "hr_distilled_cfg": (None, body.hr_distilled_cfg if sampling["guidance"] is None else sampling["guidance"]),
    }
    for name, values in same.items():
        if getattr(body, name) not in values:
            raise unsupported(name, getattr(body, name), "The second pass has the model and guidance of the first.")
    width, height = (rounded_down(side, checkpoint) if side else None for side in (body.hr_resize_x, body.hr_resize_y))
    prompt, negative = styled(body.hr_prompt, body.hr_negative_prompt, body.styles, model_index.folder.root)
    # A1111's strength and upscaler would spoil a picture that exists already, or that is cut into tiles.
    is_usual = body.has_a1111_defaults(checkpoint) and not body.firstpass_image and not body.tile_size
    return {
        "hires_scale": None if width or height else body.hr_scale,
        "hires_width": width,
        "hires_height": height,
        "hires_steps": body.hr_second_pass_steps or None,
        "hires_strength": body.denoising_strength if is_usual else body.given("denoising_strength", None),
        "hires_upscaler": _upscaler(body.given("hr_upscaler", ""), model_index),
        "hires_prompt": prompt if body.hr_prompt else None,
        "hires_negative_prompt": negative if body.hr_negative_prompt else None,
    }


def _upscaler(name: str, model_index: ModelIndex) -> str | Path | None:
    if name.lower() in ("", "none", *UPSCALERS):
        return "lanczos" if name.lower() == "none" else name.lower() or None  # A1111's "None" is Lanczos too
    try:
        return model_index.find("upscaler", name).path
    except RefusedError:
        raise unsupported("hr_upscaler", name, "Use one of /sdapi/v1/latent-upscale-modes or upscalers.") from None
