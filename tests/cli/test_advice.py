"""What messages suggest works as given. tests/server/test_client_text.py has the same for the server's clients."""

import ast
import re
from functools import cache
from pathlib import Path

import pytest
import typer
from PIL import Image
from support.serving import QUICK

import impasto as package
from impasto._advice import flags_in, usable_advice
from impasto._shell import words_of
from impasto.checkpoints.loading import DEMO_FOLDER
from impasto.cli.app import app, flags_by_command

ROOT = Path(package.__file__).parent
CPU = ("--device", "cpu", "-t", 1)
OTHER_PROGRAMS = ("hosts/", "backends/cuda/nvrtc", "backends/opencl/context")  # these name flags of theirs


@cache
def texts():
    """Every string of the package that is not a docstring, with its place. What is filled in later reads as 1."""
    found = []
    for path in sorted(ROOT.rglob("*.py")):
        if path.name == "_advice.py":  # its strings are patterns
            continue
        tree = ast.parse(path.read_text(encoding="utf-8"))
        nodes = list(ast.walk(tree))
        constants = {
            node.targets[0].id: node.value.value
            for node in tree.body
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
            if isinstance(node.targets[0], ast.Name)
        }
        skipped = {node.value for node in nodes if isinstance(node, ast.Expr)}
        skipped |= {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
        for node in nodes:
            if isinstance(node, ast.JoinedStr | ast.Constant) and node not in skipped:
                parts = [part.value for part in getattr(node, "values", [node])]
                text = "".join(p if isinstance(p, str) else str(constants.get(getattr(p, "id", 0), 1)) for p in parts)
                found.append((f"{path.relative_to(ROOT).as_posix()}:{node.lineno}", text))
    return found


def parse(words):
    """Parse a command as the command line does, without running it. A bare name only mentions a command."""
    command = typer.main.get_command(app)
    while words and hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    if words:
        command.make_context("impasto", words)


def test_every_flag_that_is_named_exists():
    known = set().union(*flags_by_command().values())
    named = [
        (place, flag)
        for place, text in texts()
        if " " in text and not place.startswith(OTHER_PROGRAMS)
        for flag in flags_in(text)
        if not flag.endswith("1") and flag not in ("-C", "-U")  # pip's
    ]
    assert len(named) > 100
    assert [(place, flag) for place, flag in named if flag not in known] == []


def test_every_command_that_is_named_parses():
    pattern = r"`impasto ([^`]+)`|: impasto (\w.*?)\.?$"
    commands = {"".join(found) for _, text in texts() for found in re.findall(pattern, text)}
    assert len(commands) > 8
    for command in commands:
        parse(words_of(command))
    with pytest.raises(Exception, match="No such option"):
        parse(["build", "--max-memory", "1GiB"])


@pytest.mark.parametrize(
    ("message", "left"),
    [
        ("No room. Pass --gone 2, or choose less.", "No room. Choose less."),
        ("No room. Choose less, or pass --gone. Or pass --here.", "No room. Choose less. Or pass --here."),
        ("--gone is 1.5. Raise --gone.", "--gone is 1.5."),
        ("No room:\n  a  1\nPass --gone.\nAsk for less.", "No room:\n  a  1\nAsk for less."),
        ("Lost. Run `pip install --gone`.\nTo tune for it: impasto build --gone", None),
    ],
)
def test_only_the_advice_that_cannot_be_followed_is_dropped(message, left):
    assert usable_advice(message, lambda flag: flag == "--here") == (left or message)


@pytest.mark.parametrize("command", ["explain", "build", "memory"])
def test_a_command_suggests_only_its_own_flags(impasto, command):
    told = impasto.run(command, "-m", DEMO_FOLDER / "vae" / "diffusion_pytorch_model.safetensors", *CPU).err
    assert "is a VAE" in told and "-m" in flags_in(told)
    assert set(flags_in(told)) <= flags_by_command()[(command,)]
    assert ("--vae" in told) == (command in ("explain", "memory"))


@pytest.mark.parametrize("size", [64, 2048])
def test_the_memory_that_is_needed_is_the_memory_to_pass(impasto, size):
    words = ("memory", "-m", "sd15", "-W", size, "-H", size, *CPU) if size > 64 else ("memory", *CPU)
    told = impasto.refused(*words, "--max-memory", "1MiB")
    need, flag = re.search(r"(?s)needs at least ([\d.]+ \w+).*Pass --max-memory (\S+)", told).groups()
    assert flag == need.replace(" ", "")
    assert re.search(r"Total +([\d.]+ \w+)", impasto(*words, "--max-memory", flag).out)[1] == need


def test_a_picture_is_inspected_and_never_taken_for_a_bad_download(impasto):
    impasto("generate", QUICK["prompt"], "-o", "my pick.png", "--steps", 1, "-s", 7, "-W", 64, "-H", 64, *CPU)
    found = impasto.json("inspect", "my pick.png")
    assert (found["kind"], found["metadata"]["Prompt"], found["metadata"]["Seed"]) == ("picture", QUICK["prompt"], "7")
    repeat = words_of(re.search("`impasto (.*)`", found["notes"][0])[1])
    impasto(*repeat, "-o", "again.png", *CPU)
    assert Image.open("again.png").tobytes() == Image.open("my pick.png").tobytes()

    Image.new("RGB", (8, 8)).save("photo.jpg")
    assert "records no settings" in impasto("inspect", "photo.jpg").err
    assert "is a picture, not a model. Name" in impasto.refused("explain", "-m", "photo.jpg")


@pytest.mark.parametrize(
    ("name", "start", "says"),
    [
        ("config.json", b'{"a": 1}', "text, not a model"),
        ("model.yaml", b"model:\n  target: ldm", "is not a model"),
        ("notes.txt", b"", "is not a model"),
        ("unet.onnx", b"\x08\x08\x12\x07pytorch", "an ONNX model"),
        ("model.7z", b"7z\xbc\xaf\x27\x1c", "Unpack it"),
    ],
)
def test_other_files_are_not_to_be_downloaded_again(impasto, name, start, says):
    Path(name).write_bytes(start)
    told = impasto.refused("inspect", name)
    assert says in told and "download" not in told.lower()
