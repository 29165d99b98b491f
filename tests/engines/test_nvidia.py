import json
from pathlib import Path

import pytest

from impasto.engines.nvidia import MAX_REGISTRY_BYTES, import_registry
from impasto.errors import EngineError

SAMPLE = Path(__file__).parents[1] / "samples" / "engines" / "model.json"


def registry(tmp_path, rows=(2, 2, 2), lengths=(77, 77, 77), cells=(64, 64, 64)):
    profile = {
        "sample": [[n, 4, side, side] for n, side in zip(rows, cells, strict=True)],
        "encoder_hidden_states": [[n, length, 768] for n, length in zip(rows, lengths, strict=True)],
    }
    path = tmp_path / "model.json"
    path.write_text(json.dumps({"cc86": {"mix": [{"config": {"profile": profile}}]}}))
    return path


def test_sample():
    assert [(name, hint, profile.spec().partition(",")[2]) for name, hint, profile in import_registry(SAMPLE)] == [
        ("0.5(mixA) + 0.5(mixB)", "sd15", "size=512:512:768,batch=1:1:4,tokens=75:75:150"),
        ("0.5(mixA) + 0.5(mixB)", "sd15", "width=512,height=768,batch=1,tokens=75"),
        ("xl_base", "sdxl", "size=1024,batch=2,tokens=150"),
        ("v2_768", "sd21", "size=768,batch=1,tokens=75"),
        ("inpainting", None, "size=512,batch=1,tokens=75"),
    ]


@pytest.mark.parametrize(
    ("rows", "lengths", "batch", "tokens"),
    [
        ((2, 4, 8), (77, 77, 77), (1, 2, 4), (75, 75, 75)),
        ((1, 4, 8), (77, 77, 154), (1, 2, 4), (75, 75, 150)),
        ((1, 2, 8), (77, 154, 231), (1, 2, 4), (75, 150, 225)),
        ((3, 3, 3), (77, 77, 154), (3, 3, 3), (75, 75, 150)),
        ((1, 2, 2), (77, 77, 154), (1, 1, 1), (75, 75, 150)),  # 0.1, one image and dynamic shapes
        ((2, 2, 4), (154, 154, 154), (2, 2, 2), (150, 150, 150)),  # 0.1, where the min prompt is the opt
    ],
)
def test_rows_become_the_batch_that_the_user_asked_for(tmp_path, rows, lengths, batch, tokens):
    [(_, _, profile)] = import_registry(registry(tmp_path, rows, lengths))
    assert (profile.batch, profile.tokens) == (batch, tokens)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_saved_by_notepad(tmp_path, encoding):
    path = tmp_path / "model.json"
    path.write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert import_registry(path) == import_registry(SAMPLE)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"cc86":\n {', "at line 2"),
        (b"ftrt\xff\xfe\x80", "not JSON text"),
        (b"[" * 100_000, "nested too deeply"),
        (b"[]", "not the TensorRT extension's registry"),
        (b'{"_class_name": "UNet"}', "not the TensorRT extension's registry"),
        (b'{"cc86": {}}', "lists no UNet engines"),
        (b'{"cc86": {"mix": [{}]}}', "engine 1 of 'mix' needs a config.profile"),
        (b" " * (MAX_REGISTRY_BYTES + 1), "limit of 16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused(tmp_path, data, message):
    path = tmp_path / "model.json"
    path.write_bytes(data)
    with pytest.raises(EngineError) as error:
        import_registry(path)
    assert str(path) in str(error.value) and message in str(error.value)


def test_bad_entries_are_named(tmp_path):
    with pytest.raises(EngineError, match=r"engine 1 of 'mix'.*size has min 768 above opt 512"):
        import_registry(registry(tmp_path, cells=(96, 64, 96)))
    with pytest.raises(EngineError, match="whole numbers"):
        import_registry(registry(tmp_path, cells=(64, "64", 64.5)))
    with pytest.raises(EngineError, match=r"Cannot read.*Unet-trt"):
        import_registry(tmp_path / "absent.json")


def test_the_registry_is_found_from_the_folders_above_it(tmp_path):
    (folder := tmp_path / "webui" / "models" / "Unet-trt").mkdir(parents=True)
    with pytest.raises(EngineError, match=r"holds no model\.json"):
        import_registry(folder)
    path = registry(tmp_path).rename(folder / "model.json")
    assert [import_registry(above) for above in path.parents[:3]] == [import_registry(path)] * 3
