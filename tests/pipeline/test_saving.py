import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

from impasto.errors import RequestError
from impasto.pipeline.images.save import check_writable, save_png
from impasto.pipeline.png_text.syntax import parse_parameters

IMAGE = Image.radial_gradient("L").resize((16, 8)).convert("RGB")


def parameters_of(path):
    with Image.open(path) as image:
        return image.text["parameters"]


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture(params=["hard links", "links refused", "no os.link"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "links refused":
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    elif request.param == "no os.link":
        monkeypatch.delattr(os, "link")
    return tmp_path


@pytest.mark.parametrize("text", ["a cat\nSteps: 1", "café", "猫 🚀\r\n"])
def test_keeps_pixels_and_text_and_makes_folders(folder, text):
    path = folder / "new" / "猫" / "a.png"
    assert save_png(IMAGE, text, path) == path
    assert parameters_of(path) == text
    with Image.open(path) as saved:
        assert saved.tobytes() == IMAGE.tobytes()
    assert list(path.parent.iterdir()) == [path]


def test_text_that_png_cannot_hold_is_escaped(tmp_path):
    assert parameters_of(save_png(IMAGE, "a\0b\udce9", tmp_path / "a.png")) == r"a\x00b\udce9"


def test_taken_names_are_left_alone(folder):
    (folder / "v1.5.png").write_bytes(b"mine")
    (folder / "v1.5-1.png").mkdir()
    assert save_png(IMAGE, "", folder / "v1.5.png") == folder / "v1.5-2.png"
    assert (folder / "v1.5.png").read_bytes() == b"mine"


def test_concurrent_writers_each_get_their_own_file(folder):
    texts = [str(n) for n in range(24)]
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda text: save_png(IMAGE, text, folder / "a.png"), texts))
    assert [parameters_of(path) for path in paths] == texts
    assert sorted(folder.iterdir()) == sorted(paths)


def test_a_full_disk_is_explained_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(RequestError, match=r"a\.png: No space"):
        save_png(IMAGE, "", tmp_path / "a.png")
    assert list(tmp_path.iterdir()) == []


def test_checking_leaves_nothing(tmp_path):
    check_writable(tmp_path / "new" / "deeper" / "a.png")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "name",
    ["file/a.png", "file/new/a.png", "x" * 300, "new/" + "x" * 300, "a\0.png"],
    ids=lambda name: ascii(name[:14]),
)
def test_checking_foresees_what_saving_refuses(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(RequestError, match="Cannot write"):
        check_writable(tmp_path / name)
    with pytest.raises(RequestError, match="Cannot write"):
        save_png(IMAGE, "", tmp_path / name)


def test_checking_refuses_a_folder(tmp_path):
    with pytest.raises(RequestError, match="is a folder"):
        check_writable(tmp_path)


def test_reads_a_png_from_version_0_1_0():
    sample = Path(__file__).parents[1] / "samples" / "parameters-0.1.0.png"
    prompt, negative, fields = parse_parameters(parameters_of(sample))
    assert (prompt, negative) == ("a (red:1.2) circle\n赤い丸", "blurry")
    assert (fields["Version"], fields["Seed"], fields["Model"]) == ("Impasto 0.1.0", "7", "shapes, v1")
