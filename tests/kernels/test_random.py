from collections import Counter
from zlib import crc32

import numpy as np
import pytest

from nntcli.ops.controls import CLOCK
from nntcli.ops.formula import drop, value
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


def shuffled(bench, count, epochs):
    orders = [bench.given(range(count), dtype="int64") for _ in range(epochs)]
    seeds = [bench.given([0, epoch], dtype="int64") for epoch in range(epochs)]
    bench.run(*(Shuffle(order, seed, count) for order, seed in zip(orders, seeds, strict=True)))
    return np.array([bench[order] for order in orders])


def test_shuffle_gives_every_order_equally_often(bench):
    counts = Counter(map(tuple, shuffled(bench, 3, 1200)))
    assert len(counts) == 6
    assert all(150 < count < 250 for count in counts.values())


@pytest.mark.parametrize("count", [1, 64, 65, 5000, 70001])
def test_shuffle_takes_every_sample_once(bench, count):
    assert sorted(shuffled(bench, count, 1)[0]) == list(range(count))


def test_shuffle_mixes_a_file_that_is_sorted_by_class(bench):
    """The classes in a batch vary as much as in true draws: chi-squared has 9 degrees."""
    batches = (shuffled(bench, 20_000, 2) // 2000).reshape(-1, 100)
    counts = np.array([np.bincount(batch, minlength=10) for batch in batches])
    assert ((counts - 10) ** 2 / 10).sum(1).mean() == pytest.approx(9, abs=0.7)


@pytest.mark.parametrize(("rows", "columns"), [(1, 5), (700, 3), (9, 50), (3, 20011)])
def test_drop_uses_the_noise_of_each_position(bench, rows, columns):
    bench.set(CLOCK, [5, 9])
    x, values = bench.normal(rows, columns)
    draws = noise("name", (rows, columns + 2)).slice(1, range(1, columns + 1))
    drawn, out = bench.empty(rows, columns), bench.empty(rows, columns)
    bench.run(assign(drawn, draws), assign(out, drop(value(x) + 1, draws, 0.25) - x))
    bench.check(out, np.where(bench[drawn] < 0.25, 0, (values + 1) / 0.75) - values)
