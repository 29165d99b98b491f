"""IP-Adapters and CLIP's vision encoder, beside diffusers and transformers."""

import shutil
from functools import cache

import diffusers
import numpy as np
import pytest
import torch
import transformers
from support.adapters import (
    VISION,
    image_encoder_file,
    ip_adapter_file,
    ip_adapter_state,
    with_ip_adapters,
)
from support.checkpoints import tiny_file, tiny_pipeline, write_layout, write_tensors
from support.internals import setup_of
from support.oracles import empty_network, seeded_module
from support.pipelines import (
    LIMITS,
    Watch,
    assert_same_picture,
    blots,
    difference,
    draw,
    expected,
    force_savings,
    load,
    on_the_cpu_first,
)
from support.running import relative_error, run_graph
from support.transformers import small_file

from impasto import IPAdapter, ModelError, RequestError
from impasto.checkpoints.loading import open_image_encoder, open_ip_adapter
from impasto.families.common.clip_vision import seen_pixels, vision_inputs
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.models.clip import clip_vision
from impasto.reports.describe import describe

WIDE, TALL, SQUARE = blots(90, 61, seed=1), blots(50, 77, seed=2), blots(30, 30, seed=3)
full = pytest.mark.full


@cache
def tiny(name="sd15", device="cpu"):
    return load(tiny_file(name), device)


def got(name="sd15", device="cpu", **settings):
    return draw(tiny(name, device), rng="cpu", **{"image_encoder": image_encoder_file()} | settings)


@cache
def two_by_diffusers():
    """Plus has two pictures, and the plain one stops after two steps of three."""
    oracle = with_ip_adapters(tiny_pipeline("sdxl"), "plain", "plus")

    def stop(pipe, step, timestep, state):
        oracle.set_ip_adapter_scale([0.7 * (step < 1), 1.2])
        return state

    pictures = []
    for seed in (7, 8):
        oracle.set_ip_adapter_scale([0.7, 1.2])
        pictures += [
            expected(oracle, steps=3, seed=seed, ip_adapter_image=[WIDE, [TALL, SQUARE]], callback_on_step_end=stop)
        ]
    return np.concatenate(pictures)


def two():
    plain, plus = (ip_adapter_file("sdxl", design) for design in ("plain", "plus"))
    return [IPAdapter(plain, WIDE, weight=0.7, end=0.7), IPAdapter(plus, [TALL, SQUARE], weight=1.2)]


@on_the_cpu_first
def test_plain_and_plus_at_once(device):
    pictures = got("sdxl", device, steps=3, batch_size=2, ip_adapter=two())
    assert_same_picture(pictures, two_by_diffusers(), tiny("sdxl", device).precision)
    assert difference(got("sdxl", device, steps=3, ip_adapter=two()[1]), pictures[:1]) > 30 * LIMITS["f32"]


def test_released_streamed_and_in_turn(monkeypatch):
    force_savings(monkeypatch, release=True, in_turn=True, hoisted=False, streamed=True)
    assert_same_picture(got("sdxl", steps=3, ip_adapter=two()), two_by_diffusers()[:1])


@pytest.mark.parametrize("design", ["plain", pytest.param("plus", marks=full), pytest.param("full", marks=full)])
def test_sd15_with_pag(design):
    oracle = with_ip_adapters(tiny_pipeline("sd15"), design, kind=diffusers.StableDiffusionPAGPipeline)
    for processor in oracle.unet.attn_processors.values():  # diffusers takes the published encoder's count for granted
        processor.num_tokens = [1 + (VISION["image_size"] // VISION["patch_size"]) ** 2]
    adapter = IPAdapter(ip_adapter_file("sd15", design), TALL)
    assert_same_picture(got(ip_adapter=adapter, pag_scale=2), expected(oracle, ip_adapter_image=TALL, pag_scale=2))


def test_another_picture_weight_or_range_rebuilds_nothing():
    with load(tiny_file("sd15"), "cpu") as pipe:
        settings = {"width": 32, "height": 32, "image_encoder": image_encoder_file()}
        first = draw(pipe, ip_adapter=IPAdapter(ip_adapter_file("sd15"), WIDE), **settings)
        watch = Watch(pipe)
        second = draw(pipe, ip_adapter=IPAdapter(ip_adapter_file("sd15"), TALL, weight=0.5, start=0.5), **settings)
        assert watch.take() == [] and difference(first, second) > 1


@full
def test_an_encoder_is_found_where_people_keep_it_and_its_config_is_obeyed(tmp_path):
    config = transformers.CLIPVisionConfig(**VISION | {"num_attention_heads": 4, "hidden_act": "gelu"})
    seeded_module(transformers.CLIPVisionModelWithProjection(config), "other").save_pretrained(
        tmp_path / "image_encoder"
    )
    own = open_image_encoder(tmp_path / "image_encoder").config
    assert (own.heads, own.activation) == (4, "gelu")
    beside = IPAdapter(shutil.copy(ip_adapter_file("sd15"), tmp_path), WIDE)
    assert np.array_equal(
        got(ip_adapter=beside, image_encoder=None), got(ip_adapter=beside, image_encoder=tmp_path / "image_encoder")
    )

    for folder, file in (("ControlNet", ip_adapter_file("sd15")), ("clip_vision", image_encoder_file())):
        (tmp_path / "models" / folder).mkdir(parents=True)
        shutil.copy(file, tmp_path / "models" / folder)
    write_layout(
        tmp_path / "models" / "clip_vision" / "a-siglip.safetensors", {"vision_model.head.probe": ("F16", (1, 8))}
    )
    with load(tiny_file("sd15"), "cpu", models=tmp_path / "models") as pipe:
        by_name = draw(pipe, rng="cpu", ip_adapter=IPAdapter("ip-plain-sd15", WIDE))
    assert np.array_equal(by_name, got(ip_adapter=IPAdapter(ip_adapter_file("sd15"), WIDE)))


@full
@pytest.mark.parametrize(("width", "pooled"), [(1280, False), (1664, True)])
def test_an_encoder_of_a_published_width_from_a_file_without_a_config(tmp_path, width, pooled):
    sizes = {"hidden_size": width, "num_attention_heads": 16, "intermediate_size": 256, "num_hidden_layers": 2}
    config = transformers.CLIPVisionConfig(**sizes, patch_size=14, hidden_act="gelu")
    module = seeded_module(transformers.CLIPVisionModelWithProjection(config), "image_encoder")
    module.vision_model.embeddings.position_ids = torch.arange(257)[None]
    seen = module(**transformers.CLIPImageProcessor()(WIDE, return_tensors="pt"), output_hidden_states=True)
    encoder = open_image_encoder(write_tensors(tmp_path / "vit.safetensors", module.state_dict()))
    inputs = vision_inputs(seen_pixels(WIDE, encoder.config), encoder.config, encoder.tensors)
    result = run_graph(setup_of(tiny()).backend, clip_vision(encoder.config, pooled), encoder.tensors, inputs)
    want = seen.image_embeds[None] if pooled else seen.hidden_states[-2]
    assert relative_error(result["embedding"], want.numpy()) < 1e-4


def layout_file(path, state):
    shapes = {f"{part}.{key}": tensor.shape for part, tensors in state.items() for key, tensor in tensors.items()}
    return write_layout(path, {key: ("F16", tuple(shape)) for key, shape in shapes.items()})


@full
@pytest.mark.parametrize(("name", "other", "title"), [("sd15", "sdxl", "SD 1"), ("sdxl", "sd15", "SDXL")])
def test_published_sizes_fit_their_own_family_only(tmp_path, monkeypatch, name, other, title):
    monkeypatch.setattr("support.adapters.seeded_tensor", lambda _, key, shape: torch.empty(shape, device="meta"))
    path = layout_file(
        tmp_path / "ip.safetensors", ip_adapter_state(empty_network(name, "unet", full=True), "plus", 1280)
    )
    assert len(open_ip_adapter(path, ARCHITECTURES[name]).config.layers) == {"sd15": 16, "sdxl": 70}[name]
    assert describe(path)["design"] == "plus"
    with pytest.raises(ModelError, match=f"ip.safetensors: .* it is for {title}, and the model is"):
        open_ip_adapter(path, ARCHITECTURES[other])


def test_what_cannot_be_used_is_named(tmp_path):
    def refusal(error, adapter, pipe=None, **settings):
        with pytest.raises(error) as caught:
            draw(
                pipe or tiny(),
                ip_adapter=IPAdapter(adapter, WIDE),
                **{"image_encoder": image_encoder_file()} | settings,
            )
        return str(caught.value)

    unet = tiny_pipeline("sd15").unet
    face = ip_adapter_state(unet)
    face["image_proj"] = {"proj.0.weight": torch.empty(1024, 512), "proj.2.weight": torch.empty(512, 1024)}
    assert "needs a face recognition model" in refusal(ModelError, layout_file(tmp_path / "a.safetensors", face))
    instant = layout_file(tmp_path / "b.safetensors", ip_adapter_state(unet, "plus", seen=512))
    assert "InstantID" in refusal(ModelError, instant)
    larger = layout_file(tmp_path / "c.safetensors", ip_adapter_state(unet, pooled=1280))
    assert "needs CLIP's ViT-bigG image encoder, and clip-vision is another" in refusal(RequestError, larger)
    assert "--image-encoder" in refusal(RequestError, larger, image_encoder=None)
    assert "does not fit" in refusal(ModelError, ip_adapter_file("sdxl"))
    assert "is a CLIP image encoder" in refusal(ModelError, image_encoder_file())
    assert "is an IP-Adapter" in refusal(ModelError, larger, image_encoder=larger)
    with load(small_file("z-image"), "cpu") as pipe:
        assert "this model is Z-Image" in refusal(RequestError, larger, pipe)
