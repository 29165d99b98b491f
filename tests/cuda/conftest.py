import ml_dtypes
import numpy as np
import pytest
import torch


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


@pytest.fixture(scope="module", params=["interpreter", pytest.param("card", marks=pytest.mark.gpu)])
def open_card(request):
    """Opens the back end with or without Hopper's own kernels and fusions."""
    from dataclasses import replace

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
