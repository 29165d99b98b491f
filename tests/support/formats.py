"""Checks that the tests of every file format share."""

import random

import numpy as np

from impasto.errors import ModelError
from impasto.tensors.files.readers import open_file
from support.caps import capped
from support.roles import networks_of


def assert_same_model(got, want):
    assert (got.architecture, got.training) == (want.architecture, want.training)
    for ours, theirs in zip(*(networks_of(c) for c in (got, want)), strict=True):
        assert ours.keys() == theirs.keys()
        for name, tensor in theirs.items():
            assert np.array_equal(ours[name].read().reshape(tensor.shape), tensor.read()), name


def mutations(original, count, places=None):
    """Seeded copies with a few bytes at `places` changed, added or removed, and some cut short."""
    draw = random.Random(0)
    for _ in range(count):
        data = bytearray(original)
        for _ in range(draw.randint(1, 3)):
            place = draw.choice(places or range(len(original)))
            new = draw.choice([[draw.randrange(256)], [draw.choice(original)], [0], [1], [255] * 4, [255] * 8])
            data[place : place + draw.choice([len(new)] * 6 + [0, 2])] = new
        yield bytes(data[: draw.randrange(len(data))] if draw.random() < 0.05 else data)


def assert_each_opens_or_is_refused(path, contents):
    """What opens can be read whole, the rest gets a short ModelError, both happen, and neither takes much memory."""
    outcomes = set()
    with capped(contents, traced_bytes=20 << 20) as cases:
        for data in cases:
            path.write_bytes(data)
            try:
                file = open_file(path)
            except ModelError as error:
                assert path.name in str(error) and len(str(error)) < 400 and "\n" not in str(error)
                outcomes.add("refused")
                continue
            assert all(t.exact().read().shape == t.shape for t in file.tensors.values() if t.is_readable)
            outcomes.add("opened")
    assert outcomes == {"opened", "refused"}
