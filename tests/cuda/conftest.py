import os

import pytest
import torch

# Triton reads this when a kernel is defined. On a card the kernels are compiled, and the same tests run there.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def _loop_bounds(monkeypatch):
    """Triton 3.6's interpreter calls int() on arrays of one element, which NumPy 2.4 refuses."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    patch = interpreter._patch_lang_tensor

    def patched(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patched)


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
            replace(card, hopper=hopper and card.hopper, triton=triton)
        )
    if torch.cuda.is_available():
        pytest.skip("the kernels are compiled for the card")
    return InterpretedBackend
