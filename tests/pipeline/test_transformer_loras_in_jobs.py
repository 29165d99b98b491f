"""LoRAs in the transformers' jobs: swapping them, weak ones on coarse weights, and FLUX.1's controls."""

from functools import partial

import gguf
import numpy as np
import pytest
import torch
from diffusers.loaders import lora_conversion_utils
from safetensors.torch import load_file, save_file
from support import pipelines
from support.pipelines import LIMITS, Watch, assert_same_picture, blots, difference, encoder_means, expected, load
from support.transformer_loras import control_lora, kohya, matrices, own_state, pipeline_copy
from support.transformers import save, small_file, small_pipeline

from impasto import Control, ModelError, RequestError
from impasto.checkpoints.loading import open_checkpoint
from impasto.checkpoints.lora.apply import LoraUse, apply_loras
from impasto.pipeline.request import Request
from impasto.tensors.dither import dithered
from impasto.tensors.quantised import quantised, widened

SMALL = {"width": 48, "height": 32, "steps": 2}
draw = partial(pipelines.draw, **SMALL, cfg_scale=1, rng="cpu")


def stored_as(kind, folder):
    """The small Z-Image, with its blocks' matrices in this type."""
    state, path = own_state("z-image"), folder / f"z-image-turbo-{kind}.safetensors"
    keys = [f"{module}.weight" for module in matrices(state, "attention|feed_forward")]
    if kind.startswith("q"):
        writer = gguf.GGUFWriter(path := path.with_suffix(".gguf"), "lumina2")
        for key, tensor in state.items():
            blocks = gguf.GGMLQuantizationType[kind.upper() if key in keys else "F32"]
            writer.add_tensor(key, gguf.quantize(tensor.numpy(), blocks), raw_dtype=blocks)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path
    if kind == "nvfp4":
        codes = torch.Generator().manual_seed(0)
        for key, (rows, columns) in ((key, state[key].shape) for key in keys):
            state[key] = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, generator=codes)
            state[f"{key}_scale"] = torch.ones(rows, columns // 16).to(torch.float8_e4m3fn)
            state[f"{key}_scale_2"] = torch.tensor(0.03)
        save_file(state, path, {"quantization": "nvfp4"})
        return path
    for key in keys:
        if kind == "int8":
            state[f"{key}_scale"] = scale = state[key].abs().amax(1, keepdim=True) / 127
            state[key] = (state[key] / scale).round()
            marker = torch.tensor(list(b'{"format": "int8_tensorwise"}'), dtype=torch.uint8)
            state[key.replace(".weight", ".comfy_quant")] = marker
        state[key] = state[key].to(getattr(torch, kind))
    return save(state, path)


@pytest.fixture(scope="module")
def ink(tmp_path_factory):
    tensors = kohya(matrices(own_state("z-image"), "attention|feed_forward"))
    return save(tensors, tmp_path_factory.mktemp("loras") / "ink.safetensors")


@pytest.mark.parametrize("kind", ["bfloat16", "float8_e4m3fn", "int8", "nvfp4", "q8_0", "q4_0"])
def test_a_weak_lora_survives_every_way_of_holding_weights(kind, ink, tmp_path):
    """It changes a weight by about 0.1%, which is under half a step of bfloat16."""
    model = open_checkpoint(stored_as(kind, tmp_path), need_vae=False, need_text=False)
    plain, weak, strong = (apply_loras(model, [LoraUse(ink, 0, x)])[0].tensors["unet"] for x in (0, 0.003, 1))
    names = [name for name in plain if weak[name] is not plain[name]]

    def values(tensors):
        return np.concatenate([tensors[name].read().astype(np.float64).ravel() for name in names])

    def in_bfloat16(tensors):
        return torch.tensor(values(dithered(tensors))).bfloat16().double().numpy()

    def in_q4(tensors):
        return values(quantised(tensors, "q4_0"))

    want = 0.003 * (values(widened(strong)) - values(widened(plain)))
    np.testing.assert_allclose(values(widened(weak)) - values(widened(plain)), want, atol=1e-7)
    for held in (values, in_bfloat16, *[in_q4] * (kind != "bfloat16")):
        moved = held(weak) - held(plain)
        assert moved @ want / (want @ want) == pytest.approx(1, abs=0.05), held.__name__
        assert held is in_bfloat16 or np.linalg.norm(moved - want) < 0.4 * np.linalg.norm(want)


@pytest.mark.parametrize(
    ("kind", "device", "options"),
    [
        ("bfloat16", "cpu", {"precision": "auto"}),
        ("bfloat16", "cpu", {"precision": "bf16"}),
        ("q8_0", "cpu", {"type": "q4_0"}),
        pytest.param("float8_e4m3fn", pipelines.HOST_CUDA, {"precision": "bf16"}, marks=pytest.mark.full),
    ],
)
def test_swapping_compiles_nothing_and_equals_a_fresh_load(kind, device, options, ink, tmp_path):
    fresh = partial(load, stored_as(kind, tmp_path), device, models=small_file("z-image").parents[1], **options)
    with fresh() as pipe, fresh() as other:
        plain, watch = draw(pipe), Watch(pipe)
        strong = draw(pipe, loras={ink: 1})
        assert not {"compile", "measure"} & set(watch.take())
        assert np.array_equal(draw(pipe, loras={ink: 0.5}), half := draw(other, loras={ink: 0.5}))
        assert watch.take() == []
        assert np.array_equal(draw(pipe), plain)
        assert difference(strong, plain) > difference(half, plain) > 1


def test_a_text_encoders_lora_reaches_a_prompt_that_was_encoded_before(tmp_path):
    shapes = matrices(small_pipeline("flux1").text_encoder_2.state_dict(), "DenseRelu")
    path = save(kohya(shapes, "lora_te3_"), tmp_path / "a.safetensors")
    with load(small_file("flux1"), "cpu") as pipe:
        plain = draw(pipe)
        assert not np.array_equal(draw(pipe, loras={path: 3}), plain) and np.array_equal(draw(pipe), plain)


@pytest.fixture(scope="module")
def depth(tmp_path_factory):
    return save(control_lora(own_state("flux1")), tmp_path_factory.mktemp("models") / "loras" / "depth.safetensors")


def with_control_lora(path, weight):
    """diffusers' converter knows only the published sizes, so it is run with the small model's in their place."""
    convert = lora_conversion_utils._convert_bfl_flux_control_lora_to_diffusers
    sizes = {19: 2, 38: 2, 3072: 64}
    constants = tuple(sizes.get(each, each) if type(each) is int else each for each in convert.__code__.co_consts)
    convert = type(convert)(convert.__code__.replace(co_consts=constants), convert.__globals__)
    oracle = pipeline_copy("flux1", "FluxControlPipeline")
    oracle.load_lora_weights(convert(load_file(path)), adapter_name="control")
    oracle.set_adapters("control", weight)
    return oracle


def test_a_control_lora_as_in_diffusers_and_gone_without_trace(depth):
    picture = blots(48, 32)
    with encoder_means():
        want = expected(with_control_lora(depth, 0.85), control_image=picture, cfg_scale=10, **SMALL)
    with load(small_file("flux1"), "cpu", models=small_file("flux1").parents[1]) as pipe:
        plain, watch = draw(pipe), Watch(pipe)
        control = Control(depth, picture, weight=0.85)
        result = pipe.generate(pipelines.PROMPT, control=control, seed=6, batch_size=2, rng="cpu", **SMALL)
        assert_same_picture(np.stack(result.images[1:]), want)
        assert "Model: depth [" in result.parameters[0] and "<lora" not in result.parameters[0]
        assert (
            difference(draw(pipe, control=Control(depth, blots(48, 32, seed=2), weight=0.85)), want)
            > 10 * LIMITS["f32"]
        )
        assert np.array_equal(draw(pipe), plain) and watch.take().count("load") == 1  # the VAE's encoder
    with load(small_file("flux1"), "cpu", precision="f16") as pipe:
        assert_same_picture(draw(pipe, control=control), want, "f16")


def test_what_a_control_lora_refuses(depth, tmp_path):
    picture, ordinary = blots(48, 32), save(kohya({"img_in": (64, 64)}), tmp_path / "ink.safetensors")
    _, *encoders, vae = sorted(small_file("flux1").parents[1].glob("*/*.safetensors"))
    with load(small_file("flux1"), "cpu", text_encoders=encoders, vae=vae, models=depth.parents[1]) as pipe:
        with pytest.raises(RequestError, match=r"needs a picture\. Pass both with --control LORA IMAGE"):
            draw(pipe, loras={"depth": 1})
        with pytest.raises(RequestError, match="act at every step"):
            draw(pipe, control=Control("depth", picture, end=0.5))
        with pytest.raises(ModelError, match="is an ordinary LoRA"):
            draw(pipe, control=Control(ordinary, picture))
        assert pipe.prepare(Request(prompt="", control=Control("depth", picture))).loras[0].path == depth


def test_a_whole_control_model():
    picture = blots(48, 32)
    with encoder_means():
        want = expected(small_pipeline("flux1-canny"), control_image=picture, cfg_scale=30, **SMALL)
    with load(small_file("flux1-canny"), "cpu") as pipe:
        assert_same_picture(draw(pipe, control=Control("flux1-canny", picture)), want)
        with pytest.raises(RequestError, match="--control flux1-canny IMAGE"):
            draw(pipe)
