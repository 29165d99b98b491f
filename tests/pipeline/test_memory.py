"""Fitting a job under max_memory, freeing, and carrying on after a failure."""

import gc
import itertools
import re
import weakref
from functools import cache, partial

import numpy as np
import pytest
import torch
from support.checkpoints import tiny_file
from support.internals import executor_of, loaded_weights, setup_of
from support.pictures import describe
from support.pipelines import (
    CARD,
    HOST_CUDA,
    PROMPT,
    QUICK,
    Watch,
    assert_same_picture,
    build_engine,
    difference,
    draw,
    force_savings,
    load,
    on_every_device,
)

from impasto import ImpastoError, OutOfMemoryError, Progress
from impasto.engines.available import AvailableEngines
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.fitting import fit
from impasto.pipeline.images.tiling import in_tiles
from impasto.pipeline.layout import MemorySavings, lay_out
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.request import Request
from impasto.pipeline.settings import settle
from impasto.runtime.executor import Executor


def fitter(setup, **request):
    """From a cap to what the job would do under it."""
    settings = settle(Request(**request), setup.model)
    layouts = cache(partial(lay_out, setup, settings, [77, 77], AvailableEngines()))
    return partial(fit, setup, Executor(setup.planner, setup.model.tensors), settings, layouts, within_free=False)


def descend(fit_under):
    """Each fit in turn, as the cap falls to just under the one before."""
    fits = [fit_under(None)]
    while True:
        try:
            fits.append(fit_under(fits[-1].usage.total_bytes - 1))
        except OutOfMemoryError:
            return fits


def given_up(savings):
    return [name for name, value in vars(savings).items() if value != getattr(MemorySavings, name)]


def test_what_costs_only_time_is_given_up_first():
    setup = ModelOnDevice.open(Model.named("sd15"), DeviceOptions("cpu", "f32", threads=2))
    fits = descend(fitter(setup, batch_size=2))
    order = list(dict.fromkeys(name for each in fits for name in given_up(each.layout.savings)))
    assert order[:5] == ["release", "most_images", "in_turn", "hoisted", "narrow"]
    assert fits[0].notes == []
    for each in fits[1:]:
        savings, (note,) = each.layout.savings, each.notes
        assert ("changes the picture" in note) == bool(savings.narrow or savings.tile)
        assert note.count(";") == len(given_up(savings)) - 1


def test_tiles_come_last_and_shrink():
    setup = ModelOnDevice.open(Model.named(None), DeviceOptions("cpu", "f32", threads=2))
    all_savings = [each.layout.savings for each in descend(fitter(setup, width=1024, height=1024))]
    tiles = [savings.tile for savings in all_savings if savings.tile]
    assert tiles == sorted(tiles, reverse=True)
    assert tiles[-1] < tiles[0] < 128
    assert next(savings for savings in all_savings if savings.narrow).tile is None


@pytest.mark.parametrize("device", ["reference", "cpu", HOST_CUDA])
def test_sacrifices_of_time_leave_the_picture(device, monkeypatch):
    settings = {"width": 32, "height": 40, "batch_size": 2, "negative_prompt": "blurry"}
    with load(tiny_file("sdxl"), device, precision="f32") as pipe:
        want = draw(pipe, **settings)
        for savings in ({"most_images": 1}, {"in_turn": True}, {"hoisted": False}, {"in_turn": True, "hoisted": False}):
            force_savings(monkeypatch, **savings)
            assert_same_picture(draw(pipe, **settings), want)


@pytest.mark.parametrize(("savings", "limit"), [({"narrow": True}, 0.5), ({"tile": 24}, 8)], ids=str)
def test_the_other_sacrifices_change_it_a_little(savings, limit, monkeypatch):
    settings = {"prompt": "a green triangle on a white background", "width": 256, "height": 224, "steps": 6}
    with load(None, "cpu") as pipe:
        want = draw(pipe, cfg_scale=7, **settings)
        force_savings(monkeypatch, **savings)
        got = draw(pipe, cfg_scale=7, **settings)
    assert 0 < difference(got, want) < limit
    assert describe(got[0]) == describe(want[0])


@pytest.mark.parametrize("seed", range(20))
def test_tiles_of_a_local_function_join_exactly(seed):
    random = np.random.default_rng(seed)
    cells = random.integers(1, 90, 2)
    tile = tuple(np.minimum(cells, random.integers(9, 50)))
    image = random.standard_normal((*cells, 2), np.float32)
    large = image.repeat(4, 0).repeat(4, 1)
    np.testing.assert_allclose(in_tiles(lambda x: x.repeat(4, 0).repeat(4, 1), image, tile, 1, 4), large, atol=1e-5)
    np.testing.assert_allclose(in_tiles(lambda x: x[::4, ::4], large, tile, 4, 1), image, atol=1e-5)


@on_every_device
def test_releasing_drops_weights_and_leaves_the_picture(device):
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
    assert given_up(fitted.layout.savings) == ["tile"]
    assert fitted.notes[0].startswith("The job would need one buffer of")
    monkeypatch.setattr(setup.backend, "largest_allocation", 1 << 16)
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

    for name in ("resize_arena", "load", "bind", "download", "download_pixels", "fence"):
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
