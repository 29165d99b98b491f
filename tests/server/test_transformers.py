"""Lone denoisers of the transformer families, against the pictures of the Python API."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from support.serving import connect, from_base64, metric, reply, send, serving, to_base64, translated, until

import impasto
from impasto.cli.main import main
from impasto.server.a1111.bodies import Generation

SMALL = {"prompt": "a [red] #fox", "width": 32, "height": 32, "steps": 2, "seed": 3}
PICTURE = Image.linear_gradient("L").resize((64, 80)).convert("RGB")


def using(model, **more):
    return {"override_settings": {"sd_model_checkpoint": model, **more}}


@pytest.fixture(scope="module")
def served(transformers):
    with serving(transformers) as pair:
        yield pair


def direct(root, model, **settings):
    with impasto.Pipeline.load(model, models=root, device="cpu", threads=1) as pipeline:
        return pipeline.generate(**settings)


def test_each_model_gets_its_own_defaults(served, http):
    listed = [each["model_name"] for each in http.get("/sdapi/v1/sd-models").json()]
    assert listed == ["demo", "flux1", "flux2"]
    wanted = {"demo": (512, 50, 7, None), "flux1": (1024, 28, 1, 3.5), "flux2": (1024, 4, 1, None)}
    for model, want in wanted.items():
        request = translated(Generation(**using(model)), served[1])
        assert (request.width, request.steps, request.cfg_scale, request.guidance) == want
    info = http.get("/impasto/v1/info?model=flux1&variant=kontext").json()["model"]
    assert (info["size_step"], info["guidance"], info["references"] > 0) == (16, 3.5, True)
    presets = {name: http.get(f"/impasto/v1/info?model={name}").json()["presets"]["512"] for name in ("demo", "flux2")}
    assert presets["demo"][0].endswith("up to 150 tokens") and presets["flux2"][0].endswith(" 512 tokens")


@pytest.mark.parametrize(
    ("fields", "prompt"), [("Model: flux2", "a // b"), ("Model: demo, Shift: 3", r"a \// b"), ("Shift: 3", r"a \// b")]
)
def test_another_programs_prompt_is_spelled_for_the_model_that_will_read_it(http, fields, prompt):
    (info := PngInfo()).add_text("parameters", f"a // b\nSteps: 2, Sampler: Euler, Seed: 1, {fields}, Version: f2.0.1")
    body = {"image": to_base64(PICTURE, pnginfo=info)}
    assert http.post("/impasto/v1/settings", json=body).json()["prompt"] == prompt
    assert http.post("/sdapi/v1/png-info", json=body).json()["parameters"]["Prompt"] == prompt


def test_forges_fields_and_a_shared_batch(served, url, http, transformers, busy):
    modules = [r"C:\forge\models\VAE\ae.safetensors", "clip_l.safetensors", "t5xxl_fp16.safetensors"]
    assert {"ae.safetensors", *modules[1:]} < {each["model_name"] for each in http.get("/sdapi/v1/sd-modules").json()}
    body = SMALL | using("flux1", forge_additional_modules=modules) | {"distilled_cfg_scale": 2, "width": 40}
    with busy():
        connections = [send(connect(url), body | {"seed": seed}) for seed in (3, 4)]
        until(lambda: len(served[1].jobs.all) == 3)
    got = [from_base64(reply(each)[1]["images"][0]) for each in connections]
    want = direct(transformers, "flux1", **SMALL, guidance=2, count=2).images
    assert np.abs(np.array(got, int) - np.array(want)).mean() < 1
    assert (
        metric(url, 'impasto_batch_requests_bucket{le="2.0"}') - metric(url, 'impasto_batch_requests_bucket{le="1.0"}')
        == 2
    )


def test_references_go_through_every_api_and_forges_default_is_harmless(http, transformers):
    want = direct(transformers, "flux2", **SMALL, reference=PICTURE, shift=2).images[0]
    own = {"reference": [to_base64(PICTURE)], "shift": 2}
    a1111 = http.post("/sdapi/v1/txt2img", json=SMALL | own | using("flux2") | {"distilled_cfg_scale": 3.5}).json()
    asked = {"prompt": SMALL["prompt"], "size": "32x32", "steps": 2, "seed": 3, "model": "flux2"}
    (made,) = http.post("/v1/images/generations", json=asked | own).json()["data"]
    assert np.array_equal(from_base64(a1111["images"][0]), want) and np.array_equal(from_base64(made["b64_json"]), want)
    assert "--" not in json.loads(a1111["info"])["comments"]


@pytest.mark.parametrize(
    ("sent", "said"),
    [
        (using("flux2") | {"guidance": 3}, "no embedded guidance"),
        (using("flux1") | {"reference": to_base64(PICTURE)}, "variant kontext"),
        (using("flux2") | {"text_encoders": ["clip_l"]}, "does not fit"),
        (using("flux1", forge_additional_modules=["absent"]), "sd-modules"),
        (using("flux1") | {"enable_hr": True, "hr_distilled_cfg": 9}, "hr_distilled_cfg"),
    ],
)
def test_what_a_model_lacks_is_refused_in_the_apis_terms(http, sent, said):
    told = http.post("/sdapi/v1/txt2img", json=SMALL | sent).json()["detail"]
    assert said in told and "--" not in told


@pytest.mark.full
def test_the_operator_names_the_first_models_parts(transformers, tmp_path, capsys):
    shutil.copytree(transformers, root := tmp_path / "models")
    encoder = str(shutil.move(root / "text_encoders" / "qwen_3_4b.safetensors", tmp_path / "mine.safetensors"))
    with serving(root, first=("flux2", [encoder], "base")) as (url, _):
        text = from_base64(reply(send(connect(url), SMALL))[1]["images"][0]).info["parameters"]
        assert "Variant: base" in text and "mine" in text
        assert reply(send(connect(url), SMALL | using("demo")))[0] == 200
    assert main(["serve", "--port", "0", "--models", str(root), "-m", "flux1", "--text-encoder", encoder]) == 1
    assert "does not fit" in capsys.readouterr().err
