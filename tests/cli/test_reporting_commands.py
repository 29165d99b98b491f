"""bench, inspect and doctor."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import internals
from support.internals import set_constants

from impasto.backends.cpu import extension
from impasto.backends.cpu.backend import CpuBackend

SMALL = ("--device", "cpu", "-t", "1", "-W", "64", "-H", "64")


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    set_constants(monkeypatch, op_timing_seconds=0.01)


@pytest.fixture
def one_second_a_call(monkeypatch):
    monkeypatch.setattr("impasto.reports.bench.median_seconds", lambda executor, call: (call(), 1.0)[1])


def test_bench_times_a_step_and_each_op(impasto):
    found = impasto.json("bench", *SMALL, "--ops")
    assert found["milliseconds"] > 0 and found["engine"] is None
    assert found["device"] == "cpu" and "thread" in found["hardware"]
    times = [op["milliseconds"] for op in found["ops"]]
    assert times == sorted(times, reverse=True) and times[-1] > 0
    assert [op["share"] for op in found["ops"]] == pytest.approx([time / sum(times) for time in times])
    assert {"conv", "linear", "attention"} <= {op["op"].split()[0] for op in found["ops"] if op["gflops"]}


def test_bench_needs_no_checkpoint_for_an_architecture(impasto, one_second_a_call):
    text = impasto("bench", "-m", "sd15", "--network", "vae", *SMALL, "-W", "16", "-H", "16").out
    assert text.startswith("sd15 VAE, 16x16") and "1000.00 ms a decode" in text


def test_bench_uses_the_engine_that_generate_would_and_counts_every_call(impasto, one_second_a_call):
    impasto("build", "--profile", "name=near,size=64", "--profile", "name=far,size=32:32:64", *SMALL[:4])
    for flags, engine, calls in (((), "near", 1), (("--engine", "far"), "far", 1), (("--batch-size", "3"), "near", 3)):
        found = impasto.json("bench", *SMALL, *flags)
        assert (found["engine"], found["milliseconds"]) == (engine, 1000 * calls)


def test_bench_refuses_what_cannot_fit(impasto, monkeypatch):
    monkeypatch.setattr(CpuBackend, "free_bytes", lambda self: 1 << 20)
    assert "1.0 MiB free" in impasto.refused("bench", *SMALL)
    assert "unet or vae" in impasto.refused("bench", "--network", "clip", *SMALL)


def test_inspect(impasto, tiny, lora):
    assert impasto.json("inspect", tiny) == impasto.json("inspect", "-m", tiny)
    assert impasto.json("inspect", tiny)["family"] == "sd1"
    assert "diffusers folder" in impasto("inspect").out
    done = impasto("inspect", lora)
    assert "lora, single file" in done.out and "is a LoRA" in done.err


def test_text_from_files_and_users_is_never_markup_or_an_escape(impasto, edited):
    hostile = "[bold]:smile:[/red]\x1b]0;title\x07\x9b2J\r\u202e"
    shown = r"[bold]:smile:[/red]\x1b]0;title\x07\x9b2J\r\u202e"
    model = edited("noted", dict, {"note": f"{hostile}\nName  forged"})
    assert f"note: {shown}\\nName  forged" in impasto("inspect", model).out
    assert impasto.json("inspect", model)["metadata"]["note"].startswith(hostile)
    assert shown in impasto.refused("inspect", hostile)
    assert shown in impasto.run("build", hostile, "--device", "reference").err
    assert "\x1b" not in impasto.refused("inspect", f"--{hostile}", status=2)


def findings(impasto):
    return {finding["name"]: finding for finding in impasto.json("doctor")["findings"]}


def test_doctor_says_what_was_found(impasto, home):
    found = findings(impasto)
    assert found["CPU kernels"]["found"].startswith(extension.choose_isa().name)
    assert (found["Home folder"]["found"], found["Demo model"]["status"]) == (str(home), "ok")
    assert all(finding["fix"] for finding in found.values() if finding["status"] != "ok")


def test_doctor_works_with_nothing_optional(impasto, monkeypatch):
    for module in ("torch", "triton", "cudnn", "pyopencl"):
        monkeypatch.setitem(sys.modules, module, None)
    internals.hide_cpu_extension(monkeypatch)
    found = findings(impasto)
    assert found["CPU kernels"]["status"] == "missing" and "--force-reinstall" in found["CPU kernels"]["fix"]
    for name in ("PyTorch", "Card", "Triton", "cuDNN front end"):
        assert found[name]["status"] == "missing" and 'pip install ".[cuda]"' in found[name]["fix"]
    text = impasto("doctor").out
    assert text.count('pip install ".[cuda]"') == 1 and "pip install pyopencl" in text and "--device reference" in text


@pytest.mark.skipif(sys.platform == "win32", reason="Triton brings a compiler there")
def test_doctor_knows_that_triton_needs_a_c_compiler(impasto, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3.6.0"))
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    found = findings(impasto)["Triton"]
    assert found["status"] == "problem" and "C compiler" in found["found"] and "gcc" in found["fix"]


def test_doctor_names_what_is_broken(impasto, home, monkeypatch):
    (home / "engines").mkdir()
    (home / "engines" / "x.engine.json").write_text("{")
    Path("triton.py").write_text("raise OSError('libtriton is not there')")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "triton", raising=False)
    monkeypatch.setenv("IMPASTO_CPU_ISA", "mmx")
    found = findings(impasto)
    assert found["Damaged file"]["found"] == "x.engine.json"
    assert "libtriton" in found["Triton"]["found"] and "IMPASTO_CPU_ISA" in found["CPU kernels"]["fix"]
    monkeypatch.setenv("IMPASTO_HOME", "triton.py/home")
    assert "IMPASTO_HOME" in findings(impasto)["Home folder"]["fix"]
