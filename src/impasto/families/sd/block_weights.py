"""A LoRA's weight in each block of a UNet, as the web UI's LoRA Block Weight extension writes them."""

import math
from collections.abc import Iterable

from impasto.errors import RequestError
from impasto.families.sd.ldm_names import ldm_unet_modules
from impasto.models.config import UNetConfig
from impasto.text.lora_tags import MAX_STRENGTH

BASE = "BASE"  # the text encoders


def _order(inputs: Iterable[int], outputs: Iterable[int]) -> list[str]:
    return [BASE, *(f"input_blocks.{n}" for n in inputs), "middle_block", *(f"output_blocks.{n}" for n in outputs)]


# The length of a list says which blocks it names: SDXL's or SD 1's, and those with attention or all.
_ORDERS = {
    len(order): order
    for order in (
        _order((4, 5, 7, 8), range(6)),
        _order((1, 2, 4, 5, 7, 8), range(3, 12)),
        _order(range(9), range(9)),
        _order(range(12), range(12)),
    )
}
# Each preset keeps the text encoders and one run of the other sixteen places in the list of 17.
_RUNS = {"INS": (1, 4), "IND": (4, 7), "INALL": (1, 7), "MIDD": (4, 12), "OUTD": (8, 12), "OUTS": (12, 17)}
_RUNS |= {"OUTALL": (8, 17), "ALL": (1, 17)}
_PRESETS = {name: [1.0, *(float(low <= n < high) for n in range(1, 17))] for name, (low, high) in _RUNS.items()}
_PRESETS |= {"NONE": [0.0] * 17, "ALL0.5": [0.5] * 17}


def block_weights(written: str, config: UNetConfig, modules: Iterable[str]) -> dict[str, float]:
    """The weight of `BASE` and of each of the UNet's modules that lies in a block. A block left out weighs 0."""
    blocks = {module: block for module, ldm in ldm_unet_modules(config, modules).items() if (block := _block(ldm))}
    attending = {block for module, block in blocks.items() if ".attentions." in module}
    lengths = [length for length, order in _ORDERS.items() if attending <= set(order)]
    if len(values := _values(written)) not in lengths:
        raise RequestError(
            f"The block weights {written[:100]} are {len(values)} numbers, and this model takes "
            f"{' or '.join(map(str, lengths)) or 'none'}. Write a list for this model, or remove them."
        )
    by_block = dict(zip(_ORDERS[len(values)], values, strict=True))
    return {BASE: by_block[BASE]} | {module: by_block.get(block, 0.0) for module, block in blocks.items()}


def _block(ldm_module: str) -> str | None:
    side, _, rest = ldm_module.partition(".")
    if side in ("input_blocks", "output_blocks"):
        return f"{side}.{rest.partition('.')[0]}"
    return side if side == "middle_block" else None


def _values(written: str) -> list[float]:
    try:
        values = _PRESETS.get(written) or [float(value) for value in written.split(",")]
    except ValueError:
        values = [math.nan]
    if not all(abs(value) <= MAX_STRENGTH for value in values):
        raise RequestError(
            f"The block weights {written[:100]!r} cannot be read. "
            f"Write numbers within {MAX_STRENGTH} of zero with commas between them, or one of {', '.join(_PRESETS)}."
        )
    return values
