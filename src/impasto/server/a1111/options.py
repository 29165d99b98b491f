"""A1111's settings: those that Impasto has, those that it has one value of, and those that touch no picture."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath
from typing import Any

from impasto.checkpoints.usual_folders import Kind
from impasto.pipeline.checks import real, whole
from impasto.pipeline.request import MAX_ETA, MAX_SEED_DELTA
from impasto.server.http_errors import RefusedError, unsupported
from impasto.server.model_index import ModelChoice, ModelEntry, ModelIndex

_FIXED: dict[str, Any] = {
    "samples_format": "png",
    "face_restoration": False,
    "s_churn": 0,
    "s_noise": 1,
    "s_min_uncond": 0,
    "always_discard_next_to_last_sigma": False,
    "token_merging_ratio": 0,
    "token_merging_ratio_hr": 0,
    "token_merging_ratio_img2img": 0,
    "img2img_fix_steps": False,
    "img2img_background_color": "#ffffff",
    "initial_noise_multiplier": 1,
    "inpainting_mask_weight": 1,
    "emphasis": "Original",
    "enable_emphasis": True,
    "comma_padding_backtrack": 20,
    "sd_vae_encode_method": "Full",
    "sd_hypernetwork": "None",
    "sd_lora": "None",
    "sd_unet": "Automatic",
    "beta_dist_alpha": 0.6,
    "beta_dist_beta": 0.6,
    "upscaler_for_img2img": "None",
    "return_mask": False,
    "return_mask_composite": False,
}
# These settings concern only files, the screen, speed and caches.
_HARMLESS = re.compile(
    r"(outdir|save|samples|grid|show|live_preview|add|directories|ui)_\w+|return_grid|enable_pnginfo|do_not_show_images"
    r"|sd_checkpoint_hash|sd_(vae_)?checkpoint_cache|sd_checkpoints_\w+|control_net_(no_detectmap|unit_count)"
    r"|sd_vae_as_default|sd_vae_overrides_per_model_preferences|cross_attention_optimization|(jpeg|webp)_\w+"
    r"|face_restoration_(model|unload)|code_former_weight|s_tmin|s_tmax"  # they act only through a fixed setting
)
_MOST_MODULES = 8
_NOISE_SCHEDULES = ("Default", "Zero Terminal SNR")
_RNGS = {"GPU": "philox", "NV": "philox", "CPU": "cpu"}
# The VAE beside the model if there is one, and the one inside it in any case.
_USUAL_VAES = {**dict.fromkeys(("Automatic", "auto", "")), "None": ModelEntry("None", None)}


@dataclass(frozen=True)
class A1111Options:
    model: ModelEntry
    vae: ModelEntry | None = None
    module_vae: ModelEntry | None = None  # the VAE among Forge's modules, which goes before sd_vae
    text_encoders: tuple[ModelEntry, ...] = ()  # the rest of them
    clip_skip: int = 1
    randn_source: str = "GPU"
    seed_delta: int = 0
    eta_ancestral: float = 1
    eta_ddim: float = 0
    zero_terminal_snr: bool = False
    previews: bool = True
    preview_steps: int = 10
    previewer: str = "Approx cheap"
    decoder: str = "Full"
    corrects_colours: bool = False
    tiling: bool = False

    @property
    def rng(self) -> str:
        return _RNGS[self.randn_source]

    @property
    def choice(self) -> ModelChoice:
        return ModelChoice(self.model, self.module_vae or self.vae, self.text_encoders)

    def for_model(self, model: ModelEntry) -> "A1111Options":
        """The options for a request that names its model. Another model's VAE and text encoders are left behind."""
        return self if model == self.model else replace(self, model=model, vae=None, module_vae=None, text_encoders=())

    def as_json(self) -> dict[str, Any]:
        model = {"sd_model_checkpoint": self.model.title, "sd_checkpoint_hash": self.model.sha256}
        return {**model, **self.settings(), **_FIXED}

    def settings(self) -> dict[str, Any]:
        """All that can be changed but the checkpoint, under A1111's names."""
        return {
            "sd_vae": self.vae.file if self.vae else "Automatic",
            "forge_additional_modules": [each.file for each in (self.module_vae, *self.text_encoders) if each],
            "CLIP_stop_at_last_layers": self.clip_skip,
            "randn_source": self.randn_source,
            "eta_noise_seed_delta": self.seed_delta,
            "eta_ancestral": self.eta_ancestral,
            "eta_ddim": self.eta_ddim,
            "sd_noise_schedule": _NOISE_SCHEDULES[self.zero_terminal_snr],
            "live_previews_enable": self.previews,
            "show_progress_every_n_steps": self.preview_steps,
            "show_progress_type": self.previewer,
            "sd_vae_decode_method": self.decoder,
            "img2img_color_correction": self.corrects_colours,
            "tiling": self.tiling,
        }

    def changed(self, given: Mapping[str, Any], model_index: ModelIndex) -> "A1111Options":
        changes: dict[str, Any] = {}
        for key, value in given.items():
            if value is not None:
                changes |= _change(key, value, model_index)
        return replace(self, **changes)


def _change(key: str, value: Any, model_index: ModelIndex) -> dict[str, Any]:
    match key:
        case "sd_model_checkpoint":
            return {"model": model_index.find("checkpoint", value, key)} if _text(key, value) else {}
        case "sd_vae":
            return {
                "vae": _USUAL_VAES[value] if _text(key, value) in _USUAL_VAES else model_index.find("VAE", value, key)
            }
        case "forge_additional_modules":
            return _modules(key, value, model_index)
        case "CLIP_stop_at_last_layers":
            return {"clip_skip": _whole(key, value, 1, 12)}
        case "randn_source":
            if _text(key, value) not in _RNGS:
                raise unsupported(key, value, f"Choose from: {', '.join(_RNGS)}.")
            return {"randn_source": value}
        case "eta_noise_seed_delta":
            return {"seed_delta": _whole(key, value, -MAX_SEED_DELTA, MAX_SEED_DELTA)}
        case "eta_ancestral" | "eta_ddim":
            return {key: real(f"setting {key}", value, 0, MAX_ETA, default=0)}
        case "sd_noise_schedule":
            if value not in _NOISE_SCHEDULES:
                raise unsupported(key, value, f"Choose from: {', '.join(_NOISE_SCHEDULES)}.")
            return {"zero_terminal_snr": value != "Default"}
        case "live_previews_enable":
            return {"previews": bool(value)}
        case "show_progress_every_n_steps":
            return {"preview_steps": _whole(key, value, -1, 999)}
        case "show_progress_type":  # all kinds but TAESD get the same cheap preview
            return {"previewer": _text(key, value)[:40]}
        case "sd_vae_decode_method":
            if value not in ("Full", "TAESD"):
                raise unsupported(key, value, "Choose from: Full, TAESD.")
            return {"decoder": value}
        case "img2img_color_correction":
            return {"corrects_colours": bool(value)}
        case "tiling":
            return {key: bool(value)}
    if key in _FIXED:
        if value != _FIXED[key]:
            raise unsupported(key, value, f"Leave it at {_FIXED[key]}.")
    elif value and not _HARMLESS.fullmatch(key):
        raise unsupported(key, value)
    return {}


def _modules(key: str, given: Any, model_index: ModelIndex) -> dict[str, Any]:
    """Forge lists a VAE and text encoders together, and reads only the last part of a path."""
    if not isinstance(given, list) or len(given) > _MOST_MODULES:
        raise RefusedError(422, f"{key} must be a list of at most {_MOST_MODULES} names.", field=key)
    found: dict[Kind, list[ModelEntry]] = {"VAE": [], "text encoder": []}
    for name in (name for name in dict.fromkeys(_text(key, each) for each in given) if name not in _USUAL_VAES):
        spellings = dict.fromkeys((name, PureWindowsPath(name).name))
        matched = ((kind, model_index.match(kind, each)) for each in spellings for kind in found)
        if not (first := next(((kind, entry) for kind, entry in matched if entry), None)):
            text = f"There is no VAE or text encoder called {name[:200]!r}. See /sdapi/v1/sd-modules."
            raise RefusedError(404, text, field=key)
        found[first[0]].append(first[1])
    if found["VAE"][1:]:
        raise unsupported(key, given, "Name only one VAE.")
    return {"module_vae": next(iter(found["VAE"]), None), "text_encoders": tuple(found["text encoder"])}


def _text(key: str, value: object) -> str:
    if not isinstance(value, str):
        raise RefusedError(422, f"{key} must be a name, not {type(value).__name__}.", field=key)
    return value


def _whole(key: str, value: object, least: int, most: int) -> int:
    """A setting's whole number. A1111 keeps a slider's value as a float, and clients send that back."""
    exact = int(value) if isinstance(value, float) and value.is_integer() else value
    return whole(f"setting {key}", exact, least, most, default=least)
