"""NVIDIA cards. torch provides memory, streams and CUDA graphs; the kernels are in the three subpackages."""

import re
import sys

from impasto.backends.base import Backend
from impasto.errors import DeviceError

# CUDA 13 runs from the GTX 16 and RTX 20 series on, with driver 580 or later. CUDA 12.6 serves what is older.
_CURRENT, _OLDER = "cu130", "cu126"


def install_command(platform: str = sys.platform) -> str:
    """What to run for a card. On Windows the extra alone would bring PyPI's torch, which has no CUDA there."""
    extra = 'pip install ".[cuda]" in the folder that Impasto came from'
    return f"{_torch_command(_CURRENT)} and then {extra}" if platform == "win32" else extra


def _torch_command(build: str) -> str:
    """pip takes any installed torch for good enough, so that has to go first."""
    return f"`pip uninstall -y torch`, `pip install torch --index-url https://download.pytorch.org/whl/{build}`"


def missing() -> str | None:
    """Why there is no CUDA here and what to do about it, or None if there is."""
    try:
        import torch
    except (ImportError, OSError):
        return f"PyTorch is not installed or does not load. Run {install_command()}."
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA. Run {_torch_command(_CURRENT)}."
    if not torch.cuda.is_available():
        return f"PyTorch finds no card. Check that nvidia-smi shows one, with a driver for CUDA {torch.version.cuda}."
    major, minor = torch.cuda.get_device_capability(0)
    built = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))]
    earlier = [(kind, number) for kind, number in built if number <= 10 * major + minor]
    # Machine code runs on later cards of its generation, and PTX on all later ones.
    if built and not any(kind == "compute" or number // 10 == major for kind, number in earlier):
        age, build = ("new", _CURRENT) if earlier else ("old", _OLDER)
        return f"PyTorch {torch.__version__} has no code for a card this {age}. Run {_torch_command(build)}."
    return None


def open_cuda(index: int) -> Backend:
    if reason := missing():
        raise DeviceError(f"CUDA is not available. {reason} Or pass --device cpu.")
    from impasto.backends.cuda.backend import CudaBackend
    from impasto.backends.cuda.card import find_card

    return CudaBackend(find_card(index))
