"""Every command agrees on which tensors of a file matter."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from support.checkpoints import single_file_tensors, tiny_pipeline, write_tensors

CPU = ("--device", "cpu", "-t", 1, "-W", 64, "-H", 64)
FIRST_ENCODER = "conditioner.embedders.0.transformer.text_model."


@pytest.fixture
def sdxl():
    return dict(single_file_tensors(tiny_pipeline("sdxl")))


def test_a_damaged_layer_that_never_runs_stops_nothing(impasto, sdxl, tmp_path):
    last = f"{FIRST_ENCODER}encoder.layers.{tiny_pipeline('sdxl').text_encoder.config.num_hidden_layers - 1}."
    spoilt, misshapen, sound = (last + name for name in ("mlp.fc1.weight", "mlp.fc2.weight", "mlp.fc1.bias"))
    damage = {spoilt: torch.full_like(sdxl[spoilt], torch.nan), misshapen: torch.ones(3), "v_pred": torch.empty(0)}
    model = write_tensors(tmp_path / "merge.safetensors", sdxl | damage)
    impasto("generate", "a cat", "-m", model, "--steps", 1, *CPU)
    ignored = impasto.json("inspect", model)["ignored"]
    assert {spoilt, misshapen, sound} <= set(ignored) and "v_pred" not in ignored

    impasto("convert", model, "-o", "out.safetensors")
    written = load_file("out.safetensors")
    assert all(np.array_equal(written[key], np.zeros(sdxl[key].shape)) for key in (spoilt, misshapen))
    assert np.array_equal(written[sound], sdxl[sound])


def test_nan_in_a_layer_that_runs_stops_all_that_read_it(impasto, sdxl, tmp_path):
    key = f"{FIRST_ENCODER}encoder.layers.0.mlp.fc1.weight"
    model = write_tensors(tmp_path / "merge.safetensors", sdxl | {key: torch.full_like(sdxl[key], torch.nan)})
    for words in (
        ("generate", "a cat", "--steps", 1, *CPU),
        ("convert", "-o", "out.safetensors"),
        ("export", "-o", "out", "--network", "text"),
    ):
        assert "NaN" in impasto.refused(*words, "-m", model)


def test_a_damaged_vae_stops_only_what_needs_it(impasto, edited, tiny):
    lost = "first_stage_model.decoder.conv_out.bias"
    model = edited("torn", lambda tensors: {key: tensor for key, tensor in tensors.items() if key != lost})
    assert "pass another VAE with --vae" in impasto.refused("generate", "a cat", "-m", model, *CPU)
    impasto("memory", "-m", model, "--vae", tiny, *CPU)
    impasto("explain", "-m", model, *CPU)
    found = impasto.json("inspect", model)
    assert found["usable"] and any("the VAE lacks decoder.conv_out.bias" in note for note in found["notes"])
