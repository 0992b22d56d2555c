"""Every row of the table of operations against NumPy, and its chain rule against differences."""

import math
import subprocess
import sys

import numpy as np
import pytest

from nntcli.layers.activation import FUNCTIONS
from nntcli.ops import formula
from nntcli.ops.autodiff import differentiate
from nntcli.ops.controls import CLOCK
from nntcli.ops.formula import Operation, derivatives, value
from nntcli.ops.map import assign, noise
from tests import reference
from tests.kernels.bench import EVERYWHERE

SIZE = 1000
STEP = 1e-7
WITHOUT_ARITHMETIC = {Operation.CONSTANT, Operation.LOAD, Operation.STORE, Operation.PRODUCT}
COMPUTED = [operation for operation in Operation if operation not in WITHOUT_ARITHMETIC]


def derivative_of(function, x):
    return (function(x + STEP) - function(x - STEP)) / (2 * STEP)


def swish(x):
    return x / (1 + np.exp(-x))


def hard_swish(x):
    return x * np.clip(x + 3, 0, 6) / 6


@np.vectorize
def gelu(x):
    return x * math.erfc(-x / 2**0.5) / 2


def tanh_gelu(x):
    return x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2


EXPECTED = {
    "ADD": np.add,
    "SUBTRACT": np.subtract,
    "MULTIPLY": np.multiply,
    "DIVIDE": np.divide,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "IF_GREATER": lambda a, b, then, otherwise: np.where(a > b, then, otherwise),
    "FLOOR": np.floor,
    "COUNT": np.round,
    "SQRT": np.sqrt,
    "POWER": np.power,
    "EXP": np.exp,
    "LOG": np.log,
    "SINE": lambda x, half_turns: np.sin(x + half_turns * np.pi),
    "TAN": np.tan,
    "CLAMP": lambda x, slope, offset, top: np.clip(x * slope + offset, 0, top),
    "LEAK": lambda x, sign, slope: np.where(sign < 0, x * slope, x),
    "HARD_SWISH": hard_swish,
    "ELU": lambda x, alpha, scale: np.where(x > 0, scale * x, alpha * np.expm1(x)),
    "SIGMOID": lambda x: 1 / (1 + np.exp(-x)),
    "SOFTPLUS": lambda x: np.logaddexp(0, x),
    "TANH": np.tanh,
    "SWISH": swish,
    "GELU": gelu,
    "TANH_GELU": tanh_gelu,
    "DROP": lambda x, draws, rate, gain: np.where(draws < rate, 0, x * gain),
    "CLAMP_DERIVATIVE": lambda d, y, slope, top: np.where((y > 0) & (y < top), d * slope, 0),
    "HARD_SWISH_DERIVATIVE": lambda d, x: d * derivative_of(hard_swish, x),
    "ELU_DERIVATIVE": lambda d, y, alpha, scale: d * np.where(y > 0, scale, y + alpha),
    "SWISH_DERIVATIVE": lambda d, x: d * derivative_of(swish, x),
    "GELU_DERIVATIVE": lambda d, x: d * derivative_of(gelu, x),
    "TANH_GELU_DERIVATIVE": lambda d, x: d * derivative_of(tanh_gelu, x),
    "MULTIPLY_ADD": lambda a, b, c: a * b + c,
    "NEGATED_MULTIPLY_ADD": lambda a, b, c: c - a * b,
}

# Operands are any numbers, unless this says otherwise. A number here is a constant.
DOMAINS = {
    "COUNT": ["whole"],
    "SQRT": ["positive"],
    "LOG": ["positive"],
    "POWER": ["positive", 1.75],
    "SINE": ["any", 1.5],
    "CLAMP": ["any", 0.75, 0.25, 2],
    "LEAK": ["any", "any", 0.25],
    "ELU": ["any", 1.5, 1.25],
    "DROP": ["any", "noise", 0.25, 3],
}


def operands_for(bench, operation):
    """The operands as formulas, and their values in float64."""
    formulas, arrays = [], []
    for domain in DOMAINS.get(operation.name, ["any"] * operation.arity):
        if domain == "noise":
            term, copy = noise("noise", [SIZE]), bench.empty(SIZE)
            bench.set(CLOCK, 7)
            bench.run(assign(copy, term))
            array = bench[copy]
        elif isinstance(domain, str):
            array = np.float32(bench.random.normal(0, 2, SIZE))
            if domain == "positive":
                array = abs(array) + np.float32(0.1)
            elif domain == "whole":
                array = np.ceil(abs(array))
            term = bench.given(array)
        else:
            term = array = domain
        formulas.append(value(term))
        arrays.append(np.float64(array))
    return formulas, arrays


def assert_computes(bench, term, expected):
    out = bench.empty(SIZE)
    bench.run(assign(out, term))
    np.testing.assert_allclose(bench[out], expected, rtol=1e-5, atol=3e-6)


@pytest.mark.parametrize("operation", COMPUTED, ids=lambda operation: operation.name)
def test_an_operation_agrees_with_numpy(bench, operation):
    operands, arrays = operands_for(bench, operation)
    assert_computes(bench, operation.of(*operands), EXPECTED[operation.name](*arrays))


@pytest.mark.parametrize(
    "operation", [each for each in COMPUTED if each.chain_rule], ids=lambda each: each.name
)
def test_a_chain_rule_agrees_with_finite_differences(bench, operation):
    operands, arrays = operands_for(bench, operation)
    dy, d = bench.normal(SIZE)
    found = derivatives([(operation.of(*operands), value(dy))])
    for number, operand in enumerate(operands):
        if operand.operation is Operation.CONSTANT:
            continue

        def changed(x, number=number):
            return EXPECTED[operation.name](*arrays[:number], x, *arrays[number + 1 :])

        assert_computes(bench, found.get(operand, 0), d * derivative_of(changed, arrays[number]))


BUILD_WITHOUT_TANH = """
import sys
from pathlib import Path
from nntcli.kernels.__main__ import main
from nntcli.kernels.map.operations import VECTOR_FUNCTIONS, Operation
del VECTOR_FUNCTIONS[Operation.TANH]
main(Path(sys.argv[1]), ["map_tiles"])
"""


@pytest.mark.slow
def test_the_kernel_does_not_build_without_a_vector_function(tmp_path):
    command = [sys.executable, "-c", BUILD_WITHOUT_TANH, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode != 0
    assert "TANH has no entry in VECTOR_FUNCTIONS" in done.stderr
    assert not list(tmp_path.iterdir())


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
        (formula.gelu, gelu, (-12, 3e38), 1e-5),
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


def test_a_count_is_a_float_or_an_integers_bits(bench):
    out = bench.empty(4)
    bench.run(
        assign(out, formula.count(bench.given([0, 3, *np.uint32([3, 70000]).view(np.float32)])))
    )
    bench.check(out, [0, 3, 3, 70000], tolerance=0)
