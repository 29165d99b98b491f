import doctest
import itertools
import random
from decimal import Decimal, localcontext

import pytest

from impasto.engines import selection
from impasto.engines.selection import Candidate, Miss, ShapeRange, Verdict, select_profile


def brute_force(shapes, candidates):
    """Lists every shape of every range, and works to 60 digits."""

    def norm(vector):
        return Decimal(sum(n * n for n in vector)).sqrt()

    scored = []
    with localcontext() as context:
        context.prec = 60
        for name, ranges, memory in candidates:
            every = {key: itertools.product(*map(range, r.min, [n + 1 for n in r.max])) for key, r in ranges.items()}
            if all(shape in every[key] for key, shape in shapes.items()):
                distance = sum(
                    norm(a - b for a, b in zip(shape, ranges[key].opt, strict=True)) / norm(ranges[key].opt)
                    for key, shape in shapes.items()
                )
                scored.append((round(distance, 40), memory, name))
    return sorted(scored)


def random_range(rng, rank):
    axes = [sorted([rng.choice([1, 1, 1, 2]), rng.randint(1, 4), rng.choice([3, 4, 4, 4])]) for _ in range(rank)]
    return ShapeRange(*zip(*axes, strict=True))


def test_agrees_with_brute_force_in_any_order():
    rng = random.Random(0)
    misses = ties = 0
    for _ in range(1500):
        shapes = {key: tuple(rng.choices(range(1, 5), k=rng.randint(1, 3))) for key in "xyz"[: rng.randint(1, 3)]}
        candidates = [
            Candidate(name, {key: random_range(rng, len(shape)) for key, shape in shapes.items()}, rng.randint(1, 2))
            for name in rng.sample("abcdefgh", rng.randint(0, 8))
        ]
        expected = brute_force(shapes, candidates)
        result = select_profile(shapes, iter(candidates))
        covering = [verdict for verdict in result.verdicts if verdict.covers]
        assert result.winner == (expected[0][2] if expected else None)
        assert [verdict.name for verdict in covering] == [name for *_, name in expected]
        assert [verdict.distance for verdict in covering] == pytest.approx([float(d) for d, *_ in expected])
        assert len(result.verdicts) == len(candidates)
        assert select_profile(shapes, reversed(candidates)) == result
        misses += not expected
        ties += len(expected) > 1 and expected[0][0] == expected[1][0]
    assert misses > 50 and ties > 50


def test_rounding_does_not_break_a_tie():
    def candidate(name, x, y, memory):
        return Candidate(name, {"x": ShapeRange([1], [x], [99]), "y": ShapeRange([1], [y], [99])}, memory)

    # 1/10 + 7/35 and 0 + 12/40 differ in floating point.
    noisy, exact = candidate("noisy", 10, 35, 1), candidate("exact", 9, 40, 2)
    result = select_profile({"x": [9], "y": [28]}, [exact, noisy])
    assert result.verdicts[0].distance > result.verdicts[1].distance
    assert result.winner == "noisy"


def test_every_failing_axis_is_reported():
    only = Candidate("only", {"x": ShapeRange((2, 8, 8), (2, 8, 8), (4, 16, 16))}, 5)
    selection = select_profile({"x": (1, 16, 17)}, [only])
    winner, [verdict] = selection.winner, selection.verdicts
    assert winner is None
    assert verdict == Verdict("only", False, None, 5, (Miss("x", 0, 1, 2, 4), Miss("x", 2, 17, 8, 16)))


def test_a_scalar_input_adds_no_distance():
    assert select_profile({"t": ()}, [Candidate("a", {"t": ShapeRange((), (), ())})]).verdicts[0].distance == 0


@pytest.mark.parametrize(
    ("candidates", "message"),
    [
        ([Candidate("a", {})], "no range for the input 'x'"),
        ([Candidate("a", {"x": ShapeRange((1, 1), (1, 1), (1, 1))})], "1 axes"),
        ([Candidate("a", {"x": ShapeRange((2,), (1,), (3,))})], "min <= opt <= max"),
        ([Candidate("a", {"x": ShapeRange((1,), (1,), (1,))})] * 2, "named 'a'"),
    ],
)
def test_malformed_candidates_are_refused(candidates, message):
    with pytest.raises(ValueError, match=message):
        select_profile({"x": (1,)}, candidates)


def test_the_docstring_example():
    failed, attempted = doctest.testmod(selection)
    assert attempted and not failed
