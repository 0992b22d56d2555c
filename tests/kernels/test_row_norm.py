import numpy as np
import pytest

from nntcli.ops.row_norm import NormalizeRows, NormalizeRowsDerivative
from tests.kernels.bench import MATRIX_SIZES

EACH_ROW = {"axis": 1, "keepdims": True}


@pytest.mark.parametrize(("rows", "columns"), MATRIX_SIZES[1:])
@pytest.mark.parametrize("centres", [False, True])
def test_a_norm_and_its_derivatives(bench, rows, columns, centres):
    values = np.float64(np.float32(bench.random.normal(3, 2, (rows, columns))))
    x, (dy, incoming) = bench.given(values), bench.normal(rows, columns)
    (gamma, gains), (beta, shifts) = bench.normal(columns), bench.normal(columns)
    y, dx, frozen_dx = (bench.empty(rows, columns) for _ in range(3))
    dgamma, dbeta = bench.empty(columns), bench.empty(columns)
    bench.run(
        NormalizeRows(y, x, gamma, beta, 0.5, centres),
        NormalizeRowsDerivative(dx, dgamma, dbeta, dy, x, gamma, 0.5, centres),
        NormalizeRowsDerivative(frozen_dx, None, None, dy, x, gamma, 0.5, centres),
    )
    distances = values - centres * values.mean(**EACH_ROW)
    scale = ((distances**2).mean(**EACH_ROW) + 0.5) ** -0.5
    unit, d = distances * scale, incoming * gains
    bench.check(y, unit * gains + shifts)
    bench.check(dx, scale * (d - centres * d.mean(**EACH_ROW) - unit * (d * unit).mean(**EACH_ROW)))
    bench.check(dgamma, (incoming * unit).sum(0))
    bench.check(dbeta, incoming.sum(0))
    np.testing.assert_array_equal(bench[frozen_dx], bench[dx])


def test_a_constant_row_becomes_zeros_even_with_a_tiny_epsilon(bench):
    y = bench.empty(1, 70)
    bench.run(NormalizeRows(y, bench.given(np.full((1, 70), 0.1)), None, None, 1e-30, True))
    assert not bench[y].any()
