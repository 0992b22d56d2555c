import numpy as np
import pytest

from nntcli.ops import formula
from nntcli.ops.formula import value
from nntcli.ops.map import assign
from nntcli.ops.matmul import matmul
from nntcli.ops.scan import Scan


@pytest.mark.parametrize(("steps", "batch", "width"), [(1, 1, 1), (5, 3, 300), (7, 50, 32)])
def test_scan(bench, steps, batch, width):
    (states, h), (w, weight) = bench.normal(steps + 1, batch, width), bench.normal(width, width)
    before, after = states.slice(0, range(steps)), states.slice(0, range(1, steps + 1))
    mixed = bench.empty(steps, batch, width)
    bench.run(
        Scan(
            (
                matmul("tbu <- tbw, wu", mixed, before, w),
                assign(after, formula.tanh(value(mixed) * 0.03) + after),
            )
        )
    )
    for t in range(steps):
        h[t + 1] += np.tanh(h[t] @ weight * 0.03)
    bench.check(states, h)
