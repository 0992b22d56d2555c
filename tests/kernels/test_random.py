from collections import Counter
from zlib import crc32

import numpy as np
import pytest

from nntcli.ops.controls import CLOCK
from nntcli.ops.map import assign, noise
from nntcli.ops.samples import Shuffle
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
def test_noise_follows_its_formula(bench, size):
    out = bench.empty(size)
    bench.set(CLOCK, [5, 9])
    bench.run(assign(out, noise("name", [size])))
    bench.check(out, uniform(hashed(hashed(hashed(0, 5), 9), crc32(b"name")), size), tolerance=0)


def test_noise_is_uniform_and_independent(bench):
    draws = []
    for clock, name in [([0, 0], "a"), ([1, 0], "a"), ([0, 1], "a"), ([0, 0], "b")]:
        bench.set(CLOCK, clock)
        bench.run(assign(out := bench.empty(200_000), noise(name, out.shape)))
        draws.append(np.float64(bench[out]))
    assert np.histogram(draws, 10, (0, 1))[0] == pytest.approx([80_000] * 10, rel=0.015)
    correlations = np.corrcoef([*draws, np.roll(draws[0], 1), np.roll(draws[0], 16)])
    np.testing.assert_allclose(correlations, np.eye(6), atol=0.01)


def test_shuffle_gives_every_order_equally_often(bench):
    seeds = [bench.given([0, epoch], dtype="int64") for epoch in range(1200)]
    orders = [bench.empty(3, dtype="int64") for _ in range(1200)]
    long = bench.empty(5000, dtype="int64")
    ops = [Shuffle(order, seed, 3) for seed, order in zip(seeds, orders, strict=True)]
    bench.run(*ops, Shuffle(long, seeds[0], 5000))
    counts = Counter(tuple(bench[order]) for order in orders)
    assert len(counts) == 6
    assert all(150 < count < 250 for count in counts.values())
    assert sorted(bench[long]) == list(range(5000))
