"""Variations, A1111's scripts and the other ways of reworking a picture, against the pictures of the Python API."""

import json

import numpy as np
import pytest
from PIL import Image
from support.serving import QUICK, from_base64, to_base64

import impasto

TINY = QUICK | {"width": 32, "height": 32}
PICTURE = Image.radial_gradient("L").resize((48, 32)).convert("RGB")
SENT = to_base64(PICTURE)
DIRECT = {"prompt": QUICK["prompt"], "steps": 2, "seed": 7, "image": PICTURE}
JOBS = "/impasto/v1/jobs"


def made(http, route, body):
    response = http.post(f"/sdapi/v1/{route}", json=body)
    assert response.status_code == 200, response.text
    return from_base64(response.json()["images"][0])


def assert_same(got, want):
    assert got.info["parameters"] == want.parameters[0] and np.array_equal(got, want.images[0])


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (
            {"script_name": "SD upscale", "script_args": [None, 8, 2, 1.5], "denoising_strength": 0.4},
            {"hires_scale": 1.5, "hires_upscaler": "nearest", "hires_strength": 0.4, "hires_steps": 1}
            | {"tile_size": 32, "tile_overlap": 8},
        ),
        (
            {"script_name": "sd upscale", "script_args": ["", 64, "None", 2]},
            {"strength": 0.75, "tile_size": 32, "tile_overlap": 16},
        ),
        (  # 48 + 2 * 16 is rounded up to 128, and the two sides share the difference
            {"script_name": "Outpainting mk2", "script_args": [None, 16, 2, ["left", "right"], 1, 0.05]},
            {"outpaint": (40, 0, 40, 0), "mask_blur": 2, "strength": 0.75},
        ),
        (
            {"script_name": "Poor man's outpainting", "script_args": [8, 4, 0, ["up"]], "denoising_strength": 0.9},
            {"outpaint": (0, 32, 0, 0), "mask_blur": 4, "strength": 0.9},
        ),
        ({"outpaint": [0, 0, 5, 0]}, {"outpaint": (0, 0, 5, 0)}),
    ],
)
def test_scripts_mean_what_they_do_in_a1111(http, pipe, sent, meant):
    assert_same(made(http, "img2img", TINY | {"init_images": [SENT]} | sent), pipe.generate(**DIRECT, **meant))


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (
            {
                "alwayson_scripts": {
                    "FreeU Integrated (SD 1.x, SD 2.x, SDXL)": {"args": [False, 1.3, 1.4, 0.9, 0.2, 0, 1]},
                    "PerturbedAttentionGuidance Integrated": {"args": [True]},
                },
                "tiling": True,
                "freeu": [1.3, 1.4, 0.9, 0.2],
            },
            {"freeu": (1.3, 1.4, 0.9, 0.2), "pag_scale": 3, "seamless": True},
        ),
        (
            {
                "alwayson_scripts": {
                    "FreeU Integrated (SD 1.x, SD 2.x, SDXL)": {"args": [True, 1.3, 1.4, 0.9, 0.2, 0, 1]}
                }
            },
            {"freeu": (1.3, 1.4, 0.9, 0.2), "freeu_version": 2},
        ),
        ({"sampler_name": "Euler CFG++"}, {"sampler": "euler_cfg++"}),
        ({"override_settings": {"tiling": True}, "cfg_rescale": 0.7}, {"seamless": True, "cfg_rescale": 0.7}),
        ({"override_settings": {"tiling": True}, "tiling": False, "step_cache": 0.2}, {"step_cache": 0.2}),
    ],
)
def test_guidance_extras(http, pipe, sent, meant):
    assert_same(made(http, "txt2img", TINY | sent), pipe.generate(**TINY, **meant))


def test_hires_fix_of_a_picture_keeps_its_size_and_its_gentle_defaults(http, pipe):
    body = {
        "prompt": QUICK["prompt"],
        "steps": 2,
        "seed": 7,
        "enable_hr": True,
        "hr_scale": 1.5,
        "firstpass_image": SENT,
    }
    assert_same(made(http, "txt2img", body), pipe.generate(**DIRECT, hires_scale=1.5))


def test_a_controlnet_without_a_picture_takes_the_one_that_is_repainted(http, pipe, models):
    (mask := Image.new("L", PICTURE.size)).paste(255, (8, 8, 24, 24))
    body = {
        "init_images": [SENT],
        "mask": to_base64(mask),
        "alwayson_scripts": {"controlnet": {"args": [{"model": "edges"}]}},
    }
    control = impasto.Control(models / "ControlNet" / "edges.safetensors", PICTURE)
    masking = {"mask": mask, "only_masked": True, "mask_padding": 0, "masked_content": "fill"}
    assert_same(
        made(http, "img2img", TINY | body), pipe.generate(**DIRECT, **masking, control=control, width=32, height=32)
    )


def test_a_units_own_picture_is_cropped_though_the_source_is_stretched(http, pipe, models):
    unit = {"model": "edges", "image": SENT, "resize_mode": "Crop and Resize"}
    body = {"init_images": [SENT], "resize_mode": 0, "alwayson_scripts": {"controlnet": {"args": [unit]}}}
    control = impasto.Control(models / "ControlNet" / "edges.safetensors", PICTURE.crop((8, 0, 40, 32)))
    want = pipe.generate(**DIRECT, control=control, resize_mode="stretch", width=32, height=32)
    assert_same(made(http, "img2img", TINY | body), want)


@pytest.mark.parametrize(
    ("sent", "said"),
    [
        ({"script_name": "SD upscale", "script_args": [None, 8, 9]}, "script_args.upscaler"),
        ({"script_name": "SD upscale", "script_args": [None, "wide"]}, "script_args.overlap must be"),
        ({"script_name": "Poor man's outpainting", "script_args": [8, 4, 2]}, "inpainting_fill"),
        ({"script_name": "Outpainting mk2", "script_args": [None, 8, 4, []]}, "adds nothing"),
        ({"script_name": "Outpainting mk2", "script_args": [None, 16384]}, "at most 16384"),
        ({"outpaint": [8000] * 4}, "16,777,216"),
    ],
)
def test_a_scripts_wrong_argument_is_named(http, sent, said):
    response = http.post("/sdapi/v1/img2img", json=TINY | {"init_images": [SENT]} | sent)
    assert (response.status_code, said in response.json()["detail"]) == (422, True), response.text


def test_variations_that_waited_are_all_kept_under_the_seeds_that_were_announced(http, pipe, busy):
    body = TINY | {"subseed_strength": 0.3, "n_iter": 2}
    with busy():
        accepted = [http.post(JOBS, json=body).json() for _ in range(2)][1]
    events = [json.loads(line) for line in http.get(f"{JOBS}/{accepted['id']}/events").text.splitlines()]
    job = http.get(f"{JOBS}/{accepted['id']}").json()
    want = pipe.generate(**TINY, variation_seed=accepted["variation_seed"], variation_strength=0.3, count=2)
    assert job["parameters"] == want.parameters and len({http.get(path).content for path in job["pictures"]}) == 2
    assert job["seeds"] == [each["seed"] for each in events if each["type"] == "picture"] == [7, 7]

    info = json.loads(http.post("/sdapi/v1/txt2img", json=body | {"subseed": 5}).json()["info"])
    assert (info["all_seeds"], info["all_subseeds"], info["subseed_strength"]) == ([7, 7], [5, 6], 0.3)
    assert "Variation" not in made(http, "txt2img", body | {"seed_enable_extras": False}).info["parameters"]
