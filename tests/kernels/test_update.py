import numpy as np
import pytest

from nntcli.ops.update import ApplyGradient, Coefficients
from tests.kernels.bench import FLAT_SIZES


@pytest.mark.parametrize("size", FLAT_SIZES)
@pytest.mark.parametrize("moment_count", [0, 1, 2])
def test_apply_gradient(bench, size, moment_count):
    (weight, w), (gradient, g), (first, m) = (bench.normal(size) for _ in range(3))
    second = bench.given(v := np.float32(bench.random.random(size)))
    common = weight, gradient, bench.given(Coefficients(0.1, 0.01, 0.9, 0.1, 0.8, 0.2, 1e-3)), 0.5
    moments = [first, second][:moment_count]
    bench.run(*(ApplyGradient(*common, *moments, factor=bench.given([f])) for f in (-1, 3)))
    g = 3 * g + 0.5 * w
    m, v = 0.9 * m + 0.1 * g, 0.8 * v + 0.2 * g * g
    bench.check(weight, 0.99 * w - 0.1 * [g, m, m / (np.sqrt(v) + 1e-3)][moment_count])
    for view, expected in zip(moments, (m, v), strict=False):
        bench.check(view, expected)
