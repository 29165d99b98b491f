"""Files of each quantised format that back ends keep as it is stored, and the values that they stand for."""

import json

import gguf
import numpy as np
import torch

from impasto.graph.builder import Builder
from impasto.graph.weight import ROTATED, layout_name
from impasto.tensors.files.readers import open_file
from impasto.tensors.seeded import SeededBlocks
from support.checkpoints import write_tensors
from support.running import in_formats, relative_error, run_graph

OUTPUTS, INPUTS = 96, 768


def _gguf_matrix(folder, name):
    kind = gguf.GGMLQuantizationType[name.upper()]
    blocks = SeededBlocks("w", (OUTPUTS, INPUTS), name).read_blocks().reshape(OUTPUTS, -1)
    writer = gguf.GGUFWriter(folder / "w.gguf", "sd")
    writer.add_tensor("w.weight", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "w.gguf", gguf.dequantize(blocks, kind), blocks.nbytes


def _int8_matrix(folder, size):
    random = np.random.default_rng(0)
    codes = random.integers(-128, 128, (OUTPUTS, INPUTS), np.int8)
    scales = random.uniform(1e-4, 1e-2, (OUTPUTS, 1)).astype(np.float32)
    fields = {"format": "int8_tensorwise"} | ({"convrot": True, "convrot_groupsize": size} if size > 1 else {})
    marker = np.array(list(json.dumps(fields).encode()), np.uint8)
    parts = {"w.weight": codes, "w.weight_scale": scales, "w.comfy_quant": marker}
    path = write_tensors(folder / "w.safetensors", {key: torch.from_numpy(part) for key, part in parts.items()})
    places = np.arange(size)  # each pair of base-4 digits on the anti-diagonal flips the sign
    flips = sum(places[:, None] // 4**n % 4 + places // 4**n % 4 == 3 for n in range(4))
    values = (codes.reshape(-1, size) @ ((-1.0) ** flips / size**0.5)).reshape(codes.shape) * scales
    return path, values, codes.nbytes + scales.nbytes


def stored_matrix(folder, name):
    """A matrix in a file of this format, its exact values, and the bytes that it takes there."""
    is_bytes = layout_name(name) == "int8"
    path, values, nbytes = _int8_matrix(folder, ROTATED.get(name, 1)) if is_bytes else _gguf_matrix(folder, name)
    return open_file(path).tensors["w.weight"], values, nbytes


def kept_error(backend, folder, name, precision="f32", kernel=None, x=None):
    """The error of two layers that are cut from one stored matrix. They must take just its size on the device."""
    matrix, values, nbytes = stored_matrix(folder, name)
    tensors = {"a.weight": matrix.rows(64, 96), "b.weight": matrix.rows(0, 64).swapped_halves()}
    x = np.random.default_rng(1).standard_normal((2, 9, INPUTS), np.float32) if x is None else x
    g = Builder()
    given = g.input("x", *x.shape)
    graph = g.graph(a=g.linear("a", given, 32, bias=False), b=g.linear("b", given, 64, bias=False))
    assert backend.weights_bytes(in_formats(backend, graph, tensors).ops, precision, tensors) == nbytes
    got = run_graph(backend, graph, tensors, {"x": x}, precision, kernel=kernel)
    want = x.astype(np.float64) @ values[np.r_[64:96, 32:64, :32]].T
    return relative_error(np.concatenate([got["a"], got["b"]], -1), want)
