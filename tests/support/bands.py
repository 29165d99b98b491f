"""Small networks cut into bands as if they were large, and their errors against the same networks run whole."""

from functools import cache
from unittest import mock

import numpy as np

from impasto.backends.reference.backend import ReferenceBackend
from impasto.graph.ops import Conv
from impasto.graph.passes import optimise
from impasto.graph.passes.bands import accepting_bands, overlay_bands, spill_bands
from support.graphs import picture_network
from support.running import random_inputs, random_tensors, relative_error, run_graph


def overlaid(backend, graph, precision="f32"):
    with mock.patch.multiple("impasto.graph.passes.bands", _WORTH_BYTES=0, _WORTH_RATIO=0.5):
        return overlay_bands(optimise(graph, lambda op: backend.accepts(op, precision)), precision, 1)


def spilled(backend, graph, precision="f32"):
    largest = max(op.out.nbytes(precision) for op in graph.ops if isinstance(op, Conv)) // 4
    accepts = accepting_bands(lambda op: backend.accepts(op, precision), precision, largest)
    return spill_bands(optimise(graph, accepts), precision, largest)


@cache
def _whole(seed):
    graph = picture_network(seed)
    given = random_tensors(graph, seed, np.float16), random_inputs(graph, seed)
    return graph, given, run_graph(ReferenceBackend(), graph, *given, passes=False)["out"]


def banded_error(backend, cut, seed, precision="f32", **options):
    graph, given, want = _whole(seed)
    banded = cut(backend, graph, precision)
    assert banded.bands
    return relative_error(run_graph(backend, banded, *given, precision, passes=False, **options)["out"], want)
