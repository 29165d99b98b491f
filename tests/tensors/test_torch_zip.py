"""Files that torch.save wrote, whole and damaged."""

import argparse
import hashlib
import io
import pickle
import subprocess
import sys
import zipfile
from collections import OrderedDict, defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.checkpoints import ldm_vae, single_file_tensors, tiny_file, tiny_pipeline
from support.formats import assert_each_opens_or_is_refused, assert_same_model, mutations

from impasto.checkpoints.hashing import model_hash
from impasto.checkpoints.loading import open_checkpoint
from impasto.errors import ModelError
from impasto.reports.describe import describe
from impasto.tensors.files import pickles, tensor_file, torch_zip
from impasto.tensors.files.readers import open_file

TABLE = torch.randn(12, 10, generator=torch.Generator().manual_seed(0))
SMALL = {"state_dict": OrderedDict(a=TABLE[:3, :4].clone().T, b=torch.nn.Parameter(TABLE[0].half())), "step": [1.5]}
LEGACY = {"_use_new_zipfile_serialization": False}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.ckpt"


def saved(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(f"any name/{name}", data)
    return buffer.getvalue()


def with_pickle(data):
    return zipped({"data.pkl": data})


class Calls:
    """Unpickling this calls `function`."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def view(first, shape, strides):
    storage = torch.zeros(6)._typed_storage()
    return saved({"t": Calls(torch._utils._rebuild_tensor_v2, storage, first, shape, strides, False, OrderedDict())})


@pytest.mark.parametrize(("name", "wrapped"), [("sd15", True), ("sd21", False), ("sdxl", True)])
def test_a_checkpoint_equals_its_safetensors_twin(path, name, wrapped):
    tensors = single_file_tensors(tiny_pipeline(name))
    tensors = {k: t.contiguous(memory_format=torch.channels_last) if t.ndim == 4 else t for k, t in tensors.items()}
    records = {
        "callbacks": {argparse.Namespace: {"best": np.float64(0.1), "all": np.arange(3), "score": torch.tensor(1.0)}},
        "hyper_parameters": argparse.Namespace(tags={"a"}, blob=b"\xff", seed=1 << 70),
        "optimizer_states": [{"state": {0: {"exp_avg": TABLE}}}],
    }
    torch.save({"state_dict": OrderedDict(tensors), **records} if wrapped else tensors | {"state_dict": {}}, path)
    checkpoint = open_checkpoint(path)
    assert_same_model(checkpoint, open_checkpoint(tiny_file(name)))
    assert describe(path) | {"name": name, "path": str(tiny_file(name))} == describe(tiny_file(name))
    assert model_hash(checkpoint.path) == hashlib.sha256(path.read_bytes()).hexdigest()[:10]


def test_a_vae_and_a_yaml_beside_the_checkpoint(path):
    torch.save(single_file_tensors(tiny_pipeline("sd15")), path)
    path.with_suffix(".yaml").write_text("model:\n  params:\n    parameterization: v\n")
    vae = tiny_pipeline("sd15").vae
    torch.save({"state_dict": ldm_vae(vae) | {"loss.logvar": torch.tensor(0.0)}}, path.with_suffix(".vae.pt"))
    checkpoint = open_checkpoint(path, vae=path.with_suffix(".vae.pt"))
    assert checkpoint.training.prediction == "v"
    for name, want in vae.state_dict().items():
        assert checkpoint.tensors["vae"][name].dtype == np.float32
        assert np.array_equal(checkpoint.tensors["vae"][name].read().reshape(want.shape), want.numpy())


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_views_of_one_storage(path, dtype):
    table = TABLE.to(getattr(torch, dtype))
    views = {
        "whole": table,
        "rows": table[3:9],
        "columns": table[:, 2:5],
        "steps": table[1::2, ::3],
        "transposed": table[:, 1:].T,
        "permuted": table.view(3, 4, 10).permute(2, 0, 1),
        "repeated": table[4].expand(3, 10),
        "scalar": table[5, 5],
        "empty": table[12:],
    }
    torch.save(views, path)
    tensors = open_file(path).tensors
    with ThreadPoolExecutor(4) as pool:
        arrays = list(pool.map(lambda key: tensors[key].read(), views))
    for (key, want), got in zip(views.items(), arrays, strict=True):
        want = want.float().numpy()
        assert np.array_equal(got.astype("f4"), want), key
        if want.ndim == 2 and want.size:
            assert np.array_equal(tensors[key].read_rows(np.array([2, 0])).astype("f4"), want[[2, 0]]), key
            assert np.array_equal(tensors[key].split(3)[2].read().astype("f4"), np.split(want, 3)[2]), key
            assert np.array_equal(tensors[key].transposed().read().astype("f4"), want.T), key


@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
def test_the_ways_that_tensors_are_wrapped(path, protocol):
    tagged, parameter = TABLE.clone(), torch.nn.Parameter(TABLE)
    tagged.note = parameter.note = "text"
    root = defaultdict(list, plain=torch.nn.Parameter(TABLE), tagged=tagged, parameter=parameter, nest={"in": TABLE})
    root |= {"loop": root, "ids": torch.arange(3), "complex": TABLE.cfloat(), "sets": [{1}, frozenset([2])]}
    torch.save(root, path, pickle_protocol=protocol)
    tensors = open_file(path).tensors
    assert [tensors.pop(key).is_readable for key in ("ids", "complex")] == [False, False]
    assert list(tensors) == ["plain", "tagged", "parameter", "nest/in"]
    assert all(np.array_equal(tensor.read(), TABLE.numpy()) for tensor in tensors.values())


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ({"string_to_param": {"*": TABLE}, "name": "x"}, "embedding"),
        ({"string_to_param": torch.nn.ParameterDict({"*": TABLE})}, "embedding"),
        ({"params": {"body.0.weight": TABLE}}, "upscaler"),
        (torch.nn.Linear(2, 2), "unknown"),
        ([TABLE], "unknown"),
    ],
)
def test_other_things_that_torch_saves_are_named(path, value, kind):
    torch.save(value, path)
    report = describe(path)
    assert (report["kind"], report["usable"]) == (kind, False)


def test_nothing_in_the_file_is_run_or_imported(path, tmp_path):
    marker = tmp_path / "marker"
    torch.save({"t": TABLE, "call": Calls(exec, f"open({str(marker)!r}, 'w').close()")}, path)
    script = (
        "import sys, pathlib; from impasto.tensors.files.readers import open_file;"
        "print(open_file(pathlib.Path(sys.argv[1])).tensors['t'].read().shape, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True).strip() == "(12, 10) False"
    assert not marker.exists()
    torch.load(path, weights_only=False)
    assert marker.exists()


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


REFUSED = {
    "bare pickle": lambda: pickle.dumps({"weights": [1.5] * 10}),
    "truncated: it has": lambda: saved(SMALL, **LEGACY)[:-1],
    "truncated": lambda: saved(SMALL)[:-100],
    "Unpack it": lambda: zipped({"model.safetensors": b""}),
    "compression": lambda: zipped(members_of(saved(SMALL)), zipfile.ZIP_DEFLATED),
    "big-endian": lambda: zipped(members_of(saved(SMALL)) | {"byteorder": b"big"}),
    "checksum": lambda: saved(SMALL).replace(b"step", b"stop"),
    "'a' makes no sense": lambda: zipped(members_of(saved(SMALL)) | {"data/0": bytes(47)}),
    "'negated' makes no sense": lambda: saved({"negated": TABLE._neg_view()}),
    "limit is 16,000,000": lambda: with_pickle(bytes(torch_zip.MAX_PICKLE_BYTES + 1)),
    "deeper than the limit of 100": lambda: with_pickle(b"(" * 101),
    "nested deeper": lambda: with_pickle(pickle.dumps(nested(101))),
    "pickle makes no sense": lambda: with_pickle(b"\x8e" + (1 << 60).to_bytes(8, "little")),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_wrong_is_named(path, message):
    path.write_bytes(REFUSED[message]())
    with pytest.raises(ModelError, match=f"^m.ckpt .*{message}"):
        open_file(path)


@pytest.mark.parametrize(
    ("first", "shape", "strides"),
    [(1, (6,), (1,)), (0, (2, 3), (4, 1)), (5, (6,), (-1,)), (0, (1 << 40,), (0,)), (0, (6,), ()), (-1, (), ())],
)
def test_a_view_must_lie_within_its_storage(path, first, shape, strides):
    path.write_bytes(view(0, (2, 3), (3, 1)))
    assert open_file(path).tensors["t"].shape == (2, 3)
    path.write_bytes(view(first, shape, strides))
    with pytest.raises(ModelError, match="'t' makes no sense"):
        open_file(path)


@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [(pickles, "MAX_INSTRUCTIONS", 20), (torch_zip, "MAX_DIRECTORY_BYTES", 200), (tensor_file, "MAX_TENSORS", 1)],
)
def test_limits(path, monkeypatch, module, limit, value):
    torch.save(SMALL, path)
    monkeypatch.setattr(module, limit, value)
    with pytest.raises(ModelError, match=f"limit (of|is) {value}"):
        open_file(path)


def test_pickles_that_would_exhaust_an_unpickler(path):
    doubling = {}
    for _ in range(90):
        doubling = {"a": doubling, "b": doubling}
    far_memo, deep_key = b"Nr\xff\xff\xff\x7f.", b"})" + b"\x85" * 100_000 + b"Ns."
    for data in (far_memo, deep_key, pickle.dumps(doubling)):
        path.write_bytes(with_pickle(data))
        assert open_file(path).tensors == {}


def test_the_format_from_before_the_zip(path):
    tensors = {"view": TABLE[2:, 1::2].T, "half": TABLE.half(), "brain": TABLE.bfloat16(), "none": TABLE[:0].clone()}
    records = [torch.arange(count) for count in range(1, 9)]  # their storages lie among the weights'
    path.write_bytes(saved({"optimizer": records, "params": OrderedDict(tensors)}, **LEGACY))
    found = open_file(path).tensors
    assert found.keys() == tensors.keys()
    assert all(np.array_equal(found[key].read(), want.float().numpy()) for key, want in tensors.items())


@pytest.mark.parametrize("options", [{}, LEGACY], ids=["zip", "legacy"])
def test_mutated_archives(path, options):
    assert_each_opens_or_is_refused(path, mutations(saved(SMALL, **options), 300))


def test_mutated_pickles(path):
    members = members_of(saved(SMALL))
    changed = mutations(members["data.pkl"], 300)
    assert_each_opens_or_is_refused(path, (zipped(members | {"data.pkl": data}) for data in changed))
