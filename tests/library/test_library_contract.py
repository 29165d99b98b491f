"""What impasto.h promises, the parts of the library that have an oracle of their own, and damaged files."""

import json
import mmap
import random
import re
import subprocess
import unicodedata
from collections import Counter

import gguf
import ml_dtypes
import numpy as np
import pytest
from support import library
from support.checkpoints import read_layout, write_layout
from support.formats import mutations
from support.layouts import layout_file
from support.library import SAMPLE, demo_file, driver, members_of, refusal, zipped
from support.loras import lora_tensors, write_arrays, write_lora

from impasto.checkpoints.loading import open_checkpoint
from impasto.cli.main import main
from impasto.errors import RequestError
from impasto.text.prompts import parse_prompt

full = pytest.mark.full
natively = pytest.mark.skipif(bool(library.LAUNCHER), reason="it looks at a Linux process of this machine")


@pytest.fixture
def lora(tmp_path):
    return write_lora(tmp_path / "ink.safetensors", open_checkpoint(demo_file()).architecture, size=0.1)


def test_arguments_structs_that_grow_and_threads():
    driver("contract", SAMPLE, demo_file())


@natively
def test_only_the_headers_names_are_exported():
    header = (library.ROOT / "native" / "include" / "impasto.h").read_text()
    listed = subprocess.check_output(["nm", "-D", "--defined-only", library.program("libimpasto.so")], text=True)
    assert set(listed.split()[2::3]) == set(re.findall(r"^IMPASTO_API .*?(\w+)\(", header, re.MULTILINE))


@pytest.mark.parametrize(("count", "cap"), [(5, 0), *(pytest.param(100, cap, marks=full) for cap in (0, 54 << 20))])
def test_jobs_with_cancels_leak_nothing(tmp_path, monkeypatch, lora, count, cap):
    """LeakSanitizer watches the heap. Pages come straight from the system, so they show only in the RSS."""
    monkeypatch.setenv("ASAN_OPTIONS", "quarantine_size_mb=0")
    lines = driver("jobs", SAMPLE, demo_file(), lora, tmp_path, count, cap, 0)
    resident, files = np.array([line.split()[1:] for line in lines], int).T
    assert len(lines) == count // 5 and np.ptp(files) <= 1  # the LoRA's
    if count > 10 and not library.LAUNCHER:  # a lost arena would take over 1 MiB a job
        assert (resident[-5:].min() - resident[5:10].min()) * mmap.PAGESIZE < 4 << 20, resident


def _prompts(count):
    pieces = [*"()[]()\\:,,  .'#|-_1 ", "BREAK", " BREAK ", ":1.3)", ": -.5 )", ":1.2.3)", "'s", "'ll", "<|endoftext|>"]
    pieces += [
        "cat",
        "Lighthouse",
        " photograph of ",
        "42",
        "İΣΑΣ",
        "naïve",
        "e\u0323\u0302",
        "\u1112\u1161\u11ab",
        "猫",
    ]
    pieces += ["🦊", "\u00a0", "\x1c", "½", "\u212b", "\u0958", "a, " * 30, "x" * 200, "\u0301", "\n"]
    draw = random.Random(0)
    named = [chr(code) for code in range(1, 0x20000, 7) if unicodedata.name(chr(code), "")]
    for index in range(count):
        yield "".join(draw.choices(pieces if index % 4 else named, k=draw.randrange(30)))
    yield from ("(" * 65, "(a:1001)", "BREAK", "a BREAK BREAK", "word " * 75, "word " * 60 + ", " + "word " * 30)


@pytest.mark.parametrize("count", [200, pytest.param(5000, marks=full)])
def test_prompts_give_pythons_chunks(tmp_path, count):
    def expected(text):
        try:
            return [list(zip(each.tokens, each.token_weights, strict=True)) for each in parse_prompt(text)]
        except RequestError:
            return "refused"

    def parsed(line):
        chunks = ([pair.split() for pair in chunk.split(",")[:-1]] for chunk in line.split(";")[:-1])
        return line if line == "refused" else [[(int(a), float(b)) for a, b in chunk] for chunk in chunks]

    prompts, broken = list(_prompts(count)), [b"\xff", b"\xc0\xaf", b"\xed\xa0\x80", b"a\xe2\x82", b"a" * 20_001]
    (tmp_path / "prompts").write_bytes(b"\0".join([*map(str.encode, prompts), *broken, b""]))
    lines = driver("tokens", SAMPLE, tmp_path / "prompts")
    assert lines[len(prompts) :] == ["refused"] * len(broken)
    for prompt, line in zip(prompts, lines, strict=False):
        assert parsed(line) == expected(prompt), prompt


def converted(folder, way, name, array):
    array.tofile(folder / "from")
    driver(way, name, folder / "from", folder / "to")
    return np.fromfile(folder / "to", np.float32 if way == "decode" else np.uint8)


@pytest.mark.parametrize("name", ["Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1", *(f"Q{bits}_K" for bits in range(2, 7))])
def test_blocks_are_the_gguf_packages(tmp_path, name):
    kind, draw = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    blocks = draw.integers(256, size=(64, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    with np.errstate(all="ignore"):
        want = gguf.dequantize(blocks, kind).ravel()
    finite = np.isfinite(want)
    np.testing.assert_array_equal(converted(tmp_path, "decode", name, blocks)[finite], want[finite])
    if "K" not in name:
        values = draw.standard_normal((300, 32)).astype(np.float16).astype(np.float32)
        values[:100], values[0] = np.round(values[:100] * 2), 0  # ties, of codes and of extremes
        got, want = converted(tmp_path, "encode", name, values).reshape(300, -1), gguf.quantize(values, kind)
        np.testing.assert_array_equal(gguf.dequantize(got, kind), gguf.dequantize(want, kind))


def test_small_floats_are_numpys(tmp_path):
    kinds = {"F16": np.float16, "F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2}
    with np.errstate(all="ignore"):
        for name, kind in kinds.items():
            every = np.arange(1 << 16, dtype=np.uint16).view(kind)
            np.testing.assert_array_equal(converted(tmp_path, "decode", name, every), every.astype(np.float32))
        values = (np.arange(1 << 20, dtype=np.uint32) << 12 | np.arange(1 << 20, dtype=np.uint32) % 3).view(np.float32)
        np.testing.assert_array_equal(
            converted(tmp_path, "encode", "F16", values).view(np.float16), values.astype(np.float16)
        )


def outcomes(folder, cases, device=0):
    """The status and the message of a job for each bundle, checkpoint and LoRA."""
    lines = driver("files", folder, device, given="".join("{}\t{}\t{}\n".format(*case) for case in cases))
    assert len(lines) == len(cases)
    return [(int(line.partition(" ")[0]), line.partition(" ")[2]) for line in lines]


@pytest.fixture
def small_bundle(tmp_path):
    """The sample with only what `outcomes` reads, and few merges, so that it opens quickly."""
    wanted = re.compile(r"manifest|text/|usual/(log|.*normal)|64x64/|cpu/text encoder 1-1|cpu/.*(1-paired|decoder\.)")
    members = {name: data for name, data in members_of(SAMPLE).items() if wanted.match(name)}
    members |= {name: members[name][:1200] for name in members if name.startswith("text/") and name != "text/bytes"}
    (tmp_path / "small.impasto").write_bytes(zipped(members))
    return tmp_path / "small.impasto"


def test_each_wrong_file_is_named_for_what_it_is(tmp_path, small_bundle, lora):
    def written(name, data):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    def with_tensors(name, change):
        stored = open_checkpoint(demo_file()).tensors["unet"]["conv_in.weight"].file
        arrays = {key: tensor.read() for key, tensor in stored.tensors.items()} | change
        return write_arrays(tmp_path / name, {key: array for key, array in arrays.items() if array is not None})

    model, sample, members = demo_file().read_bytes(), SAMPLE.read_bytes(), members_of(small_bundle)
    later = members | {"manifest.json": members["manifest.json"].replace(b'"format":1', b'"format":2')}
    last, one = "model.diffusion_model.out.2.bias", np.ones(1, np.float16)
    architecture = open_checkpoint(demo_file()).architecture
    bundles = [
        (tmp_path / "absent", library.IO_ERROR, "Cannot open"),
        (written("short.impasto", sample[:-100]), library.DAMAGED_FILE, "cut short"),
        (written("bit.impasto", small_bundle.read_bytes().replace(b"SD 1", b"SD 2")), library.DAMAGED_FILE, "checksum"),
        (demo_file(), library.DAMAGED_FILE, "not a ZIP file"),
        (written("later.impasto", zipped(later)), library.UNSUPPORTED, "has format 2"),
    ]
    checkpoints = [
        (tmp_path, library.IO_ERROR, "not a file"),
        (written("short.safetensors", model[:-1]), library.DAMAGED_FILE, "cut short"),
        (written("page.safetensors", b"<!DOCTYPE html>"), library.DAMAGED_FILE, "neither safetensors nor GGUF"),
        (SAMPLE, library.UNSUPPORTED, "PyTorch or ZIP"),
        (lora, library.UNSUPPORTED, "is a LoRA"),
        (write_arrays(tmp_path / "f", {"double_blocks.0.w": one}), library.UNSUPPORTED, "is FLUX, and this bundle"),
        (with_tensors("lacking", {last: None}), library.UNSUPPORTED, "lacks conv_out.bias"),
        (with_tensors("wide", {last: np.ones(5, np.float16)}), library.UNSUPPORTED, "another shape"),
        (with_tensors("nan", {last: np.full(4, np.nan, np.float16)}), library.NOT_FINITE, "UNet produced NaN"),
        (written("heads", model.replace(b'heads_0\\": 2', b'heads_0\\": 4')), library.UNSUPPORTED, "another heads_0"),
    ]
    narrow = {key: array[:8] if "lora_up" in key else array for key, array in lora_tensors(architecture).items()}
    loras = [
        (write_lora(tmp_path / "loha", architecture, "loha"), library.UNSUPPORTED, "is a LoHa"),
        (write_lora(tmp_path / "dora", architecture, "dora"), library.UNSUPPORTED, "is a DoRA"),
        (write_arrays(tmp_path / "narrow", narrow), library.UNSUPPORTED, "not a LoRA for this SD 1 model"),
    ]
    cases = [(each, demo_file(), "-") for each, *_ in bundles] + [(small_bundle, each, "-") for each, *_ in checkpoints]
    cases += [(small_bundle, demo_file(), each) for each, *_ in loras]
    for (_, *want), (status, message) in zip(bundles + checkpoints + loras, outcomes(tmp_path, cases), strict=True):
        assert status == want[0] and want[1] in message, (want, status, message)


@pytest.mark.parametrize(
    ("words", "prompt", "message"),
    [
        (("-W", 72, "-H", 64), "", "no plans for 72x64. Choose from 64x64"),
        ((), "a BREAK b BREAK c", "--max-tokens 225"),
        *(
            pytest.param(*case, marks=full)
            for case in (
                (("--steps", 9), "", "takes 1 to 8 steps"),
                (("--scheduler", "soon"), "", "Choose from normal, karras"),
                (("--type", "q4_k"), "", "Choose from q8_0"),
                (("--cfg-scale", "nan"), "", "from 0 to 100"),
                (("--clip-skip", 0), "", "from 1 to 4"),
                (("--device", "opencl"), "", "Set `cache_folder`"),
                ((), "a <lora:ink:1>", "LoRA tag"),
            )
        ),
    ],
)
def test_wrong_settings(small_bundle, words, prompt, message):
    assert message in refusal(small_bundle, demo_file(), *words, prompt=prompt)


def _numbers_changed(text, draw):
    """JSON with a few of its numbers changed, which gets past the parser."""
    for _ in range(draw.randint(1, 3)):
        found = draw.choice(list(re.finditer(rb"(?<=[\[,:])\d+(?=[\],}])", text)))
        old = int(found[0])
        new = draw.choice([0, 1, 3, 9, old + 1, max(old - 1, 0), 2 * old, old // 2, old + 256, 1 << 20, 1 << 37, -1])
        text = text[: found.start()] + str(new).encode() + text[found.end() :]
    return text


def _words_changed(data, draw):
    words = np.frombuffer(data, np.int64).copy()
    for _ in range(draw.randint(1, 3)):
        old = int(words[place := draw.randrange(len(words))]) % (1 << 60)
        words[place] = draw.choice([0, 1, -1, old + 1, old - 1, 2 * old, old + 256, 1 << 40, draw.randrange(300)])
    return words.tobytes()


def _damaged_bundles(members, count, draw):
    """Damage within a member, under a checksum that is right, and then damage to the archive and its compression."""
    names = [name for name in members if members[name]]
    for name in draw.choices(names, [3 if "." in name else 1 for name in names], k=count):
        data = members[name]
        if name.endswith((".json", ".lists")) and draw.random() < 0.8:
            data = (_numbers_changed if name.endswith(".json") else _words_changed)(data, draw)
        else:
            data = list(mutations(data, draw.randint(1, 20)))[-1]
        yield zipped(members | {name: data})
    sample = SAMPLE.read_bytes()
    manifest = sample.index(b"manifest.json")
    yield from mutations(sample, count // 2, [*range(manifest - 30, manifest + 200), *range(-100, -1)])


@pytest.mark.parametrize("count", [10, pytest.param(200, marks=full)])
def test_fuzzed_files_give_an_error_or_a_picture(tmp_path, small_bundle, lora, count):
    draw, statuses = random.Random(0), Counter()

    def header_changed(path):
        data = path.read_bytes()
        if data.startswith(b"GGUF"):
            yield from mutations(data, count, [*range(1500), *range(1500, data.rindex(b".weight", 0, 200_000), 40)])
            return
        end = 8 + int.from_bytes(data[:8], "little")
        yield from mutations(data, count // 2, range(end))
        for header in (_numbers_changed(data[8:end], draw) for _ in range(count // 2)):
            yield len(header).to_bytes(8, "little") + header + data[end:]

    sound = (small_bundle, demo_file(), "-")
    damaged = [(0, _damaged_bundles(members_of(small_bundle), count, draw)), (1, header_changed(demo_file()))]
    damaged += [(1, header_changed(demo_file("demo-q8_0.gguf", "q8_0"))), (2, header_changed(lora))]
    for place, contents in damaged:
        while cases := [
            (*sound[:place], path, *sound[place + 1 :])
            for index, data in zip(range(24), contents, strict=False)
            if (path := tmp_path / f"{index}.damaged").write_bytes(data) >= 0
        ]:
            statuses.update(status for status, _ in outcomes(tmp_path, cases))
    assert {library.OK, library.DAMAGED_FILE} <= set(statuses) <= set(range(library.NOT_FINITE + 1)), statuses


@full
@pytest.mark.parametrize(
    ("architecture", "checkpoints", "loras"),
    [
        (
            "sd15",
            "sd15 sd15-full-ema sd15-inpaint sd15-no-text-model-prefix gguf-sdcpp-sd15-q8_0",
            "kohya-sd15 lcm-sd15 locon-sd15 peft-sd15 diffusers-sd15 diffusers-attnproc-sd15",
        ),
        ("sd21", "sd21 sd2-inpaint sd-turbo", ""),
        ("sdxl", "sdxl-base gguf-sdcpp-sdxl-q8_0 gguf-sdcpp-2026-sdxl-q8_0", "kohya-sdxl lcm-sdxl"),
    ],
)
def test_published_files_open_and_other_families_are_named(tmp_path, capsys, architecture, checkpoints, loras):
    def planned(checkpoint, *words):
        return library.impasto_run(bundle, checkpoint, "", "--memory", *words)

    bundle = tmp_path / "own.impasto"
    assert main(["export", "--format", "bundle", "-m", architecture, "-o", str(bundle), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["models"][0]["bytes"] == bundle.stat().st_size < 4 << 20
    files = [layout_file(name, tmp_path) for name in checkpoints.split()]
    assert all(int(planned(each).stdout) > 1 << 30 for each in files)
    for name in loras.split():
        assert "not used" not in planned(files[0], "--lora", layout_file(f"lora-{name}", tmp_path)).stderr, name
    for option, name in [("--taesd", "taesd-decoder"), ("--taesd", "taesd-diffusers"), ("--vae", "vae-ldm")]:
        planned(files[0], option, write_layout(tmp_path / name, read_layout(name)))
    planned(files[0], "--vae", layout_file("diffusers-vae-old-attention-names", tmp_path))
    others = {"sd15": "SD 1", "sd21": "SD 2", "sdxl-base": "SDXL", "flux1-dev": "FLUX", "flux2-klein-4b": "FLUX.2"}
    others |= {"z-image": "Z-Image", "chroma": "Chroma", "sd35-medium": "SD 3", "qwen-image": "Qwen-Image"}
    others |= {"krea2": "Krea 2", "anima": "Anima", "controlnet-sd15": "a ControlNet"}
    for name in others.keys() - checkpoints.split():
        assert f"is {others[name]}, and this bundle" in refusal(bundle, layout_file(name, tmp_path))
    for name in {"kohya-sd15", "kohya-sdxl", "kohya-flux1"} - {*loras.split()}:
        assert "is not a LoRA for this" in refusal(bundle, files[0], "--lora", layout_file(f"lora-{name}", tmp_path))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--size", "100x64"], "multiples of 8"),
        (["--size", "large"], "is not a size"),
        (["--max-tokens", "0"], "1 to 1200 tokens"),
        (["--lora", "ink.safetensors"], "only for the onnx format"),
        (["-m", "z-image"], "only for SD 1, SD 2 and SDXL"),
        ([], "exists and is not a bundle"),
    ],
)
def test_the_export_commands_refusals(tmp_path, capsys, words, message):
    (tmp_path / "model").write_text("precious")
    assert main(["export", "--format", "bundle", "-o", str(tmp_path / "model"), *words]) == 1
    assert message in capsys.readouterr().err and (tmp_path / "model").read_text() == "precious"


def test_syntax_that_only_python_reads_is_refused_and_not_drawn_as_words():
    marks = {"a AND b": "AND", "[a:b:0.5]": ":", "(a [b|c])": "|", "{a|b}": "|", "a # b": "#", "a // b": "//"}
    for prompt, mark in (marks | {"/* a */": "/*", "embedding:ink": ":"}).items():
        assert f"write \\{mark} if it is text" in refusal(SAMPLE, demo_file(), prompt=prompt)
    text = r"SAND \AND \#ff8800, [(a:1.2)], 16:9, a|b, http://a"
    assert library.impasto_run(SAMPLE, demo_file(), text, "--memory", "--steps", 2).stderr == ""


def test_impasto_run_takes_generates_spellings(tmp_path):
    words = (
        "--sampler",
        "DPM++ 2M",
        "-s",
        3,
        "--width",
        64,
        "--height",
        64,
        "--max-memory",
        "1.5GB",
        "--negative",
        "red",
    )
    drawn = library.draw(tmp_path, SAMPLE, demo_file(), library.PROMPT, *words, steps=2)
    want = library.pythons(demo_file(), sampler="DPM++ 2M", seed=3, steps=2, negative_prompt="red")
    library.assert_same_pixels(drawn.pixels, want)
    assert "with its unit" in library.impasto_run(SAMPLE, demo_file(), "", "--max-memory", 400, status=2).stderr
