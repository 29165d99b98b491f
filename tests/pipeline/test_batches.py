"""Several requests as one batch, and what a job keeps for the next."""

import numpy as np
import pytest
from support.checkpoints import tiny_file
from support.internals import bound_stages, recorded_encodings
from support.pipelines import CARD, QUICK, Watch, assert_same_picture, blots, draw, force_savings, load, store_engine

from impasto import Picture, Preview
from impasto.engines.store import EngineStore
from impasto.pipeline.request import Request

SHARED = QUICK | {"width": 32, "height": 32, "sampler": "euler_a", "preview_every": 2}
OWN = [
    {"prompt": "a fox", "negative_prompt": "blurry", "seed": 3},
    {"prompt": "a (whale:1.3)", "seed": 90, "count": 2},
    {"prompt": "a fox", "negative_prompt": "dark", "seed": 3},
]


@pytest.mark.parametrize(
    ("name", "device", "savings"),
    [
        ("sdxl", "cpu", {}),
        ("sdxl", "cpu", {"in_turn": True, "most_images": 3}),
        ("sd15", "cpu", {"hoisted": False}),
        pytest.param("sdxl", "cuda", {}, marks=CARD.marks),
    ],
)
def test_orders_in_one_batch_get_what_they_would_alone(name, device, savings, monkeypatch):
    with load(tiny_file(name), device) as pipe:
        alone = [pipe.generate(**SHARED | own) for own in OWN]
        force_savings(monkeypatch, **savings)
        seen = [[] for _ in OWN]
        pipe.run_batch(
            [(pipe.prepare(Request(**SHARED | own)), log.append) for own, log in zip(OWN, seen, strict=True)]
        )
        assert max(getattr(stage, "images", 0) for stage in bound_stages(pipe)) == savings.get("most_images", 4)
        for events, result in zip(seen, alone, strict=True):
            pictures = [event for event in events if isinstance(event, Picture)]
            assert [each.parameters for each in pictures] == result.parameters
            assert [event.seed for event in events if isinstance(event, Preview)] == result.seeds
            assert_same_picture(np.stack([each.image for each in pictures]), np.stack(result.images), pipe.precision)


def test_only_orders_of_one_shape_and_setting_share_a_key():
    pipe = load(tiny_file("sd15"), "reference")

    def order(**change):
        return pipe.prepare(Request(**SHARED | change))

    assert {order().key} == {order(prompt="b", negative_prompt="c", seed=1, count=3, batch_size=2).key}
    changes = [{}, {"width": 40}, {"steps": 3}, {"cfg_scale": 2}, {"prompt": "a " * 80}, {"image": blots(32, 32)}]
    assert len({order(**change).key for change in changes}) == len(changes)
    with pytest.raises(ValueError, match="one key"):
        pipe.run_batch([(order(), print), (order(steps=3), print)])


def test_a_chunk_is_encoded_once(monkeypatch):
    encoded = recorded_encodings(monkeypatch)
    with load(tiny_file("sd15"), "cpu") as pipe:
        first = draw(pipe, "a fox", negative_prompt="blurry")
        draw(pipe, "a whale", negative_prompt="blurry")
        assert np.array_equal(draw(pipe, "a fox", negative_prompt="blurry"), first)
        assert len(encoded) == 3
        assert not np.array_equal(draw(pipe, "a fox", negative_prompt="blurry", clip_skip=2), first)


def test_the_store_is_read_again_only_when_it_changes(monkeypatch):
    reads, real = [], EngineStore.usable
    monkeypatch.setattr(EngineStore, "usable", lambda *given: reads.append(1) or real(*given))
    with load(None, "cpu") as pipe:
        engine = store_engine(pipe, "name=own,size=64")
        assert [pipe.generate("", **QUICK).passes[0].engine for _ in range(2)] == ["own", "own"]
        watch = Watch(pipe)
        engine.path.unlink()
        assert pipe.generate("", **QUICK).passes[0].engine is None
        assert (len(reads), watch.take()) == (2, [])
