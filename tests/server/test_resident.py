"""A device keeps several checkpoints, and their shared parts, while they fit."""

import shutil

import numpy as np
import pytest

from impasto.backends.cpu.backend import CpuBackend
from impasto.pipeline.job import Job
from impasto.pipeline.resident import ResidentPipeline
from impasto.tensors.files.tensor_file import FileTensor

TINY = {"width": 32, "height": 32, "steps": 1, "seed": 1}


@pytest.fixture
def draw(monkeypatch):
    """Switches and draws. Gives the pixels, and the folders of the files that were read for weights."""
    read, seen = FileTensor.read_into, set()

    def noting(tensor, *arguments):
        if "embed" not in tensor.key and not tensor.key.startswith(("bn.", "shared")):  # every job reads those
            seen.add(tensor.file.path.parent.name)
        return read(tensor, *arguments)

    def one(pipeline, model, prompt="a"):
        pipeline.switch(model)
        seen.clear()
        return np.asarray(pipeline.generate(prompt, **TINY).images[0]), set(seen)

    monkeypatch.setattr(FileTensor, "read_into", noting)
    return one


def test_switching_back_reads_nothing_and_a_lora_does_not_linger(models, draw):
    with ResidentPipeline.load("demo", models=models, device="cpu", threads=1) as pipeline:
        (first, read), (other, _) = draw(pipeline, "demo"), draw(pipeline, "other")
        assert "unet" in read and not np.array_equal(first, other)
        for name, want in (("demo", first), ("other", other)):
            got, read = draw(pipeline, name)
            assert np.array_equal(got, want) and not read
        assert not np.array_equal(draw(pipeline, "demo", "a <lora:ink:1>")[0], first)
        assert np.array_equal(draw(pipeline, "other")[0], other) and np.array_equal(draw(pipeline, "demo")[0], first)


def test_what_does_not_fit_is_given_up(models, draw, monkeypatch):
    with ResidentPipeline.load("demo", models=models, device="cpu", threads=1) as pipeline:
        first, held = draw(pipeline, "demo")[0], pipeline.held_bytes
        monkeypatch.setattr(CpuBackend, "free_bytes", lambda _: held * 5 // 4 + (1 << 20) - pipeline.held_bytes)
        draw(pipeline, "other")
        got, read = draw(pipeline, "demo")
        assert np.array_equal(got, first) and "unet" in read and pipeline.held_bytes < held * 5 // 4 + (1 << 20)


@pytest.mark.full
def test_denoisers_share_their_encoder_and_vae_across_other_families(transformers, tmp_path, draw):
    shutil.copytree(transformers, root := tmp_path / "models")
    shutil.copy(root / "diffusion_models/flux2.safetensors", root / "diffusion_models/tuned.safetensors")
    with ResidentPipeline.load("flux2", models=root, device="cpu", threads=1) as pipeline:
        first, read = draw(pipeline, "flux2")
        assert read == {"diffusion_models", "text_encoders", "vae"}
        draw(pipeline, "demo")
        got, read = draw(pipeline, "tuned")
        assert np.array_equal(got, first) and read == {"diffusion_models"}


def test_a_job_does_not_fail_for_the_sake_of_idle_checkpoints(http, monkeypatch):
    assert http.post("/sdapi/v1/txt2img", json=TINY).status_code == 200
    run, faults = Job.run, [MemoryError()]

    def short_of_memory(*arguments):
        if faults:
            raise faults.pop()
        return run(*arguments)

    monkeypatch.setattr(Job, "run", short_of_memory)
    answer = http.post("/sdapi/v1/txt2img", json=TINY | {"override_settings": {"sd_model_checkpoint": "other"}})
    assert len(answer.json()["images"]) == 1 and not faults
