"""Reads back the matrices that a card keeps quantised."""

import numpy as np

from impasto.graph.builder import Builder
from support.running import run_graph


def layers_of(tensors, tokens=5):
    """A graph with a layer for each matrix, all of one input."""
    g, shapes = Builder(), {name.removesuffix(".weight"): tensor.shape for name, tensor in tensors.items()}
    x = g.input("x", 1, tokens, next(iter(shapes.values()))[1])
    return g.graph(**{name: g.linear(name, x, shape[0], bias=False) for name, shape in shapes.items()})


def values_on(backend, tensors, precision="f32"):
    """The matrices as products see them."""
    inputs = next(iter(tensors.values())).shape[1]
    found = run_graph(backend, layers_of(tensors, inputs), tensors, {"x": np.eye(inputs)[None]}, precision)
    return np.concatenate([found[name.removesuffix(".weight")][0].T for name in tensors])
