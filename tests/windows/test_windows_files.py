"""Files that another program has open or mapped, which Windows will not replace, rename or delete."""

import mmap
import os
import threading
from contextlib import contextmanager

import pytest
from support.engines import TARGET, engine

from impasto._files import write_atomically
from impasto._staging import publish, staging_folder
from impasto.checkpoints.loading import DEMO_FOLDER
from impasto.cli.main import main
from impasto.engines.store import EngineStore
from impasto.errors import ModelError
from impasto.tensors.files.readers import open_file

pytestmark = pytest.mark.skipif(os.name != "nt", reason="needs Windows or Wine")


@contextmanager
def scanned(path):
    """Keeps the file open for half a second, as a virus scanner or a search index does."""
    with path.open("rb") as file:
        (timer := threading.Timer(0.5, file.close)).start()
        yield
        timer.join()


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_new_file_is_published_after_the_scanner_has_read_it(tmp_path, overwrite):
    with staging_folder(tmp_path) as folder:
        (staged := folder / "part").write_bytes(b"new")
        with scanned(staged):
            publish(staged, tmp_path / "target", overwrite=overwrite)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"target": b"new"}


def test_a_file_that_is_being_read_is_replaced_afterwards(tmp_path):
    (path := tmp_path / "target").write_bytes(b"old")
    with scanned(path):
        write_atomically(path, b"new")
    assert path.read_bytes() == b"new"


def test_an_engine_that_is_being_read_is_removed_afterwards():
    saved = (store := EngineStore()).save(engine("name=a,size=512"))
    with scanned(saved.path):
        store.remove("a")
    assert store.find(TARGET, "a") is None


def test_a_model_that_another_program_has_mapped_is_kept_and_the_cause_named(tmp_path, capsys):
    (path := tmp_path / "model.safetensors").write_bytes(b"in use")
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with mapped:
        assert main(["convert", "-o", str(path), "--force"]) == 1
    assert "Another program has it open" in capsys.readouterr().err
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {path.name: b"in use"}


def test_a_model_that_impasto_has_read_can_be_replaced_and_that_is_noticed(tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes((DEMO_FOLDER / "text_encoder/model.safetensors").read_bytes())
    tensor = next(iter(open_file(path).tensors.values()))
    tensor.read()
    write_atomically(path, path.read_bytes() + b" ")
    with pytest.raises(ModelError, match="has changed"):
        tensor.read()
