"""The real clients, against the pictures of the Python API."""

import numpy as np
import openai
import pytest
import sd_parsers
import webuiapi
from PIL import Image, ImageDraw
from support.pictures import describe
from support.serving import QUICK, from_base64, to_base64, translated

import impasto
from impasto.checkpoints.loading import open_checkpoint
from impasto.pipeline.model import Model
from impasto.pipeline.settings import settle
from impasto.server.a1111.bodies import Generation

DIRECT = {"width": 64, "height": 64, "steps": 2, "seed": 7, "sampler": "euler_a"}  # webuiapi's default sampler


@pytest.fixture
def api(url):
    client = webuiapi.WebUIApi(baseurl=f"{url}/sdapi/v1")
    client.session.trust_env = False
    return client


@pytest.fixture
def client(url, http):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=http)


def same(got, want):
    return np.array_equal(np.asarray(got), np.asarray(want))


def scene(size=(64, 64)):
    picture = Image.new("RGB", size, "blue")
    ImageDraw.Draw(picture).rectangle((8, 8, 40, 40), "yellow")
    return picture


def test_webuiapi_draws_what_is_asked_and_sd_parsers_reads_it(api):
    prompt = "a red circle on a white background"
    result = api.txt2img(prompt=prompt, negative_prompt="blue", width=128, height=128, steps=8, seed=3, cfg_scale=3)
    assert describe(result.image) == ("white", [("red", "circle")])
    assert (result.info["seed"], result.info["all_seeds"], result.info["all_prompts"]) == (3, [3], [prompt])
    assert result.info["infotexts"] == [result.image.info["parameters"]]
    assert result.parameters["steps"] == 8

    parsed = sd_parsers.ParserManager().parse(result.image)
    assert (parsed.full_prompt, parsed.full_negative_prompt) == (prompt, "blue")
    (sampler,) = parsed.samplers
    assert (sampler.name, sampler.model.name, sampler.parameters["seed"]) == ("Euler a", "demo", "3")
    read = api.png_info(result.image)
    assert read.info == result.image.info["parameters"]
    assert (read.parameters["Prompt"], read.parameters["Size-1"]) == (prompt, "128")


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"batch_size": 2, "n_iter": 2}, {"batch_size": 2, "count": 4}),
        ({"sampler_name": "DPM++ 2M"}, {"sampler": "dpm++2m", "scheduler": "karras"}),
        ({"sampler_name": "Euler", "scheduler": "Exponential"}, {"sampler": "euler", "scheduler": "exponential"}),
        ({"sampler_name": "DDIM"}, {"sampler": "ddim", "eta": 1}),  # this client sends that eta
        ({"eta": 0.67, "override_settings": {"eta_noise_seed_delta": 31337}}, {"eta": 0.67, "noise_seed_delta": 31337}),
        ({"sampler_name": "Restart", "s_churn": 1}, {"sampler": "restart", "scheduler": "karras"}),
        ({"override_settings": {"sd_noise_schedule": "Zero Terminal SNR"}}, {"zero_terminal_snr": True}),
        (
            {"enable_hr": True, "hr_scale": 1.5, "hr_upscaler": "Latent (nearest-exact)", "scheduler": "KL Optimal"},
            {"hires_scale": 1.5, "hires_upscaler": "latent (nearest-exact)", "scheduler": "kl_optimal"},
        ),
        ({"width": 70}, {}),
        ({"enable_hr": True, "hr_scale": 1.5}, {"hires_scale": 1.5}),
        (
            {"enable_hr": True, "hr_resize_x": 96, "hr_upscaler": "Lanczos", "hr_second_pass_steps": 1},
            {"hires_width": 96, "hires_upscaler": "lanczos", "hires_steps": 1},
        ),
        (
            {"enable_hr": True, "hr_scale": 1.5, "hr_upscaler": "None"},
            {"hires_scale": 1.5, "hires_upscaler": "lanczos"},
        ),
        (
            {"override_settings": {"CLIP_stop_at_last_layers": 2.0, "randn_source": "CPU"}},
            {"clip_skip": 2, "rng": "cpu"},
        ),
        (
            {"subseed": 3, "subseed_strength": 0.25, "batch_size": 2, "n_iter": 2},
            {"variation_seed": 3, "variation_strength": 0.25, "batch_size": 2, "count": 4},
        ),
        (
            {
                "enable_hr": True,
                "hr_resize_x": 100,
                "hr_resize_y": 80,
                "hr_prompt": "a star",
                "hr_negative_prompt": "red",
            },
            {"hires_width": 96, "hires_height": 80, "hires_prompt": "a star", "hires_negative_prompt": "red"},
        ),
        ({"prompt": "a sparkle <lora:ink:0.5>"}, {}),
    ],
)
def test_fields_mean_what_they_do_in_a1111(api, pipe, sent, meant):
    got = api.txt2img(**QUICK | sent)
    want = pipe.generate(sent.get("prompt", QUICK["prompt"]), **DIRECT | meant)
    assert got.info["infotexts"] == want.parameters
    assert all(same(*pair) for pair in zip(got.images, want.images, strict=True))


def test_addons_are_named_and_act(api, pipe, models):
    unit = webuiapi.ControlNetUnit(scene(), module="canny", model="edges [0123abcd]", weight=0.5)
    control = impasto.Control(models / "ControlNet/edges.safetensors", scene(), weight=0.5, preprocessor="canny:64:64")
    steered = api.txt2img(**QUICK, controlnet_units=[unit], alwayson_scripts={}).image
    assert same(steered, pipe.generate(QUICK["prompt"], **DIRECT, control=control).images[0])
    assert not same(steered, pipe.generate(QUICK["prompt"], **DIRECT).images[0])

    more = {"enable_hr": True, "hr_scale": 1.5, "hr_upscaler": "2x", "refiner_checkpoint": "other"}
    got = api.custom_post("txt2img", QUICK | more | {"refiner_switch_at": 0.5, "sampler_name": "Euler a"}, baseurl=True)
    files = {"hires_upscaler": models / "ESRGAN/2x.safetensors", "refiner": models / "Stable-diffusion/more/other"}
    want = pipe.generate(QUICK["prompt"], **DIRECT, **files, hires_scale=1.5, hires_strength=0.75, refiner_switch=0.5)
    assert same(got.image, want.images[0])


@pytest.mark.parametrize(("more", "colours"), [({}, 1), ({"inpaint_crop_input_image": False}, 2)])
def test_a_control_picture_is_cut_to_the_part_that_is_repainted(served, more, colours):
    """It is twice as large as the picture, and its yellow square covers just the masked area and its surroundings."""
    control, mask = scene((128, 128)).resize((256, 256), Image.Resampling.NEAREST), Image.new("L", (128, 128))
    ImageDraw.Draw(mask).rectangle((16, 16, 31, 31), 255)
    unit = {"model": "edges", "image": to_base64(control)} | more
    sent = {"init_images": [to_base64(Image.new("RGB", (128, 128)))], "mask": to_base64(mask), "mask_blur": 0}
    body = Generation(**QUICK, **sent, alwayson_scripts={"controlnet": {"args": [unit]}})
    settings = settle(translated(body, served[1]), Model.of(open_checkpoint(None)))
    taken = settings.conditioners[-1].unit.picture.convert("RGB")
    assert len(taken.getcolors()) == colours
    assert taken.getpixel((32, 32)) == (255, 255, 0)


def test_img2img_stretches_by_default(api, pipe):
    got = api.img2img(images=[scene((128, 64))], **QUICK).image
    stretched = scene((128, 64)).resize((64, 64), Image.Resampling.LANCZOS)
    assert same(got, pipe.generate(QUICK["prompt"], **DIRECT, image=stretched).images[0])


@pytest.mark.parametrize("invert", [0, 1])
def test_inpainting_at_the_clients_defaults_changes_only_the_masked_area(api, invert):
    original, mask = scene((160, 96)), Image.new("L", (160, 96), 255 * invert)
    ImageDraw.Draw(mask).rectangle((100, 30, 130, 60), 255 - 255 * invert)
    result = api.img2img(images=[original], mask_image=mask, inpainting_mask_invert=invert, **QUICK).image
    changed = np.any(np.asarray(result) != np.asarray(original), axis=-1)
    assert changed[30:60, 100:130].mean() > 0.9
    changed[18:73, 88:143] = False  # the blur's reach
    assert not changed.any()
    assert "Mask blur: 4" in result.info["parameters"]
    assert "Inpaint area: Only masked" in result.info["parameters"]


def test_lists_and_switching_models(api, models):
    assert api.util_get_model_names() == ["demo", "more/other", "torn.safetensors"]
    assert {"Euler a", "DPM++ 2M"} < set(api.util_get_sampler_names())
    assert {"automatic", "karras"} < set(api.util_get_scheduler_names())
    assert [each["name"] for each in api.get_upscalers() + api.get_loras()] == [
        "None",
        "Lanczos",
        "Nearest",
        "2x",
        "ink",
    ]
    assert [each["model_name"] for each in api.get_sd_vae()] == ["plain.safetensors"]
    assert list(api.get_embeddings()["loaded"]) == ["sparkle"]
    assert api.controlnet_model_list() == ["edges"]
    assert api.controlnet_version() == 3
    assert api.get_hypernetworks() == api.get_prompt_styles() == api.get_realesrgan_models() == []
    assert api.skip() is None
    with pytest.raises(RuntimeError, match=r"404.*does not support /sdapi/v1/extra-batch-images.*extra-single-image"):
        api.extra_batch_images([scene()])
    assert api.get_progress()["progress"] == api.get_progress()["state"]["job_count"] == 0

    first = api.txt2img(**QUICK).image
    overridden = api.txt2img(**QUICK, override_settings={"sd_model_checkpoint": "more_other"}).image
    assert not same(first, overridden)
    assert api.set_options(api.get_options()) is None
    assert api.util_get_current_model() == "demo"
    api.util_set_model("other")
    assert same(api.txt2img(**QUICK).image, overridden)
    kept = {"override_settings": {"sd_model_checkpoint": "demo"}, "override_settings_restore_afterwards": False}
    assert same(api.txt2img(**QUICK, **kept).image, first)
    assert api.util_get_current_model() == "demo"


def test_a_vae_is_chosen_by_name_and_recorded(api):
    result = api.txt2img(**QUICK, override_settings={"sd_vae": "plain.safetensors"})
    assert result.info["sd_vae_name"] == "plain.safetensors"
    assert "VAE: plain.safetensors," in result.image.info["parameters"]


def test_openai_draws(client, pipe):
    made = client.images.generate(prompt="a star", model="demo", size="64x32", n=2, extra_body={"seed": 5, "steps": 2})
    want = pipe.generate("a star", width=64, height=32, seed=5, steps=2, batch_size=2).images
    assert all(same(from_base64(got.b64_json), image) for got, image in zip(made.data, want, strict=True))
    assert [model.id for model in client.models.list()] == ["demo", "more_other", "torn"]
    assert client.models.retrieve("more/other").id == "more_other"
    with pytest.raises(openai.NotFoundError, match="Use /v1/images/edits"):
        client.post("/images/variations", cast_to=object)

    asked = {"response_format": "url", "output_format": "webp", "quality": "standard", "user": "someone"}
    (linked,) = client.images.generate(prompt="a star", size="32x32", extra_body={"steps": 1}, **asked).data
    assert linked.url.startswith("data:image/webp;base64,")
    assert from_base64(linked.url.partition(",")[2]).format == "WEBP"


@pytest.mark.parametrize(
    ("field", "value", "kind"),
    [
        ("background", "transparent", openai.BadRequestError),
        ("style", "vivid", openai.BadRequestError),
        ("size", "large", openai.BadRequestError),
        ("model", "absent", openai.NotFoundError),
    ],
)
def test_openai_is_refused_in_its_own_form(client, field, value, kind):
    with pytest.raises(kind) as raised:
        client.images.generate(prompt="a star", **{field: value})
    assert raised.value.param == field
