"""The kernels under a simulator that reports accesses out of bounds, races and reads of uninitialised memory."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from impasto.backends.opencl.tiles import ATTENTION_TILES, PRODUCT_TILES

pytestmark = pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs oclgrind")
UNTILED = [(kind, "opencl") for kind in ("pointwise", "group norm", "norm", "copy tokens")] + [("attention", "plain")]


def complaints(forms, *edit, uninitialised=False):
    """Tracking uninitialised values is ten times slower: it lacks an instruction that the optimiser emits."""
    checks = ["--data-races", "--uniform-writes", "--local-mem-size", "32768", "--max-errors", "5"]
    checks += ["--uninitialized", "--build-options", "-cl-opt-disable"] * uninitialised
    command = ["oclgrind", *checks, sys.executable, "-m", "support.grind", json.dumps(forms), *edit]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYOPENCL_NO_CACHE": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_the_kernels_with_barriers_are_clean_and_a_missing_barrier_is_noticed():
    forms = [("attention", "32x32", "f32", False, "", 8), ("product", "direct 32x64/2", "f32", False, "float16")]
    forms += [("group norm", "opencl", "f32", False), ("norm", "opencl", "f32", True)]
    sound, edited = complaints(forms, "common", "value;\n  SYNC;", "value;").split("Edited.\n")
    assert not sound and "data race" in edited


@pytest.mark.full
@pytest.mark.parametrize(
    "form",
    [
        *((*kernel, "f32", True) for kernel in UNTILED),
        ("rope", "opencl", "f32", False),
        ("attention", "32x32", "f32", True, "", 7, True),
        *(
            ("product", kernel, "f32", False, "float16")
            for kernel in ("direct 32x64/2", "direct plain", "winograd2 32x64")
        ),
    ],
    ids=str,
)
def test_no_source_reads_what_was_never_written(form):
    assert not complaints([form], uninitialised=True)


@pytest.mark.full
@pytest.mark.parametrize(("precision", "ragged"), [("f32", False), ("f16", True)])
def test_every_untiled_kernel_is_clean(precision, ragged):
    assert complaints([(*kernel, precision, ragged) for kernel in UNTILED]) == ""


@pytest.mark.full
@pytest.mark.parametrize("tile", PRODUCT_TILES)
def test_every_product_tile_is_clean(tile):
    assert complaints([("product", f"direct {tile}", "f32", False, "float16")]) == ""


@pytest.mark.full
@pytest.mark.parametrize(
    "form",
    [
        ("direct 32x64/2", "f16", True, "q4_1"),
        ("direct plain", "f32", False, "q6_k"),
        ("direct 32x64", "f32", False, "int8"),
        ("winograd4 32x64", "f32", False, "float16"),
        ("winograd2 32x128", "f16", False, "q8_0"),
    ],
    ids=str,
)
def test_other_products_are_clean(form):
    assert complaints([("product", *form)]) == ""


@pytest.mark.full
@pytest.mark.parametrize(("tile", "head"), [*((tile, 40) for tile in ATTENTION_TILES), ("64x64", 7), ("32x64", 160)])
def test_every_attention_tile_is_clean(tile, head):
    assert complaints([("attention", tile, "f32", head % 4 > 0, "", head)]) == ""
