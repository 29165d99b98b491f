"""The C library's OpenCL: on PoCL, and with drivers that are absent, wrong, small or that crash."""

import ctypes.util
import json
import subprocess

import pytest
from support import library
from support.checkpoints import tiny_file
from support.library import (
    PROMPT,
    SAMPLE,
    assert_same_pixels,
    demo_file,
    draw,
    driver,
    export,
    members_of,
    pythons,
    zipped,
)
from support.loras import write_lora
from support.pipelines import blots

from impasto.checkpoints.convert import convert
from impasto.checkpoints.loading import open_checkpoint

QUICK = {"steps": 2, "seed": 1}
full = pytest.mark.full
pytestmark = pytest.mark.skipif(bool(library.LAUNCHER), reason="the drivers are this machine's")


@pytest.fixture
def pocl(kernel_cache, monkeypatch):
    if not (ctypes.util.find_library("OpenCL") and ctypes.util.find_library("pocl")):
        pytest.skip("the system has no PoCL (Debian: pocl-opencl-icd)")
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")  # PoCL and LLVM leak


@pytest.fixture
def unoptimised(pocl, monkeypatch):
    """PoCL takes up to minutes to optimise a tiled kernel."""
    monkeypatch.setenv("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")


def on_opencl(folder, *words, bundle=SAMPLE, model=None, **settings):
    words = ("--device", "opencl", "--cache", folder / "cache", *words)
    return draw(folder, bundle, model or demo_file(), PROMPT, *words, **QUICK | settings)


def wrapped_driver(folder, **definitions):
    """The system's driver behind tests/support/faulty_opencl.c."""
    built, source = folder / "faulty.so", library.ROOT / "tests" / "support" / "faulty_opencl.c"
    flags = [f"-D{name}={value}" for name, value in definitions.items()]
    real = [] if "CRASH_ON_LOAD" in definitions else ["-Wl,--no-as-needed", "-l:libOpenCL.so.1"]
    subprocess.run(["cc", "-shared", "-fPIC", *flags, source, "-o", built, *real], check=True)
    return "--opencl-library", built


def assert_crashes(folder, *words):
    words = ("--device", "opencl", "--cache", folder / "cache", "--steps", 1, "-o", folder / "never.png", *words)
    assert library.impasto_run(SAMPLE, demo_file(), "", *words, status=None).returncode < 0


def test_after_a_driver_crashes_the_next_start_avoids_it(tmp_path):
    faulty = wrapped_driver(tmp_path, CRASH_ON_LOAD=1)
    assert_crashes(tmp_path, *faulty)
    drawn = on_opencl(tmp_path, *faulty, steps=1, cfg_scale=1)
    assert drawn.device.startswith("CPU") and "the last time that the driver was loaded" in drawn.notes
    assert_crashes(tmp_path, *faulty, "--retry-opencl")


@full
def test_without_a_driver_the_cpu_takes_over(tmp_path):
    drawn = on_opencl(tmp_path, "--opencl-library", tmp_path / "absent.so")
    assert drawn.device.startswith("CPU") and "no driver loads" in drawn.notes
    assert_same_pixels(drawn.pixels, pythons(demo_file(), **QUICK))


@full
def test_pocl_draws_pythons_pixels_and_keeps_its_kernels(tmp_path, pocl):
    settings = {"image": blots(64, 64), "negative_prompt": "red BREAK blue"}
    for _ in range(2):
        drawn = on_opencl(tmp_path, **settings)
        assert drawn.device.startswith("OpenCL") and "CPU runs" not in drawn.notes
        assert_same_pixels(drawn.pixels, pythons(demo_file(), **QUICK, **settings))
        assert {path.suffix for path in (tmp_path / "cache").iterdir()} == {".bin", ".passed"}
        next((tmp_path / "cache").glob("*.bin")).write_bytes(b"damaged")


@full
def test_the_tiled_kernels_of_a_new_bundle(tmp_path, unoptimised):
    drawn = on_opencl(tmp_path, "--opencl-kernels", "tiled", bundle=export(tmp_path / "new.impasto", None, opencl=True))
    assert drawn.device.startswith("OpenCL") and "failed" not in drawn.notes
    assert_same_pixels(drawn.pixels, pythons(demo_file(), **QUICK))


@full
def test_sdxl_in_gguf_blocks(tmp_path, pocl):
    convert(open_checkpoint(tiny_file("sdxl")), model := tmp_path / "model.gguf", "q4_1")
    drawn = on_opencl(tmp_path, bundle=export(tmp_path / "new.impasto", model, opencl=True), model=model, cfg_scale=3)
    assert drawn.device.startswith("OpenCL") and "CPU runs" not in drawn.notes
    assert_same_pixels(drawn.pixels, pythons(model, cfg_scale=3, **QUICK))


@full
def test_streaming_quantised_weights_with_a_lora(tmp_path, pocl):
    lora = write_lora(tmp_path / "ink.safetensors", open_checkpoint(demo_file()).architecture, size=0.1)
    small = wrapped_driver(tmp_path, GLOBAL_MEMORY=7 << 20)
    drawn = on_opencl(tmp_path, *small, "--type", "q5_0", "--lora", lora)
    assert drawn.device.startswith("OpenCL") and "UNet's weights are read at each use" in drawn.notes
    assert_same_pixels(drawn.pixels, pythons(demo_file(), load={"type": "q5_0"}, loras={lora: 1}, **QUICK))


@full
def test_what_the_largest_buffer_cannot_hold_runs_on_the_cpu(tmp_path, pocl):
    drawn = on_opencl(tmp_path, *wrapped_driver(tmp_path, LARGEST_BUFFER=1 << 19))
    assert drawn.device.startswith("OpenCL") and "does not fit OpenCL's memory, so the CPU runs it" in drawn.notes
    assert_same_pixels(drawn.pixels, pythons(demo_file(), **QUICK))


@full
@pytest.mark.parametrize(("new", "note"), [("1.01f * sum;", "gives wrong numbers"), ("nonsense;", "does not build")])
def test_a_wrong_kernel_is_caught(tmp_path, pocl, new, note):
    members = members_of(SAMPLE)
    kernels = json.loads(members["kernels.json"])
    kernels["bodies"]["norm"] = kernels["bodies"]["norm"].replace("return sum;", f"return {new}")
    (tmp_path / "wrong.impasto").write_bytes(zipped(members | {"kernels.json": json.dumps(kernels)}))
    drawn = on_opencl(tmp_path, bundle=tmp_path / "wrong.impasto")
    assert drawn.device.startswith("CPU") and f"kernel norm {note}" in drawn.notes
    assert_same_pixels(drawn.pixels, pythons(demo_file(), **QUICK))


@full
def test_a_gpu_whose_compiler_crashes_on_tiles_gets_the_plain_kernels(tmp_path, unoptimised):
    faulty = wrapped_driver(tmp_path, POSE_AS_GPU=1, CRASH_ON_SOURCE='"#define STAGED 1"')
    assert_crashes(tmp_path, *faulty)
    drawn = on_opencl(tmp_path, *faulty)
    assert drawn.device.startswith("OpenCL") and "Its plain kernels take over" in drawn.notes
    assert_same_pixels(drawn.pixels, pythons(demo_file(), **QUICK))


@full
def test_a_driver_that_fails_in_mid_job(tmp_path, pocl):
    on_opencl(tmp_path)  # so that no trial is left to fail
    drawn = on_opencl(tmp_path, *wrapped_driver(tmp_path, FAIL_AT_LAUNCH=200))
    assert drawn.device.startswith("CPU") and "error -5 while starting a kernel" in drawn.notes
    assert_same_pixels(drawn.pixels, pythons(demo_file(), **QUICK))


@full
def test_jobs_with_cancels_leave_no_marker_and_the_same_picture(tmp_path, pocl):
    lora = write_lora(tmp_path / "ink.safetensors", open_checkpoint(demo_file()).architecture, size=0.1)
    assert len(driver("jobs", SAMPLE, demo_file(), lora, tmp_path / "cache", 10, 0, 1)) == 2
    assert {path.suffix for path in (tmp_path / "cache").iterdir()} == {".bin", ".passed"}
