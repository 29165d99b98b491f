"""Hub ids, against a stand-in on loopback. The client reads its address on import, so each use is a new process."""

import hashlib
import io
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import torch
from safetensors.torch import load
from support.addons import tiny_controlnet
from support.checkpoints import tiny_folder
from support.transformers import small_file, small_folder, small_pipeline, tiny_autoencoder_file

COMMIT = "1" * 40
SCRIPT = """
import sys
from impasto.errors import ModelError
from impasto.checkpoints.loading import open_checkpoint, open_controlnet
for name in sys.argv[1:]:
    name, _, control = name.partition("&")
    model, _, vae = name.partition("+")
    try:
        checkpoint = open_checkpoint(model, vae=vae or None)
        if control:
            print(open_controlnet(control, checkpoint.architecture).name, end=" for ")
        print(checkpoint.name, checkpoint.architecture.family, checkpoint.tensors["vae"]["quant_conv.bias"].read().size)
    except ModelError as error:
        print(error)
"""
TRANSFORMER_SCRIPT = """
import sys
from impasto.checkpoints.loading import open_checkpoint, open_tiny_vae
model, tiny, *encoders = sys.argv[1:]
architecture = open_checkpoint(model, text_encoders=encoders).architecture
print(architecture.family, architecture.vocabulary.path.name, open_tiny_vae(tiny).config.latent_channels)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        match urlsplit(self.path).path.split("/")[1:]:
            case ["api", "models", "owner", "gated"]:
                self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
            case ["api", "models", "owner", repo] if repo in self.server.repos:
                listing = [{"rfilename": name} for name in self.server.repos[repo]]
                self.reply(200, json.dumps({"id": f"owner/{repo}", "sha": COMMIT, "siblings": listing}).encode())
            case ["owner", repo, "resolve", _, *parts] if "/".join(parts) not in self.server.failing:
                data = self.server.repos[repo]["/".join(parts)]
                if self.command == "GET":
                    self.server.sent.append("/".join([repo, *parts]))
                self.reply(200, data, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'})
            case ["owner", _, "resolve", *_]:
                self.reply(400, b"")
            case _:
                self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    files = repo_of(tiny_folder("sdxl"))
    files["unet/diffusion_pytorch_model.fp16.safetensors"] = files["unet/diffusion_pytorch_model.safetensors"]
    files |= dict.fromkeys(["whole.safetensors", "safety_checker/model.safetensors", "vae/model.bin"], b"unwanted")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.sent, server.failing = 0, [], set()
    server.repos = {
        "model": files,
        "vae": {name.removeprefix("vae/"): data for name, data in files.items() if name.startswith("vae/")},
        "flax": {name.replace(".safetensors", ".msgpack"): data for name, data in files.items()},
        "single": {"whole.safetensors": b"unwanted"},
    }

    def run(*names, script=SCRIPT, **settings):
        kept = {
            k: v
            for k, v in os.environ.items()
            if not k.upper().startswith(("HF_", "HUGGING")) and "PROXY" not in k.upper()
        }
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        own |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1", **settings}
        own["HF_HUB_DISABLE_SYMLINKS"] = str(os.name == "nt")  # most of its users may make none, and Wine only pretends
        command = [sys.executable, "-c", script, *names]
        return subprocess.run(
            command, env=kept | own, cwd=tmp_path, capture_output=True, encoding="utf-8", errors="replace", check=True
        )

    server.run = run
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def repo_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def weights_sent(hub):
    return sorted(name for name in hub.sent if not name.endswith(".json"))


def test_only_the_needed_files_are_fetched_and_then_the_cache_is_enough(hub):
    result = hub.run("owner/model", TQDM_POSITION="-1")  # the client's switch for bars without a terminal
    assert result.stdout == "owner/model sdxl 8\n"
    assert "100%" in result.stderr
    assert weights_sent(hub) == [
        "model/text_encoder/model.safetensors",
        "model/text_encoder_2/model.safetensors",
        "model/unet/diffusion_pytorch_model.fp16.safetensors",
        "model/vae/diffusion_pytorch_model.safetensors",
    ]
    assert not any(name.endswith("/tokenizer.json") for name in hub.sent)
    hub.requests = 0
    assert hub.run("owner/model").stdout == result.stdout
    assert hub.requests == 0


def test_an_interrupted_download_is_finished_by_the_next_run(hub):
    hub.failing = {"unet/diffusion_pytorch_model.fp16.safetensors"}
    assert "could not be fetched" in hub.run("owner/model").stdout
    hub.failing = set()
    assert hub.run("owner/model").stdout == "owner/model sdxl 8\n"
    assert len(weights_sent(hub)) == 4


def test_a_vae_by_id_replaces_the_models_own(hub):
    assert hub.run("owner/model+owner/vae").stdout == "owner/model sdxl 8\n"
    assert [name for name in weights_sent(hub) if "vae" in name] == ["vae/diffusion_pytorch_model.safetensors"]


@pytest.mark.full
def test_pickled_weights_are_fetched_where_there_are_no_others(hub):
    files = hub.repos["model"]
    torch.save(load(files.pop("vae/diffusion_pytorch_model.safetensors")), pickled := io.BytesIO())
    files |= {"vae/diffusion_pytorch_model.bin": pickled.getvalue(), "unet/diffusion_pytorch_model.bin": b"unwanted"}
    assert hub.run("owner/model", "owner/model").stdout == "owner/model sdxl 8\n" * 2
    assert [name for name in hub.sent if name.endswith(".bin")] == ["model/vae/diffusion_pytorch_model.bin"]


def test_a_controlnet_and_a_refiner_by_id(hub, tmp_path):
    tiny_controlnet("sdxl").save_pretrained(tmp_path / "control")
    for repo, folder in (("control", tmp_path / "control"), ("refiner", tiny_folder("sdxl-refiner"))):
        hub.repos[repo] = repo_of(folder)
    for is_cached in (False, True):
        hub.requests = 0
        lines = hub.run("owner/model&owner/control", "owner/refiner").stdout.splitlines()
        assert lines == ["owner/control for owner/model sdxl 8", "owner/refiner sdxl 8"]
        assert (hub.requests == 0) == is_cached


def test_refusals_download_no_weights(hub):
    missing, gated, flax, single = hub.run(
        "owner/missing", "owner/gated", "owner/flax", "owner/single"
    ).stdout.splitlines()
    assert "neither a file or folder here nor a model on Hugging Face" in missing
    assert "Accept its terms" in gated
    assert ".safetensors or .bin weights" in flax
    assert "download that and pass it with -m" in single
    assert "could not be fetched" in hub.run("owner/model", HF_HUB_OFFLINE="1").stdout
    assert weights_sent(hub) == []


@pytest.mark.full
def test_a_transformer_in_shards_without_the_encoder_that_a_flag_replaces(hub, tmp_path):
    small_pipeline("flux1").transformer.save_pretrained(tmp_path / "shards" / "transformer", max_shard_size="1MB")
    own = {name: data for name, data in repo_of(small_folder("flux1")).items() if not name.startswith("transformer/")}
    hub.repos["flux"] = own | repo_of(tmp_path / "shards") | {"flux1-dev.safetensors": b"unwanted"}
    hub.repos["taef2"] = {"taef2.safetensors": tiny_autoencoder_file(32).read_bytes(), "README.md": b"unwanted"}
    t5 = str(small_file("flux1").parents[1] / "text_encoders" / "t5xxl_fp16.safetensors")

    def run(*encoders):
        hub.sent.clear()
        hub.requests = 0
        return hub.run("owner/flux", "owner/taef2", *encoders, script=TRANSFORMER_SCRIPT).stdout

    assert run(t5) == "flux1 t5_tokenizer.json.gz 32\n"
    folders = [name.split("/")[1] for name in weights_sent(hub)]
    assert set(folders) == {"text_encoder", "transformer", "vae", "taef2.safetensors"}
    assert folders.count("transformer") > 1
    assert run() == "flux1 tokenizer.json 32\n"
    assert weights_sent(hub) == ["flux/text_encoder_2/model.safetensors"]
    assert run() and hub.requests == 0
