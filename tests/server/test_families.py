"""The other families through every API and the page, against the pictures of the Python API."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from support import more_transformers, qwen_families
from support.browser import chromium, fill, from_menu, made_by, select, visiting
from support.serving import from_base64, serving, to_base64

import impasto
from impasto.families import qwen_image
from impasto.families.common import qwen_transformer
from impasto.pipeline.images.read import on_white

pytestmark = pytest.mark.full
SMALL = {"prompt": "a [red] #fox", "width": 64, "height": 32, "steps": 2, "seed": 3}
PICTURE = Image.linear_gradient("L").resize((64, 32)).convert("RGB")
MAKERS = {
    **dict.fromkeys(("qwen-image-2.1", "krea2", "qwen-image", "qwen-image-edit-2511"), qwen_families.small_file),
    **dict.fromkeys(("flux3", "anima", "chroma", "sd35"), more_transformers.small_folder),
}


@pytest.fixture(scope="module", params=MAKERS)
def model(request):
    return MAKERS[request.param](request.param)


@pytest.fixture(scope="module")
def served(model):
    with serving(model.parents[1] if model.is_file() else None, first=(str(model),)) as pair:
        yield pair


@pytest.fixture(scope="module")
def pipe(model):
    with impasto.Pipeline.load(model, device="cpu", threads=1) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def tab():
    with chromium() as tab:
        yield tab


def answer(http, route, body):
    response = http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def test_every_api_gives_the_pipelines_picture(http, pipe):
    want = pipe.generate(**SMALL).images[0]
    previews = {"override_settings": {"show_progress_every_n_steps": 1}}
    assert np.array_equal(from_base64(answer(http, "/sdapi/v1/txt2img", SMALL)["images"][0]), want)
    events = [json.loads(line) for line in http.post("/impasto/v1/generate", json=SMALL | previews).iter_lines()]
    assert events[-1]["type"] == "done" and np.array_equal(from_base64(events[-2]["image"]), want)
    for topic in ("explain", "memory"):
        answer(http, f"/impasto/v1/{topic}", SMALL)

    asked = {"prompt": SMALL["prompt"], "size": "64x32", "steps": 2, "seed": 3}
    for kind, expected in (("png", want), ("jpeg", on_white(want.convert("RGBA"))), ("webp", want)):
        got = from_base64(
            answer(http, "/v1/images/generations", asked | {"output_format": kind})["data"][0]["b64_json"]
        )
        expected.save(buffer := io.BytesIO(), kind, quality=100)
        assert got.mode == expected.mode and np.array_equal(got, Image.open(buffer))


def test_pictures_are_repainted_enlarged_and_edited(http, pipe, monkeypatch):
    monkeypatch.setattr(qwen_transformer, "REFERENCE_AREA", 64**2)
    monkeypatch.setattr(qwen_image, "GLANCE_AREA", 128**2)
    (mask := Image.new("L", PICTURE.size)).paste(255, (0, 0, 16, 32))
    start = SMALL | {"init_images": [to_base64(PICTURE)], "override_settings": {"img2img_color_correction": True}}
    for more in ({}, {"inpaint_full_res": False}):
        body = start | more | {"mask": to_base64(mask), "mask_blur": 0}
        got = np.asarray(from_base64(answer(http, "/sdapi/v1/img2img", body)["images"][0]).convert("RGB"))
        assert np.array_equal(got[:, 16:], np.asarray(PICTURE)[:, 16:]) and np.any(got != PICTURE)
    hires = answer(http, "/sdapi/v1/txt2img", SMALL | {"enable_hr": True, "hr_upscaler": "Lanczos"})
    assert from_base64(hires["images"][0]).size == (128, 64)
    if http.get("/impasto/v1/info").json()["model"]["references"]:
        got = answer(http, "/sdapi/v1/txt2img", SMALL | {"reference": to_base64(PICTURE)})["images"][0]
        assert np.array_equal(from_base64(got), pipe.generate(**SMALL, reference=PICTURE).images[0])


def test_the_page_draws_with_the_models_defaults_and_restores_them(tab, url, pipe):
    want = pipe.generate(**SMALL).images[0]
    with visiting(tab, url) as page:
        fill(page, {name.title(): value for name, value in SMALL.items()})
        assert np.array_equal(made_by(page), want)
        fill(page, {"Prompt": "", "Seed": 1})
        select(page, "Sampler", "Heun")
        from_menu(page, "Reuse settings")
        expect(page.locator("#notice-text")).to_have_text("Restored the settings of impasto-3.png.")
        assert np.array_equal(made_by(page), want)
