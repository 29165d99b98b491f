"""ESRGAN networks alone and in hires fix, beside spandrel."""

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from support.addons import tiny_upscaler, upscaler_file
from support.checkpoints import tiny_file, tiny_pipeline
from support.internals import bound_stages, executor_of, set_constants
from support.pipelines import (
    CARD,
    LIMITS,
    assert_same_picture,
    blots,
    difference,
    draw,
    encoder_means,
    exact_float32,
    expected,
    load,
    recast,
)

from impasto import ImpastoError, OutOfMemoryError, Progress, RequestError, Upscaler
from impasto.runtime.usage import usage_of


def by_torch(picture, kind="realesrgan", scale=4):
    with exact_float32():
        pixels = tiny_upscaler(kind, scale)(torch.tensor(np.asarray(picture) / 255).float().permute(2, 0, 1)[None])
    return (255 * pixels[0].permute(1, 2, 0).clamp(0, 1)).round().byte().numpy()


def upscaler(kind="realesrgan", scale=4, device="cpu", **options):
    precision = "f16" if device == "cuda" else "f32"
    return Upscaler.load(upscaler_file(kind, scale), device=device, precision=precision, threads=1, **options)


@pytest.mark.parametrize("device", ["reference", "cpu", CARD])
@pytest.mark.parametrize(("kind", "scale"), [("realesrgan", 4), ("realesrgan", 2), ("compact", 4)])
def test_a_picture_of_odd_size_equals_spandrel(kind, scale, device):
    with upscaler(kind, scale, device) as network:
        got = np.asarray(network.upscale(picture := blots(23, 17)))
    assert_same_picture(got, by_torch(picture, kind, scale), "f16" if device == "cuda" else "f32")


@pytest.mark.parametrize(("kind", "scale"), [("realesrgan", 2), ("compact", 4)])
def test_tiles_leave_no_seam(kind, scale, monkeypatch):
    def worst():
        with upscaler(kind, scale) as network:
            return np.abs(np.asarray(network.upscale(picture, on_event=events.append), int) - want).max()

    picture, events = blots(123, 77), []
    want = by_torch(picture, kind, scale)
    monkeypatch.setattr("impasto.pipeline.images.upscale.LARGEST_TILE", 64)
    assert worst() <= 2
    assert events[-1] == Progress("Upscaling", 6, 6)
    set_constants(monkeypatch, tile_overlap=0, tile_margin=0)
    assert worst() > 10


def test_another_scale_transparency_and_parameters():
    picture = blots(12, 10).convert("RGBA")
    picture.putpixel((0, 0), (0, 0, 0, 0))
    picture.info["parameters"] = "a fox"
    with upscaler("compact", 2) as network:
        result = network.upscale(picture, 3)
        twice = Image.fromarray(by_torch(by_torch(blots(12, 10), "compact", 2), "compact", 2))
        assert_same_picture(np.asarray(network.upscale(blots(12, 10), 4)), np.asarray(twice), "f16")
        for arguments, message in [
            ((picture, 0.5), "scale must be"),
            ((Image.new("L", (900, 900)), 16), "the most is"),
        ]:
            with pytest.raises(RequestError, match=message):
                network.upscale(*arguments)
    assert (result.size, result.mode, result.info["parameters"]) == ((36, 30), "RGBA", "a fox")
    assert result.getpixel((0, 0))[3] < 64 and result.getpixel((20, 20))[3] == 255
    with pytest.raises(ImpastoError, match="closed"):
        network.upscale(picture)


def test_a_cap_is_met_with_bands_and_the_same_tiles():
    picture, events = blots(200, 200), []
    with upscaler("compact", 4) as network:
        want = np.asarray(network.upscale(picture))
        cap = usage_of(executor_of(network), list(bound_stages(network)), 800 * 800).total_bytes - 1
    with upscaler("compact", 4, max_memory=cap) as network:
        assert_same_picture(np.asarray(network.upscale(picture, on_event=events.append)), want)
    assert events[0].text.endswith("run in bands and are kept in a temporary file.")


def test_a_cap_that_nothing_fits():
    with upscaler(max_memory="1MiB") as network, pytest.raises(OutOfMemoryError, match="needs at least"):
        network.upscale(blots(16, 16))


def test_hires_fix_is_img2img_on_the_upscaled_picture():
    oracle, size = tiny_pipeline("sd15"), {"width": 40, "height": 32}
    larger = Image.fromarray(by_torch(expected(oracle, **size)[0])).resize((80, 64), Image.Resampling.LANCZOS)
    with encoder_means():
        want = expected(recast(oracle, diffusers.StableDiffusionImg2ImgPipeline), image=larger, steps=10, strength=0.3)
    settings = {"hires_scale": 2, "hires_steps": 3, "hires_strength": 0.3, "rng": "cpu", **size}
    with load(tiny_file("sd15"), "cpu") as pipe:
        assert_same_picture(draw(pipe, hires_upscaler=upscaler_file(), **settings), want, "f16")
        assert difference(draw(pipe, hires_upscaler="lanczos", **settings), want) > 2 * LIMITS["f16"]
        with pytest.raises(RequestError, match="without a hires scale"):
            draw(pipe, hires_upscaler=upscaler_file())


def test_transparency_leaves_no_white_in_the_colours():
    sprite = Image.new("RGBA", (16, 16), (0, 255, 0, 0))
    sprite.paste((200, 30, 30, 100), (4, 4, 12, 12))
    with upscaler("compact", 2) as network:
        flat = network.upscale(Image.new("RGB", sprite.size, (200, 30, 30)))
        assert np.abs(np.asarray(network.upscale(sprite), int)[..., :3] - np.asarray(flat))[8:24, 8:24].max() <= 4
