"""Decides whether Impasto or the host runs a network, and keeps only that one's weights on the card."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from impasto.errors import ImpastoError
from impasto.hosts.adapter import Adapter
from impasto.hosts.layers import Watch
from impasto.hosts.tensors import HostTensor, UnsupportedError


class StandIn(ABC):
    """It keeps no reference to the host's module, so that it can be stored under one and go with it."""

    network, title = "unet", "UNet"

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.declined = False  # until the job ends
        self._watch: Watch | None = None
        self._settings: object = None
        self._read = self._looked = False
        self._told = ""

    @abstractmethod
    def read(self, module: nn.Module, device: torch.device) -> Mapping[str, HostTensor]:
        """The weights that the host would compute with now, under the graph's names."""

    def move_out(self, module: nn.Module) -> None:
        with torch.inference_mode(next(module.parameters()).is_inference()):
            module.to("cpu")

    def begin(self) -> None:
        """A new job. The module is looked at again, and gets another chance."""
        self._told = ""
        self.look_again()
        self.adapter.begin()

    def look_again(self) -> None:
        self.declined = self._looked = False

    def decline(self, reason: str) -> None:
        """The caller then has to bring the host's weights back."""
        self.declined, self._read = True, False
        if self.network == "unet":
            self.adapter.release()
        self.adapter.use(self.network, {})
        if reason != self._told:
            self._told = reason
            self.adapter.warn(f"The host's own {self.title} runs this job, because {reason.rstrip('.')}.")

    def refresh(self, module: nn.Module, device: torch.device, settings: object) -> None:
        """`settings` are whatever `read` depends on that is not in the module."""
        moved = not self._looked and self._watch is not None and self._watch.changed()
        if not self._read or moved or settings != self._settings:
            self._read, self._watch = False, None
            self.adapter.use(self.network, self.read(module, device))
            self._read, self._settings = True, settings
            if not self.adapter.held_bytes and not _has_room(module, device):
                self.move_out(module)
        self._looked = True

    def attempt(self, module: nn.Module, work: Callable[[], Tensor]) -> Tensor | None:
        """None if the host has to run it. `work` refreshes, and calls the adapter."""
        if self.declined:
            return None
        with self.declining():
            result = work()
            if self._watch is None:  # only now, so that weights on the card are packed from where they are
                self.move_out(module)
                self._watch = Watch(module)
            return result
        return None

    @contextmanager
    def declining(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            self.decline(str(error))
        except ImpastoError as error:
            self.decline(f"Impasto cannot: {error}")


def _has_room(module: nn.Module, device: torch.device) -> bool:
    """For the host's weights and ours at once, and as much again for work."""
    if device.type != "cuda":
        return True
    return torch.cuda.mem_get_info(device)[0] > 2 * sum(w.numel() * w.element_size() for w in module.parameters())
