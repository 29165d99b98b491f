"""The server reads prompts as the pipeline does."""

import base64
from pathlib import Path

import numpy as np
import pytest
from support.serving import QUICK, from_base64


def test_schedules_parts_and_comments_equal_the_pipelines(http, pipe):
    settings = QUICK | {
        "prompt": "a [red:blue:1] circle AND a {star|ring}:0.5 # <lora:gone>",
        "steps": 3,
        "cfg_scale": 3,
    }
    answer = http.post("/sdapi/v1/txt2img", json=settings | {"sampler_name": "Euler"}).json()
    assert np.array_equal(from_base64(answer["images"][0]), pipe.generate(**settings).images[0])
    assert "is cut from the prompt" in answer["info"]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("<lora:gone:1>", "no LoRA called"),
        ("<lora:ink:1:lbw=1,0,0,1>", "are 4 numbers"),
        ("<hypernet:a:1>", "Hypernetworks"),
        ("embedding:gone", "no file for embedding:gone"),
    ],
)
def test_what_cannot_be_applied_is_refused(http, prompt, message):
    response = http.post("/sdapi/v1/txt2img", json=QUICK | {"prompt": prompt})
    assert response.status_code == 422 and message in response.json()["detail"]


def test_png_info_migrates_a_released_prompt(http):
    data = (Path(__file__).parents[1] / "samples" / "prompts-0.1.0.png").read_bytes()
    found = http.post("/sdapi/v1/png-info", json={"image": base64.b64encode(data).decode()}).json()
    assert found["parameters"]["Negative prompt"] == r"green \# [a\|b]" and "green # [a|b]" in found["info"]
