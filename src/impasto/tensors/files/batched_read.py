"""Reads many tensors with few system calls. A LoRA has two thousand small ones, which mostly lie side by side."""

import io
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from impasto.tensors.files.tensor_file import FileTensor, TensorFile
from impasto.tensors.stored import StoredTensor

_PLAIN_TYPES = ("F16", "BF16", "F32")
_MOST_GAP = 4096  # bytes that are read and dropped to keep a run going
_MOST_BUFFERS = 512  # the system's limit is 1024


class _Span(NamedTuple):
    start: int
    out: NDArray[np.uint8]


def read_together(targets: Iterable[tuple[StoredTensor, NDArray[Any]]]) -> None:
    """`tensor.read_into(out)` for each pair, whose `out` is flat."""
    by_file: dict[TensorFile, list[_Span]] = defaultdict(list)
    for tensor, out in targets:
        if type(tensor) is FileTensor and tensor.stored in _PLAIN_TYPES and tensor.is_contiguous:
            by_file[tensor.file].append(_Span(tensor.offset + tensor.first * out.itemsize, out.view(np.uint8)))
        else:
            tensor.read_into(out)
    for file, pieces in by_file.items():
        with file.opened() as stream:
            for run in _runs(sorted(pieces, key=lambda piece: piece.start)):
                _read_run(file, stream, run)


def _runs(pieces: list[_Span]) -> Iterator[list[_Span]]:
    run, dropped = pieces[:1], np.empty(_MOST_GAP, np.uint8)
    for piece in pieces[1:]:
        end = run[-1].start + len(run[-1].out)
        if not 0 <= piece.start - end <= _MOST_GAP or len(run) >= _MOST_BUFFERS:
            yield run
            run = []
        elif piece.start > end:
            run.append(_Span(end, dropped[: piece.start - end]))
        run.append(piece)
    yield run


def _read_run(file: TensorFile, stream: io.FileIO, run: list[_Span]) -> None:
    reached = run[0].start
    if hasattr(os, "preadv"):
        reached += os.preadv(stream.fileno(), [piece.out.data for piece in run], reached)
    for start, out in run:
        if start + len(out) > reached:
            stream.seek(start)
            file.read_exactly(stream, out)
