import numpy as np
import pytest

from nntcli.layers.padding import slides
from nntcli.ops.pooling import GlobalMax, GlobalMaxDerivative, Pool, PoolDerivative, PoolScatter
from nntcli.ops.tensor import CHANNELS_LAST
from tests import reference


@pytest.mark.parametrize(
    ("image", "geometry"),
    [
        ((1, 1, 2, 2), ((2, 2), (2, 2), "valid")),
        ((3, 6, 9, 8), ((2, 2), (2, 2), "valid")),
        ((2, 17, 7, 9), ((3, 2), (1, 1), "same")),
        ((2, 3, 11, 11), ((2, 2), (3, 4), (1, 0, 0, 1))),
        ((9, 40, 30, 30), ((3, 3), (2, 2), (1, 1, 1, 1))),
        ((4, 33, 5, 6), ((5, 6), (1, 1), "valid")),
    ],
)
@pytest.mark.parametrize(
    ("average", "derivative"),
    [(False, PoolDerivative), (False, PoolScatter), (True, PoolDerivative)],
)
def test_pool_and_its_derivative(bench, image, geometry, average, derivative):
    values = bench.random.integers(-4, 0, image).astype(np.float64)  # many ties, all below padding
    patches = reference.windows(values, *geometry, fill=np.nan)
    flat = patches.reshape(*patches.shape[:4], -1)
    x, (down, across) = bench.given(values, CHANNELS_LAST), slides(image, *geometry)
    dy, dy_values = bench.normal(*flat.shape[:4], layout=CHANNELS_LAST)
    y, dx, winners = (bench.empty(*view.shape, layout=CHANNELS_LAST) for view in (dy, x, dy))
    winners = None if average else winners
    bench.run(Pool(y, winners, x, down, across, average), derivative(dx, dy, winners, down, across))
    if average:
        shares = ~np.isnan(flat) / (~np.isnan(flat)).sum(-1, keepdims=True)
    else:
        shares = np.arange(flat.shape[-1]) == np.nanargmax(flat, -1, keepdims=True)
    bench.check(y, np.nansum(flat * shares, -1))
    bench.check(dx, reference.scatter_windows(shares * dy_values[..., None], image, *geometry))


@pytest.mark.parametrize("derivative", [PoolDerivative, PoolScatter])
@pytest.mark.parametrize("value", [-np.inf, np.nan])
def test_padding_never_wins(bench, derivative, value):
    image = 1, 1, 2, 2
    x, dy = bench.given(np.full(image, value)), bench.given([[[[1, 2], [3, 4]]]])
    y, dx, winners = (bench.empty(*image) for _ in range(3))
    both = slides(image, (2, 2), (2, 2), (1, 1, 1, 1))
    bench.run(Pool(y, winners, x, *both, average=False), derivative(dx, dy, winners, *both))
    bench.check(dx, bench[dy], tolerance=0)


def test_a_maximum_does_not_hide_nan(bench):
    x, y = bench.given([[[[1, np.nan], [3, 2]]]]), bench.empty(1, 1, 1, 1)
    bench.run(Pool(y, None, x, *slides(x.shape, (2, 2), (2, 2), "valid"), average=False))
    assert np.isnan(bench[y]).all()


@pytest.mark.parametrize("image", [(1, 1, 1, 1), (5, 19, 3, 4), (2, 3, 9, 7)])
def test_global_max_splits_its_derivative_among_ties(bench, image):
    values = bench.random.integers(0, 4, image)
    best = values.max((2, 3), keepdims=True)
    dy, dy_values = bench.normal(*best.shape)
    x, dx = bench.given(values, CHANNELS_LAST), bench.empty(*image, layout=CHANNELS_LAST)
    found = [bench.empty(*best.shape) for _ in range(3)]
    bench.run(GlobalMax(*found, x), GlobalMaxDerivative(dx, dy, x, *found))
    bench.check(found[0], best, tolerance=0)
    bench.check(dx, dy_values * (values == best) / (values == best).sum((2, 3), keepdims=True))
