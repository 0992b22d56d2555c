import numpy as np
import pytest

from nntcli.kernels.pooling.schedule import PoolGather, PoolScatter
from nntcli.kernels.schedule import schedule_of
from nntcli.layers.padding import slides
from nntcli.ops.pooling import GlobalMax, GlobalMaxDerivative, Pool, PoolDerivative
from nntcli.ops.tensor import CHANNELS_LAST, PLAIN, Role, new_tensor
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
    [(False, PoolGather), (False, PoolScatter), (True, PoolGather)],
)
def test_pool_and_its_derivative(bench, image, geometry, average, derivative):
    values = bench.random.integers(-4, 0, image).astype(np.float64)  # many ties, all below padding
    patches = reference.windows(values, *geometry, fill=np.nan)
    flat = patches.reshape(*patches.shape[:4], -1)
    x, (down, across) = bench.given(values, CHANNELS_LAST), slides(image, *geometry)
    dy, dy_values = bench.normal(*flat.shape[:4], layout=CHANNELS_LAST)
    y, dx, argmax = (bench.empty(*view.shape, layout=CHANNELS_LAST) for view in (dy, x, dy))
    argmax = None if average else argmax
    bench.run(Pool(y, argmax, x, down, across, average), derivative(dx, dy, argmax, down, across))
    if average:
        shares = ~np.isnan(flat) / (~np.isnan(flat)).sum(-1, keepdims=True)
    else:
        shares = np.arange(flat.shape[-1]) == np.nanargmax(flat, -1, keepdims=True)
    bench.check(y, np.nansum(flat * shares, -1))
    bench.check(dx, reference.scatter_windows(shares * dy_values[..., None], image, *geometry))


@pytest.mark.parametrize("derivative", [PoolGather, PoolScatter])
@pytest.mark.parametrize("value", [-np.inf, np.nan])
def test_padding_never_wins(bench, derivative, value):
    image = 1, 1, 2, 2
    x, dy = bench.given(np.full(image, value)), bench.given([[[[1, 2], [3, 4]]]])
    y, dx, argmax = (bench.empty(*image) for _ in range(3))
    both = slides(image, (2, 2), (2, 2), (1, 1, 1, 1))
    bench.run(Pool(y, argmax, x, *both, average=False), derivative(dx, dy, argmax, *both))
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


def images(*shape, layout=CHANNELS_LAST):
    return new_tensor("images", shape, Role.ACTIVATION, layout)


@pytest.mark.parametrize(
    ("channels", "has_argmax", "method"),
    [(3, True, PoolScatter), (64, True, PoolGather), (3, False, PoolGather)],
)
def test_only_a_maximum_of_few_channels_is_scattered(channels, has_argmax, method):
    dx, dy = images(4, channels, 8, 8), images(4, channels, 4, 4)
    both = slides(dx.shape, (2, 2), (2, 2), "valid")
    (op,) = schedule_of(PoolDerivative(dx, dy, dy if has_argmax else None, *both)).expand()
    assert type(op) is method


def test_no_pooling_kernel_is_given_another_layout():
    x, y = images(2, 3, 4, 4, layout=PLAIN), images(2, 3, 1, 1)
    both = slides(x.shape, (4, 4), (4, 4), "valid")
    for op in (
        Pool(y, None, x, *both, average=True),
        PoolGather(x, y, y, *both),
        PoolScatter(x, y, y, *both),
        GlobalMax(y, y, y, x),
        GlobalMaxDerivative(x, y, x, y, y, y),
    ):
        with pytest.raises(AssertionError):
            schedule_of(op).argument("channels")
