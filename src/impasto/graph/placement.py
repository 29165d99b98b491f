"""Gives offsets to blocks of memory, so that those that are in use together do not meet."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(eq=False)
class Buffer:
    """A block of the arena that is in use from call `first` to call `last` of its routine, both included."""

    name: str
    nbytes: int
    first: int
    last: int
    offset: int = 0
    donor: Buffer | None = None  # one that it is written over in bands, though both are in use,
    lead: int = 0  # and the bytes by which it starts before that one

    @property
    def end(self) -> int:
        return self.offset + self.nbytes

    def lay_over(self, donor: Buffer, lead: int, chunk_bytes: int | None) -> None:
        """Take a donor, unless the two and the donor's own would then be too long for one chunk."""
        self.donor, self.lead = donor, lead
        if chunk_bytes is not None and _Chain(self).nbytes > chunk_bytes:
            self.donor, self.lead = None, 0


class _Chain:
    """A buffer, its donor, the donor's donor and so on, each with its distance from the first. They move as one."""

    def __init__(self, head: Buffer) -> None:
        self.links = [(head, 0)]
        while (link := self.links[-1])[0].donor:
            self.links.append((link[0].donor, link[1] + link[0].lead))
        self.nbytes = max(shift + buffer.nbytes for buffer, shift in self.links)
        self.area = sum(buffer.nbytes * (buffer.last - buffer.first + 1) for buffer, _ in self.links)


def place(buffers: list[Buffer], floor: int, chunk_bytes: int | None) -> None:
    """Give each buffer the lowest offset that is free for its whole life.

    No one order is best on every network, and the sizes are too irregular for an exact search, so try largest first
    and largest area (bytes times calls) first, and keep the smaller result.
    """
    donors = {buffer.donor for buffer in buffers}
    chains = [_Chain(buffer) for buffer in buffers if buffer not in donors]
    orders = sorted(chains, key=lambda chain: -chain.nbytes), sorted(chains, key=lambda chain: -chain.area)
    _first_fit(min(orders, key=lambda order: _first_fit(order, floor, chunk_bytes)), floor, chunk_bytes)


def _first_fit(chains: list[_Chain], floor: int, chunk_bytes: int | None) -> int:
    taken: dict[int, list[tuple[int, int]]] = {}  # call -> the ranges in use during it
    top = floor
    for chain in chains:
        barred = [  # the chain may start at either end of each of these ranges, but not within
            (start - shift - buffer.nbytes, end - shift)
            for buffer, shift in chain.links
            for start, end in {span for index in range(buffer.first, buffer.last + 1) for span in taken.get(index, ())}
        ]
        offset = off_seams(floor, chain.nbytes, chunk_bytes)
        for low, high in sorted(barred):
            if offset <= low:
                break
            offset = off_seams(max(offset, high), chain.nbytes, chunk_bytes)
        for buffer, shift in chain.links:
            buffer.offset = offset + shift
            span = buffer.offset, buffer.end
            for index in range(buffer.first, buffer.last + 1):
                taken.setdefault(index, []).append(span)
        top = max(top, offset + chain.nbytes)
    return top


def off_seams(offset: int, nbytes: int, chunk_bytes: int | None) -> int:
    """The first offset from this one at which the block lies in one chunk, if any can hold it."""
    if chunk_bytes is None or not chunk_bytes - offset % chunk_bytes < nbytes <= chunk_bytes:
        return offset
    return offset + -offset % chunk_bytes
