"""Full-size files with the headers of published ones: sparse, so that they take no room, or with seeded weights."""

import json
import math
import re
from pathlib import Path

import gguf
import numpy as np

from impasto.tensors.files.readers import open_file
from impasto.tensors.files.storage_types import FLOAT_BYTES, ITEM_BYTES, float_type
from impasto.tensors.seeded import SeededTensor
from support.checkpoints import add_hole, read_layout, write_layout

_CONVROT = json.dumps({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256}).encode()


def layout_file(name, folder, stem=None, *, prefix=""):
    """Writes the listing layouts/`name`.tsv as `stem`.safetensors or .gguf, with its markers and metadata."""
    layout = {prefix + key: entry for key, entry in read_layout(name).items()}
    Path(folder).mkdir(parents=True, exist_ok=True)
    if name.startswith("gguf-"):
        return _gguf(Path(folder) / f"{stem or name}.gguf", layout)
    metadata = {"quantization": "nvfp4"} if name.endswith("nvfp4") else None
    path = write_layout(Path(folder) / f"{stem or name}.safetensors", layout, metadata=metadata)
    with path.open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        for key, entry in json.loads(file.read(length)).items():
            if key.endswith(".comfy_quant"):
                file.seek(8 + length + entry["data_offsets"][0])
                file.write(_CONVROT)
    return path


def opened_layout(name, folder, **options):
    return open_file(layout_file(name, folder, **options))


def _gguf(path, layout):
    writer, total = gguf.GGUFWriter(path, ""), 0
    writer.kv_data[0].clear()
    for key, (stored, shape) in layout.items():
        kind = gguf.GGMLQuantizationType[stored]
        elements, size = gguf.GGML_QUANT_SIZES[kind]
        size *= math.prod(shape) // elements
        writer.add_tensor_info(key, shape, np.dtype("f4"), size, kind)
        total += writer.ggml_pad(size, 32)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        add_hole(file, -path.stat().st_size % 32 + total)
    return path


def seeded_layout(path, layout):
    """Writes a listing's tensors with noise that repeats, since drawing billions of numbers takes minutes."""

    def data(key):
        stored, shape = layout[key]
        if stored not in FLOAT_BYTES:
            return bytes(math.prod(shape) * ITEM_BYTES[stored])
        name = re.sub(r"(scale|running_var)$", r"\1.weight", key)  # so that these lie near 1
        return SeededTensor(name, shape, float_type(stored).read_as).read().view(np.uint8)

    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return write_layout(path, layout, data)
