"""What programs that import Impasto rely on."""

import dataclasses
import inspect
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.internals import setup_of
from support.pipelines import PROMPT, QUICK, Watch, assert_same_picture, draw, load, on_every_device

import impasto
from impasto import DeviceError, ImpastoError, ModelError, Note, Picture, Pipeline, Progress, RequestError, Upscaler
from impasto.pipeline.png_text.fields import Made
from impasto.pipeline.png_text.syntax import parse_parameters
from impasto.pipeline.png_text.write import parameters_text
from impasto.pipeline.request import Request
from impasto.pipeline.user_files import JobHashes

DOCS = Path(__file__).parents[2] / "docs" / "python.md"
ERRORS = "DeviceError EngineError ImpastoError ModelError NumericError OutOfMemoryError RequestError"
RECORDS = {
    "Note": "text",
    "Progress": "task done total",
    "Picture": "image seed parameters",
    "Preview": "image seed done total",
    "Control": "model image weight start end preprocessor type mode crop_to_mask",
    "IPAdapter": "model image weight start end",
    "Result": "images seeds parameters passes notes",
    "ShapeRange": "min opt max",
    "Candidate": "name ranges memory_bytes",
    "Selection": "winner verdicts",
    "Verdict": "name covers distance memory_bytes misses",
    "Miss": "input axis value min max",
    "PassReport": "width height engine seconds",
}
METHODS = {
    "load": "model device precision attention vae text_encoders prediction variant threads conv max_memory type "
    "lora_dir "
    "embedding_dir models",
    "generate": "self prompt on_event keep_images settings",
    "switch": "self model vae text_encoders prediction variant",
    "close": "self",
}
SETTINGS = (
    "prompt negative_prompt width height steps cfg_scale guidance cfg_rescale pag_scale freeu freeu_version seamless "
    "step_cache attention seed variation_seed variation_strength count "
    "batch_size sampler scheduler shift "
    "zero_terminal_snr eta noise_seed_delta rng clip_skip hires_scale hires_width hires_height hires_steps "
    "hires_strength hires_upscaler hires_prompt hires_negative_prompt hires_sampler hires_scheduler engine strict "
    "image strength resize_mode mask invert_mask mask_blur masked_content only_masked mask_padding outpaint tile_size "
    "tile_overlap reference "
    "loras control ip_adapter image_encoder refiner refiner_switch taesd preview_every previewer"
)
UPSCALER = {
    "load": "model device precision threads conv max_memory models",
    "upscale": "self image scale on_event",
    "close": "self",
}


@pytest.fixture(scope="module")
def pipe():
    with load(None, "cpu") as opened:
        yield opened


def parameters(function):
    return " ".join(inspect.signature(function).parameters)


def test_the_public_surface_is_pinned_and_documented():
    others = ("accelerate", "restore", "select_profile", "Event", "Pipeline", "Upscaler", "__version__")
    assert set(dir(impasto)) == {*ERRORS.split(), *RECORDS, *others}
    assert all(issubclass(getattr(impasto, name), ImpastoError) for name in ERRORS.split())
    assert {name: parameters(getattr(impasto, name)) for name in RECORDS} == RECORDS
    assert {name for name in dir(Pipeline) if name[0] != "_"} == {*METHODS, "device", "precision"}
    assert {name: parameters(getattr(Pipeline, name)) for name in METHODS} == METHODS
    assert {name: parameters(getattr(Upscaler, name)) for name in dir(Upscaler) if name[0] != "_"} == UPSCALER
    assert parameters(Request) == SETTINGS
    names = {*impasto.__all__, *METHODS, *" ".join([SETTINGS, *RECORDS.values(), *METHODS.values()]).split()}
    assert names - set(re.findall(r"\w+", DOCS.read_text(encoding="utf-8"))) == {"self"}


def test_the_documented_examples_run_without_torch(tmp_path):
    examples = "\n".join(re.findall(r"```python\n(.*?)```", DOCS.read_text(encoding="utf-8"), re.DOTALL))
    hidden = "import sys; sys.modules.update(torch=None, diffusers=None, transformers=None, triton=None)\n"
    subprocess.run([sys.executable, "-c", hidden + examples], cwd=tmp_path, check=True)
    assert (tmp_path / "circle.png").is_file()


def test_importing_the_package_imports_nothing_heavy():
    subprocess.run([sys.executable, "-c", "import sys, impasto; assert 'numpy' not in sys.modules"], check=True)


@on_every_device
def test_a_batch_matches_single_runs_and_pixels_repeat(device):
    with load(None, device) as pipe, load(None, device) as second:
        batch = draw(pipe, sampler="euler_a", steps=3, batch_size=2)
        singles = np.concatenate([draw(pipe, sampler="euler_a", steps=3, seed=seed) for seed in (7, 8)])
        assert_same_picture(batch, singles, pipe.precision)
        assert np.array_equal(draw(second, sampler="euler_a", steps=3, count=2), singles)
        assert np.array_equal(draw(pipe, sampler="euler_a", steps=3, batch_size=2), batch)


def test_events_come_in_order_and_match_the_result(pipe):
    events = []
    result = pipe.generate(
        PROMPT, **QUICK, count=3, batch_size=2, hires_scale=1.5, hires_steps=1, on_event=events.append
    )
    assert [event.text for event in events if isinstance(event, Note)] == result.notes
    assert "demo model" in events[0].text
    pictures = [event for event in events if isinstance(event, Picture)]
    assert pictures == list(map(Picture, result.images, [7, 8, 9], result.parameters))
    assert [(each.width, each.height, each.engine) for each in result.passes] == [(64, 64, None), (96, 96, None)]
    for task, total in (("Sampling 64x64", 4), ("Sampling 96x96", 2)):
        counts = [(event.done, event.total) for event in events if isinstance(event, Progress) and event.task == task]
        assert list(dict.fromkeys(counts)) == [(done, total) for done in range(total + 1)]


def test_the_parameters_of_a_random_seed_make_the_picture_again(pipe):
    result = pipe.generate(
        "a (star:1.2)\nor two", **QUICK | {"seed": None}, negative_prompt="red", sampler="DPM++ 2M Karras"
    )
    prompt, negative, fields = parse_parameters(result.images[0].info["parameters"])
    assert (fields["Size"], fields["Steps"], fields["CFG scale"]) == ("64x64", "2", "3")
    recorded = {"seed": int(fields["Seed"]), "sampler": fields["Sampler"], "scheduler": fields["Schedule type"]}
    assert np.array_equal(draw(pipe, prompt, negative_prompt=negative, **recorded), np.stack(result.images))


def test_threads_take_turns(pipe):
    def job(seed):
        return draw(pipe, seed=seed, width=32 + 8 * seed)

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(job, range(3)))
    assert all(np.array_equal(pixels, job(seed)) for seed, pixels in enumerate(together))


@pytest.mark.parametrize(
    "call", [draw, Pipeline.close, lambda pipe: pipe.switch(None)], ids=["generate", "close", "switch"]
)
def test_a_pipeline_refuses_to_be_used_from_its_own_callback(pipe, call):
    want = draw(pipe)
    with pytest.raises(ImpastoError, match="its own on_event"):
        draw(pipe, on_event=lambda event: call(pipe))
    assert np.array_equal(draw(pipe), want)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"width": 513}, "The width 513 is not a multiple of 8. Use 512 or 520."),
        ({"height": 0}, "height must be a whole number from 8 to 16384"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"cfg_scale": float("nan")}, "cfg scale must be a number from 0 to 100"),
        ({"seed": -2}, "seed must be a whole number"),
        ({"prompt": ["a", "b"]}, "prompt must be text, not list"),
        ({"sampler": "quick"}, "Unknown sampler 'quick'"),
        ({"scheduler": "lcm", "steps": 51}, "at most 50 steps"),
        ({"clip_skip": 5}, "clip skip must be a whole number from 1 to 4"),
        ({"hires_steps": 5}, "without a hires scale"),
        ({"hires_scale": 8, "width": 4096}, "a side is at most 16384"),
        ({"hires_scale": 2, "hires_steps": 20, "hires_strength": 0.01}, "Raise the strength"),
        ({"hires_scale": 2, "hires_upscaler": "esrgan"}, "Unknown upscaler 'esrgan'. Choose from latent"),
        ({"mask": "a.png"}, "A mask was given without an image"),
        ({"strength": 0.5}, "A strength was given without an image"),
        ({"image": "a.png", "strength": 1.5}, "strength must be a number from 0 to 1"),
        ({"image": "a.png", "hires_scale": 2, "strength": 0.5}, "Hires fix takes the image as it is"),
        ({"hires_scale": 2, "hires_width": 128}, "A hires scale and a hires size were both given"),
        ({"hires_width": 100}, "The hires width 100 is not a multiple of 8"),
        ({"hires_prompt": "a"}, "--hires-prompt was given without a hires scale"),
        ({"variation_seed": 3}, "A variation seed was given without its strength"),
        ({"image": "a.png", "only_masked": True}, "--only-masked was given without a mask"),
        ({"image": "a.png", "outpaint": (8, 0, 0, 0)}, "Outpainting sets the size and the mask itself"),
        ({"image": "a.png", "outpaint": "8,8", "width": None, "height": None}, "must be 4 numbers, LEFT,TOP,RIGHT"),
        ({"image": "a.png", "outpaint": "0,0,-8,0", "width": None, "height": None}, "margin must be a whole number"),
        ({"tile_size": 32}, "--tile-size was given without a picture to redraw"),
        ({"tile_size": 32, "hires_scale": 2, "hires_upscaler": "latent"}, "Tiles are cut from pixels"),
        ({"tile_size": 8, "hires_scale": 8, "width": 512}, "That makes 32,768 tiles"),
        ({"image": b"bytes"}, "image must be a Pillow image or a path, not bytes"),
        ({"image": "absent.png"}, "Cannot read the image absent.png: No such file"),
        ({"keep_images": False}, "Pass an on_event that takes them"),
        ({"guidance_scale": 7}, "Unknown setting 'guidance_scale'. The settings are: negative_prompt, width"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_wrong_setting_is_refused_before_anything_is_loaded(wrong, message):
    with load(None, "reference") as pipe:
        watch = Watch(pipe)
        with pytest.raises(RequestError, match=re.escape(message)):
            draw(pipe, **wrong)
        assert watch.take() == []


@pytest.mark.parametrize(
    ("wrong", "kind", "message"),
    [
        ({"device": "tpu"}, DeviceError, "Unknown device 'tpu'"),
        ({"precision": "f8"}, RequestError, "Unknown precision 'f8'"),
        ({"device": "reference", "precision": "f16"}, DeviceError, "reference has no f16"),
        ({"max_memory": "plenty"}, RequestError, "not an amount of memory"),
        ({"type": "q3"}, RequestError, "Unknown type 'q3'"),
        ({"max_memory": -1}, RequestError, "not an amount of memory"),
        ({"max_memory": 3}, RequestError, "Write it like 3GiB"),
        ({"device": 0}, RequestError, 'device must be text, such as "cuda:0", not 0'),
        ({"precision": np.float16}, RequestError, "precision must be text"),
        ({"threads": "2"}, RequestError, "threads must be a whole number"),
        ({"model": 3}, RequestError, "path or hub id, not by int"),
        ({"vae": b"a"}, RequestError, "path or hub id, not by bytes"),
    ],
)
def test_a_wrong_option_is_refused(wrong, kind, message):
    with pytest.raises(kind, match=message):
        Pipeline.load(**{"device": "cpu"} | wrong)


VALUES = st.sampled_from([None, True, 0, 1, 2, 64, 0.5, 10**400, np.int64(8), np.float32(1.5), "", "euler", [1]])


@settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.dictionaries(st.sampled_from([f.name for f in dataclasses.fields(Request)]), VALUES | st.floats(), max_size=2)
)
def test_any_settings_are_settled_or_refused_briefly(pipe, changes):
    try:
        order = pipe.prepare(Request(**{"hires_scale": 2} | changes))
    except (RequestError, ModelError) as error:
        assert len(str(error)) < 250
    else:
        settled = order.settings
        assert all(side > 0 and side % 8 == 0 for size in settled.sizes for side in size)
        text = parameters_text(Made(setup_of(pipe), order, 1, JobHashes({})))
        assert parse_parameters(text)[2]["Steps"] == str(settled.steps)
