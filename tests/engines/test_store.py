import json
import random
import shutil
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from support.engines import TARGET, engine

from impasto.engines.choose_engine import Shape, choose
from impasto.engines.records import MAX_RECORD_BYTES, digest
from impasto.engines.store import EngineStore
from impasto.errors import EngineError
from impasto.families.sd.architecture import ARCHITECTURES
from impasto.graph.signature import signature
from impasto.models.unet import unet

TESTS = Path(__file__).parents[1]
A, B = engine("name=a,size=512"), engine("name=b,size=512:768:768")


@pytest.fixture
def store(tmp_path):
    return EngineStore(tmp_path / "engines")


def start(script, store):
    prelude = (
        "import sys, time; from pathlib import Path; from support.engines import *\n"
        "from impasto.engines.store import EngineStore; store = EngineStore(Path(sys.argv[1]))\n"
    )
    return subprocess.Popen(
        [sys.executable, "-u", "-c", prelude + script, str(store.root)],
        cwd=TESTS,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def test_reading_an_absent_store_creates_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("IMPASTO_HOME", str(tmp_path))
    store = EngineStore()
    assert (store.scan(), store.usable(TARGET), store.pinned(TARGET), store.unpin()) == (([], []), ([], []), None, {})
    assert list(tmp_path.iterdir()) == []
    assert tmp_path in store.save(A).path.parents


def test_saving_again_replaces(store):
    store.save(A)
    newer = store.save(engine("name=a,size=768", memory=7000))
    assert store.scan() == ([newer], [])
    assert store.find(TARGET, "a").path == newer.path
    assert store.find(TARGET, "b") is None


def test_a_choice_for_every_op_of_sdxl_makes_a_small_file(store):
    ops = unet(ARCHITECTURES["sdxl"].unet, 1, 128, 128, 77, paired=True).ops
    saved = store.save(engine("name=xl,size=1024", choices={signature(op): op.name for op in ops}))
    assert store.find(TARGET, "xl") == saved
    assert saved.path.stat().st_size < 100_000


def test_an_engine_deleted_by_hand_is_gone(store):
    path = store.save(A).path
    store.save(B)
    store.pin("a")
    assert choose(store.usable(TARGET)[0], Shape(512, 512)).engine == A
    path.unlink()
    assert store.scan() == ([B], [])
    assert store.pinned(TARGET) is None
    assert choose(store.usable(TARGET)[0], Shape(512, 512)).engine == B


def test_pins(store):
    store.save(A)
    store.save(B)
    store.pin("a")
    store.pin("b")
    assert (store.pinned(TARGET), store.pinned(replace(TARGET, precision="f16"))) == ("b", None)
    with pytest.raises(EngineError, match=r"(?s)No pin matches 'a'.*b: sd15"):
        store.unpin("a")
    assert store.remove("a") == A
    assert store.unpin("b") == {TARGET: "b"}
    assert store.pinned(TARGET) is None
    store.pin("b")
    store.remove("b")
    store.save(B)
    assert store.pinned(TARGET) is None


def test_a_name_shared_by_targets_must_be_narrowed(store):
    newer, sdxl = replace(TARGET, device="Test chip, kernels 10"), replace(TARGET, architecture="sdxl", precision="f16")
    for target in (TARGET, newer, sdxl):
        store.save(replace(A, target=target))
    with pytest.raises(EngineError, match="3 engines are named 'a'") as error:
        store.remove("a")
    assert all(str(target) in str(error.value) for target in (TARGET, newer, sdxl))
    with pytest.raises(EngineError, match="No engine named 'a' has that"):
        store.pin("a", precision="bf16")
    with pytest.raises(EngineError, match=r"No engine is named 'z'\. The engines are a\."):
        store.pin("z")
    assert store.pin("a", precision="f16").target == sdxl
    assert store.pin("a", device="KERNELS 10").target == newer
    assert store.remove("a", architecture="sd15", device=TARGET.device).target == TARGET
    assert store.unpin(architecture="sdxl") == {sdxl: "a"}
    assert store.pinned(newer) == "a"


def test_engines_for_other_devices_are_named_until_rebuilt(store):
    store.save(replace(A, target=replace(TARGET, device="Test chip, kernels 0")))
    store.save(replace(B, target=replace(TARGET, precision="bf16")))
    store.save(replace(B, target=replace(TARGET, architecture="sdxl"))).path.write_text("another's damage")
    engines, [first, second] = store.usable(TARGET)
    assert engines == []
    assert "engine a: built for f32 on Test chip, kernels 0" in first
    assert "engine b: built for bf16" in second
    store.save(A)
    assert store.usable(TARGET) == ([A], [second])


def with_body(text, **changes):
    record = json.loads(text)
    body = record["body"] | changes
    return json.dumps(record | {"body": body, "sha256": digest(body)})


DAMAGE = {
    "empty": (lambda text: "", "cut short"),
    "truncated": (lambda text: text[:200], "cut short"),
    "nested": (lambda text: "[" * 100_000, "not JSON"),
    "other JSON": (lambda text: "[1, 2]", "not an Impasto engine file"),
    "edited": (lambda text: text.replace("winograd", "direct"), "checksum"),
    "newer": (lambda text: text.replace('"version": 1', '"version": 2'), "Upgrade Impasto"),
    "huge": (lambda text: text + " " * MAX_RECORD_BYTES, "limit of 8 MiB"),
    "bad profile": (lambda text: with_body(text, profile="size=7"), "not valid"),
    "bad scale": (lambda text: with_body(text, scale=0), "not valid"),
    "scale as text": (lambda text: with_body(text, scale="8"), "not valid"),
    "null device": (lambda text: with_body(text, target=asdict(TARGET) | {"device": None}), "not valid"),
    "target as a list": (lambda text: with_body(text, target=[]), "not valid"),
    "short memory": (lambda text: with_body(text, memory_bytes=[1, 2]), "not valid"),
    "fractional memory": (lambda text: with_body(text, memory_bytes=[1, 2, 2.5]), "not valid"),
    "short choice": (lambda text: with_body(text, choices=[["conv", [1]]]), "not valid"),
    "bad plan": (lambda text: with_body(text, compiled=[{"sha256": "a"}]), "not valid"),
    "bad choices": (lambda text: with_body(text, choices=[["conv", [0], "k"]]), "not valid"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_engine_is_named_and_skipped(store, kind):
    damage, cause = DAMAGE[kind]
    path = store.save(A).path
    store.save(B)
    path.write_text(damage(path.read_text()))
    engines, [problem] = store.scan()
    assert (engines, problem.path) == ([B], path)
    assert str(path) in problem.message and cause in problem.message
    assert store.usable(TARGET) == ([B], [problem.message])
    assert store.find(TARGET, "a") is None
    store.save(A)
    assert store.scan() == ([A, B], [])


def test_no_changed_byte_is_misread(store):
    path = store.save(A).path
    good, rng = path.read_bytes(), random.Random(0)
    for index in range(len(good)):
        path.write_bytes(good[:index] + bytes([good[index] ^ 1 << rng.randrange(8)]) + good[index + 1 :])
        engines, problems = store.scan()
        assert (engines, len(problems)) in (([A], 0), ([], 1))


def test_a_damaged_pin_and_a_copied_engine_are_named(store):
    path = store.save(A).path
    copy = shutil.copy(path, path.with_name("sd15_backup.engine.json"))
    store.pin("a")
    [pin] = store.root.glob("*.pin.json")
    pin.write_text("{")
    engines, notes = store.usable(TARGET)
    assert (engines, store.pinned(TARGET)) == ([A], None)
    assert str(copy) in notes[0] and str(pin) in notes[1]


def test_paths_are_short_and_safe_on_windows(tmp_path):
    store = EngineStore(tmp_path / ("d" * max(1, 149 - len(str(tmp_path)))) / "engines")
    target = replace(TARGET, architecture="a" * 40, device='A "long" name: <chip>/' * 20)
    names = ["Hires", "hires", "CON", "nul.txt", "dot.", "高解像度", "n" * 80, "n" * 79 + "m"]
    for name in names:
        with store.building(target, name):
            store.save(engine(f"name={name},size=512", target))
        store.pin(name)
    assert sorted(found.name for found in store.usable(target)[0]) == sorted(names)
    assert len({path.name.lower() for path in store.root.glob("*.engine.json")}) == len(names)
    for path in store.root.rglob("*"):
        assert len(str(path)) - len(str(store.root.parent)) + 150 <= 259
        assert path.name.isascii() and not set(path.name) & set('<>:"/\\|?* ')
        assert path.name.split(".")[0].upper() not in ("CON", "NUL")


def test_an_unwritable_store_fails_up_front(store, tmp_path):
    store.check_writable()
    assert list(store.root.iterdir()) == []
    (tmp_path / "file").touch()
    blocked = EngineStore(tmp_path / "file" / "engines")
    with pytest.raises(EngineError, match=r"Cannot write.*IMPASTO_HOME"):
        blocked.check_writable()
    assert blocked.scan() == ([], [])


def test_files_that_are_being_written_are_ignored(store):
    store.save(A)
    with store.compiling(A.target) as scratch:
        (scratch / "unet.onnx").write_text('{"format"')
        assert store.scan() == ([A], [])
        store.save(B)
        assert (scratch / "unet.onnx").exists()
    assert not scratch.exists()


def test_concurrent_builds_do_each_engine_once(store):
    script = """
print("ready"); input()
for name in "abcd":
    with store.building(TARGET, name):
        if store.find(TARGET, name) is None:
            time.sleep(0.1)
            print(store.save(engine(f"name={name},size=512")).name)
"""
    builders = [start(script, store) for _ in range(3)]
    for builder in builders:
        assert builder.stdout.readline() == "ready\n"
    for builder in builders:
        print(file=builder.stdin, flush=True)
    built = [name for builder in builders for name in builder.communicate(timeout=60)[0].split()]
    assert [builder.returncode for builder in builders] == [0, 0, 0]
    assert sorted(built) == [found.name for found in store.scan()[0]] == list("abcd")


def test_a_kill_leaves_a_whole_engine_and_frees_the_lock(store):
    script = """
big = engine("name=a,size=512", choices={Signature("conv", (n,)): "k" * 20000 for n in range(1, 101)})
with store.building(TARGET, "a"):
    print(store.save(big).name)
    while True:
        store.save(big)
"""
    for delay in (0.003, 0.011, 0.023, 0.047):
        with start(script, store) as builder:

            def kill(builder=builder, delay=delay):
                time.sleep(delay)
                builder.kill()

            try:
                assert builder.stdout.readline() == "a\n"
                with store.building(TARGET, "a", on_wait=kill):
                    assert builder.wait(timeout=60) != 0
                    [found], problems = store.scan()
            finally:
                builder.kill()
        assert (len(found.choices), problems) == (100, [])


def test_a_kill_just_before_the_rename_keeps_the_old_engine(store):
    store.save(A)
    script = """
import os
os.fsync = lambda descriptor: (print("writing"), input())
store.save(engine("name=a,size=768"))
"""
    with start(script, store) as builder:
        assert builder.stdout.readline() == "writing\n"
        builder.kill()
    assert store.scan() == ([A], [])


@pytest.mark.parametrize("folder", ["v1", "v1-demo", "v1-tensorrt"])
def test_version_1_samples_are_written_back_byte_for_byte(store, folder):
    samples = EngineStore(TESTS / "samples" / "engines" / folder)
    for sample in samples.scan()[0]:
        store.save(sample)
        if samples.pinned(sample.target):
            store.pin(sample.name)
    written, expected = (
        {path.name: path.read_text() for kind in ("engine", "pin") for path in each.root.glob(f"*.{kind}.json")}
        for each in (store, samples)
    )
    assert written == expected != {}


def test_version_1_samples_open_whole():
    store = EngineStore(TESTS / "samples" / "engines" / "v1")
    assert store.scan() == ([engine("name=hires,width=512:1024:1024,height=512:768:1024,batch=1:2:4")], [])
    assert store.pinned(TARGET) == "hires"
