import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from impasto.engines import timings
from impasto.engines.timings import TimingCache
from impasto.engines.tuning import gain, tune
from impasto.graph.ops import Linear
from impasto.graph.signature import Signature, signature
from impasto.graph.values import Value
from impasto.graph.weight import Weight

SAMPLES = Path(__file__).parents[1] / "samples" / "engines"


def linear(rows):
    return Linear(out=Value("y", (1, rows, 8)), x=Value("x", (1, rows, 8)), weight=Weight(("w",), (8, 8)))


class ScriptedBackend:
    """Offers, for an op with so many rows, these kernels with these times, or a list of them; None cannot run."""

    def __init__(self, script, before_measuring=lambda rows: None):
        self.script, self.before_measuring = script, before_measuring
        self.log = []

    def kernels(self, op, precision):
        return list(self.script[op.x.rows])

    def compile(self, work, precision):
        self.log.append([(op.x.rows, kernel) for op, kernel in work])

    def measure(self, op, kernels, precision):
        self.before_measuring(op.x.rows)
        self.log.append(op.x.rows)
        times = {kernel: self.script[op.x.rows][kernel] for kernel in kernels}
        times = {kernel: each.pop(0) if isinstance(each, list) else each for kernel, each in times.items()}
        return {kernel: seconds for kernel, seconds in times.items() if seconds is not None}


def run(backend, root, **options):
    choices = tune(backend, map(linear, backend.script), "f32", TimingCache("chip", "f32", root, **options))
    return {key.size[1]: kernel for key, kernel in choices.items()}


def test_the_default_stays_unless_clearly_beaten(tmp_path):
    script = {
        1: {"a": 1.0, "b": 0.98},
        2: {"a": 1.0, "b": 0.96, "c": 0.95},
        3: {"a": None, "b": 2.0, "c": 3.0},
        4: {"a": None, "b": None},
        5: {"a": 1.0},
    }
    assert run(ScriptedBackend(script), tmp_path) == {1: "a", 2: "c", 3: "b"}
    again = ScriptedBackend(script)
    assert run(again, tmp_path) == {1: "a", 2: "c", 3: "b"}
    assert again.log == [[(4, "a"), (4, "b")], 4]


def test_each_distinct_op_is_compiled_first_and_timed_once(tmp_path):
    backend, seen = ScriptedBackend({1: {"a": 2, "b": 1}, 2: {"a": 1, "b": 2}, 3: {"a": 1}}), []
    ops = [linear(rows) for rows in (1, 2, 1, 3, 2)]
    choices = tune(backend, ops, "f32", TimingCache("chip", "f32", tmp_path), lambda *step: seen.append(step))
    assert backend.log == [[(1, "a"), (1, "b"), (2, "a"), (2, "b")], 1, 1, 2]  # a winner is timed again
    assert seen == [(0, 2), (1, 2), (2, 2)]
    assert choices.kernel(linear(1), ["a", "b"]) == "b"
    assert choices.kernel(linear(1), ["a", "c"]) == choices.kernel(linear(3), ["a", "b"]) == "a"


def test_a_lucky_timing_wins_nothing(tmp_path):
    script = {
        1: {"a": 1.0, "b": [0.8, 1.0]},
        2: {"a": 1.0, "b": [0.5, 1.1], "c": [0.9, 0.9]},
        3: {"a": [1.0, 2.0], "b": [0.8, 1.6]},  # a slow spell hits both
        4: {"a": 1.0, "b": [0.8, None]},
    }
    assert run(ScriptedBackend(script), tmp_path) == {1: "a", 2: "c", 3: "b", 4: "a"}
    assert run(again := ScriptedBackend(script), tmp_path) == {1: "a", 2: "c", 3: "b", 4: "a"} and not again.log


def test_a_choice_has_to_win_at_the_ends_of_the_range_too(tmp_path):
    wins, loses = {"a": 2, "b": 1}, {"a": 1, "b": 2}
    backend = ScriptedBackend({100: wins, 90: wins, 120: loses, 400: wins})
    ends = map(linear, (90, 100, 120, 400))
    choices = tune(backend, [linear(100)], "f32", TimingCache("chip", "f32", tmp_path), ends=ends)
    kernels = {rows: choices.kernel(linear(rows), ["a", "b"]) for rows in (90, 100, 118, 120, 400)}
    assert kernels == {90: "b", 100: "b", 118: "a", 120: "a", 400: "a"}
    assert 400 not in backend.log  # it inherits nothing, so it is not timed


def test_the_gain_counts_every_call_of_every_op(tmp_path):
    backend = ScriptedBackend({10: {"a": 4.0, "b": [1.0, 2.0]}, 20: {"a": 1.0, "b": 3.0}, 40: {"a": 3.0}})
    ops, cache = [linear(rows) for rows in (10, 10, 20, 40)], TimingCache("chip", "f32", tmp_path)
    choices = tune(backend, ops, "f32", cache)
    assert gain(backend, ops, "f32", cache, choices) == (4 + 4 + 1 + 3) / (2 + 2 + 1 + 3)
    assert gain(backend, ops[2:], "f32", cache, choices) == 1


def test_a_new_candidate_or_a_fresh_cache_times_again(tmp_path):
    run(ScriptedBackend({1: {"a": 2, "b": 1}, 2: {"a": 2, "b": 1}}), tmp_path)
    changed = {1: {"a": 1, "b": 2}}
    assert run(ScriptedBackend(changed), tmp_path) == {1: "b"}
    assert run(ScriptedBackend(changed), tmp_path, fresh=True) == {1: "a"}
    assert run(ScriptedBackend({1: {"a": 9, "b": 1}, 2: {"a": 1, "b": 9}}), tmp_path) == {1: "a", 2: "b"}
    assert run(ScriptedBackend({1: {"a": 9, "b": 1, "c": 5}}), tmp_path) == {1: "b"}


def test_timings_reach_the_disk_while_tuning(tmp_path, monkeypatch):
    monkeypatch.setattr(timings, "SAVE_INTERVAL", 0)
    on_disk = []

    def look(rows):
        on_disk.append(TimingCache("chip", "f32", tmp_path).get(signature(linear(1)), "ab"))

    run(ScriptedBackend({1: {"a": 2, "b": 1}, 2: {"a": 2, "b": 1}}, look), tmp_path)
    assert (on_disk[0], on_disk[-1]) == (None, {"a": 2, "b": 1})


def test_an_interrupted_build_keeps_its_timings(tmp_path):
    def interrupt(rows):
        if rows == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(ScriptedBackend({1: {"a": 2, "b": 1}, 2: {"a": 2, "b": 1}}, interrupt), tmp_path)
    assert TimingCache("chip", "f32", tmp_path).get(signature(linear(1)), "ab") == {"a": 2, "b": 1}
    assert TimingCache("chip", "f16", tmp_path).get(signature(linear(1)), "ab") is None
    assert TimingCache("other chip", "f32", tmp_path).get(signature(linear(1)), "ab") is None


def test_concurrent_writers_lose_nothing(tmp_path):
    def write(family):
        cache = TimingCache("chip", "f32", tmp_path)
        for size in range(1, 11):
            cache.put(Signature(family, (size,)), "a", {"a": size})
            cache.save()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, "wxyz"))
    cache = TimingCache("chip", "f32", tmp_path)
    assert all(cache.get(Signature(family, (n,)), "a") == {"a": n} for family in "wxyz" for n in range(1, 11))


def test_the_oldest_timings_are_forgotten(tmp_path, monkeypatch):
    monkeypatch.setattr(timings, "MAX_SIGNATURES", 2)
    for rows in (1, 2, 3):
        run(ScriptedBackend({rows: {"a": 2, "b": 1}}), tmp_path)
    cache = TimingCache("chip", "f32", tmp_path)
    assert [cache.get(signature(linear(rows)), "ab") is not None for rows in (1, 2, 3)] == [False, True, True]


def test_a_damaged_or_unwritable_cache_does_not_stop_a_build(tmp_path):
    run(ScriptedBackend({1: {"a": 2, "b": 1}}), tmp_path)
    path = TimingCache("chip", "f32", tmp_path).path
    path.write_text(path.read_text().replace("2.0", "7.0"))
    assert run(ScriptedBackend({1: {"a": 1, "b": 2}}), tmp_path) == {1: "a"}
    assert run(ScriptedBackend({1: {"a": 2, "b": 1}}), path / "inside a file") == {1: "b"}


def test_version_1_sample_opens_whole(tmp_path):
    cache = TimingCache("Test chip, kernels 1", "f32", shutil.copytree(SAMPLES / "v1", tmp_path / "v1"))
    assert cache.get(Signature("conv", (2, 64, 64)), ["direct", "winograd"]) == {"direct": 0.004, "winograd": 0.0025}
    assert cache.get(Signature("attention", (2, 4096, 77)), ["tiled", "whole"]) == {"tiled": 0.001}
