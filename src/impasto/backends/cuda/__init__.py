"""NVIDIA cards. torch provides memory, streams and CUDA graphs; the kernels are in the three subpackages."""

import re

from impasto.backends.base import Backend
from impasto.errors import DeviceError

INSTALL = 'pip install ".[cuda]" in the folder that Impasto came from'


def missing() -> str | None:
    """Why there is no CUDA here and what to do about it, or None if there is."""
    try:
        import torch
    except (ImportError, OSError):
        return f"PyTorch is not installed or does not load. Run {INSTALL}."
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA. Install a CUDA build: see pytorch.org/get-started."
    if not torch.cuda.is_available():
        return f"PyTorch finds no card. Check that nvidia-smi shows one, with a driver for CUDA {torch.version.cuda}."
    major, minor = torch.cuda.get_device_capability(0)
    built = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))]
    earlier = [(kind, number) for kind, number in built if number <= 10 * major + minor]
    # Machine code runs on later cards of its generation, and PTX on all later ones.
    if built and not any(kind == "compute" or number // 10 == major for kind, number in earlier):
        age, cuda = ("new", "a newer") if earlier else ("old", "an older")
        return f"PyTorch {torch.__version__} has no code for a card this {age}. Install a build for {cuda} CUDA."
    return None


def open_cuda(index: int) -> Backend:
    if reason := missing():
        raise DeviceError(f"CUDA is not available. {reason} Or pass --device cpu.")
    from impasto.backends.cuda.backend import CudaBackend
    from impasto.backends.cuda.card import find_card

    return CudaBackend(find_card(index))
