"""The VAEs of FLUX.1 and FLUX.2 and their tiny stand-ins, beside diffusers."""

from dataclasses import replace
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from support.checkpoints import ldm_vae, tiny_file, write_tensors
from support.layouts import layout_file
from support.running import LIMITS, relative_error, run_graph
from support.shared import shared_file
from support.transformers import NO_QUANT_CONVS, flux1_vae, flux2_vae, taef

import impasto
from impasto.checkpoints.loading import open_checkpoint, open_tiny_vae, open_vae
from impasto.errors import ModelError
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.vae import read_vae_file, vae_config
from impasto.families.latents import FLUX1_LATENTS, FLUX2_LATENTS
from impasto.models.config import FLUX1_VAE, FLUX2_VAE
from impasto.models.tiny_vae import soft_clamp, tiny_decoder, tiny_encoder
from impasto.models.vae import vae_decoder, vae_encoder
from impasto.pipeline.devices import open_backend
from impasto.tensors.files.readers import open_file

PIXELS = np.random.default_rng(0).uniform(-1, 1, (1, 32, 48, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def backend():
    yield (backend := open_backend("reference"))
    backend.close()


def by_diffusers(vae):
    """The normalised latent of PIXELS, and what that decodes to, by the pipelines' own steps."""
    mean = vae.encode(torch.from_numpy(PIXELS).permute(0, 3, 1, 2)).latent_dist.mode()
    if isinstance(vae, diffusers.AutoencoderKL):
        latent = (mean - vae.config.shift_factor) * vae.config.scaling_factor
    else:
        kind = diffusers.Flux2KleinPipeline
        pipeline = SimpleNamespace(vae=vae, _patchify_latents=kind._patchify_latents)
        latent = kind._unpatchify_latents(
            kind._encode_vae_image(pipeline, torch.from_numpy(PIXELS).permute(0, 3, 1, 2), None)
        )
    return (tensor[0].permute(1, 2, 0).numpy() for tensor in (latent, vae.decode(mean).sample))


def as_folder(vae, folder):
    vae.save_pretrained(folder)
    return open_vae(folder)


def as_file(vae, folder):
    return open_vae(write_tensors(folder / "vae.safetensors", vae.state_dict()))


def as_original(vae, folder):
    """In an all-in-one file, under the names of the makers' code."""
    places = {"quant_conv": "encoder.", "post_quant_conv": "decoder."}
    tensors = {f"vae.{places.get(key.split('.')[0], '')}{key}": tensor for key, tensor in ldm_vae(vae).items()}
    tensors |= {f"vae.{key}": tensor for key, tensor in vae.state_dict().items() if key.startswith("bn.")}
    return read_vae_file(open_file(write_tensors(folder / "all.safetensors", tensors | {"other": torch.ones(1)})))


@pytest.mark.parametrize(
    ("make", "store"),
    [
        (flux1_vae, as_original),
        (lambda: flux1_vae(1.5, 0.3), as_folder),
        (flux2_vae, as_original),
        (lambda: flux2_vae(decoder_block_out_channels=(32,) * 4), as_file),
        (lambda: flux2_vae(batch_norm_eps=0.1, **NO_QUANT_CONVS), as_folder),
    ],
)
def test_pixels_to_normalised_latents_and_back(backend, tmp_path, make, store):
    vae = make()
    (latent, pixels), network = by_diffusers(vae), store(vae, tmp_path)
    config, tensors = network.config, network.tensors
    latents = (FLUX1_LATENTS if config.latent_channels == 16 else FLUX2_LATENTS).with_vae(config, tensors)
    moments = run_graph(backend, vae_encoder(config, 1, 32, 48), tensors, {"pixels": PIXELS})["moments"][0]
    assert relative_error(latents.from_vae(moments[..., : config.latent_channels]), latent) < LIMITS["f32"]
    decoded = run_graph(backend, vae_decoder(config, 1, 4, 6), tensors, {"latent": latents.to_vae(latent)[None]})
    assert relative_error(decoded["pixels"][0], pixels) < LIMITS["f32"]
    assert len(latents.colours) == config.latent_channels + 1 and latents.rough_colours(latent).shape == (4, 6, 3)


def test_statistics_by_channel():
    latents = replace(FLUX2_LATENTS, mean=(1, 2), deviation=(2, 4))
    assert latents.from_vae(np.full((3, 1, 2), 3, np.float32)).tolist() == [[[1, 0.25]]] * 3


@pytest.mark.parametrize(
    ("name", "config"), [("vae-flux1", FLUX1_VAE), ("vae-flux2", FLUX2_VAE), ("diffusers-vae-flux2", FLUX2_VAE)]
)
def test_published_files_are_read_and_do_not_suit_sd(tmp_path, name, config):
    path = layout_file(name, tmp_path)
    assert open_vae(path).config == config
    with pytest.raises(ModelError, match=f"^{name}.safetensors: the VAE has {config.latent_channels} latent channels"):
        open_checkpoint(tiny_file("sd15"), vae=path)
    path.unlink()


def test_published_configs():
    flux1, flux2 = (
        JsonConfig(shared_file("configs", n, "vae", "config.json")) for n in ("flux1-dev", "flux2-klein-4b")
    )
    assert vae_config(flux1) == replace(FLUX1_VAE, scaling=FLUX1_LATENTS.scale, shift=FLUX1_LATENTS.shift)
    assert vae_config(flux2) == FLUX2_VAE


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: flux1_vae(shift=None, latent_channels=4), "lacks the quant_conv"),
        (lambda: flux1_vae(latent_channels=4, use_quant_conv=True, use_post_quant_conv=True), "has a shift_factor"),
    ],
)
def test_a_vae_of_four_channels_that_is_not_sds(tmp_path, make, message):
    make().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=message):
        open_checkpoint(tiny_file("sd15"), vae=tmp_path)


def test_a_key_that_is_left_over_is_refused(tmp_path):
    path = write_tensors(tmp_path / "vae.safetensors", flux2_vae().state_dict() | {"bn.weight": torch.ones(128)})
    with pytest.raises(ModelError, match=r"bn\.weight"):
        open_vae(path)


@pytest.mark.parametrize("channels", [16, 32])
def test_taef1_and_taef2(backend, tmp_path, channels):
    tiny = taef(channels)
    path = write_tensors(tmp_path / "taef.safetensors", tiny.state_dict())
    encoder, decoder = open_tiny_vae(path, "encoder"), open_tiny_vae(path)
    want = tiny.encode(torch.from_numpy(PIXELS).permute(0, 3, 1, 2)).latents
    graph = tiny_encoder(encoder.config, 1, 32, 48)
    latent = run_graph(backend, graph, encoder.tensors, {"pixels": (PIXELS + 1) / 2})["latent"]
    assert relative_error(latent, want.permute(0, 2, 3, 1)) < LIMITS["f32"]
    pixels = run_graph(backend, tiny_decoder(decoder.config, 1, 4, 6), decoder.tensors, {"latent": soft_clamp(latent)})
    assert relative_error(2 * pixels["pixels"] - 1, tiny.decode(want).sample.permute(0, 2, 3, 1)) < LIMITS["f32"]
    with impasto.Pipeline.load() as pipe, pytest.raises(ModelError, match=f"taef has {channels} latent .* taesdxl"):
        pipe.generate("a red circle", taesd=path)
