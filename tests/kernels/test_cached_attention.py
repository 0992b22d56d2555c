import numpy as np
import pytest

from nntcli.ops.cached_attention import AppendToCache, AttendToCache
from tests.reference import log_softmax


@pytest.mark.parametrize(
    ("first", "length", "heads", "cached_heads", "key_width", "value_width"),
    [(0, 1, 1, 1, 1, 1), (37, 1, 6, 2, 64, 64), (15, 3, 2, 2, 17, 70), (0, 40, 4, 1, 6, 33)],
)
def test_only_the_positions_so_far_are_touched(
    bench, random, first, length, heads, cached_heads, key_width, value_width
):
    end, position = first + length, bench.given([first])
    query, queries = bench.normal(2, length, heads, key_width)
    caches, filled, appends = [], [], []
    for width in (key_width, value_width):
        rows = np.float32(random.normal(size=(2, 40, cached_heads, width)))
        rows[:, end:] = np.nan
        before = rows.copy()
        before[:, first:] = np.nan
        caches.append(bench.given(before))
        filled.append(rows)
        appends.append(AppendToCache(caches[-1], bench.given(rows[:, first:end]), position))
    out = bench.empty(2, length, heads, value_width)
    bench.run(*appends, AttendToCache(out, query, *caches, 0.3, position))

    for cache, rows in zip(caches, filled, strict=True):
        np.testing.assert_array_equal(bench[cache], rows)
    keys, values = (rows[:, :end].repeat(heads // cached_heads, axis=2) for rows in filled)
    scores = 0.3 * np.einsum("bqhd,bkhd->bhqk", queries, keys)
    weights = np.exp(log_softmax(np.where(np.tri(length, end, first), scores, -np.inf)))
    bench.check(out, np.einsum("bhqk,bkhd->bqhd", weights, values))
