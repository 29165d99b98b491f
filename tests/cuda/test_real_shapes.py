"""Every kernel that the tuner can choose, on the published networks' own ops.

Races show only when the card is full and each block has many tiles, which the small ops of the other tests never give.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.op_cases import OP_LIMITS, transformer_ops
from support.running import random_tensors, relative_error, run_graph

from impasto.backends.cuda import dispatch
from impasto.backends.cuda.backend import CudaBackend
from impasto.backends.cuda.card import Card
from impasto.backends.cuda.sample_sites import sample_sites
from impasto.families.registry import published
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.graph.builder import Builder
from impasto.graph.passes import optimise
from impasto.graph.passes.eight_bits import EightBits
from impasto.graph.plan import make_plan
from impasto.graph.signature import signature
from impasto.models.vae import vae_decoder
from impasto.pipeline.devices import open_backend
from impasto.pipeline.stages import DenoiserCall, DenoiserStage, VaeStage
from impasto.runtime.planner import Planner

pytestmark = pytest.mark.gpu

FP8_OP_LIMIT = 1e-2  # tensor cores sum FP8 products with fewer bits, which also tips some FP8 results over
NO_TRITON = {"hopper": False, "triton": False, "cudnn": False}
STAGES = {
    "sd15 512": DenoiserStage(ARCHITECTURES["sd15"], "f16", 1, 64, 64, (DenoiserCall(77, True),)),
    "sd21 768": DenoiserStage(ARCHITECTURES["sd21"], "f16", 1, 96, 96, (DenoiserCall(154, True),)),
    "sdxl 832x1216": DenoiserStage(ARCHITECTURES["sdxl"], "f16", 1, 152, 104, (DenoiserCall(77, True),)),
    "sdxl fp8": DenoiserStage(ARCHITECTURES["sdxl"], "f16", 1, 128, 128, (DenoiserCall(77, True),)),
    "sd15 fp8": DenoiserStage(ARCHITECTURES["sd15"], "f16", 1, 72, 64, (DenoiserCall(77, True),)),
    "klein 1024": DenoiserStage(published()["flux2-klein-4b"][0], "bf16", 1, 128, 128, (DenoiserCall(512, False),)),
    "z-image 832x1216": DenoiserStage(published()["z-image"][0], "bf16", 1, 152, 104, (DenoiserCall(96, True),)),
    "sd15 vae 768": VaeStage(ARCHITECTURES["sd15"], "f16", 96, 96),
}
IN_BYTES = {
    "sdxl fp8": "sdxl fp8",
    "sd15 fp8": "sd15 fp8",
    "klein fp8": "klein 1024",
    "z-image int8": "z-image 832x1216",
}
STAGES |= {name: replace(STAGES[like], eight_bits=EightBits(name.split()[-1])) for name, like in IN_BYTES.items()}


@pytest.fixture(autouse=True)
def _as_rtx_cards_fetch_tiles(monkeypatch):
    """Without its own kernels Hopper stands in for those cards, whose tiles do not come through the copy engine."""
    monkeypatch.setattr(Card, "copies_tiles", property(lambda card: card.hopper))


def error(got, want):
    return (got.float() - want.float()).norm() / want.float().norm()


def with_true_moments(site):
    from impasto.backends.cuda.triton_kernels.rows import moments

    for field, value in site.op.operands.items():
        if value.moments:
            tensors = {"out": site[field], "out.moments": site[f"{field}.moments"]}
            moments(replace(site, op=replace(site.op, out=value), tensors=tensors))()
        if value.dtype == "f32":
            site[field].uniform_(0.5, 1.5)
    if "norm_gain" in site.op.weights and not site.op.byte_type:
        site["weight"].sub_(site["weight"].float().mean(1, keepdim=True))
    return site


def results(kernel, site):
    """The output, and the moments added up over each row or image."""
    site["out"].view(torch.uint8).fill_(255)  # not a number, in every type that has one
    for launch in kernel.launches(replace(site, scratch=site.scratch[: kernel.scratch_bytes])):
        launch()
    out, found = site.op.out, [site["out"].to(torch.float32, copy=True)]
    if "next_out" in site.tensors:
        found.append(site["next_out"].float() * site.tensors.get("next_out.scale", 1))
    if out.moments:
        shape = (out.rows, -1, 2) if out.moments == "row" else (out.images, -1, out.channels)
        found.append(site["out.moments"].view(shape).sum(1))
    return found


@pytest.mark.parametrize(
    ("name", "lacking"),
    [
        *((name, {}) for name in STAGES),
        *((name, {"hopper": False}) for name in ("sd15 512", "sd15 vae 768", "klein fp8", "z-image int8")),
        *((name, NO_TRITON) for name in STAGES if name not in IN_BYTES),
    ],
)
def test_candidates_agree_with_torch_and_repeat(name, lacking):
    backend = CudaBackend(replace(open_backend("cuda").card, **lacking))
    check(backend, Planner(backend).plan(STAGES[name]).ops, backend.storage(STAGES[name].precision))


@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_wide_8_bit_products_at_ragged_sizes(kind, monkeypatch):
    """Few tokens allow a split. Many give an odd count of tiles down, of which one lies in both images."""
    monkeypatch.setattr("impasto.backends.cuda.hopper.product.CANDIDATES", 1000)
    cases = [transformer_ops(2, tokens, 2304, 128) for tokens in (37, 1200)]
    ops = [each[name] for each in cases for name in ("swiglu", "rotations", "lead", "skip")]
    check(open_backend("cuda"), [replace(op, x=replace(op.x, dtype=kind), **{kind: True}) for op in ops], "bf16")


def check(backend, ops, precision):
    """Nothing is read back before the end: on a card that other tests share, each wait lasts their time slices."""
    work, verdicts = {signature(op): op for op in ops}, []
    with backend.active():
        backend.compile([(op, kernel) for op in work.values() for kernel in backend.kernels(op, precision)], precision)
        for key, op in work.items():
            kernels, plain = dispatch.candidates(op, precision, backend.card), dispatch.last_resort(op, precision)
            room = max(kernel.scratch_bytes for kernel in (*kernels, plain))
            site = with_true_moments(sample_sites(op, precision, backend.card, room, 1)[0])
            want, rounds = results(plain, site), getattr(op, "byte_type", None) or op.results[-1].is_rounded
            limit = FP8_OP_LIMIT if rounds else OP_LIMITS[precision]
            for kernel in kernels:
                first, *others = (results(kernel, site) for _ in range(4))
                worst = torch.stack(list(map(error, first, want))).max()
                varies = torch.stack([(a != b).any() for other in others for a, b in zip(first, other, strict=True)])
                verdicts.append((f"{key} {kernel.name}", worst, limit, varies.any()))
        faults = [
            f"{name}: error {worst:.1e}, {'varies' if varies else 'repeats'}"
            for name, worst, limit, varies in verdicts
            if varies or not worst < limit
        ]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("lacking", [{}, {"hopper": False}, NO_TRITON])
def test_a_picture_with_over_two_billion_values_in_one_tensor(lacking):
    """Past 32-bit indices. Only the last lines are checked, because an overflow would show there."""
    card = replace(open_backend("cuda").card, **lacking)
    backend = CudaBackend(card)
    g = Builder()
    graph = g.graph(out=g.conv("conv", g.silu(g.group_norm("norm", g.input("x", 1, 4224, 2048, 256), 32, 1e-6)), 256))
    fused = optimise(graph, lambda op: backend.accepts(op, "f16"))

    def choose(op):
        name = backend.kernels(op, "f16")[0]
        return name, backend.scratch_bytes(op, name, "f16")

    plan, tensors = make_plan({"main": fused}, "f16", choose), random_tensors(graph, dtype=np.float16)
    weight = {name: torch.from_numpy(tensor.read()).float().to(card.device) for name, tensor in tensors.items()}
    with backend.active():
        backend.resize_arena(plan.arena_bytes)
        program = backend.bind(plan, backend.load(tensors, "f16"))
        x = program.port(fused.inputs[0]).normal_()  # so each group's mean is 0 and its variance 1, to four digits
        program.run("main")
        normed = torch.nn.functional.silu(x[:, -9:] * weight["norm.weight"] + weight["norm.bias"]).permute(0, 3, 1, 2)
        want = torch.nn.functional.conv2d(normed, weight["conv.weight"], weight["conv.bias"], padding=1)[:, :, 1:]
        found = float(error(program.port(fused.outputs["out"])[:, -8:], want.permute(0, 2, 3, 1)))
    assert found < 2e-3, backend.take_notes()


@pytest.mark.parametrize("hopper", [True, False])
def test_eight_pictures_of_2048_pixels_decode_together_as_alone(hopper):
    """The largest tensor has 2^33 values."""
    card, config = open_backend("cuda").card, ARCHITECTURES["sd15"].vae
    backend = CudaBackend(replace(card, hopper=hopper and card.hopper))
    if torch.cuda.mem_get_info()[1] < 64 << 30:
        pytest.xfail("needs 64 GiB")
    latents = np.random.default_rng(0).standard_normal((8, 256, 256, 4), np.float32)
    tensors = random_tensors(vae_decoder(config, 1, 8, 8), dtype=np.float16)
    together, alone = (
        run_graph(backend, vae_decoder(config, len(some), 256, 256), tensors, {"latent": some}, "f16")["pixels"][-1]
        for some in (latents, latents[-1:])
    )
    backend.close()
    assert relative_error(together, alone) < 3e-3, backend.take_notes()
