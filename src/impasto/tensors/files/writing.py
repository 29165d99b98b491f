"""Writes safetensors and GGUF files, holding one tensor at a time. The safetensors package wants them all at once."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impasto.errors import ModelError
from impasto.tensors.files.storage_types import numpy_type
from impasto.tensors.stored import StoredTensor

FLOAT_TYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32"}
BLOCK_TYPES = ("q8_0", "q5_0", "q5_1", "q4_0", "q4_1")
BLOCK = 32  # the elements that share a scale, in each quantised type

_AT_ONCE = 1 << 20  # elements that are checked or quantised together


@dataclass(frozen=True)
class TensorEntry:
    """A tensor to write: its `parts` end to end, or zeros if it has none."""

    key: str
    shape: tuple[int, ...]
    parts: tuple[StoredTensor, ...] = ()
    transposed: bool = False
    type: str = "f16"
    spared: bool = False  # whether it keeps its type when others are quantised

    @property
    def nbytes(self) -> int:
        if self.type in FLOAT_TYPES:
            return numpy_type(FLOAT_TYPES[self.type]).itemsize * math.prod(self.shape)
        import gguf

        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, _ggml_type(self.type)))


def kept_entry(key: str, shape: tuple[int, ...], parts: Sequence[StoredTensor], *, spared: bool) -> TensorEntry:
    """An entry in the narrowest type that holds its parts as a job reads them."""
    dtypes = {part.dtype.name for part in parts}
    kind = next((name for name, dtype in FLOAT_TYPES.items() if dtypes == {dtype}), "f32")
    return TensorEntry(key, shape, tuple(parts), type=kind, spared=spared)


OnWritten = Callable[[TensorEntry], None]


def write_safetensors(
    path: Path, entries: Sequence[TensorEntry], metadata: Mapping[str, str], written: OnWritten
) -> None:
    header: dict[str, Any] = {"__metadata__": {**metadata, "format": "pt"}}
    size = 0
    for entry in entries:
        header[entry.key] = {
            "dtype": entry.type.upper(),
            "shape": entry.shape,
            "data_offsets": [size, size + entry.nbytes],
        }
        size += entry.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for array in _encoded(entries, written):
            stream.write(array.data)


def write_gguf(path: Path, entries: Sequence[TensorEntry], metadata: Mapping[str, str], written: OnWritten) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture":
            writer.add_string(key, value)
    for entry in entries:
        writer.add_tensor_info(entry.key, entry.shape, np.dtype(np.float16), entry.nbytes, _ggml_type(entry.type))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for array in _encoded(entries, written):
            writer.write_tensor_data(array)
    finally:
        writer.close()


def _encoded(entries: Iterable[TensorEntry], written: OnWritten) -> Iterator[NDArray[Any]]:
    for entry in entries:
        values = _values(entry, numpy_type(FLOAT_TYPES.get(entry.type, "float16")))
        yield values.view(np.uint8) if entry.type in FLOAT_TYPES else _quantised(values, entry)
        written(entry)


def _values(entry: TensorEntry, dtype: np.dtype[Any]) -> NDArray[Any]:
    """An entry's values, flat. A part that is longer than the entry is cut."""
    if not entry.parts:
        return np.zeros(math.prod(entry.shape), dtype)
    with np.errstate(over="ignore"):
        arrays = [
            (part if part.dtype == dtype else part.exact()).read().astype(dtype, copy=False) for part in entry.parts
        ]
    array = np.concatenate(arrays) if arrays[1:] else arrays[0]
    flat = (array.T if entry.transposed else array).ravel()[: math.prod(entry.shape)]
    exponent = np.array(np.inf, dtype).view(f"u{dtype.itemsize}")
    for run in _runs(flat):
        if ((run.view(exponent.dtype) & exponent) == exponent).any():  # np.isfinite is slow on 16 bits
            raise ModelError(
                f"{entry.key} holds NaN or a number too large for {dtype}. "
                "The model is damaged, or a LoRA that was merged into it is damaged or too strong."
            )
    return flat


def _quantised(flat: NDArray[np.float16], entry: TensorEntry) -> NDArray[np.uint8]:
    import gguf

    kind = _ggml_type(entry.type)
    # The package works on 16 rows at a time, so long rows spare it most of its overhead.
    width = math.gcd(flat.size, 4096)
    return np.concatenate([gguf.quantize(run.astype(np.float32).reshape(-1, width), kind) for run in _runs(flat)])


def _runs(flat: NDArray[Any]) -> Iterator[NDArray[Any]]:
    return (flat[start : start + _AT_ONCE] for start in range(0, flat.size, _AT_ONCE))


def _ggml_type(name: str) -> Any:
    import gguf

    return gguf.GGMLQuantizationType[name.upper()]
