"""Streams and events for the imitation of a card, which find the races that a real one could have.

The imitation does all work at once, in the host's order. Here each torch op's bytes are logged under its stream, and
two ops race if they share a byte, one writes it, and no event orders them.
"""

from collections import defaultdict

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class RaceDetector(TorchDispatchMode):
    def __init__(self, monkeypatch, watched, *, deaf=lambda stream: False):
        """Only the memory of the tensor `watched()` counts. A `deaf` stream ignores the events it should wait for."""
        super().__init__()
        self.races, self.joins, self._watched = [], 0, watched
        self._accesses = defaultdict(list)  # by stream
        self._after = defaultdict(int)  # for two streams: how many of the second's accesses the first has waited for
        detector = self

        class Stream(torch.cpu.Stream):
            def wait_stream(self, other):
                detector.joins += 1
                detector._after[self, other] = len(detector._accesses[other])

        class Event(torch.cpu.Event):
            def record(self):
                self.stream = torch.cpu.current_stream()
                self.count = len(detector._accesses[self.stream])

            def wait(self):
                if not deaf(waiting := torch.cpu.current_stream()):
                    detector._after[waiting, self.stream] = max(detector._after[waiting, self.stream], self.count)

        self.main = Stream()
        monkeypatch.setattr(torch.cpu, "Stream", Stream)
        monkeypatch.setattr(torch.cpu, "Event", Event)
        monkeypatch.setattr(torch.cpu, "_current_stream", self.main)

    @property
    def streams(self):
        return len(self._accesses)

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options = options or {}
        for position, parameter in enumerate(() if function.is_view else function._schema.arguments):
            given = arguments[position] if position < len(arguments) else options.get(parameter.name)
            for tensor in filter(torch.is_tensor, tree_leaves(given) if isinstance(given, list) else [given]):
                if tensor.numel() and tensor.untyped_storage().data_ptr() == self._watched().data_ptr():
                    self._access(function, tensor, bool(parameter.alias_info and parameter.alias_info.is_write))
        return function(*arguments, **options)

    def _access(self, function, tensor, writes):
        own, start = torch.cpu.current_stream(), tensor.data_ptr()
        end = start + tensor.itemsize * (
            1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        )
        for other, accesses in self._accesses.items():
            for earlier, first, last, wrote in () if other is own else accesses[self._after[own, other] :]:
                if (writes or wrote) and first < end and start < last:
                    self.races.append((earlier, function))
        self._accesses[own].append((function, start, end, writes))
