"""Each network's inputs and outputs in ONNX.

Impasto's graphs leave sinusoids and token tables to the host. An exported model has no such host, so it gets them here.
"""

from collections.abc import Mapping

import numpy as np

from impasto.export.lowering import lower
from impasto.export.onnx_graph import FLOAT32, Dims, OnnxGraph, element_type
from impasto.families.sd.architecture import StableDiffusion
from impasto.graph.graph import Graph
from impasto.graph.values import Precision, Value
from impasto.models.clip import CHUNK_LENGTH, POSITION_TABLE, TOKEN_TABLE, clip
from impasto.models.config import ClipConfig, UNetConfig, VaeConfig
from impasto.models.controlnet import adding_residuals, gain_name
from impasto.models.unet import unet
from impasto.models.vae import vae_decoder, vae_encoder
from impasto.tensors.stored import Tensors
from impasto.text.tokenizer import EOS

_TRACED_SIDE = 1 << 12  # any size at which all levels differ


def traced_unet(config: UNetConfig, *, control: bool = False) -> Graph:
    return unet(config, 1, _TRACED_SIDE, _TRACED_SIDE, CHUNK_LENGTH, rewrites=[adding_residuals(0)] if control else ())


def bare_unet(config: UNetConfig, precision: Precision) -> OnnxGraph:
    """With the graph's own inputs, for an engine that the pipeline feeds as it does any other back end."""
    return graph_model(OnnxGraph("unet", precision), traced_unet(config))


def unet_model(architecture: StableDiffusion, precision: Precision, *, control: bool = False) -> OnnxGraph:
    draft, config = OnnxGraph("unet", precision), architecture.unet
    draft.scope = "inputs"
    feeds = {"time": _sinusoids(draft, draft.input("timestep", ["batch"], FLOAT32), config.levels[0].channels)}
    if config.added_width:
        pooled_width = architecture.text_encoders[-1].projection_width
        pooled = draft.input("pooled", ["batch", pooled_width])
        numbers = draft.input("sizes", ["batch", (config.added_width - pooled_width) // config.size_width], FLOAT32)
        sizes = _sinusoids(draft, numbers, config.size_width)
        feeds["added"] = draft.node("Concat", pooled, draft.node("Flatten", sizes, axis=1), axis=1)
    if control:
        feeds[gain_name(0)] = draft.constant(1)
    return graph_model(draft, traced_unet(config, control=control), feeds)


def decoder_model(config: VaeConfig, precision: Precision) -> OnnxGraph:
    return graph_model(OnnxGraph("vae_decoder", precision), vae_decoder(config, 1, _TRACED_SIDE, _TRACED_SIDE))


def encoder_model(config: VaeConfig, precision: Precision) -> OnnxGraph:
    return graph_model(OnnxGraph("vae_encoder", precision), vae_encoder(config, 1, _TRACED_SIDE, _TRACED_SIDE))


def text_model(
    name: str, config: ClipConfig, precision: Precision, tensors: Tensors, *, layers: int, normed: bool
) -> OnnxGraph:
    """`tensors` are asked only how long the tables are."""
    draft = OnnxGraph(name, precision)
    node, draft.scope = draft.node, "inputs"
    ids = draft.input("ids", ["batch", CHUNK_LENGTH], np.int64)
    words, places = (draft.weight(table, tensors[table].shape) for table in (TOKEN_TABLE, POSITION_TABLE))
    places = node("Slice", places, draft.integers(0), draft.integers(CHUNK_LENGTH))
    embeddings = node("Add", node("Gather", words, ids), places)
    outputs = lower(draft, clip(config, 1, layers, normed=normed), {"embeddings": embeddings})
    draft.output("hidden", outputs["hidden"], ["batch", CHUNK_LENGTH, config.width])
    if "projected" in outputs:
        draft.scope = "outputs"
        is_end = node("Cast", node("Equal", ids, draft.integers(EOS)), to=element_type(FLOAT32))
        first_end = node("ArgMax", is_end, axis=1, keepdims=1)
        pooled = node("GatherND", outputs["projected"], first_end, batch_dims=1)
        draft.output("pooled", pooled, ["batch", config.projection_width])
    return draft


def graph_model(draft: OnnxGraph, graph: Graph, feeds: Mapping[str, str] | None = None) -> OnnxGraph:
    """The inputs that nothing `feeds` become the model's."""
    feeds = feeds or {}
    inputs = {
        value.name: feeds.get(value.name) or draft.input(value.name.replace("residual_0", "residual"), _dims(value))
        for value in graph.inputs
    }
    for name, tensor in lower(draft, graph, inputs).items():
        draft.output(name, tensor, _dims(graph.outputs[name]))
    return draft


def _dims(value: Value) -> Dims:
    if len(value.shape) < 4:
        return ["batch", *["tokens"] * (len(value.shape) - 2), value.channels]
    side = value.shape[1]
    scale = f"_over_{_TRACED_SIDE // side}" if side < _TRACED_SIDE else f"_times_{side // _TRACED_SIDE}"
    return ["batch", value.channels, *(name + scale * (side != _TRACED_SIDE) for name in ("height", "width"))]


def _sinusoids(draft: OnnxGraph, values: str, width: int) -> str:
    """As `timestep_embedding`, along a new last axis. In float32, since float16 cannot tell 999 from 999.2."""
    frequencies = draft.constant(10000.0 ** (-np.arange(width // 2) / (width // 2)), FLOAT32)
    angles = draft.node("Mul", draft.node("Unsqueeze", values, draft.integers(-1)), frequencies)
    return draft.narrow(draft.node("Concat", draft.node("Cos", angles), draft.node("Sin", angles), axis=-1))
