"""Translates the body of an A1111 request into the pipeline's terms."""

from pathlib import Path
from typing import Any

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.tiny_vae import published_name
from impasto.pipeline.request import Request
from impasto.server.a1111.bodies import Generation
from impasto.server.a1111.controlnet import read_units
from impasto.server.a1111.hires import hires_settings
from impasto.server.a1111.options import A1111Options
from impasto.server.a1111.sampling import sampling_settings
from impasto.server.a1111.scripts import without_scripts
from impasto.server.a1111.sources import read_start, rounded_down
from impasto.server.a1111.styles import styled
from impasto.server.http_errors import RefusedError, unsupported
from impasto.server.model_index import ModelIndex
from impasto.server.validation import ParsedRequest, RequestValidator


def translate_body(body: Generation, options: A1111Options, validator: RequestValidator) -> ParsedRequest:
    """The request that a body stands for, for a user with these options."""
    model_index = validator.model_index
    options = body.options(options, model_index)
    checkpoint = validator.checkpoint(choice := body.model_choice(options.choice, model_index))
    notes = body.refuse_others()
    body = without_scripts(body, model_index, notes)
    start = read_start(body, checkpoint, notes)
    step = checkpoint.architecture.size_step
    noise_size = (body.seed_resize_from_w // step * step, body.seed_resize_from_h // step * step)
    if min(noise_size) > 0 and (noise_size != start.size or body.is_hires):
        raise unsupported("seed_resize_from_w", body.seed_resize_from_w, "Leave it out, or send -1.")
    controls, adapters = read_units(body.alwayson_scripts, checkpoint, model_index, start, notes)
    body = body.model_copy(update={"ip_adapter": [*body.ip_adapter, *adapters]})
    sampling = sampling_settings(body, options, checkpoint, model_index)
    refines = body.refiner_checkpoint not in ("", "None", "none")
    prompt, negative_prompt = styled(body.prompt, body.negative_prompt, body.styles, model_index.folder.root)
    request = Request(
        prompt=prompt,
        negative_prompt=negative_prompt,
        seed=body.seed,
        count=body.batch_size * body.n_iter,
        batch_size=body.batch_size,
        rng=options.rng,
        clip_skip=body.clip_skip or options.clip_skip,
        tile_size=body.tile_size and rounded_down(body.tile_size, checkpoint),
        tile_overlap=body.tile_overlap,
        control=controls or None,
        refiner=_refiner(body, model_index) if refines else None,
        refiner_switch=body.refiner_switch_at if refines else None,
        **start.settings,
        **_decoders(options, checkpoint, model_index, notes),
        **sampling,
        **(hires_settings(body, sampling, options.model, checkpoint, model_index) if body.is_hires else {}),
    )
    return ParsedRequest(choice, request, notes=tuple(notes), corrects_colours=options.corrects_colours)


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
