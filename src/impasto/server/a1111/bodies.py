"""The bodies of txt2img and img2img, with A1111's names and defaults."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.engines.profile import MAX_SIZE, SIZE_STEP
from impasto.pipeline.canvas import MAX_BLUR
from impasto.server.a1111.options import A1111Options
from impasto.server.fields import FewTexts, OwnFields
from impasto.server.model_index import ModelIndex

T = TypeVar("T")
Side = Annotated[int, Field(ge=SIZE_STEP, le=MAX_SIZE)]
OptionalSide = Annotated[int, Field(ge=0, le=MAX_SIZE)]
Blur = Annotated[int, Field(ge=0, le=MAX_BLUR)]
Margins = tuple[OptionalSide, OptionalSide, OptionalSide, OptionalSide]

# The fields of A1111 and Forge that never change a picture here, and so deserve no note.
_HARMLESS = (
    *("s_tmin", "s_tmax"),  # they act only through a field that is refused
    "image_cfg_scale",  # for InstructPix2Pix
    *("do_not_save_grid", "do_not_reload_embeddings", "include_init_images", "comments"),
    *("url", "auth"),  # clients that relay a request leave their own settings in it
)
# The fields that change A1111's picture and that Impasto lacks, with the values at which they change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("s_min_uncond", "token_merging_ratio"), (0,)),
    **dict.fromkeys(("restore_faces", "disable_extra_networks"), (False,)),
    **dict.fromkeys(("infotext", "controlnet_units"), ("", [], False)),
}
_NEUTRAL_IN_HIRES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("firstphase_width", "firstphase_height", "token_merging_ratio_hr"), (0,)),
    "hr_additional_modules": ([], ["Use same choices"]),
}
_NEUTRAL_IN_IMG2IMG: dict[str, tuple[Any, ...]] = {
    "initial_noise_multiplier": (1,),
    "mask_round": (True,),
    "latent_mask": ("",),
}


class Generation(OwnFields):
    """One body for both routes, as clients send each the other's fields. An empty `init_images` means txt2img."""

    HARMLESS: ClassVar = (*_HARMLESS, *_NEUTRAL_IN_HIRES, *_NEUTRAL_IN_IMG2IMG)
    IGNORES_UNKNOWN: ClassVar = True
    A1111_DEFAULTS: ClassVar[bool] = True  # whether the models that A1111 runs get its size and steps

    prompt: str = ""
    negative_prompt: str = ""
    styles: FewTexts = Field(default_factory=list)
    seed: int = -1
    subseed: int = -1
    subseed_strength: float = 0
    seed_enable_extras: bool = True
    sampler_name: str = ""
    sampler_index: str = "Euler"
    scheduler: str = "Automatic"
    batch_size: Annotated[int, Field(ge=1)] = 1
    n_iter: Annotated[int, Field(ge=1)] = 1
    steps: int = 50
    cfg_scale: float = 7
    width: Side = 512
    height: Side = 512
    distilled_cfg_scale: float | None = Field(None, description="Forge's `guidance`, for a model that has it.")
    tiling: bool | None = None
    s_churn: float = 0
    s_noise: float = 1
    seed_resize_from_w: int = -1
    seed_resize_from_h: int = -1
    eta: float | None = None
    clip_skip: int | None = Field(None, description="SD.Next's way to set CLIP_stop_at_last_layers.")
    denoising_strength: float = 0.75
    refiner_checkpoint: str = ""
    refiner_switch_at: float | None = None
    override_settings: dict[str, Any] = Field(default_factory=dict)
    override_settings_restore_afterwards: bool = True
    alwayson_scripts: dict[str, dict[str, list[Any]]] = Field(default_factory=dict)
    script_name: str = ""
    script_args: list[Any] = Field(default_factory=list)
    send_images: bool = True
    save_images: bool = False
    do_not_save_samples: bool = False
    force_task_id: str | int = Field("", description="A name for /internal/progress.")

    enable_hr: bool = False
    hr_scale: float = 2
    hr_upscaler: str = "Latent"
    hr_second_pass_steps: int = 0
    hr_resize_x: OptionalSide = 0
    hr_resize_y: OptionalSide = 0
    hr_checkpoint_name: str = ""
    hr_sampler_name: str = ""
    hr_scheduler: str = ""
    hr_prompt: str = ""
    hr_negative_prompt: str = ""
    hr_cfg: float | None = None
    hr_distilled_cfg: float | None = None
    firstpass_image: str = Field("", description="A picture in base64 that takes the place of the first pass.")
    tile_size: Side | None = Field(None, description="Redraws img2img's picture, or the hires pass, in such tiles.")
    tile_overlap: OptionalSide | None = None

    init_images: list[str] = Field(default_factory=list)
    resize_mode: Literal[0, 1, 2, 3] = 0
    mask: str = ""
    mask_blur: Blur | None = None
    mask_blur_x: Blur = 4
    mask_blur_y: Blur = 4
    inpainting_fill: Literal[0, 1, 2, 3] = 0
    inpaint_full_res: bool = True
    inpaint_full_res_padding: OptionalSide = 0
    inpainting_mask_invert: bool = False
    outpaint: Margins | None = Field(None, description="The pixels to add on the left, top, right and bottom.")

    @property
    def is_hires(self) -> bool:
        """A1111's img2img has no hires fix, and ignores its fields."""
        return self.enable_hr and not self.init_images

    def has_a1111_defaults(self, checkpoint: Checkpoint) -> bool:
        """Whether a size or a hires strength that is left out is A1111's: on its routes, for its models."""
        return self.A1111_DEFAULTS and checkpoint.training.variant is None

    def options(self, usual: A1111Options, model_index: ModelIndex) -> A1111Options:
        """The options of this request, for a user whose own are `usual`."""
        return usual.changed(self.override_settings, model_index)

    def given(self, name: str, default: T) -> T:
        """The field's value if the client sent it."""
        value: T = getattr(self, name) if name in self.model_fields_set else default
        return value

    def neutral_values(self) -> Mapping[str, tuple[Any, ...]]:
        return _NEUTRAL | (_NEUTRAL_IN_IMG2IMG if self.init_images else _NEUTRAL_IN_HIRES if self.enable_hr else {})

    def echo(self) -> dict[str, Any]:
        """The fields that the reply repeats as `parameters`. Pictures are not sent back."""
        hidden = {"init_images", "mask", "firstpass_image", "reference", "ip_adapter"}
        hidden |= {"alwayson_scripts", "script_args", "override_settings"}
        return {name: getattr(self, name) for name in type(self).model_fields if name not in hidden}


class OwnGeneration(Generation):
    """The body of Impasto's own routes."""

    model: str = Field("", description="A checkpoint. Default: the one in use.")

    def options(self, usual: A1111Options, model_index: ModelIndex) -> A1111Options:
        if not self.model:
            return super().options(usual, model_index)
        model = model_index.find("checkpoint", self.model, "model")
        return replace(super().options(usual.for_model(model), model_index), model=model)


class JobBody(OwnGeneration):
    """A txt2img or img2img body. What it leaves out is the model's own."""

    A1111_DEFAULTS: ClassVar = False

    def settled(self, usual: A1111Options, model_index: ModelIndex) -> "JobBody":
        """The body with the user's options written into it."""
        options = self.options(usual, model_index)
        return self.model_copy(update={"model": options.model.file, "override_settings": options.settings()})
