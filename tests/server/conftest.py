import shutil
import time
from contextlib import contextmanager

import httpx
import numpy as np
import pytest
from support.loras import write_arrays, write_embedding, write_lora
from support.serving import ENDLESS, QUICK, connect, send, serving, until

import impasto
from impasto.checkpoints.loading import DEMO_FOLDER, open_checkpoint
from impasto.models.config import ControlNetConfig, VaeConfig
from impasto.models.controlnet import controlnet, hint_encoder
from impasto.models.vae import vae_decoder, vae_encoder
from impasto.pipeline.sampling_pass import SamplingPass
from impasto.tensors.seeded import SeededTensor, seeded_tensors


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Laid out as A1111's models folder. `other` is the demo with another UNet bias."""
    root = tmp_path_factory.mktemp("webui") / "models"
    demo, checkpoints = open_checkpoint(None), root / "Stable-diffusion"
    shutil.copytree(DEMO_FOLDER, checkpoints / "demo")
    shutil.copytree(DEMO_FOLDER, other := checkpoints / "more" / "other")
    unet = {name: tensor.read() for name, tensor in demo.tensors["unet"].items()}
    unet["conv_out.bias"] = unet["conv_out.bias"] + np.float16(0.2)
    write_arrays(other / "unet" / "diffusion_pytorch_model.safetensors", unet)
    (checkpoints / "torn.safetensors").write_bytes(b"\xff" * 64)
    shutil.copytree(DEMO_FOLDER, root.parent / "outside")
    write_lora(root / "Lora" / "ink.safetensors", demo.architecture)
    write_embedding(root.parent / "embeddings" / "sparkle.safetensors", demo.architecture)
    vae = VaeConfig(channels=(32,) * 4, blocks=1)
    _write_seeded(root / "VAE" / "plain.safetensors", vae_decoder(vae, 1, 8, 8), vae_encoder(vae, 1, 64, 64))
    control = ControlNetConfig(demo.architecture.unet, (8, 8, 8, 8))
    graphs = hint_encoder(control, 1, 1, 1), controlnet(control, 1, 8, 8, 77)
    _write_seeded(root / "ControlNet" / "edges.safetensors", *graphs)
    shapes = {"body.1.weight": (8,), "body.3.weight": (8,)}
    for layer, channels in {0: (8, 3), 2: (8, 8), 4: (12, 8)}.items():
        shapes |= {f"body.{layer}.weight": (*channels, 3, 3), f"body.{layer}.bias": channels[:1]}
    write_arrays(root / "ESRGAN" / "2x.safetensors", {n: SeededTensor(n, shape).read() for n, shape in shapes.items()})
    return root


def _write_seeded(path, *graphs):
    write_arrays(path, {name: tensor.read() for name, tensor in seeded_tensors(graphs).items()})


@pytest.fixture(scope="session")
def transformers(tmp_path_factory):
    """A ComfyUI models folder with lone denoisers of FLUX.1 and FLUX.2 klein, and the demo."""
    from support.transformers import small_file

    root = tmp_path_factory.mktemp("comfyui")
    for name in ("flux1", "flux2"):
        shutil.copytree(small_file(name).parents[1], root, dirs_exist_ok=True)
    shutil.copytree(DEMO_FOLDER, root / "checkpoints" / "demo")
    return root


@pytest.fixture(scope="module")
def served(models):
    with serving(models, max_queue=12) as pair:
        yield pair


@pytest.fixture
def url(served):
    address, service = served
    yield address
    service.options.clear()
    until(lambda: not service.jobs.all)


@pytest.fixture
def http(url):
    with httpx.Client(base_url=url, timeout=600, trust_env=False, verify=False) as client:
        yield client


@pytest.fixture(scope="session")
def pipe(models):
    """The oracle: the same model without the server."""
    folders = {"lora_dir": models / "Lora", "embedding_dir": models.parent / "embeddings"}
    with impasto.Pipeline.load(models / "Stable-diffusion" / "demo", device="cpu", threads=1, **folders) as pipeline:
        yield pipeline


@pytest.fixture
def blocker(monkeypatch):
    """A request that holds its device until it is stopped."""
    run = SamplingPass.run

    def idling(sampling, *arguments):
        while sampling.steps == ENDLESS["steps"]:  # steps that cost nothing
            time.sleep(0.02)
            yield None
        yield from run(sampling, *arguments)

    monkeypatch.setattr(SamplingPass, "run", idling)
    return QUICK | {"steps": ENDLESS["steps"]}


@pytest.fixture
def busy(served, url, blocker):
    """Keeps the device occupied for as long as the block lasts, so that requests gather in the queue."""

    @contextmanager
    def occupied():
        connection = send(connect(url), blocker)
        try:
            until(lambda: any(job.sampling for job in served[1].jobs.running))
            yield
        finally:
            connection.close()

    return occupied
