import numpy as np
import pytest

from nntcli.ops.axes import Float64Table
from nntcli.ops.rotary import Rotate


@pytest.mark.parametrize("shape", [(1, 1, 1, 2), (2, 5, 3, 34), (3, 200, 2, 64)])
@pytest.mark.parametrize("is_given", [False, True])
def test_rotating_there_and_back(bench, shape, is_given):
    _, length, _, width = shape
    positions = bench.random.integers(2**17, size=length) if is_given else np.arange(length)
    given = bench.given(positions, dtype="int32") if is_given else None
    rates = np.float32(bench.random.random(width // 2))
    (x, values), y, back = bench.normal(*shape), bench.empty(*shape), bench.empty(*shape)
    frequencies = Float64Table(rates.tolist())
    bench.run(Rotate(y, x, given, frequencies), Rotate(back, y, given, frequencies, direction=-1))
    real, imaginary = np.split(values, 2, 3)
    angles = np.float64(np.float32(positions)[:, None, None] * rates)
    turned = (real + 1j * imaginary) * np.exp(1j * angles)
    bench.check(y, np.concatenate([turned.real, turned.imag], 3))
    bench.check(back, values)
