"""Engines made without tuning, for tests of what stores and chooses them."""

from impasto.engines.engine import Engine, Target
from impasto.engines.profile import Range, parse_profile
from impasto.engines.tuned_kernels import KernelChoices
from impasto.graph.signature import Signature

TARGET = Target("sd15", "Test chip, kernels 1", "f32")
CHOICES = {
    Signature("conv out=320 x=320 weight bias stride=1 pad=1", (2, 64, 64)): "winograd",
    Signature("attention out=320 q=320 k=320 v=320 heads=8 cross", (2, 4096, 77)): "short keys",
}


def engine(spec, target=TARGET, memory=3000, choices=CHOICES):
    return Engine(parse_profile(spec), target, 768, 8, KernelChoices(choices), Range(100, 200, memory))
