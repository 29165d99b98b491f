"""Joins quantised weights with the scales and markers that lie beside them, so that a file is plain named weights.

A weight whose scale or rotation is overlooked loads without complaint and draws noise. So whatever is not understood
here is refused.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from impasto.errors import ModelError
from impasto.graph.encoding import NVFP4_GROUP
from impasto.tensors.files.scaled import TILE_COLUMNS, TILE_ROWS, Nvfp4, ScaledRows
from impasto.tensors.files.storage_types import FLOAT_BYTES, ITEM_BYTES
from impasto.tensors.files.tensor_file import FileTensor, TensorFile

MAX_MARKER_BYTES = 1 << 16

Marker = Mapping[str, Any]  # what a file declares about one layer

_HEADER_KEY = "_quantization_metadata"
_PARTS = {
    "weight_scale": "scale",
    "scale_weight": "scale",
    "weight_scale_2": "second scale",
    "input_scale": "input scale",  # for rounding a layer's input, where Impasto takes a scale for each token
    "scale_input": "input scale",
    "comfy_quant": "marker",
}
_FORMATS = {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "int8_tensorwise": "I8", "nvfp4": "U8"}
_ROTATIONS = (4, 16, 64, 256, 1024, 4096)
_FIELDS = {"format", "full_precision_matrix_mult", "convrot", "convrot_groupsize"}
_DESCRIPTIVE_FIELDS = {"orig_dtype", "orig_shape", "per_row", "group_size"}  # the tensors' shapes say as much
# Other formats, by the last part of a key that only they have. The first match names the file.
_OTHER_FORMATS = {
    "Nunchaku's format (SVDQuant)": ("wscales", "smooth_factor"),
    "bitsandbytes' NF4 or FP4": ("absmax", "quant_map", "bitsandbytes__nf4", "bitsandbytes__fp4"),
    "bitsandbytes' int8": ("SCB",),
    "w4a8": ("weight_s_rel", "weight_s_channel"),
    "GPTQ or AWQ": ("qweight", "qzeros", "pre_quant_scale"),
    "FP8 with a scale for each block": ("weight_scale_inv",),
    "compressed-tensors' format": ("weight_packed", "weight_zero_point"),
    "Quanto's format": ("_data",),
}
_HINT = re.compile(r"(.*\.)?(scaled_fp8|comfy_attention\.config)")
_WAY_OUT = "Use the model in 16 bits, FP8, int8, NVFP4 or GGUF."


class QuantisationError(ModelError):
    """A sound file whose quantisation cannot be used. `tensors` are as stored, and only good for describing it."""

    def __init__(self, message: str, tensors: Mapping[str, FileTensor] | None = None) -> None:
        super().__init__(message)
        self.tensors = tensors or {}


class _RefusalError(Exception):
    pass


def attach_scales(files: Sequence[TensorFile]) -> None:
    """Replace each quantised weight in these files' `tensors` by one that decodes itself, and drop its other parts.

    The files are the shards of one model. Of their data, only the markers are read.
    """
    tensors = {key: tensor for file in files for key, tensor in file.tensors.items()}
    try:
        decoded = _decoded(tensors, {key: value for file in files for key, value in file.metadata.items()})
    except _RefusalError as error:
        raise QuantisationError(f"{files[0].path.name} {error}", tensors) from None
    for file in files:
        file.tensors = {key: decoded[key] for key in file.tensors if key in decoded}


def _decoded(tensors: Mapping[str, FileTensor], metadata: Mapping[str, str]) -> dict[str, FileTensor]:
    plain, endings, full_precision = {}, set(), []
    layers: dict[str, dict[str, FileTensor]] = {}  # by the start of their keys, with the dot
    for key, tensor in tensors.items():
        endings.add(ending := key.rpartition(".")[2])
        if ending in _PARTS:
            parts = layers.setdefault(key.removesuffix(ending), {})
            if parts.setdefault(_PARTS[ending], tensor) is not tensor:
                raise _unusable(key, "is a second scale of the same kind")
        elif ending not in ("scaled_fp8", "config") or not _HINT.fullmatch(key):
            plain[key] = tensor
        elif ending == "scaled_fp8" and tensor.size == 2:
            full_precision.append(key.removesuffix(ending))
    for name, own in _OTHER_FORMATS.items():
        if not endings.isdisjoint(own):
            raise _unsupported(name)

    markers = _header_markers(metadata, plain, bool(layers))
    markers |= {layer: _marker(parts["marker"]) for layer, parts in layers.items() if "marker" in parts}
    for layer in dict.fromkeys([*markers, *layers]):
        parts, marker = layers.get(layer, {}), _understood(layer, markers.get(layer, {}))
        if (weight := plain.get(f"{layer}weight")) is None:
            raise _unusable(next(iter(parts.values())).key, "belongs to no weight")
        if "scale" not in parts:
            raise _unusable(weight.key, "is quantised but lacks its scale")
        if layer.startswith(tuple(full_precision)):
            marker = {**marker, "full_precision_matrix_mult": True}
        plain[weight.key] = _scaled(weight, parts, marker, layer in markers, metadata)
    return plain


def _header_markers(metadata: Mapping[str, str], tensors: Mapping[str, FileTensor], scaled: bool) -> dict[str, Marker]:
    """The header may name layers without the prefix that their tensors have, or with one that they have lost."""
    if _HEADER_KEY not in metadata:
        return {}
    if not scaled and all(ITEM_BYTES.get(t.stored, 0) > 1 or t.quantisation for t in tensors.values()):
        return {}  # a tool that widened or converted the weights has copied the header
    declared = _object(metadata[_HEADER_KEY], _HEADER_KEY).get("layers")
    if not isinstance(declared, dict):
        raise _unusable(_HEADER_KEY, "lists no layers")
    layers = {key.removesuffix("weight") for key in tensors if key.endswith(".weight")}
    by_tail: dict[str, list[str]] = {}
    for layer in layers:
        for tail in _tails(layer):
            by_tail.setdefault(tail, []).append(layer)
    markers: dict[str, Marker] = {}
    for name, marker in declared.items():
        found = [tail for tail in _tails(f"{name}.") if tail in layers][:1] or by_tail.get(f"{name}.", [])
        if len(found) != 1:
            raise _unusable(name, f"is declared in the header, and {len(found)} weights have that name")
        markers[found[0]] = marker if isinstance(marker, dict) else {"format": marker}
    return markers


def _tails(layer: str) -> list[str]:
    """The name whole, and without each prefix of up to four parts."""
    return [layer.split(".", count)[-1] for count in range(min(layer.count("."), 5))]


def _marker(tensor: FileTensor) -> Marker:
    if tensor.stored != "U8" or tensor.size > MAX_MARKER_BYTES:
        raise _unusable(tensor.key, f"is not a text of at most {MAX_MARKER_BYTES:,} bytes")
    text = np.empty(tensor.size, np.uint8)
    with tensor.file.opened() as stream:
        stream.seek(tensor.offset + tensor.first)
        tensor.file.read_exactly(stream, text)
    return _object(text.tobytes(), tensor.key)


def _object(text: str | bytes, key: str) -> dict[str, Any]:
    try:
        if isinstance(parsed := json.loads(text), dict):
            return parsed
    except (ValueError, RecursionError):
        pass
    raise _unusable(key, "is not a JSON object")


def _understood(layer: str, marker: Marker) -> Marker:
    """The marker with its nested `params` brought up, once its format and every field are known."""
    if isinstance(nested := marker.get("params"), dict):
        marker = {**nested, **{field: value for field, value in marker.items() if field != "params"}}
    if "format" in marker and (name := str(marker["format"])) not in _FORMATS:
        raise _unsupported(f"the format {name[:40]!a}")
    if unknown := sorted(marker.keys() - _FIELDS - _DESCRIPTIVE_FIELDS):
        raise _unusable(f"{layer}weight", f"is declared with the unknown field {unknown[0][:40]!a}")
    return marker


def _scaled(
    weight: FileTensor, parts: Mapping[str, FileTensor], marker: Marker, declared: bool, metadata: Mapping[str, str]
) -> FileTensor:
    scale, codes = parts["scale"], _FORMATS.get(marker.get("format", ""), weight.stored)
    if weight.stored not in (codes, "U8") or (codes not in FLOAT_BYTES and codes not in ("I8", "U8")):
        raise _unusable(weight.key, f"has a scale or marker that does not suit its type, {weight.stored[:20]!a}")
    if len(weight.shape) < 2 or not weight.size or any(t.first or not t.is_contiguous for t in (weight, scale)):
        raise _unusable(weight.key, "has a scale but is not a whole matrix")
    if codes.startswith("F8") and scale.stored in ("U8", "F8_E8M0"):
        raise _unsupported("mxfp8")
    rows, columns = weight.shape[0], math.prod(weight.shape[1:]) * (2 if codes == "U8" else 1)
    rotated = marker.get("convrot_groupsize", 256) if marker.get("convrot") else 0
    if marker.get("convrot") and (codes != "I8" or rotated not in _ROTATIONS or columns % rotated):
        raise _unusable(weight.key, "is declared with a rotation that does not suit it")
    common = (columns, bool(marker.get("full_precision_matrix_mult")))

    if codes == "U8":
        if not declared and metadata.get("quantization", "").lower() != "nvfp4":
            raise _unusable(weight.key, "has packed codes, and the file does not declare their format or order")
        kind = Nvfp4(*common, scale, _second_scale(weight, parts, columns, tiled=declared), tiled=declared)
        return replace(weight, stored="NVFP4", shape=(rows, columns), strides=(), quantisation=kind)
    if "second scale" in parts:
        raise _unusable(parts["second scale"].key, "is a scale that only NVFP4 has")
    if not scale.is_readable or (scale.size != 1 and (scale.size, scale.shape[0]) != (rows, rows)):
        raise _unusable(scale.key, "is not one number for the matrix or one for each row")
    if codes == "I8" and scale.size > 1 and not declared:
        raise _unusable(weight.key, "is int8 with no marker to say whether it is rotated")
    stored = "I8 convrot" if rotated else f"scaled {codes}"
    return replace(weight, stored=stored, quantisation=ScaledRows(*common, codes, scale, int(rotated)))


def _second_scale(weight: FileTensor, parts: Mapping[str, FileTensor], columns: int, *, tiled: bool) -> FileTensor:
    """NVFP4's scale for the whole matrix, once its other scales are known to suit the weight."""
    rows, groups, scales = weight.shape[0], columns // NVFP4_GROUP, parts["scale"]
    shape = (rows + -rows % TILE_ROWS, groups + -groups % TILE_COLUMNS) if tiled else (rows, groups)
    if (
        len(weight.shape) != 2
        or columns % NVFP4_GROUP
        or scales.shape != shape
        or scales.stored not in ("F8_E4M3", "U8")
    ):
        raise _unusable(scales.key, f"is not an E4M3 number for each {NVFP4_GROUP} inputs")
    if (scale := parts.get("second scale")) is None or scale.size != 1 or not scale.is_readable:
        raise _unusable(weight.key, "lacks a usable weight_scale_2")
    return scale


def _unsupported(what: str) -> _RefusalError:
    return _RefusalError(f"is quantised in {what}, which is not supported. {_WAY_OUT}")


def _unusable(key: str, fault: str) -> _RefusalError:
    return _RefusalError(f"is damaged or quantised in an unknown way: {ascii(key[:100])[:120]} {fault}. {_WAY_OUT}")
