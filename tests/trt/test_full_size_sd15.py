"""SD 1.5 at full size, with seeded weights. Run with -s to see the figures."""

import json
import os
import shutil
import time

import numpy as np
import pytest
from support.checkpoints import seeded_file
from support.onnx_models import graph_error, reference, run, session, unet_error
from support.roles import encoders_of
from support.running import LIMITS, relative_error

from impasto.checkpoints.loading import open_checkpoint
from impasto.cli.main import main
from impasto.models.clip import POSITION_TABLE, TOKEN_TABLE, clip
from impasto.models.vae import vae_decoder, vae_encoder

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    yield (path := seeded_file("sd15", tmp_path_factory.mktemp("sd15")))
    path.unlink()  # gigabytes, which pytest would keep


def command(capsys, *words):
    began = time.process_time()
    assert main([*map(str, words), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    with capsys.disabled():
        print(f"\n{words[0]}: {time.process_time() - began:.1f} CPU seconds on {os.cpu_count()} cores\n{report}")
    return report


def test_export_against_onnx_runtime(file, tmp_path, capsys, request):
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))
    report = command(capsys, "export", "-m", file, "-o", tmp_path)
    assert [len(model["files"]) for model in report["models"]] == [2, 1, 1, 1]  # only the UNet is past 2 GB
    checkpoint, errors = open_checkpoint(file), {}
    model = checkpoint.architecture

    unet = session(tmp_path / "unet.onnx")
    for shape in [(2, 16, 16, 77), (1, 19, 13, 154)]:
        errors[f"unet {shape}"] = unet_error(unet, model, checkpoint.tensors["unet"], *shape)
    del unet
    for name, graph in {
        "decoder": vae_decoder(model.vae, 1, 9, 7),
        "encoder": vae_encoder(model.vae, 2, 40, 72),
    }.items():
        errors[name] = graph_error(session(tmp_path / f"vae_{name}.onnx"), graph, checkpoint.tensors["vae"])
    (config,), (tensors,), ids = model.text_encoders, encoders_of(checkpoint), np.arange(154).reshape(2, 77) * 300
    embeddings = tensors[TOKEN_TABLE].read()[ids].astype(np.float32) + tensors[POSITION_TABLE].read()
    want = reference(clip(config, 2, config.layers, normed=True), tensors, {"embeddings": embeddings})["hidden"]
    errors["text"] = relative_error(run(session(tmp_path / "text_encoder.onnx"), {"ids": ids})["hidden"], want)
    with capsys.disabled():
        print(errors)
    assert max(errors.values()) < LIMITS["f32"]


def test_tensorrt_rtx_builds_two_profiles(file, home, capsys, request):
    pytest.importorskip("tensorrt_rtx_bindings")
    request.addfinalizer(lambda: shutil.rmtree(home))
    first, second = command(capsys, "build", file, "--device", "tensorrt", "--preset", "hires", "--no-refit")["engines"]
    (plan,) = (home / "engines").glob("*.plan")
    with capsys.disabled():
        print(f"the plan takes {plan.stat().st_size:,} bytes")
    assert 0 < first["memory_bytes"] < second["memory_bytes"]
    assert 1.7e9 < plan.stat().st_size < 2 * 1.7e9  # one copy of the weights
