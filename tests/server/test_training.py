"""The server runs a checkpoint as it was trained, as the command line and Python do."""

import json
import shutil

import httpx
import numpy as np
import pytest
from PIL import Image
from support.serving import QUICK, from_base64, serving, to_base64, translated

import impasto
from impasto.checkpoints.convert import convert
from impasto.checkpoints.loading import open_checkpoint
from impasto.pipeline.png_text.recipe import Recipe
from impasto.pipeline.png_text.restore import control_settings, restore
from impasto.server.a1111.bodies import Generation


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """A server whose one checkpoint is the demo as a single file, named as a few-step model."""
    model = tmp_path_factory.mktemp("models") / "Stable-diffusion" / "demo_lightning_2step.safetensors"
    convert(open_checkpoint(None), model)
    with serving(model.parents[1]) as (url, _), httpx.Client(base_url=url, timeout=600, trust_env=False) as client:

        def draw(**body):
            reply = client.post("/sdapi/v1/txt2img", json={"width": 64, "height": 64, "seed": 7} | body).json()
            return from_base64(reply["images"][0]), json.loads(reply["info"])

        yield model, draw


def test_a_few_step_model_gets_its_own_defaults_and_flow_its_own_schedule(own):
    model, draw = own
    picture, info = draw()
    assert (info["steps"], info["cfg_scale"]) == (2, 1)
    with impasto.Pipeline.load(model, device="cpu", threads=1) as pipe:
        assert picture.info["parameters"] == pipe.generate("", width=64, height=64, seed=7).parameters[0]
    fields = Recipe.of(draw(prediction="flow", shift=2, sampler_name="DPM++ 2M")[0], "").fields
    assert [fields[key] for key in ("Prediction", "Shift", "Schedule type")] == ["flow", "2", "Simple"]


def test_a_config_and_a_vae_that_appear_are_noticed(own, models):
    model, draw = own
    before, as_eps = draw()[0], draw(prediction="eps")[0]
    assert not np.array_equal(before, as_eps)
    (config := model.with_suffix(".yaml")).write_text("model: {params: {parameterization: eps}}")
    assert np.array_equal(draw()[0], as_eps)
    config.unlink()
    beside = shutil.copy(models / "VAE" / "plain.safetensors", model.with_suffix(".vae.safetensors"))
    picture, info = draw(override_settings={"sd_vae": "Automatic"})
    assert info["sd_vae_name"] == beside.name and not np.array_equal(picture, before)
    assert np.array_equal(draw(override_settings={"sd_vae": "None"})[0], before)
    beside.unlink()


def test_what_a_request_adds_to_sampling_is_recorded_and_read_back(http):
    unit = {"model": "edges", "image": to_base64(Image.new("RGB", (8, 8))), "control_mode": 1, "module": "inpaint"}
    body = QUICK | {"sampler_name": "DPM2 a", "eta": 0.5, "alwayson_scripts": {"controlnet": {"args": [unit]}}}
    body |= {"enable_hr": True, "hr_scale": 1, "hr_sampler_name": "LMS", "hr_upscaler": "Latent (bicubic)"}
    body["override_settings"] = {"eta_noise_seed_delta": 31337, "sd_noise_schedule": "Zero Terminal SNR"}
    recipe = Recipe.of(from_base64(http.post("/sdapi/v1/txt2img", json=body).json()["images"][0]), "")
    want = {"sampler": "DPM2 a", "scheduler": "karras", "eta": 0.5, "noise_seed_delta": 31337}
    want |= {"hires_sampler": "LMS", "hires_scheduler": "normal", "hires_upscaler": "latent (bicubic)"}
    restored = restore(recipe, {}, lambda *_: None)
    assert (want | {"zero_terminal_snr": True}).items() <= restored.values.items() and not restored.unrepeated
    assert {"type": "inpaint", "mode": "prompt"}.items() <= control_settings(*recipe.units.values()).items()


@pytest.mark.parametrize(("version", "kind"), [("Impasto 0.1.0", "plain"), ("v1.10.1", None)])
def test_the_first_release_ran_every_controlnet_as_a_plain_one(version, kind):
    text = f'a\nSteps: 2, Seed: 7, ControlNet 0: "Module: none, Model: control_v11p_sd15_inpaint", Version: {version}'
    assert control_settings(*Recipe.parse(text).units.values()).get("type") == kind


def test_a_units_mask_marks_what_an_inpainting_controlnet_fills(served):
    mask = Image.new("L", (64, 64))
    mask.paste(255, (8, 8, 24, 40))
    both = {"image": to_base64(Image.new("RGB", (64, 64), "red")), "mask": to_base64(mask)}
    unit = {"model": "edges", "module": "inpaint_global_harmonious", "image": both}
    body = Generation(**QUICK, alwayson_scripts={"controlnet": {"args": [unit]}})
    (control,) = translated(body, served[1]).control
    assert control.type == "inpaint"
    assert np.array_equal(255 - np.asarray(control.image.getchannel("A")), mask)
