"""Each of an illustrator's flags changes the picture, is repeated by --from, and is counted by `impasto memory`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support.adapters import image_encoder_file, ip_adapter_file, union_file
from support.checkpoints import tiny_file
from support.pipelines import blots

CPU = ("--device", "cpu", "-t", "1")
SIZE = "-W 32 -H 32"


@pytest.fixture(autouse=True)
def pictures(impasto):
    blots(48, 40).save("in.png")
    ImageDraw.Draw(mask := Image.new("L", (48, 40))).rectangle((8, 8, 19, 19), 255)
    mask.save("mask.png")


def made(impasto, *words):
    result = impasto.json("generate", *words, *CPU)
    with Image.open(path := result["images"][-1]) as image:
        return np.asarray(image), image.info["parameters"], path, "\n".join(result["notes"])


@pytest.mark.parametrize(
    ("flags", "inputs"),
    [
        (f"{SIZE} --variation-strength 0.4 -b 2", ""),
        (f"{SIZE} --hires-width 56 --hires-height 40 --hires-prompt a,wolf --hires-negative-prompt blurry", ""),
        ("--hires-scale 1.5 --tile-size 48 --tile-overlap 16", "-i in.png"),
        ("-W 24 -H 32 --only-masked --mask-padding 3 --mask-blur 1 --masked-content fill", "-i in.png --mask mask.png"),
        (f"{SIZE} --resize-mode extend --invert-mask", "-i in.png --mask mask.png"),
        (
            f"{SIZE} --pag-scale 2 --freeu 1.3,1.4,0.9,0.2 --freeu-version 2 --seamless "
            "--cfg-rescale 0.5 --step-cache 0.1",
            "",
        ),
        (f"{SIZE} --sampler ddim_cfg++ --eta 0.5", ""),
        ("--outpaint 0,5,16,0 --mask-blur 2", "-i in.png"),
    ],
)
def test_a_repeat_gives_the_same_picture(impasto, tiny, flags, inputs):
    pixels, text, path, _ = made(impasto, "a fox", "-m", tiny, "--steps", "2", *flags.split(), *inputs.split())
    again, same, _, notes = made(impasto, "--from", path, "-m", tiny, *inputs.split())
    assert np.array_equal(again, pixels) and same == text and "Not repeated" not in notes
    if inputs:
        assert "Pass that one with -i" in impasto.refused("generate", "--from", path, "-m", tiny)


def test_a_picture_is_enlarged_and_extended_with_its_own_settings(impasto, tiny):
    _, _, path, _ = made(impasto, "a fox", "-m", tiny, "--steps", "2", "-i", "in.png")
    large, text, path, _ = made(impasto, "--from", path, "-m", tiny, "-i", path, "--hires-scale", "2")
    assert large.shape[:2] == (80, 96) and text.startswith("a fox") and "Denoising strength: 0.4" in text
    wide, _, _, _ = made(impasto, "--from", path, "-m", tiny, "-i", path, "--outpaint", "8,0,0,0")
    assert np.array_equal(wide[:, 8:], large)


def test_adapters_and_a_union_controlnet_are_found_again_and_counted(impasto):
    files = {
        "checkpoints": tiny_file("sdxl"),
        "ipadapter": ip_adapter_file("sdxl"),
        "clip_vision": image_encoder_file(),
    }
    for folder, file in (files | {"controlnet": union_file()}).items():
        Path("models", folder).mkdir(parents=True)
        shutil.copy(file, Path("models", folder))
    job = f"-m sdxl --models models {SIZE} --ip-adapter ip-plain-sdxl in.png --control union in.png --control-type seg"
    pixels, text, path, _ = made(impasto, "a fox", "--steps", "2", *job.split(), "--ip-adapter-weight", "0.6")
    repeat = ("--from", path, "--models", "models", "--control-image", "in.png")
    assert "--ip-adapter-image" in impasto.refused("generate", *repeat)
    again, same, _, notes = made(impasto, *repeat, "--ip-adapter-image", "in.png")
    assert np.array_equal(again, pixels) and same == text and "Not repeated" not in notes
    networks = impasto.json("memory", *job.split(), *CPU)["networks"]
    assert min(networks[name]["weights_bytes"] for name in ("image_encoder_1", "ip-adapter_1", "controlnet_1")) > 0


def test_tiles_take_one_tiles_memory(impasto):
    def compute(*words):
        return impasto.json("memory", "-m", "sd15", *CPU, *words)["compute_bytes"]

    tiled = compute("-i", "in.png", "-W", "2048", "-H", "2048", "--tile-size", "256")
    assert tiled == compute("-i", "in.png", "-W", "256", "-H", "256")


@pytest.mark.full
@pytest.mark.parametrize(
    ("first", "then", "strength"),
    [
        ("-i in.png --strength 0.3", "-i {} --outpaint 8,0,0,0", 1.0),
        ("-i in.png --strength 0.3", "-i in.png --tile-size 48", 0.3),
        ("-i in.png --outpaint 8,0,0,0", "-i {} --tile-size 48", 0.4),
        ("-i in.png --outpaint 8,0,0,0", "-i {}", 0.75),
        (f"{SIZE} --hires-scale 1.5", "--tile-size 48", 0.4),
        ("-i in.png --mask mask.png --strength 1", "-i {} --tile-size 48", 0.4),
        ("-i in.png --mask mask.png --strength 1", "-i {} --hires-scale 1", 0.4),
    ],
)
def test_a_strength_is_not_passed_on_to_another_kind_of_job(impasto, tiny, first, then, strength):
    _, _, path, _ = made(impasto, "a fox", "-m", tiny, "--steps", "1", "--cfg-scale", "1", *first.split())
    _, text, _, _ = made(impasto, "--from", path, "-m", tiny, *(word.format(path) for word in then.split()))
    assert f"Denoising strength: {strength:g}," in text


@pytest.mark.full
def test_a_text_file_repeats_the_size_that_a_picture_was_scaled_to(impasto, tiny):
    pixels, text, _, _ = made(impasto, "a fox", "-m", tiny, "--steps", "1", "-i", "in.png", *SIZE.split())
    Path("settings.txt").write_text(text)
    assert np.array_equal(made(impasto, "--from", "settings.txt", "-m", tiny, "-i", "in.png")[0], pixels)
