import numpy as np
import pytest

from nntcli.ops.controls import BAD_INDEX
from nntcli.ops.dividing import cut
from nntcli.ops.gather import Gather, Scatter


def indices(bench, numbers, dtype):
    """Float indices get a fraction, which must be dropped."""
    return bench.given(numbers + 0.5 if dtype == "float32" else numbers, dtype=dtype)


@pytest.mark.parametrize(
    ("planes", "entries", "picks", "width"),
    [(1, 1, 1, 1), (1, 900, 300, 70), (400, 7, 9, 3), (5000, 4, 4, 1)],
)
@pytest.mark.parametrize("whole_rows", [True, False])
@pytest.mark.parametrize(("dtype", "slices"), [("float32", 1), ("int32", 1), ("int32", 3)])
def test_gather_and_scatter(bench, planes, entries, picks, width, whole_rows, dtype, slices):
    table, rows = bench.normal(planes, entries, width)
    values, v = bench.normal(planes, picks, width)
    numbers = bench.random.integers(0, entries, (planes, picks, 1 if whole_rows else width))
    index = indices(bench, numbers, dtype)
    out, sums = bench.empty(*v.shape), bench.empty(*rows.shape)
    bench.set(BAD_INDEX, 0)
    ops = []
    for part in cut(entries, max(entries // slices, 1)):
        where = {"first_entry": part.start, "entries": entries}
        ops.append(Gather(out, table.slice(1, part), index, range(planes), **where))
        ops.append(Scatter(sums.slice(1, part), values, index, **where))
    bench.run(*ops)
    bench.check(out, np.take_along_axis(rows, numbers, 1), tolerance=0)
    expected, (plane, _, column) = np.zeros_like(rows), np.indices(v.shape)
    np.add.at(expected, (plane, numbers, column), v)
    bench.check(sums, expected)
    assert not bench[BAD_INDEX].any()


def test_integer_indices_are_exact_beyond_float32(bench):
    first = 2**31 - 4
    table, out = bench.given([[[10], [11], [12]]]), bench.given(np.zeros((1, 4, 1)))
    index = bench.given([[[first + 2], [first - 1], [first], [first + 1]]], dtype="int32")
    bench.run(Gather(out, table, index, range(1), first_entry=first, entries=first + 3))
    assert bench[out].ravel().tolist() == [12, 0, 10, 11]


@pytest.mark.parametrize(
    ("bad", "dtype"),
    [(n, "float32") for n in (-0.5, 5, 1e30, np.nan)] + [(n, "int32") for n in (-1, 5, -(2**31))],
)
def test_gather_reports_a_bad_index_and_stays_inside(bench, bad, dtype):
    (table, _), out = bench.normal(1, 5, 3), bench.empty(1, 6, 3)
    index = bench.given([[[0], [1], [2], [3], [bad], [4]]], dtype=dtype)
    bench.run(Gather(out, table, index, range(3)), Scatter(bench.empty(1, 5, 3), out, index))
    assert list(bench[BAD_INDEX]) == [5, 2]
