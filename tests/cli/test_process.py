"""What only a whole process shows: its imports, its exit, signals, and a terminal."""

import errno
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from PIL import Image
from support import internals

from impasto import __version__
from impasto.cli.app import app
from impasto.engines.presets import PRESETS
from impasto.engines.store import EngineStore

COMMAND = (sys.executable, "-m", "impasto")
CPU = ("--device", "cpu", "-t", "1")
SMALL = (*CPU, "-W", "64", "-H", "64")
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and devices")
pytestmark = pytest.mark.usefixtures("impasto")


def run(*words, **options):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([*COMMAND, *words], text=True, timeout=120, **streams)


def imported_by(*commands):
    script = (
        "import json, sys; from impasto.cli.main import main\n"
        "assert not any(main(words) for words in json.loads(sys.argv[1]))\n"
        "print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, json.dumps(commands)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def test_help_imports_nothing_heavy():
    names = [command.callback.__name__ for command in app.registered_commands]
    found = imported_by([], ["--version"], ["engines"], ["engines", "pin", "-h"], *([name, "--help"] for name in names))
    assert "typer" in found and not found & {"numpy", "PIL", "rich", "torch"}


def test_no_command_imports_torch_on_the_cpu():
    found = imported_by(
        ["build", "--profile", "size=64", *CPU],
        ["generate", "a", "--steps", "1", "--hires-scale", "1.5", *SMALL],
        ["explain", *SMALL],
        ["memory", "--plot", "plan.png", *SMALL],
        ["bench", "--network", "vae", *SMALL],
        ["engines", "pin", "64x64"],
        ["engines", "list"],
        ["inspect"],
    )
    assert "numpy" in found and not found & {"torch", "diffusers", "transformers", "triton"}


@pytest.mark.skipif(internals.has_nvidia_driver(), reason="needs a machine without NVIDIA's driver")
def test_the_default_device_imports_no_torch_where_there_is_no_driver():
    assert "torch" not in imported_by(["explain"])


@pytest.mark.gpu
def test_the_default_device_is_the_card(impasto):
    assert impasto.json("explain")["device"].startswith("cuda")


def test_version_and_help(impasto):
    assert impasto("--version").out == f"impasto {__version__}\n"
    assert "generate" in impasto().out
    offered = impasto("build", "--help").out.partition("--preset NAME")[2].partition(".")[0]
    assert re.split(r",|or", "".join(offered.split())) == [*PRESETS]


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("generate", "PROMPT"),
        ("generate a red circle", "Put the prompt in quotes"),
        ("generate a --stepz 3", "--steps"),
        ("generate a --steps many", "valid integer"),
        ("generate a -W", "-W"),
        ("generat", "generat"),
        ("engines pin", "impasto engines pin --help"),
    ],
)
def test_misuse_is_one_line(impasto, words, says):
    message = impasto.refused(*words.split(), status=2)
    assert says in message and message.count("\n") == 1


@pytest.mark.parametrize(
    ("error", "says"),
    [
        (OSError(errno.EIO, "Input/output error", "/mnt/store"), "Error: /mnt/store: Input/output error."),
        (MemoryError(), "Error: Out of memory."),
        (KeyError("oops"), "Error: Unexpected KeyError: 'oops'"),
    ],
)
def test_any_other_error_is_short_too(impasto, monkeypatch, error, says):
    def fail(self):
        raise error

    monkeypatch.setattr(EngineStore, "scan", fail)
    done = impasto.run("engines", "list")
    assert done.status == 1 and done.err.startswith(says) and done.err.count("\n") <= 2


def test_a_failing_process_prints_no_traceback():
    Path("bad.safetensors").write_bytes(b"<html>")
    for words, status in ((("generate", "a", "-m", "bad.safetensors"), 1), (("--bogus",), 2)):
        done = run(*words)
        assert (done.returncode, done.stdout) == (status, "")
        assert done.stderr.startswith("Error: ") and done.stderr.count("\n") == 1


@posix
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_stdout_is_one_line():
    with Path("/dev/full").open("w") as full:
        done = run("engines", "list", "--json", stdout=full)
    assert (done.returncode, done.stderr) == (1, "Error: Cannot read or write: No space left on device.\n")


@posix
def test_a_reader_that_has_left_is_no_news():
    reading, writing = os.pipe()
    os.close(reading)
    done = run("engines", "list", "--json", stdout=writing)
    os.close(writing)
    assert (done.returncode, done.stderr) == (1, "")


def test_a_name_that_the_terminal_cannot_spell():
    done = run("generate", "\u732b", "-s", "1", "--steps", "1", *SMALL, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stdout) == (0, "\\u732b-1.png\n")
    assert Path("\u732b-1.png").exists()


@posix
def test_ctrl_c_keeps_the_finished_pictures():
    with subprocess.Popen(
        [*COMMAND, "generate", "a", "-b", "10000", "-s", "0", "--steps", "4", *SMALL],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            first = process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
            printed, errors = (first + process.stdout.read()).split(), process.stderr.read()
        finally:
            process.kill()
    assert errors.endswith("Stopped.\n") and "Traceback" not in errors
    saved = {path.name for path in Path().iterdir()}
    assert printed[0] == "a-0.png" and set(printed) <= saved == {f"a-{seed}.png" for seed in range(len(saved))}
    for name in saved:
        with Image.open(name) as image:
            image.load()


@posix
def test_a_terminal_gets_a_bar_and_its_cursor_back_while_stdout_stays_clean():
    screen, terminal = os.openpty()
    words = [*COMMAND, "generate", "a", "--steps", "3", "--json", *SMALL]
    shown = b""
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(terminal)
        with suppress(OSError):  # how Linux says that the other end has closed
            while data := os.read(screen, 4096):
                shown += data
        assert len(json.load(process.stdout)["images"]) == 1
    os.close(screen)
    assert b"0:00:0" in shown and b"Sampling 64x64: " not in shown
    assert 0 <= shown.rfind(b"\x1b[?25l") < shown.rfind(b"\x1b[?25h")
