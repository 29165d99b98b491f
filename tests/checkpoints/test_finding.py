import os
import unicodedata
from pathlib import Path

import pytest
from support.loras import write_arrays

from impasto.checkpoints.lookup import LoraFinder, listing
from impasto.checkpoints.usual_folders import folders_beside
from impasto.errors import RequestError

FILES = [
    "ink wash 1.5.safetensors",
    "ink wash 1.5.pt",
    "ink wash 1.5.png",
    "InkV1.5.safetensors",
    "styles/[SD15] oil (v2).SAFETENSORS",
    "styles/old/水墨 тушь.ckpt",
    "styles/" + unicodedata.normalize("NFD", "café.safetensors"),
    "styles/twin.safetensors",
    "people/twin.safetensors",
    "people/InkV1.5.safetensors",
    "corgi/pytorch_lora_weights.safetensors",
    "._InkV1.5.safetensors",
    ".trash/binned.safetensors",
]


def find_file(name, folders):
    return LoraFinder(folders).find(name)


def files_in(folders):
    return [Path(file.path) for file in listing(folders)]


@pytest.fixture
def folder(tmp_path):
    for name in (*FILES, "../outside.safetensors"):
        (path := tmp_path / "loras" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return tmp_path / "loras"


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("ink wash 1.5", 0),
        ("ink wash 1.5.pt", 1),
        ("InkV1.5", 3),
        ("inkv1.5", 3),
        ("[SD15] oil (v2)", 4),
        ("水墨 ТУШЬ", 5),
        ("café", 6),
        ("styles/twin", 7),
        ("people\\twin.safetensors", 8),
        ("people/InkV1.5", 9),
        ("corgi", 10),
    ],
)
def test_found(folder, name, index):
    assert find_file(name, [folder / "missing", folder]).samefile(folder / FILES[index])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("twin", "2 LoRA files are called 'twin'. Write one of: people/twin, styles/twin"),
        ("ink wash 1", "Did you mean 'ink wash 1.5'"),
        ("oil", r"Did you mean '\[SD15\] oil"),
        ("binned", "no LoRA called 'binned' in .*loras"),
        ("zebra", "--lora-dir"),
        ("*", "no LoRA called"),
        ("a\0b", "no LoRA called"),
        ("x" * 20_000, "no LoRA called"),
    ],
    ids=range(8),
)
def test_not_found(folder, name, message):
    with pytest.raises(RequestError, match=message) as error:
        find_file(name, [folder])
    assert len(str(error.value)) < 400 + len(str(folder))


def test_the_name_from_training_serves_when_no_file_has_it(folder):
    for stem, alias in {"a": 'Tusche "ä"-10', "b": "InkV1.5", "c": "last", "d": "last"}.items():
        write_arrays(folder / f"{stem}.safetensors", {}, {"ss_output_name": alias})
    assert find_file('Tusche "ä"-10', [folder]).stem == "a"
    assert find_file("InkV1.5", [folder]).stem == "InkV1.5"
    with pytest.raises(RequestError, match="Write one of: c, d"):
        find_file("last", [folder])


def test_a_name_never_leaves_the_folders(folder):
    outside = folder.parent / "outside.safetensors"
    for name in ("../outside", "..\\outside.safetensors", "styles/../../outside", str(outside)):
        with pytest.raises(RequestError, match="no LoRA called"):
            find_file(name, [folder])


def test_the_first_folder_wins_and_none_is_explained(folder):
    assert find_file("twin", [folder / "styles", folder / "people"]) == folder / FILES[7]
    with pytest.raises(RequestError, match="no folder was given"):
        find_file("twin", [])
    with pytest.raises(RequestError, match="no such folder"):
        find_file("twin", [folder / "missing"])


def test_every_file_has_a_name_that_finds_it(folder):
    finder = LoraFinder([folder])
    names = {finder.name_of(path): path for path in files_in([folder])}
    assert len(names) == len(listing([folder])) and all(finder.find(name) == path for name, path in names.items())
    assert {"InkV1.5", "styles/twin"} <= names.keys()
    assert finder.name_of(Path("elsewhere", "ink", "adapter_model.safetensors")) == "ink"


@pytest.mark.parametrize(
    ("checkpoint", "loras", "embeddings"),
    [
        ("a1111/models/Stable-diffusion/sub/m.ckpt", ["a1111/models/Lora"], ["a1111/embeddings"]),
        ("comfy/models/checkpoints/m.ckpt", ["comfy/models/loras"], ["comfy/models/embeddings"]),
        ("comfy/models/m.ckpt", ["comfy/models/loras"], []),
        ("comfy/m.ckpt", [], []),
        ("gone/checkpoints/m.ckpt", [], []),
    ],
)
def test_the_usual_folders_beside_a_checkpoint(tmp_path, checkpoint, loras, embeddings):
    for made in ("Stable-diffusion", "Lora", "../embeddings"):
        (tmp_path / "a1111" / "models" / made).mkdir(parents=True)
    for made in ("loras", "embeddings", "../embeddings"):
        (tmp_path / "comfy" / "models" / made).mkdir(parents=True)
    for kind, want in (("LoRA", loras), ("embedding", embeddings)):
        assert folders_beside(tmp_path / checkpoint, kind) == tuple(tmp_path / each for each in want)


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege, and there are no named pipes")
def test_links_are_followed_once_and_pipes_are_left_out(folder, tmp_path):
    before = files_in([folder])
    (shared := tmp_path / "shared").mkdir()
    (shared / "linked.safetensors").touch()
    for name, target in {"more": shared, "styles/up": folder, "self.pt": "self.pt", "broken.pt": "gone"}.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe.safetensors")
    assert sorted(files_in([folder])) == sorted([*before, folder / "more" / "linked.safetensors"])


def test_the_search_is_bounded(folder, monkeypatch):
    monkeypatch.setattr("impasto.checkpoints.lookup.MAX_ENTRIES", 5)
    with pytest.raises(RequestError, match="holds over 5 files"):
        find_file("twin", [folder])
