"""The reader, against the safetensors package and against damage."""

import json
import os
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.caps import capped
from support.checkpoints import write_layout, write_tensors

from impasto.errors import ModelError
from impasto.tensors.files.safetensors import SafetensorsFile
from impasto.tensors.files.storage_types import FLOAT_BYTES
from impasto.tensors.files.tensor_file import MAX_TENSORS

TABLE = np.random.default_rng(0).standard_normal((600, 40), np.float32)


@pytest.fixture
def path(tmp_path):
    """A byte before the table makes sure that one of the two copies is misaligned."""
    arrays = {"first": TABLE, "byte": np.zeros(1, np.uint8), "table": TABLE}
    layout = {key: ("U8" if key == "byte" else "F32", array.shape) for key, array in arrays.items()}
    return write_layout(tmp_path / "m.safetensors", layout, lambda key: arrays[key].tobytes(), {"about": "\u732b"})


def write_header(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


@pytest.mark.parametrize(
    ("stored", "read_as"),
    [
        (torch.float64, "float32"),
        (torch.float32, "float32"),
        (torch.float16, "float16"),
        (torch.bfloat16, "bfloat16"),
        (torch.float8_e4m3fn, "float16"),
        (torch.float8_e5m2, "float16"),
    ],
)
def test_reads_what_the_safetensors_package_wrote(tmp_path, stored, read_as):
    generator = torch.Generator().manual_seed(0)
    shapes = {"scalar": (), "empty": (0,), "hollow": (3, 0), "filter": (4, 3, 3, 3), "large": (1100, 1000)}
    tensors = {key: torch.randn(shape, generator=generator).to(stored) for key, shape in shapes.items()}
    if stored.itemsize == 1:
        tensors["every value"] = torch.arange(256, dtype=torch.uint8).view(stored)
    file = SafetensorsFile(write_tensors(tmp_path / "m.safetensors", tensors, {"k": "v"}))
    assert file.metadata == {"k": "v"}
    for key, want in tensors.items():
        got = file.tensors[key].read()
        assert (got.shape, got.dtype.name) == (want.shape, read_as)
        np.testing.assert_array_equal(got.astype(np.float32), want.float().numpy())
    rows = np.array([1099, 0, 7, 7])
    got = file.tensors["large"].read_rows(rows)
    np.testing.assert_array_equal(got.astype(np.float32), tensors["large"].float().numpy()[rows])


def test_misaligned_data_and_views(path):
    file = SafetensorsFile(path)
    table = file.tensors["table"]
    assert table.offset % 4 or file.tensors["first"].offset % 4
    for tensor in (table, file.tensors["first"]):
        np.testing.assert_array_equal(tensor.read(), TABLE)
    np.testing.assert_array_equal([part.read() for part in table.split(3)], np.split(TABLE, 3))
    np.testing.assert_array_equal(table.transposed().read(), TABLE.T)
    np.testing.assert_array_equal(table.transposed().read_rows(np.array([3, 1])), TABLE.T[[3, 1]])
    for rows in (np.array([[5, 599], [5, 0]]), np.zeros(0, int)):
        np.testing.assert_array_equal(table.read_rows(rows), TABLE[rows])
    for row in (-1, 600):
        with pytest.raises(IndexError):
            table.read_rows(np.array([row]))


def test_reads_need_no_memory_of_their_own(tmp_path):
    file = SafetensorsFile(write_layout(tmp_path / "m.safetensors", {"t": ("F16", (8000, 1000))}))
    out = np.ones(8_000_000, np.float16)
    file.tensors["t"].read_rows(np.array([0]))  # NumPy imports on first use
    tracemalloc.start()
    file.tensors["t"].read_into(out)
    file.tensors["t"].read_rows(np.array([0, 7999]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < out.nbytes / 20
    assert not out.any()


@pytest.mark.parametrize("out", [np.empty(5, "f4"), np.empty(TABLE.shape, "f2"), np.empty(TABLE.shape, "f4", "F")])
def test_a_wrong_buffer_is_refused(path, out):
    with pytest.raises(ValueError, match="contiguous buffer"):
        SafetensorsFile(path).tensors["table"].read_into(out)


def test_threads_read_at_once(path):
    parts = SafetensorsFile(path).tensors["table"].split(200)
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_array_equal(np.concatenate(list(pool.map(lambda part: part.read(), parts))), TABLE)


def test_a_change_of_directory_does_no_harm(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    file = SafetensorsFile(path.relative_to(path.parent))
    monkeypatch.chdir(path.parent.parent)
    np.testing.assert_array_equal(file.tensors["table"].read(), TABLE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: path.unlink(), "any more"),
        (lambda path: os.truncate(path, 1000), "has changed"),
        (lambda path: os.utime(path, (1, 1)), "has changed"),
    ],
)
def test_a_file_that_changes_after_opening(path, change, message):
    table = SafetensorsFile(path).tensors["table"]
    change(path)
    for read in (table.read, lambda: table.read_rows(np.array([1]))):
        with pytest.raises(ModelError, match=message):
            read()


@pytest.mark.parametrize("kept", [0, 5, 9, 40, 1000, -1])
def test_a_truncated_file(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ModelError, match=r"m\.safetensors is truncated.*Download it again"):
        SafetensorsFile(path)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (b"\xef\xbb\xbf\n <!DOCTYPE html><html>Log in</html>", "web page"),
        (b'{"error":"Unauthorized"}', "web page"),
        (b"\x80\x02\x8a\x0a" + bytes(40), "bare pickle"),
        (bytes(4096), r"not a \.safetensors"),
        ((200_000_000).to_bytes(8, "little") + b"{}", "limit is 100,000,000"),
    ],
)
def test_other_things_saved_as_the_model(path, contents, message):
    path.write_bytes(contents)
    with pytest.raises(ModelError, match=message):
        SafetensorsFile(path)


@pytest.mark.parametrize("first_byte", b"<\x80 ")
def test_a_header_length_that_looks_like_another_format(path, first_byte):
    assert SafetensorsFile(write_header(path, b"{}".ljust(0x200 + first_byte))).tensors == {}


def test_limits_and_overlaps(path):
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    for header, message in [
        ({"a": entry, "b": entry | {"data_offsets": [4, 12]}}, "overlap"),
        ({"a": entry | {"shape": [1] * 8 + [2]}}, "makes no sense"),
        (b'{"a":' + b"[" * 200_000, "not JSON"),
        (dict.fromkeys(range(MAX_TENSORS + 1), 0), "limit is 100,000"),
    ]:
        with pytest.raises(ModelError, match=message):
            SafetensorsFile(write_header(path, header, bytes(12)))


def opens(path):
    """Whether the file opens. If it does, all of it can be read; if not, the error is a short ModelError."""
    try:
        file = SafetensorsFile(path)
    except ModelError as error:
        assert len(str(error)) < 400 and "\n" not in str(error)
        return False
    for tensor in file.tensors.values():
        if tensor.stored in FLOAT_BYTES:
            assert tensor.read().shape == tensor.shape
    return True


def test_mutated_bytes(path):
    original, draw, outcomes = path.read_bytes(), random.Random(0), set()
    header_end = 8 + int.from_bytes(original[:8], "little")
    with capped(range(1000)) as cases:
        for _ in cases:
            data = bytearray(original)
            for _ in range(draw.randint(1, 3)):
                place = draw.randrange(header_end)
                new = draw.choice([draw.randrange(256), *b'0123456789-"[]{},e'])
                data[place : place + draw.choice([1, 1, 1, 0, 2])] = [new]
            path.write_bytes(data)
            outcomes.add(opens(path))
    assert outcomes == {True, False}


def test_mutated_fields(path):
    junk = [None, True, -1, 0, 8, 1.5, 1 << 70, "", "F64", "F4", "\ud800", [], {}, [0], [8, 0], [0, 8], [-8, 0], [[2]]]
    junk += [[True, 2], [2.0], [0, 1 << 47, 1 << 47], [0, 0], [0, 1 << 40]]
    draw, outcomes = random.Random(1), set()
    with capped(range(1500)) as cases:
        for _ in cases:
            entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
            header = {"t": entry, "__metadata__": {"k": "v"}}
            for _ in range(draw.randint(1, 2)):
                target = draw.choice([entry, entry, entry, header])
                target[draw.choice(list(target))] = draw.choice(junk)
            outcomes.add(opens(write_header(path, header, bytes(8))))
    assert outcomes == {True, False}
