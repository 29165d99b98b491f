"""Translates the body of an A1111 request into the pipeline's terms."""

import math
from pathlib import Path
from typing import Any

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.tiny_vae import published_name
from impasto.pipeline.request import UPSCALERS, Request
from impasto.server.a1111.bodies import Generation
from impasto.server.a1111.options import A1111Options
from impasto.server.a1111.sampling import sampling_settings
from impasto.server.a1111.scripts import controls
from impasto.server.a1111.sources import Img2ImgInput, read_source, start_picture
from impasto.server.a1111.styles import styled
from impasto.server.colours import ColourCorrection
from impasto.server.http_errors import RefusedError, unsupported
from impasto.server.model_index import ModelIndex
from impasto.server.resize import Size
from impasto.server.tasks import OutputOptions
from impasto.server.validation import ParsedRequest, RequestValidator, check_size


def translate_body(body: Generation, options: A1111Options, validator: RequestValidator) -> ParsedRequest:
    """The request that a body stands for, for a user with these options."""
    model_index = validator.model_index
    options = body.options(options, model_index)
    checkpoint = validator.checkpoint(choice := body.model_choice(options.choice, model_index))
    notes, step = body.refuse_others(), checkpoint.architecture.size_step
    if body.mask and not body.init_images:
        raise RefusedError(422, "A mask was sent without init_images. Send both, to img2img.", field="mask")
    whole = start_picture(body) if body.init_images else None
    asked = _asked_size(body, checkpoint, whole.size if whole else None)
    width, height = size = (max(step, asked[0] // step * step), max(step, asked[1] // step * step))
    check_size(*size)
    if size != asked:
        notes.append(f"The size is rounded down to {width}x{height}.")
    noise_size = (body.seed_resize_from_w // step * step, body.seed_resize_from_h // step * step)
    if min(noise_size) > 0 and (noise_size != size or body.is_hires):
        raise unsupported("seed_resize_from_w", body.seed_resize_from_w, "Leave it out, or send -1.")
    source = read_source(body, whole, size) if whole else Img2ImgInput()
    follows_reference = body.reference and not whole and not body.model_fields_set & {"width", "height"}
    sampling = sampling_settings(body, options, checkpoint)
    usual = checkpoint.architecture.defaults(checkpoint.training)
    refines = body.refiner_checkpoint not in ("", "None", "none")
    prompt, negative_prompt = styled(body.prompt, body.negative_prompt, body.styles, model_index.folder.root)
    request = Request(
        prompt=prompt,
        negative_prompt=negative_prompt,
        width=None if follows_reference else width,
        height=None if follows_reference else height,
        seed=body.seed,
        count=body.batch_size * body.n_iter,
        batch_size=body.batch_size,
        rng=options.rng,
        clip_skip=body.clip_skip or options.clip_skip,
        image=source.picture,
        mask=source.mask,
        strength=body.given("denoising_strength", usual.strength) if source.picture else None,
        control=controls(body.alwayson_scripts, model_index, size, source, notes) or None,
        refiner=_refiner(body, model_index) if refines else None,
        refiner_switch=body.refiner_switch_at if refines else None,
        **_decoders(options, checkpoint, model_index, notes),
        **sampling,
        **(_hires(body, size, step, sampling, options, model_index) if body.is_hires else {}),
    )
    colours = ColourCorrection(source.picture, source.mask) if source.picture and options.corrects_colours else None
    recorded = {**source.recorded, "Color correction": True} if colours else source.recorded
    output = OutputOptions(region=source.region, recorded=recorded, colours=colours)
    return ParsedRequest(choice, request, output, (*notes, *source.notes))


def _asked_size(body: Generation, checkpoint: Checkpoint, start: Size | None) -> Size:
    """A side that is left out is the picture's or the model's own. A1111's routes give the models that it runs 512."""
    if body.A1111_DEFAULTS and checkpoint.training.variant is None:
        return body.width, body.height
    width, height = start or (checkpoint.training.native_size,) * 2
    return body.given("width", width), body.given("height", height)


def _decoders(
    options: A1111Options, checkpoint: Checkpoint, model_index: ModelIndex, notes: list[str]
) -> dict[str, Any]:
    """The request's previews, and its use of TAESD for them and for its pictures."""
    previews = options.previews and options.preview_steps > 0
    settings: dict[str, Any] = {"preview_every": options.preview_steps if previews else None}
    uses = {"taesd": options.decoder == "TAESD", "previewer": previews and options.previewer == "TAESD"}
    if not any(uses.values()):
        return settings
    name = published_name(checkpoint.architecture, checkpoint.training)
    entries = {entry.stem.lower(): entry for entry in model_index.entries("TAESD")}
    if found := entries.get(f"{name}_decoder") or entries.get(str(name)):
        return settings | {keyword: found.path for keyword, is_used in uses.items() if is_used}
    missing = f"The server has no {name}_decoder in a folder VAE-taesd or vae_approx within --models"
    if uses["taesd"]:
        raise RefusedError(422, f"{missing}. Set sd_vae_decode_method to Full.", field="sd_vae_decode_method")
    notes.append(f"{missing}, so the previews are approximate.")
    return settings


def _refiner(body: Generation, model_index: ModelIndex) -> Path:
    if (path := model_index.find("checkpoint", body.refiner_checkpoint, "refiner_checkpoint").path) is None:
        raise unsupported("refiner_checkpoint", body.refiner_checkpoint)
    return path


def _hires(
    body: Generation, size: Size, step: int, sampling: dict[str, Any], options: A1111Options, model_index: ModelIndex
) -> dict[str, Any]:
    same = {
        "hr_checkpoint_name": ("", "Use same checkpoint", options.model.title, options.model.file, options.model.name),
        "hr_prompt": ("", body.prompt),
        "hr_negative_prompt": ("", body.negative_prompt),
        "hr_cfg": (None, sampling["cfg_scale"]),
        "hr_distilled_cfg": (None, body.hr_distilled_cfg if sampling["guidance"] is None else sampling["guidance"]),
    }
    for name, values in same.items():
        if getattr(body, name) not in values:
            raise unsupported(
                name, getattr(body, name), "The second pass has the model, prompts and guidance of the first."
            )
    name = body.hr_upscaler.lower()
    upscaler: str | Path | None = {"": "latent", "none": "lanczos"}.get(name, name)  # A1111's "None" is Lanczos too
    if upscaler not in UPSCALERS:
        try:
            upscaler = model_index.find("upscaler", body.hr_upscaler).path
        except RefusedError:
            raise unsupported(
                "hr_upscaler", body.hr_upscaler, "Use one of /sdapi/v1/latent-upscale-modes or upscalers."
            ) from None
    return {
        "hires_scale": _hires_scale(body, size, step),
        "hires_steps": body.hr_second_pass_steps or None,
        "hires_strength": body.denoising_strength,
        "hires_upscaler": upscaler,
    }


def _hires_scale(body: Generation, size: Size, step: int) -> float:
    targets = [
        (target, side) for target, side in zip((body.hr_resize_x, body.hr_resize_y), size, strict=True) if target
    ]
    if not targets:
        return body.hr_scale
    scale = math.ceil(max(target / side for target, side in targets) * 1e6) / 1e6  # rounded up, since sides round down
    if any(int(side * scale) // step != target // step for target, side in targets):
        way_out = f"The second pass keeps the proportions of {size[0]}x{size[1]}, so give only hr_resize_x."
        raise unsupported("hr_resize_y", body.hr_resize_y, way_out)
    return scale
