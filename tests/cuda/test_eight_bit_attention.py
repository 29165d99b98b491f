"""8-bit attention against the same rounding in plain torch, and the option that asks for it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.cards import imaginary_card, stand_ins
from support.eight_bits import torch_rounded_attention
from support.running import relative_error, run_graph
from support.transformers import small_folder

from impasto.backends.cuda.backend import CudaBackend
from impasto.backends.cuda.card import find_card
from impasto.engines.profile import parse_profile
from impasto.errors import RequestError
from impasto.graph import ops
from impasto.graph.graph import Graph
from impasto.graph.values import Value
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.pipeline import Pipeline
from impasto.pipeline.png_text.syntax import parse_parameters
from impasto.pipeline.request import Request
from impasto.reports.dry_run import dry_run

SIZE = 128
NOISE = 1.05  # two draws of one rounding differ by a few percent on so few numbers


def _sink(q, k, v):
    """One key takes about half of every query's attention, and its value is nearly nothing."""
    toward = k[0, 7, 0] / k[0, 7, 0].norm()
    q += 6 * toward
    k[:, 7], v[:, 7] = toward * np.log(2 * k.shape[1]) * SIZE**0.5 / 6, 0.02 * v[:, 7]


def _alike(q, k, v):
    """Many small terms of one sign, which a short accumulator loses. The mean of the values does not show them."""
    q += 0.3
    half = k.shape[1] // 2
    k[:, :half] += 1
    v[:, :half] += 2
    v[:, half:] -= 2


# Each changes q, k and v, which are [images, tokens, heads, channels].
DATA = {
    "plain": lambda q, k, v: None,
    "peaked": lambda q, k, v: q.mul_(4),
    "offsets": lambda q, k, v: (k[..., 5::37].add_(30), v[..., 3::11].add_(10)),
    "equal offsets": lambda q, k, v: (q.add_(2), k.add_(2)),
    "outliers in q": lambda q, k, v: q[..., 5::97].mul_(40),
    "outliers in k": lambda q, k, v: k[..., 5::97].mul_(40),
    "outlying tokens": lambda q, k, v: (k[:, ::97].mul_(3), v[:, 3::97].mul_(40)),
    "sink": _sink,
    "alike": _alike,
}
# A few numbers decide the error of these, so they need more heads than the interpreter has time for.
SCATTERING = {
    "one-hot": lambda q, k, v: q.mul_(100),
    "rising": lambda q, k, v: (q.add_(1), k.add_(torch.linspace(0, 8, k.shape[1]).to(k).view(-1, 1, 1))),
    "outliers in v": lambda q, k, v: v[..., 5::97].mul_(40),
}
QUICK = ("peaked", "outliers in k")


@pytest.fixture(params=[(8, 9), (8, 6)], ids=["fp8", "16-bit values"])
def backend(request, open_card):
    backend = open_card()
    backend.card = replace(backend.card, capability=min(request.param, backend.card.capability))
    return backend


def on_card(backend):
    return backend.device.startswith("cuda")


def check(backend, data, images, queries, keys, heads, key_heads, precision="f16", limit=NOISE):
    """Every kernel errs no more than torch does, and gives the same result twice."""
    dtype, device = torch.float16 if precision == "f16" else torch.bfloat16, backend.card.device
    generator = torch.Generator().manual_seed(keys)
    shapes = ((queries, heads), (keys, key_heads), (keys, key_heads))
    drawn = [torch.randn(images, *shape, SIZE, generator=generator).to(device) for shape in shapes]
    (DATA | SCATTERING)[data](*drawn)
    drawn = [each.to(dtype).float() for each in drawn]
    q, k, v = (each.repeat_interleave(heads // each.shape[2], 2).transpose(1, 2) for each in drawn)
    want = torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2).cpu()
    plain = torch_rounded_attention(q, k, v, fp8="fp8" in backend.card.byte_types).transpose(1, 2).flatten(2).to(dtype)

    width, asking = key_heads * SIZE, Value("q", (images, queries, heads * SIZE))
    both = Value("both", (images, keys, 2 * width + 8))
    fields = {"k": both.view(8, width), "v": both.view(8 + width, width), "heads": heads, "key_heads": key_heads}
    op = ops.Attention(out=Value("out", asking.shape), q=asking, eight_bit=True, **fields)
    joined = torch.cat([drawn[0].new_full((images, keys, 8), torch.nan), *(each.flatten(2) for each in drawn[1:])], 2)
    inputs = {"q": drawn[0].flatten(2).cpu().numpy(), "both": joined.cpu().numpy()}
    for name in backend.kernels(op, precision)[: None if on_card(backend) and data == "offsets" else 1]:
        assert "int8" in name
        first, *again = (
            run_graph(backend, Graph((op,), {"out": op.out}), {}, inputs, precision, kernel=lambda _, n=name: n)["out"]
            for _ in range(1 + on_card(backend))
        )
        ours, torchs = relative_error(first, want), relative_error(plain.float().cpu(), want)
        print(f"{data}, {name}: {ours:.2e}, and plain torch {torchs:.2e}")
        assert ours < limit * torchs, name
        assert all(np.array_equal(first, each) for each in again)
    assert not stand_ins(backend)


@pytest.mark.parametrize("data", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.full) for name in DATA])
def test_it_errs_no_more_than_plain_torch(backend, data):
    check(backend, data, *((1, 700, 4608, 2, 2, "bf16") if on_card(backend) else (1, 128, 1000, 1, 1)))


@pytest.mark.parametrize(
    "sizes", [(2, 70, 65, 4, 2), pytest.param((3, 129, 64, 1, 1), marks=pytest.mark.full)], ids=str
)
def test_ragged_sizes_batches_and_shared_heads(backend, sizes):
    check(backend, "offsets", *sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("data", DATA | SCATTERING)
def test_the_cards_own_kernel_errs_about_as_plain_torch_or_less(data):
    """On Hopper 32 keys share a scale and shares are approximated, which shows where no channel stands out."""
    check(CudaBackend(find_card(0)), data, 1, 256, 4608, 16, 16, "bf16", 1.3 if data == "one-hot" else 1.15)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes", [(2, 1100, 1001, 36, 9), (1, 1100, 4000, 15, 15), (3, 1, 129, 4, 4), (1, 300, 70, 2, 1)], ids=str
)
def test_the_cards_own_kernel_at_ragged_sizes(sizes):
    """The first gives each processor several tiles, and the second's are shared out by keys."""
    check(CudaBackend(find_card(0)), "offsets", *sizes)


def _dry_run(model, capability=(8, 9), precision="auto", attention="8bit", **settings):
    backend = CudaBackend(imaginary_card(capability, cublas=True, cudnn=True))
    setup = ModelOnDevice.open(Model.named(model), DeviceOptions("cuda", precision, attention=attention), backend)
    return dry_run(setup, Request(**settings))


def _rounded(job, stage):
    return [op.eight_bit for op in job.setup.planner.plan(stage).ops if isinstance(op, ops.Attention)]


def test_only_the_denoisers_attention_is_rounded_and_that_is_announced():
    job = _dry_run("flux2-klein-4b", (9, 0), "fp8")
    assert _rounded(job, job.layout.sampling[0]) == [True] * 25
    assert not any(_rounded(job, job.layout.text[0]) + _rounded(job, job.layout.decoder))
    assert "Attention runs in 8 bits, which changes the picture slightly." in job.notes
    assert job.setup.build_command(parse_profile("size=1024")).endswith("--precision fp8 --attention 8bit")


@pytest.mark.parametrize(("model", "side"), [("sd15", 512), ("flux2-klein-4b", 128)])
def test_what_it_does_not_suit_says_so(model, side):
    job = _dry_run(model, width=side, height=side)
    assert not any(_rounded(job, job.layout.sampling[0]))
    assert [note for note in job.notes if "attention is not rounded to 8 bits here" in note]


def test_what_cannot_do_it_refuses():
    with pytest.raises(RequestError, match="has no 8-bit attention, which needs the device cuda"):
        DeviceOptions("cpu", attention="8BIT").open()
    with pytest.raises(RequestError, match="cpu has no 8-bit attention"):
        Pipeline.load(device="cpu").generate("a", attention="8bit")
    with pytest.raises(RequestError, match="does not go with float32"):
        _dry_run("flux1", precision="f32")
    with pytest.raises(RequestError, match=r"Unknown attention 'sage'\. Choose from: auto, 8bit"):
        Pipeline.load(device="cpu").generate("a", attention="sage")


@pytest.mark.gpu
def test_a_job_records_it_and_may_override_its_pipeline(monkeypatch):
    """The small model's heads are narrower than Hopper's kernel takes, so Triton's runs."""
    backend = CudaBackend(replace(find_card(0), hopper=False))
    monkeypatch.setattr("impasto.pipeline.devices.open_backend", lambda *_, **__: backend)
    monkeypatch.setattr("impasto.graph.passes.eight_bit_attention.HEAD_SIZE", 32)
    monkeypatch.setattr("impasto.graph.passes.eight_bit_attention.LEAST_TOKENS", 512)
    with Pipeline.load(small_folder("z-image"), attention="8bit") as pipe:
        quick = {"width": 448, "height": 448, "steps": 2, "seed": 1}
        rounded, exact = pipe.generate("a", **quick), pipe.generate("a", attention="auto", **quick)
    assert [parse_parameters(each.parameters[0])[2].get("Attention") for each in (rounded, exact)] == ["8bit", None]
    assert ["8 bits" in "".join(each.notes) for each in (rounded, exact)] == [True, False]
    assert 0 < relative_error(rounded.images[0], exact.images[0]) < 0.05
