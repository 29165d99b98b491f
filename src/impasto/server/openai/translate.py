"""Translates the body of an OpenAI request into the pipeline's terms."""

import math
import re
from dataclasses import replace

from PIL import Image, ImageOps

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.engines.profile import MAX_SIZE
from impasto.pipeline.checks import listed
from impasto.pipeline.request import Request
from impasto.server import pictures
from impasto.server.a1111.options import A1111Options
from impasto.server.http_errors import RefusedError
from impasto.server.model_index import ModelEntry, ModelIndex
from impasto.server.openai.bodies import ImageEdit, ImageGeneration, Quality
from impasto.server.tasks import OutputOptions
from impasto.server.validation import ParsedRequest, RequestValidator

_MOST_AT_ONCE = 4
_OPENAI_MODELS = re.compile(r"dall-e-\d|(chat)?gpt-image-[\w.-]+")
_STEP_FACTORS: dict[Quality, float] = {"low": 0.5, "high": 1.5, "hd": 1.5, "xhigh": 2, "max": 3}
_LARGE = 2  # times the area that the model was trained on


def find_model(name: str, options: A1111Options, model_index: ModelIndex) -> ModelEntry:
    if not name or (_OPENAI_MODELS.fullmatch(name) and not model_index.match("checkpoint", name)):
        return options.model
    return model_index.find("checkpoint", name, "model")


def translate_image_body(body: ImageGeneration, options: A1111Options, validator: RequestValidator) -> ParsedRequest:
    body.refuse_others()
    model_index = validator.model_index
    choice = body.model_choice(options.for_model(find_model(body.model, options, model_index)).choice, model_index)
    checkpoint, steps = validator.checkpoint(choice), body.steps
    usual = checkpoint.architecture.defaults(checkpoint.training).steps
    if steps is None and body.quality in _STEP_FACTORS:
        steps = math.ceil(usual * _STEP_FACTORS[body.quality])
    width, height = (None, None) if body.size == "auto" else map(int, body.size.split("x"))
    request = Request(
        width=width,
        height=height,
        steps=steps,
        count=body.n,
        batch_size=min(body.n, _MOST_AT_ONCE),
        preview_every=max(1, (steps or usual) // (body.partial_images + 1)) if body.partial_images else None,
        **body.model_dump(include={"prompt", "negative_prompt", "seed", "cfg_scale", "sampler", "scheduler"}),
        **body.own_settings(model_index),
    )
    parsed = ParsedRequest(choice, request, OutputOptions(body.output_format, body.output_compression))
    return _as_edit(parsed, body, checkpoint) if isinstance(body, ImageEdit) else parsed


def _as_edit(parsed: ParsedRequest, body: ImageEdit, checkpoint: Checkpoint) -> ParsedRequest:
    """With a mask, the first picture is inpainted. Without one it is a reference, or else where img2img starts."""
    first, *others = pictures.decode_all(body.image, "image")
    request, edits = parsed.request, checkpoint.architecture.most_references(checkpoint.training)
    references = [*others, *listed(request.reference)]
    if others and not edits:
        text = f"{checkpoint.name} takes one picture. Several need a model that edits, such as FLUX.2 klein."
        raise RefusedError(422, text, field="image")
    if edits and not body.mask and body.strength is None:
        return replace(parsed, request=replace(request, reference=[first, *references]))

    mask = _transparent_part(pictures.decode(body.mask, "mask", colours=False) if body.mask else first)
    if body.mask and mask is None:
        raise RefusedError(422, "The mask has no transparent pixels. Erase the parts that should change.", field="mask")
    strength = 1.0 if mask and body.strength is None else body.strength
    request = replace(request, image=first, mask=mask, strength=strength, reference=references or None)
    step, native = checkpoint.architecture.size_step, checkpoint.training.native_size
    if request.width is not None or (area := first.width * first.height) <= _LARGE * native**2:
        return replace(parsed, request=request)
    # A photograph is worked on at the model's size, and what is repainted goes back into the whole of it.
    width, height = (max(1, round(side * native / math.sqrt(area) / step)) * step for side in first.size)
    request = replace(request, width=width, height=height)
    if mask:
        return replace(parsed, request=replace(request, only_masked=True, mask_padding=MAX_SIZE, mask_blur=0))
    return replace(parsed, request=replace(request, resize_mode="stretch"))


def _transparent_part(picture: Image.Image) -> Image.Image | None:
    """White where the picture is transparent. None if it is nowhere wholly so."""
    alpha = picture.getchannel("A")
    return ImageOps.invert(alpha) if alpha.getextrema()[0] == 0 else None
