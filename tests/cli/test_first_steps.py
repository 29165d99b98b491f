"""What people type before they have read the manual, and in shells that expand nothing."""

import re
import shutil
from pathlib import Path

import pytest
import typer
from PIL import Image

from impasto.cli.app import app
from impasto.cli.options import matching_files
from impasto.sampling.schedules import SCHEDULES

ROOT = Path(__file__).parents[2]
SMALL = ("-W", 32, "-H", 32, "--device", "cpu", "-t", 1)


@pytest.mark.parametrize(
    ("command", "usage"),
    [("generate", "[PROMPT]"), ("upscale", "IMAGE..."), ("build", "[MODEL]..."), ("engines pin", "NAME")],
)
def test_help_spells_arguments_plainly(impasto, command, usage):
    text = impasto(*command.split(), "--help").out
    assert text.startswith(f"Usage: impasto {command} [OPTIONS] {usage}\n")
    assert re.search(rf"Arguments:\n  {usage.strip('[].')}  \w", text) and "--json" in text.partition("Options:")[2]


def test_help_offers_every_schedule(impasto):
    offered = impasto("generate", "--help").out.partition("--scheduler NAME")[2].partition(".")[0]
    assert set(re.findall(r"\w+", offered)) - {"or"} == set(SCHEDULES)


def test_every_flag_is_in_the_manual():
    def flags(command):
        yield from (each.opts for each in command.params if each.param_type_name == "option")
        for child in getattr(command, "commands", {}).values():
            yield from flags(child)

    manual = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    spelled = set(re.findall(r"(?<![\w-])--?\w[\w-]*", manual))
    assert {name for names in flags(typer.main.get_command(app)) for name in names} - spelled == set()


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("generate --prompt fox", 2, "The prompt needs no flag"),
        ("generate -p fox", 2, "The prompt needs no flag"),
        ("memory model.safetensors", 2, "Name a model with -m"),
        ("generate fox --hires-strength 0.5", 1, "--hires-strength was given without a hires scale"),
        ("generate fox --hires-upscaler lanczos", 1, "--hires-upscaler was given without a hires scale"),
        ("generate fox -m https://localhost/model.safetensors", 1, "is a web address"),
        ("generate fox -o sd1.5", 1, "a folder with a / at its end"),
    ],
)
def test_a_mistake_is_named(impasto, words, status, message):
    assert message in impasto.refused(*words.split(), status=status)
    assert not list(Path().iterdir())


def test_names_are_read_in_any_case(impasto):
    names = ("--device", "CPU", "--precision", "FP16", "--conv", "Direct", "--rng", "CPU", "--prediction", "V")
    made = impasto.json("generate", "fox", "--negative-prompt", "blur", "--steps", 1, *SMALL, *names)
    with Image.open(made["images"][0]) as image:
        assert "Negative prompt: blur\n" in image.info["parameters"] and "RNG: CPU" in image.info["parameters"]
    assert (made["device"], made["precision"]) == ("cpu", "f16")
    assert "--conv direct" in impasto.json("explain", *SMALL, *names[:6])["passes"][0]["build_command"]


def test_a_named_engine_that_was_built_for_another_device_is_said_to_be(impasto, home):
    shutil.copytree(ROOT / "tests" / "samples" / "engines" / "v1-demo", home / "engines")
    message = impasto.refused("explain", "--engine", "kept", *SMALL, "--precision", "f16")
    assert "No engine named 'kept'" in message and "kept: built for f32 on" in message


def test_a_tilde_is_the_home_folder(impasto, tmp_path, monkeypatch):
    (home := tmp_path / "user").mkdir()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    assert impasto.json("memory", "--plot", "~/plan.png", *SMALL)["plot"] == str(home / "plan.png")
    for sample in ("engines/model.json", "parameters-0.1.0.png"):
        shutil.copy(ROOT / "tests" / "samples" / sample, home)
    assert impasto.json("engines", "import", "~/model.json")["commands"]
    assert impasto.json("generate", "--from", "~/parameters-0.1.0.png", "--steps", 1, *SMALL, "-o", "~")["images"]
    assert not Path("~").exists()


def test_wildcards_are_expanded_and_brackets_are_not(impasto):
    Path("[x] set").mkdir()
    for name in ("b.png", "a.png", "c.jpg", "[x] set/d.png"):
        Path(name).touch()
    found = matching_files(["*.png", "[x] set/?.png", "[c].jpg", "*.gif", "sd15"])
    assert found == ["a.png", "b.png", str(Path("[x] set/d.png")), "[c].jpg", "*.gif", "sd15"]


def test_upscale_checks_every_picture_before_the_first(impasto):
    Image.new("RGB", (8, 8)).save("a.png")
    assert "absent.png" in impasto.refused("upscale", "a.png", "absent.png", "-m", "never-opened.pth")
