"""Clients get advice that they can follow, and no path of the server's machine."""

import json
import shutil
from pathlib import Path

import httpx
import pytest
from support.serving import QUICK, serving

from impasto._advice import flags_in
from impasto._files import home
from impasto._shell import command_line, words_of
from impasto.checkpoints.loading import DEMO_FOLDER
from impasto.cli.app import flags_by_command
from impasto.server.a1111.bodies import Generation
from impasto.server.client_text import FIELDS, SERVER_FLAGS, ClientText
from impasto.server.model_index import ModelIndex


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A models folder, beside IMPASTO_HOME, under a name that no client may see."""
    monkeypatch.setenv("IMPASTO_HOME", str(tmp_path / "top secret" / "state"))
    shutil.copytree(DEMO_FOLDER, (folder := tmp_path / "top secret" / "models") / "mixes" / "it's mine")
    return folder


@pytest.fixture
def client(root):
    def check(response):
        response.read()
        assert "secret" not in response.text and root.parents[1].name not in response.text

    with (
        serving(root) as (url, _),
        httpx.Client(base_url=url, timeout=600, trust_env=False, event_hooks={"response": [check]}) as http,
    ):
        yield http


def lines(response):
    return [json.loads(line) for line in response.text.splitlines()]


def test_the_flags_and_fields_in_the_tables_exist(client):
    flags, options = flags_by_command(), client.get("/sdapi/v1/options").json()
    assert set(SERVER_FLAGS) <= flags[("serve",)] and set(FIELDS) <= flags[("generate",)]
    assert set(FIELDS.values()) <= {*Generation.model_fields, *options, "control_type"}


def test_the_suggested_build_works_as_given(client):
    def notes():
        return json.loads(client.post("/sdapi/v1/txt2img", json=QUICK).json()["info"])["comments"]

    assert "To tune for it" not in notes()
    near = {"models": ["mixes/it's mine"], "profiles": ["size=56"]}
    assert lines(client.post("/impasto/v1/builds", json=near))[-1]["type"] == "done"
    method, route, body = notes().partition("To tune for it: ")[2].splitlines()[0].split(" ", 2)
    (missed,) = client.post("/impasto/v1/explain", json=QUICK).json()["passes"]
    assert (missed["build_command"], missed["build_request"]) == (None, json.loads(body))
    assert missed["build_request"]["models"] == ["mixes/it's mine"]

    assert lines(client.request(method, route, json=json.loads(body)))[-1]["type"] == "done"
    (covered,) = client.post("/impasto/v1/explain", json=QUICK).json()["passes"]
    assert covered["engine"] and covered["build_request"] is None

    next((home() / "engines").glob("*.engine.json")).write_text("{")
    for route in ("/sdapi/v1/txt2img", "/impasto/v1/generate", "/impasto/v1/explain", "/impasto/v1/memory"):
        assert "Skipped IMPASTO_HOME" in client.post(route, json=QUICK).text


def test_an_architecture_can_be_built_by_its_name(client, monkeypatch):
    asked = []
    monkeypatch.setattr("impasto.server.worker.build_all", lambda requests, *_, **__: asked.extend(requests) or ())
    client.post("/impasto/v1/builds", json={"models": ["sd15"], "profiles": ["size=512"]})
    assert [request.model for request in asked] == ["sd15"]


def test_failures_show_no_path_and_no_flag(client, root):
    home().write_text("not a folder")
    assert "engine store IMPASTO_HOME" in lines(client.post("/impasto/v1/builds", json={}))[-1]["text"]

    shutil.copyfile(DEMO_FOLDER / "vae" / "diffusion_pytorch_model.safetensors", root / "stray.safetensors")
    for name, lost in (("no-vae", "vae"), ("no-text", "text_encoder")):
        shutil.copytree(DEMO_FOLDER, root / name, ignore=shutil.ignore_patterns(lost))
    for name, says in {
        "stray": "is a VAE. Pass it with sd_vae. Pass a checkpoint as sd_model_checkpoint.",
        "no-vae": "has no VAE. Pass one with sd_vae, from among /sdapi/v1/sd-vae.",
        "no-text": "config.json is missing",
    }.items():
        told = client.post("/sdapi/v1/options", json={"sd_model_checkpoint": name}).json()["detail"]
        assert says in told and not flags_in(told)
        assert says in client.post("/v1/images/generations", json={"prompt": "", "model": name}).text


@pytest.mark.parametrize(
    ("message", "sent"),
    [
        ("Cannot read /mnt/disk/a.pt: gone.", "Cannot read .../a.pt: gone."),
        (r"Cannot read C:\Users\me\a.pt or \\nas\share\b.pt.", "Cannot read .../a.pt or .../b.pt."),
        ("[Errno 2] No such file: '/opt/lib/x.so'", "[Errno 2] No such file: '.../x.so'"),
        ("{root} holds nothing, nor does {root}.", "models holds nothing, nor does models."),
        ("Send it to /sdapi/v1/img2img, see https://a.org/b/c or owner/name/x.", None),
        (
            "No room. Pass --max-memory 2GiB, or ask less.",
            "No room. Start the server with --max-memory 2GiB, or ask less.",
        ),
        ("No LoRA. Put the file there, or pass its folder with --lora-dir.", "No LoRA. Put the file there."),
        ("No effect. Lower --refiner-switch.", "No effect. Lower refiner_switch_at."),
        (
            "Which? Say by architecture (-m), --device or --precision:",
            "Which? Say by architecture, device or precision:",
        ),
        (
            "A miss.\nTo tune for it: impasto build sd15 --profile size=64 -t 2",
            'A miss.\nTo tune for it: POST /impasto/v1/builds {"models": ["sd15"], "profiles": ["size=64"]}',
        ),
    ],
)
def test_wording(tmp_path, message, sent):
    (root := tmp_path / "top secret" / "models").mkdir(parents=True)
    assert ClientText(ModelIndex(root))(message.replace("{root}", str(root.resolve()))) == (sent or message)


@pytest.mark.parametrize("platform", ["linux", "win32"])
def test_a_command_is_read_back_as_it_was_written(platform):
    words = ["impasto", "build", str(Path("C:/my models/it's (new) é.ckpt")), "--profile", "name=x,size=64"]
    assert words_of(command_line(words, platform), platform) == words
