"""Commands that are raced, stopped or killed while they write, as real processes."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

# The command line, but that it waits for a line of input when half of its first file is written.
PAUSING = """
import sys
from impasto.cli.main import main
from impasto.cli.progress import Display
from impasto.pipeline.events import Progress

def pause(display, event):
    if isinstance(event, Progress) and 2 * event.done >= event.total:
        Display.__call__ = lambda *_: None
        print("paused", flush=True)
        input()

Display.__call__ = pause
{setup}
sys.exit(main())
"""
CONVERT, EXPORT = ("convert", "-o", "out/model.safetensors"), ("export", "-o", "out", "--network", "text")
each_command = pytest.mark.parametrize("words", [CONVERT, EXPORT], ids=lambda words: words[0])
with_signals = pytest.mark.skipif(os.name == "nt", reason="Windows has only kills")


@pytest.fixture
def paused(impasto):
    with ExitStack() as stack:

        def start(*words, setup=""):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            command = [sys.executable, "-c", PAUSING.format(setup=setup), *words]
            process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            stack.callback(process.kill)
            assert process.stdout.readline() == "paused\n", process.stderr.read()
            assert any(path.stat().st_size for path in Path("out").glob(".*/*"))
            return process

        yield start


def contents():
    return {path.name: path.is_file() and path.read_bytes() for path in Path("out").iterdir()}


def resume(process):
    errors = process.communicate("\n", timeout=60)[1]
    return process.returncode, errors


@pytest.mark.parametrize(
    ("words", "other"), [(CONVERT, ("--prediction", "v")), (EXPORT, ("--precision", "f16"))], ids=["convert", "export"]
)
@pytest.mark.full
def test_the_slower_of_two_commands_is_refused_and_the_other_file_kept(impasto, paused, words, other):
    slower = paused(*words)
    impasto(*words, *other)
    written = {name: data for name, data in contents().items() if data}
    status, errors = resume(slower)
    assert status == 1 and "Something else wrote" in errors
    assert contents() == written and len(written) == 1


def test_force_replaces_a_file_that_appeared_meanwhile(paused):
    process = paused(*CONVERT, "--force")
    Path("out/model.safetensors").write_bytes(b"other")
    assert resume(process)[0] == 0
    assert Path("out/model.safetensors").stat().st_size > 1 << 20


@with_signals
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_stopped_command_leaves_nothing(paused, name):
    process = paused(*CONVERT, setup=f"import signal; signal.signal(signal.{name}, signal.SIG_DFL)")
    for _ in range(2):  # as `timeout` does
        process.send_signal(signal.Signals[name])
    assert process.wait(60) == -signal.Signals[name]
    assert (contents(), process.stderr.read().strip()) == ({}, "Stopped.")


@with_signals
def test_a_command_under_nohup_carries_on(paused):
    process = paused(*CONVERT, setup="import signal; signal.signal(signal.SIGHUP, signal.SIG_IGN)")
    process.send_signal(signal.SIGHUP)
    assert (resume(process)[0], list(contents())) == (0, ["model.safetensors"])


@each_command
@pytest.mark.full
def test_what_a_kill_leaves_is_removed_before_room_is_counted(impasto, paused, monkeypatch, words):
    process = paused(*words)
    process.kill()
    process.wait()
    (leftover,) = Path("out").iterdir()
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=0 if leftover.exists() else 1 << 40))
    impasto(*words)
    assert not leftover.exists() and len(contents()) == 1


def test_an_export_keeps_a_data_file_that_belongs_to_no_export(impasto):
    Path("text_encoder.onnx.data").write_bytes(b"mine")
    assert "text_encoder.onnx.data exists" in impasto.refused("export", "-o", ".", "--network", "text")
    assert Path("text_encoder.onnx.data").read_bytes() == b"mine"
