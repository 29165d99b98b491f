"""The table of recorded settings. Each row says how one field of a picture's parameters is written and read back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from impasto.checkpoints.checkpoint import Checkpoint
from impasto.checkpoints.sources import NamedFile, separate_part
from impasto.checkpoints.usual_folders import Kind
from impasto.families.base import DENOISER, VAE
from impasto.families.training import Prediction
from impasto.graph.values import Precision
from impasto.graph.weight import BlockType
from impasto.pipeline.model import ModelOnDevice
from impasto.pipeline.png_text.syntax import EXACT_FIELD, OWN_SHIFT, format_hashes, title
from impasto.pipeline.prepare import PreparedRequest
from impasto.pipeline.request import UPSCALERS, Request
from impasto.pipeline.settings import Settings
from impasto.pipeline.user_files import JobHashes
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
    needs: str | None = None  # the setting without which this one means nothing
    of_model: bool = False  # whether the setting belongs to the recorded checkpoint, and would not suit another


def _one_of(names: tuple[str, ...] | Mapping[str, Any]) -> Callable[[str], Any]:
    known = names if isinstance(names, Mapping) else dict(zip(names, names, strict=True))
    return lambda text: known[text.lower()]


def _sampler(name: str) -> str:
    find_sampler(name)
    return name  # as it is, since it may imply a schedule


def _shift(text: str) -> float | None:
    return None if text == OWN_SHIFT else float(text)


def _size(made: Made) -> str:
    return "{}x{}".format(*made.settings.sizes[0])


def _hires(write: Callable[[Made], object]) -> Callable[[Made], object]:
    return lambda made: None if made.request.hires_scale is None else write(made)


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
    return format_hashes((name, made.hashes.of_lora(use.path)) for name, use in made.prepared.named_loras)


def _exact(made: Made) -> bool | None:
    """Whether a named f32 kept quantised or merged weights from being rounded to 16 bits, as `auto` does not."""
    if made.setup.options.precision != "f32":
        return None
    tensors = (tensor for network in made.checkpoint.tensors.values() for tensor in network.values())
    return bool(made.prepared.loras) or any(tensor.exact() is not tensor for tensor in tensors) or None


_RNGS = {"nv": "philox", "gpu": "philox", "cpu": "cpu"}
_Field = RecordedField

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
    _Field("Eta", "eta", lambda m: None if m.settings.sampler.name == "ddim" else m.settings.solving.eta, float),
    _Field("Eta DDIM", "eta", lambda m: m.settings.solving.eta if m.settings.sampler.name == "ddim" else None, float),
    _Field("ENSD", "noise_seed_delta", lambda m: m.settings.solving.seed_delta or None, int),
    _Field("CFG scale", "cfg_scale", lambda m: m.settings.cfg_scale, float),
    _Field("Distilled CFG Scale", "guidance", lambda m: m.settings.guidance, float, of_model=True),  # Forge's name
    _Field("Seed", "seed", lambda m: m.seed, int),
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
    _Field(
        "Denoising strength", "hires_strength", _hires(lambda m: m.request.hires_strength), float, needs="hires_scale"
    ),
    _Field("Hires upscale", "hires_scale", _hires(lambda m: float(m.request.hires_scale or 1)), float),
    _Field("Hires steps", "hires_steps", _hires(lambda m: m.request.hires_steps or None), int, needs="hires_scale"),
    _Field("Hires upscaler", "hires_upscaler", _hires(_upscaler), _one_of(UPSCALERS), "upscaler", "hires_scale"),
    _Field("Hires sampler", "hires_sampler", _hires_sampler, _sampler, needs="hires_scale"),
    _Field("Hires schedule type", "hires_scheduler", _hires_schedule, find_schedule, needs="hires_scale"),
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
    _Field(EXACT_FIELD, None, _exact),
    _Field("Weight type", "type", lambda m: m.setup.options.type, _one_of(get_args(BlockType))),
)
