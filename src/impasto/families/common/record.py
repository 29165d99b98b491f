"""What a model's tensors do not show, as `impasto convert` records it in a file's metadata.

Shapes are left out: merging tools copy metadata to a new file, whose shapes may differ.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, TypeVar, get_args

from impasto.errors import ModelError
from impasto.families.training import Distillation, Training
from impasto.models.config import ClipConfig, UNetConfig, VaeConfig
from impasto.models.qwen import QwenConfig
from impasto.models.t5 import T5Config
from impasto.tensors.files.tensor_file import TensorFile

FORMAT = 1
FORMAT_KEY, RECORD_KEY = "impasto.format", "impasto.model"

T = TypeVar("T", UNetConfig, VaeConfig, ClipConfig, QwenConfig, T5Config, Training)
Check = Callable[[Any], bool]


def _count(low: int, high: int) -> Check:
    return lambda value: type(value) is int and low <= value <= high


def _number(below: float) -> Check:
    return lambda value: type(value) in (int, float) and 0 < value < below


def _choice(*choices: object) -> Check:
    return lambda value: value in choices


def _real(within: float) -> Check:
    return lambda value: type(value) in (int, float) and abs(value) < within


def _list(*checks: Check) -> Check:
    return lambda value: (
        type(value) is list and len(value) == len(checks) and all(c(v) for c, v in zip(checks, value, strict=True))
    )


def _is_axes(value: Any) -> bool:
    return type(value) is list and all(_PARTS(axis) and not axis % 2 for axis in value)


def _is_shift_line(value: Any) -> bool:
    tokens, logarithm = _count(1, 1 << 30), _real(20)
    return _list(tokens, logarithm, tokens, logarithm)(value) and value[0] != value[2]


def is_grid(value: Any) -> bool:
    """Whether these are the levels of a flow model's steps, which fall from pure noise."""
    is_numbers = type(value) is list and 0 < len(value) < 1000 and all(map(_number(2), value))
    return is_numbers and value[0] == 1 and all(first > second for first, second in pairwise(value))


_PARTS = _count(1, 4096)
_ENCODER = {
    "heads": _PARTS,
    "activation": _choice("gelu", "quick_gelu"),
    "pad_token": _count(0, 49407),
    "eps": _number(1),
}
_FIELDS: dict[str, dict[str, Check]] = {
    "unet": {"groups": _PARTS, "eps": _number(1)},
    "levels": {f"heads_{number}": _PARTS for number in range(8)},
    "vae": {"groups": _PARTS},
    "text_encoder_0": _ENCODER,
    "text_encoder_1": _ENCODER,
    # The prediction and zero terminal SNR have markers that other programs read too.
    "training": {
        "beta_schedule": _choice("scaled_linear", "linear", "squaredcos_cap_v2"),
        "beta_start": _number(1),
        "beta_end": _number(1),
        "train_steps": _count(2, 1 << 20),
        "latent_scale": _number(1 << 20),
        "native_size": _count(8, 1 << 20),
        "distillation": _choice(*get_args(Distillation)),
        "distilled_steps": _count(1, 999),
        "shift": _number(1 << 20),
        "zero_empty_negative": _choice(False, True),
    },
    # The rest are a transformer's.
    "transformer": {"eps": _number(1), "theta": _number(1e12), "axes": _is_axes},
    "flow": {
        "variant": lambda value: type(value) is str,
        "shift": _number(1 << 20),
        "shift_line": _is_shift_line,
        "terminal": lambda value: _real(1)(value) and value >= 0,
        "sigmas": is_grid,
    },
    "latents": {"scaling": _real(1 << 20), "shift": _real(1000), "statistics_eps": _real(1)},
    "clip": _ENCODER,
    "qwen": {"theta": _number(1e12), "eps": _number(1)},
    "t5": {"max_distance": _count(1, 1 << 20), "eps": _number(1)},
}


@dataclass(frozen=True)
class Record:
    """Each method corrects what was inferred. The record of a file that another program wrote is empty."""

    sections: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def unet_heads(self, level: int) -> int:
        """The heads of a level of the UNet, or 0 if they are not recorded."""
        return int(self.sections.get("levels", {}).get(f"heads_{level}", 0))

    def encoder_heads(self, index: int) -> int:
        return int(self.sections.get(f"text_encoder_{index}", {}).get("heads", 0))

    def correct(self, section: str, inferred: T) -> T:
        return replace(inferred, **self.sections.get(section, {}))


NO_RECORD = Record()


def record_metadata(
    unet: UNetConfig, vae: VaeConfig, encoders: Sequence[ClipConfig], training: Training
) -> dict[str, str]:
    sources: dict[str, object] = {"unet": unet, "vae": vae, "training": training}
    sources |= {f"text_encoder_{index}": config for index, config in enumerate(encoders)}
    sections = {section: section_of(section, source) for section, source in sources.items()}
    if training.prediction != "flow":
        del sections["training"]["shift"]
    sections["levels"] = {f"heads_{number}": level.heads for number, level in enumerate(unet.levels)}
    return metadata_of(sections)


def clip_section(*, second: bool) -> str:
    """Where a transformer's CLIP is recorded. A second one is CLIP-G, as in SDXL."""
    return "text_encoder_1" if second else "clip"


def section_of(section: str, source: object) -> dict[str, Any]:
    return {name: value for name in _FIELDS[section] if (value := getattr(source, name)) is not None}


def metadata_of(sections: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    return {FORMAT_KEY: str(FORMAT), RECORD_KEY: json.dumps(sections)}


def read_record(file: TensorFile) -> Record:
    if (version := file.metadata.get(FORMAT_KEY)) is None:
        return NO_RECORD
    if version != str(FORMAT):
        raise ModelError(
            f"{file.path.name} is in Impasto's format {version[:20]!a}, and this release reads format {FORMAT}. "
            "Upgrade Impasto, or convert the original again."
        )
    try:
        sections = json.loads(file.metadata[RECORD_KEY])
        if all(_FIELDS[section][name](value) for section, own in sections.items() for name, value in own.items()):
            return Record(sections)
    except (KeyError, AttributeError, ValueError, RecursionError):
        pass
    raise ModelError(f"{file.path.name} is damaged: its {RECORD_KEY} makes no sense. Convert the original again.")
