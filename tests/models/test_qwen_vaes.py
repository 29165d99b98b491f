"""The two Qwen VAEs: against diffusers, and in their published layouts."""

import numpy as np
import pytest
import torch
from support.checkpoints import read_layout
from support.layouts import layout_file
from support.qwen_parts import qwen_vae
from support.running import LIMITS, relative_error, run_graph
from support.transformers import save

from impasto.backends.cpu.backend import CpuBackend
from impasto.checkpoints.loading import open_vae
from impasto.families.common.qwen_vae import QWEN_21_VAE, QWEN_VAE, qwen_vae_entries
from impasto.models.qwen_vae import ODD_ROWS, odd_rows, qwen_decoder, qwen_encoder


@pytest.mark.parametrize("version", [1, 2])
def test_both_halves_match_diffusers(version, tmp_path):
    oracle = qwen_vae(version)
    vae = open_vae(save(oracle.state_dict(), tmp_path / "vae.safetensors"))
    config, draw = vae.config, np.random.default_rng(0)
    assert (config.mean, config.deviation) == (tuple(oracle.config.latents_mean), tuple(oracle.config.latents_std))

    def compare(graph, by_diffusers, finish=np.asarray):
        inputs = {v.name: draw.standard_normal(v.shape, np.float32) for v in graph.inputs if v.name != ODD_ROWS}
        (given,) = inputs.values()
        inputs |= {v.name: odd_rows(v) for v in graph.inputs if v.name == ODD_ROWS}
        (got,) = run_graph(CpuBackend(), graph, vae.tensors, inputs).values()
        want = by_diffusers(torch.from_numpy(given).permute(0, 3, 1, 2)[:, :, None])[:, :, 0].permute(0, 2, 3, 1)
        assert relative_error(finish(got), want) < LIMITS["f32"]

    compare(qwen_decoder(config, 1, 2, 3), lambda z: oracle.decode(z).sample, lambda pixels: pixels.clip(-1, 1))
    compare(qwen_encoder(config, 1, 32, 48), lambda pixels: oracle.encode(pixels).latent_dist.parameters)


@pytest.mark.parametrize(
    ("layout", "own", "config"),
    [
        ("vae-qwen-image", "vae-qwen-image", QWEN_VAE),
        ("diffusers-vae-qwen-image", "vae-qwen-image", QWEN_VAE),
        ("vae-qwen-image-2.1", "vae-qwen-image-2.1", QWEN_21_VAE),
    ],
)
def test_published_layouts_are_read_and_written_whole(layout, own, config, tmp_path):
    vae = open_vae(layout_file(layout, tmp_path))
    assert vae.config == config
    written = {entry.key: entry.shape for entry in qwen_vae_entries(vae.tensors, "")}
    assert written == {key: shape for key, (_, shape) in read_layout(own).items()}
