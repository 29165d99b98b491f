"""Kernels that fail on a device, and the cache of those that pass."""

from dataclasses import replace

import pytest
from support.internals import forbid_opencl_compiling, load_binary
from support.op_cases import KINDS, OP_LIMITS, op_error, random_op

from impasto.backends.opencl import self_test, variants
from impasto.backends.opencl.backend import OpenClBackend
from impasto.backends.opencl.child import ChildDiedError, ask
from impasto.backends.opencl.context import Context, cache_folder
from impasto.backends.opencl.lowering import Form, lower
from impasto.backends.opencl.self_test_cases import samples


@pytest.fixture
def spoil(monkeypatch, unoptimised):
    def edit(name, old, new):
        assert old in variants.sources()[name]
        monkeypatch.setitem(variants.sources(), name, variants.sources()[name].replace(old, new))

    return edit


def note_from(device, kind, kernel):
    """The op runs twice, is right both times, and the user is told once."""
    backend = OpenClBackend(device)
    op = random_op(kind, 2, backend)
    assert all(op_error(backend, op, kernel, "f32") < OP_LIMITS["f32"] for _ in range(2))
    (note,) = backend.take_notes()
    assert device.name in note
    return note


def test_a_simpler_kernel_takes_over_from_one_that_does_not_build(device, spoil):
    spoil("attention", "fmax(high, exchange[i * DOWN + down][other])", "no_sub_group_reduce_max(high)")
    note = note_from(device, "attention", "32x32")
    assert "kernel attention [" in note and "does not build" in note
    assert "attention.cl:" in note and "no_sub_group_reduce_max" in note
    assert "The simpler kernel 'plain' takes over" in note


def test_the_cpu_takes_over_from_a_kernel_that_miscomputes(device, spoil):
    spoil("norm", "squares += total(d * d)", "squares += d.x * d.x")
    note = note_from(device, "norm", "opencl")
    assert "kernel norm [" in note and "wrong numbers" in note and "The CPU" in note


def test_a_crash_of_the_compiler_ends_only_the_trial(device, spoil):
    spoil("norm", "KERNEL", "#pragma clang __debug crash\nKERNEL")
    note = note_from(device, "norm", "opencl")
    assert "kernel norm [" in note and "crashed" in note and "while building it" in note and "The CPU" in note


def test_a_child_that_hangs_is_ended(tmp_path, monkeypatch):
    (tmp_path / "hanging_driver.py").write_text("import threading\ndef serve(request): threading.Event().wait()")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ChildDiedError, match="hung"):
        list(ask("hanging_driver", None, 0.2))


def test_the_work_group_limit_is_asked_per_kernel(device, monkeypatch):
    class Cramped:
        def __init__(self, program, name):
            pass

        def get_work_group_info(self, what, device):
            return 32

    monkeypatch.setattr(self_test.cl, "Kernel", Cramped)
    assert "allows it 32" in self_test.examine(Form("pointwise", "opencl", "f32", False), Context(device))[0]


def test_what_passed_once_is_neither_tried_nor_compiled_again(backend, monkeypatch):
    monkeypatch.setattr("impasto.backends.opencl.self_test.ask", None)
    forbid_opencl_compiling(monkeypatch)
    assert op_error(backend, random_op("norm", 0, backend), "opencl", "f32") < OP_LIMITS["f32"]
    for update in ({"driver": "newer"}, {"version": "OpenCL 3.0 v1.r44p0"}):
        assert cache_folder(replace(backend.chip, **update)) != cache_folder(backend.chip)


def test_a_damaged_binary_never_reaches_the_driver(backend, tmp_path, monkeypatch):
    sound = next(cache_folder(backend.chip).glob("norm-*.bin"))
    (torn := tmp_path / "torn.bin").write_bytes(sound.read_bytes()[:-1])
    assert load_binary(backend.context, sound)
    monkeypatch.setattr(self_test.cl, "Program", None)
    assert load_binary(backend.context, torn) is None


@pytest.mark.full
def test_a_damaged_binary_is_replaced(backend):
    paths = list(cache_folder(backend.chip).glob("norm-*.bin"))
    for path in paths:
        path.write_bytes(path.read_bytes()[:200])
    assert op_error(backend, random_op("norm", 0, backend), "opencl", "f32") < OP_LIMITS["f32"]
    assert any(path.stat().st_size > 200 for path in paths)


@pytest.mark.parametrize("kind", KINDS)
def test_a_trial_covers_every_variant_that_an_op_runs(kind):
    from support.opencl import H100

    backend = OpenClBackend(H100)
    for seed in range(12):
        op, precision = random_op(kind, seed, backend), backend.precisions[seed % 3 == 0]
        for kernel in backend.kernels(op, precision):
            form = Form.of(op, kernel, precision, None)
            assert {each.variant for each in lower(op, kernel, form, H100)} <= set(self_test.variants_of(form, H100))
            assert {Form.of(sample, form.kernel, precision, None) for sample in samples(form)} == {form}
