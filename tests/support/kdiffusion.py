"""k-diffusion's real sampling module, without the training dependencies that its package imports."""

import importlib.util
import sys
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest


@cache
def kdiffusion_sampling():
    installed = importlib.util.find_spec("k_diffusion")
    if installed is None:
        pytest.skip("k-diffusion is absent: pip install --no-deps k-diffusion==0.1.1.post1")
    package = ModuleType("k_diffusion")
    package.utils = SimpleNamespace(append_dims=lambda x, dims: x[(...,) + (None,) * (dims - x.ndim)])
    spec = importlib.util.spec_from_file_location("k_diffusion.sampling", Path(installed.origin).parent / "sampling.py")
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "k_diffusion", package)
        patch.setitem(sys.modules, "torchdiffeq", SimpleNamespace(odeint=None))
        spec.loader.exec_module(module)
    return module
