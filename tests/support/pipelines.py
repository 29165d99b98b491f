"""Opening pipelines on any back end, watching what they do to it, and comparing their pictures with diffusers'."""

import weakref
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from impasto.engines.engine import Engine
from impasto.engines.profile import Range, parse_profile
from impasto.engines.store import EngineStore
from impasto.engines.tuned_kernels import KernelChoices
from impasto.pipeline.batching import BatchPipeline
from impasto.pipeline.builds.tune import build
from impasto.pipeline.layout import MemorySavings, lay_out
from support.internals import setup_of

HOST_CUDA = "cuda-on-host"  # the cuda back end with torch's CPU ops as its kernels
CARD = pytest.param("cuda", marks=pytest.mark.gpu)
on_cpus = pytest.mark.parametrize("device", ["reference", "cpu"])
on_every_device = pytest.mark.parametrize("device", ["reference", "cpu", HOST_CUDA, CARD])
_SLOWER = [pytest.param(device, marks=pytest.mark.full) for device in ("reference", HOST_CUDA)]
on_the_cpu_first = pytest.mark.parametrize("device", ["cpu", *_SLOWER, CARD])

PROMPT = "a red fox in the snow"
QUICK = {"width": 64, "height": 64, "steps": 2, "cfg_scale": 3, "seed": 7}

# The mean difference from float32 diffusers, in levels of 255. Another prompt or seed moves a picture by over 10.
LIMITS = {"f32": 0.03, "f16": 2.5, "bf16": 8}


def load(model, device, **options):
    """In float32 on the CPU and in float16 on cuda, unless `options` say otherwise."""
    options = {"precision": "f16" if device.startswith("cuda") else "f32", "threads": 1} | options
    if device != HOST_CUDA:
        return BatchPipeline.load(model, device=device, **options)
    from support.cards import InterpretedBackend

    with mock.patch("impasto.pipeline.devices.open_backend", return_value=InterpretedBackend(triton=False)):
        return BatchPipeline.load(model, **options)


def draw(pipe, prompt=PROMPT, **settings):
    """[images, height, width, 3] in bytes."""
    return np.stack(pipe.generate(prompt, **QUICK | settings).images)


def expected(oracle, prompt=PROMPT, *, steps=2, cfg_scale=3, seed=7, **settings):
    """What `draw` with rng="cpu" should give, from a diffusers pipeline. Further settings are diffusers'."""
    with exact_float32():
        images = oracle(
            prompt=prompt,
            num_inference_steps=steps,
            guidance_scale=cfg_scale,
            generator=torch.Generator().manual_seed(seed),
            **({} if "image" in settings else {"width": 64, "height": 64}) | settings,
        ).images
    return images if torch.is_tensor(images) else np.stack(images)


def with_scheduler(oracle, kind=None, **config):
    """A copy that shares the networks."""
    scheduler = (kind or type(oracle.scheduler)).from_config(oracle.scheduler.config, **config)
    return recast(oracle, type(oracle), scheduler=scheduler)


def recast(oracle, kind, **parts):
    options = {"add_watermarker": False} if "XL" in kind.__name__ else {"requires_safety_checker": False}
    copy = kind(**oracle.components | parts, **options)
    copy.set_progress_bar_config(disable=True)
    return copy


def difference(got, want):
    assert got.shape == want.shape
    return float(np.abs(got.astype(np.float32) - want).mean())


def assert_same_picture(got, want, precision="f32"):
    assert want.std() > 10
    print(f"{(error := difference(got, want)):.3f} of 255 in {precision}")
    assert error < LIMITS[precision]


@contextmanager
def exact_float32():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@contextmanager
def encoder_means():
    """diffusers then takes the mean of a picture's latent, as Impasto does, where it would draw a sample."""
    from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

    with mock.patch.object(DiagonalGaussianDistribution, "sample", lambda self, generator=None: self.mean):
        yield


def blots(width, height, seed=1):
    """A picture of smooth random colours."""
    colours = np.random.default_rng(seed).integers(0, 256, (height // 8 + 1, width // 8 + 1, 3), np.uint8)
    return Image.fromarray(colours).resize((width, height))


def force_savings(monkeypatch, **savings):
    """Jobs give up exactly this."""
    monkeypatch.setattr(
        "impasto.pipeline.pipeline.lay_out",
        lambda *given, **more: lay_out(*given[:-1], MemorySavings(**savings), **more),
    )


def build_engine(pipe, spec):
    engine, built = build(setup_of(pipe), parse_profile(spec), EngineStore(), lambda event: None)
    assert built
    return engine


def store_engine(pipe, spec):
    """An engine that was not tuned, for tests of which one runs."""
    setup = setup_of(pipe)
    width = setup.model.architecture.unet.context_width
    return EngineStore().save(Engine(parse_profile(spec), setup.target, width, 8, KernelChoices(), Range(1, 2, 3)))


class Watch:
    """Logs a pipeline's costly calls to its back end, and the memory that is really alive after each."""

    COSTLY = ("load", "bind", "compile", "measure", "resize_arena")

    def __init__(self, pipe):
        self.backend, self.calls, self.peak_bytes = setup_of(pipe).backend, [], 0
        self.weights, self.programs = weakref.WeakSet(), weakref.WeakSet()
        for name in self.COSTLY:
            setattr(self.backend, name, self._logged(name, getattr(self.backend, name)))

    @property
    def held_bytes(self):
        return self.backend.arena_bytes + sum(weights.nbytes for weights in self.weights)

    def take(self):
        calls, self.calls = self.calls, []
        return calls

    def _logged(self, name, method):
        def call(*arguments):
            self.calls.append(name)
            result = method(*arguments)
            if name in ("load", "bind"):
                (self.weights if name == "load" else self.programs).add(result)
            self.peak_bytes = max(self.peak_bytes, self.held_bytes)
            return result

        return call
