"""Bad requests get a quick answer that names the cause, even while the device is busy."""

import json
import random

from PIL import Image
from support.serving import QUICK, connect, reply, to_base64

from impasto.server.a1111.bodies import Generation
from impasto.server.config import MAX_BODY_BYTES

PICTURE = to_base64(Image.new("RGB", (64, 64), "white"))
UNIT = {"model": "edges", "image": PICTURE}
HIRES = {"enable_hr": True}
REFUSED = [
    *(
        ({name: value}, 422, name)
        for name, value in {
            "restore_faces": True,
            "styles": ["noir"],
            "s_churn": 1,
            "script_name": "x/y/z plot",
            "infotext": "Steps: 3",
            "width": "wide",
            "batch_size": 0,
        }.items()
    ),
    ({"seed_resize_from_w": 512, "seed_resize_from_h": 512}, 422, "seed_resize_from_w"),
    ({"sampler_name": "DPM++ SDE", "s_noise": 0.9}, 422, "s_noise"),
    ({"sampler_name": "Euler a", "eta": 5}, 422, "eta"),
    ({"sampler_name": "DPM adaptive"}, 404, "DPM adaptive"),
    ({"scheduler": "gamma"}, 422, "gamma"),
    ({"shift": 3}, 422, "flow"),
    ({"attention": "sage"}, 422, "attention"),
    ({"prediction": "x1"}, 422, "prediction"),
    (HIRES | {"firstphase_width": 32}, 422, "firstphase_width"),
    (HIRES | {"hr_prompt": "x" * 20_001}, 422, "hr_prompt"),
    (HIRES | {"hr_upscaler": "LDSR"}, 422, "hr_upscaler"),
    (HIRES | {"tile_size": 64, "hr_upscaler": "Latent"}, 422, "hr_upscaler lanczos"),
    ({"alwayson_scripts": {"FreeU Integrated": {"args": [True, 1.3, 1.4, 1, 1, 0.5]}}}, 422, "start"),
    ({"alwayson_scripts": {"PerturbedAttentionGuidance Integrated": {"args": [True, 3, 0, 0.5]}}}, 422, ".start"),
    ({"ip_adapter": {"model": "absent", "image": PICTURE}}, 404, "no IP-Adapter called"),
    ({"image_encoder": "/etc/clip"}, 404, "no image encoder called"),
    ({"tile_size": 64}, 422, "tile_size was given without"),
    ({"script_name": "SD upscale"}, 422, "img2img"),
    ({"width": 99999}, 422, "width must be at most 16384."),
    ({"override_settings": {"token_merging_ratio": 0.5}}, 422, "token_merging_ratio"),
    ({"alwayson_scripts": {"ADetailer": {"args": [True, {}]}}}, 422, "ADetailer"),
    ({"alwayson_scripts": {"ControlNet": {"args": [UNIT | {"module": "depth"}]}}}, 422, "ControlNet.0.module"),
    ({"alwayson_scripts": {"ControlNet": {"args": [UNIT | {"control_mode": 3}]}}}, 422, "control_mode"),
    ({"alwayson_scripts": {"ControlNet": {"args": [UNIT | {"module": "inpaint_only"}]}}}, 422, "img2img"),
    ({"alwayson_scripts": {"ControlNet": {"args": [UNIT | {"mask": PICTURE}]}}}, 422, "ControlNet.0.mask"),
    ({"alwayson_scripts": {"ControlNet": {"args": [UNIT | {"weight": "x"}]}}}, 422, "ControlNet.0.weight"),
    ({"override_settings": {"sd_vae_decode_method": "TAESD"}}, 422, "taesd_decoder"),
    ({"override_settings": {"sd_model_checkpoint": "torn"}}, 422, "torn.safetensors"),
    ({"prompt": "<lora:absent>"}, 422, "absent"),
    ({"cfg_scale": 1, "negative_prompt": "x" * 20_001}, 422, "negative_prompt"),
    ({"init_images": [255] * 64 * 64 * 9}, 413, "base64"),
    ({"steps": 501}, 422, "500"),
    ({"batch_size": 65}, 422, "64"),
    ({"n_iter": 1025}, 422, "1,024"),
    ({"width": 8192, "height": 4096}, 422, "16,777,216"),
    (HIRES | {"width": 4096, "height": 4096}, 422, "16,777,216"),
    ({"width": 4096, "height": 4096, "n_iter": 9}, 422, "pixels in all"),
]


def test_refusals_name_the_cause_and_do_not_queue(http, busy, models):
    with busy():
        for sent, status, named in REFUSED:
            response = http.post("/sdapi/v1/txt2img", json=QUICK | sent)
            assert (response.status_code, named in response.json()["detail"]) == (status, True), response.text
            assert str(models) not in response.text


def test_fields_at_neutral_values_pass_and_change_nothing(http):
    neutral = {
        **dict.fromkeys(("sampler_name", "tiling", "eta", "script_name", "hr_upscaler", "refiner_checkpoint")),
        **{"styles": [], "subseed": 5, "seed_resize_from_h": -1, "s_tmax": 999, "s_noise": 0, "hr_prompt": "unused"},
        **{"hr_additional_modules": [], "save_images": True, "clip_skip": 1, "unheard_of": "yes"},
        **{"init_images": [PICTURE], "mask": PICTURE, "initial_noise_multiplier": 0.5, "firstphase_width": 512},
        **{"seed_resize_from_w": 512, "eta": 0.5, "hr_sampler_name": "unused"},
        "override_settings": {"sd_vae": "Automatic", "eta_noise_seed_delta": 31337, "samples_save": True}
        | {"sd_model_checkpoint": ""},
        "alwayson_scripts": {"ADetailer": {"args": [False]}, "controlnet": {"args": [UNIT | {"enabled": False}]}},
    }
    plain, wordy = (http.post("/sdapi/v1/txt2img", json=QUICK | more).json() for more in ({}, neutral))
    assert wordy["images"] == plain["images"]
    assert "unheard_of" in json.loads(wordy["info"])["comments"]


def test_models_are_never_paths(http, models):
    outside = models.parent / "outside"
    for name in (str(outside), "../../outside", str(models / "Stable-diffusion" / "demo"), "someone/model"):
        for sent in ({"override_settings": {"sd_model_checkpoint": name}}, {"refiner_checkpoint": name}):
            assert http.post("/sdapi/v1/txt2img", json=QUICK | sent).status_code == 404
        assert http.post("/impasto/v1/builds", json={"models": [name]}).status_code == 404
    assert http.get("/web/..%2fapp.py").status_code == 404


def test_pictures_are_never_paths_or_urls(http, url, tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "on-disk.png")
    huge = to_base64(Image.new("1", (8200, 8200)))
    cases = {str(tmp_path / "on-disk.png"): "base64", f"{url}/web/icon.svg": "base64", PICTURE[:120]: "damaged"}
    for text, named in (cases | {huge: "pixels"}).items():
        response = http.post("/sdapi/v1/img2img", json=QUICK | {"init_images": [text]})
        assert (response.status_code, named in response.text) == (422, True), response.text


def test_options_change_all_together_or_not_at_all(http):
    before = http.get("/sdapi/v1/options").json()
    for flaw in ({"face_restoration": True}, {"sd_model_checkpoint": "torn"}, {"randn_source": []}):
        assert http.post("/sdapi/v1/options", json={"CLIP_stop_at_last_layers": 2} | flaw).status_code == 422
    assert http.get("/sdapi/v1/options").json() == before


def test_bodies_that_are_too_large_or_not_json(http, url):
    announced = connect(url)
    announced.request("POST", "/sdapi/v1/txt2img", headers={"Content-Length": str(MAX_BODY_BYTES + 1)})
    assert reply(announced)[0] == 413
    headers = {"Content-Type": "application/json"}
    unannounced = (b" " * (1 << 20) for _ in range((MAX_BODY_BYTES >> 20) + 1))
    assert http.post("/sdapi/v1/txt2img", content=unannounced, headers=headers).status_code == 413
    for content in (b"{", b"[]", b"[" * 100_000, b"\xff\xfe\xfd"):
        assert http.post("/sdapi/v1/txt2img", content=content, headers=headers).status_code == 400


def test_no_body_makes_the_server_fail(http):
    draw = random.Random(0)
    odd = [0, -1, 3, 10**30, 1e300, float("nan"), "", "\ud800", "\0", True, [], [[]], {}, {"args": [{}]}, PICTURE]
    settings = list(http.get("/sdapi/v1/options").json())[:8]
    bases = [{}, HIRES, {"init_images": [PICTURE], "mask": PICTURE}]
    for _ in range(150):
        body = QUICK | draw.choice(bases) | {draw.choice(list(Generation.model_fields)): draw.choice(odd)}
        if draw.random() < 0.2:
            body["override_settings"] = {draw.choice(settings): draw.choice(odd)}
        response = http.post(
            "/impasto/v1/explain", content=json.dumps(body), headers={"Content-Type": "application/json"}
        )
        assert response.status_code in (200, 404, 422), body
