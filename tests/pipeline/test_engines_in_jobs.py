"""Which engine runs each pass, and what moving between them costs. Sizes are an eighth of SD's."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import tiny_file, tiny_pipeline
from support.internals import setup_of
from support.pipelines import (
    CARD,
    PROMPT,
    QUICK,
    Watch,
    assert_same_picture,
    build_engine,
    draw,
    expected,
    load,
    on_cpus,
    on_every_device,
    store_engine,
)

from impasto import EngineError, Progress
from impasto._shell import words_of
from impasto.engines.available import AvailableEngines
from impasto.engines.profile import parse_profile
from impasto.engines.store import EngineStore
from impasto.engines.tuned_kernels import KernelChoices
from impasto.pipeline.builds.tune import build
from impasto.pipeline.devices import DeviceOptions
from impasto.pipeline.layout import MemorySavings, lay_out
from impasto.pipeline.model import Model, ModelOnDevice
from impasto.pipeline.request import Request
from impasto.pipeline.settings import settle
from impasto.runtime import executor


def engines_of(pipe, prompt=PROMPT, **settings):
    return [each.engine for each in pipe.generate(prompt, **QUICK | {"steps": 1} | settings).passes]


@pytest.fixture
def pipe():
    with load(tiny_file("sd15"), "cpu") as opened:
        yield opened


@pytest.mark.parametrize("order", [1, -1])
def test_the_second_pass_gets_the_engine_that_covers_it(pipe, order):
    for spec in ["name=A,size=64:64:96", "name=B,size=32:192:192"][::order]:
        store_engine(pipe, spec)
    assert engines_of(pipe, width=96, height=96, hires_scale=2) == ["A", "B"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_hires_batch_is_prepared_before_its_first_step_in_one_arena(pipe, order):
    for spec in ["name=low,size=64:64:96", "name=high,size=64:128:128"][::order]:
        store_engine(pipe, f"{spec},batch=1:1:4,tokens=75:75:150")
    watch, preparation = Watch(pipe), []

    def on_event(event):
        if event == Progress("Sampling 64x64", 0, 1):
            preparation.extend(watch.take())

    assert engines_of(pipe, batch_size=4, hires_scale=2, on_event=on_event) == ["low", "high"]
    assert watch.take() == []
    assert (preparation.count("resize_arena"), preparation.count("load")) == (1, 3)
    assert watch.backend.arena_bytes == max(program.plan.arena_bytes for program in watch.programs)
    with load(tiny_file("sd15"), "cpu") as large_alone:
        engines_of(large_alone, batch_size=4, width=128, height=128)
        assert watch.backend.arena_bytes == setup_of(large_alone).backend.arena_bytes


@on_every_device
def test_a_second_run_loads_binds_and_compiles_nothing(device):
    with load(tiny_file("sd15"), device) as pipe:
        store_engine(pipe, "width=32,height=48")
        store_engine(pipe, "width=64,height=96")
        watch, settings = Watch(pipe), {"width": 32, "height": 48, "hires_scale": 2, "strict": True}
        first = draw(pipe, **settings)
        assert "bind" in watch.take()
        assert not np.array_equal(draw(pipe, "a whale", seed=1, steps=3, cfg_scale=5, **settings), first)
        assert np.array_equal(draw(pipe, **settings), first)
        assert watch.take() == []


def test_a_missing_engine_is_told_before_the_first_step_with_the_command_that_builds_it(pipe):
    store_engine(pipe, "name=small,width=64,height=96")
    watch, events, settings = Watch(pipe), [], {"width": 64, "height": 96, "hires_scale": 2}
    with pytest.raises(EngineError, match=r"Pass 2, 128x192.*width 128 is 64 above.*--strict") as refusal:
        engines_of(pipe, strict=True, on_event=events.append, **settings)
    assert watch.take() == []
    assert not any(isinstance(event, Progress) for event in events)

    assert engines_of(pipe, on_event=events.append, **settings) == ["small", None]
    command = str(refusal.value).partition("To tune for it: ")[2]
    before = events[: [isinstance(event, Progress) for event in events].index(True)]
    assert any(note.text.endswith(command) for note in before)
    words = words_of(command)
    assert words[:2] == ["impasto", "build"]
    store_engine(pipe, words[words.index("--profile") + 1])
    assert engines_of(pipe, strict=True, **settings) == ["small", "128x192"]


def test_the_prompts_length_chooses_the_engine(pipe):
    store_engine(pipe, "name=short,size=64,tokens=75:75:150")
    store_engine(pipe, "name=long,size=64,tokens=75:300:525")
    assert engines_of(pipe, "cat " * 10) == ["short"]
    assert engines_of(pipe, "cat " * 350) == ["long"]
    with pytest.raises(EngineError, match=r"526-600 tokens is 1 chunk of 75 above its range \(up to 525 tokens\)"):
        engines_of(pipe, "cat " * 600, strict=True)


def test_a_named_engine_beats_a_pin_and_a_pin_beats_the_closest(pipe):
    for spec in ("name=close,size=64", "name=pinned,size=64:96:96", "name=named,size=64:128:128"):
        store_engine(pipe, spec)
    assert engines_of(pipe) == ["close"]
    EngineStore().pin("pinned")
    assert engines_of(pipe) == ["pinned"]
    assert engines_of(pipe, engine="named") == ["named"]
    with pytest.raises(EngineError, match="No engine named 'absent'"):
        engines_of(pipe, engine="absent")


def test_an_engine_and_a_pin_of_the_first_release_still_serve_a_job(home):
    shutil.copytree(Path(__file__).parents[1] / "samples" / "engines" / "v1-demo", home / "engines")
    with load(None, "reference") as demo:
        store_engine(demo, "name=closer,size=32")
        assert engines_of(demo, width=32, height=32) == ["kept"]


def test_new_kernels_keep_engines_and_pins_and_are_timed_again(pipe, monkeypatch):
    backend, watch = setup_of(pipe).backend, Watch(pipe)
    built, store = build_engine(pipe, "name=old,size=32"), EngineStore()
    store.save(replace(built, choices=KernelChoices(dict.fromkeys(built.choices, "a kernel that is gone"))))
    store.pin("old")
    watch.take()
    build_engine(pipe, "name=a,size=32")
    assert "measure" not in watch.take()

    monkeypatch.setattr(backend, "kernels_version", backend.kernels_version + 1)
    assert engines_of(pipe, width=32, height=32) == ["old"]
    build_engine(pipe, "name=b,size=32")
    assert "measure" in watch.take()


def test_a_damaged_engine_is_named_and_skipped(pipe):
    path = store_engine(pipe, "name=broken,size=64").path
    path.write_bytes(path.read_bytes()[:-20])
    result = pipe.generate(PROMPT, **QUICK)
    assert result.passes[0].engine is None
    assert any(path.name in note for note in result.notes)


def test_a_hires_size_is_not_rounded_to_64(pipe):
    setup = ModelOnDevice.open(Model.named("sd15"), DeviceOptions("reference"))
    request = Request(width=1344, height=768, hires_scale=1.5)
    layout = lay_out(
        setup,
        settle(request, setup.model),
        [1, 1],
        AvailableEngines(),
        MemorySavings(),
    )
    assert [(8 * stage.width, 8 * stage.height) for stage in layout.sampling] == [(1344, 768), (2016, 1152)]
    assert draw(pipe, width=112, height=64, steps=1, hires_scale=1.5).shape == (1, 96, 168, 3)


@pytest.mark.parametrize(
    ("device", "profile", "sizes"),
    [
        *((device, "size=72:72:152", [(96, 88), (72, 152), (88, 104)]) for device in ("reference", "cpu")),
        pytest.param("cpu", "size=408:408:984", [(544, 408), (648, 920), (984, 680)], marks=pytest.mark.full),
    ],
)
def test_one_built_engine_serves_odd_sdxl_sizes(device, profile, sizes):
    with load(tiny_file("sdxl"), device) as pipe:
        build_engine(pipe, profile)
        watch = Watch(pipe)
        for width, height in sizes:
            got = draw(pipe, width=width, height=height, steps=2, rng="cpu", strict=True)
            assert_same_picture(got, expected(tiny_pipeline("sdxl"), width=width, height=height))
        assert set(watch.calls) == {"resize_arena", "load", "bind"}
        assert watch.calls.count("load") == 4


def test_finished_work_is_skipped_unless_forced():
    with load(None, "reference") as pipe:
        engine, watch = build_engine(pipe, "size=16"), Watch(pipe)
        arguments = setup_of(pipe), parse_profile("size=16"), EngineStore(), lambda event: None
        assert build(*arguments) == (engine, False)
        assert watch.take() == []
        assert build(*arguments, force=True)[1]
        assert watch.take()


@on_cpus
def test_a_batch_above_every_max_is_split_and_its_pictures_stay(device):
    with load(tiny_file("sd15"), device) as pipe:
        settings = QUICK | {"width": 32, "height": 32, "batch_size": 5, "sampler": "euler_a"}
        whole = draw(pipe, **settings)
        store_engine(pipe, "size=32,batch=1:1:2")
        result = pipe.generate(PROMPT, strict=True, **settings)
    assert any("split into calls of 2 images" in note for note in result.notes)
    assert result.seeds == [7, 8, 9, 10, 11]
    assert_same_picture(np.stack(result.images), whole)


@pytest.mark.parametrize("device", ["cpu", CARD])
def test_the_least_recently_used_programs_are_dropped(device, monkeypatch):
    monkeypatch.setattr(executor, "MOST_PROGRAMS", 5)
    with load(None, device) as pipe:
        watch = Watch(pipe)
        first = draw(pipe, width=64)
        for width in (56, 48):
            draw(pipe, width=width)
        assert len(watch.programs) == 5
        watch.take()
        draw(pipe, width=56)
        assert watch.take() == []
        assert np.array_equal(draw(pipe, width=64), first)
        assert watch.take() == ["bind", "bind"]
