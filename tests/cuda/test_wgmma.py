"""Every tiling of the Hopper product against the reference."""

import numpy as np
import pytest
from support.graphs import normed_chain
from support.op_cases import OP_LIMITS, op_error, random_op
from support.running import LIMITS, random_inputs, random_tensors, relative_error, run_graph

from impasto.backends.cuda.hopper.tiling import TILES, Tiling
from impasto.backends.devices import open_backend
from impasto.backends.reference.backend import ReferenceBackend

pytestmark = pytest.mark.gpu

TILINGS = [Tiling(tile, paired) for tile in TILES for paired in (False, True)]
TILINGS += [Tiling(tile, splits=n) for tile in TILES if tile.rows == 128 and not tile.alternate for n in (2, 3, 8)]


@pytest.fixture
def backend(monkeypatch):
    backend = open_backend("cuda")
    if backend.card.capability != (9, 0):
        pytest.xfail("needs a Hopper card")
    monkeypatch.setattr("impasto.backends.cuda.hopper.product.CANDIDATES", 1000)
    yield backend
    assert not backend.take_notes()


@pytest.mark.parametrize("seed", range(0, 32, 2))
@pytest.mark.parametrize("kind", ["linear", "conv"])
def test_single_ops(backend, kind, seed):
    precision = "bf16" if seed % 8 == 6 else "f16"
    op = random_op(kind, seed, backend, precision)
    names = [name for name in backend.kernels(op, precision) if name.startswith("wgmma")] or backend.kernels(
        op, precision
    )
    errors = {name: op_error(backend, op, name, precision) for name in names}
    assert not {name: error for name, error in errors.items() if not error < OP_LIMITS[precision]}, op


@pytest.mark.parametrize("shape", [(3, 96, 64, 168, 12), (2, 32, 32, 200, 10), (3, 9, 7, 520, 4)], ids=str)
def test_chains_with_fused_norms(backend, shape):
    """The first shape gives each block several tiles, the second allows a split, and the third has ragged rows."""
    graph = normed_chain(*shape)
    tensors, inputs = random_tensors(graph, dtype=np.float16), random_inputs(graph)
    want = run_graph(ReferenceBackend(), graph, tensors, inputs)["out"]
    errors = {}
    for tiling in TILINGS:

        def kernel(op, name=tiling.name):
            offered = backend.kernels(op, "f16")
            return name if name in offered else offered[0]

        first, again = (run_graph(backend, graph, tensors, inputs, "f16", kernel=kernel)["out"] for _ in range(2))
        errors[tiling.name] = relative_error(first, want) if np.array_equal(first, again) else "does not repeat"
    assert not {name: error for name, error in errors.items() if isinstance(error, str) or error > LIMITS["f16"]}
