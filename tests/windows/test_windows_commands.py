"""Whole commands on Windows: long paths, names outside the code page, and the console's keys."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from impasto._shell import command_line, words_of
from impasto.checkpoints.loading import DEMO_FOLDER

pytestmark = pytest.mark.skipif(os.name != "nt", reason="needs Windows or Wine")

CPU = ("--device", "cpu", "-t", "1")
SMALL = (*CPU, "-W", "64", "-H", "64", "--steps", "1", "-s", "1")
NAME = "Zoë's 模型 (2) & 🎨"

# The command line under the default limit on paths, which Wine lacks and an administrator may have lifted.
LIMITED = r"""
import os, sys
def limit(event, arguments):
    if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.listdir", "os.scandir"):
        for path in (os.path.abspath(each) for each in arguments[:2] if isinstance(each, (str, os.PathLike))):
            if len(path) >= (248 if event == "os.mkdir" else 260) and not path.startswith("\\\\?\\"):
                raise FileNotFoundError(2, "The filename or extension is too long", path)
sys.addaudithook(limit)
from impasto.cli.main import main
sys.exit(main())
"""
# Runs in a console of its own, because the key reaches every process there.
PRESSING = """
import ctypes, json, signal, subprocess, sys
ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
for number in (signal.SIGINT, signal.SIGBREAK):
    signal.signal(number, lambda *_: None)
command = subprocess.Popen(sys.argv[2:], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
try:
    first = command.stdout.readline()
    if not ctypes.windll.kernel32.GenerateConsoleCtrlEvent(getattr(signal, sys.argv[1]), 0):
        sys.exit()
    rest, errors = command.communicate(timeout=120)
finally:
    command.kill()
print(json.dumps([command.returncode, (first + rest).split(), errors]))
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("PYTHONUTF8", "PYTHONIOENCODING"):
        monkeypatch.delenv(name, raising=False)


def impasto(*words):
    done = subprocess.run([sys.executable, "-c", LIMITED, *map(str, words)], capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def pixels_drawn(*words):
    (picture,) = json.loads(impasto("generate", *words, *SMALL, "--json"))["images"]
    with Image.open(picture) as image:
        return image.tobytes()


def folder_of_length(length):
    path = Path.cwd() / "deep"
    while len(str(path)) < length - 60:
        path /= "d" * 50
    return path / ("d" * (length - len(str(path)) - 1))


@pytest.mark.parametrize("length", [199, 300])
def test_models_pictures_and_engines_may_lie_deep(length, monkeypatch):
    deep, prompt = folder_of_length(length), "a red circle and a blue square on a white background"
    shutil.copytree(DEMO_FOLDER, f"\\\\?\\{deep}")
    monkeypatch.setenv("IMPASTO_HOME", str(deep))
    assert pixels_drawn(prompt, "-m", deep, "-o", deep) == pixels_drawn(prompt)
    impasto("build", "--profile", "name=deep,size=64", *CPU)
    assert b"deep" in impasto("engines", "list")


def test_names_and_prompts_may_lie_outside_the_code_page(monkeypatch):
    monkeypatch.setenv("IMPASTO_HOME", str(Path(NAME).absolute()))
    impasto("convert", "-o", model := Path(NAME, f"{NAME}.safetensors"))
    Path(prompts := f"{NAME}.txt").write_text("a red circle, 猫\n", "utf-16")  # as PowerShell's > writes it
    assert pixels_drawn("--prompts", prompts, "-m", model, "-o", NAME) == pixels_drawn("a red circle, 猫", "-m", model)
    for words in (("inspect", model), ("doctor",)):
        assert rb"\u6a21" in impasto(*words)


@pytest.mark.parametrize("word", [f"C:\\{NAME}\\a.safetensors", "C:\\my models\\", "name=a,size=64"])
def test_a_printed_command_gives_its_words_back(word):
    line = command_line([sys.executable, "-c", "import sys; print(ascii(sys.argv[1:]))", word, "last"])
    assert subprocess.check_output(line, text=True).strip() == ascii([word, "last"])
    assert words_of(line)[-2:] == [word, "last"]


@pytest.mark.parametrize("key", ["CTRL_C_EVENT", "CTRL_BREAK_EVENT"])
def test_the_consoles_keys_stop_a_job_and_keep_its_finished_pictures(key):
    words = [sys.executable, "-c", PRESSING, key, sys.executable, "-m", "impasto", "generate", "a", "-b", "10000"]
    report = subprocess.check_output([*words, *SMALL], creationflags=subprocess.CREATE_NO_WINDOW)
    if not report and key == "CTRL_BREAK_EVENT":
        pytest.skip("Wine 8 cannot send Ctrl-Break")
    status, printed, errors = json.loads(report)
    assert status == 130 if key == "CTRL_C_EVENT" else status != 0
    assert errors.endswith("Stopped.\n") and "Traceback" not in errors
    saved = {path.name for path in Path().iterdir()}
    assert printed[0] == "a-1.png" and set(printed) <= saved == {f"a-{seed + 1}.png" for seed in range(len(saved))}
    for name in saved:
        with Image.open(name) as image:
            image.load()
