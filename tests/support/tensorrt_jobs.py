"""Small jobs of the demo model on `--device tensorrt`, whether that is real or a fake."""

from functools import cache

import numpy as np

import impasto
from impasto.cli.main import main

PROFILES = ("name=small,size=32:32:64,batch=1:1:2", "name=large,size=32:64:96")
QUICK = {"width": 32, "height": 32, "steps": 2, "seed": 7}
HIRES = QUICK | {"height": 40, "hires_scale": 2, "hires_steps": 2, "batch_size": 2}
LONG = "a red circle " * 30  # two chunks, so the negative has a call of its own


def build(*more, precision="f32"):
    profiles = (word for spec in PROFILES for word in ("--profile", spec))
    assert main(["build", "--device", "tensorrt", "--precision", precision, *profiles, *more]) == 0


def load(precision="f32", **options):
    return impasto.Pipeline.load(device="tensorrt", precision=precision, **options)


def difference(result, prompt, lora_dir=(), **settings):
    """From the reference back end, in levels of 255."""
    want = np.stack(reference(lora_dir).generate(prompt, **settings).images).astype(np.float32)
    assert want.std() > 10
    return np.abs(np.stack(result.images) - want).mean()


@cache
def reference(lora_dir):
    return impasto.Pipeline.load(device="reference", lora_dir=lora_dir)
