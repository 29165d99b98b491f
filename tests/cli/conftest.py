import json
from functools import cache
from typing import NamedTuple

import pytest
from typer.main import get_command

from impasto.cli.main import main

_built_once = cache(get_command)  # typer builds all the commands again for each call


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Shell:
    """Runs commands in this process, in an empty folder."""

    def __init__(self, capsys):
        self._capsys = capsys

    def run(self, *words):
        self._capsys.readouterr()
        return Outcome(main([str(word) for word in words]), *self._capsys.readouterr())

    def __call__(self, *words):
        outcome = self.run(*words)
        assert outcome.status == 0, outcome.err
        return outcome

    def json(self, *words):
        return self(*words, "--json").json

    def refused(self, *words, status=1):
        """The message, having checked that it is short, deliberate and the last word."""
        outcome = self.run(*words)
        assert (outcome.status, outcome.out) == (status, "")
        _, found, message = outcome.err.partition("Error: ")
        assert found and message.count("\n") <= 6 and "Unexpected" not in message, outcome.err
        return message


@pytest.fixture
def impasto(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("typer.main.get_command", _built_once)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    return Shell(capsys)


@pytest.fixture
def tiny():
    from support.checkpoints import tiny_file

    return tiny_file("sd15")


@pytest.fixture
def edited(tmp_path):
    """Writes the tiny checkpoint with its dict of tensors changed by a function."""
    from support.checkpoints import single_file_tensors, tiny_pipeline, write_tensors

    def write(name, change, metadata=None):
        path = tmp_path / f"{name}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        return write_tensors(path, change(single_file_tensors(tiny_pipeline("sd15"))), metadata)

    return write


@pytest.fixture
def lora(tmp_path):
    from support.checkpoints import write_layout

    key = "lora_unet_mid_block_attentions_0_proj_in"
    write_layout(
        path := tmp_path / "ink.safetensors", {f"{key}.lora_{way}.weight": ("F16", (4, 4)) for way in ("up", "down")}
    )
    return path
