"""Elementary functions on vectors, to a few units in the last place. NaN gives NaN.

Each reduces its argument to a short interval, where a series is accurate enough.
"""

import math

import numpy as np

from nntcli.kernels.language import Lanes, Vector, helper
from nntcli.kernels.vector import (
    absolute,
    binary_exponent,
    equal,
    floor,
    maximum,
    minimum,
    nearest_integer,
    power_of_two,
    subtract_half_turns,
    where,
)

LN2 = math.log(2)
LN2_HIGH = round(LN2 * 2**12) / 2**12  # few enough bits for a product with an exponent to be exact
LN2_LOW = LN2 - LN2_HIGH
SQRT2 = math.sqrt(2)
TAIL_SCALE = 0.3


def _tail_series() -> tuple[float, ...]:
    """A polynomial in t = 1 / (1 + TAIL_SCALE * x) that fits P(X > x) / (t * exp(-x^2 / 2))."""

    def ratio(t: float) -> float:
        x = (1 / t - 1) / TAIL_SCALE
        return math.erfc(x / SQRT2) / 2 * math.exp(x * x / 2) / t

    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(ratio), 8, [0.18, 1])
    return tuple(map(float, fit.convert(kind=np.polynomial.Polynomial).coef))


TAIL_SERIES = _tail_series()


@helper
def _split_exp(x: Vector) -> tuple[Vector, Vector]:
    """(scale, rest) with exp(x) = scale * (1 + rest). It is 0 below -87.7, infinite above 88.4."""
    x = minimum(88.7, maximum(-88.0, x))
    exponent = nearest_integer(x * (1 / LN2))
    r = x - exponent * LN2_HIGH - exponent * LN2_LOW
    # Terms are paired (Estrin's scheme), for a shorter chain of dependent instructions.
    q = r * r
    series = (1 / 2 + r * (1 / 6)) + q * ((1 / 24 + r * (1 / 120)) + q * (1 / 720 + r * (1 / 5040)))
    return power_of_two(exponent), r + q * series


@helper
def exp(x: Vector) -> Vector:
    scale, rest = _split_exp(x)
    return scale * (1 + rest)


@helper
def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(-x))


@helper
def expm1(x: Vector) -> Vector:
    """exp(x) - 1, for x below 88."""
    scale, rest = _split_exp(x)
    return scale * rest + (scale - 1)


@helper
def tanh(x: Vector) -> Vector:
    e = expm1(minimum(20, x + x))
    return e / (e + 2)


@helper
def _log_of_ratio(s: Vector) -> Vector:
    """ln((1 + s) / (1 - s)), for s within 1 / 3 of zero."""
    q = s * s
    tail = 2 / 7 + q * (2 / 9 + q * (2 / 11 + q * (2 / 13)))
    return s * (2 + q * (2 / 3 + q * (2 / 5 + q * tail)))


@helper
def log(x: Vector) -> Vector:
    exponent = binary_exponent(x * (SQRT2 / 2)) + 1
    mantissa = x * 0.25 * power_of_two(2 - exponent)
    result = exponent * LN2 + _log_of_ratio((mantissa - 1) / (mantissa + 1))
    return where(x > 0, where(x < math.inf, result, x), where(equal(x, 0), -math.inf, math.nan))


@helper
def softplus(x: Vector) -> Vector:
    small = exp(-absolute(x))
    return maximum(0, x) + _log_of_ratio(small / (2 + small))


@helper
def normal(x: Vector) -> tuple[Vector, Vector]:
    """The standard normal distribution function, accurate far into the lower tail, and density."""
    t = 1 / (1 + TAIL_SCALE * absolute(x))
    c, q = TAIL_SERIES, t * t
    even = c[0] + q * (c[2] + q * (c[4] + q * (c[6] + q * c[8])))
    ratio = even + t * (c[1] + q * (c[3] + q * (c[5] + q * c[7])))
    bell = exp(x * x * -0.5)
    tail = bell * t * ratio
    return where(x > 0, 1 - tail, tail), bell * (2 * math.pi) ** -0.5


@helper
def sine(x: Vector, shift: Lanes) -> Vector:
    """sin(x + shift * pi), for x up to about 1e6."""
    half_turns = nearest_integer(x * (1 / math.pi) + shift)
    r = subtract_half_turns(x, half_turns - shift)
    q = r * r
    tail = 1 / 120 + q * (-1 / 5040 + q * (1 / 362880 + q * (-1 / 39916800 + q * (1 / 6227020800))))
    is_odd = half_turns * 0.5 > floor(half_turns * 0.5)
    return (r + r * q * (-1 / 6 + q * tail)) * where(is_odd, -1, 1)


@helper
def divide_or_zero(numerator: Vector, denominator: Vector) -> Vector:
    return where(denominator > 0, numerator / denominator, numerator * 0)
