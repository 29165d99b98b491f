"""`--device tensorrt`. With the fake, the UNet runs in ONNX Runtime and the rest on the cuda back end's CPU kernels."""

import shutil
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from support import fake_tensorrt
from support.addons import controlnet_file
from support.cards import HostCard, InterpretedBackend, imaginary_card
from support.checkpoints import tiny_file
from support.internals import setup_of
from support.loras import write_lora
from support.pipelines import blots
from support.tensorrt_jobs import HIRES, LONG, QUICK, build, difference, load

import impasto
from impasto.checkpoints.loading import open_checkpoint
from impasto.engines.choose_engine import Shape, choose
from impasto.engines.profile import denoiser_shapes
from impasto.engines.store import EngineStore
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.pipeline.stages import DenoiserCall, DenoiserStage
from impasto.tensorrt import Runner, card
from impasto.tensorrt.backend import TensorRTBackend
from impasto.tensorrt.compiler import Compiler
from impasto.tensorrt.library import open_library


class OnHost(TensorRTBackend):
    upload, fence, free_bytes = InterpretedBackend.upload, InterpretedBackend.fence, InterpretedBackend.free_bytes
    _compile_launches, _replay = InterpretedBackend._compile_launches, InterpretedBackend._replay
    active = staticmethod(nullcontext)

    def resize_arena(self, nbytes):
        self._arena = card.empty([nbytes], torch.uint8)


@pytest.fixture
def world():
    def open_on_host():
        return OnHost(Compiler(open_library()), imaginary_card((9, 0), HostCard, "cpu", hopper=False, triton=False))

    with fake_tensorrt.installed() as world, mock.patch("impasto.tensorrt.device.open_tensorrt", open_on_host):
        yield world


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, fake_tensorrt.installed():
        patch.setenv("IMPASTO_HOME", str(folder := tmp_path_factory.mktemp("built")))
        build()
    return folder


@pytest.fixture
def built(store, home):
    shutil.copytree(store, home, dirs_exist_ok=True)


def test_a_hires_job_takes_two_profiles_of_one_engine_and_equals_the_reference(built, world):
    result = load().generate("a red circle", **HIRES)
    assert difference(result, "a red circle", **HIRES) < 0.03
    assert [each.engine for each in result.passes] == ["small", "large"]
    assert (world.loads, world.refits, world.contexts) == (1, 1, 2)
    assert {(call.profile, call.shapes["latent"]) for call in world.calls} == {(1, (4, 4, 5, 4)), (0, (2, 4, 10, 8))}
    assert any("has not been tried on hardware" in note for note in result.notes)


def test_a_lora_is_a_refit_and_a_further_job_is_not(built, world, tmp_path):
    write_lora(tmp_path / "ink.safetensors", open_checkpoint(None).architecture, text=False)
    pipe, prompt = load(lora_dir=tmp_path), f"{LONG}<lora:ink:1>"
    plain = pipe.generate(LONG, **QUICK)
    pipe.generate("a blue star", **QUICK, engine="large")
    assert (world.refits, world.calls[-1].profile) == (1, 0)
    changed = pipe.generate(prompt, **QUICK)
    assert difference(changed, prompt, tmp_path, **QUICK) < 0.03
    assert np.abs(np.stack(changed.images).astype(int) - np.stack(plain.images)).mean() > 1
    assert (world.builds, world.refits) == (0, 2)


def test_an_engine_that_drops_a_bias_is_refused_until_the_weights_are_built_in(built, world, tmp_path):
    write_lora(tmp_path / "ink.safetensors", open_checkpoint(None).architecture)
    pipe, bias = load(lora_dir=tmp_path), {"time_embedding.linear_2.bias"}
    world.hidden = bias
    with pytest.raises(impasto.EngineError, match=r"(?s)cannot take 1 of the weights.*--no-refit"):
        pipe.generate("a red circle", **QUICK)
    world.hidden, world.zeroed = set(), bias
    with pytest.raises(impasto.EngineError, match=r"(?s)disagrees with cuda.*--no-refit"):
        pipe.generate("a red circle", **QUICK)
    assert len(world.calls) == 1  # the comparison, and no step

    build("--no-refit")
    pipe.generate("a red circle", **QUICK)
    assert len(world.calls) == 1 + 1 + QUICK["steps"]
    for engine in EngineStore().scan()[0]:
        EngineStore().save(replace(engine, compiled=tuple(file for file in engine.compiled if file.weights)))
    with pytest.raises(impasto.EngineError, match="weights of demo built in, so it takes no other checkpoint and no"):
        pipe.generate("a red circle <lora:ink:1>", **QUICK)


def test_the_runner_chooses_as_the_pipeline_does(built, world):
    engines = EngineStore().scan()[0]
    runner = Runner(engines[0].compiled[0].path, select_by=["latent", "context"])
    chosen = set()
    for width, height, rows, chunks in np.ndindex(5, 5, 2, 2):
        shape = Shape(32 + 8 * width, 32 + 8 * height, 1, rows + 1, chunks + 1)
        shapes = denoiser_shapes(shape.width, shape.height, rows + 1, chunks + 1, 32, 8) | {"time": (rows + 1, 64)}
        chosen.add(number := runner.select(shapes))
        assert number == choose(engines, shape).engine.compiled[0].profile
    assert chosen == {0, 1}


def test_what_it_cannot_do_is_refused_by_name(store, world, home):
    pipe = load()
    with pytest.raises(impasto.EngineError, match=r"(?s)no engine is built\. tensorrt runs only.*--device tensorrt"):
        pipe.generate("a red circle", **QUICK)
    control = impasto.Control(controlnet_file("sd15"), blots(64, 64))
    with pytest.raises(impasto.DeviceError, match="tensorrt cannot run a ControlNet"):
        impasto.Pipeline.load(tiny_file("sd15"), device="tensorrt").generate("a", control=control, **QUICK)
    shutil.copytree(store, home, dirs_exist_ok=True)
    path = EngineStore().scan()[0][0].compiled[0].path
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(impasto.EngineError, match=r"is damaged.*--force"):
        pipe.generate("a red circle", **QUICK)


def test_the_arena_holds_the_workspace_that_was_recorded(built, world):
    (file,) = EngineStore().scan()[0][0].compiled
    planner = setup_of(load()).planner
    small, large = (
        planner.plan(
            DenoiserStage(
                ARCHITECTURES["sd15"],
                "f32",
                1,
                4,
                4,
                (DenoiserCall(77, True, compiled=(replace(file, memory_bytes=n),)),),
            )
        ).plan
        for n in (1 << 30, 2 << 30)
    )
    assert large.arena_bytes - small.arena_bytes == 1 << 30 and small.arena_bytes > 1 << 30
