"""Weights that pass through slots on a card: the same pixels, no race between the streams, and what the host holds."""

import os
import shutil
import threading
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from support.addons import controlnet_file
from support.cards import imaginary_card
from support.checkpoints import tiny_file
from support.internals import cuda_arena, executor_of, loaded_weights, pinned_weights_bytes, setup_of
from support.loras import write_lora
from support.pipelines import CARD, HOST_CUDA, QUICK, Watch, blots, draw, force_savings, load
from support.races import RaceDetector
from support.transformers import small_file

from impasto import Control, ModelError, OutOfMemoryError, Progress
from impasto.backends import host_memory
from impasto.backends.cuda import uploading
from impasto.backends.cuda.backend import CudaBackend
from impasto.backends.cuda.feeding import Feed
from impasto.graph.plan import Reuse
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.request import Request
from impasto.reports.dry_run import dry_run
from impasto.reports.json import memory_json
from impasto.reports.memory import report_memory
from impasto.runtime.usage import Limits
from impasto.tensors.patches import PatchedTensor

GIB = 1 << 30
SMALL = {"width": 16, "height": 16}
STREAMED = {"release": True, "streamed": True, "resident": (("unet", 0.25),)}
on_cards = pytest.mark.parametrize("device", [HOST_CUDA, CARD])


def with_host_room(pipe, nbytes):
    setup_of(pipe).backend.pinnable_bytes = lambda: nbytes
    return pipe


@contextmanager
def counted_reads():
    """How often each tensor is read from its file."""
    reads, read = Counter(), uploading.read_together

    def counting(targets):
        reads.update([tensor for tensor, _ in targets])
        read(targets)

    with mock.patch.object(uploading, "read_together", counting):
        yield reads


def is_step(event, done):
    return isinstance(event, Progress) and event.task.startswith("Sampling") and event.done == done


_ON_A_CARD = [{"precision": "f16"}, {"type": "q8_0"}]


@pytest.mark.parametrize(
    ("device", "options"),
    [
        pytest.param(HOST_CUDA, {"precision": "f32"}, marks=pytest.mark.full),
        *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in _ON_A_CARD),
    ],
    ids=str,
)
def test_pixels_stay_with_loras_controlnets_and_hires_wherever_the_weights_lie(device, options, monkeypatch, tmp_path):
    with load(tiny_file("sd15"), device, **options) as pipe:
        lora = write_lora(tmp_path / "style.safetensors", setup_of(pipe).model.architecture)
        control = Control(controlnet_file("sd15"), blots(16, 16))
        jobs = [SMALL, SMALL | {"loras": {lora: 1.0}, "control": control, "hires_scale": 1.5, "steps": 1}]
        wants = [draw(pipe, **job) for job in jobs]
        resident = sum(weights.nbytes for weights in loaded_weights(pipe))
    force_savings(monkeypatch, **STREAMED)
    for room in (resident // 8, 0, GIB)[: 1 if device == HOST_CUDA else None]:
        with with_host_room(load(tiny_file("sd15"), device, **options), room) as pipe:
            for job, want in zip(jobs, wants, strict=True):
                assert np.array_equal(draw(pipe, **job), want)
                assert min(room, resident // 4) * 0.8 <= pinned_weights_bytes(setup_of(pipe).backend) <= room
            assert sum(weights.nbytes for weights in loaded_weights(pipe)) < resident / 2


@pytest.mark.parametrize("device", [pytest.param(HOST_CUDA, marks=pytest.mark.full), CARD])
def test_a_transformers_pixels_stay(device, monkeypatch):
    job = {"width": 48, "height": 32, "steps": 18, "negative_prompt": "blurry and dull"}  # two blocks of timesteps
    with load(small_file("flux1"), device, precision="bf16") as pipe:
        want = draw(pipe, **job)
    force_savings(monkeypatch, **STREAMED)
    for room in (GIB, 0):
        with with_host_room(load(small_file("flux1"), device, precision="bf16"), room) as pipe:
            assert np.array_equal(draw(pipe, **job), want)


def races_in_a_job(monkeypatch, deaf=lambda detector, stream: False, **job):
    force_savings(monkeypatch, streamed=True, resident=(("unet", 0.5), ("text encoder 1", 1.0)))
    with with_host_room(load(None, HOST_CUDA, precision="f32"), 2 << 20) as pipe:
        backend = setup_of(pipe).backend
        detector = RaceDetector(monkeypatch, lambda: cuda_arena(backend), deaf=lambda stream: deaf(detector, stream))
        with detector:
            draw(pipe, **SMALL | job)
    assert detector.streams == 2
    return detector


def test_the_streams_never_race_and_steps_follow_without_joining_them(monkeypatch):
    short, long = (races_in_a_job(monkeypatch, steps=steps) for steps in (1, 2))
    assert short.races == long.races == []
    assert short.joins == long.joins  # so a step's first slots are filled while the step before ends


@pytest.mark.full
def test_the_streams_never_race_between_calls_and_passes(monkeypatch):
    job = {"negative_prompt": "dull " * 90, "hires_scale": 1.5, "hires_upscaler": "lanczos", "steps": 18}
    assert races_in_a_job(monkeypatch, **job).races == []


@pytest.mark.full
@pytest.mark.parametrize("of_the_arithmetic", [True, False])
def test_a_stream_that_did_not_wait_would_race(of_the_arithmetic, monkeypatch):
    assert races_in_a_job(monkeypatch, lambda detector, stream: (stream is detector.main) == of_the_arithmetic).races


@pytest.mark.gpu
@pytest.mark.parametrize("slow", ["copies", "arithmetic"])
def test_pixels_stay_when_one_stream_lags(slow, monkeypatch):
    with load(None, "cuda") as pipe:
        want = draw(pipe, steps=4)
    force_savings(monkeypatch, **STREAMED)
    copy, wait = torch.Tensor.copy_, Feed.wait

    def late_copy(target, source, non_blocking=False):
        if non_blocking:
            torch.cuda._sleep(300_000)
        return copy(target, source, non_blocking)

    def late_wait(*arguments):
        wait(*arguments)
        torch.cuda._sleep(1_000_000)

    monkeypatch.setattr(*((torch.Tensor, "copy_", late_copy) if slow == "copies" else (Feed, "wait", late_wait)))
    with load(None, "cuda") as pipe:
        assert np.array_equal(draw(pipe, steps=4), want)


@pytest.mark.parametrize("device", [pytest.param(HOST_CUDA, marks=pytest.mark.full), CARD])
def test_the_denoiser_is_pinned_once_and_the_text_encoder_never(device, monkeypatch):
    force_savings(monkeypatch, release=True, streamed=True)
    with load(None, device, precision="f32") as pipe, counted_reads() as reads:
        tensors, backend = setup_of(pipe).model.tensors, setup_of(pipe).backend
        for prompt in ("a circle", "a star", "a square"):
            draw(pipe, prompt, cfg_scale=1, **SMALL)
            executor_of(pipe).release_all()
        counts = {role: {reads[t] for t in own.values() if len(t.shape) > 1} - {0} for role, own in tensors.items()}
        assert (counts["unet"], counts["text encoder 1"]) == ({1}, {3})
        held = pinned_weights_bytes(backend)
        assert held == pytest.approx(sum(4 * np.prod(t.shape) for t in tensors["unet"].values()), rel=0.1)
        force_savings(monkeypatch)
        draw(pipe, **SMALL)
        assert pinned_weights_bytes(backend) == 0  # a job that does not stream gives it back


@on_cards
def test_a_job_that_is_stopped_within_a_step_leaves_the_pipeline_usable(device, monkeypatch):
    with with_host_room(load(None, device, precision="f32"), 2 << 20) as pipe:  # so that some come from the file
        want, fill = draw(pipe, **SMALL), Feed.fill
        force_savings(monkeypatch, **STREAMED)

        def interrupted(feed, number):
            fill(feed, number)
            if number == 4:
                raise KeyboardInterrupt

        with mock.patch.object(Feed, "fill", interrupted), pytest.raises(KeyboardInterrupt):
            draw(pipe, **SMALL)
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("impasto-weights")]
        assert np.array_equal(draw(pipe, **SMALL), want)
        assert 0 < pinned_weights_bytes(setup_of(pipe).backend) <= 2 << 20


@pytest.mark.full
def test_a_model_that_is_replaced_while_it_streams_from_the_file_stops_the_job(monkeypatch, tmp_path):
    path = shutil.copy(tiny_file("sd15"), tmp_path / "model.safetensors")
    force_savings(monkeypatch, **STREAMED)
    with with_host_room(load(path, HOST_CUDA), 0) as pipe, pytest.raises(ModelError, match="has changed since"):
        draw(pipe, **SMALL, on_event=lambda event: is_step(event, 0) and os.utime(path, (0, 0)))


def planned_job(name, cap, *, host=64 * GIB, precision="auto", side=1024, capacity=None, **request):
    kind = type("Planning", (CudaBackend,), {"pinnable_bytes": lambda self: host, "capacity_bytes": capacity})
    setup = ModelOnDevice.open(Model.named(name), DeviceOptions("cuda", precision), kind(imaginary_card((9, 0))))
    return dry_run(setup, Request(width=side, height=side, **request), max_memory=cap)


def simulated_step(routine, rate):
    """A step's time over the greater of its work and its copies, if a byte crosses the bus in `rate` units of work."""
    now = bus = 0.0
    free, ends, work = {}, [], [call.op.flops + 200 * call.op.out.data_bytes("f16") for call in routine.calls]
    sizes = [sum(each.nbytes for each in segment) for segment in routine.segments]
    for _ in range(3):
        start = 0
        for segment, nbytes, release in zip(routine.segments, sizes, routine.releases, strict=True):
            first = next(index for index in range(start, release) if routine.calls[index].op is segment[0].op)
            bus = max(bus, free.get(segment[0].offset, 0)) + nbytes * rate
            now = free[segment[0].offset] = max(now + sum(work[start:first]), bus) + sum(work[first:release])
            start = release
        ends.append(now := now + sum(work[start:]))
    return (ends[-1] - ends[-2]) / max(sum(work), sum(sizes) * rate)


@pytest.mark.parametrize(
    ("name", "cap"),
    [("flux2-klein-4b", 4), *(pytest.param(*each, marks=pytest.mark.full) for each in (("flux1", 8), ("sdxl", 3)))],
)
def test_published_models_fit_small_cards_and_keep_bus_or_card_busy(name, cap):
    job = planned_job(name, cap * GIB)
    found, (stage,) = memory_json(job, report_memory(job)), job.layout.sampling
    assert 0.95 * cap * GIB < found["total_bytes"] <= cap * GIB
    assert stage.hoisted and len(stage.calls) == 1 and not job.layout.savings.spill_above
    assert f"{'unet' if name == 'sdxl' else 'transformer'} " in job.notes[-1] and ("unet" in job.notes[-1]) == (
        name == "sdxl"
    )
    routines = job.setup.executor().plan(stage).plan.routines.values()
    streamed = sum(each.nbytes for own in routines for segment in own.segments for each in segment)
    assert found["pinned_bytes"] == streamed < found["host_bytes"]
    (step,) = (own for own in routines if own.reuse == Reuse.EVERY_STEP)
    for flops_per_byte in (1e3, 4e3, 8e3, 16e3, 64e3) if name != "sdxl" else (1e3, 16e3, 64e3):  # an H100 has 14e3
        assert simulated_step(step, flops_per_byte) < 1.1


@pytest.mark.full
def test_without_a_cap_the_prediction_is_for_the_cards_size_and_the_hosts_room():
    job = planned_job("flux2-klein-4b", None, host=GIB, capacity=6 * GIB)
    usage = report_memory(job).usage
    assert (usage.pinned_bytes, usage.total_bytes <= 6 * GIB) == (GIB, True)
    assert "the host is short of memory too, and each step reads" in job.notes[-1]
    hopeless = planned_job("flux2-klein-4b", None, capacity=GIB // 2)
    assert "needs at least" in hopeless.notes[-1] and report_memory(hopeless).usage.total_bytes > 12 * GIB


@pytest.mark.full
def test_float32_runs_under_a_cap_that_its_weights_exceed():
    job = planned_job("sd15", 2 * GIB, precision="f32", side=512)
    assert {stage.precision for stage in job.layout.stages} == {"f32"}
    assert report_memory(job).usage.total_bytes <= 2 * GIB


@pytest.mark.full
def test_what_no_step_reads_is_streamed_before_any_network_is_released():
    job = planned_job("flux1", 20 * GIB)
    routines = job.setup.executor().plan(job.layout.sampling[0]).plan.routines.values()
    assert not job.layout.savings.release and job.layout.savings.share("vae") == 1
    assert {own.reuse for own in routines if own.segments} == {Reuse.SOMETIMES}


@pytest.mark.full
def test_a_batch_is_halved_only_if_the_host_cannot_hold_the_weights_that_it_displaces():
    roomy, short = (planned_job("sd15", 3 * GIB, host=host, side=512, batch_size=16) for host in (8 * GIB, GIB))
    assert (roomy.layout.batches, roomy.layout.savings.streamed) == ([16], True)
    assert short.layout.batches[0] < 16 and not short.layout.savings.streamed


@on_cards
def test_a_cap_is_met_with_the_same_pixels_and_a_second_job_binds_nothing(device):
    with load(None, device, precision="f32") as pipe:
        want = draw(pipe, **SMALL)
        usual = report_memory(dry_run(setup_of(pipe), Request(**QUICK | SMALL))).usage
    with load(None, device, precision="f32", max_memory=usual.total_bytes - 100_000) as pipe:
        watch = Watch(pipe)
        assert np.array_equal(draw(pipe, **SMALL), want)
        assert watch.take() and watch.peak_bytes <= usual.weights_bytes + usual.arena_bytes - 100_000
        draw(pipe, "a star", **SMALL)
        assert watch.take() == []


def test_windows_never_pins_over_half_of_its_memory(monkeypatch):
    def report(status):
        status[1:3] = 64 * GIB, 20 * GIB  # the machine's memory, and what is free of it

    monkeypatch.setattr(host_memory, "sys", mock.Mock(platform="win32"))
    monkeypatch.setattr("ctypes.windll", mock.Mock(kernel32=mock.Mock(GlobalMemoryStatusEx=report)), raising=False)
    assert [host_memory.pinnable_host_bytes(n * GIB) // GIB for n in (0, 8, 21)] == [20, 28, 32]


def test_what_a_job_has_yet_to_take_is_not_counted_as_free():
    """A driver that spills would give it without a word."""
    with load(None, HOST_CUDA) as pipe:
        setup, context = setup_of(pipe), 132 * (4 << 20)
        setup.backend.free_bytes = lambda: 4 * GIB - context
        assert Limits.of(executor_of(pipe), None).total == 4 * GIB


@pytest.mark.full
def test_room_is_left_for_merging_a_lora_that_only_the_hires_pass_has(tmp_path):
    def packing_bytes(ops, precision, tensors):
        return GIB * any(isinstance(tensor, PatchedTensor) for tensor in tensors.values())

    with load(tiny_file("sd15"), HOST_CUDA, max_memory="2GiB", lora_dir=tmp_path) as pipe:
        write_lora(tmp_path / "oil.safetensors", setup_of(pipe).model.architecture)
        setup_of(pipe).backend.packing_bytes = packing_bytes
        draw(pipe, **SMALL, steps=1, hires_scale=1.5)
        with pytest.raises(OutOfMemoryError, match="needs at least"):
            draw(pipe, **SMALL, hires_scale=1.5, hires_prompt="a <lora:oil:1>")
