"""Seeded normal noise that repeats other tools' values, on any device and without torch."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from impasto.backends.base import Array, Backend
from impasto.errors import RequestError

MAX_SEED = 2**64 - 1

_LOW_WORD = 0xFFFFFFFF


class _Philox:
    """A1111's "NV" source: Philox4x32-10 (Salmon et al. 2011) with the counter (draw, 0, element, 0).

    NumPy's own Philox is the 4x64 variant, which gives other numbers.
    """

    _BLOCK = 16384  # elements at a time, so that the working arrays stay in cache

    def __init__(self, seed: int) -> None:
        self._keys = [
            (np.uint32((seed + i * 0x9E3779B9) & _LOW_WORD), np.uint32(((seed >> 32) + i * 0xBB67AE85) & _LOW_WORD))
            for i in range(10)
        ]
        self.seed, self.draw = seed, 0

    def fill(self, out: NDArray[np.float32]) -> None:
        for start in range(0, out.size, self._BLOCK):
            block = out[start : start + self._BLOCK]
            first, second = self._words(np.arange(start, start + block.size, dtype=np.uint32))
            # The logarithm needs float64: near 1, float32 would lose the small radii.
            radius = np.sqrt((-2 * np.log((first + 0.5) * 2.0**-32)).astype(np.float32))
            angle = (second.astype(np.float32) + np.float32(0.5)) * np.float32(math.tau * 2.0**-32)
            np.multiply(radius, np.sin(angle), out=block)
        self.draw += 1

    def _words(self, elements: NDArray[np.uint32]) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
        zero = np.zeros(1, np.uint32)
        c0, c1, c2, c3 = np.array([self.draw], np.uint32), zero, elements, zero
        for k0, k1 in self._keys:
            p_high, p_low = _wide_product(c0, 0xD2511F53)
            q_high, q_low = _wide_product(c2, 0xCD9E8D57)
            c0, c1, c2, c3 = q_high ^ (c1 ^ k0), q_low, p_high ^ (c3 ^ k1), p_low
        return c0, c1


def _wide_product(words: NDArray[np.uint32], factor: int) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
    product = words.astype(np.uint64)
    product *= np.uint64(factor)
    product >>= np.uint64(32)
    return product.astype(np.uint32), words * np.uint32(factor)


class _TorchCpu:
    """torch.randn on a CPU generator: MT19937 and Box-Muller, with separate paths below and from 16 elements."""

    def __init__(self, seed: int) -> None:
        # RandomState seeds MT19937 the way torch does, and NumPy has frozen its stream.
        self._twister = np.random.RandomState(seed & _LOW_WORD)
        self._spare: list[float] = []

    def fill(self, out: NDArray[np.float32]) -> None:
        if out.size < 16:
            out[:] = [self._one() for _ in range(out.size)]
            return
        whole = out.size - out.size % 16
        out[:whole] = self._groups_of_16(self._words(out.size)[:whole])
        if whole < out.size:
            out[-16:] = self._groups_of_16(self._words(16))

    def _words(self, count: int) -> NDArray[np.uint32]:
        return self._twister.randint(0, 2**32, count, dtype=np.uint32)

    @staticmethod
    def _groups_of_16(words: NDArray[np.uint32]) -> NDArray[np.float32]:
        uniform = ((words & 0xFFFFFF).astype(np.float32) * np.float32(2.0**-24)).reshape(-1, 2, 8)
        radius = np.sqrt(-2 * np.log(1 - uniform[:, 0]))
        angle = np.float32(math.tau) * uniform[:, 1]
        return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).ravel()

    def _one(self) -> float:
        """Values come in pairs, and the second waits for the next request, even across draws."""
        if not self._spare:
            u, v = ((int(high) << 32 | int(low)) % 2**53 / 2**53 for high, low in self._words(4).reshape(2, 2))
            radius = math.sqrt(-2 * math.log1p(-v))
            self._spare = [radius * math.sin(math.tau * u), radius * math.cos(math.tau * u)]
        return self._spare.pop()


_GENERATORS: dict[str, type[_Philox | _TorchCpu]] = {"philox": _Philox, "cpu": _TorchCpu}
RNGS = tuple(_GENERATORS)


class Variation(NamedTuple):
    """A second seed, toward whose noise an image's first noise is turned."""

    seed: int
    strength: float

    def applied(self, noise: NDArray[np.float32], rng: str) -> NDArray[np.float32]:
        """A1111's spherical blend, which takes each column of each channel of [c, height, width] as one vector."""
        other = NoiseStream([self.seed], noise.shape, rng).next()[0].astype(np.float64)
        lengths = np.linalg.norm(noise, axis=1, keepdims=True) * np.linalg.norm(other, axis=1, keepdims=True)
        angle = np.arccos(np.clip((noise * other).sum(axis=1, keepdims=True) / lengths, -1, 1))
        sine, shares = np.sin(angle), (1 - self.strength, self.strength)
        own, its = (np.where(sine < 1e-3, share, np.sin(share * angle) / np.maximum(sine, 1e-3)) for share in shares)
        return np.asarray(own * noise + its * other, np.float32)


class NoiseStream:
    """Successive draws for a batch. Each image has its own generator, so its noise does not depend on the batch."""

    def __init__(self, seeds: Sequence[int], shape: Sequence[int], rng: str = "philox") -> None:
        if rng not in _GENERATORS:
            raise RequestError(f"Unknown rng {rng!r}. Choose {' or '.join(RNGS)}.")
        for seed in seeds:
            if not 0 <= seed <= MAX_SEED:
                raise RequestError(f"A seed must be from 0 to {MAX_SEED}, not {seed}.")
        self._kind, self._seeds, self._shape = _GENERATORS[rng], [operator.index(seed) for seed in seeds], tuple(shape)
        self.restart()

    def restart(self, delta: int = 0) -> None:
        """Draw from the start of the seeds that lie `delta` above the images' own, as A1111's noise seed delta does."""
        self._generators = [self._kind((seed + delta) % (MAX_SEED + 1)) for seed in self._seeds]

    def next(self) -> NDArray[np.float32]:
        """A new [len(seeds), *shape] array."""
        noise = np.empty((len(self._generators), *self._shape), np.float32)
        for generator, image in zip(self._generators, noise, strict=True):
            generator.fill(image.reshape(-1))
        return noise

    def next_on(self, backend: Backend) -> Array:
        """As `next`, on a device. One that draws the noise itself gives the same values, but for their last bit."""
        own = [each for each in self._generators if isinstance(each, _Philox)]
        if not own or (noise := backend.philox_noise([each.seed for each in own], own[0].draw, self._shape)) is None:
            return backend.upload(self.next())
        for each in own:
            each.draw += 1
        return noise
