"""Writes seeded LoRAs and embeddings for an `Architecture`, tiny or full size. NumPy is all that it needs."""

import json
import math
import zlib
from functools import cache
from pathlib import Path

import numpy as np

from impasto.families.sd.ldm_names import ldm_unet_modules
from impasto.models.clip import clip
from impasto.models.unet import unet

KINDS = ("lora", "locon", "tucker", "loha", "lokr", "dora", "diff")
_STORED = {"float16": "F16", "float32": "F32", "float64": "F64", "bfloat16": "BF16", "int64": "I64", "int32": "I32"}
_POOL = 1_000_003


@cache
def network_shapes(architecture):
    """For the UNet and each text encoder: tensor name -> shape."""
    graphs = [unet(architecture.unet, 1, 8, 8, 77)]
    graphs += [clip(config, 1, config.layers, normed=True) for config in architecture.text_encoders]
    return [{weight.names[0]: weight.shape for weight in graph.weights} for graph in graphs]


def write_lora(path, architecture, kind="lora", *, metadata=None, **options):
    """See `lora_tensors`."""
    return write_arrays(path, lora_tensors(architecture, kind, **options), metadata)


def lora_tensors(architecture, kind="lora", *, naming="kohya", rank=4, seed=0, text=True, size=0.3):
    """Float16 arrays by key. `naming` is kohya, kohya-ldm or peft; a change is about `size` times its weight.

    lora and dora have kohya's default layers, the transformers'. The other kinds add the residual blocks and the
    resampling filters, and diff their biases and norms too.
    """
    tensors = {}
    for number, shapes in enumerate(network_shapes(architecture)[: None if text else 1]):
        modules = {name.removesuffix(".weight"): shape for name, shape in shapes.items() if name.endswith(".weight")}
        modules = {module: shape for module, shape in modules.items() if _is_trained(kind, module, shape)}
        for module, stem in _stems(architecture, number, modules, naming).items():
            shape = modules[module]
            # Filters in the files, though the graphs use them as matrices.
            if module.endswith("conv_shortcut") or (architecture.family == "sd1" and ".proj_" in module):
                shape = (*shape, 1, 1)
            own = _factors(kind, shape, rank, size, _Draw(f"{seed} {number} {module}"), f"{module}.bias" in shapes)
            if naming == "peft":
                own = _as_peft(own, rank)
            tensors |= {f"{stem}.{role}": np.asarray(array, np.float16) for role, array in own.items()}
    return tensors


def embedding_vectors(architecture, vectors=2, seed=0):
    """[vectors, width] for each text encoder."""
    draw = np.random.default_rng(seed)
    return [draw.normal(0, 0.5, (vectors, config.width)).astype(np.float16) for config in architecture.text_encoders]


def write_embedding(path, architecture, vectors=2, seed=0):
    arrays = embedding_vectors(architecture, vectors, seed)
    return write_arrays(path, dict(zip(("clip_l", "clip_g") if arrays[1:] else ("emb_params",), arrays, strict=True)))


def write_arrays(path, arrays, metadata=None):
    """A safetensors file."""
    header, size = {"__metadata__": metadata} if metadata else {}, 0
    for key, array in arrays.items():
        span = [size, size := size + array.nbytes]
        header[key] = {"dtype": _STORED[array.dtype.name], "shape": array.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for array in arrays.values():
            file.write(array.tobytes())
    return Path(path)


@cache
def _pool():
    return np.random.default_rng(0).standard_normal(_POOL, np.float32)


class _Draw:
    """Runs of one pool of normal numbers: drawing them all afresh would take seconds at full size."""

    def __init__(self, name):
        self.name = name

    def __call__(self, spread, *shape):
        self.name += "'"
        start = zlib.crc32(self.name.encode()) % _POOL
        run = _pool()[start : start + math.prod(shape)]
        return (run if run.size == math.prod(shape) else np.resize(np.roll(_pool(), -start), shape)).reshape(
            shape
        ) * spread


def _is_trained(kind, module, shape):
    places = (".attentions.", "encoder.layers.") + (() if kind in ("lora", "dora") else (".resnets.", "samplers."))
    return (len(shape) > 1 or kind == "diff") and any(place in module for place in places)


def _stems(architecture, number, modules, naming):
    if naming == "peft":
        prefix = ("unet.", "text_encoder.text_model.", "text_encoder_2.text_model.")[number]
        return {module: prefix + module for module in modules}
    names = ldm_unet_modules(architecture.unet, modules) if (naming, number) == ("kohya-ldm", 0) else {}
    prefix = f"lora_te{number if architecture.text_encoders[1:] else ''}_text_model_" if number else "lora_unet_"
    return {module: prefix + names.get(module, module).replace(".", "_") for module in modules}


def _factors(kind, shape, rank, size, draw, has_bias):
    """The alpha is half the rank, so that forgetting it shows."""
    columns = math.prod(shape[1:])
    if kind == "diff":
        spread = size * (columns**-0.5 if shape[1:] else 0.2)
        return {"diff": draw(spread, *shape)} | ({"diff_b": draw(size * 0.2, shape[0])} if has_bias else {})
    rows, inputs, *kernel = shape
    ones, spread, unit = [1] * len(kernel), 2 * size * columns**-0.5, rank**-0.5
    if kind == "loha":
        own = {"hada_w1_a": draw(unit, rows, rank), "hada_w1_b": draw(spread, rank, columns)}
        own |= {"hada_w2_a": draw(unit, rows, rank), "hada_w2_b": draw(1, rank, columns)}
    elif kind == "lokr":
        own = {"lokr_w1": draw(1, 4, 8), "lokr_w2_a": draw(unit, rows // 4, rank)}
        own["lokr_w2_b"] = draw(spread, rank, columns // 8)
    elif kind == "tucker" and kernel == [3, 3]:
        own = {"lora_up.weight": draw(unit, rows, rank, 1, 1), "lora_mid.weight": draw(unit, rank, rank, 3, 3)}
        own["lora_down.weight"] = draw(spread, rank, inputs, 1, 1)
    else:
        own = {"lora_up.weight": draw(unit, rows, rank, *ones), "lora_down.weight": draw(spread, rank, *shape[1:])}
    if kind == "dora":
        own["dora_scale"] = 1 + draw(0.1, rows, 1, *ones)
    return own | {"alpha": rank / 2}


def _as_peft(own, rank):
    """PEFT's files hold no alphas."""
    renamed = {"lora_A.weight": own["lora_down.weight"], "lora_B.weight": own["lora_up.weight"] * own["alpha"] / rank}
    if (magnitude := own.get("dora_scale")) is not None:
        renamed["lora_magnitude_vector"] = magnitude.swapaxes(0, 1) if magnitude.ndim == 4 else magnitude.ravel()
    return renamed
