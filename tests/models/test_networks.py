"""Tiny networks, loaded from files, against diffusers and transformers on every back end."""

from contextlib import closing

import numpy as np
import pytest
import torch
from diffusers import LatentConsistencyModelPipeline
from diffusers.models.embeddings import get_timestep_embedding
from support.checkpoints import tiny_file, tiny_folder, tiny_pipeline, write_folder
from support.comparisons import (
    compare_clip,
    compare_decoder,
    compare_encoder,
    compare_unet,
    miswiring_errors,
    worst_error,
)
from support.oracles import network_names, seeded_network, seeded_pipeline
from support.running import LIMITS

from impasto.checkpoints.loading import open_checkpoint
from impasto.models.embeddings import guidance_embedding, timestep_embedding
from impasto.pipeline.devices import open_backend


@pytest.mark.parametrize(
    ("name", "write", "height", "width", "options"),
    [
        ("sd15", tiny_file, 8, 8, {}),
        ("sd15", tiny_folder, 12, 8, {"paired": True, "images": 2, "tokens": 154}),
        ("sd15", tiny_file, 13, 7, {"paired": True}),
        ("sd21", tiny_file, 10, 9, {"images": 3}),
        ("sdxl", tiny_file, 17, 11, {"paired": True}),
        ("sdxl", tiny_folder, 8, 8, {"images": 2}),
        ("lcm", tiny_file, 8, 6, {"paired": True}),
        ("ssd-1b", tiny_file, 8, 8, {"paired": True}),
        ("bk-sdm", tiny_folder, 9, 8, {"paired": True}),
        ("sdxl-refiner", tiny_file, 8, 9, {"paired": True}),
        ("sd15-inpaint", tiny_file, 8, 6, {"paired": True}),
    ],
)
def test_unet(check, name, write, height, width, options):
    checkpoint = open_checkpoint(write(name))
    check(compare_unet(tiny_pipeline(name).unet, checkpoint, height, width, **options))


@pytest.mark.parametrize("device", ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_smallest_latents(device):
    """In float32 only: a norm over a handful of values magnifies rounding."""
    checkpoint = open_checkpoint(tiny_file("sd15"))
    with closing(open_backend(device)) as backend:
        for height, width in ((1, 1), (2, 3)):
            assert compare_unet(tiny_pipeline("sd15").unet, checkpoint, height, width).error(backend) < LIMITS["f32"]


@pytest.mark.parametrize(("write", "images", "height", "width"), [(tiny_file, 1, 8, 8), (tiny_folder, 2, 5, 3)])
def test_vae(check, write, images, height, width):
    checkpoint, vae = open_checkpoint(write("sd15")), tiny_pipeline("sd15").vae
    check(compare_decoder(vae, checkpoint, height, width, images=images))
    check(compare_encoder(vae, checkpoint, 8 * height, 8 * width, images=images))


@pytest.mark.parametrize(
    ("name", "write", "index", "skip", "normed"),
    [
        ("sd15", tiny_file, 0, 1, True),
        ("sd15", tiny_folder, 0, 2, True),
        ("sd21", tiny_file, 0, 1, True),
        ("sdxl", tiny_file, 0, 2, False),
        ("sdxl", tiny_file, 1, 2, False),
        ("sdxl", tiny_folder, 1, 3, False),
        ("sdxl-refiner", tiny_file, 0, 2, False),
    ],
)
def test_text_encoder(check, name, write, index, skip, normed):
    module = getattr(tiny_pipeline(name), network_names(name)[2 + index])
    check(compare_clip(module, open_checkpoint(write(name)), index, skip=skip, normed=normed))


@pytest.fixture(scope="module")
def unusual(tmp_path_factory):
    """Every option that a folder may set, away from its usual value."""
    pipeline = seeded_pipeline("sd15")
    unet = {"block_out_channels": [48, 32, 96], "layers_per_block": [1, 2, 1], "attention_head_dim": [3, 2, 4]}
    unet |= {"norm_num_groups": 8, "norm_eps": 0.1, "time_embedding_dim": 80, "cross_attention_dim": 32}
    unet |= {"down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"]}
    vae = {"block_out_channels": [16, 48], "layers_per_block": 2, "norm_num_groups": 4}
    vae |= {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    text = {"hidden_size": 32, "num_attention_heads": 2, "layer_norm_eps": 0.1, "vocab_size": 49410}
    for network, changes in (("unet", unet), ("vae", vae), ("text_encoder", text)):
        setattr(pipeline, network, seeded_network("sd15", network, **changes))
    return pipeline, open_checkpoint(write_folder(pipeline, tmp_path_factory.mktemp("unusual")))


def test_a_folder_of_unusual_sizes(check, unusual):
    pipeline, checkpoint = unusual
    check(compare_unet(pipeline.unet, checkpoint, 7, 10, paired=True))
    check(compare_decoder(pipeline.vae, checkpoint, 5, 6))
    check(compare_encoder(pipeline.vae, checkpoint, 10, 12))
    check(compare_clip(pipeline.text_encoder, checkpoint, 0))


@pytest.mark.parametrize(
    ("network", "prefixes", "compare"),
    [
        ("unet", "", lambda module, checkpoint: compare_unet(module, checkpoint, 8, 8, tokens=8)),
        ("vae", ("decoder", "post_quant"), lambda module, checkpoint: compare_decoder(module, checkpoint, 3, 3)),
        ("vae", ("encoder", "quant"), lambda module, checkpoint: compare_encoder(module, checkpoint, 24, 24)),
        ("text_encoder_2", "", lambda module, checkpoint: compare_clip(module, checkpoint, 1, skip=2)),
    ],
    ids=["unet", "decoder", "encoder", "text"],
)
def test_the_comparison_fails_when_any_layer_is_miswired(network, prefixes, compare):
    """Reversing one layer's output channels, in the oracle, must show even at float16's limit."""
    module = seeded_network("sdxl", network)
    comparison = compare(module, open_checkpoint(tiny_file("sdxl")))
    ours = comparison.run(open_backend("reference"))
    assert worst_error(ours, comparison.expected) < LIMITS["f32"]
    errors = miswiring_errors(comparison, ours, module, prefixes)
    quietest = min(errors, key=errors.get)
    assert errors[quietest] > LIMITS["f16"], quietest


def test_sinusoids_match_diffusers():
    times = [0.0, 0.5, 333.25, 999.0]
    want = get_timestep_embedding(torch.tensor(times), 320, flip_sin_to_cos=True, downscale_freq_shift=0)
    np.testing.assert_allclose(timestep_embedding(times, 320), want, atol=2e-4)
    embed = LatentConsistencyModelPipeline.get_guidance_scale_embedding
    want = embed(None, torch.tensor([7.0], dtype=torch.float64), 256, dtype=torch.float64)
    np.testing.assert_allclose(guidance_embedding(8.0, 256), want[0], atol=1e-4)
