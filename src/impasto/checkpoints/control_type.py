"""Which arithmetic a ControlNet needs. Its tensors are a plain one's, so its hash, config or name has to tell."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Literal, get_args

from impasto.checkpoints.hashing import controlnet_hash
from impasto.errors import ModelError, RequestError
from impasto.families.common.json_config import JsonConfig
from impasto.families.sd.ldm_config import TRUE, LdmConfig, config_beside

ControlType = Literal["plain", "inpaint", "inpaint-black", "inpaint-white", "shuffle"]
CONTROL_TYPES: tuple[ControlType, ...] = get_args(ControlType)
# What each inpainting type is shown under the mask, in a hint that runs from 0 to 1.
MASKED_VALUES: dict[ControlType, float] = {"inpaint": -1, "inpaint-black": 0, "inpaint-white": 1}

# The kinds of hint. They matter only to a union ControlNet, and mean the plain arithmetic to any other.
HINTS = (
    *("canny", "depth", "pose", "normal", "lineart", "softedge", "scribble", "seg", "mlsd", "tile"),
    *("blur", "gray", "low-quality"),
)
_SPELLINGS = {"openpose": "pose", "hed": "softedge", "segment": "seg", "grey": "gray", "repaint": "inpaint"}
# ControlNet 1.1's own files and their float16 copies, as A1111 hashes them.
_HASHES: dict[str | None, ControlType] = {
    **dict.fromkeys(("ebff9138", "be8bc0ed"), "inpaint"),
    **dict.fromkeys(("526bfdae", "04a71f87"), "shuffle"),
}
# The first pattern that is found wins.
_NAMES: dict[str, ControlType] = {
    "inpaint.*depth.*hand": "plain",  # HandRefiner's, which takes a depth map
    "inpaint.*dreamer|destitech.*inpaint": "inpaint-white",
    "noob.*inpaint|inpaint.*noob": "inpaint-black",
    "inpaint": "inpaint",
    "shuffle": "shuffle",
}
_NAMELESS = re.compile(r"((diffusion_)?(pytorch_)?model|controlnet(model)?)(\.\w+)*|v\d+|snapshots|[0-9a-f]{40}")


def find_control_type(name: object) -> ControlType:
    """The type that a user means. The kinds of hint that other programs list all need the plain arithmetic."""
    wanted = spelled_type(name)
    if found := next((each for each in CONTROL_TYPES if each == wanted), "plain" if wanted in HINTS else None):
        return found
    raise RequestError(
        f"Unknown control type {wanted[:60]!r}. Choose from {', '.join(CONTROL_TYPES)}, or a kind of hint."
    )


def spelled_type(name: object) -> str:
    """A type or a kind of hint as Impasto spells it."""
    wanted = str(name).lower().replace("_", "-")
    return _SPELLINGS.get(wanted, wanted)


def control_type_of(path: Path) -> ControlType:
    if known := _HASHES.get(controlnet_hash(path)):
        return known
    if _pools(path):
        return "shuffle"
    # A download from the hub is named by the folder that it lies in.
    name = next((part for part in map(str.lower, reversed(path.parts)) if not _NAMELESS.fullmatch(part)), "")
    if re.search("instant[-_ ]?id", name):
        raise ModelError(
            f"{path.name} is InstantID's ControlNet, which takes a face in place of the prompt and is not supported. "
            "If it is an ordinary one, pass --control-type plain."
        )
    return next((kind for pattern, kind in _NAMES.items() if re.search(pattern, name)), "plain")


def _pools(path: Path) -> bool:
    """Whether a config says that the residuals are averaged. A ControlNet needs none, so a damaged one is ignored."""
    with suppress(ModelError):
        if path.is_dir() or _NAMELESS.fullmatch(path.name.lower()):
            folder = path if path.is_dir() else path.parent
            return JsonConfig(folder / "config.json", optional=True).get("global_pool_conditions") is True
        return LdmConfig(config_beside(path)).params.get("global_average_pooling") in TRUE
    return False
