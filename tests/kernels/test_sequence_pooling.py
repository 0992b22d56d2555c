import numpy as np
import pytest

from nntcli.ops.sequence_pooling import PoolSequences, PoolSequencesDerivative


@pytest.mark.parametrize("pooling", ["first", "mean", "last"])
@pytest.mark.parametrize("starts", [None, [0, 1, 1, 9, 9], [0, 3, 4, 10, 12]])
def test_pooling_and_its_derivative(bench, pooling, starts):
    (x, values), (dy, incoming) = bench.normal(12, 19), bench.normal(4, 19)
    y, dx = bench.empty(4, 19), bench.empty(12, 19)
    given = bench.given(starts, dtype="int32") if starts else None
    bench.run(PoolSequences(y, x, given, pooling), PoolSequencesDerivative(dx, dy, given, pooling))
    shares, bounds = np.zeros((4, 12)), starts or range(0, 13, 3)
    for n in range(4):
        own = shares[n, bounds[n] : bounds[n + 1]]
        chosen = {"first": own[:1], "mean": own, "last": own[-1:]}[pooling]
        chosen[:] = 1 / max(len(chosen), 1)
    bench.check(y, np.where(shares.any(1, keepdims=True), shares @ values, values[0]))
    bench.check(dx, shares.T @ incoming)
