"""The rig that every back end times its kernels with."""

import statistics
from typing import get_args

import pytest

from impasto.backends.cpu.backend import CpuBackend
from impasto.backends.timing import Repetition, sample_tensors, time_kernels
from impasto.graph.ops import Linear
from impasto.graph.values import Value
from impasto.graph.weight import BlockType, Weight


def scripted(calls, **seconds):
    """Clocks that read these times in turn, and note their calls."""
    left = {kernel: iter(times) for kernel, times in seconds.items()}
    return {kernel: lambda kernel=kernel: calls.append(kernel) or next(left[kernel]) for kernel in left}


def test_kernels_take_turns_until_they_have_run_long_enough():
    calls = []
    times = time_kernels(scripted(calls, a=[3, 1, 2], b=[6, 5, 1]), Repetition(3, enough_seconds=10))
    assert (times, "".join(calls)) == ({"a": 1, "b": 5}, "ababa")


def test_without_a_limit_no_reading_is_awaited_until_all_calls_are_made():
    calls, awaited = [], []

    class Pending(float):
        def __float__(self):
            awaited.append(len(calls))
            return self.real

    clocks = scripted(calls, a=map(Pending, [3, 1, 2]), b=map(Pending, [6, 5, 1]))
    assert time_kernels(clocks, Repetition(3, statistic=statistics.median)) == {"a": 2, "b": 5}
    assert awaited == [6] * 6


@pytest.mark.parametrize("block_type", get_args(BlockType))
def test_an_op_is_timed_in_its_weights_format(block_type):
    weight = Weight(("q", "k", "v"), (50, 64), block_type)
    op = Linear(out=Value("out", (3, 50)), x=Value("x", (3, 64)), weight=weight)
    assert {tensor.block_type for tensor in sample_tensors(op).values()} == {block_type}
    assert CpuBackend(1).measure(op, ["native"], "f32")["native"] > 0
