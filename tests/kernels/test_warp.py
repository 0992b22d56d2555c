import numpy as np
import pytest

from nntcli.ops.warp import Warp
from tests.reference import warped


@pytest.mark.parametrize("shape", [(1, 1, 2, 2), (3, 3, 9, 33), (2, 4, 150, 47), (5, 2, 28, 16)])
@pytest.mark.parametrize("changes_colors", [False, True])
def test_warping(bench, shape, changes_colors):
    batch, count = shape[0], min(shape[1], 3)
    (x, pictures), y = bench.normal(*shape), bench.empty(*shape)
    # These are exact in float32, and reach well beyond each edge.
    places = np.eye(2, 3) + bench.random.integers(-40, 40, (batch, 2, 3)) * [1 / 64, 1 / 64, 1 / 4]
    colors, matrices = bench.normal(batch, count, count + 1) if changes_colors else (None, None)
    bench.run(Warp(y, x, bench.given(places), colors))
    expected = np.array(list(map(warped, pictures, places)))
    if changes_colors:
        mixed = np.einsum("bck,bkhw->bchw", matrices[..., :-1], expected[:, :count])
        expected[:, :count] = mixed + matrices[..., -1, None, None]
    bench.check(y, expected)
