"""Fitting a job under max_memory, freeing, and carrying on after a failure."""

import errno
import gc
import itertools
import os
import re
import shutil
import threading
import weakref
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.checkpoints import tiny_file
from support.internals import bound_stages, executor_of, loaded_weights, setup_of
from support.loras import write_lora
from support.pipelines import (
    CARD,
    HOST_CUDA,
    PROMPT,
    QUICK,
    Watch,
    assert_same_picture,
    blots,
    build_engine,
    draw,
    force_savings,
    load,
    on_every_device,
)

from impasto import ImpastoError, ModelError, OutOfMemoryError, Progress
from impasto.backends.cuda.backend import CudaBackend
from impasto.engines.available import AvailableEngines
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.fitting import fit
from impasto.pipeline.images.tiling import in_tiles
from impasto.pipeline.layout import MemorySavings, lay_out
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.request import Request
from impasto.pipeline.settings import settle
from impasto.reports.dry_run import dry_run
from impasto.reports.memory import report_memory
from impasto.runtime.executor import Executor


def fitter(setup, **request):
    """From a cap to what the job would do under it."""
    settings = settle(Request(**request), setup.model)
    layouts = cache(partial(lay_out, setup, settings, [77, 77], AvailableEngines()))
    return partial(fit, Executor(setup.planner, setup.model.tensors), settings, layouts, within_free=False)


def given_up(savings):
    return [name for name, value in vars(savings).items() if value != getattr(MemorySavings, name)]


def test_a_falling_cap_costs_only_time_and_keeps_resident_what_it_can():
    setup = ModelOnDevice.open(Model.named("sd15"), DeviceOptions("cpu", "f32", threads=2))
    fit_under, shares = fitter(setup), []
    assert fit_under(None).notes == []
    for mebibytes, wanted in ((2000, ""), (1024, "streamed"), (512, "streamed"), (350, "streamed spill_above")):
        fitted = fit_under(mebibytes << 20)
        savings, (note,) = fitted.layout.savings, fitted.notes
        assert [name for name in given_up(savings) if name in ("streamed", "spill_above")] == wanted.split()
        assert ("read from the file" in note, "temporary file" in note) == (savings.streamed, "spill" in wanted)
        assert 0.9 * (mebibytes << 20) < fitted.usage.total_bytes <= mebibytes << 20
        assert {stage.precision for stage in fitted.layout.stages} == {"f32"}
        shares.append(savings.share("unet"))
    assert shares == sorted(shares, reverse=True) and 0.4 < shares[1] < 0.6


@pytest.mark.full
@pytest.mark.parametrize("name", ["sdxl", "flux2-klein-4b"])
def test_large_models_fit_a_phone_at_1024(name):
    setup = ModelOnDevice.open(Model.named(name), DeviceOptions("cpu", "f32", threads=2))
    job = dry_run(setup, Request(width=1024, height=1024), max_memory="1.5GiB")
    assert report_memory(job).usage.total_bytes <= 1536 << 20


@pytest.mark.parametrize("device", ["reference", "cpu", HOST_CUDA])
def test_sacrifices_of_time_leave_the_picture(device, monkeypatch):
    settings = {"width": 32, "height": 40, "batch_size": 2, "negative_prompt": "blurry"}
    with load(tiny_file("sdxl"), device, precision="f32") as pipe:
        want = draw(pipe, **settings)
        for savings in ({"most_images": 1}, {"in_turn": True}, {"hoisted": False}, {"in_turn": True, "hoisted": False}):
            force_savings(monkeypatch, **savings)
            assert_same_picture(draw(pipe, **settings), want)


@pytest.mark.parametrize("device", ["cpu", HOST_CUDA, CARD])
def test_spilling_leaves_the_picture(device, monkeypatch):
    settings = {"image": blots(40, 56), "width": 40, "height": 56, "strength": 0.5}
    with load(None, device, precision="f32") as pipe:
        want = draw(pipe, **settings)
        force_savings(monkeypatch, spill_above=1 << 15)
        assert np.abs(draw(pipe, **settings) - want.astype(int)).max() <= 1
        plans = (executor_of(pipe)[stage].planned.plan for stage in bound_stages(pipe))
        assert sum(routine.spill_bytes > 0 for plan in plans for routine in plan.routines.values()) == 2


@pytest.mark.parametrize("options", [{}, {"type": "q4_0"}, {"precision": "bf16"}], ids=str)
def test_streaming_gives_the_same_bits_with_and_without_a_lora(options, monkeypatch, tmp_path):
    with load(tiny_file("sd15"), "cpu", **options) as pipe:
        lora = write_lora(tmp_path / "style.safetensors", setup_of(pipe).model.architecture)
        jobs = [{"width": 24, "height": 16, "loras": loras} for loras in (None, {lora: 1.0})]
        wants = [draw(pipe, **job) for job in jobs]
        resident = sum(weights.nbytes for weights in loaded_weights(pipe))
    assert not np.array_equal(*wants)
    with load(tiny_file("sd15"), "cpu", **options) as pipe:
        force_savings(monkeypatch, streamed=True, resident=(("unet", 0.25),))
        for job, want in zip(jobs, wants, strict=True):
            assert np.array_equal(draw(pipe, **job), want)
        assert sum(weights.nbytes for weights in loaded_weights(pipe)) < resident / 3


def test_a_model_that_is_replaced_while_it_streams_stops_the_job(monkeypatch, tmp_path):
    path = shutil.copy(tiny_file("sd15"), tmp_path / "model.safetensors")

    def touch(event):
        if isinstance(event, Progress) and event.task.startswith("Sampling") and event.done:
            os.utime(path, (0, 0))

    force_savings(monkeypatch, streamed=True)
    with load(path, "cpu") as pipe, pytest.raises(ModelError, match="has changed since it was opened"):
        draw(pipe, width=16, height=16, on_event=touch)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("impasto-weights")]


def test_a_spill_that_cannot_be_written_names_the_folder(monkeypatch):
    def full(**options):
        raise OSError(errno.ENOSPC, "No space left on device")

    force_savings(monkeypatch, spill_above=1 << 15)
    monkeypatch.setattr("impasto.backends.moves.tempfile", SimpleNamespace(TemporaryFile=full))
    with load(None, "cpu") as pipe, pytest.raises(OutOfMemoryError, match=r"No space left.*set IMPASTO_HOME"):
        draw(pipe)


@pytest.mark.parametrize("seed", range(20))
def test_tiles_of_a_local_function_join_exactly(seed):
    random = np.random.default_rng(seed)
    cells = random.integers(1, 90, 2)
    tile = tuple(np.minimum(cells, random.integers(9, 50)))
    image = random.standard_normal((*cells, 2), np.float32)
    large = image.repeat(4, 0).repeat(4, 1)
    np.testing.assert_allclose(
        in_tiles(lambda x: x.repeat(4, 0).repeat(4, 1), image, tile, 1, 4, overlap=8), large, atol=1e-5
    )
    np.testing.assert_allclose(in_tiles(lambda x: x[::4, ::4], large, tile, 4, 1, overlap=8), image, atol=1e-5)


@on_every_device
def test_releasing_drops_weights_and_leaves_the_picture(device, monkeypatch):
    monkeypatch.setattr(CudaBackend, "streams_over_a_bus", False)  # a card would rather stream its text encoder
    settings = {"width": 16, "height": 16, "count": 2, "hires_scale": 1.5, "hires_upscaler": "lanczos"}
    with load(tiny_file("sd15"), device) as pipe:
        watch = Watch(pipe)
        want, held = draw(pipe, **settings), watch.peak_bytes
        fit_under = fitter(setup_of(pipe), **QUICK | settings)
        usual = fit_under(None).usage
        assert held == pytest.approx(usual.weights_bytes + usual.arena_bytes, rel=0.01)
        least = fit_under(usual.total_bytes - 1)
    with load(tiny_file("sd15"), device, max_memory=usual.total_bytes - 1) as pipe:
        watch = Watch(pipe)
        result = pipe.generate(PROMPT, **QUICK | settings)
    assert any("so each network is released when its stage ends. It now" in note for note in result.notes)
    assert watch.peak_bytes <= least.usage.weights_bytes + least.usage.arena_bytes < held
    assert np.array_equal(np.stack(result.images), want)


def test_the_least_that_would_fit_does():
    settings = {"width": 288, "height": 272, "steps": 1, "hires_scale": 1, "hires_upscaler": "lanczos"}
    with load(None, "cpu", max_memory="1MiB") as pipe:
        watch = Watch(pipe)
        with pytest.raises(OutOfMemoryError, match=r"288x272 needs at least .* --max-memory allows 1.0 MiB") as refusal:
            draw(pipe, **settings)
        assert watch.take() == []
    least = int(re.search(r"Pass --max-memory (\d+)MiB", str(refusal.value))[1])
    with pytest.raises(OutOfMemoryError):
        draw(load(None, "cpu", max_memory=f"{least - 1}MiB"), **settings)
    with load(None, "cpu", max_memory=f"{least}MiB") as pipe:
        watch = Watch(pipe)
        assert draw(pipe, **settings).shape == (1, 272, 288, 3)
    assert watch.peak_bytes + watch.backend.fixed_scratch_bytes + watch.backend.reserve_bytes <= least << 20


def test_what_the_device_has_free_is_a_limit_too(monkeypatch):
    with load(None, "cpu") as pipe:
        monkeypatch.setattr(setup_of(pipe).backend, "free_bytes", lambda: 1 << 20)
        with pytest.raises(OutOfMemoryError, match=r"(?s)cpu has .* for it.*Close other programs"):
            draw(pipe)


def test_a_limit_on_one_buffer_is_met_or_named(monkeypatch):
    setup = ModelOnDevice.open(Model.named(None), DeviceOptions("reference"))
    largest = fitter(setup, width=512, height=512)(None).usage.largest_bytes
    monkeypatch.setattr(setup.backend, "largest_allocation", largest // 2)
    fitted = fitter(ModelOnDevice.open(setup.model, setup.options, setup.backend), width=512, height=512)(None)
    assert fitted.usage.largest_bytes <= largest // 2
    assert given_up(fitted.layout.savings) == ["spill_above"]
    assert fitted.notes[0].startswith("The job would need one buffer of")
    monkeypatch.setattr(setup.backend, "largest_allocation", 1 << 17)
    with pytest.raises(OutOfMemoryError, match=r"one buffer of .* reference allows 0\.1 MiB\. Choose a smaller size"):
        fitter(ModelOnDevice.open(setup.model, setup.options, setup.backend), width=64, height=64)(None)


def test_a_build_too_large_for_the_device_is_refused_before_tuning(monkeypatch):
    with load(None, "cpu") as pipe:
        monkeypatch.setattr(setup_of(pipe).backend, "free_bytes", lambda: 1 << 20)
        watch = Watch(pipe)
        with pytest.raises(OutOfMemoryError, match=r"at its opt, and cpu has 1\.0 MiB free"):
            build_engine(pipe, "size=1024")
        assert watch.take() == []


@on_every_device
def test_closing_frees_everything(device):
    pipe = load(None, device)
    watch = Watch(pipe)
    draw(pipe)
    assert watch.held_bytes > 0
    allocated = torch.cuda.memory_allocated() - watch.held_bytes if device == "cuda" else None
    pipe.close()
    assert (watch.held_bytes, len(watch.programs)) == (0, 0)
    assert allocated is None or torch.cuda.memory_allocated() <= allocated
    pipe.close()
    with pytest.raises(ImpastoError, match="closed"):
        draw(pipe)


@pytest.mark.parametrize("device", ["reference", "cpu", HOST_CUDA])
def test_a_dropped_pipeline_does_not_wait_for_the_garbage_collector(device):
    pipe = load(None, device)
    gc.collect()
    gc.disable()
    try:
        draw(pipe)
        owners = [weakref.ref(owner) for owner in (executor_of(pipe), *loaded_weights(pipe))]
        del pipe
        assert [owner() for owner in owners] == [None] * 4
    finally:
        gc.enable()


@pytest.mark.parametrize("task", ["Sampling", "Decoding"])
def test_nor_does_one_whose_job_was_stopped(task):
    def stop(event):
        if isinstance(event, Progress) and event.task.startswith(task):
            raise KeyboardInterrupt

    pipe = load(None, "cpu")
    gc.disable()
    try:
        with pytest.raises(KeyboardInterrupt):
            draw(pipe, width=16, height=16, steps=1, count=2, on_event=stop)
        executor = weakref.ref(executor_of(pipe))
        del pipe
        assert executor() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("error", "seen", "device"),
    [
        (MemoryError, OutOfMemoryError, HOST_CUDA),
        (MemoryError, OutOfMemoryError, "cpu"),
        (KeyboardInterrupt, KeyboardInterrupt, "cpu"),
    ],
)
def test_a_failure_at_any_call_to_the_device_leaves_the_pipeline_usable(error, seen, device):
    settings = {"width": 16, "height": 16, "steps": 1}
    pipe, countdown = load(None, device), itertools.count()
    want, watch = draw(pipe, **settings), Watch(pipe)

    def failing(method):
        def call(*arguments):
            result = method(*arguments)
            if next(countdown) == -1:
                raise error
            return result

        return call

    for name in ("resize_arena", "load", "bind", "download", "is_finite", "download_pixels", "fence"):
        setattr(watch.backend, name, failing(getattr(watch.backend, name)))
    for place in itertools.count(1):
        executor_of(pipe).release_all()
        countdown = itertools.count(-place)
        try:
            draw(pipe, **settings)
            break
        except seen:
            assert error is KeyboardInterrupt or watch.held_bytes == 0  # so the handler can try something smaller
            assert np.array_equal(draw(pipe, **settings), want)
    assert place > 10


@pytest.mark.parametrize("device", ["cpu", CARD])
def test_a_job_stops_at_the_step_where_it_is_interrupted(device):
    steps = []

    def interrupt(event):
        if isinstance(event, Progress) and event.task.startswith("Sampling"):
            steps.append(event.done)
            if event.done == 2:
                raise KeyboardInterrupt

    with load(None, device) as pipe:
        want = draw(pipe)
        with pytest.raises(KeyboardInterrupt):
            draw(pipe, "a star", steps=20, on_event=interrupt)
        assert steps == [0, 1, 2]
        assert np.array_equal(draw(pipe), want)


@pytest.mark.gpu
def test_a_card_that_really_runs_out_recovers():
    with load(None, "cuda") as pipe:
        want = draw(pipe)
        torch.cuda.empty_cache()
        share = (torch.cuda.memory_reserved() + (64 << 20)) / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(share)  # a limit of this process's allocator
        try:
            with pytest.raises(OutOfMemoryError, match="ran out of memory"):
                draw(pipe, width=4096, height=4096)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert np.array_equal(draw(pipe), want)
