"""Writing an ONNX file with one tensor in memory at a time. `onnx.save` would hold the whole model twice over."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import NDArray

from impasto.errors import ModelError
from impasto.export.onnx_graph import Initialiser, OnnxGraph, element_type
from impasto.tensors.stored import StoredTensor, Tensors

MAX_INLINE_BYTES = 2_000_000_000  # protocol buffers end at 2 GiB; the rest is room for the nodes
_DATA_ALIGNMENT = 1 << 16  # Windows maps files at multiples of this, and other systems at a divisor of it
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # field numbers in onnx.proto


def data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def weights_bytes(draft: OnnxGraph) -> int:
    return sum(map(_nbytes, draft.weights.values()))


def converted(name: str, tensor: StoredTensor, dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        with np.errstate(over="raise"):
            values = np.ascontiguousarray((tensor.exact() if dtype == np.float32 else tensor).read(), dtype)
    except FloatingPointError:
        raise ModelError(f"The weight {name} is too large for {dtype.name}. Pass --precision f32.") from None
    if not np.isfinite(values).all():
        raise ModelError(f"The weight {name} holds NaN or infinity. The model is damaged, or a LoRA for it is.")
    return values


def write_model(
    path: Path, draft: OnnxGraph, tensors: Tensors, on_tensor: Callable[[int, int], None] = lambda done, total: None
) -> None:
    """Write a model in a staging folder. Weights that do not fit in its file go to `data_path(path)`."""

    def contents() -> Iterator[memoryview]:
        for done, (name, slot) in enumerate(draft.weights.items(), 1):
            yield converted(name, tensors[name], slot.dtype).reshape(-1).view(np.uint8).data
            on_tensor(done, len(draft.weights))

    model = draft.model()
    headers = [
        onnx.TensorProto(name=name, dims=slot.shape, data_type=element_type(slot.dtype))
        for name, slot in draft.weights.items()
    ]
    with path.open("xb") as file:
        if weights_bytes(draft) <= MAX_INLINE_BYTES:
            _write_inline(file, model, headers, [_nbytes(slot) for slot in draft.weights.values()], contents())
        else:
            _write_external(data_path(path), headers, contents())
            model.graph.initializer.extend(headers)
            file.write(model.SerializeToString())


def _write_inline(
    file: BinaryIO,
    model: onnx.ModelProto,
    headers: list[onnx.TensorProto],
    sizes: list[int],
    contents: Iterator[memoryview],
) -> None:
    """A message is its fields in any order, so the graph can end with its weights, and each weight with its data."""
    leads = []
    for header, size in zip(headers, sizes, strict=True):
        fields = header.SerializeToString() + _field_start(_RAW_DATA, size)
        leads.append(_field_start(_INITIALIZER, len(fields) + size) + fields)
    nodes = model.graph.SerializeToString()
    model.ClearField("graph")
    file.write(model.SerializeToString() + _field_start(_GRAPH, len(nodes) + sum(map(len, leads)) + sum(sizes)) + nodes)
    for lead, data in zip(leads, contents, strict=True):
        file.write(lead)
        file.write(data)


def _write_external(path: Path, headers: list[onnx.TensorProto], contents: Iterator[memoryview]) -> None:
    with path.open("xb") as file:
        for header, data in zip(headers, contents, strict=True):
            file.write(bytes(-file.tell() % (_DATA_ALIGNMENT if len(data) >= _DATA_ALIGNMENT else 64)))
            header.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", path.name), ("offset", file.tell()), ("length", len(data))):
                header.external_data.add(key=key, value=str(value))
            file.write(data)


def _field_start(number: int, length: int) -> bytes:
    """The tag of a field of `length` bytes, then that length, seven bits at a time."""
    encoded = [number << 3 | 2]
    while length >= 0x80:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])


def _nbytes(slot: Initialiser) -> int:
    return math.prod(slot.shape) * slot.dtype.itemsize
