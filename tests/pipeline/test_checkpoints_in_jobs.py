"""Unusual and damaged files, and changing from one to another."""

from functools import cache

import numpy as np
import pytest
import torch
from support.checkpoints import ldm_vae, single_file_tensors, tiny_file, tiny_folder, tiny_pipeline, write_tensors
from support.internals import set_constants
from support.pipelines import CARD, HOST_CUDA, PROMPT, QUICK, Watch, difference, draw, load, on_every_device

from impasto import ModelError, NumericError, Picture

UNET, VAE, CLIP = "model.diffusion_model.", "first_stage_model.", "cond_stage_model.transformer.text_model."


@cache
def original(device="cpu"):
    with load(tiny_file("sd15"), device) as pipe:
        return draw(pipe)


@pytest.fixture
def tensors():
    return single_file_tensors(tiny_pipeline("sd15"))


@pytest.fixture
def written(tmp_path):
    return lambda tensors, name="model": write_tensors(tmp_path / f"{name}.safetensors", tensors)


@pytest.fixture
def other(tensors, written):
    """The same architecture, with no tensor left as it was."""
    return written({key: tensor.flip(0) for key, tensor in tensors.items()}, "other")


def test_mixed_types_give_the_picture_of_the_same_values_in_float32(tensors, written):
    types = [torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.float16]
    mixed = {key: tensor.to(types[index % 4]) for index, (key, tensor) in enumerate(sorted(tensors.items())[::-1])}
    mixed |= {key: mixed[key].to(types[index % 4]) for index, key in enumerate(k for k in mixed if mixed[k].ndim > 1)}
    plain = {key: tensor.float() for key, tensor in mixed.items()}
    mixed[f"{CLIP}embeddings.position_ids"] = torch.arange(77)[None]
    assert np.array_equal(draw(load(written(mixed), "cpu")), draw(load(written(plain, "plain"), "cpu")))


def test_ema_weights_are_not_used(tensors, written):
    ema = {"model_ema." + key[6:].replace(".", ""): -tensor for key, tensor in tensors.items() if key.startswith(UNET)}
    assert np.array_equal(draw(load(written(tensors | ema), "cpu")), original())


def test_a_file_without_a_vae_is_refused_until_it_gets_one(tensors, written):
    path = written({key: tensor for key, tensor in tensors.items() if not key.startswith(VAE)})
    with pytest.raises(ModelError, match=r"model has no VAE\. Pass one with --vae"):
        load(path, "cpu")
    vae = {key: tensor.half() for key, tensor in ldm_vae(tiny_pipeline("sd15").vae).items()}
    assert np.array_equal(draw(load(path, "cpu", vae=written(vae, "vae"))), original())


@pytest.mark.parametrize("device", ["cpu", HOST_CUDA, CARD])
@pytest.mark.parametrize("name", ["sd15", "sdxl"])
def test_a_vae_that_overflows_float16_needs_no_flag(name, device, written):
    tensors = single_file_tensors(tiny_pipeline(name))
    tensors[f"{VAE}decoder.conv_in.weight"] *= 30_000
    path, settings = written(tensors, "sdxl-turbo"), QUICK | {"steps": 1, "cfg_scale": 1}
    with load(path, device, precision="f16") as pipe:
        result = pipe.generate("a dog", **settings)
    assert any("overflows float16" in note for note in result.notes) == (name == "sd15")  # SDXL never tries it
    want = draw(load(path, "reference"), "a dog", **settings)
    assert want.std() > 10
    assert difference(np.stack(result.images), want) < 3


@on_every_device
@pytest.mark.parametrize(
    ("key", "stage"),
    [
        (f"{CLIP}final_layer_norm.bias", "text encoder"),
        (f"{UNET}out.0.bias", "UNet"),
        (f"{VAE}decoder.conv_in.bias", "VAE"),
    ],
)
def test_nan_is_an_error_that_names_the_stage_and_gives_no_picture(key, stage, device, tensors, written):
    tensors[key][0] = torch.nan
    events = []
    with load(written(tensors), device) as pipe:
        with pytest.raises(NumericError, match=f"The {stage} produced NaN"):
            draw(pipe, on_event=events.append)
        assert not any(isinstance(event, Picture) for event in events)
        pipe.switch(tiny_file("sd15"))  # the arena is full of NaN now
        assert np.array_equal(draw(pipe), original(device))


@on_every_device
def test_switching_copies_weights_in_place(device, other):
    with load(other, device) as pipe:
        watch = Watch(pipe)
        before = pipe.generate(PROMPT, **QUICK)
        watch.take()
        pipe.switch(tiny_file("sd15"))
        after = pipe.generate(PROMPT, **QUICK)
        assert watch.take() == []
    assert difference(np.stack(before.images), original(device)) > 10
    assert np.array_equal(np.stack(after.images), original(device))
    assert "Model: other" in before.parameters[0]
    assert "Model: sd15" in after.parameters[0]
    assert len({result.parameters[0].partition("Model hash: ")[2][:10] for result in (before, after)}) == 2


def test_switching_between_a_float16_file_and_a_float32_folder(other):
    with load(other, "cpu") as pipe:
        draw(pipe)
        pipe.switch(tiny_folder("sd15"))
        assert np.array_equal(draw(pipe), original())


@pytest.mark.parametrize("device", ["reference", "cpu", HOST_CUDA])
def test_a_failed_switch_leaves_the_old_checkpoint(device, other, monkeypatch):
    from impasto.tensors.files.tensor_file import FileTensor

    read_into = FileTensor.read_into

    def fail_in_the_unet(tensor, out):
        if tensor.file.path == other and "middle_block" in tensor.key:
            raise ModelError("The disk is gone.")
        read_into(tensor, out)

    with load(tiny_file("sd15"), device) as pipe:
        draw(pipe)
        with pytest.raises(ModelError, match="There is no file"):
            pipe.switch(other.with_name("absent.safetensors"))
        monkeypatch.setattr(FileTensor, "read_into", fail_in_the_unet)
        set_constants(monkeypatch, types_read_in_batches=())  # so that cuda reads through it too
        with pytest.raises(ModelError, match="disk is gone"):
            pipe.switch(other)
        assert np.array_equal(draw(pipe), original(device))


def test_switching_to_another_architecture_frees_the_old_one():
    with load(tiny_file("sdxl"), "cpu") as pipe:
        watch = Watch(pipe)
        draw(pipe)
        pipe.switch(tiny_file("sd15"))
        assert watch.held_bytes == 0
        assert np.array_equal(draw(pipe), original())
