"""The table of recorded settings. Each row says how one field of a picture's parameters is written and read back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.sources import NamedFile, separate_part
from impasto.checkpoints.usual_folders import Kind
from impasto.families.base import DENOISER, VAE
from impasto.families.training import Prediction
from impasto.graph.values import ByteType, Precision
from impasto.graph.weight import BlockType
from impasto.pipeline.canvas import MASKED_CONTENTS
from impasto.pipeline.conditioning.freeu import freeu_scales, freeu_version
from impasto.pipeline.conditioning.step_cache import cache_threshold
from impasto.pipeline.devices import AttentionMode
from impasto.pipeline.images.resize import RESIZE_MODES
from impasto.pipeline.images.source import Framing
from impasto.pipeline.model import ModelOnDevice
from impasto.pipeline.png_text.syntax import (
    EXACT_FIELD,
    FIRST_PASS_FIELD,
    OUTPAINT_FIELD,
    OWN_SHIFT,
    PRODUCTS_FIELD,
    format_hashes,
    title,
)
from impasto.pipeline.prepare import PreparedRequest
from impasto.pipeline.request import HIRES_SIZES, UPSCALERS, Request
from impasto.pipeline.settings import Settings
from impasto.pipeline.user_files import JobHashes
from impasto.sampling.noise import Variation
from impasto.sampling.samplers import find_sampler
from impasto.sampling.schedules import find_schedule, schedule_label
from impasto.tensors.stored import Tensors


@dataclass(frozen=True)
class Made:
    """All that went into one picture."""

    setup: ModelOnDevice
    prepared: PreparedRequest
    seed: int
    hashes: JobHashes
    variation: Variation | None = None
    stored_types: frozenset[ByteType] = frozenset()  # see `ModelOnDevice.stored_byte_types`

    @property
    def settings(self) -> Settings:
        return self.prepared.settings

    @property
    def request(self) -> Request:
        return self.settings.request

    @property
    def checkpoint(self) -> Checkpoint:
        assert self.setup.model.checkpoint is not None
        return self.setup.model.checkpoint

    def part(self, role: str) -> NamedFile | None:
        """The file of one of the checkpoint's networks, if that is another than the checkpoint's own."""
        name = separate_part(self.checkpoint, role)
        return NamedFile(name, self.hashes.of(self.checkpoint.tensors[role])) if name else None

    def addon(self, network: str) -> NamedFile | None:
        addon = self.settings.addons.get(network)
        return NamedFile(addon.name, self.hashes.of(addon.tensors)) if addon else None

    def whole(self, checkpoint: Checkpoint | None) -> NamedFile | None:
        return NamedFile(checkpoint.name, self.hashes.of(checkpoint.tensors[DENOISER])) if checkpoint else None


def recorded_networks(checkpoint: Checkpoint, settings: Settings) -> list[Tensors]:
    """The networks whose files' hashes a picture records."""
    addons = (addon.tensors for network, addon in settings.addons.items() if network != "previewer")
    return [*checkpoint.tensors.values(), *addons, *([settings.refiner.tensors[DENOISER]] if settings.refiner else [])]


class RecordedField(NamedTuple):
    """One field, under A1111's name where A1111 has one."""

    key: str
    setting: str | None  # the keyword of `generate` or `load`; None if the field only describes
    write: Callable[[Made], object]  # None leaves the field out, and a list makes "KEY 1", "KEY 2" and so on
    read: Callable[[str], object] | None = None  # it raises ValueError or KeyError for what Impasto has no equal of
    kind: Kind | None = None  # what the field names, if `read` does not know the value
    needs: str | None = None  # the setting without which this one means nothing, or a name in `ANY_OF`
    of_model: bool = False  # whether the setting belongs to the recorded checkpoint, and would not suit another


def _one_of(names: tuple[str, ...] | Mapping[str, Any]) -> Callable[[str], Any]:
    known = names if isinstance(names, Mapping) else dict(zip(names, names, strict=True))
    return lambda text: known[text.lower()]


def _sampler(name: str) -> str:
    find_sampler(name)
    return name  # as it is, since it may imply a schedule


def _shift(text: str) -> float | None:
    return None if text == OWN_SHIFT else float(text)


def _is_ddim(made: Made) -> bool:
    return made.settings.sampler.name.startswith("ddim")


def _size(made: Made) -> str:
    return "{}x{}".format(*made.settings.sizes[0])


def _hires(write: Callable[[Made], object]) -> Callable[[Made], object]:
    return lambda made: write(made) if made.request.is_hires else None


def _hires_size(made: Made) -> str | None:
    width, height = made.request.hires_width, made.request.hires_height
    return f"{width or 0}x{height or 0}" if width or height else None


def _hires_side(axis: int) -> Callable[[str], int | None]:
    """A1111 writes 0 for a side that follows from the other, and rounds each down to latent cells."""
    return lambda size: int(size.partition("x")[2 * axis]) // 8 * 8 or None


def _masked(write: Callable[[Framing], object]) -> Callable[[Made], object]:
    return lambda made: write(source.framing) if (source := made.settings.source) and source.mask else None


def _blur(text: str) -> int | tuple[int, int]:
    across, _, down = text.partition("x")
    return (int(across), int(down)) if down else int(across)


def _resize_mode(made: Made) -> str | None:
    return None if (mode := str(made.request.resize_mode).lower()) in ("none", "crop") else mode.capitalize()


def _numbers(kind: Callable[[str], float]) -> Callable[[str], tuple[float, ...]]:
    return lambda text: tuple(map(kind, text.split(",")))


def _listed(numbers: Sequence[float] | None) -> str | None:
    return ",".join(f"{each:.10g}" for each in numbers) if numbers else None


def _upscaler(made: Made) -> object:
    return made.addon("upscaler") or str(made.request.hires_upscaler).capitalize()


def _hires_sampler(made: Made) -> str | None:
    first, last = made.settings.sampler, made.settings.solving.samplers[-1]
    return None if last.name == first.name else last.label


def _hires_schedule(made: Made) -> str | None:
    last = made.settings.solving.schedulers[-1]
    return schedule_label(last) if _hires_sampler(made) or last != made.settings.scheduler else None


def _titled(file: NamedFile | None) -> str | None:
    return file and title(*file)


def _text_encoders(made: Made) -> list[str | None]:
    parts = (made.part(role) for role in made.checkpoint.tensors if role not in (DENOISER, VAE))
    return [_titled(part) for part in parts if part]


def _lora_hashes(made: Made) -> str | None:
    return format_hashes((name, made.hashes.of_lora(use.path)) for name, use in made.prepared.all_named_loras)


def _attention(made: Made) -> str | None:
    return None if made.setup.options.attention == "auto" else made.setup.options.attention


def _exact(made: Made) -> bool | None:
    """Whether a named f32 kept quantised or merged weights from being rounded to 16 bits, as `auto` does not."""
    if made.setup.options.precision != "f32":
        return None
    tensors = (tensor for network in made.checkpoint.tensors.values() for tensor in network.values())
    return bool(made.prepared.loras) or any(tensor.exact() is not tensor for tensor in tensors) or None


_RNGS = {"nv": "philox", "gpu": "philox", "cpu": "cpu"}
_Field = RecordedField
# What a row may need, where any one of several settings will do.
ANY_OF = {"hires": HIRES_SIZES, "picture": ("image", *HIRES_SIZES)}

# A file that is written as a NamedFile takes two fields, "KEY hash" and "KEY". One that is titled takes one.
FIELDS = (
    _Field("Steps", "steps", lambda m: m.settings.steps, int),
    _Field("Sampler", "sampler", lambda m: m.settings.sampler.label, _sampler),
    _Field("Schedule type", "scheduler", lambda m: schedule_label(m.settings.scheduler), find_schedule),
    _Field("Shift", "shift", lambda m: m.settings.solving.shift, _shift, of_model=True),
    _Field(
        "Noise Schedule",
        "zero_terminal_snr",
        lambda m: "Zero Terminal SNR" if m.settings.solving.zero_terminal_snr else None,
        _one_of({"zero terminal snr": True, "default": False}),
        of_model=True,
    ),
    _Field("Eta", "eta", lambda m: None if _is_ddim(m) else m.settings.solving.eta, float),
    _Field("Eta DDIM", "eta", lambda m: m.settings.solving.eta if _is_ddim(m) else None, float),
    _Field("ENSD", "noise_seed_delta", lambda m: m.settings.solving.seed_delta or None, int),
    _Field("CFG scale", "cfg_scale", lambda m: m.settings.cfg_scale, float),
    _Field("Distilled CFG Scale", "guidance", lambda m: m.settings.guidance, float, of_model=True),  # Forge's name
    _Field("CFG rescale", "cfg_rescale", lambda m: m.settings.cfg_rescale or None, float),
    _Field("PAG scale", "pag_scale", lambda m: m.settings.pag_scale or None, float),
    _Field("FreeU", "freeu", lambda m: _listed(freeu_scales(m.request)), _numbers(float)),
    _Field("FreeU version", "freeu_version", lambda m: 2 if freeu_version(m.request) == 2 else None, int),
    _Field("Tiling", "seamless", lambda m: m.settings.seamless or None, _one_of({"true": True, "false": False})),
    _Field("Step cache", "step_cache", lambda m: cache_threshold(m.request) or None, float),
    _Field("Seed", "seed", lambda m: m.seed, int),
    _Field("Variation seed", "variation_seed", lambda m: m.variation and m.variation.seed, int),
    _Field("Variation seed strength", "variation_strength", lambda m: m.variation and m.variation.strength, float),
    _Field("Size", "width", _size, lambda size: int(size.partition("x")[0])),
    _Field("Size", "height", _size, lambda size: int(size.partition("x")[2])),
    _Field("Model", "model", lambda m: m.whole(m.checkpoint), kind="checkpoint"),
    _Field("VAE", "vae", lambda m: m.part(VAE), kind="VAE", of_model=True),
    _Field("Text encoder", "text_encoders", _text_encoders, kind="text encoder", of_model=True),
    _Field(
        "Prediction",
        "prediction",
        lambda m: m.checkpoint.given_prediction,
        _one_of(get_args(Prediction)),
        of_model=True,
    ),
    _Field("Variant", "variant", lambda m: m.checkpoint.training.variant, str, of_model=True),
    _Field("Clip skip", "clip_skip", lambda m: m.settings.clip_skip if m.settings.clip_skip > 1 else None, int),
    _Field("RNG", "rng", lambda m: {"philox": "NV", "cpu": "CPU"}[m.request.rng], _one_of(_RNGS)),
    _Field(
        "Denoising strength", "strength", lambda m: (own := m.settings.source) and own.strength, float, needs="image"
    ),
    _Field("Denoising strength", "hires_strength", _hires(lambda m: m.settings.hires_strength), float, needs="hires"),
    _Field("Resize mode", "resize_mode", _resize_mode, _one_of(RESIZE_MODES), needs="image"),
    _Field(OUTPAINT_FIELD, "outpaint", _masked(lambda own: _listed(own.margins)), _numbers(int), needs="image"),
    _Field(
        "Mask blur", "mask_blur", _masked(lambda own: "x".join(map(str, dict.fromkeys(own.blur)))), _blur, needs="mask"
    ),
    _Field(
        "Mask mode",
        "invert_mask",
        _masked(lambda own: "Inpaint not masked" if own.inverted else None),
        _one_of({"inpaint not masked": True, "inpaint masked": False}),
        needs="mask",
    ),
    _Field(
        "Inpaint area",
        "only_masked",
        _masked(lambda own: None if own.padding is None else "Only masked"),
        _one_of({"only masked": True, "whole picture": False}),
        needs="mask",
    ),
    _Field("Masked area padding", "mask_padding", _masked(lambda own: own.padding), int, needs="only_masked"),
    _Field(
        "Masked content",
        "masked_content",
        _masked(lambda own: "fill" if own.fill else None),
        _one_of(MASKED_CONTENTS),
        needs="mask",
    ),
    _Field("Hires upscale", "hires_scale", lambda m: m.request.hires_scale and float(m.request.hires_scale), float),
    _Field("Hires resize", "hires_width", _hires_size, _hires_side(0)),
    _Field("Hires resize", "hires_height", _hires_size, _hires_side(1)),
    _Field(FIRST_PASS_FIELD, None, lambda m: m.settings.canvas.first_picture and "Image"),
    _Field("Hires steps", "hires_steps", _hires(lambda m: m.request.hires_steps or None), int, needs="hires"),
    _Field("Hires upscaler", "hires_upscaler", _hires(_upscaler), _one_of(UPSCALERS), "upscaler", "hires"),
    _Field("Hires sampler", "hires_sampler", _hires_sampler, _sampler, needs="hires"),
    _Field("Hires schedule type", "hires_scheduler", _hires_schedule, find_schedule, needs="hires"),
    _Field("Hires prompt", "hires_prompt", lambda m: (own := m.prepared.hires) and own.prompt, str, needs="hires"),
    _Field(
        "Hires negative prompt",
        "hires_negative_prompt",
        lambda m: (own := m.prepared.hires) and own.negative_prompt,
        str,
        needs="hires",
    ),
    _Field("Tile size", "tile_size", lambda m: (own := m.settings.canvas.tiles) and own.side, int, needs="picture"),
    _Field(
        "Tile overlap",
        "tile_overlap",
        lambda m: (own := m.settings.canvas.tiles) and own.overlap,
        int,
        needs="tile_size",
    ),
    _Field("Refiner", "refiner", lambda m: _titled(m.whole(m.settings.refiner)), kind="checkpoint"),
    _Field(
        "Refiner switch at",
        "refiner_switch",
        lambda m: m.settings.refiner and m.settings.refiner_switch,
        float,
        needs="refiner",
    ),
    _Field("Lora hashes", None, _lora_hashes),
    _Field("TI hashes", None, lambda m: format_hashes((each.name, each.digest) for each in m.prepared.embeddings)),
    _Field("VAE Decoder", None, lambda m: m.addon("taesd") and "TAESD"),
    _Field("TAESD", "taesd", lambda m: _titled(m.addon("taesd")), kind="TAESD"),
    _Field("Precision", "precision", lambda m: m.setup.precision, _one_of(get_args(Precision))),
    _Field(PRODUCTS_FIELD, None, lambda m: " and ".join(sorted(m.stored_types)) or None),
    _Field("Attention", "attention", _attention, _one_of(get_args(AttentionMode))),
    _Field(EXACT_FIELD, None, _exact),
    _Field("Weight type", "type", lambda m: m.setup.options.type, _one_of(get_args(BlockType))),
)
