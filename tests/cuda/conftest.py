from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

ON_CARDS = {"card": {}, "ampere": {"hopper": False}, "no triton": {"hopper": False, "triton": False, "cudnn": False}}


@pytest.fixture(autouse=True)
def _loop_bounds(monkeypatch):
    """Triton 3.6's interpreter calls int() on arrays of one element, which NumPy 2.4 refuses."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    patch = interpreter._patch_lang_tensor

    def patched(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patched)


@pytest.fixture(autouse=True)
def _fp8_conversions(monkeypatch):
    """Triton 3.6's interpreter loses the carry when it rounds up to a power of two, and mishandles subnormals."""
    interpreter, tl = pytest.importorskip("triton.runtime.interpreter"), pytest.importorskip("triton.language")
    convert = interpreter._convert_float

    def exact(values, source, target, rounding):
        if target == tl.float8e4nv:
            return values.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        if source == tl.float8e4nv:
            return values.view(ml_dtypes.float8_e4m3fn).astype(interpreter._get_np_dtype(target))
        return convert(values, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", exact)


@pytest.fixture(autouse=True)
def _no_idle_work(monkeypatch):
    """Triton 3.6's interpreter spends half its time on overflow checks whose results it drops, and on patching its
    language again for each call within a kernel."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    builder, patch, launch = interpreter.interpreter_builder, interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*arguments, **constants):
        patched.clear()
        return launch(*arguments, **constants)

    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


@pytest.fixture
def nvrtc_installed():
    from impasto.backends.cuda.shared_objects import find_library

    if find_library("nvrtc") is None:
        pytest.skip("NVRTC is not installed")


@pytest.fixture(scope="module", params=["interpreter", pytest.param("card", marks=pytest.mark.gpu)])
def open_card(request):
    """Opens the back end with or without Hopper's own kernels and fusions."""
    from support.cards import InterpretedBackend

    from impasto.backends.cuda.backend import CudaBackend
    from impasto.backends.cuda.card import find_card

    if request.param == "card":
        card = find_card(0)
        return lambda hopper=False, triton=True: CudaBackend(
            replace(card, hopper=hopper and card.hopper, triton=triton, nvrtc=triton)
        )
    if torch.cuda.is_available():
        pytest.skip("the kernels are compiled for the card")
    return InterpretedBackend


@pytest.fixture(params=["emulated", pytest.param("card", marks=pytest.mark.gpu)])
def keeping_backend(request, monkeypatch):
    """A back end that keeps weights quantised. Without a card, the kernel that widens them runs as C++."""
    from support.cards import stand_ins
    from support.emulation import emulated_card

    from impasto.backends.cuda.backend import CudaBackend
    from impasto.backends.cuda.card import find_card

    if request.param in ON_CARDS:
        made = CudaBackend(replace(find_card(0), **ON_CARDS[request.param]))
    else:
        made = emulated_card(monkeypatch)
    yield made
    assert not stand_ins(made)
