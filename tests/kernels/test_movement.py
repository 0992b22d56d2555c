from itertools import permutations

import numpy as np
import pytest

from nntcli.ops.controls import BAD_INDEX
from nntcli.ops.gather import Gather, Scatter
from nntcli.ops.map import assign
from nntcli.ops.movement import Pad, Transpose
from nntcli.ops.samples import Encoding, ReadSamples


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 3, 5, 7), (3, 33, 17, 16), (2, 70, 1, 900)])
@pytest.mark.parametrize("order", list(permutations((1, 2, 3))))
def test_copy_between_layouts(bench, shape, order):
    source, values = bench.normal(*shape, layout=(0, *order))
    plain, back = bench.empty(*shape), bench.empty(*shape, layout=(0, *order))
    copies = [Transpose(plain, source), Transpose(back, plain)]
    bench.run(*(op if op.is_possible else assign(op.out, op.source) for op in copies))
    bench.check(plain, values, tolerance=0)
    bench.check(back, values, tolerance=0)


@pytest.mark.parametrize("part", [range(1), range(3, 22), range(1, 30, 2), range(29, -1, -1)])
def test_copy_to_a_slice_leaves_the_rest(bench, part):
    (whole, expected), (source, values) = bench.normal(700, 30), bench.normal(700, len(part))
    bench.run(assign(whole.slice(1, part), source))
    expected[:, list(part)] = values
    bench.check(whole, expected, tolerance=0)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 17), (40, 30, 33)])
def test_pad(bench, shape):
    source, values = bench.normal(*shape)
    expected = np.pad(values, ((0, 0), (2, 1), (18, 3)))
    out = bench.empty(*expected.shape)
    bench.run(Pad(out, source, top=2, left=18))
    bench.check(out, expected, tolerance=0)


@pytest.mark.parametrize(
    ("planes", "entries", "picks", "width"),
    [(1, 1, 1, 1), (1, 900, 300, 70), (400, 7, 9, 3), (5000, 4, 4, 1)],
)
@pytest.mark.parametrize("whole_rows", [True, False])
def test_gather_and_scatter(bench, planes, entries, picks, width, whole_rows):
    table, rows = bench.normal(planes, entries, width)
    values, v = bench.normal(planes, picks, width)
    numbers = bench.random.integers(0, entries, (planes, picks, 1 if whole_rows else width))
    index, out, sums = bench.given(numbers + 0.5), bench.empty(*v.shape), bench.empty(*rows.shape)
    bench.set(BAD_INDEX, 0)
    bench.run(Gather(out, table, index, range(planes)), Scatter(sums, values, index))
    bench.check(out, np.take_along_axis(rows, numbers, 1), tolerance=0)
    expected, (plane, _, column) = np.zeros_like(rows), np.indices(v.shape)
    np.add.at(expected, (plane, numbers, column), v)
    bench.check(sums, expected)
    assert not bench[BAD_INDEX].any()


@pytest.mark.parametrize("bad", [-1, 5, 1e30, np.nan])
def test_gather_reports_a_bad_index_and_stays_inside(bench, bad):
    (table, _), index = bench.normal(1, 5, 3), bench.given([[[0], [1], [2], [3], [bad], [4]]])
    out = bench.empty(1, 6, 3)
    bench.run(
        Gather(out, table, index, samples=range(3)), Scatter(bench.empty(1, 5, 3), out, index)
    )
    assert list(bench[BAD_INDEX]) == [5, 2]


def read(bench, path, stored, columns, picks, affine=None):
    out, failed = bench.empty(len(picks), columns), bench.given([0], dtype="int64")
    path.write_bytes(b"header" + stored.tobytes())
    encoding = Encoding(stored.itemsize)
    with path.open("rb") as file:
        where = file.fileno(), 6, stored[0].nbytes, stored[0].size, encoding
        bench.run(ReadSamples(out, failed, bench.given(picks, dtype="int64"), affine, *where))
    return out, bench[failed][0]


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize("plane", [1, 5, 16, 6000])
def test_read_samples_scales_each_channel(bench, tmp_path, dtype, plane):
    stored = bench.random.integers(0, 256, (50, 3, plane)).astype(dtype)
    picks, (factor, offset) = bench.random.permutation(50)[:37], bench.random.normal(size=(2, 3))
    affine = bench.given(np.array([factor, offset]).view(np.int64), dtype="int64")
    out, failed = read(bench, tmp_path / "data", stored, 3 * plane, picks, affine)
    bench.check(out, (stored[picks] * factor[:, None] + offset[:, None]).reshape(37, -1))
    assert not failed


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize(("positions", "classes"), [(1, 2), (1, 40), (21, 3)])
def test_read_samples_expands_classes(bench, tmp_path, dtype, positions, classes):
    stored = bench.random.integers(0, classes, (20, positions))
    out, _ = read(bench, tmp_path / "data", stored.astype(dtype), positions * classes, range(20))
    bench.check(out, np.eye(classes)[stored].reshape(20, -1), tolerance=0)


def test_read_samples_reports_a_file_that_changed(bench, tmp_path):
    stored = np.float32([[0], [7], [1]])
    assert read(bench, tmp_path / "data", stored, 1, [0, 5])[1] == 6
    assert read(bench, tmp_path / "data", stored, 3, [0, 1, 2])[1] == 2
