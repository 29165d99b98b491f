"""build, explain, memory and bench on diffusion transformers."""

import pytest
from support.internals import set_constants
from support.transformers import FAMILIES, small_file

from impasto._shell import words_of

CPU = ("--device", "cpu", "-t", 1)
SMALL = ("-W", 32, "-H", 32, *CPU)


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    """Timing kernels is the slow part of a build, and test_tuning.py tests it."""
    monkeypatch.setattr("impasto.backends.cpu.backend.CpuBackend.measure", lambda self, op, kernels, precision: {})


def engine_for(impasto, *words):
    return impasto.json("explain", *words)["passes"][0]["engine"]


def test_a_plain_build_covers_every_prompt_of_every_variant(impasto):
    (built,) = impasto.json("build", "z-image", "--profile", "size=32", *CPU)["engines"]
    assert built["profile"] == "name=32x32,size=32,batch=1,tokens=1:128:512,guided=no"
    for more in (("--tokens", 1), ("--tokens", 600, "--variant", "base")):
        assert engine_for(impasto, "-m", "z-image", *more, *SMALL) == "32x32"
    assert "32x32, 1 image, up to 512 tokens" in impasto("engines", "list").out


def test_schnell_shares_an_engine_with_dev_and_a_guided_model_gets_its_own(impasto):
    impasto("build", small_file("flux1"), "--profile", "size=32", *CPU)
    said = impasto("explain", "-m", small_file("flux1-schnell"), *SMALL).out
    assert "1 image, 256 tokens: engine 32x32 " in said
    for variant in ("distilled", "base"):
        impasto("build", small_file("flux2"), "--variant", variant, "--profile", "size=32", *CPU)
    chosen = [
        engine_for(impasto, "-m", small_file("flux2"), "--variant", each, *SMALL) for each in ("distilled", "base")
    ]
    assert chosen == ["32x32", "32x32_guided"]


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("z-image", ("--tokens", 300, "--batch-size", 2)),
        ("flux2", ("--reference", "64x48", "--reference", "32x32", "--cfg-scale", 3)),
    ],
)
def test_the_suggested_build_covers_the_job(impasto, name, more):
    job = ("-m", small_file(name), *more, *SMALL)
    (missed,) = impasto.json("explain", *job)["passes"]
    impasto(*words_of(missed["build_command"])[1:])
    assert missed["engine"] is None and engine_for(impasto, *job)


def test_reference_pictures_count_as_tokens(impasto):
    model = ("-m", small_file("flux2"))
    (built,) = impasto.json("build", *model, "--profile", "size=32", "--reference", "64x48", *CPU)["engines"]
    assert built["profile"] == "name=32x32_r12,size=32,batch=1,tokens=1:524:524,guided=no"
    assert engine_for(impasto, *model, "--reference", "64x48", *SMALL) == "32x32_r12"
    said = " ".join(impasto("explain", *model, "--reference", "64x64", *SMALL).out.split())
    assert "528 tokens are 4 above its range (up to 524 tokens)" in said and "chunk" not in said


def test_what_cannot_be_built_is_named(impasto):
    outcome = impasto.run("build", "flux1", "--profile", "size=520", *CPU)
    assert outcome.status == 1 and "multiples of 16, and the profile has 520; use 528" in outcome.err
    assert "takes no reference pictures" in impasto.run("build", "z-image", "--reference", "64x64", *CPU).err
    assert "Choose from: turbo, base" in impasto.refused("explain", "-m", "z-image", "--variant", "dev")
    assert "names an architecture" in impasto.refused("memory", "-m", "flux1", "--text-encoder", "t5.safetensors")
    assert "cannot be 0x5" in impasto.refused("memory", "-m", "flux1", "--reference", "0x5")


@pytest.mark.parametrize("name", FAMILIES)
def test_bench_times_a_transformer(impasto, name, monkeypatch):
    set_constants(monkeypatch, op_timing_seconds=0.0)
    more = ("--reference", "32x32") if name == "flux2" else ()
    said = impasto("bench", "-m", small_file(name), *more, *SMALL).out
    assert " transformer, 32x32" in said and "ms a step" in said
