"""Flags, routes and JSON fields keep working once released. pipeline/test_api.py does the same for the Python API."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image
from support.loras import write_arrays

from impasto.checkpoints.loading import DEMO_FOLDER
from impasto.cli.app import app
from impasto.cli.main import main

SAMPLES = Path(__file__).parent / "samples"
KEYED_BY_DATA = {"networks", "types", "metadata", "inputs"}


def assert_released(kind, present):
    lines = (SAMPLES / "surface.txt").read_text(encoding="utf-8").splitlines()
    released, present = {line for line in lines if line.startswith(f"{kind} ")}, {f"{kind} {each}" for each in present}
    gone, new = ("\n".join(sorted(some)) for some in (released - present, present - released))
    assert not gone, f"These were released, and must keep working:\n{gone}"
    assert not new, f"These cannot change once released. Add them to tests/samples/surface.txt:\n{new}"


def flags(command, path):
    for each in command.params:
        yield from (f"{path} {name}" for name in (each.opts if each.param_type_name == "option" else [each.metavar]))
    for name, child in getattr(command, "commands", {}).items():
        yield from flags(child, f"{path} {name}")


def test_flags():
    assert_released("flag", flags(typer.main.get_command(app), "impasto"))


def fields(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from fields(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            own = f"{path}.{'*' if path.rpartition('.')[2] in KEYED_BY_DATA else key}"
            yield own
            yield from fields(item, own)


def test_json_fields(tmp_path, monkeypatch, capsys):

    pytest.importorskip("onnx")
    monkeypatch.chdir(tmp_path)
    for module in ("bench", "op_times"):
        monkeypatch.setattr(f"impasto.reports.{module}.median_seconds", lambda *_, **__: 1.0)
    for slow in ("_package", "_cards", "_tensorrt", "_opencl"):
        monkeypatch.setattr(f"impasto.reports.doctor.{slow}", lambda *_: ())
    Image.new("RGB", (8, 8)).save("a.png")
    Path("model.json").write_bytes((SAMPLES / "engines" / "model.json").read_bytes())
    shapes = {"body.1.weight": (8,), "body.3.weight": (8,)}
    for layer, channels in {0: (8, 3), 2: (8, 8), 4: (12, 8)}.items():
        shapes |= {f"body.{layer}.weight": (*channels, 3, 3), f"body.{layer}.bias": channels[:1]}
    write_arrays(Path("up.safetensors"), {name: np.zeros(shape, np.float16) for name, shape in shapes.items()})
    small = "-W 16 -H 16 --device cpu -t 1"
    commands = {
        "build": "absent -m demo --profile name=a,size=16 --device cpu -t 1",
        "generate": f"a --steps 1 {small}",
        "explain": f"--negative-tokens 100 {small}",
        "memory": small,
        "bench": f"--network vae --ops {small}",
        "engines pin": "a",
        "engines list": "",
        "engines unpin": "",
        "engines remove": "a",
        "engines import": "model.json",
        "upscale": "a.png -m up.safetensors --device cpu -t 1",
        "inspect": "",
        "convert": "-o a.safetensors",
        "export": "-o onnx --network text",
        "doctor": "",
    }
    found = []
    for command, rest in commands.items():
        main([*command.split(), *(str(DEMO_FOLDER) if word == "demo" else word for word in rest.split()), "--json"])
        found += (f"{command} {field}" for field in fields(json.loads(capsys.readouterr().out)))
    assert_released("json", found)


def test_routes():
    pytest.importorskip("fastapi")
    from urllib.request import urlopen

    from support.serving import serving

    with serving() as (url, _), urlopen(f"{url}/openapi.json") as reply:
        document = json.load(reply)
    found = []
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            found.append(name := f"{method.upper()} {path}")
            found += (f"{name} ?{each['name']}" for each in route.get("parameters", ()) if each["in"] == "query")
            for part in ("requestBody", "responses"):
                for schema in re.findall(r"#/components/schemas/(\w+)", json.dumps(route.get(part))):
                    own = document["components"]["schemas"][schema].get("properties", ())
                    found += (f"{name} {'-> ' * (part == 'responses')}.{field}" for field in own)
    assert_released("route", found)
