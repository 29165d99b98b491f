"""Every way in which a quantised weight can stay on a card, and the names that a weight's `format` has for them."""

from __future__ import annotations

import re
from functools import cache
from itertools import product
from typing import NamedTuple

from impasto.graph.weight import BLOCK_LAYOUTS, ROTATED

# A tile of this many rows takes one LoRA's factors, whose rank is padded to a multiple of it. Rows hold whole runs of
# so many inputs.
TILE = 32
MAX_RANK = 512
NVFP4_GROUP = 16  # the inputs that share a scale

EIGHT_BIT_CODES = ("fp8", "int8", *ROTATED)  # what tensor cores can multiply; "fp8" is E4M3
# Both have an E4M3 scale for each group. ComfyUI's puts the even element in the high nibble, and ModelOpt's in the low.
NVFP4_CODES = ("nvfp4", "nvfp4_high")
# The inputs and bytes of a block, for the codes that also have a float32 scale for each row, and then for GGUF's.
_SCALED = dict.fromkeys((*EIGHT_BIT_CODES, "e5m2"), (8, 8)) | dict.fromkeys(NVFP4_CODES, (8, 4))
_GGUF = {name: layout[:2] for name, layout in BLOCK_LAYOUTS.items() if not layout.prefix} | {
    "iq1_s": (256, 50),
    "iq1_m": (256, 56),
    "iq2_xxs": (256, 66),
    "iq2_xs": (256, 74),
    "iq2_s": (256, 82),
    "iq3_xxs": (256, 98),
    "iq3_s": (256, 110),
    "iq4_nl": (32, 18),
    "iq4_xs": (256, 136),
    "tq1_0": (256, 54),
    "tq2_0": (256, 66),
    "mxfp4": (32, 17),
    "gguf_nvfp4": (64, 36),
}
CODE_BLOCKS: dict[str, tuple[int, int]] = _SCALED | _GGUF
_NAME = re.compile(r"(flat_)?(wide_)?(\w+)(?:\+(\d+))?")


class WeightEncoding(NamedTuple):
    codes: str  # a key of CODE_BLOCKS
    wide: bool = False  # codes of 8 bits that must be widened: a plain cast, or a marker forbids products in 8 bits
    flat: bool = False  # the blocks run through the elements in PyTorch's order, and may straddle rows and taps
    rank: int = 0  # of the LoRAs that are added as it is widened

    @staticmethod
    def named(name: str) -> WeightEncoding:
        found = _NAME.fullmatch(name)
        assert found
        return WeightEncoding(found[3], bool(found[2]), bool(found[1]), int(found[4] or 0))

    @property
    def name(self) -> str:
        """Such as "q4_k", "wide_fp8" or "flat_q8_0+32". Only the codes that may be multiplied have their bare name."""
        wide = self.codes in EIGHT_BIT_CODES and (self.wide or self.rank > 0)
        return "flat_" * self.flat + "wide_" * wide + self.codes + (f"+{self.rank}" if self.rank else "")

    @property
    def rotation(self) -> int:
        return ROTATED.get(self.codes, 0)

    def parts(self, rows: int, size: int) -> dict[str, tuple[int, str]]:
        """The length and type of each flat array that holds a tensor of so many rows and elements."""
        inputs, nbytes = CODE_BLOCKS[self.codes]
        groups = {"groups": (size // NVFP4_GROUP, "uint8")} if self.codes in NVFP4_CODES else {}
        scales = {"row_scales": (rows, "float32")} if self.codes in _SCALED else {}
        return {"codes": (size // inputs * nbytes, "uint8")} | groups | scales


def gguf_encoding(type_name: str) -> WeightEncoding | None:
    codes = "gguf_nvfp4" if type_name == "NVFP4" else type_name.lower()
    return WeightEncoding(codes) if codes in _GGUF else None


def can_be_encoded(shape: tuple[int, ...]) -> bool:
    """Whether this is a matrix or a filter bank with whole runs of inputs."""
    return len(shape) > 1 and shape[1] % TILE == 0 and shape[2:] in ((), (1, 1), (3, 3)) and 0 not in shape


@cache
def encoding_names() -> frozenset[str]:
    """There are thousands, and only a card asks for them."""
    ways = product(CODE_BLOCKS, (False, True), (False, True), range(0, MAX_RANK + 1, TILE))
    return frozenset(WeightEncoding(*way).name for way in ways)
