"""A1111's upscaling, styles, colour correction, TAESD, memory and task progress."""

import json
import shutil

import cv2
import numpy as np
import pytest
import webuiapi
from PIL import Image
from support.addons import taesd_file
from support.serving import QUICK, connect, from_base64, reply, send, serving, to_base64, until

import impasto
from impasto.pipeline.resident import ResidentPipeline
from impasto.server.a1111.styles import read_styles
from impasto.server.colours import ColourCorrection

TINY = QUICK | {"width": 32, "height": 32}


def noise(seed, centre):
    return Image.fromarray(np.random.default_rng(seed).normal(centre, 15, (32, 32, 3)).clip(0, 255).astype(np.uint8))


PICTURE = noise(0, (170, 120, 90))


@pytest.fixture(scope="module")
def served(models, tmp_path_factory):
    root = tmp_path_factory.mktemp("webui") / "models"
    shutil.copytree(models / "ESRGAN", root / "ESRGAN")
    (root / "VAE-taesd").mkdir()
    shutil.copy(taesd_file(), root / "VAE-taesd" / f"taesd_decoder{taesd_file().suffix}")
    (root.parent / "styles.csv").write_text('name,prompt,negative_prompt\nnoir,"dark, {prompt}",bright\nink,inked,\n')
    with serving(root) as pair:
        yield pair


@pytest.fixture
def api(url):
    client = webuiapi.WebUIApi(baseurl=f"{url}/sdapi/v1")
    client.session.trust_env = False
    return client


def test_extra_single_image(api, models):
    with impasto.Upscaler.load(models / "ESRGAN" / "2x.safetensors", device="cpu", threads=1) as upscaler:
        assert np.array_equal(api.extra_single_image(PICTURE, upscaler_1="2x").image, upscaler.upscale(PICTURE, 2))
    to_size = {"resize_mode": 1, "upscaling_resize_w": 64, "upscaling_resize_h": 40}
    cropped = api.extra_single_image(PICTURE, upscaler_1="Nearest", **to_size).image
    assert np.array_equal(cropped, np.asarray(PICTURE).repeat(2, 0).repeat(2, 1)[12:52])
    assert api.extra_single_image(PICTURE, upscaler_1="2x", upscaling_crop=False, **to_size).image.size == (64, 64)
    assert np.array_equal(api.extra_single_image(PICTURE).image, PICTURE)
    for flaw in ({"gfpgan_visibility": 1}, {"upscaler_2": "2x", "extras_upscaler_2_visibility": 0.5}):
        with pytest.raises(RuntimeError, match="is not supported"):
            api.extra_single_image(PICTURE, **flaw)


def test_styles_are_applied_in_turn(api):
    assert [style["name"] for style in api.get_prompt_styles()] == ["noir", "ink"]
    info = api.txt2img(**TINY, negative_prompt="blue", styles=["noir", "ink"]).info
    assert (info["prompt"], info["negative_prompt"]) == ("dark, a red circle, inked", "blue, bright")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ['name,text\r\né,"a, b"\r\n\r\n#c,d\r\n', "Name;Prompt;negative_prompt\né;a, b\n"])
def test_styles_as_spreadsheets_save_them(tmp_path, text, encoding):
    (tmp_path / "styles.csv").write_bytes(text.encode(encoding))
    assert list(read_styles(tmp_path).values()) == [("é", "a, b", "")]


def test_colour_correction_is_a1111s():
    """OpenCV's Lab, ranks by sorting, and the luminosity blend where nothing clips."""
    result = noise(1, (100, 130, 160))
    own, wanted = (cv2.cvtColor(np.asarray(each), cv2.COLOR_RGB2LAB).reshape(-1, 3) for each in (result, PICTURE))
    ranks = np.stack([np.searchsorted(np.sort(band), band, "right") - 1 for band in own.T], 1)
    matched = cv2.cvtColor(np.take_along_axis(np.sort(wanted, 0), ranks, 0).reshape(32, 32, 3), cv2.COLOR_LAB2RGB)
    want = matched + ((np.asarray(result, float) - matched) @ (0.299, 0.587, 0.114))[..., None]
    assert np.abs(np.asarray(ColourCorrection(PICTURE, None).apply(result)) - want).mean() < 3
    assert np.abs(np.asarray(result) - want).mean() > 20


def test_colour_correction_acts_within_the_mask(api):
    (mask := Image.new("L", PICTURE.size)).paste(255, box := (0, 0, 16, 32))
    asked = {"images": [PICTURE], "mask_image": mask, "mask_blur": 0, "inpaint_full_res": False, "inpainting_fill": 1}
    plain, corrected = (
        api.img2img(**TINY, **asked, override_settings={"img2img_color_correction": on}).image for on in (False, True)
    )
    assert Image.fromarray(np.any(np.asarray(plain) != np.asarray(corrected), -1)).getbbox() == box
    assert "Color correction: True" in corrected.info["parameters"]


def test_taesd_decodes_and_previews(http, pipe):
    settings = {"sd_vae_decode_method": "TAESD", "show_progress_type": "TAESD", "show_progress_every_n_steps": 1}
    lines = http.post("/impasto/v1/generate", json=TINY | {"override_settings": settings}).text.splitlines()
    images = {each["type"]: from_base64(each["image"]) for each in map(json.loads, lines) if "image" in each}
    assert np.array_equal(images["picture"], pipe.generate(**TINY, taesd=taesd_file()).images[0])
    assert images["preview"].size == (32, 32)  # the cheap one has the latent's size


def test_unloading_and_reloading(api, http, monkeypatch):
    assert http.post("/sdapi/v1/unload-checkpoint").json() == {}
    loaded, load = [], ResidentPipeline.load
    monkeypatch.setattr(ResidentPipeline, "load", lambda *a, **k: loaded.append(load(*a, **k)) or loaded[-1])
    assert http.post("/sdapi/v1/reload-checkpoint").json() == {} and loaded[0].held_bytes > 0
    http.post("/sdapi/v1/unload-checkpoint")
    assert loaded[0].held_bytes == 0 and api.txt2img(**TINY).images
    ram = api.get_memory()["ram"]
    assert 0 < ram["used"] < ram["total"]


def test_a_task_is_followed_by_its_name(http, url, blocker):
    def state(name):
        return http.post("/internal/progress", json={"id_task": name}).json()

    running = send(connect(url), blocker | {"force_task_id": "a"})
    until(lambda: state("a")["progress"])
    waiting = send(connect(url), TINY | {"force_task_id": "b"})
    until(lambda: state("b")["queued"])
    assert (state("b")["textinfo"], http.get("/queue/status").json()["queue_size"]) == ("In queue: 1/1", 1)
    running.close()
    assert reply(waiting)[0] == 200 and state("b")["completed"] and not state("c")["completed"]


def test_open_webuis_calls(http, url):
    """Its documented address ends in a slash, and it sends all options back to change one."""
    http.headers["Host"] = "host.docker.internal:7860"
    options = http.get(f"{url}//sdapi/v1/options").json()
    options["sd_model_checkpoint"] = http.get(f"{url}//sdapi/v1/sd-models").json()[0]["title"]
    assert http.post(f"{url}//sdapi/v1/options", json=options).status_code == 200
    assert http.post(f"{url}//sdapi/v1/img2img", json=TINY | {"init_images": [to_base64(PICTURE)]}).json()["images"]
