import json
import shutil
import socket
import sys

import pytest
from support.serving import QUICK, connect, from_base64, metric, reply, send, serving, serving_command, until

from impasto.checkpoints.hashing import model_hash
from impasto.cli.main import main
from impasto.errors import RequestError
from impasto.server.http_errors import RefusedError
from impasto.server.model_index import ModelIndex


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--host", "0.0.0.0"], "--api-auth"),  # refused before anything is bound
        (["--api-auth", "ann:"], "USER:PASSWORD"),
        (["--allow-origin", "*"], "one site"),
        (["--models", "absent"], "absent. Give --models"),
        (["--models", "~nobody-has-this-name"], "no folder"),
        (["-m", __file__], "test_serve_command.py"),
        (["--device", "abacus"], "abacus"),
        (["--replicas", "2"], "--ray"),
        (["--outputs", __file__], "another folder with --outputs"),
        (["--ray", "--replicas", "3:1"], "1:4"),
    ],
)
def test_bad_flags_stop_the_start(flags, said, capsys):
    assert main(["serve", "--port", "0", *flags]) == 1
    assert said in capsys.readouterr().err


def test_a_port_in_use_is_explained(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--port", str(taken.getsockname()[1])]) == 1
    assert "another --host or --port" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_the_command_serves_saves_and_hands_over_its_pictures_on_ctrl_c(tmp_path):
    with serving_command("--device", "cpu", "-t", 1, "--outputs", tmp_path) as (url, process):
        assert url.startswith("http://127.0.0.1:")
        answer = reply(send(connect(url), QUICK | {"save_images": True}))[1]
        (saved,) = tmp_path.glob("*/*-7.png")
        assert from_base64(answer["images"][0]).fp.getvalue() == saved.read_bytes()
        assert metric(url, 'impasto_jobs_total{outcome="done"}') == 1
        long = send(connect(url), QUICK | {"n_iter": 200, "save_images": True, "seed": 100})
        until(lambda: list(tmp_path.glob("*/*-101.png")))
        waiting = send(connect(url), QUICK)
        until(lambda: metric(url, "impasto_jobs_waiting"))
    assert reply(waiting)[0] == 503
    assert json.loads(reply(long)[1]["info"])["all_seeds"][:1] == [100]
    assert process.returncode == 130


def test_folders_that_change_under_a_running_server(tmp_path, models):
    def draw(**more):
        return reply(send(connect(url), QUICK | {"prompt": "a <lora:ink:1>", "width": 32, "height": 32} | more))

    with serving(tmp_path) as (url, service):
        shutil.rmtree(service.store.folder, ignore_errors=True)
        status, refusal = draw()
        assert status == 422 and "<lora:ink:1>" in refusal["detail"]
        unsaved = draw(prompt="a", save_images=True, send_images=False)[1]
        assert "could not be saved" in unsaved["info"] and str(tmp_path) not in unsaved["info"]
        shutil.copytree(models / "Lora", tmp_path / "Lora")
        (patched,) = draw()[1]["images"]
        assert from_base64(patched).tobytes() != from_base64(unsaved["images"][0]).tobytes()
        assert "Lora hashes" in from_base64(patched).info["parameters"]


def test_checkpoints_go_by_a1111s_names(tmp_path):
    for name in ("a/base.safetensors", "b/base.safetensors", "v1.5.ckpt", "Lora/ink.safetensors"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    model_index = ModelIndex(tmp_path, "v1.5")
    assert [each.name for each in model_index.entries("checkpoint")] == ["a_base", "b_base", "v1.5"]
    assert model_index.first.title == "v1.5.ckpt"
    digest = model_hash(tmp_path / "b/base.safetensors")
    for name in ("b_base", "b\\base.safetensors", f"b/base.safetensors [{digest}]", digest):
        assert model_index.find("checkpoint", name).title == f"b/base.safetensors [{digest}]"
    with pytest.raises(RequestError, match="could be"):
        model_index.find("checkpoint", "base")
    shutil.copy(tmp_path / "v1.5.ckpt", tmp_path / "new.ckpt")
    assert model_index.find("checkpoint", "new").file == "new.ckpt"
    (tmp_path / "new.ckpt").rename(tmp_path / "a/new.ckpt")
    assert model_index.find("checkpoint", "new").file == "a/new.ckpt"
    with pytest.raises(RefusedError, match="no checkpoint called"):
        model_index.find("checkpoint", "old.ckpt")
