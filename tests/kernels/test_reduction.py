import pytest

from nntcli.ops.reduction import Sum


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (2, 3, 5), (1, 4099, 40), (3, 2, 20011), (700, 9, 17)]
)
@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)])
@pytest.mark.parametrize("squared", [False, True])
def test_sum(bench, shape, axes, squared):
    x, values = bench.normal(*shape)
    terms = values ** (1 + squared)
    out = bench.empty(*terms.sum(axes, keepdims=True).shape)
    bench.run(Sum(out, x, squared))
    error = abs(bench[out] - terms.sum(axes, keepdims=True))
    assert (error <= 1e-6 * abs(terms).sum(axes, keepdims=True)).all()
