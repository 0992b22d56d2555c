import numpy as np
import pytest

from nntcli.executable.status import Status
from nntcli.ops.arguments import (
    PADDING,
    CheckSums,
    CheckValues,
    CopySamples,
    FindClasses,
    PackTexts,
)
from nntcli.ops.axes import Table
from nntcli.ops.loss import UNSCORED
from tests.kernels.bench import FLAT_SIZES, MATRIX_SIZES


def status_of(bench, values, *limits, **keys):
    fault = bench.given([Status.OK], dtype="int64")
    bench.run(CheckValues(bench.given(values), *limits, **keys, fault=fault))
    return bench[fault][0]


@pytest.mark.parametrize("size", FLAT_SIZES)
def test_check_values_finds_one_bad_value_anywhere(bench, size):
    good = bench.random.choice([0, 0.5, 7, -100], size)
    assert status_of(bench, good, 0, 7, -100) == Status.OK
    faults = dict.fromkeys([np.nan, np.inf, -np.inf], Status.NOT_FINITE)
    faults |= dict.fromkeys([7.000001, -1e-30, -99, -101], Status.OUT_OF_RANGE)
    for position in {0, size // 2, size - 1}:
        for bad, status in faults.items():
            values = good.copy()
            values[position] = bad
            assert status_of(bench, values, 0, 7, -100) == status


def test_check_values_without_a_range_takes_all_finite_values(bench):
    largest = np.finfo(np.float32).max
    assert status_of(bench, [largest, -largest] * 40) == Status.OK
    assert status_of(bench, [np.inf], if_not_finite=Status.DIVERGED) == Status.DIVERGED
    assert status_of(bench, [2], 0, 1, if_out_of_range=Status.DIVERGED) == Status.DIVERGED
    assert status_of(bench, [1, -np.inf], exception=-np.inf) == Status.OK
    assert status_of(bench, [1, np.inf], exception=-np.inf) == Status.NOT_FINITE


@pytest.mark.parametrize(("rows", "columns"), MATRIX_SIZES)
def test_check_sums_finds_one_bad_row(bench, rows, columns):
    for factor, status in (
        (1.01, Status.OK),
        (1.03, Status.OUT_OF_RANGE),
        (0, Status.OUT_OF_RANGE),
    ):
        probabilities = bench.random.dirichlet(np.ones(columns), rows)
        probabilities[-1] *= factor
        fault = bench.given([Status.OK], dtype="int64")
        bench.run(CheckSums(bench.given(probabilities), 0.02, fault))
        assert bench[fault] == status


def find_classes(bench, one_hot):
    classes, fault = bench.empty(len(one_hot), dtype="int32"), bench.given([0], dtype="int64")
    bench.run(FindClasses(bench.given(one_hot), classes, fault))
    return bench[classes].tolist(), bench[fault][0]


@pytest.mark.parametrize(("rows", "columns"), MATRIX_SIZES)
def test_find_classes_undoes_one_hot(bench, rows, columns):
    classes = bench.random.integers(columns, size=rows)
    classes[1::3] = UNSCORED
    one_hot = np.float32(classes[:, None] == np.arange(columns))
    assert find_classes(bench, one_hot) == (classes.tolist(), Status.OK)


@pytest.mark.parametrize("row", [[1, 1, 0], [0.5, 0.5, 0], [0, 1, 1e-9], [0, 0, 2]])
def test_find_classes_refuses_other_rows(bench, row):
    assert find_classes(bench, [[0, 1, 0], row])[1] == Status.OUT_OF_RANGE


@pytest.mark.parametrize(("rows", "columns"), MATRIX_SIZES)
def test_copy_samples_keeps_floats_and_truncates_indices(bench, rows, columns):
    values = np.float32(bench.random.uniform(-100, 100, (rows, columns)))
    floats, integers = bench.empty(rows, columns), bench.empty(rows, columns, dtype="int32")
    source = bench.given(values)
    bench.run(CopySamples(floats, source), CopySamples(integers, source))
    np.testing.assert_array_equal(bench[floats], values)
    np.testing.assert_array_equal(bench[integers], values.astype(int))


@pytest.mark.parametrize("plane", [1, 5, 16, 6000])
def test_copy_samples_scales_each_channel_in_float64(bench, plane):
    values = np.float32(1e6 + bench.random.normal(size=(7, 3, plane)))
    factor = bench.random.normal(size=(3, 1))
    offset = -1e6 * factor  # so that float32 would lose every digit
    source, out = bench.given(values.reshape(7, -1)), bench.empty(7, 3 * plane)
    affine = Table([*factor.flat, *offset.flat])
    bench.run(CopySamples(out, source, affine), CopySamples(source, source, affine))
    for view in (out, source):
        bench.check(view, (values * factor + offset).reshape(7, -1))


def pack(bench, texts, labels=None, rows=12, slots=4):
    tokens, positions, targets = (bench.empty(rows, dtype="int32") for _ in range(3))
    starts, fault = bench.empty(slots + 1, dtype="int32"), bench.given([0], dtype="int64")
    labelled = (targets, bench.given(labels)) if labels else (None, None)
    bench.run(PackTexts(tokens, starts, positions, bench.given(texts), *labelled, fault))
    views = [tokens, starts, positions, fault, *([targets] if labels else [])]
    return [bench[view].tolist() for view in views]


def test_pack_texts_puts_them_end_to_end(bench):
    texts = [[5, 6, PADDING], [7, 0, 9], [4, PADDING, 3]]
    labels = [[1, 2, 3], [UNSCORED, 5, 6], [7, 8, 9]]
    tokens, starts, positions, fault, targets = pack(bench, texts, labels)
    assert tokens == [5, 6, 7, 0, 9, 4] + [0] * 6
    assert starts == [0, 2, 5, 6, 6]
    assert positions == [0, 1, 0, 1, 2, 0] + [0] * 6
    assert targets == [1, 2, UNSCORED, 5, 6, 7] + [UNSCORED] * 6
    assert fault == [Status.OK]
    assert pack(bench, texts) == [tokens, starts, positions, fault]


def test_pack_texts_fills_its_capacity_and_refuses_an_empty_text(bench):
    full = pack(bench, [[1, 2], [3, 4]], rows=4, slots=2)
    assert full == [[1, 2, 3, 4], [0, 2, 4], [0, 1, 0, 1], [Status.OK]]
    assert pack(bench, [[1, 2], [PADDING, 4]])[-1] == [Status.OUT_OF_RANGE]
