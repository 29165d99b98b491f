"""Decides whether Impasto or the host runs a network, and keeps only that one's weights on the card."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from impasto.errors import ImpastoError
from impasto.hosts.adapter import Adapter
from impasto.hosts.layers import ChangeDetector
from impasto.hosts.tensors import HostPatch, TooLittleMemoryError, UnsupportedError
from impasto.tensors.stored import Tensors


class Takeover(ABC):
    """Runs one of a host's networks, or declines and leaves the job to the host.

    It keeps no reference to the host's module, so that it can be stored under one and be freed with it.
    """

    network, title = "unet", "UNet"
    widened = torch.float16  # the type that the host gives quantised weights

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.declined = False  # whether the host runs the rest of this job
        self._detector: ChangeDetector | None = None
        self._settings: object = None
        self._has_weights = self._checked = False
        self._last_reason = ""

    @abstractmethod
    def read(self, module: nn.Module, device: torch.device) -> Tensors:
        """The weights that the host would compute with now, under the graph's names."""

    def source(self, name: str, weight: Tensor) -> tuple[Tensor, HostPatch | None]:
        """The base tensor and the patch that the host makes a weight of. By default there is no patch."""
        return weight, None

    def offload(self, module: nn.Module) -> None:
        if not is_on_cpu(module):  # even a move that goes nowhere makes new objects of quantised weights
            with torch.inference_mode(next(module.parameters()).is_inference()):
                module.to("cpu")
            torch.cuda.empty_cache()  # or torch would keep the room of the second copy from other programs

    def free_memory(self, module: nn.Module, nbytes: int) -> None:
        """Try to have so many bytes free. The card may have no room for two copies, even for a moment."""
        self.offload(module)

    def begin(self) -> None:
        """Start a new job. The module is checked again, even if the last job was declined."""
        self._last_reason = ""
        self.recheck()
        self.adapter.begin()

    def recheck(self) -> None:
        self.declined = self._checked = False

    def forget_weights(self) -> None:
        """Have the next `refresh` read the weights again."""
        self._has_weights = False

    def decline(self, reason: str) -> None:
        """Leave the rest of the job to the host, and say why. The caller has to bring the host's weights back."""
        self.declined, self._has_weights, self._detector = True, False, None
        if self.network == "unet":
            self.adapter.release()
        self.adapter.use(self.network, {})
        if reason != self._last_reason:
            self._last_reason = reason
            self.adapter.warn(f"The host's own {self.title} runs this job, because {reason.rstrip('.')}.")

    def refresh(self, module: nn.Module, device: torch.device, settings: object) -> None:
        """Read the weights again if the module or `settings` changed.

        `settings` are whatever `read` depends on that is not in the module.
        """
        changed = not self._checked and self._detector is not None and self._detector.changed()
        if not self._has_weights or changed or settings != self._settings:
            self._has_weights, self._detector = False, None
            self.adapter.use(self.network, self.read(module, device))
            self._has_weights, self._settings = True, settings
        self._checked = True

    def attempt(self, module: nn.Module, work: Callable[[], Tensor]) -> Tensor | None:
        """The result of `work`, which refreshes and calls the adapter, or None if the host has to run the module."""
        if self.declined:
            return None
        with self.declining():
            try:
                result = work()
            except TooLittleMemoryError as error:
                self.free_memory(module, error.nbytes)
                result = work()
            if self._detector is None:  # offloading comes last, so that weights are packed straight from the card
                self.offload(module)
                self._detector = ChangeDetector(module)
            return result
        return None

    @contextmanager
    def declining(self) -> Iterator[None]:
        """Decline the job if the block raises one of Impasto's errors."""
        try:
            yield
        except UnsupportedError as error:
            self.decline(str(error))
        except ImpastoError as error:
            self.decline(f"Impasto cannot: {error}")


def is_on_cpu(module: nn.Module) -> bool:
    return all(weight.device.type == "cpu" for weight in module.parameters())
