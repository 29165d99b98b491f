"""`generate --from`: what it finds by itself, what it refuses, and what it keeps of a picture that is retouched."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from support.addons import controlnet_file, taesd_file, upscaler_file
from support.checkpoints import tiny_file
from support.pipelines import blots

from impasto import Pipeline
from impasto.pipeline.png_text.syntax import parse_parameters

CPU = ("--device", "cpu", "-t", "1")
QUICK = ("-W", "32", "-H", "32", "--steps", "2", "-s", "7")


def made(impasto, *words):
    """The first picture's pixels and fields, and the notes."""
    result = impasto.json("generate", *words, *CPU)
    with Image.open(result["images"][0]) as image:
        return np.asarray(image), parse_parameters(image.info["parameters"])[2], "\n".join(result["notes"])


def record(settings, name="old.png", size=(32, 24)):
    (info := PngInfo()).add_text("parameters", f"a fox\nSteps: 2, CFG scale: 5, Seed: 12, Size: 32x24, {settings}")
    blots(*size).save(name, pnginfo=info)


def install(source, place):
    (path := Path("models", place)).parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(source, path)


def with_other_weights(path):
    data = bytearray(Path(path).read_bytes())
    data[-2] ^= 1
    Path(path).write_bytes(data)
    return path


@pytest.mark.parametrize("renamed", [False, True], ids=["by name", "by hash"])
def test_every_recorded_file_is_found_under_models(impasto, tiny, renamed):
    files = [
        install(tiny, "Stable-diffusion/sub/base.safetensors"),
        with_other_weights(install(tiny, "VAE/vivid.safetensors")),
        install(upscaler_file(), f"ESRGAN/4x{upscaler_file().suffix}"),
        install(controlnet_file("sd15"), "ControlNet/edges.safetensors"),
        install(taesd_file(), f"vae_approx/taesd{taesd_file().suffix}"),
    ]
    blots(32, 32).save("hint.png")
    named = "-m base --vae vivid --hires-scale 1.5 --hires-upscaler 4x --control edges hint.png --taesd taesd"
    pixels, fields, _ = made(impasto, "a", "--models", "models", *named.split(), *QUICK, "-o", "first.png")
    assert (fields["VAE"], fields["VAE hash"]) == (
        files[1].name,
        hashlib.sha256(files[1].read_bytes()).hexdigest()[:10],
    )
    for file in files if renamed else ():
        shutil.copy(file, file.with_stem("renamed"))
        with_other_weights(file) if file.parent.name == "ESRGAN" else file.unlink()
    again, _, notes = made(impasto, "--from", "first.png", "--models", "models", "--control-image", "hint.png")
    assert np.array_equal(again, pixels) and "made with" not in notes and "Not repeated" not in notes
    assert "with --control-image" in impasto.refused("generate", "--from", "first.png", "--models", "models")


def test_a_model_may_have_an_architectures_name(impasto, tiny):
    install(tiny, "checkpoints/sdxl.safetensors")
    assert made(impasto, "a", "--models", "models", "-m", "sdxl", *QUICK)[1]["Model"] == "sdxl"
    explained = (impasto.json("explain", "-m", name, "--models", "models", *CPU) for name in ("sdxl", tiny, "sd21"))
    by_name, by_path, published = (each["architecture"] for each in explained)
    assert by_name == by_path and published == "sd21"


def test_a_recorded_name_is_never_opened_as_a_path_or_fetched(impasto, tiny, monkeypatch):
    monkeypatch.setattr("impasto.checkpoints.hub.fetch", lambda *_: pytest.fail("A recorded name was fetched"))
    Path("models").mkdir()
    for name in (tiny, "owner/name"):
        record(f'Model: "{name}", VAE: "{name}", Refiner: "{name}"')
        assert "which was not found. Pass it with -m" in impasto.refused(
            "generate", "--from", "old.png", "--models", "models"
        )
        fields = made(impasto, "--from", "old.png")[1]
        assert fields["Model"] == "demo" and not fields.keys() & {"VAE", "Refiner"}


def test_what_a_flag_would_bring_back_is_refused_and_the_rest_is_named(impasto, tiny):
    record(
        "Sampler: Bespoke, Model hash: 6ce0161689, Model: v1-5, VAE: absent.pt, Denoising strength: 0.4, "
        "Hires resize: 64x48, Hires upscaler: SwinIR 4x, Face restoration: CodeFormer, Version: v1.10.1"
    )
    message = impasto.refused("generate", "--from", "old.png", "-m", tiny)
    assert "Sampler: Bespoke" in message and "upscaler SwinIR 4x" in message and "absent.pt" not in message
    pixels, fields, notes = made(impasto, "--from", "old.png", "-m", tiny, "--allow-missing")
    assert pixels.shape == (48, 64, 3) and (fields["CFG scale"], fields["Denoising strength"]) == ("5", "0.4")
    assert "Not repeated: Face restoration: CodeFormer." in notes and "the model v1-5 [6ce0161689], not" in notes


@pytest.mark.parametrize(
    ("recorded", "schedule"),
    [
        ("Sampler: DPM++ 2M, Schedule type: Automatic", "Karras"),
        ("Sampler: DPM++ 2M SDE, Schedule type: Automatic", "Exponential"),
        ("Sampler: Euler, Schedule type: Automatic", "Normal"),
        ("Sampler: DPM++ 2M Karras", "Karras"),
        ("Sampler: DPM++ 2M", "Normal"),
    ],
)
def test_the_schedule_is_read_as_a1111_meant_it(impasto, recorded, schedule):
    record(recorded)
    assert made(impasto, "--from", "old.png")[1]["Schedule type"] == schedule


@pytest.mark.parametrize(
    ("recorded", "size"),
    [
        ("Denoising strength: 0.7, Hires upscale: 2, Hires upscaler: Latent", (64, 48)),
        ("Denoising strength: 0.7, Mask blur: 4, Inpaint area: Only masked", (72, 40)),
        ("Denoising strength: 0.7", (64, 48)),
        ("Sampler: Euler", (128, 96)),
    ],
    ids=["hires", "only masked", "enlarged img2img", "enlarged"],
)
def test_retouching_keeps_a_pictures_size(impasto, recorded, size):
    record(recorded, size=size)
    (mask := Image.new("L", size)).paste(255, (0, 0, 8, 8))
    mask.save("mask.png")
    pixels = made(impasto, "--from", "old.png", "-i", "old.png", "--mask", "mask.png")[0]
    assert pixels.shape[:2] == size[::-1] and np.array_equal(pixels[8:], np.asarray(blots(*size))[8:])


def test_precision_is_recorded_and_repeated(impasto):
    flags = ("a", "-W", "32", "-H", "32", "--steps", "1", "-s", "1", "--precision", "f16")
    first, fields, _ = made(impasto, *flags, "-o", "first.png")
    assert fields["Precision"] == "f16"
    again, repeated, _ = made(impasto, "--from", "first.png")
    assert np.array_equal(again, first) and repeated == fields
    record("Precision: fp8")
    assert "made in fp8, not" in made(impasto, "--from", "old.png")[2]


def test_a_pipeline_records_the_hash_of_the_weights_that_it_holds(tmp_path):
    path = shutil.copy(tiny_file("sd15"), tmp_path / "model.safetensors")
    settings = {"width": 16, "height": 16, "steps": 1, "seed": 1}
    with Pipeline.load(path, device="cpu", threads=1) as pipe:
        before = pipe.generate("a", **settings).parameters
        with_other_weights(path)
        assert pipe.generate("a", **settings).parameters == before
        pipe.switch(path)
        assert hashlib.sha256(path.read_bytes()).hexdigest()[:10] in pipe.generate("a", **settings).parameters[0]


def test_a_vae_that_has_appeared_beside_the_model_does_not_change_a_repeat(impasto, tiny):
    model = shutil.copy(tiny, "anime.safetensors")
    made(impasto, "a", "-m", model, *QUICK, "-o", "own.png")
    with_other_weights(shutil.copy(tiny, "anime.vae.safetensors"))
    assert made(impasto, "a", "-m", model, *QUICK, "-o", "beside.png")[1]["VAE"] == "anime.vae.safetensors"
    assert "VAE" not in made(impasto, "--from", "own.png", "-m", model)[1]
    assert made(impasto, "--from", "beside.png", "-m", model)[1]["VAE"] == "anime.vae.safetensors"


def test_other_programs_names_for_the_same_files_draw_no_note(impasto, tiny):
    install(tiny, "checkpoints/SD1.5/dream.safetensors")
    install(upscaler_file(), f"upscale_models/RealESRGAN_x4plus{upscaler_file().suffix}")
    record("Model: SD1.5\\dream.safetensors, Denoising strength: 0.5, Hires resize: 40x0, Hires upscaler: R-ESRGAN 4x+")
    _, fields, notes = made(impasto, "--from", "old.png", "--models", "models")
    assert (fields["Model"], fields["Hires upscaler"]) == ("dream", "RealESRGAN_x4plus") and "made with" not in notes
    record("Denoising strength: 0.5, Hires resize: 64x64")
    assert made(impasto, "--from", "old.png")[0].shape == (64, 64, 3)
