"""Weights that stay quantised on the card. Without a card, the kernel that widens them runs as C++ on the CPU."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from support import scaled_layers
from support.cards import imaginary_card
from support.checkpoints import write_tensors
from support.gguf_blocks import gguf_tensors
from support.kept_on_cards import layers_of, values_on
from support.ptx import unwritten_registers
from support.running import LIMITS, in_formats, random_inputs, random_tensors, relative_error, run_graph

from impasto.backends.cuda.widening.launch import widen
from impasto.backends.reference.backend import ReferenceBackend
from impasto.graph.builder import Builder
from impasto.graph.encoding import CODE_BLOCKS, WeightEncoding, gguf_encoding
from impasto.graph.ops import Linear
from impasto.graph.passes import optimise
from impasto.graph.passes.eight_bits import EightBits
from impasto.tensors.dither import dithered
from impasto.tensors.files.readers import open_file
from impasto.tensors.files.scaled import rotation
from impasto.tensors.patches import Excerpt, Hadamard, LowRank, PatchedTensor
from impasto.tensors.quantised import quantised, widened
from impasto.tensors.stored import ArrayTensor, formats_of

GGUF_CODES = [encoding.codes for kind in gguf.GGMLQuantizationType if (encoding := gguf_encoding(kind.name))]
OFTEN = ("q4_k", "q8_0", "q6_k", "new fp8", "convrot", "comfy nvfp4")
# These are widened as they are read: floats with a scale, a rotation that no kernel has, and rows of 528.
NOT_KEPT = ("spared layer", "convrot 4", "comfy nvfp4 with padded scales")


# Decoding is the same on every card. Only the tests of what follows it run with each source of products.
each_source = pytest.mark.parametrize(
    "keeping_backend",
    ["emulated", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("card", "ampere", "no triton"))],
    indirect=True,
)


def mostly_full(names):
    return [pytest.param(name, marks=[pytest.mark.full] * (name not in OFTEN)) for name in names]


@pytest.fixture
def backend(keeping_backend):
    return keeping_backend


def scaled_matrix(folder, layer, metadata=None):
    parts, values = layer
    file = write_tensors(folder / "m.safetensors", {f"net.a.{key}": part for key, part in parts.items()}, metadata)
    return open_file(file).tensors["net.a.weight"], values.float().numpy()


def bytes_on(backend, graph, tensors, precision="f16"):
    ops = optimise(in_formats(backend, graph, tensors), lambda op: backend.accepts(op, precision)).ops
    with backend.active():
        (weights := backend.load(tensors, precision)).pack(ops)
    assert weights.nbytes == backend.weights_bytes(ops, precision, tensors)
    return weights.nbytes


def cuts_of(matrix, values):
    tensors = {"a.weight": matrix.rows(100, 139), "b.weight": matrix.rows(0, 100).swapped_halves()}
    return widened(tensors), values[np.r_[100:139, 50:100, :50]]


def error_against_floats(backend, graph, tensors, values, precision="f16"):
    inputs, floats = random_inputs(graph), tensors | {name: ArrayTensor(each) for name, each in values.items()}
    got, want = (
        run_graph(backend, graph, tensors, inputs, precision),
        run_graph(ReferenceBackend(), graph, floats, inputs),
    )
    return max(relative_error(got[name], want[name]) for name in want)


def test_every_type_that_the_gguf_package_widens_is_kept():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        if kind.name not in ("F32", "F16", "BF16") and hasattr(gguf.quants, kind.name):
            assert CODE_BLOCKS[gguf_encoding(kind.name).codes] == sizes


@pytest.mark.parametrize("codes", mostly_full(GGUF_CODES))
def test_gguf_blocks_stay_at_their_size_and_widen_exactly(backend, tmp_path, codes):
    found, values = gguf_tensors(tmp_path / "m.gguf", {"w": (codes, (139, 512))})
    tensors, want = cuts_of(found["w"], values["w"])
    np.testing.assert_array_equal(values_on(backend, tensors), want)
    assert bytes_on(backend, layers_of(tensors), tensors) < 1.05 * (tmp_path / "m.gguf").stat().st_size


@pytest.mark.parametrize("name", mostly_full(scaled_layers.FORMATS))
def test_scaled_codes_stay_at_their_size_and_widen_exactly(backend, tmp_path, name):
    tensors, want = cuts_of(*scaled_matrix(tmp_path, *scaled_layers.FORMATS[name]))
    assert relative_error(values_on(backend, tensors), want) < (3e-7 if "convrot" in name else 1e-12)
    is_kept = bytes_on(backend, layers_of(tensors), tensors) < 1.05 * (tmp_path / "m.safetensors").stat().st_size
    assert is_kept == (name not in NOT_KEPT) or name == "spared layer"


@pytest.mark.parametrize("dtype", [scaled_layers.E4M3, pytest.param(scaled_layers.E5M2, marks=pytest.mark.full)])
def test_every_byte_of_plain_fp8(backend, tmp_path, dtype):
    codes = torch.arange(256).byte().view(dtype)[:, None].repeat(1, 32)
    tensors = open_file(write_tensors(tmp_path / "m.safetensors", {"a.weight": codes})).tensors
    assert formats_of(tensors, backend.weight_formats)["a.weight"] in ("wide_fp8", "e5m2")
    got = run_graph(backend, layers_of(tensors, 1), tensors, {"x": np.full((1, 1, 32), 1 / 32)})["a"]
    np.testing.assert_array_equal(got[0, 0], codes[:, 0].float())


def block(width=256):
    """A layer norm, a stack and both kinds of gate."""
    g = Builder()
    x = g.linear("in", g.input("x", 2, 9, width), width)
    x = g.add(x, g.activate(g.linear("geglu", g.layer_norm("norm", x), 2 * width), "geglu"))
    attended = g.attention(*(g.linear(name, x, width) for name in "qkv"), heads=4)
    return g.graph(attended=attended, gated=g.gated(g.linear("gate", x, 64), "silu", g.linear("value", x, 64)))


def in_gguf(graph, folder, usual, **others):
    """Random tensors with the matrices and filters in GGUF, and those ones' values."""
    layers = {w.names[0]: (others.get(w.names[0].partition(".")[0], usual), w.shape) for w in graph.weights}
    found, values = gguf_tensors(folder / "m.gguf", {name: each for name, each in layers.items() if each[1][1:]})
    return random_tensors(graph) | found, values


def damped(tensors, values, names=("q", "k")):
    """Random blocks are large enough to saturate attention, so q and k get floats."""
    floats = {f"{name}.weight": values[f"{name}.weight"] / 64 for name in names}
    return tensors | {name: ArrayTensor(each) for name, each in floats.items()}, values | floats


@each_source
def test_stacks_gates_and_norms_of_mixed_formats(backend, tmp_path):
    tensors, values = damped(*in_gguf(graph := block(), tmp_path, "q4_k", gate="q8_0", value="q8_0"))
    assert error_against_floats(backend, graph, tensors, values) < LIMITS["f16"]
    assert bytes_on(backend, graph, tensors) < 1.05 * ((tmp_path / "m.gguf").stat().st_size + 2 * 256**2 * (2 - 9 / 16))


def filters():
    g = Builder()
    x = g.linear("straddling", g.conv("first", g.input("x", 1, 4, 6, 32), 96), 32)
    return g.graph(out=g.conv("enlarging", g.upsample(x, 8, 12), 16))


@pytest.mark.full
@pytest.mark.parametrize("source", ["gguf", "type", "fp8"])
@each_source
def test_filters_and_blocks_that_straddle_rows(backend, tmp_path, source):
    tensors = random_tensors(graph := filters())
    if source == "gguf":
        tensors, values = in_gguf(graph, tmp_path, "q4_k")
    elif source == "type":
        tensors = quantised(tensors, "q5_1")
        values = {name: tensor.read() for name, tensor in tensors.items()}
    else:
        cast = {name: torch.from_numpy(each.read()).to(scaled_layers.E4M3) for name, each in tensors.items()}
        tensors = open_file(write_tensors(tmp_path / "m.safetensors", cast)).tensors
        values = {name: each.float().numpy() for name, each in cast.items()}
    assert len(formats_of(tensors, backend.weight_formats)) == 3
    assert error_against_floats(backend, graph, tensors, values) < LIMITS["f16"]


def factors(seed, **shapes):
    random = np.random.default_rng(seed)
    return {name: ArrayTensor(random.standard_normal(shape, np.float32) / 8) for name, shape in shapes.items()}


def lora(shape, rank, scale=1.0, seed=0):
    return LowRank(factors(seed, up=(shape[0], rank), down=(rank, shape[1])), scale)


def with_loras(tensors, scale=1.0):
    """Two on most layers. The gate and its value share one, as when a file stacks them."""
    shared, patched = lora((128, 256), 5, scale), {}
    for seed, (name, tensor) in enumerate(tensors.items()):
        if name in ("gate.weight", "value.weight"):
            patched[name] = PatchedTensor(tensor, (Excerpt(shared, 64 * (name == "gate.weight")),))
        elif tensor.encoding:
            patches = (lora(tensor.shape, 3, -scale, seed), lora(tensor.shape, 32, scale / 2, 99 + seed))
            patched[name] = PatchedTensor(tensor, patches)
    return tensors | patched


def test_loras_are_added_as_the_weights_are_widened(backend, tmp_path):
    tensors, plain = damped(*in_gguf(graph := block(), tmp_path, "q4_k"))
    tensors = with_loras(tensors)
    values = {name: tensor.exact().read() for name, tensor in tensors.items()}
    assert set(formats_of(tensors, backend.weight_formats).values()) == {"q4_k+32", "q4_k+64"}
    assert relative_error(values["v.weight"], plain["v.weight"]) > 0.1
    assert error_against_floats(backend, graph, tensors, values) < LIMITS["f16"]


@pytest.mark.full
def test_streamed_codes_and_their_loras_give_the_same_bits(backend, tmp_path):
    tensors = with_loras(damped(*in_gguf(graph := block(), tmp_path, "q4_k"))[0])
    given = backend, graph, tensors, random_inputs(graph), "f16"
    want, got = run_graph(*given), run_graph(*given, streamed=lambda op: True)
    assert all(np.isfinite(want[name]).all() and np.array_equal(got[name], want[name]) for name in want)


def test_another_lora_takes_the_place_of_the_first_and_the_codes_are_not_read_again(backend, tmp_path):
    tensors, _ = in_gguf(graph := block(), tmp_path, "q4_k")
    first, second = with_loras(tensors), with_loras(tensors, 0.5)
    ops = in_formats(backend, graph, first).ops
    with backend.active():
        swapped, fresh = (backend.load(each, "f16") for each in (first, second))
        swapped.pack(ops), fresh.pack(ops)
        (tmp_path / "m.gguf").unlink()
        assert swapped.replace(second)
        assert all(torch.equal(tensor, fresh[op][field]) for op in ops for field, tensor in swapped[op].items())


@pytest.mark.full
@pytest.mark.parametrize("name", ["new fp8", "convrot", "comfy nvfp4"])
@pytest.mark.parametrize("kind", [LowRank, Hadamard])
def test_patches_on_scaled_codes(backend, tmp_path, name, kind):
    matrix, values = scaled_matrix(tmp_path, *scaled_layers.FORMATS[name])
    own = factors(0, up=(128, 4), down=(4, 512))
    own = own if kind is LowRank else {f"w{n}_{half}": own[f] for n in "12" for half, f in zip("ab", own, strict=True)}
    product = own[next(iter(own))].read() @ [*own.values()][1].read()
    tensors = widened({"a.weight": PatchedTensor(matrix.rows(0, 128), (kind(own, 2.0),))})
    assert bool(formats_of(tensors, backend.weight_formats)) == (kind is LowRank)
    assert relative_error(values_on(backend, tensors), values[:128] + 2 * product ** (1 + (kind is Hadamard))) < 1e-6


def share_kept(got, values, change):
    return np.vdot(got - values, change) / np.vdot(change, change)


def test_a_weak_lora_on_fp8_survives_bfloat16(backend, tmp_path):
    codes = (1 + scaled_layers.draws(128, 512).abs() / 8).to(scaled_layers.E4M3)
    matrix = open_file(write_tensors(tmp_path / "m.safetensors", {"w": codes})).tensors["w"]
    patch = lora(matrix.shape, 4, 0.02)  # a tenth of bfloat16's step
    change = patch.change({name: factor.read() for name, factor in patch.factors.items()})
    got = values_on(backend, dithered({"a.weight": PatchedTensor(matrix, (patch,))}), "bf16")
    assert share_kept(got, codes.float().numpy(), change) == pytest.approx(1, abs=0.05)


def packed_in_8_bits(backend, tensors, allowed):
    """The layer, and the values of its packed matrix."""
    card, backend.card = backend.card, replace(backend.card, triton=True)
    graph = in_formats(backend, layers_of(tensors), tensors)
    ops = optimise(graph, lambda op: backend.accepts(op, "bf16"), eight_bits=allowed).ops
    (op,), backend.card = (op for op in ops if isinstance(op, Linear)), card
    with backend.active():
        (weights := backend.load(tensors, "bf16")).pack([op])
        placed = weights[op]
        return op, op.byte_type and (placed["weight"].float() * placed["scales"][:, None]).cpu().numpy()


@pytest.mark.parametrize(
    ("layer", "byte_type"),
    [
        (scaled_layers.fp8(), "fp8"),
        (scaled_layers.int8(), "int8"),
        (scaled_layers.int8(256), "int8"),
        (scaled_layers.fp8(scaled_layers.E5M2), None),
        (scaled_layers.int8(full_precision_matrix_mult=True), None),
        (scaled_layers.edited(scaled_layers.fp8(), ["weight_scale"]), None),
    ],
)
def test_codes_go_into_8_bit_products_as_they_are_unless_the_file_says_no(backend, tmp_path, layer, byte_type):
    matrix, _ = scaled_matrix(tmp_path, layer)
    op, got = packed_in_8_bits(backend, {"a.weight": matrix.rows(0, 128)}, EightBits(as_stored=True))
    assert op.byte_type == byte_type
    if byte_type:
        np.testing.assert_array_equal(got, (layer[0]["weight"].float() * layer[0]["weight_scale"])[:128])


def test_a_gated_layer_whose_codes_are_copied_gets_its_bias(backend, tmp_path):
    """A UNet's feed-forward in an FP8 file, with --precision fp8."""
    matrix, _ = scaled_matrix(tmp_path, scaled_layers.fp8())
    g, tensors = Builder(), {"a.weight": matrix.rows(0, 32), "a.bias": ArrayTensor(np.arange(32, dtype=np.float32))}
    graph = g.graph(out=g.activate(g.linear("a", g.input("x", 1, 5, 512), 32), "geglu"))
    (op,) = optimise(in_formats(backend, graph, tensors), lambda op: backend.accepts(op, "f16")).ops
    with backend.active():
        (weights := backend.load(tensors, "f16")).pack([op := replace(op, fp8=True)])
        assert weights[op]["bias"].tolist() == np.r_[:8, 16:24, 8:16, 24:32].tolist()


@pytest.mark.full
def test_rounding_to_8_bits_on_request_starts_from_exact_values_and_keeps_a_weak_lora(backend, tmp_path):
    found, values = gguf_tensors(tmp_path / "m.gguf", {"a.weight": ("q4_k", (1024, 2048))})
    assert 0 < relative_error(packed_in_8_bits(backend, found, EightBits("fp8"))[1], values["a.weight"]) < 0.03
    codes = (scaled_layers.draws(1024, 2048) * 40).clamp(-127, 127).char()
    parts, _ = scaled_layers.edited(scaled_layers.int8(256, ()), weight=codes, weight_scale=torch.tensor(1.0))
    matrix, _ = scaled_matrix(tmp_path, (parts, codes))
    patch = lora(matrix.shape, 4, 2.0)  # a sixteenth of a step
    _, got = packed_in_8_bits(backend, {"a.weight": PatchedTensor(matrix, (patch,))}, EightBits("int8"))
    turned = patch.change({name: factor.read() for name, factor in patch.factors.items()}).reshape(-1, 256)
    change = (turned @ rotation(256)).reshape(matrix.shape)
    assert share_kept(got, codes.numpy(), change) == pytest.approx(1, abs=0.05)


@pytest.mark.full
@pytest.mark.parametrize("capability", [(7, 5), (8, 6), (9, 0), (12, 0)])
@pytest.mark.usefixtures("nvrtc_installed")
def test_the_kernel_compiles_for_every_card(capability):
    card, dtype = imaginary_card(capability), torch.bfloat16 if capability > (8, 0) else torch.float16
    for name in ("q4_k", "iq2_s+32", "nvfp4_high+64", "flat_wide_fp8"):
        out = torch.empty(32, 3, 3, 256, dtype=dtype, device="meta")
        module = widen(card, WeightEncoding.named(name), {}, out).module
        assert module.cubin().startswith(b"\x7fELF")
        assert not unwritten_registers(module)
