"""`impasto build --device tensorrt`: the store and the queue with a fake TensorRT, then TensorRT-RTX itself."""

import _thread
import json
import math
import shutil
import time
from pathlib import Path

import pytest
from support import fake_tensorrt

from impasto.checkpoints.loading import DEMO_FOLDER, open_checkpoint
from impasto.engines.store import EngineStore
from impasto.errors import EngineError
from impasto.export.networks import bare_unet
from impasto.export.writing import write_model
from impasto.pipeline.model import Model
from impasto.tensorrt import card, library

BUILD = ("build", "--device", "tensorrt")
SMALL, LARGE = ("--profile", "name=small,size=64:64:128"), ("--profile", "name=large,size=128:256:256,batch=1:1:2")
SAMPLES = Path(__file__).parents[1] / "samples" / "engines" / "v1-tensorrt"


@pytest.fixture
def world():
    with fake_tensorrt.installed() as world:
        yield world


@pytest.fixture
def other():
    """The demo with one weight changed."""
    weights = shutil.copytree(DEMO_FOLDER, Path("other")) / "unet" / "diffusion_pytorch_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + b"\x00\x3c")
    return "other"


def plans():
    return sorted(EngineStore().root.glob("*.plan"))


def ranges_in(path):
    return json.loads(Path(path).read_bytes().partition(b"\n")[0])[0]


def test_all_profiles_and_checkpoints_share_one_plan_without_weights(impasto, world, other):
    engines = impasto.json(*BUILD, DEMO_FOLDER, other, *SMALL, *LARGE)["engines"]
    (plan,) = plans()
    assert world.builds == 1 and plan.stat().st_size < 1 << 20
    assert [(e["name"], e["models"], e["plans"]) for e in engines] == [
        (name, ["demo", "other"], [{"path": str(plan), "profile": number, "weights_of": None}])
        for name, number in (("small", 1), ("large", 0))
    ]
    large, small = ranges_in(plan)
    assert large == {
        "time": [[1, 64], [2, 64], [4, 64]],
        "latent": [[1, 4, 16, 16], [2, 4, 32, 32], [4, 4, 32, 32]],
        "context": [[1, 77, 32], [2, 77, 32], [4, 154, 32]],
    }
    assert [e["memory_bytes"] for e in engines] == list(map(fake_tensorrt.workspace_for, (small, large)))
    assert "already built" in impasto(*BUILD, *LARGE).out and world.builds == 1
    assert f"refitted for each checkpoint: {plan}" in impasto("engines", "list").out


def test_a_further_profile_joins_the_plan_and_the_last_removal_deletes_it(impasto, world):
    impasto(*BUILD, *SMALL)
    assert "built with small too" in impasto(*BUILD, *LARGE).err
    (plan,) = plans()
    assert len(ranges_in(plan)) == 2
    impasto("engines", "remove", "small")
    assert plans() == [plan]
    plan.unlink()
    assert impasto.json(*BUILD, *LARGE)["engines"][0]["built"]
    impasto("engines", "remove", "large")
    assert [path.name for path in EngineStore().root.iterdir()] == ["locks"]


def test_without_a_card_each_checkpoint_gets_a_plan_with_its_weights(impasto, other):
    with fake_tensorrt.installed(capability=None) as world:
        assert "cannot build an engine that is refitted" in impasto(*BUILD, DEMO_FOLDER, other, *SMALL).err
        assert not impasto.json(*BUILD, Path(other).rename("moved"), *SMALL)["engines"][0]["built"]
        outcome = impasto.run(*BUILD, "sd15")
    assert outcome.status == 1 and "sd15 is only an architecture" in outcome.err
    (engine,) = impasto.json("engines", "list")
    assert {plan["weights_of"] for plan in engine["plans"]} == {"demo", "other"} and world.builds == len(plans()) == 2
    assert engine["memory_bytes"] == fake_tensorrt.workspace_for(ranges_in(plans()[0])[0]) // 2  # from the log


def test_a_failed_or_stopped_build_leaves_the_store_as_it_was(impasto, world):
    impasto(*BUILD, *SMALL)
    before = {path: path.read_bytes() for path in EngineStore().root.glob("*.*")}
    world.failing["build_serialized_network"] = "Error Code 10: no tactic"
    outcome = impasto.run(*BUILD, *LARGE)
    assert outcome.status == 1 and "no tactic" in outcome.err and "--no-refit" in outcome.err

    def until_stopped(monitor):
        time.sleep(0.1)
        _thread.interrupt_main()
        while monitor.step_complete("phase", 0):
            time.sleep(0.01)

    world.while_building = until_stopped
    assert impasto.run(*BUILD, *LARGE).status == 130
    assert {path: path.read_bytes() for path in EngineStore().root.glob("*.*")} == before


@pytest.mark.parametrize(
    ("machine", "device"),
    [
        ({"version": "10.16.1"}, "TensorRT 10.16.1 for imaginary on "),
        ({"capability": (7, 5)}, "TensorRT-RTX 1.0.fake for Turing, "),
    ],
)
def test_a_plan_that_is_tied_to_a_card_says_so(impasto, machine, device):
    with fake_tensorrt.installed(**machine) as world:
        assert impasto.json(*BUILD, *SMALL)["engines"][0]["device"].startswith(device)
    assert (world.built_for == fake_tensorrt.real.ComputeCapability.SM75) == ("Turing" in device)


def test_refusals(impasto):
    assert "is for --device tensorrt" in impasto.refused("build", "--device", "reference", "--no-refit")
    with fake_tensorrt.installed():
        assert "tensorrt has no fp8" in impasto.refused(*BUILD, "--precision", "fp8")
        assert "--conv direct is not for tensorrt" in impasto.refused(*BUILD, "--conv", "direct")
        many = [word for n in range(1, 66) for word in ("--profile", f"size={8 * n}")]
        assert "the limit is 64" in impasto.run(*BUILD, *many).err
    with fake_tensorrt.installed(version="11.1.0", capability=None):
        assert "builds on the card" in impasto.refused(*BUILD)


def test_the_stored_sample_opens_whole():
    (engine,), problems = EngineStore(SAMPLES).scan()
    assert not problems and engine.profile.spec() == "name=small,size=64:64:128,batch=1,tokens=75:75:150"
    assert [(file.path.parent, file.profile, file.model, file.weights is None) for file in engine.compiled] == [
        (SAMPLES, 0, "demo", False),
        (SAMPLES, 0, "", True),
    ]
    assert all(file.memory_bytes == engine.memory_bytes > 0 for file in engine.compiled)


@pytest.fixture
def rtx(monkeypatch, real_rtx):
    monkeypatch.setattr("impasto.pipeline.builds.tensorrt.open_library", lambda: real_rtx)
    monkeypatch.setattr(card, "identify", lambda: None)
    return real_rtx


@pytest.fixture(scope="session")
def real_rtx():
    """One for the process, since TensorRT keeps its first logger."""
    return library.TensorRTLibrary(fake_tensorrt.real)


def test_tensorrt_rtx_builds_the_demo_with_two_profiles(impasto, rtx):
    small, large = impasto.json(*BUILD, *SMALL, *LARGE)["engines"]
    assert small["device"].startswith("TensorRT-RTX 1.") and 1 << 20 < small["memory_bytes"] < large["memory_bytes"]
    (plan,) = plans()
    weights = Model.named(None).checkpoint.tensors["unet"].values()
    assert plan.stat().st_size > sum(2 * math.prod(each.shape) for each in weights)


@pytest.mark.parametrize("precision", ["f16", *(pytest.param(p, marks=pytest.mark.full) for p in ("bf16", "f32"))])
def test_tensorrt_rtx_parses_the_unet_and_can_name_every_weight_for_a_refit(rtx, tmp_path, monkeypatch, precision):
    """It compiles such a network only beside a driver, so this stops at the last call."""
    demo = open_checkpoint(None)
    draft = bare_unet(demo.architecture.unet, precision)
    write_model(model := tmp_path / "unet.onnx", draft, demo.tensors["unet"])
    assert draft.weights.keys() == demo.tensors["unet"].keys()
    monkeypatch.setattr(fake_tensorrt.real.Builder, "build_serialized_network", lambda *arguments: b"reached")
    assert rtx.build(model, [], draft.weights).plan == b"reached"
    with pytest.raises(EngineError, match="There are no weights named absent"):
        rtx.build(model, [], ["absent"])


def test_tensorrt_rtx_gives_its_reason_for_a_failure(rtx):
    with pytest.raises(EngineError, match=r"could not (start|load the engine): .*Error"):
        rtx.load(b"not a plan")
