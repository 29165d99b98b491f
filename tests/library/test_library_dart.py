"""The Dart package, with the Dart SDK. It needs a build without the sanitizers, named in IMPASTO_C_BUILD."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from support import library
from support.library import SAMPLE, assert_same_pixels, demo_file, pythons
from support.loras import write_lora

from impasto.checkpoints.loading import open_checkpoint


@pytest.mark.full
@pytest.mark.skipif(
    not shutil.which("dart") or "IMPASTO_C_BUILD" not in os.environ or bool(library.LAUNCHER),
    reason="it needs dart, and this machine's build in IMPASTO_C_BUILD",
)
def test_the_package_draws_pythons_pixels(tmp_path):
    def dart(*words):
        done = subprocess.run(["dart", *map(str, words)], cwd=package, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    package = shutil.copytree(library.ROOT / "bindings" / "dart", tmp_path / "package")
    lora = write_lora(tmp_path / "ink.safetensors", open_checkpoint(demo_file()).architecture, size=0.1)
    dart("--suppress-analytics", "pub", "get", "--offline", "--no-example")
    assert (
        dart("test/impasto_test.dart", library.program("libimpasto.so"), SAMPLE, demo_file(), lora, tmp_path)
        == "passed\n"
    )

    drawn, repainted = (
        np.fromfile(tmp_path / f"{name}.rgb", np.uint8).reshape(64, 64, 3) for name in ("drawn", "repainted")
    )
    assert_same_pixels(drawn, pythons(demo_file(), "a red círcle 🦊", negative_prompt="blue", steps=3, seed=2**64 - 2))
    mask = Image.fromarray(np.repeat(np.uint8([255, 0]), [64 * 24, 64 * 40]).reshape(64, 64))
    settings = {"image": Image.fromarray(drawn), "mask": mask, "strength": 0.5, "steps": 4, "cfg_scale": 3, "seed": 9}
    settings |= {
        "sampler": "euler_a",
        "scheduler": "karras",
        "rng": "cpu",
        "clip_skip": 2,
        "loras": {lora: (0.25, 0.5)},
    }
    assert_same_pixels(repainted, pythons(demo_file(), "a green star", load={"precision": "auto"}, **settings))
