"""What is exported, in ONNX Runtime, against the reference back end. One file serves every shape."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from support.onnx_models import graph_error, reference, run, session, unet_error
from support.running import LIMITS, random_inputs, random_tensors, relative_error

from impasto.errors import ModelError
from impasto.export import networks, writing
from impasto.export.onnx_graph import DTYPES, OnnxGraph
from impasto.families.sd.architecture import Sd1
from impasto.graph.builder import Builder
from impasto.models.clip import POSITION_TABLE, TOKEN_TABLE, clip
from impasto.models.config import ClipConfig, Level, UNetConfig, VaeConfig
from impasto.models.vae import vae_decoder, vae_encoder
from impasto.tensors.stored import ArrayTensor
from impasto.text.tokenizer import EOS

LEVELS = (Level(16, 2, (1,), (0, 1)), Level(24, 3, (0,), (2, 0)), Level(32, 1, (0,), (0, 0)))
TEXT = ClipConfig(16, 2, 24, 3, "quick_gelu", pad_token=EOS)
PROJECTING = replace(TEXT, activation="gelu", pad_token=0, projection_width=12)
PLAIN = Sd1(VaeConfig((8, 16, 16), 1, groups=4), UNetConfig(LEVELS, (1, 0), 16, 40, groups=4), (TEXT,))


def changed(**fields):
    return replace(PLAIN, unet=replace(PLAIN.unet, **fields), text_encoders=(TEXT, PROJECTING))


@pytest.fixture
def written(tmp_path):
    def write(draft, tensors):
        writing.write_model(path := tmp_path / f"{draft.name}.onnx", draft, tensors)
        onnx.checker.check_model(path, full_check=True)  # every type and symbolic length agrees
        return path

    return write


@pytest.mark.parametrize(
    ("architecture", "precision", "control"),
    [
        (PLAIN, "f32", False),
        (PLAIN, "f16", False),
        (PLAIN, "f32", True),
        (changed(added_width=12 + 6 * 8, size_width=8), "f32", False),
        (changed(guidance_width=8, in_channels=9, middle=()), "f32", False),
    ],
    ids=["plain", "float16", "controlled", "sdxl", "guided inpainting"],
)
def test_unet(written, architecture, precision, control):
    tensors = random_tensors(networks.traced_unet(architecture.unet))
    model = session(written(networks.unet_model(architecture, precision, control=control), tensors))
    for shape in [(1, 8, 8, 77), (2, 13, 7, 154), (3, 6, 17, 5), (1, 1, 2, 77)][: 3 if precision == "f16" else 4]:
        assert unet_error(model, architecture, tensors, *shape, control=control) < LIMITS[precision], shape


@pytest.mark.parametrize(
    ("export", "network", "shapes"),
    [
        (networks.decoder_model, vae_decoder, [(1, 4, 4), (2, 3, 5)]),
        (networks.encoder_model, vae_encoder, [(1, 16, 16), (2, 12, 20), (1, 19, 13)]),
    ],
)
def test_vae(written, export, network, shapes):
    tensors = random_tensors(network(PLAIN.vae, 1, 16, 16))
    model = session(written(export(PLAIN.vae, "f32"), tensors))
    for shape in shapes:
        assert graph_error(model, network(PLAIN.vae, *shape), tensors) < LIMITS["f32"], shape


@pytest.mark.parametrize(
    ("config", "layers", "normed", "precision"),
    [(TEXT, 3, True, "f32"), (TEXT, 2, True, "f16"), (PROJECTING, 2, False, "f32")],
)
def test_text_encoder(written, config, layers, normed, precision):
    random = np.random.default_rng(1)
    words, places = (random.standard_normal((rows, config.width), np.float32) for rows in (EOS + 1, 77))
    tensors = random_tensors(clip(config, 1, layers, normed=normed))
    tensors |= {TOKEN_TABLE: ArrayTensor(words), POSITION_TABLE: ArrayTensor(places)}
    model = session(
        written(networks.text_model("text", config, precision, tensors, layers=layers, normed=normed), tensors)
    )
    for ends in ([9], [76, 1, 30]):
        ids = random.integers(0, EOS, (len(ends), 77))
        for row, end in zip(ids, ends, strict=True):
            row[end : end + 2] = EOS
        want = reference(clip(config, len(ends), layers, normed=normed), tensors, {"embeddings": words[ids] + places})
        if config.projection_width:
            want["pooled"] = want.pop("projected")[range(len(ends)), ends]
        got = run(model, {"ids": ids})
        assert got.keys() == want.keys()
        assert max(relative_error(got[name], want[name]) for name in want) < LIMITS[precision]


def rarer_ops(*shape):
    g = Builder()
    x = g.input("x", *shape, 8)
    rows = g.layer_norm("norm", x)
    both = g.concat(g.prelu("by_row", rows), g.rectify(g.prelu("by_plane", x), 0.2))
    gated = g.activate(g.conv("conv", both, 16), "geglu")
    return g.graph(y=g.add_scaled(x, g.group_norm("groups", gated, 2, 1e-5), 0.3))


def test_the_ops_and_layouts_that_those_networks_lack(written):
    tensors = random_tensors(rarer_ops(1, 4, 4))
    model = session(written(networks.graph_model(OnnxGraph("x", "f32"), rarer_ops(1, 4096, 4096)), tensors))
    assert graph_error(model, rarer_ops(2, 5, 3), tensors) < LIMITS["f32"]


def test_bfloat16(written):
    """ONNX Runtime has no bfloat16 kernels for the CPU, so the UNet's types are checked and a small graph is run."""
    written(networks.unet_model(PLAIN, "bf16"), random_tensors(networks.traced_unet(PLAIN.unet)))

    def small(*shape):
        g = Builder()
        return g.graph(y=g.silu(g.linear("product", g.layer_norm("norm", g.input("x", *shape, 8)), 8)))

    tensors, inputs = random_tensors(small(1, 1)), random_inputs(small(2, 5))
    model = ReferenceEvaluator(str(written(networks.graph_model(OnnxGraph("x", "bf16"), small(1, 1)), tensors)))
    (got,) = model.run(None, {"x": inputs["x"].astype(DTYPES["bf16"])})
    assert relative_error(got, reference(small(2, 5), tensors, inputs)["y"]) < LIMITS["bf16"]


def test_weights_past_the_limit_go_to_a_file_of_their_own(written, monkeypatch):
    monkeypatch.setattr(writing, "MAX_INLINE_BYTES", 1000)
    draft, tensors = networks.unet_model(PLAIN, "f32"), random_tensors(networks.traced_unet(PLAIN.unet))
    path = written(draft, tensors)
    assert path.stat().st_size < writing.weights_bytes(draft) <= writing.data_path(path).stat().st_size
    assert unet_error(session(path), PLAIN, tensors, 2, 9, 8, 77) < LIMITS["f32"]


def test_the_streamed_file_is_as_long_as_protobuf_would_write_it(written):
    path = written(networks.unet_model(PLAIN, "f16"), random_tensors(networks.traced_unet(PLAIN.unet)))
    assert onnx.load(path).ByteSize() == path.stat().st_size


def test_a_weight_beyond_float16_is_refused(written):
    tensors = random_tensors(networks.traced_unet(PLAIN.unet)) | {"conv_in.bias": ArrayTensor(np.full(16, 1e5, "f"))}
    with pytest.raises(ModelError, match=r"conv_in\.bias is too large for float16"):
        written(networks.unet_model(PLAIN, "f16"), tensors)
