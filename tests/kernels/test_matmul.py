from dataclasses import replace

import numpy as np
import pytest

from nntcli.kernels.schedule import schedule_of
from nntcli.ops.formula import PRODUCT, maximum
from nntcli.ops.map import assign_all
from nntcli.ops.matmul import MatMul, matmul

SIZES = [
    (1, 1, 1),
    (5, 3, 7),
    (6, 16, 16),
    (7, 17, 33),
    (13, 513, 65),
    (1, 1100, 321),
    (1100, 9, 1),
    (230, 70, 650),
    (2100, 33, 49),
    (9, 20001, 20),
    (20, 600, 400),  # b is read where it lies
    (2, 2100, 300),  # and streamed, but for its last rows, which vectors would overhang
    (7, 61, 9001),
    (1, 1102, 500),
    (1, 530, 1101),  # by columns, if b is transposed
    (40, 37, 4),  # thin
    (1001, 1300, 3),
    (101, 20, 32),  # straight from the registers to the output, but for the odd last strip
]


@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
@pytest.mark.parametrize("a_layout", [(0, 1), (1, 0)])
@pytest.mark.parametrize("b_layout", [(0, 1), (1, 0)])
def test_matmul(bench, rows, depth, columns, a_layout, b_layout):
    a, a_values = bench.normal(rows, depth, layout=a_layout)
    b, b_values = bench.normal(depth, columns, layout=b_layout)
    bias, bias_values = bench.normal(columns)
    out = bench.empty(rows, columns)
    bench.run(matmul("rc <- rd, dc", out, a, b, bias))
    bench.check(out, a_values @ b_values + bias_values)


@pytest.mark.parametrize("columns", [1, 4, 20])
def test_equal_rows_get_equal_bits(bench, random, columns):
    a, (b, _) = bench.given(np.tile(random.normal(size=100), (48, 1))), bench.normal(100, columns)
    bench.run(matmul("rc <- rd, dc", out := bench.empty(48, columns), a, b))
    assert (bench[out] == bench[out][0]).all()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_row_of_halves_sweeps_a_large_matrix(bench):
    (a, a_values), (b, b_values) = bench.normal(1, 1100, dtype="float16"), bench.normal(1100, 512)
    bench.run(matmul("rc <- rd, dc", out := bench.empty(1, 512), a, b))
    bench.check(out, a_values @ b_values)


def test_the_sizes_cross_every_kind_of_block(bench):
    products = []
    for rows, depth, columns in SIZES:
        views = bench.empty(rows, columns), bench.empty(rows, depth), bench.empty(depth, columns)
        ops = schedule_of(matmul("rc <- rd, dc", *views)).expand()
        products += [schedule_of(op) for op in ops if isinstance(op, MatMul)]
    assert any(op.blocks.parts > 1 for op in products)
    assert any(op.is_streaming and 0 < op.unpacked_depth < op.sizes.depth for op in products)
    assert any(op.thin_run and op.blocks.depth < op.sizes.depth for op in products)
    for axis in ("rows", "columns", "depth"):
        assert any(getattr(op.blocks, axis) < getattr(op.sizes, axis) for op in products)


@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
def test_matmul_accumulates(bench, rows, depth, columns):
    (a, a_values), (b, b_values) = bench.normal(rows, depth), bench.normal(depth, columns)
    out, before = bench.normal(rows, columns)
    bench.run(matmul("rc <- rd, dc", out, a, b, accumulate=True))
    bench.check(out, before + a_values @ b_values)


@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
def test_matmul_with_halves_and_an_epilogue(bench, rows, depth, columns):
    a, a_values = bench.normal(rows, depth, dtype="float16")
    b, b_values = bench.normal(depth, columns, dtype="float16", layout=(1, 0))
    other, values = bench.normal(rows, columns)
    plain = bench.empty(rows, columns)
    half = bench.empty(rows, columns, dtype="float16")
    epilogue = assign_all({plain: maximum(0, PRODUCT + other), half: PRODUCT})
    bench.run(replace(matmul("rc <- rd, dc", plain, a, b), epilogue=epilogue))
    bench.check(plain, np.maximum(a_values @ b_values + values, 0))
    bench.check(half, a_values @ b_values, 5e-4)


def test_matmul_over_batches(bench):
    a, a_values = bench.normal(3, 9, 4, 21)
    b, b_values = bench.normal(3, 35, 4, 21)
    out = bench.empty(3, 4, 9, 35)
    bench.run(matmul("bhqk <- bqhd, bkhd", out, a, b))
    bench.check(out, np.einsum("bqhd,bkhd->bhqk", a_values, b_values))


def test_matmul_over_thousands_of_batches(bench):
    (a, a_values), (b, b_values) = bench.normal(3001, 4, 5), bench.normal(3001, 5, 16)
    bench.run(matmul("bmn <- bmk, bkn", out := bench.empty(3001, 4, 16), a, b))
    bench.check(out, a_values @ b_values)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(3, 3, 3), (8, 20, 16), (40, 17, 2)])
@pytest.mark.parametrize("b_layout", [(0, 1, 2, 3), (1, 0, 3, 2)])
def test_small_products_share_a_task(bench, rows, depth, columns, b_layout):
    a, a_values = bench.normal(7, 11, rows, depth)
    b, b_values = bench.normal(7, 11, depth, columns, layout=b_layout)
    out, before = bench.normal(7, 11, rows, columns)
    op = matmul("pqrc <- pqrd, pqdc", out, a, b, accumulate=True)
    assert 77 % schedule_of(op).task_planes, "the last task has fewer"
    bench.run(op)
    bench.check(out, before + a_values @ b_values)
