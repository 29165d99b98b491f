"""The demo model's training pictures show what their captions say."""

import importlib
import random
from pathlib import Path

import pytest
from support.pictures import describe

torch = pytest.importorskip("torch")


@pytest.fixture
def shapes(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    return importlib.import_module("demo_shapes")


@pytest.mark.parametrize("size", [(128, 128), (136, 248), (248, 128)])
def test_drawn_scenes_are_read_back(shapes, size):
    rng = random.Random(0)
    scenes = [shapes.random_scene(rng) for _ in range(40)]
    pictures = shapes.draw(*shapes.scene_tensors(scenes), *size, torch.Generator().manual_seed(0))
    for scene, pixels in zip(scenes, 127.5 * (pictures.permute(0, 2, 3, 1).numpy() + 1), strict=True):
        assert describe(pixels) == (scene.background, list(scene.shapes))


def test_captions_name_shapes_in_order_and_fit_one_chunk(shapes):
    rng = random.Random(0)
    for _ in range(2000):
        words, said = shapes.random_caption(shapes.random_scene(rng), rng)
        assert len(words) <= 75
        assert [word for word in words if word in shapes.SHAPES] == [shape for _, shape in said.shapes if shape]
