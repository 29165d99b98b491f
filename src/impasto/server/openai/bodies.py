"""The bodies of OpenAI's generations and edits."""

from typing import Annotated, Any, ClassVar, Literal

from fastapi import Request
from pydantic import Field, ValidationError, model_validator
from starlette.formparsers import MultiPartException, MultiPartParser

from impasto.server import pictures
from impasto.server.config import MAX_BODY_BYTES
from impasto.server.fields import FewTexts, OwnFields
from impasto.server.http_errors import RefusedError, invalid
from impasto.server.job import MOST_PREVIEWS
from impasto.server.tasks import Format

Quality = Literal["auto", "low", "medium", "standard", "high", "hd", "xhigh", "max"]
_MOST_PARTS = 64


class ImageGeneration(OwnFields):
    HARMLESS: ClassVar = ("user", "safety_identifier", "moderation", "input_fidelity")
    NEUTRAL: ClassVar = {"background": ("auto", "opaque")}

    prompt: str
    model: str = Field("", description="A checkpoint. Default, and for OpenAI's own names: the one in use.")
    n: Annotated[int, Field(ge=1)] = 1
    size: str = Field("auto", pattern=r"^(auto|[0-9]{1,5}x[0-9]{1,5})$")
    quality: Quality = Field("auto", description="Scales the model's usual steps.")
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Format = "png"
    output_compression: Annotated[int, Field(ge=0, le=100)] = 100
    stream: bool = False
    partial_images: Annotated[int, Field(ge=0, le=MOST_PREVIEWS)] = 0

    # These fields are not OpenAI's. Those that are left out take the model's defaults.
    negative_prompt: str = ""
    seed: int | None = None
    steps: int | None = None
    cfg_scale: float | None = None
    sampler: str | None = None
    scheduler: str | None = None


class ImageEdit(ImageGeneration):
    image: FewTexts = Field(min_length=1, description="The picture to edit, and then any reference pictures.")
    mask: str = Field("", description="Transparent where the first picture is repainted.")
    strength: float | None = Field(None, description="How much changes. This field is not OpenAI's.")

    @model_validator(mode="before")
    @classmethod
    def _unpack_urls(cls, given: Any) -> Any:
        """In JSON, pictures come as `images: [{"image_url": data URI}]`, and the mask likewise."""

        def unpacked(value: Any) -> Any:
            return value.get("image_url", value) if isinstance(value, dict) else value

        if not isinstance(given, dict):
            return given
        fields = {name: unpacked(value) if name == "mask" else value for name, value in given.items()}
        if isinstance(fields.get("images"), list):
            fields["image"] = list(map(unpacked, fields.pop("images")))
        return fields


class _FormParser(MultiPartParser):
    spool_max_size = MAX_BODY_BYTES  # so that no upload goes to the disk


async def read_edit(request: Request) -> ImageEdit:
    """An edit from a form with files, or from JSON."""
    is_form = request.headers.get("content-type", "").startswith("multipart/form-data")
    try:
        return ImageEdit.model_validate(await (_form_fields(request) if is_form else request.json()))
    except ValidationError as error:
        raise invalid(error.errors()) from None
    except (MultiPartException, ValueError, RecursionError):
        raise RefusedError(400, "The body must be multipart/form-data, or a JSON object.") from None


async def _form_fields(request: Request) -> dict[str, Any]:
    form = await _FormParser(request.headers, request.stream(), max_files=_MOST_PARTS, max_fields=_MOST_PARTS).parse()
    found: dict[str, list[str]] = {}
    for name, value in form.multi_items():
        text = value if isinstance(value, str) else pictures.as_base64(await value.read())
        found.setdefault(name.removesuffix("[]"), []).append(text)
    await form.close()
    return {name: values if values[1:] else values[0] for name, values in found.items()}
