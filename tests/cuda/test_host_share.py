"""What keeps a card from waiting for the host: its own noise, and arrays that cross the bus with few copies."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from impasto.backends.cuda.backend import CudaBackend
from impasto.backends.cuda.card import find_card
from impasto.families.latents import FLUX1_LATENTS, FLUX2_LATENTS
from impasto.families.registry import published
from impasto.sampling.noise import MAX_SEED, NoiseStream


@pytest.fixture
def backend(keeping_backend):
    with keeping_backend.active():
        yield keeping_backend


@pytest.fixture
def card():
    made = CudaBackend(find_card(0))
    with made.active():
        yield made


def test_a_card_draws_the_noise_that_the_host_does(backend, monkeypatch):
    seeds, shape = [0, np.int64(7), 2**32 + 5, MAX_SEED], (4, 81, 115)
    on_card, on_host = NoiseStream(seeds, shape), NoiseStream(seeds, shape)
    monkeypatch.setattr(backend, "upload", None)
    for delta in (0, 31337):
        on_card.restart(delta), on_host.restart(delta)
        for _ in range(2):
            np.testing.assert_array_max_ulp(backend.download(on_card.next_on(backend)), on_host.next(), 3)
        assert np.array_equal(on_card.next(), on_host.next())


@pytest.mark.parametrize(("rng", "change"), [("cpu", {}), ("philox", {"nvrtc": False})])
def test_the_host_draws_the_noise_that_a_card_cannot(backend, rng, change):
    backend.card = replace(backend.card, **change)
    drawn = NoiseStream([7, 8], (4, 5, 7), rng).next_on(backend)
    assert np.array_equal(backend.download(drawn), NoiseStream([7, 8], (4, 5, 7), rng).next())


@pytest.mark.gpu
def test_the_host_draws_for_a_card_that_is_newer_than_nvrtc(card):
    card.card = replace(card.card, capability=(99, 0))
    drawn = NoiseStream([7], (4, 5, 7)).next_on(card)
    assert np.array_equal(card.download(drawn), NoiseStream([7], (4, 5, 7)).next())


@pytest.mark.parametrize("name", ["sd15", "flux2-klein-4b"])
def test_noise_is_arranged_alike_on_a_card(backend, name):
    architecture = published()[name][0]
    drawn = NoiseStream([1, 2], (architecture.latent_channels, 4, 6)).next()
    got = architecture.arrange_noise(backend.upload(drawn))
    assert got.is_contiguous()
    assert np.array_equal(backend.download(got), architecture.arrange_noise(drawn))


def test_a_card_gives_the_decoder_the_bits_that_the_host_would(backend):
    draw = np.random.default_rng(0)
    mean, deviation = (tuple(draw.uniform(0.5, 2, 128)) for _ in range(2))
    latent = draw.standard_normal((2, 6, 10, 32), np.float32)
    for own in (FLUX1_LATENTS, replace(FLUX2_LATENTS, mean=mean, deviation=deviation)):
        assert np.array_equal(backend.download(own.to_vae(backend.upload(latent), backend.upload)), own.to_vae(latent))


@pytest.mark.gpu
@pytest.mark.parametrize("part", [np.s_[:], np.s_[1, 3:700], np.s_[None, 1], np.s_[:, ::2], np.s_[::-1], np.s_[0, :0]])
def test_a_result_goes_back_whole_though_it_is_dropped_while_the_card_is_busy(card, part):
    values = np.random.default_rng(0).standard_normal((2, 1024, 512), np.float32)
    result = card.download(card.upload(values))
    assert not result.flags.writeable
    torch.cuda._sleep(50_000_000)
    sent = card.upload(result[part])
    del result
    for _ in range(4):  # these would be given its pinned memory, were that free
        card.upload(np.zeros_like(values))
    assert np.array_equal(card.download(sent), values[part])
