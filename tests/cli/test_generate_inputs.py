"""`generate` with files as its input."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import impasto as api
from impasto.cli.prompt_list import read_prompts
from impasto.pipeline.batching import BatchPipeline

CPU = ("--device", "cpu", "-t", "1")
QUICK = (*CPU, "-W", "32", "-H", "32", "--steps", "2")
NOISE = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)


def read(path):
    with Image.open(path) as image:
        return np.asarray(image), image.info["parameters"]


def test_a_picture_and_its_strength_reach_the_job(impasto):
    Image.fromarray(NOISE).save("my photo.jpg")
    impasto("generate", "a", *CPU, "-i", "my photo.jpg", "--strength", "0.4", "--steps", "3", "-s", "1")
    with api.Pipeline.load(device="cpu", threads=1) as pipe:
        want = pipe.generate("a", image=Path("my photo.jpg"), strength=0.4, steps=3, seed=1)
    pixels, text = read("a-1.png")
    assert np.array_equal(pixels, want.images[0]) and pixels.shape == NOISE.shape
    assert "Denoising strength: 0.4," in text


def test_a_mask_keeps_what_is_black_and_blends_what_is_grey(impasto):
    Image.fromarray(NOISE).save("in.png")
    for level in (255, 128):
        Image.fromarray(np.tile(np.uint8([0, level]).repeat(24), (32, 1))).save("mask.png")
        impasto(
            "generate", "a", *CPU, "-i", "in.png", "--mask", "mask.png", "--steps", "2", "-s", "1", "-o", f"{level}.png"
        )
    (white, text), (grey, _) = read("255.png"), read("128.png")
    assert np.array_equal(white[:, :24], NOISE[:, :24]) and np.abs(white - NOISE.astype(int))[:, 24:].mean() > 20
    assert np.abs(grey - (white / 2 + NOISE / 2)).max() < 1.5
    assert "Mask blur: 0" in text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=repr)
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["plain", "marked"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_list_reads_the_same_however_it_was_saved(encoding, mark, newline, tmp_path):
    lines = ["a 红色 circle", "", "  \t", " #1 café \N{FOX FACE} ", "a (star:1.2)"]
    (path := tmp_path / "list.txt").write_bytes((mark + newline.join(lines)).encode(encoding))
    assert list(read_prompts(str(path)).values()) == ["a 红色 circle", "#1 café \N{FOX FACE}", "a (star:1.2)"]


@pytest.mark.parametrize(
    ("encoding", "mark"), [("utf-8", ""), ("utf-8", "\ufeff"), ("utf-16-le", "\ufeff"), ("utf-16-be", "\ufeff")]
)
def test_short_prompts_in_any_script_read_exactly_as_notepad_saves_them(encoding, mark, tmp_path):
    for prompt in ("a", "é", "ÄÖ", "café", "猫", "一只猫", "кот", "고양이", "قطة", "\N{FOX FACE}", "a +AGE- b"):
        for ending in ("", "\r\n"):
            (path := tmp_path / "list.txt").write_bytes((mark + prompt + ending).encode(encoding))
            assert list(read_prompts(str(path)).values()) == [prompt]


def test_a_list_is_run_with_one_load(impasto, monkeypatch):
    loads, load = [], BatchPipeline.load
    monkeypatch.setattr(BatchPipeline, "load", lambda *given, **options: loads.append(1) or load(*given, **options))
    Path("list.txt").write_text("a star\n\na circle\n")
    found = impasto.json("generate", "--prompts", "list.txt", *QUICK, "-s", "4", "-b", "2")
    names = ["a-star-4.png", "a-star-5.png", "a-circle-4.png", "a-circle-5.png"]
    assert [Path(path).name for path in found["images"]] == names
    assert (found["seeds"], len(found["passes"]), loads) == ([4, 5, 4, 5], 2, [1])
    assert sum("demo model" in note for note in found["notes"]) == 1
    impasto("generate", "a circle", *QUICK, "-s", "5", "-o", "alone.png")
    np.testing.assert_equal(read("a-circle-5.png"), read("alone.png"))


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (b"\r\n \r\n", "has 0 prompts"),
        (b"a red circle, on white\0\nun caf\xc3\xa9 \n", "is not text"),
        (b"a\n" * 10_001, "has 10,001 prompts"),
        (b"a" * (17 << 20), "larger than 16 MiB"),
        ("café".encode("cp1252"), "Save it as UTF-8"),
        ("красная окружность".encode("utf-16-le"), "with a byte order mark. Save it as UTF-8"),
    ],
    ids=["empty", "stray zero", "long", "large", "cp1252", "unmarked utf-16"],
)
def test_a_bad_list_is_refused_before_the_model_is_opened(impasto, data, says):
    Path("list.txt").write_bytes(data)
    assert says in impasto.refused("generate", "--prompts", "list.txt", "-m", "absent.safetensors")


def test_a_list_is_checked_whole_and_its_comments_are_not_drawn(impasto):
    Path("list.txt").write_text("fine\n\n(a:5000)")
    assert "list.txt, line 3: The prompt has a weight" in impasto.refused("generate", "--prompts", "list.txt", *CPU)
    Path("list.txt").write_text("# foxes\na fox")
    found = impasto.json("generate", "--prompts", "list.txt", *QUICK)
    assert len(found["images"]) == 1 and any("only a comment" in note for note in found["notes"])


def test_a_released_picture_repeats_though_its_words_are_syntax_now(impasto):
    def repeated(path):
        return impasto.json("generate", "--from", path, *CPU)["images"][0]

    sample = Path(__file__).parents[1] / "samples" / "prompts-0.1.0.png"
    again = repeated(sample)
    assert np.abs(read(again)[0].astype(int) - read(sample)[0]).max() <= 1  # it was drawn by the reference back end
    np.testing.assert_equal(read(repeated(again)), read(again))

    impasto("generate", "a [red:blue:0.5] circle AND a {star|ring} # draft", *QUICK, "--steps", "4", "-o", "new.png")
    assert "Prompt syntax: 2" in read("new.png")[1]
    np.testing.assert_equal(read(repeated("new.png")), read("new.png"))


def test_inputs_that_are_missing_or_clash_are_named(impasto):
    Image.fromarray(NOISE).save("plain.png")
    assert "not both" in impasto.refused("generate", "a", "--prompts", "list.txt", status=2)
    assert "Cannot read the prompts in list.txt" in impasto.refused("generate", "--prompts", "list.txt")
    assert "plain.png holds no parameters" in impasto.refused("generate", "--from", "plain.png")


def repeat(impasto, *flags):
    """The new picture with its text, and the notes that only a repeat has."""
    found = impasto.json("generate", "--from", "first.png", *CPU, *flags)
    return read(found["images"][0]), [n for n in found["notes"] if "repeated" in n or " made " in n]


def test_a_picture_is_repeated_exactly_and_flags_win(impasto):
    flags = (
        "-n blur -W 40 -H 24 --steps 3 --cfg-scale 2.5 --sampler euler_a --scheduler exponential --rng cpu "
        "--clip-skip 2 --hires-scale 1.5 --hires-steps 2 --hires-strength 0.5 --hires-upscaler lanczos -o first.png"
    )
    impasto("generate", "a (star:1.2), 红色\nSteps: 9", *CPU, *flags.split())
    np.testing.assert_equal(repeat(impasto), (read("first.png"), []))
    (_, text), _ = repeat(impasto, "a fox", "-n", "", "--clip-skip", "1", "-W", "16", "--sampler", "DPM++ 2M Karras")
    assert text.startswith("a fox\nSteps: 3, Sampler: DPM++ 2M, Schedule type: Karras, CFG scale: 2.5,")
    assert "Size: 16x24" in text and "Clip skip" not in text and "Hires upscaler: Lanczos" in text


def test_a_repainted_picture_needs_its_inputs_again(impasto):
    Image.fromarray(NOISE).save("in.png")
    Image.fromarray(NOISE[..., 0]).save("mask.png")
    inputs = ("-i", "in.png", "--mask", "mask.png")
    impasto("generate", "a", *QUICK, *inputs, "--strength", "0.3", "-o", "first.png")
    np.testing.assert_equal(repeat(impasto, *inputs), (read("first.png"), []))
    message = impasto.refused("generate", "--from", "first.png")
    image, mask = repeat(impasto, "--allow-missing")[1]
    assert "with -i" in image and "with --mask" in mask and image in message and mask in message


def test_a_renamed_model_is_known_by_its_hash(impasto, tiny):
    impasto("generate", "a", *QUICK, "-m", tiny, "-o", "first.png")
    Path("renamed.safetensors").write_bytes(Path(tiny).read_bytes())
    assert repeat(impasto, "-m", "renamed.safetensors")[1] == []
