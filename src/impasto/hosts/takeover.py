"""Decides whether Impasto or the host runs a network, and keeps only that one's weights on the card."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from impasto.errors import ImpastoError
from impasto.hosts.adapter import Adapter
from impasto.hosts.layers import ChangeDetector
from impasto.hosts.tensors import HostTensor, UnsupportedError


class Takeover(ABC):
    """Runs one of a host's networks, or declines and leaves the job to the host.

    It keeps no reference to the host's module, so that it can be stored under one and be freed with it.
    """

    network, title = "unet", "UNet"

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.declined = False  # whether the host runs the rest of this job
        self._detector: ChangeDetector | None = None
        self._settings: object = None
        self._has_weights = self._checked = False
        self._last_reason = ""

    @abstractmethod
    def read(self, module: nn.Module, device: torch.device) -> Mapping[str, HostTensor]:
        """The weights that the host would compute with now, under the graph's names."""

    def offload(self, module: nn.Module) -> None:
        with torch.inference_mode(next(module.parameters()).is_inference()):
            module.to("cpu")

    def begin(self) -> None:
        """Start a new job. The module is checked again, even if the last job was declined."""
        self._last_reason = ""
        self.recheck()
        self.adapter.begin()

    def recheck(self) -> None:
        self.declined = self._checked = False

    def decline(self, reason: str) -> None:
        """Leave the rest of the job to the host, and say why. The caller has to bring the host's weights back."""
        self.declined, self._has_weights = True, False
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
            if not self.adapter.held_bytes and not _has_room(module, device):
                self.offload(module)
        self._checked = True

    def attempt(self, module: nn.Module, work: Callable[[], Tensor]) -> Tensor | None:
        """The result of `work`, which refreshes and calls the adapter, or None if the host has to run the module."""
        if self.declined:
            return None
        with self.declining():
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


def _has_room(module: nn.Module, device: torch.device) -> bool:
    """Whether the device can hold the host's weights and Impasto's at once, and as much again for work."""
    if device.type != "cuda":
        return True
    return torch.cuda.mem_get_info(device)[0] > 2 * sum(w.numel() * w.element_size() for w in module.parameters())
