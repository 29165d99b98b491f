"""The cuda back end without a card: kernels run in Triton's interpreter, or are only compiled."""

from contextlib import contextmanager
from dataclasses import replace

import torch

from impasto.backends.cuda.backend import CudaBackend
from impasto.backends.cuda.card import Card
from impasto.backends.cuda.library import torch_ops
from support.internals import idle_program


class HostCard(Card):
    overlaps_launches = False


def imaginary_card(capability, kind=Card, device="meta", **sources):
    card = kind(torch.device(device), "imaginary", capability, 132, True, False, False, capability == (9, 0))
    return replace(card, clusters=(132, 66, 39, 30, 22, 17, 15, 15), **sources)


class _WideProducts:
    """torch.nn.functional, but for products: most CPUs take several times as long over them in float16."""

    def __getattr__(self, name):
        function = getattr(torch.nn.functional, name)

        def widened(x, *more):
            if not x.is_cpu:
                return function(x, *more)
            return function(*(each.float() if torch.is_tensor(each) else each for each in (x, *more))).to(x.dtype)

        return widened if name in ("conv2d", "linear") else function


class InterpretedBackend(CudaBackend):
    """Needs TRITON_INTERPRET=1 before the kernels are imported. With `hopper`, it takes Hopper's fusions."""

    def __init__(self, *, hopper=False, triton=True):
        super().__init__(imaginary_card((9, 0), HostCard, "cpu", hopper=hopper, triton=triton))
        torch_ops.functional = _WideProducts()

    def upload(self, array):
        return torch.from_numpy(array.copy())

    def fence(self):
        return lambda: None

    def free_bytes(self):
        return None

    @contextmanager
    def active(self):
        yield

    def _compile_launches(self, launches):
        pass

    def _replay(self, launches):
        return lambda: [launch() for launch in launches]


class IdleBackend(InterpretedBackend):
    """Plans as Hopper does and runs no kernel, for tests of what a job says and not of what it draws."""

    def __init__(self):
        super().__init__(hopper=True)
        self.card = replace(self.card, nvrtc=True)

    def bind(self, plan, weights):
        return idle_program(self, plan, weights)

    def philox_noise(self, seeds, draw, shape):
        return None


def stand_ins(backend):
    """The notes on kernels that failed and were replaced."""
    return [note for note in backend.take_notes() if "takes over" in note]
