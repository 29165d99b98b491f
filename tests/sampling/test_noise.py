import json

import numpy as np
import pytest
import torch
from support.shared import shared_file

from impasto.errors import RequestError
from impasto.sampling.noise import MAX_SEED, RNGS, NoiseStream


@pytest.mark.parametrize(("rng", "key"), [("philox", "a1111_computed"), ("cpu", "torch_cpu_computed")])
def test_matches_the_vectors(rng, key):
    for case in json.loads(shared_file("vectors", "rng.json").read_text(encoding="utf-8"))[key]["cases"]:
        stream = NoiseStream([case["seed"]], (4, 64, 64), rng)
        first, second = stream.next().ravel(), stream.next().ravel()
        head, tail, then = case["first_call_head"], case["first_call_tail"], case["second_call_head"]
        ours = [*first[: len(head)], *first[-len(tail) :], *second[: len(then)]]
        np.testing.assert_allclose(ours, head + tail + then, atol=1e-5)


def test_philox_starts_with_a1111s_published_values():
    expected = [-0.92466259, -0.42534415, -2.6438457, 0.14518388]
    np.testing.assert_allclose(NoiseStream([0], (4, 1, 1)).next().ravel(), expected, atol=1e-5)


def plain_philox(seed, draw, element):
    c, k = (draw, 0, element, 0), (seed % 2**32, seed >> 32)
    for _ in range(10):
        (p_high, p_low), (q_high, q_low) = divmod(c[0] * 0xD2511F53, 2**32), divmod(c[2] * 0xCD9E8D57, 2**32)
        c = (q_high ^ c[1] ^ k[0], q_low, p_high ^ c[3] ^ k[1], p_low)
        k = ((k[0] + 0x9E3779B9) % 2**32, (k[1] + 0xBB67AE85) % 2**32)
    return np.sqrt(-2 * np.log((c[0] + 0.5) / 2**32)) * np.sin(2 * np.pi * (c[1] + 0.5) / 2**32)


@pytest.mark.parametrize("seed", [3, MAX_SEED])
def test_philox_matches_plain_arithmetic_at_an_odd_size(seed):
    stream = NoiseStream([seed], (4, 81, 115))
    for draw in range(3):
        noise = stream.next().ravel()
        elements = [*range(0, noise.size, 127), 16383, 16384, noise.size - 1]
        np.testing.assert_allclose(noise[elements], [plain_philox(seed, draw, i) for i in elements], atol=1e-5)


@pytest.mark.parametrize("shape", [*((size,) for size in range(1, 35)), (4, 51, 68), (4, 81, 115)], ids=str)
def test_cpu_matches_torch_over_successive_draws(shape):
    for seed in (0, 2**32 + 5, MAX_SEED):
        stream, generator = NoiseStream([seed], shape, "cpu"), torch.Generator().manual_seed(seed)
        for _ in range(3):
            np.testing.assert_allclose(stream.next()[0], torch.randn(shape, generator=generator), atol=1e-5)


@pytest.mark.parametrize("rng", RNGS)
def test_an_images_noise_does_not_depend_on_its_batch(rng):
    batch, *singles = (NoiseStream(seeds, (4, 5, 7), rng) for seeds in ([7, 8], [7], [np.int64(8)]))
    for _ in range(3):
        noise = batch.next()
        assert (noise.shape, noise.dtype) == ((2, 4, 5, 7), np.float32)
        np.testing.assert_array_equal(noise, np.concatenate([single.next() for single in singles]))


@pytest.mark.parametrize(
    ("seed", "rng", "message"), [(-1, "cpu", "seed"), (2**64, "philox", "seed"), (0, "gpu", "philox or cpu")]
)
def test_bad_settings_are_refused(seed, rng, message):
    with pytest.raises(RequestError, match=message):
        NoiseStream([seed], (4, 8, 8), rng)
