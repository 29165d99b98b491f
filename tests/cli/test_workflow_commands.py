"""LoRAs, ControlNets, the refiner, TAESD, upscalers and --type, through the commands and back through --from."""

import hashlib
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from support.addons import controlnet_file, taesd_file, upscaler_file
from support.checkpoints import tiny_file
from support.loras import write_embedding, write_lora
from support.pipelines import blots, load

from impasto import Control, Upscaler
from impasto.checkpoints.loading import open_checkpoint
from impasto.pipeline.png_text.syntax import parse_fields, parse_parameters

CPU = ("--device", "cpu", "--precision", "f32", "-t", "1")
QUICK = ("-W", "32", "-H", "32", "--steps", "4", "-s", "7")
SETTINGS = {"width": 32, "height": 32, "steps": 4, "seed": 7}


def made(impasto, *words):
    """The first picture's path, pixels and fields, and the notes."""
    result = impasto.json(*words, *CPU)
    with Image.open(path := result["images"][0]) as image:
        return (
            path,
            np.asarray(image),
            parse_parameters(image.info.get("parameters", ""))[2],
            "\n".join(result["notes"]),
        )


def test_controls_take_their_flags_in_order_and_are_repeated(impasto, tiny, tmp_path):
    second = shutil.copy(controlnet_file("sd15", 1), tmp_path / "глубина, v1.1 [fp16].safetensors")
    for seed, name in enumerate(("a b.png", "線.jpg")):
        blots(32, 32, seed).save(name)
    files = ("-m", tiny, "--control", controlnet_file("sd15"), "a b.png", "--control", second, "線.jpg")
    flags = shlex.split(
        "--control-weight 0.5 --control-weight 1.5 --control-end 0.75 --control-start 0 --control-start 0.25 "
        "--control-preprocessor canny:20:60 --control-preprocessor none"
    )
    path, pixels, fields, _ = made(impasto, "generate", "a fox", *files, *flags, *QUICK)
    controls = [
        Control(controlnet_file("sd15"), "a b.png", weight=0.5, end=0.75, preprocessor="canny:20:60"),
        Control(second, "線.jpg", weight=1.5, start=0.25, end=0.75),
    ]
    assert np.array_equal(pixels, load(tiny, "cpu").generate("a fox", control=controls, **SETTINGS).images[0])
    digest = hashlib.sha256(second.read_bytes()[0x100000:0x110000]).hexdigest()[:8]
    assert parse_fields(fields["ControlNet 1"])["Model"] == f"глубина v1.1 [fp16] [{digest}]"

    _, again, _, notes = made(impasto, "generate", "--from", path, *files)
    assert np.array_equal(again, pixels) and "ControlNet" not in notes and "Not repeated" not in notes
    _, _, fields, notes = made(
        impasto, "generate", "--from", path, *files[:5], "--control-weight", "2", "--allow-missing"
    )
    assert "Weight: 2.0" in fields["ControlNet 0"] and "Guidance End: 0.75" in fields["ControlNet 0"]
    assert (
        f"ControlNet глубина v1.1 [fp16] [{digest}], which was not found. Pass it and its picture with --control."
        in notes
    )


def test_what_a1111_recorded_of_a_controlnet_is_used_or_named(impasto, tiny):
    unit = "Module: depth_midas, Model: depth [cfd03158], Weight: 0.6, Guidance End: x, Control Mode: Balanced"
    (text := PngInfo()).add_text("parameters", f'a fox\nSteps: 2, Seed: 1, Size: 32x32, ControlNet 1: "{unit}"')
    blots(32, 32).save("old.png", pnginfo=text)
    words = ("generate", "--from", "old.png", "-m", tiny, "--control", controlnet_file("sd15"), "old.png")
    _, _, fields, notes = made(impasto, *words)
    assert "Weight: 0.6" in fields["ControlNet 0"]
    assert "Not repeated: ControlNet 1 Module: depth_midas." in notes
    assert "made with the ControlNet depth [cfd03158], not control-sd15-0 [" in notes


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--control-weight 1", 1, "without a ControlNet"),
        ("--control a b --control-end 1 --control-end 1", 1, "given 2 times and --control 1"),
        ("--control a", 1, "takes two values"),
        ("--control a --control-weight 1", 2, "takes two values"),
        ("--control=a.pth b.png", 1, "no file or folder a.pth"),
        ("--lora absent.safetensors:0.5", 1, "There is no LoRA file absent.safetensors."),
        ("--lora a --lora a:2", 1, "names a twice"),
        ("--type F16", 1, "Unknown type 'f16'. Choose from: q8_0, q5_0, q5_1, q4_0, q4_1, or pass it to --precision"),
        ("--control", 2, "--control"),
        ("--lora-dir absent", 1, "There is no folder absent"),
        ("--type q3_k", 1, "Unknown type 'q3_k'"),
        ("--taesd absent.pth", 1, "no file or folder absent.pth"),
        ("--hires-scale 2 --hires-upscaler esrgan", 1, "or name an ESRGAN file"),
    ],
)
def test_bad_values_are_named(impasto, flags, status, message):
    assert message in impasto.refused("generate", "a fox", *CPU, *flags.split(), status=status)


def test_loras_embeddings_and_type_are_recorded_and_repeated(impasto, tiny, tmp_path):
    architecture = open_checkpoint(tiny).architecture
    data = write_lora(tmp_path / "my loras" / "ink" / "墨 1.5.safetensors", architecture).read_bytes()
    embedding = write_embedding(tmp_path / "my loras" / "Bad-Hands.safetensors", architecture)
    files = ("-m", tiny, "--lora-dir", "my loras", "--embedding-dir", "my loras")
    words = ("generate", "a fox <lora:墨 1.5:0.6>", "-n", "bad-hands", *QUICK)
    path, pixels, fields, notes = made(impasto, *words, *files, "--type", "q4_0")
    digest = hashlib.sha256(data[8 + int.from_bytes(data[:8], "little") :]).hexdigest()
    assert fields["Lora hashes"] == f"墨 1.5: {digest[:12]}"
    assert "quantised to q4_0, which changes the picture" in notes
    assert fields["TI hashes"] == f"Bad-Hands: {hashlib.sha256(embedding.read_bytes()).hexdigest()[:12]}"
    assert not np.array_equal(made(impasto, *words, *files)[1], pixels)

    def repeated(*flags):
        _, again, _, notes = made(impasto, "generate", "--from", path, *flags)
        return np.array_equal(again, pixels), [note for note in notes.splitlines() if "made with" in note]

    assert repeated(*files) == repeated(*files, "--lora", "my loras/ink/墨 1.5.safetensors:0.6") == (True, [])
    same, [note] = repeated(*files[:4], "--allow-missing")
    assert not same and "the embedding Bad-Hands" in note and "--embedding-dir" in note
    assert note in impasto.refused("generate", "--from", path, *files[:4])
    write_lora(tmp_path / "my loras" / "墨 1.5.safetensors", architecture, seed=1)
    same, [note] = repeated(*files)
    assert not same and f"the LoRA 墨 1.5 [{digest[:12]}], and the file of that name is another" in note


@pytest.mark.parametrize(("tag", "message"), [("sofft", "Did you mean 'soft'"), ("soft:x", "'x'"), ("xl", "for SDXL")])
def test_a_list_with_a_bad_lora_makes_no_picture(impasto, tiny, tag, message):
    for name, model in (("soft", tiny), ("xl", tiny_file("sdxl"))):
        write_lora(f"{name}.safetensors", open_checkpoint(model).architecture, rank=1)
    Path("list.txt").write_text(f"a fox <lora:soft>\na cat <lora:{tag}>")
    assert message in impasto.refused("generate", "--prompts", "list.txt", "-m", tiny, "--lora-dir", ".", *CPU, *QUICK)


def test_a_refiner_an_upscaler_and_taesd_are_asked_for_again(impasto):
    model = ("-m", tiny_file("sdxl"))
    files = ("--refiner", tiny_file("sdxl-refiner"), "--taesd", taesd_file(), "--hires-upscaler", upscaler_file())
    flags = ("--refiner-switch", "0.5", "--hires-scale", "1.5")
    path, pixels, fields, _ = made(impasto, "generate", "a fox", *model, *files, *flags, *QUICK)
    assert (pixels.shape, fields["Hires upscaler"]) == ((48, 48, 3), upscaler_file().stem)
    _, again, _, notes = made(impasto, "generate", "--from", path, *model, *files)
    assert np.array_equal(again, pixels) and "Not repeated" not in notes
    message = impasto.refused("generate", "--from", path, *model)
    assert all(f"with {flag}," in message for flag in ("--refiner", "--taesd", "--hires-upscaler"))


def test_upscale(impasto):
    (text := PngInfo()).add_text("parameters", "a fox\nSteps: 2, Seed: 1, Size: 8x8")
    blots(20, 12).save("a.b [1].png", pnginfo=text)
    blots(9, 9).save("c.jpg")
    paths = impasto("upscale", "a.b [1].png", "c.jpg", "-m", upscaler_file(), "-o", "out", *CPU).out.splitlines()
    assert [path[4:] for path in paths] == ["a.b [1]-upscaled.png", "c-upscaled.png"]
    with Image.open(paths[0]) as image, Upscaler.load(upscaler_file(), device="cpu", precision="f32") as network:
        assert np.array_equal(image, network.upscale("a.b [1].png"))
        assert image.info["parameters"].startswith("a fox\n") and "upscale by: 4" in image.info["postprocessing"]
    assert made(impasto, "upscale", "c.jpg", "-m", upscaler_file(), "--scale", "2")[1].shape == (18, 18, 3)
    assert "TAESD" in impasto.refused("upscale", "c.jpg", "-m", taesd_file(), *CPU)


def test_memory_counts_every_network_of_the_job(impasto):
    blots(32, 32).save("hint.png")
    words = ("memory", "-m", tiny_file("sdxl"), "-W", "32", "-H", "32", "--hires-scale", "2", *CPU)
    files = ("--refiner", tiny_file("sdxl-refiner"), "--taesd", taesd_file(), "--hires-upscaler", upscaler_file())
    plain, full = impasto.json(*words), impasto.json(*words, *files, "--control", controlnet_file("sdxl"), "hint.png")
    extra_networks = {"controlnet_1", "refiner_unet", "refiner_text_encoder", "taesd", "upscaler"}
    assert full["networks"].keys() - plain["networks"].keys() == extra_networks
    assert full["weights_bytes"] == sum(each["weights_bytes"] for each in full["networks"].values())
    assert full["networks"]["unet"]["compute_bytes"] > plain["networks"]["unet"]["compute_bytes"]
    assert impasto.json(*words, "--type", "q8_0")["weights_bytes"] < plain["weights_bytes"]
