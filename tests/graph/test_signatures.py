"""Engines and timings are stored under signatures, so those of released ops never change."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from support.internals import round_products_from

from impasto.engines.tuned_kernels import KernelChoices
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.graph import ops
from impasto.graph.passes import optimise
from impasto.graph.passes.eight_bits import EightBits
from impasto.graph.signature import Signature, signature
from impasto.graph.values import Value
from impasto.graph.weight import Weight
from impasto.models.clip import clip
from impasto.models.unet import unet
from impasto.models.vae import vae_decoder

# What version 0.1.0 gives the ops below. Other ops have one kernel each, so nothing is stored for them.
RELEASED = Path(__file__).parents[1] / "samples" / "engines" / "v1-signatures.json"
TUNED = ops.Conv | ops.Linear | ops.GroupOp | ops.Attention


def signatures(accepts, fp8):
    sd15 = ARCHITECTURES["sd15"]
    graphs = (
        unet(sd15.unet, 1, 8, 8, 77, paired=True),
        vae_decoder(sd15.vae, 1, 8, 8),
        clip(sd15.text_encoders[0], 1, 1, normed=True),
    )
    return {
        signature(op).family
        for graph in graphs
        for op in optimise(graph, accepts, eight_bits=EightBits("fp8") if fp8 else None).ops
        if isinstance(op, TUNED)
    }


def every_signature():
    ways = (lambda op: True, True), (lambda op: not isinstance(op, ops.GroupStats), False), (lambda op: False, False)
    return set().union(*(signatures(*way) for way in ways))


def test_released_signatures_are_still_made(monkeypatch):
    round_products_from(monkeypatch, 1 << 21)  # as in that version, so that the same layers are in 8 bits
    assert set(json.loads(RELEASED.read_text())) - every_signature() == set()


@pytest.mark.parametrize(("cross", "word"), [(False, "self"), (True, "cross")])
@pytest.mark.parametrize("keys", [64, 77])
def test_attention_is_named_by_what_it_states_and_not_by_its_shapes(keys, cross, word):
    q, k = Value("q", (1, 64, 16)), Value("k", (1, keys, 16))
    op = ops.Attention(out=Value("out", q.shape), q=q, k=k, v=k, heads=2, cross=cross)
    assert signature(op) == (f"attention out=16 q=16 k=16 v=16 heads=2 {word}", (1, 64, keys))


def test_a_format_has_its_own_choice_and_falls_back_on_that_for_floats():
    plain = ops.Linear(out=Value("out", (1, 9, 8)), x=Value("x", (1, 9, 32)), weight=Weight(("w",), (8, 32)))
    quantised, offered = replace(plain, weight=replace(plain.weight, format="q8_0")), ("default", "a", "b")
    floats = {Signature("linear out=8 x=32 weight", (1, 9)): "a"}
    assert KernelChoices(floats).kernel(quantised, offered) == "a"
    both = KernelChoices(floats | {Signature("linear out=8 x=32 weight=q8_0", (1, 9)): "b"})
    assert [both.kernel(op, offered) for op in (plain, quantised)] == ["a", "b"]
