"""Upscalers of the ESRGAN family. RRDBNet has been published under three sets of names."""

import math
import re

from impasto.families.common import validate
from impasto.families.common.key_names import Named, under, with_modules
from impasto.families.common.outline import Outline
from impasto.families.common.validate import Network, UnusableError
from impasto.models.config import UpscalerConfig
from impasto.models.upscaler import upscaler

MAX_SCALE = 8
MAX_BLOCKS = 64  # the published networks have up to 23, or 32 if compact

_DENSE_LAYER = re.compile(r"(?:model\.1\.sub|RRDB_trunk)\.([0-9]+)\.RDB([1-3])\.(conv[1-5])(?:\.0)?")
_TRUNK_ENDS = {"trunk_conv": "conv_body", "HRconv": "conv_hr", **{f"upconv{n}": f"conv_up{n}" for n in (1, 2, 3)}}
_UNSHUFFLES = {3: 1, 12: 2, 48: 4}  # by input channels


def read_upscaler(found: Named) -> Network[UpscalerConfig]:
    tensors = _renamed(under(found, "params_ema.") or under(found, "params.") or found)
    outline = Outline("upscaler", tensors)
    config = _rrdb_config(outline) if outline.has("conv_first") else _compact_config(outline)
    validate.require_within("blocks in the upscaler", config.blocks, MAX_BLOCKS)
    if not 1 <= config.scale <= MAX_SCALE:
        raise UnusableError(f"this upscaler's scale is outside the limits of 1 to {MAX_SCALE}. Use another.")
    return Network(config, validate.checked_whole("upscaler", validate.shapes_of(upscaler(config, 1, 4, 4)), tensors))


def _rrdb_config(outline: Outline) -> UpscalerConfig:
    unshuffle = _UNSHUFFLES.get(outline.inputs("conv_first"))
    if unshuffle is None or outline.outputs("conv_last") != 3:
        raise _not_rgb()
    doublings = sum(outline.has(f"conv_up{number}") for number in range(1, 10))
    return UpscalerConfig(
        scale=(1 << doublings) // unshuffle,
        channels=outline.outputs("conv_first"),
        blocks=outline.count("body"),
        growth=outline.outputs("body.0.rdb1.conv1"),
        unshuffle=unshuffle,
    )


def _compact_config(outline: Outline) -> UpscalerConfig:
    if outline.inputs("body.0") != 3:
        raise _not_rgb()
    last = outline.count("body") - 1
    return UpscalerConfig(math.isqrt(outline.outputs(f"body.{last}") // 3), outline.outputs("body.0"), last // 2 - 1)


def _not_rgb() -> UnusableError:
    return UnusableError("this upscaler is not for pictures of three colours. Use one that is.")


def _renamed(tensors: Named) -> Named:
    """The oldest files number their layers: the first, the trunk, three for each doubling, and three to finish."""
    modules = {name.rpartition(".")[0] for name in tensors}
    renamed = {**_TRUNK_ENDS, "model.0": "conv_first"}
    numbers = sorted(int(match[1]) for module in modules if (match := re.fullmatch(r"model\.([1-9][0-9]?)", module)))
    renamed |= {f"model.{number}": f"conv_up{number // 3}" for number in numbers if number % 3 == 0}
    renamed |= {f"model.{number}": name for number, name in zip(numbers[-2:], ("conv_hr", "conv_last"), strict=False)}
    for module in modules:
        if dense := _DENSE_LAYER.fullmatch(module):
            renamed[module] = f"body.{dense[1]}.rdb{dense[2]}.{dense[3]}"
        elif re.fullmatch(r"model\.1\.sub\.[0-9]+", module):
            renamed[module] = "conv_body"
    return with_modules(tensors, renamed)
