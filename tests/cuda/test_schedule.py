"""The schedule of Hopper's persistent attention, with the kernel's own arithmetic compiled for the host."""

import ctypes
import random
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from support.cards import imaginary_card

from impasto.backends.cuda.hopper.schedule import Schedule
from impasto.backends.cuda.modules import read_source
from impasto.graph.ops import Attention
from impasto.graph.values import Value

BEFORE = """
#define INLINE inline
using uint32 = unsigned; using uint64 = unsigned long long;
static int min(int a, int b) { return a < b ? a : b; }
static int max(int a, int b) { return a < b ? b : a; }
static struct { unsigned x; } blockIdx;
"""
AFTER = """
extern "C" int pieces(const Schedule* s, int block, int (*found)[5]) {
  blockIdx.x = block;
  int index = 0;
  for (; Piece(*s, index).exists(); ++index) {
    const Piece piece(*s, index);
    const Tile tile = piece.tile(*s);
    int* row = found[index];
    row[0] = tile.image, row[1] = tile.head, row[2] = tile.query, row[3] = piece.first, row[4] = piece.end;
  }
  return index;
}
"""


@pytest.fixture(scope="module")
def pieces_of(tmp_path_factory):
    """For each of a schedule's blocks, its pieces in order: the image, head, first query and run of blocks of keys."""
    if sys.platform != "linux" or not shutil.which("c++"):
        pytest.skip("compiling the schedule needs Linux and a C++ compiler")
    dealing, library = read_source("hopper/schedule.cuh").partition("struct Handover")[0], tmp_path_factory.mktemp("so")
    source = BEFORE + read_source("hopper/divisor.cuh") + dealing + AFTER
    command = ["c++", "-std=c++17", "-shared", "-fPIC", "-xc++", "-", "-o", library / "schedule.so"]
    subprocess.run(command, input=source, text=True, check=True)
    pieces, found = ctypes.CDLL(str(library / "schedule.so")).pieces, np.empty((1000, 5), np.int32)

    def of(schedule):
        params = ctypes.byref(schedule.params(0))
        return [found[: pieces(params, block, found.ctypes)].tolist() for block in range(*schedule.grid)]

    return of


def test_every_tile_meets_every_key_and_each_cut_one_is_finished_by_the_next_pair(pieces_of):
    draw, card, cut = random.Random(2), imaginary_card((9, 0)), 0
    for _ in range(100):
        images, heads = draw.randint(1, 2), draw.randint(1, 30)
        q, k = (Value(name, (images, draw.randint(1, 5000), heads * 128)) for name in "qk")
        schedule = Schedule.of(Attention(out=q, q=q, k=k, v=k, heads=heads), card, 128)
        dealt, blocks, met = pieces_of(schedule), -(-k.tokens // 128), Counter()
        assert len(dealt) <= card.processors
        for block, own in enumerate(dealt):
            assert [piece[3:] for piece in own] == [piece[3:] for piece in dealt[block ^ 1]]
            for *tile, first, end in own:
                met[tuple(tile)] += end - first
                assert first == 0 or (block >= 2 and [*tile, 0, first] in dealt[block - 2] and end == blocks)
        tiles = [(i, h, at) for i in range(images) for h in range(heads) for at in range(0, q.tokens, 128)]
        assert met == Counter(dict.fromkeys(tiles, blocks)) + Counter({tiles[-1]: blocks * (len(tiles) % 2)})
        if schedule.scratch_bytes:
            cut += 1
            assert np.ptp([sum(end - first for *_, first, end in own) for own in dealt]) <= 1
        else:
            assert not any(first for own in dealt for *_, first, _end in own)
    assert 20 < cut < 100
