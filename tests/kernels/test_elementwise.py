import numpy as np
import pytest

from nntcli.ops.elementwise import Activate, Activation, ActivationDerivative, Add, Fill
from nntcli.ops.update import ApplyGradient, Coefficients
from tests import reference
from tests.kernels.bench import FLAT_SIZES

FUNCTIONS = [function for function in Activation if function]


@pytest.mark.parametrize("size", FLAT_SIZES)
def test_fill_and_add(bench, size):
    (a, a_values), (b, b_values) = bench.normal(size), bench.normal(size)
    filled, total = bench.empty(size), bench.empty(size)
    bench.run(Fill(filled, 2.5), Add(total, a, b, -3.0, 0.5, Activation.RELU))
    bench.check(filled, np.full(size, 2.5), tolerance=0)
    bench.check(total, np.maximum((a_values - 3 * b_values) / 2, 0))


@pytest.mark.parametrize("size", FLAT_SIZES)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_activate_and_its_derivative(bench, size, function):
    (x, values), (dy, dy_values) = bench.normal(size), bench.normal(size)
    y, dx = bench.empty(size), bench.empty(size)
    bench.run(Activate(y, x, function), ActivationDerivative(dx, dy, y, function))
    formula, step = reference.ACTIVATIONS[function.name.lower()], 1e-7
    bench.check(y, formula(values))
    bench.check(dx, dy_values * (formula(values + step) - formula(values - step)) / (2 * step))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_activations_keep_their_digits_and_nan_everywhere(bench, function):
    sizes = np.append(np.logspace(-30, 38, 3000), np.linspace(0, 100, 3000))
    values = np.float32([*sizes, *-sizes, np.nan])
    y = bench.empty(values.size)
    bench.run(Activate(y, bench.given(values), function))
    with np.errstate(invalid="ignore"):
        expected = reference.ACTIVATIONS[function.name.lower()](values.astype(np.float64))
    np.testing.assert_allclose(bench[y], expected, rtol=5e-7, atol=2e-38)


@pytest.mark.parametrize("size", FLAT_SIZES)
@pytest.mark.parametrize("moment_count", [0, 1, 2])
def test_apply_gradient(bench, size, moment_count):
    (weight, w), (gradient, g), (first, m) = (bench.normal(size) for _ in range(3))
    second = bench.given(v := np.float32(bench.random.random(size)))
    coefficients = bench.given(Coefficients(0.1, 0.01, 0.9, 0.1, 0.8, 0.2, 1e-3))
    bench.run(ApplyGradient(weight, gradient, coefficients, 0.5, *[first, second][:moment_count]))
    g = g + 0.5 * w
    m, v = 0.9 * m + 0.1 * g, 0.8 * v + 0.2 * g * g
    bench.check(weight, 0.99 * w - 0.1 * [g, m, m / (np.sqrt(v) + 1e-3)][moment_count])
    for view, expected in [(first, m), (second, v)][:moment_count]:
        bench.check(view, expected)
