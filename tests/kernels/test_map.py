import math

import numpy as np
import pytest

from nntcli.layers.activation import FUNCTIONS
from nntcli.ops import formula
from nntcli.ops.autodiff import differentiate
from nntcli.ops.formula import if_greater, value
from nntcli.ops.map import Map, assign, assign_all, positions
from nntcli.ops.matmul import matmul
from nntcli.ops.scan import Scan
from nntcli.ops.update import ApplyGradient, Coefficients
from tests import reference
from tests.kernels.bench import FLAT_SIZES

SIZES = np.append(np.logspace(-30, 38, 3000), np.linspace(0, 100, 3000))
EVERYWHERE = np.float32([*SIZES, *-SIZES, np.nan])


@pytest.mark.parametrize("size", FLAT_SIZES)
def test_arithmetic(bench, size):
    a, x = bench.normal(size)
    b, y = bench.normal(size)
    filled = bench.empty(size)
    mixed = bench.empty(size)
    term = if_greater(a, b, value(a) * b + 1, abs(value(b)) - a) / (2 + value(a) ** 2)
    op = assign_all({filled: 2.5, mixed: formula.minimum(1, term) + formula.floor(a)})
    assert isinstance(op, Map)
    bench.run(op)
    bench.check(filled, np.full(size, 2.5), tolerance=0)
    bench.check(
        mixed, np.minimum(1, np.where(x > y, x * y + 1, abs(y) - x) / (2 + x * x)) + np.floor(x)
    )


@pytest.mark.parametrize(
    "shape", [(2, 3, 5), (1, 700, 16), (9, 70, 48), (2, 3, 1300), (1, 33, 512)]
)
@pytest.mark.parametrize("kept", [(0, 0, 0), (0, 0, 1), (0, 1, 0), (1, 0, 1), (1, 1, 0)])
@pytest.mark.parametrize("layout", [(0, 1, 2), (0, 2, 1)])
def test_broadcasting_and_strides(bench, shape, kept, layout):
    a, x = bench.normal(*shape, layout=layout)
    b, y = bench.normal(*(size**keep for size, keep in zip(shape, kept, strict=True)))
    out = bench.empty(*shape)
    bench.run(assign(out, (value(b) * 2 + 1) * a + positions(shape, 1) - positions(shape, 2)))
    _, rows, columns = np.indices(shape)
    bench.check(out, (2 * y + 1) * x + rows - columns)


@pytest.mark.parametrize(
    ("function", "expected", "domain", "tolerance"),
    [
        (formula.sigmoid, reference.sigmoid, (-87, 3e38), 5e-7),
        (formula.tanh, np.tanh, (-3e38, 3e38), 5e-7),
        (formula.softplus, reference.ACTIVATIONS["softplus"], (-85, 3e38), 5e-7),
        (formula.exp, np.exp, (-87, 88), 5e-7),
        (lambda x: formula.elu(x, 1), reference.ACTIVATIONS["elu"], (-3e38, 3e38), 5e-7),
        (formula.log, np.log, (-3e38, 3e38), 5e-7),
        (formula.sqrt, np.sqrt, (-3e38, 3e38), 2e-7),
        (formula.sin, np.sin, (-1e6, 1e6), 5e-7),
        (formula.cos, np.cos, (-1e6, 1e6), 5e-7),
        (lambda x: value(x) ** -1.5, lambda x: x**-1.5, (1e-10, 1e10), 5e-6),
        (formula.gelu, np.vectorize(lambda x: x * math.erfc(-x / 2**0.5) / 2), (-12, 3e38), 1e-5),
    ],
)
def test_functions_keep_their_digits_and_nan(bench, function, expected, domain, tolerance):
    values = EVERYWHERE[~((domain[0] > EVERYWHERE) | (domain[1] < EVERYWHERE))]
    out = bench.empty(values.size)
    bench.run(assign(out, function(bench.given(values))))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(bench[out], expected(values.astype(np.float64)), rtol=tolerance)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_activations_and_their_derivatives(bench, name):
    values = np.float64(np.float32([*bench.random.normal(0, 3, 5000), -1e4, -100, 100, 1e4]))
    x = bench.given(values)
    dy, d = bench.normal(values.size)
    y = bench.empty(values.size)
    dx = bench.empty(values.size)
    forward = [assign(y, FUNCTIONS[name](value(x)))]
    bench.run(*forward, *differentiate(forward, {y.tensor: dy.tensor}, {x.tensor: dx.tensor}))
    function, step = reference.ACTIVATIONS[name], 1e-6
    np.testing.assert_allclose(bench[y], function(values), rtol=1e-6, atol=3e-7)
    bench.check(dx, d * (function(values + step) - function(values - step)) / (2 * step))


def test_halves_convert_exactly_as_numpys(bench):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        exact = np.float32(halves)
        between = (exact[:-1] + exact[1:]) / 2
        floats = np.concatenate(
            [
                exact,
                between,
                *(np.nextafter(between, np.float32(n)) for n in (0, 1e9)),
                EVERYWHERE,
                [65519, 65520],
            ],
            dtype=np.float32,
        )
        rounded = np.float16(floats)
    wide, narrow = bench.empty(halves.size), bench.empty(floats.size, dtype="float16")
    bench.run(
        assign(wide, bench.given(halves, dtype="float16")), assign(narrow, bench.given(floats))
    )
    np.testing.assert_array_equal(bench[wide], exact)
    np.testing.assert_array_equal(bench[narrow], rounded)


def test_a_count_is_a_float_or_an_integers_bits(bench):
    out = bench.empty(4)
    bench.run(
        assign(out, formula.count(bench.given([0, 3, *np.uint32([3, 70000]).view(np.float32)])))
    )
    bench.check(out, [0, 3, 3, 70000], tolerance=0)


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
