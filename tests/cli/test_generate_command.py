import errno
import os
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.pictures import describe

import impasto as api
from impasto.cli import outputs

CPU = ("--device", "cpu", "-t", "1")
QUICK = (*CPU, "-W", "64", "-H", "64", "--steps", "2")
VAE = "first_stage_model."


def files():
    return sorted(path.as_posix() for path in Path().rglob("*") if path.is_file() and path.suffix != ".safetensors")


def pixels(path):
    with Image.open(path) as image:
        return np.asarray(image)


def parameters(path):
    with Image.open(path) as image:
        return image.info["parameters"]


def test_the_first_command_draws_what_was_asked_and_says_that_the_model_is_a_toy(impasto):
    done = impasto("generate", "a red circle on a white background", "-s", "1", "--device", "cpu")
    assert done.out.splitlines() == files() == ["a-red-circle-on-a-white-background-1.png"]
    assert describe(pixels(files()[0])) == ("white", [("red", "circle")])
    assert "toy" in done.err and "-m" in done.err
    assert "Sampling 256x256: 20/20" in done.err
    assert done.err.count("Sampling") < 10 and "\x1b" not in done.err and "\r" not in done.err


def test_every_setting_reaches_the_picture(impasto, tiny):
    flags = (
        "-n blur -W 72 -H 56 --steps 3 --cfg-scale 2.5 -s 9 --sampler euler_a --scheduler karras --rng cpu "
        "--clip-skip 2 --hires-scale 1.5 --hires-steps 2 --hires-strength 0.5 --hires-upscaler lanczos "
        "--prediction v --precision f32 --conv im2col"
    )
    found = impasto.json("generate", "a fox", "-m", tiny, *CPU, *flags.split())
    with api.Pipeline.load(tiny, device="cpu", threads=1, prediction="v", precision="f32", conv="im2col") as pipe:
        want = pipe.generate(
            "a fox",
            **{"negative_prompt": "blur", "width": 72, "height": 56, "steps": 3, "cfg_scale": 2.5, "seed": 9},
            **{"sampler": "euler_a", "scheduler": "karras", "rng": "cpu", "clip_skip": 2},
            **{"hires_scale": 1.5, "hires_steps": 2, "hires_strength": 0.5, "hires_upscaler": "lanczos"},
        )
    (path,) = found["images"]
    assert np.array_equal(pixels(path), want.images[0])
    assert parameters(path) == want.parameters[0]
    assert [(p["width"], p["height"], p["engine"]) for p in found["passes"]] == [(72, 56, None), (104, 80, None)]
    assert all(p["seconds"] > 0 for p in found["passes"])


def test_a_distilled_model_keeps_its_own_defaults(impasto, edited):
    turbo = edited("sd_turbo", dict, {"modelspec.architecture": "stable-diffusion-turbo"})
    (path,) = impasto.json("generate", "a fox", "-m", turbo, *CPU, "-W", "64", "-H", "64")["images"]
    assert "Steps: 4," in parameters(path) and "CFG scale: 1," in parameters(path)


@pytest.mark.parametrize(("flags", "count"), [("--batch-size 2", 2), ("-b 3", 3), ("-b 3 --batch-size 2", 3)])
def test_the_count_defaults_to_the_batch_size(impasto, flags, count):
    found = impasto.json("generate", "a", *QUICK, "-s", "5", *flags.split())
    assert found["seeds"] == list(range(5, 5 + count))
    assert [Path(path).name for path in found["images"]] == files() == [f"a-{seed}.png" for seed in found["seeds"]]


def test_nothing_is_overwritten(impasto):
    first = impasto("generate", "a", *QUICK, "-b", "2", "-o", "out.png")
    assert first.out.split() == ["out.png", "out-1.png"] and "exists" not in first.err
    before = Path("out.png").read_bytes()
    second = impasto("generate", "b", *QUICK, "-o", "out.png")
    assert second.out.split() == ["out-2.png"]
    assert "out.png exists and is kept, so the picture is saved as out-2.png" in second.err
    assert Path("out.png").read_bytes() == before


@pytest.mark.parametrize("folder", ["new/deeper", "new.v1/", "old.v2"])
def test_the_output_may_be_a_folder(impasto, folder):
    Path("old.v2").mkdir()
    impasto("generate", "../(A: b)", *QUICK, "-s", "3", "-o", folder)
    assert files() == [f"{folder.rstrip('/')}/a-b-3.png"]


@pytest.mark.parametrize("prompt", ["", "???", "\N{FOX FACE}", "\U00020000" * 300])
def test_any_prompt_makes_a_usable_name(impasto, prompt):
    (path,) = impasto.json("generate", prompt, *QUICK, "--steps", "1")["images"]
    assert pixels(path).shape == (64, 64, 3) and Path(path).name[0].isalnum()


@pytest.mark.parametrize(
    ("output", "says"),
    [("out.jpg", "saved as PNG"), ("file.txt/out.png", "Cannot write"), ("x" * 300 + ".png", "Cannot write")],
    ids=["suffix", "below a file", "too long"],
)
def test_the_output_is_checked_before_the_model_is_opened(impasto, output, says):
    Path("file.txt").touch()
    assert says in impasto.refused("generate", "a", "-m", "absent.safetensors", "-o", output)


def test_a_picture_is_saved_while_the_next_is_made(impasto, monkeypatch):
    second_is_finished = threading.Event()
    save, handle = outputs.save_png, outputs.Outputs.__call__

    def slow_save(*arguments):
        assert second_is_finished.wait(60)
        return save(*arguments)

    def watch(self, event):
        if isinstance(event, api.Picture) and event.seed == 2:
            second_is_finished.set()
        handle(self, event)

    monkeypatch.setattr(outputs, "save_png", slow_save)
    monkeypatch.setattr(outputs.Outputs, "__call__", watch)
    assert impasto("generate", "a", *QUICK, "-s", "1", "-b", "2").out.split() == ["a-1.png", "a-2.png"]


def test_saved_pictures_do_not_stay_in_memory(impasto, monkeypatch):
    save, seen, alive = outputs.save_png, [], []

    def counting_save(image, *arguments):
        alive.append(sum(earlier() is not None for earlier in seen))
        seen.append(weakref.ref(image))
        return save(image, *arguments)

    monkeypatch.setattr(outputs, "save_png", counting_save)
    impasto("generate", "a", *QUICK, "--steps", "1", "-b", "6")
    assert len(alive) == 6 and max(alive) <= 1


def test_ctrl_c_waits_for_the_picture_that_is_being_written(impasto, monkeypatch):
    interrupted, steps = threading.Event(), []
    save, show = outputs.save_png, outputs.Display.__call__

    def slow_save(*arguments):
        assert interrupted.wait(60)
        return save(*arguments)

    def interrupt_the_second_picture(self, event):
        if isinstance(event, api.Progress) and event.task.startswith("Sampling"):
            steps.append(event.done)
            if event.done == 3:
                interrupted.set()
                raise KeyboardInterrupt
        show(self, event)

    monkeypatch.setattr(outputs, "save_png", slow_save)
    monkeypatch.setattr(outputs.Display, "__call__", interrupt_the_second_picture)
    done = impasto.run("generate", "a", *QUICK, "-s", "1", "-b", "3")
    assert (done.status, done.out.split(), files(), steps[-1]) == (130, ["a-1.png"], ["a-1.png"], 3)


def test_a_disk_that_fills_up_keeps_what_was_saved(impasto, monkeypatch):
    fsync = os.fsync

    def one_picture_fits(descriptor):
        if Path("a-1.png").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", one_picture_fits)
    done = impasto.run("generate", "a", *QUICK, "-s", "1", "-b", "3")
    assert (done.status, done.out.split(), files()) == (1, ["a-1.png"], ["a-1.png"])
    assert done.err.splitlines()[-1].startswith("Error: Cannot write a-2.png: No space left")


def test_a_truncated_file(impasto, tiny):
    Path("cut.safetensors").write_bytes(tiny.read_bytes()[:-1000])
    message = impasto.refused("generate", "a", "-m", "cut.safetensors", *QUICK)
    assert "cut.safetensors" in message and "again" in message


def test_a_lora_as_the_model(impasto, lora):
    assert "is a LoRA" in impasto.refused("generate", "a", "-m", lora, *QUICK)


def test_a_missing_vae(impasto, edited):
    model = edited("bare", lambda tensors: {k: t for k, t in tensors.items() if not k.startswith(VAE)})
    assert "--vae" in impasto.refused("generate", "a", "-m", model, *QUICK)
    vae = edited("vae", lambda tensors: {k.removeprefix(VAE): t for k, t in tensors.items() if k.startswith(VAE)})
    assert impasto.json("generate", "a", "-m", model, "--vae", vae, *QUICK)["images"]


@pytest.mark.parametrize(
    ("key", "stage"), [("model.diffusion_model.out.2.bias", "UNet"), (f"{VAE}decoder.conv_out.bias", "VAE")]
)
def test_nan_is_an_error_and_no_picture(impasto, edited, key, stage):
    model = edited("nan", lambda tensors: tensors | {key: tensors[key] * float("nan")})
    assert f"The {stage} produced NaN" in impasto.refused("generate", "a", "-m", model, *QUICK)
    assert files() == []


def test_too_little_memory_names_an_amount_that_works(impasto):
    message = impasto.refused("generate", "a", *QUICK, "--max-memory", "10MiB")
    enough = message.partition("Pass --max-memory ")[2].split()[0]
    assert "It now takes" in impasto("generate", "a", *QUICK, "--max-memory", enough).err


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("-W 513", "Use 512 or 520"),
        ("--steps 0", "steps must be"),
        ("--cfg-scale nan", "cfg scale must be"),
        ("--sampler eulr", "euler"),
        ("--device tpu", "Unknown device"),
        ("--precision f8", "Unknown precision"),
        ("--conv fft", "Unknown convolution"),
        ("-t 0", "0 threads"),
        ("--max-memory lots", "3GiB"),
        ("--engine absent", "No engine named 'absent'"),
        ("-m sd15", "has no weights"),
        ("-m absent.safetensors", "no file or folder"),
    ],
)
def test_bad_values_are_named(impasto, flags, says):
    assert says in impasto.refused("generate", "a", *QUICK, *flags.split())
    assert files() == []
