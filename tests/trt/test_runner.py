"""The public Runner, on an engine that is not ours: y = x * gain + shift, with three profiles."""

import random

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from support import fake_tensorrt
from support.fake_tensorrt import aligned_empty, plan_of
from support.internals import workspace_of

import impasto
from impasto.tensorrt import Runner, library

PROFILES = [
    {"x": [(1, 8), (1, 16), (2, 32)], "shift": [(1, 1), (1, 1), (2, 1)]},
    {"x": [(1, 16), (1, 64), (8, 128)], "shift": [(1, 1), (8, 1), (8, 1)]},
    {"x": [(1, 8), (4, 24), (4, 32)], "shift": [(1, 1), (4, 1), (4, 1)]},
]


def plan(profiles=PROFILES, refittable=(), second="shift", length="length"):
    def port(name, *dims):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, dims)

    nodes = [helper.make_node("Mul", ["x", "gain"], ["scaled"]), helper.make_node("Add", ["scaled", second], ["y"])]
    inputs, gain = [port("x", "batch", "length"), port(second, "batch", 1)], np.array([3], np.float32)
    graph = helper.make_graph(nodes, "g", inputs, [port("y", "batch", length)], [numpy_helper.from_array(gain, "gain")])
    return plan_of(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), profiles, refittable
    )


def given(batch, length):
    return {"x": torch.arange(batch * length).reshape(length, batch).T, "shift": torch.ones(batch + 1, 1)[1:]}


@pytest.fixture(params=[None, "10.2.0", "11.1.0"], ids=["rtx", "10", "11"])
def world(request):
    with fake_tensorrt.installed(version=request.param) as world:
        yield world


def test_each_call_takes_its_own_profile_and_all_share_one_workspace(world):
    runner = Runner(plan(), select_by=["x"])
    for batch, length in [(1, 16), (8, 100), (3, 24), (1, 16), (1, 64)]:
        inputs = given(batch, length)  # of another type, not contiguous, not aligned
        assert torch.equal(runner(inputs)["y"], inputs["x"] * 3.0 + 1)
    assert [call.profile for call in world.calls] == [0, 1, 2, 0, 1]
    assert (world.contexts, len({call.workspace for call in world.calls})) == (3, 1)
    assert workspace_of(runner).nbytes == max(profile.memory_bytes for profile in runner.profiles)


def test_the_named_inputs_rank_the_profiles_that_cover_them_all(world):
    shapes = {"x": (1, 31), "shift": (1, 1)}
    assert (Runner(plan()).select(shapes), Runner(plan(), select_by=["x"]).select(shapes)) == (0, 2)
    assert Runner(plan(), select_by=["x"]).select(shapes | {"shift": (6, 1)}) == 1
    with pytest.raises(impasto.RequestError, match=r"no input 'y' to select by\. It has: x, shift"):
        Runner(plan(), select_by=["y"])


def test_it_takes_any_buffer_one_name_and_arrays(world):
    runner = Runner(bytearray(plan()), select_by="shift")
    assert runner({"x": np.ones((1, 16)), "shift": np.ones((1, 1), np.float32)})["y"].tolist() == [[4.0] * 16]


def test_it_chooses_as_select_profile_does(world):
    draw = random.Random(0)
    profiles = [{"x": sorted((1, 8 * draw.randint(1, 6)) for _ in range(3)), "shift": [(1, 1)] * 3} for _ in range(12)]
    runner = Runner(plan(profiles * 2))  # twins, so that ties go down to the number
    candidates = [
        impasto.Candidate(f"{n:02}", {k: impasto.ShapeRange(*v) for k, v in ranges.items()}, ranges["x"][2][1])
        for n, ranges in enumerate(profiles)
    ]
    for length in range(8, 49):
        shapes = {"x": (1, length), "shift": (1, 1)}
        assert runner.select(shapes) == int(impasto.select_profile(shapes, candidates).winner)


def test_a_miss_lists_each_profile_and_its_failing_dimension(world):
    with pytest.raises(impasto.EngineError) as caught:
        Runner(plan())(given(3, 200))
    assert str(caught.value).splitlines()[1:] == [
        "  profile 0: x axis 0 is 3, not 1-2; x axis 1 is 200, not 8-32; shift axis 0 is 3, not 1-2",
        "  profile 1: x axis 1 is 200, not 16-128",
        "  profile 2: x axis 1 is 200, not 8-32",
    ]


def test_a_profile_and_a_workspace_can_be_given(world):
    runner = Runner(plan())
    lent = aligned_empty([runner.profiles[2].memory_bytes + 1], torch.uint8)
    runner(given(1, 16), profile=2, workspace=lent)
    assert (world.calls[0].profile, world.calls[0].workspace, workspace_of(runner)) == (2, lent.data_ptr(), None)
    for wrong in ({"profile": 1, "workspace": lent}, {"profile": 2, "workspace": lent[1:]}, {"profile": 3}):
        with pytest.raises(impasto.RequestError, match=r"needs a workspace|no profile 3"):
            runner(given(1, 16), **wrong)
    with pytest.raises(impasto.EngineError, match="That profile does not cover"):
        runner(given(1, 8), profile=1)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": torch.ones(1, 16)}, "'shift' is missing"),
        (given(1, 16) | {"z": torch.ones(1)}, "'z' is not one of them"),
        (given(1, 16) | {"x": torch.ones(16)}, "has 2 axes"),
        (given(1, 16) | {"shift": torch.ones(2, 1)}, "make these shapes agree"),
    ],
)
def test_wrong_inputs(world, inputs, message):
    with pytest.raises(impasto.ImpastoError, match=message):
        Runner(plan())(inputs)
    assert not world.calls


@pytest.mark.parametrize(
    "call",
    [
        "deserialize_cuda_engine",
        "refit_cuda_engine",
        "create_execution_context",
        "set_optimization_profile_async",
        "set_input_shape",
        "set_tensor_address",
        "execute_async_v3",
    ],
)
def test_every_failure_is_raised_with_its_cause(world, call):
    world.failing[call] = "Error Code 3: the cause"
    with pytest.raises(impasto.EngineError, match=r"could not .*: Error Code 3: the cause"):
        runner = Runner(plan(refittable=["gain"]))
        runner.refit({"gain": np.ones(1)})
        runner(given(1, 16))
    assert not world.calls


def test_a_full_card_is_a_memory_error(world):
    world.failing["deserialize_cuda_engine"] = "Error Code 2: OutOfMemory (no further information)"
    with pytest.raises(MemoryError):
        Runner(plan())


def test_engines_that_it_cannot_run_are_refused(world, tmp_path):
    with pytest.raises(impasto.EngineError, match="Cannot read the engine"):
        Runner(tmp_path / "absent.plan")
    with pytest.raises(impasto.EngineError, match="could not load the engine"):
        Runner(b"not an engine")
    with pytest.raises(impasto.EngineError, match="tensor shape is a shape"):
        Runner(plan([{"x": PROFILES[0]["x"], "shape": PROFILES[0]["shift"]}], second="shape"))
    with pytest.raises(impasto.EngineError, match="output y depends on the data"):
        Runner(plan(length="found"))(given(1, 16))


def test_refitting(world):
    runner, inputs = Runner(plan(refittable=["gain"])), given(1, 16)
    with pytest.raises(impasto.EngineError, match="needs 1 more of its weights, such as gain"):
        runner.refit({})
    for gain in (np.array([5.0]), torch.tensor([7], dtype=torch.bfloat16)):
        runner.refit({"gain": gain})
        assert torch.equal(runner(inputs)["y"], inputs["x"] * float(gain[0]) + 1)
    for weights, message in (({"gain": np.ones(2)}, "could not take gain"), ({"bias": np.ones(1)}, "such as bias")):
        with pytest.raises(impasto.EngineError, match=message):
            runner.refit(weights)
    with pytest.raises(impasto.EngineError, match="built in"):
        Runner(plan()).refit({"gain": np.ones(1)})


def test_rtx_keeps_its_kernels_and_survives_a_stale_cache(tmp_path):
    (cache := tmp_path / "cache").write_bytes(b"another card's")
    with fake_tensorrt.installed() as world:
        for _ in range(2):
            Runner(plan(), cache=cache)(given(1, 16))
    assert world.kernels_read == [b"another card's", b"kernels"]


def test_an_old_or_absent_tensorrt_is_named(monkeypatch):
    with fake_tensorrt.installed(version="8.6.1"), pytest.raises(impasto.DeviceError, match=r"8\.6\.1 is too old"):
        Runner(plan())
    monkeypatch.setattr(library, "MODULES", ("no_such_tensorrt", "json"))
    with pytest.raises(impasto.DeviceError, match=r"pip install .*\[tensorrt\]"):
        Runner(plan())


def test_the_fake_refuses_what_the_real_bindings_would():
    context = fake_tensorrt.IExecutionContext(None)
    for arguments in ((0,), (0, 1, 2), ("0", 1)):
        with pytest.raises(AssertionError, match="set_device_memory takes"):
            context.set_device_memory(*arguments)
    with pytest.raises(AttributeError):
        context.no_such_setting = 1
