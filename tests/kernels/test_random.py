from collections import Counter

import numpy as np
import pytest

from nntcli.ops.random import Drop, RandomFill, Shuffle
from tests.kernels.bench import FLAT_SIZES


def hashed(key, number):
    bits = (key + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def uniform(key, size):
    bits = np.arange(size, dtype=np.uint32)
    for half in (key % 2**32, key >> 32):
        bits = bits ^ np.uint32(half)
        bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
        bits = bits ^ bits >> 16
    return (bits >> 8) / 2**24


@pytest.mark.parametrize("size", FLAT_SIZES)
def test_draws_follow_their_formulas(bench, size):
    clock, key = bench.given([5, 9], dtype="int64"), hashed(hashed(hashed(0, 5), 9), 77)
    (x, values), (flat, normal, dropped) = bench.normal(size), (bench.empty(size) for _ in range(3))
    bench.run(
        RandomFill(flat, clock, 77, 3.0, normal=False),
        RandomFill(normal, clock, 77, 3.0, normal=True),
        Drop(dropped, x, clock, 77, 0.25),
    )
    u, radius = uniform(key, size), np.sqrt(-2 * np.log(1 - uniform(hashed(key, 0), size)))
    bench.check(flat, 3 * (2 * u - 1))
    bench.check(normal, 3 * radius * np.sin((u - 0.5) * np.pi))
    bench.check(dropped, values * (u >= 0.25) / 0.75)


def test_draws_are_normal_and_independent(bench):
    views = [bench.empty(200_000) for _ in range(4)]
    settings = [([0, 0], 0), ([1, 0], 0), ([0, 1], 0), ([0, 0], 1)]
    bench.run(
        *(
            RandomFill(view, bench.given(clock, dtype="int64"), stream, 1.0, normal=True)
            for view, (clock, stream) in zip(views, settings, strict=True)
        )
    )
    draws = np.float64([bench[view] for view in views])
    assert [np.mean(draws**power) for power in (1, 2, 4)] == pytest.approx([0, 1, 3], abs=0.03)
    correlations = np.corrcoef([*draws, np.roll(draws[0], 1), np.roll(draws[0], 16)])
    np.testing.assert_allclose(correlations, np.eye(6), atol=0.01)


def test_shuffle_gives_every_order_equally_often(bench):
    clock = bench.given([0, 0], dtype="int64")
    orders = [bench.empty(3, dtype="int64") for _ in range(1200)]
    long = bench.empty(5000, dtype="int64")
    ops = [Shuffle(order, clock, stream, 3) for stream, order in enumerate(orders)]
    bench.run(*ops, Shuffle(long, clock, 0, 5000))
    counts = Counter(tuple(bench[order]) for order in orders)
    assert len(counts) == 6
    assert all(150 < count < 250 for count in counts.values())
    assert sorted(bench[long]) == list(range(5000))
