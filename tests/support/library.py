"""Runs the C library's programs. By default they are built with the sanitizers, so each run also looks for leaks.

IMPASTO_C_BUILD names another build's folder, and IMPASTO_C_LAUNCHER what its programs run under, such as qemu-aarch64.
"""

import io
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from impasto import Pipeline
from impasto.bundle.contents import BundleSpec
from impasto.bundle.writing import write_bundle
from impasto.checkpoints.convert import convert
from impasto.checkpoints.loading import open_checkpoint
from support.checkpoints import scratch

ROOT = Path(__file__).parents[2]
# The demo's architecture at 64x64, for 150 tokens and 8 steps, as the first release of the format wrote it.
SAMPLE = ROOT / "tests" / "samples" / "bundles" / "v1.impasto"
PROMPT = "a red circle and a (blue:1.3) square, on a [white] background"
LAUNCHER = shlex.split(os.environ.get("IMPASTO_C_LAUNCHER", ""))
OK, CANCELLED, INVALID_ARGUMENT, IO_ERROR, DAMAGED_FILE, UNSUPPORTED, OUT_OF_MEMORY, NOT_FINITE = range(8)

_FLAGS = {"negative_prompt": "-n", "width": "-W", "height": "-H", "image": "-i"}


@cache
def build_folder():
    if given := os.environ.get("IMPASTO_C_BUILD"):
        return Path(given).absolute()
    if sys.platform != "linux" or not all(map(shutil.which, ("bash", "cmake", "cc", "c++"))):
        pytest.skip("building the C library with the sanitizers needs Linux, CMake and a compiler")
    subprocess.run(["bash", ROOT / "native" / "tests" / "run.sh", "library"], check=True)
    return ROOT / "build" / "native-asan"


def program(name):
    return next(path for ending in ("", ".exe") if (path := build_folder() / f"{name}{ending}").exists())


def run(name, *words, given="", status=0):
    done = subprocess.run([*LAUNCHER, program(name), *map(str, words)], input=given.encode(), capture_output=True)
    out, err = (text.decode().replace("\r\n", "\n") for text in (done.stdout, done.stderr))
    assert status is None or (done.returncode == status and "Sanitizer" not in err), err
    return subprocess.CompletedProcess(done.args, done.returncode, out, err)


def impasto_run(bundle, checkpoint, prompt, *words, status=0):
    return run("impasto-run", prompt, "--bundle", bundle, "-m", checkpoint, *words, status=status)


def driver(*words, given=""):
    """The lines that native/tests/library.cpp prints."""
    return run("tests/library_tests", *words, given=given).stdout.splitlines()


class Drawn(NamedTuple):
    pixels: np.ndarray
    device: str
    notes: str


def draw(folder, bundle, checkpoint, prompt=PROMPT, *words, **settings):
    """impasto-run's picture, for settings as `Pipeline.generate` takes them."""
    flags = []
    for name, value in settings.items():
        if isinstance(value, Image.Image):
            value.save(value := folder / f"{name}.{'pgm' if name == 'mask' else 'ppm'}")
        flags += (_FLAGS.get(name, f"--{name.replace('_', '-')}"), value)
    output = folder / "drawn.png"
    done = impasto_run(bundle, checkpoint, prompt, "-t", 2, "-o", output, "--force", *flags, *words)
    return Drawn(np.asarray(Image.open(output)), done.stdout.partition(", on ")[2].strip(), done.stderr)


def refusal(bundle, checkpoint, *words, prompt=PROMPT):
    """impasto-run's last words, when asked only how much memory the job takes."""
    return impasto_run(bundle, checkpoint, prompt, "--memory", "--steps", 2, *words, status=1).stderr


def pythons(checkpoint, prompt=PROMPT, load=None, **settings):
    pipe = Pipeline.load(checkpoint, device="cpu", threads=1, **{"precision": "f32"} | (load or {}))
    return np.asarray(pipe.generate(prompt, **{"width": 64, "height": 64} | settings).images[0])


def assert_same_pixels(got, want):
    """Within 1 of 255, and only where rounding tips a value over."""
    gaps = np.abs(got.astype(int) - want)
    assert gaps.max() <= 1 and gaps.mean() < 0.05, (gaps.max(), gaps.mean())
    assert want.std() > 2, "the picture is flat"


@cache
def demo_file(name="demo.safetensors", stored_type="auto"):
    convert(open_checkpoint(None), path := Path(scratch().name) / name, stored_type)
    return path


def export(path, checkpoint, sizes=((64, 64),), **options):
    opened = open_checkpoint(checkpoint)
    spec = BundleSpec(
        opened.architecture, opened.training, sizes, **{"tokens": 75, "opencl": False, "steps": 8} | options
    )
    write_bundle(path, spec)
    return path


def members_of(bundle):
    with zipfile.ZipFile(bundle) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return stream.getvalue()
