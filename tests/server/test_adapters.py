"""IP-Adapters and the other kinds of control through the APIs and the page, against the pictures of the Python API."""

import shutil

import httpx
import numpy as np
import pytest
import webuiapi
from PIL import Image
from playwright.sync_api import expect
from support.adapters import flux_controlnet_file, image_encoder_file, ip_adapter_file, t2i_adapter_file, union_file
from support.browser import button, choose, chromium, fill, from_menu, made_by, png, reload, select, unfold, visiting
from support.checkpoints import tiny_file
from support.serving import from_base64, serving, to_base64
from support.transformers import write_comfyui

import impasto

SMALL = {"prompt": "a fox", "width": 32, "height": 32, "steps": 2, "seed": 7}
PICTURE, OTHER = (each("L").resize((32, 32)).convert("RGB") for each in (Image.radial_gradient, Image.linear_gradient))
SENT = to_base64(PICTURE)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The checkpoint is outside it, so nothing can be found beside that."""
    root = tmp_path_factory.mktemp("models")
    files = {
        "ipadapter/style.safetensors": ip_adapter_file("sdxl"),
        "controlnet/ip-adapter-plus.bin": ip_adapter_file("sdxl", "plus"),
        "clip_vision/vit.safetensors": image_encoder_file(),
        "controlnet/union.safetensors": union_file(),
        "controlnet/t2i.safetensors": t2i_adapter_file("sdxl"),
    }
    for place, path in files.items():
        (root / place).parent.mkdir(exist_ok=True)
        shutil.copy(path, root / place)
    return root


@pytest.fixture(scope="module")
def served(root):
    with serving(root, first=(str(tiny_file("sdxl")),)) as pair:
        yield pair


@pytest.fixture(scope="module")
def pipe(root):
    with impasto.Pipeline.load(tiny_file("sdxl"), models=root, device="cpu", threads=1) as pipeline:
        yield pipeline


def units(*given):
    return {"alwayson_scripts": {"controlnet": {"args": list(given)}}}


@pytest.mark.full
def test_the_extensions_units_are_told_apart(http, pipe):
    plus = webuiapi.ControlNetUnit(PICTURE, module="ip-adapter-auto", model="ip-adapter-plus [0123abcd]", weight=0.5)
    sent = units(
        plus.to_dict(),
        {"model": "union", "image": SENT, "union_control_type": "Depth"},
        {"model": "style", "image": [{"image": SENT}, {"image": to_base64(OTHER)}], "guidance_end": 0.4},
        {"model": "t2i", "image": [SENT, None], "module": "canny", "pixel_perfect": True},
    )
    response = http.post("/sdapi/v1/txt2img", json=SMALL | sent)
    assert response.status_code == 200, response.text
    adapters = [
        impasto.IPAdapter("ip-adapter-plus", PICTURE, weight=0.5),
        impasto.IPAdapter("style", [PICTURE, OTHER], end=0.4),
    ]
    controls = [impasto.Control("union", PICTURE, type="depth"), impasto.Control("t2i", PICTURE, preprocessor="canny")]
    want, got = pipe.generate(**SMALL, ip_adapter=adapters, control=controls), from_base64(response.json()["images"][0])
    assert got.info["parameters"] == want.parameters[0] and np.array_equal(got, want.images[0])
    assert "image encoder 1" in str(http.post("/impasto/v1/memory", json=SMALL | sent).json()["networks"]).replace(
        "_", " "
    )
    assert http.get("/controlnet/model_list").json()["model_list"] == ["ip-adapter-plus", "t2i", "union", "style"]


def test_the_own_field_and_what_is_refused(http, pipe):
    own = {"ip_adapter": {"model": "style", "image": SENT, "weight": 0.7}, "image_encoder": "vit"}
    (made,) = http.post(
        "/v1/images/generations", json={"prompt": "a fox", "size": "32x32", "steps": 2, "seed": 7} | own
    ).json()["data"]
    want = pipe.generate(**SMALL, ip_adapter=impasto.IPAdapter("style", PICTURE, weight=0.7)).images[0]
    assert np.array_equal(from_base64(made["b64_json"]), want)
    refused = {
        "face recognition": {"model": "style", "module": "ip-adapter_face_id"},
        "no modes": {"model": "style", "control_mode": 2},
        "takes none": {"model": "style", "mask": SENT},
        "control_type with one of": {"model": "union"},
        "union_control_type": {"model": "union", "union_control_type": "Smell"},
    }
    for said, unit in refused.items():
        assert said in http.post("/sdapi/v1/txt2img", json=SMALL | units({"image": SENT} | unit)).json()["detail"]


@pytest.mark.full
def test_the_page_picks_references_and_restores_them(url, pipe):
    with chromium() as tab, visiting(tab, url) as page:
        fill(page, {name.title(): value for name, value in SMALL.items()})
        unfold(page, "References")
        button(page, "Add reference").click()
        expect(page.locator("#picker-list button")).to_have_text(["style", "ip-adapter-plus"])
        button(page, "style").click()
        choose(page, "Choose the picture of style", png(PICTURE))
        expect(page.locator("#references img")).to_be_visible()
        fill(page, {"Weight": 0.6, "Start": 0.3})
        unfold(page, "ControlNets")
        button(page, "Add ControlNet").click()
        expect(page.locator("#picker-list button")).to_have_text(["t2i", "union"])
        button(page, "union").click()
        choose(page, "Choose the picture of union", png(OTHER))
        expect(page.locator("#forecast")).to_contain_text("has to be told what its picture shows")
        page.locator("#controls summary").click()
        select(page, "Type", "pose")
        steering = {
            "ip_adapter": impasto.IPAdapter("style", PICTURE, weight=0.6, start=0.3),
            "control": impasto.Control("union", OTHER, type="pose"),
        }
        assert np.array_equal(made_by(page), want := pipe.generate(**SMALL, **steering).images[0])
        select(page, "Type", "depth")
        page.get_by_role("checkbox", name="style").uncheck()
        reload(page)
        from_menu(page, "Reuse settings")
        expect(page.locator("#references-state")).to_have_text("style")
        assert np.array_equal(made_by(page), want)


@pytest.mark.full
@pytest.mark.parametrize(("name", "control"), [("flux1", "edges"), ("flux1-canny", "flux1-canny")])
def test_flux1_takes_a_controlnet_or_is_one(tmp_path, name, control):
    model, *_ = write_comfyui(name, tmp_path)
    (tmp_path / "controlnet").mkdir()
    shutil.copy(flux_controlnet_file(False), tmp_path / "controlnet" / "edges.safetensors")
    with impasto.Pipeline.load(model, device="cpu", threads=1) as pipe:
        want = pipe.generate(**SMALL, control=impasto.Control(control, PICTURE)).images[0]
    with serving(tmp_path) as (url, _), httpx.Client(base_url=url, timeout=600, trust_env=False) as http:
        assert http.get("/impasto/v1/info").json()["model"]["controls"] == [control]
        answer = http.post("/sdapi/v1/txt2img", json=SMALL | units({"model": control, "image": SENT})).json()
        assert "images" in answer and np.array_equal(from_base64(answer["images"][0]), want), answer
        assert (
            http.post("/impasto/v1/settings", json={"image": answer["images"][0]}).json()["controls"][0]["model"]
            == control
        )
