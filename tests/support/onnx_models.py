"""Exported models in ONNX Runtime, beside the same networks on the reference back end."""

import numpy as np
import onnxruntime

from impasto.backends.reference.backend import ReferenceBackend
from impasto.models.controlnet import adding_residuals, gain_name
from impasto.models.embeddings import timestep_embedding
from impasto.models.unet import unet
from support.running import random_inputs, relative_error, run_graph

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int64)": np.int64}


def session(model, **settings):
    """`model` is a path or bytes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = (
        onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    )  # quick, and the file as it is
    for name, value in settings.items():
        setattr(options, name, value)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run(model, inputs):
    """Pictures come and go with their channels last, as in Impasto's graphs."""
    feeds = {
        port.name: _turned(inputs[port.name], (0, 3, 1, 2)).astype(_TYPES[port.type]) for port in model.get_inputs()
    }
    assert feeds.keys() == inputs.keys()
    names = [port.name for port in model.get_outputs()]
    return {name: _turned(array, (0, 2, 3, 1)) for name, array in zip(names, model.run(None, feeds), strict=True)}


def reference(graph, tensors, inputs):
    return run_graph(ReferenceBackend(), graph, tensors, inputs, passes=False)


def graph_error(model, graph, tensors):
    """For a model that takes the graph's own inputs."""
    inputs = random_inputs(graph)
    got, want = run(model, inputs), reference(graph, tensors, inputs)
    assert got.keys() == want.keys()
    return max(relative_error(got[name], want[name]) for name in want)


def unet_error(model, architecture, tensors, batch, height, width, tokens, *, control=False):
    config = architecture.unet
    graph = unet(config, batch, height, width, tokens, rewrites=[adding_residuals(0)] if control else ())
    ours, times = random_inputs(graph), np.array([801.25, 3, 999][:batch])
    theirs = {name.replace("residual_0", "residual"): array for name, array in ours.items()} | {"timestep": times}
    ours |= {"time": timestep_embedding(times, config.levels[0].channels), gain_name(0): np.ones((1, 1))}
    if config.added_width:
        theirs["pooled"] = ours["added"][:, : architecture.text_encoders[-1].projection_width]
        theirs["sizes"] = np.array([[1024, 768, 16 * row, 24, 8 * height, 8 * width] for row in range(batch)])
        sinusoids = timestep_embedding(theirs["sizes"].ravel(), config.size_width).reshape(batch, -1)
        ours["added"] = np.concatenate([theirs["pooled"], sinusoids], axis=1)
    theirs = {name: array for name, array in theirs.items() if name not in ("time", "added", gain_name(0))}
    return relative_error(run(model, theirs)["prediction"], reference(graph, tensors, ours)["prediction"])


def _turned(array, order):
    return np.ascontiguousarray(array.transpose(order)) if array.ndim == 4 else array
