"""GGUF files of random blocks in any type. The gguf package says what they stand for."""

import math

import gguf
import numpy as np

from impasto.tensors.files.readers import open_file


def random_blocks(kind, size, seed=0):
    """Random bytes, without the blocks whose scales are far from those of weights."""
    elements, nbytes = gguf.GGML_QUANT_SIZES[kind]
    random, found = np.random.default_rng(seed), np.empty((0, nbytes), np.uint8)
    while len(found) < size // elements:
        blocks = random.integers(256, size=(2 * size // elements, nbytes), dtype=np.uint8)
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(blocks, kind)).max(1)
        found = np.concatenate([found, blocks[(largest > 0.01) & (largest < (1 if kind.name != "NVFP4" else 999))]])
    return found[: size // elements]


def gguf_tensors(path, layers):
    """From each name's type and shape, the tensors of a file and their values.

    Shapes whose rows do not hold whole blocks are recorded apart, as ComfyUI-GGUF does it.
    """
    writer, values = gguf.GGUFWriter(path, "sd"), {}
    for seed, (name, (type_name, shape)) in enumerate(layers.items()):
        kind = gguf.GGMLQuantizationType[type_name.upper().removeprefix("GGUF_")]
        blocks = random_blocks(kind, math.prod(shape), seed)
        if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", shape)
        else:
            blocks = blocks.reshape(*shape[:-1], -1)
        writer.add_tensor(name, blocks, raw_dtype=kind)
        values[name] = gguf.dequantize(blocks, kind).reshape(shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return open_file(path).tensors, values
