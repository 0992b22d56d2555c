"""Elementary functions on vectors, to a few units in the last place. NaN gives NaN.

Each reduces its argument to a short interval, where a Taylor series is exact enough.
"""

import math

from nntcli.kernels.language import Vector, helper
from nntcli.kernels.vector import (
    binary_exponent,
    maximum,
    minimum,
    nearest_integer,
    power_of_two,
    where,
)

LN2 = math.log(2)
LN2_HIGH = round(LN2 * 2**12) / 2**12  # few enough bits for a product with an exponent to be exact
LN2_LOW = LN2 - LN2_HIGH
SQRT2 = math.sqrt(2)


@helper
def _split_exp(x: Vector) -> tuple[Vector, Vector]:
    """(scale, rest) with exp(x) = scale * (1 + rest). It is 0 below -87.7, infinite above 88.4."""
    x = minimum(88.7, maximum(-88.0, x))
    exponent = nearest_integer(x * (1 / LN2))
    r = x - exponent * LN2_HIGH - exponent * LN2_LOW
    series = 1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))))
    return power_of_two(exponent), r + r * r * series


@helper
def exp(x: Vector) -> Vector:
    scale, rest = _split_exp(x)
    return scale * (1 + rest)


@helper
def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(-x))


@helper
def tanh(x: Vector) -> Vector:
    scale, rest = _split_exp(minimum(20, x + x))
    exp_minus_one = scale * rest + (scale - 1)  # keeps the digits of a small x
    return exp_minus_one / (exp_minus_one + 2)


@helper
def log(x: Vector) -> Vector:
    """For x from 1e-37 to 1e37."""
    exponent = binary_exponent(x * SQRT2)
    mantissa = x * power_of_two(-minimum(126, exponent))
    s = (mantissa - 1) / (mantissa + 1)
    q = s * s
    series = s * (2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9)))))
    return exponent * LN2 + series


@helper
def quarter_sine(x: Vector) -> Vector:
    """sin(x) for x within pi / 2 of zero."""
    q = x * x
    tail = 1 / 120 + q * (-1 / 5040 + q * (1 / 362880 + q * (-1 / 39916800)))
    return x + x * q * (-1 / 6 + q * tail)


@helper
def divide_or_zero(numerator: Vector, denominator: Vector) -> Vector:
    return where(denominator > 0, numerator / denominator, numerator * 0)
