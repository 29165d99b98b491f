"""Edits, streams and names, through OpenAI's own library."""

import io

import numpy as np
import openai
import pytest
from PIL import Image
from support.serving import from_base64, serving, to_base64

import impasto

SETTINGS = {"seed": 5, "steps": 2}
PICTURE = Image.radial_gradient("L").resize((48, 32)).convert("RGB")


@pytest.fixture(scope="module")
def served(transformers):
    with serving(transformers) as pair:
        yield pair


@pytest.fixture
def client(url, http):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=http)


def upload(image, padding=b""):
    image.save(buffer := io.BytesIO(), "PNG")
    return "a.png", buffer.getvalue() + padding, "image/png"


def erased(picture, box):
    (copy := picture.convert("RGBA")).paste((0, 0, 0, 0), box)
    return copy


def first(answer):
    return from_base64(answer.data[0].b64_json)


def test_the_transparent_part_is_repainted(client, http, pipe):
    (white := Image.new("L", PICTURE.size)).paste(255, box := (8, 8, 24, 24))
    want = pipe.generate("a star", image=PICTURE, mask=white, strength=1, **SETTINGS).images[0]
    mask = erased(Image.new("RGB", PICTURE.size, "white"), box)
    image = upload(PICTURE, b"," * 40_000)  # a file's commas are no items
    assert np.array_equal(
        first(client.images.edit(image=image, mask=upload(mask), prompt="a star", extra_body=SETTINGS)), want
    )
    links = [{"image_url": f"data:image/png;base64,{to_base64(each)}"} for each in (PICTURE, mask)]
    answer = http.post("/v1/images/edits", json={"prompt": "a star", "images": links[:1], "mask": links[1], **SETTINGS})
    assert np.array_equal(from_base64(answer.json()["data"][0]["b64_json"]), want)

    own = first(client.images.edit(image=upload(erased(PICTURE, box)), prompt="a star", extra_body=SETTINGS))
    assert Image.fromarray(np.any(np.asarray(own) != np.asarray(PICTURE), -1)).getbbox() == box


def test_a_photograph_keeps_its_size_and_all_that_is_not_masked(client):
    photograph = PICTURE.resize((2003, 100))
    mask = upload(erased(photograph, box := (100, 20, 400, 80)))
    answer = client.images.edit(image=upload(photograph), mask=mask, prompt="", extra_body={"steps": 1})
    assert answer.size == "2003x100" and "Size: 1144x56" in first(answer).info["parameters"]
    assert Image.fromarray(np.any(np.asarray(first(answer)) != np.asarray(photograph), -1)).getbbox() == box


@pytest.mark.full
def test_several_pictures_are_references(client, transformers):
    pictures, asked = [PICTURE.resize((64, 64)), PICTURE.resize((64, 80))], {"prompt": "a star", "extra_body": SETTINGS}
    got = client.images.edit(image=list(map(upload, pictures)), model="flux2", size="32x32", **asked)
    with impasto.Pipeline.load("flux2", models=transformers, device="cpu", threads=1) as pipeline:
        want = pipeline.generate("a star", reference=pictures, width=32, height=32, **SETTINGS).images[0]
    assert np.array_equal(first(got), want)
    for sent, said in (({"image": [upload(PICTURE)] * 2}, "takes one picture"), ({"mask": upload(PICTURE)}, "Erase")):
        with pytest.raises(openai.BadRequestError, match=said):
            client.images.edit(**{"image": upload(PICTURE)} | sent, **asked)


def test_a_stream_has_partial_images_and_then_the_picture(client, pipe):
    asked = {"prompt": "a star", "stream": True, "partial_images": 2, "extra_body": {"seed": 5, "steps": 6}}
    *partials, done = client.images.generate(size="32x32", **asked)
    assert [(each.type, each.partial_image_index) for each in partials] == [
        ("image_generation.partial_image", n) for n in (0, 1)
    ]
    assert from_base64(partials[0].b64_json).size == (32, 32) and partials[0].b64_json != partials[1].b64_json
    assert np.array_equal(
        from_base64(done.b64_json), pipe.generate("a star", width=32, height=32, seed=5, steps=6).images[0]
    )
    assert list(client.images.edit(image=upload(PICTURE), **asked))[-1].type == "image_edit.completed"


def test_an_interrupted_stream_raises(client, http, blocker):
    stream = client.images.generate(prompt="", size="32x32", stream=True, extra_body={"steps": blocker["steps"]})
    http.post("/sdapi/v1/interrupt")
    with pytest.raises(openai.APIError, match="interrupted"):
        list(stream)


@pytest.mark.parametrize(("model", "quality", "steps"), [("gpt-image-1", "low", 2), ("dall-e-3", "hd", 6)])
def test_openais_names_mean_the_checkpoint_in_use_and_quality_scales_its_steps(client, http, model, quality, steps):
    http.post("/sdapi/v1/options", json={"sd_model_checkpoint": "flux2"})
    text = first(client.images.generate(prompt="", model=model, quality=quality, size="32x32")).info["parameters"]
    assert f"Steps: {steps}," in text and "Model: flux2" in text
