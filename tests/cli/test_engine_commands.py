"""build, engines and explain. The reference back end has nothing to time, so it builds any size at once."""

import shlex
import shutil
from pathlib import Path

import pytest
import torch
from support.checkpoints import single_file_tensors, tiny_folder, tiny_pipeline

from impasto._shell import command_line, words_of
from impasto.errors import OutOfMemoryError
from impasto.pipeline.builds import queue

CPU = ("--device", "cpu", "-t", "1")
REFERENCE = ("--device", "reference")
REGISTRY = Path(__file__).parents[1] / "samples" / "engines" / "model.json"


def profiles(*specs):
    return [word for spec in specs for word in ("--profile", spec)]


def engines_of(found):
    return [each["engine"] for each in found["passes"]]


def names(impasto):
    return [engine["name"] for engine in impasto.json("engines", "list")]


def size(side):
    return ("-W", side, "-H", side)


def offered_command(text):
    return words_of(text.partition("To tune for it: impasto ")[2].splitlines()[0])


@pytest.mark.parametrize("order", [1, -1])
def test_each_pass_gets_its_own_engine_in_either_build_order(impasto, tiny, order):
    specs = ("name=A,size=512:768:768", "name=B,size=256:1024:1536", "name=a,size=64:96:96", "name=b,size=32:128:192")
    impasto("build", tiny, *profiles(*specs[::order]), *REFERENCE)
    job = ("-m", tiny, "--hires-scale", "2", *REFERENCE)
    found = impasto.json("explain", *job, *size(768))
    assert engines_of(found) == ["A", "B"]
    first, second = ({c["name"]: c for c in each["candidates"]} for each in found["passes"])
    assert (
        first["A"]["distance"] == 0 < first["B"]["distance"] and first["B"]["memory_bytes"] > first["A"]["memory_bytes"]
    )
    assert not second["A"]["covers"] and "width 1536 is 768 above its range (512-768 pixels)" in second["A"]["reason"]

    made = impasto("generate", "a", *job, *size(96), "--steps", "1", "--strict", "--json")
    assert engines_of(made.json) == ["a", "b"]
    for each in impasto.json("explain", *job, *size(96))["passes"]:
        assert each["summary"] in made.err and each["range"] in each["summary"]


def test_a_missing_profile_is_told_before_the_first_step_with_a_command_that_works(impasto, tiny):
    impasto("build", tiny, *profiles("width=64,height=96"), *CPU)
    job = ("generate", "a", "-m", tiny, "-W", "64", "-H", "96", "--hires-scale", "2", "--steps", "1", *CPU)
    told = impasto(*job).err
    assert told.index("Pass 2, 128x192") < told.index("impasto build") < told.index("Sampling")
    strict = impasto.run(*job, "--strict")
    assert strict.status == 1 and "Sampling" not in strict.err
    assert offered_command(strict.err) == offered_command(told)
    impasto(*offered_command(told))
    assert engines_of(impasto.json(*job, "--strict")) == ["64x96", "128x192"]


def test_the_prompts_length_chooses_and_a_miss_shows_each_range(impasto, tiny):
    impasto("build", tiny, *profiles(*(f"name=t{n},size=64,tokens=75:75:{n}" for n in (150, 525))), *REFERENCE)
    job = ("-m", tiny, *size(64), *REFERENCE)
    assert engines_of(impasto.json("generate", "cat " * 350, *job, "--steps", "1")) == ["t525"]
    (found,) = impasto.json("explain", *job, "--tokens", "350")["passes"]
    assert (found["engine"], [call["engine"] for call in found["other_calls"]]) == ("t525", ["t150"])
    assert not impasto.json("explain", *job, "--tokens", "350", "--negative-tokens", "340")["passes"][0]["other_calls"]

    text = impasto("explain", *job, "--tokens", "600").out
    assert "64x64, 1 image, 526-600 tokens: no engine covers it" in text
    for most, chunks in ((150, "6 chunks"), (525, "1 chunk")):
        row = next(line for line in text.splitlines() if line.startswith(f"  t{most}"))
        assert f"{chunks} of 75 above its range (up to {most} tokens)" in row
    impasto(*offered_command(text))
    assert engines_of(impasto.json("explain", *job, "--tokens", "600")) != [None]


def test_explain_follows_the_batch_the_guidance_and_a_named_engine(impasto):
    impasto("build", *profiles("name=one,size=64", "name=two,size=64,batch=1:2:2"), *REFERENCE)

    def explained(flags):
        (found,) = impasto.json("explain", *size(64), *REFERENCE, *flags.split())["passes"]
        return found["engine"], found["images_per_call"]

    assert explained("--batch-size 2") == ("two", 2)
    assert explained("--batch-size 2 --cfg-scale 1") == ("one", 2)
    assert explained("--batch-size 5") == ("two", 2)
    assert explained("--batch-size 2 --engine one") == ("one", 1)
    assert "does not cover" in impasto.refused("explain", *size(128), *REFERENCE, "--engine", "one")
    assert "--tokens must be" in impasto.refused("explain", *REFERENCE, "--tokens", "-1")


def test_an_awkward_name_in_a_deep_store(impasto, tiny, tmp_path, monkeypatch):
    model = shutil.copy(tiny, "0.5(mixA_Hard) + 0.5(mixB_v20).safetensors")
    home = tmp_path / ("d" * (149 - len(str(tmp_path))))
    monkeypatch.setenv("IMPASTO_HOME", str(home))
    job = ("generate", "a", "-m", model, *size(64), "--steps", "1", *CPU)
    impasto(*offered_command(impasto.refused(*job, "--strict")), *profiles(f"name={'n' * 80},size=32"))
    assert engines_of(impasto.json(*job)) == ["64x64"]
    assert len(str(home)) == 150 < max(len(str(path)) for path in home.rglob("*")) <= 259


def test_an_offered_command_is_quoted_for_the_users_shell():
    words = ["impasto", "build", r"C:\models\ink&wash(v2).safetensors", "--profile", "name=x,size=64", "-t", "2"]
    assert shlex.split(command_line(words, "linux")) == words
    assert command_line(words, "win32") == f'impasto build "{words[2]}" --profile "name=x,size=64" -t 2'


def test_an_unwritable_store_fails_before_any_model_is_read(impasto, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("IMPASTO_HOME", "file/home")
    done = impasto.run("build", "absent.safetensors", *CPU)
    assert done.status == 1 and done.err.startswith("Error: Cannot write to the engine store")
    assert "IMPASTO_HOME" in done.err and "absent" not in done.err


def test_engines_can_be_pinned_removed_and_deleted_by_hand(impasto):
    impasto("build", *profiles("name=near,size=64", "name=wide,size=32:128:128", "name=gone,size=64:64:72"), *REFERENCE)

    def chosen():
        return engines_of(impasto.json("explain", *size(64), *REFERENCE))[0]

    gone, near, _ = impasto.json("engines", "list")
    assert near["profile"] == "name=near,size=64,batch=1,tokens=75:75:150" and near["memory_bytes"] > 0
    Path(gone["path"]).unlink()
    assert (names(impasto), chosen()) == (["near", "wide"], "near")
    impasto("engines", "pin", "wide")
    assert chosen() == "wide" and "wide (pinned)" in impasto("engines", "list").out
    assert [pin["name"] for pin in impasto.json("engines", "unpin")] == ["wide"]
    assert chosen() == "near"
    assert "size=64" in impasto("engines", "remove", "near").out
    assert (names(impasto), chosen()) == (["wide"], "wide")
    assert "The engines are wide" in impasto.refused("engines", "remove", "near")


def test_a_shared_name_is_narrowed_down_by_model_or_device(impasto, tiny):
    impasto("build", *profiles("name=x,size=32"), *CPU)
    impasto("build", *profiles("name=x,size=32"), *REFERENCE)
    (own,) = impasto.json("build", "-m", tiny, *profiles("name=x,size=32"), *REFERENCE)["engines"]
    assert "3 engines are named 'x'" in impasto.refused("engines", "pin", "x")
    assert impasto.json("engines", "pin", "x", "-m", own["architecture"])["path"] == own["path"]
    assert impasto.json("engines", "remove", "x", "-m", tiny)["path"] == own["path"]
    assert impasto.json("engines", "remove", "x", "--device", "cpu")["device"].startswith("cpu")


def test_a_damaged_engine_is_named_skipped_and_built_again(impasto):
    command = ("build", *profiles("size=64"), *REFERENCE)
    path = Path(impasto.json(*command)["engines"][0]["path"])
    path.write_text(path.read_text()[:50])
    for words in (("engines", "list"), ("explain", *REFERENCE)):
        assert f"Skipped {path}" in impasto(*words, "--json").err
    assert impasto.json(*command)["engines"][0]["built"]


def test_a_queue_builds_once_per_architecture_and_carries_on_past_a_bad_file(impasto, tiny, edited):
    other = edited("other", lambda tensors: {key: tensor.flip(0) for key, tensor in tensors.items()})
    Path("cut.safetensors").write_bytes(tiny.read_bytes()[:-1000])
    command = ("build", tiny, "cut.safetensors", other, *profiles("size=32", "size=64"), *CPU)
    first = impasto.run(*command, "--json")
    assert first.status == 1
    assert [(e["name"], e["built"], e["models"]) for e in first.json["engines"]] == [
        (name, True, ["sd15", "other"]) for name in ("32x32", "64x64")
    ]
    assert [failure["subject"] for failure in first.json["failures"]] == ["cut.safetensors"]
    assert "Engine 2 of 2" in first.err and "cut.safetensors" in first.err.splitlines()[-1]
    assert names(impasto) == ["32x32", "64x64"]
    for model in (tiny, other):
        assert engines_of(impasto.json("generate", "a", "-m", model, *size(64), "--steps", "1", *CPU)) == ["64x64"]

    assert impasto.run(*command).out.count("already built") == 2
    assert impasto.run(*command, "--force").out.count("built in") == 2


def test_a_folder_of_models_is_searched(impasto, tiny, lora):
    Path("models/xl").mkdir(parents=True)
    shutil.copy(tiny, "models/one.safetensors")
    torch.save(single_file_tensors(tiny_pipeline("sdxl")), "models/xl/two.ckpt")
    shutil.copytree(tiny_folder("sd15"), "models/three")
    shutil.move(lora, "models")
    Path("models/preview.png").touch()
    done = impasto("build", "models", *profiles("size=64"), *REFERENCE, "--json")
    assert [engine["models"] for engine in done.json["engines"]] == [["one", "three"], ["two"]]
    assert "ink.safetensors, which is a LoRA" in done.err
    assert impasto.json("build", "models/three", *profiles("size=64"), *REFERENCE)["engines"][0]["models"] == ["three"]


@pytest.mark.parametrize("folder", ["empty", "loras"])
def test_a_folder_without_a_model_is_a_failure(impasto, lora, folder):
    for name in ("empty", "loras"):
        Path(name).mkdir()
    shutil.move(lora, "loras")
    done = impasto.run("build", folder, *REFERENCE)
    assert done.status == 1 and f"Cannot build {folder}: It holds no checkpoint file" in done.err


def test_a_profile_that_fails_does_not_stop_the_next(impasto, monkeypatch):
    build = queue.build

    def small_device(setup, profile, *arguments, **options):
        if profile.width.opt > 64:
            raise OutOfMemoryError("It ran out of memory.")
        return build(setup, profile, *arguments, **options)

    monkeypatch.setattr("impasto.pipeline.builds.queue.build", small_device)
    done = impasto.run("build", *profiles("size=128", "size=64"), *REFERENCE)
    assert (done.status, names(impasto)) == (1, ["64x64"]) and "Cannot build 128x128" in done.err


def test_presets_and_the_native_size(impasto):
    def built(*words):
        return [(e["architecture"], e["name"]) for e in impasto.json("build", *words, *REFERENCE)["engines"]]

    assert built("sd21") == [("sd21", "768x768")]
    assert [name for _, name in built()] == ["256x256"]
    assert [name for _, name in built("--preset", "hires", "--preset", "512-768")] == ["512-768", "512-1024"]


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (profiles("size=768:512:1024"), "size has min 768 above opt 512"),
        (profiles("size=512,colour=3"), "Unknown profile key 'colour'"),
        (profiles("size=64", "name=x,size=512", "name=x,size=768"), "Two different profiles are named x"),
        (["--preset", "512-768", *profiles("name=512-768,size=512")], "Two different profiles are named 512-768"),
        (["--preset", "huge"], "the presets are 512"),
    ],
)
def test_bad_profiles_are_refused_by_name_and_nothing_is_built(impasto, words, says):
    assert says in impasto.refused("build", *words, *REFERENCE)
    assert names(impasto) == []


def test_import_prints_the_commands_and_builds_only_when_asked(impasto):
    done = impasto("engines", "import", REGISTRY, *REFERENCE)
    commands = [words_of(line) for line in done.out.splitlines()]
    assert [(c[2], c.count("--profile")) for c in commands] == [("sd15", 2), ("sdxl", 1), ("sd21", 1)]
    assert "Left out inpainting" in done.err and names(impasto) == []
    impasto(*commands[2][1:])
    engines = impasto.json("engines", "import", REGISTRY, "--build", *REFERENCE)["engines"]
    assert [(e["architecture"], e["built"]) for e in engines] == [("sd15", True)] * 2 + [
        ("sdxl", True),
        ("sd21", False),
    ]
    assert "Unet-trt" in impasto.refused("engines", "import", "absent.json")
