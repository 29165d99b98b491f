"""torch's kernels work in bands, which only large pictures have several of, unless the bands are made tiny."""

import pytest
from support.internals import leave_products_to_torch
from support.op_cases import KINDS, OP_LIMITS, op_error, random_op


@pytest.mark.parametrize("band", [100, 5000])
@pytest.mark.parametrize("kind", KINDS)
def test_bands_join_without_seams(open_card, monkeypatch, kind, band):
    monkeypatch.setattr("impasto.backends.cuda.library.torch_ops.BAND", band)
    leave_products_to_torch(monkeypatch)
    backend = open_card(triton=False)
    for seed in range(12 if kind == "conv" else 3):
        op = random_op(kind, seed, backend, "f32")
        assert op_error(backend, op, "torch", "f32") < OP_LIMITS["f32"], op
