"""The base of request bodies: a field is used, or has no effect on the picture, or is refused by name."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from impasto.families.training import Prediction
from impasto.pipeline.checks import listed
from impasto.pipeline.devices import AttentionMode
from impasto.server import pictures
from impasto.server.adapters import SentAdapter, open_adapters
from impasto.server.http_errors import unsupported
from impasto.server.model_index import ModelChoice, ModelIndex
from impasto.server.request_log import current_entry
from impasto.text.prompts import MAX_CHARACTERS

_MOST_NAMED = 20
# These go to the pipeline as they are.
_KEYWORDS = (
    *("guidance", "shift", "variation_seed", "variation_strength"),
    *("cfg_rescale", "pag_scale", "freeu", "freeu_version", "seamless", "step_cache", "attention"),
)

FewTexts = Annotated[list[str], BeforeValidator(listed), Field(max_length=16)]  # a single one needs no list


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False, protected_namespaces=())

    HARMLESS: ClassVar[Collection[str]] = ()  # fields that never change a picture
    NEUTRAL: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # fields, with the values at which they change nothing
    IGNORES_UNKNOWN: ClassVar[bool] = False  # otherwise an unknown field must be empty, zero or false

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given

    @model_validator(mode="before")
    @classmethod
    def _keep_prompts_from_the_log(cls, given: Any) -> Any:
        if isinstance(given, dict):
            texts = (value for key, value in given.items() if "prompt" in key.lower() or key == "infotext")
            current_entry().prompts += (str(text)[: 2 * MAX_CHARACTERS] for text in texts)
        return given

    def neutral_values(self) -> Mapping[str, tuple[Any, ...]]:
        return self.NEUTRAL

    def refuse_others(self, within: str = "") -> list[str]:
        """Refuse the undeclared fields that could change a picture, and give a note on those that are ignored."""
        neutral, unknown = self.neutral_values(), []
        for name, value in (self.model_extra or {}).items():
            if name in neutral:
                if value not in neutral[name]:
                    raise unsupported(within + name, value, f"Leave it out, or send {neutral[name][0]!r}.")
            elif value and name not in self.HARMLESS:
                if not self.IGNORES_UNKNOWN:
                    raise unsupported(within + name, value)
                unknown.append(within + ascii(name[:60])[1:-1])
        return [f"Unknown fields are ignored, as in A1111: {', '.join(unknown[:_MOST_NAMED])}."] if unknown else []


class OwnFields(RequestBody):
    """Impasto's own fields, which every API takes under the names of Python's keywords."""

    text_encoders: FewTexts = Field([], description="Text encoders, in place of the model's own.")
    variant: str | None = Field(None, max_length=40, description="Such as turbo, where the model's file cannot tell.")
    prediction: Prediction | None = Field(None, description="What the model predicts, in place of what it says.")
    guidance: float | None = Field(None, description="The embedded guidance of a model that has it.")
    shift: float | None = Field(None, description="A flow model's shift, in place of its own.")
    variation_seed: int | None = Field(None, description="It counts up, and every picture keeps the seed.")
    variation_strength: float | None = Field(None, description="How far the noise turns toward the variation seed's.")
    cfg_rescale: float | None = Field(None, description="From 0 to 1. It undoes the burning of strong guidance.")
    pag_scale: float | None = Field(None, description="Perturbed-attention guidance.")
    freeu: tuple[float, float, float, float] | None = Field(None, description="FreeU's b1, b2, s1 and s2.")
    freeu_version: int | None = Field(None, description="1 as in diffusers, or 2 as in Forge.")
    seamless: bool = Field(False, description="Whether copies of the picture join without a seam.")
    step_cache: float | None = Field(None, description="The change below which a step's later blocks are skipped.")
    attention: AttentionMode | None = Field(None, description="8bit is faster, and changes the picture slightly.")
    reference: FewTexts = Field([], description="Reference pictures in base64, for a model that edits.")
    ip_adapter: Annotated[list[SentAdapter], BeforeValidator(listed)] = []
    image_encoder: FewTexts = Field([], description="The IP-Adapters' CLIP, in place of the first that fits.")

    def model_choice(self, usual: ModelChoice, model_index: ModelIndex) -> ModelChoice:
        encoders = model_index.choose_encoders(self.text_encoders) or usual.text_encoders
        return replace(usual, text_encoders=encoders, variant=self.variant or None, prediction=self.prediction)

    def own_settings(self, model_index: ModelIndex) -> dict[str, Any]:
        encoders = [model_index.find("image encoder", name, "image_encoder").path for name in self.image_encoder]
        return {
            **{name: getattr(self, name) for name in _KEYWORDS},
            "reference": pictures.decode_all(self.reference, "reference") or None,
            "ip_adapter": open_adapters(self.ip_adapter, model_index) or None,
            "image_encoder": encoders or None,
        }
