"""Formulas that treat each element alone, written with Python's operators.

They are what activations, gates, masks and losses are made of. A formula knows its own
derivative, and fusing two is substitution. One kernel evaluates them all: see `Map`.
"""

from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum, auto
from functools import reduce
from operator import add
from typing import Union

from nntcli.ops.tensor import View


class Operation(IntEnum):
    CONSTANT = 0
    LOAD = auto()
    STORE = auto()
    PRODUCT = auto()  # in a matrix product's epilogue: that product
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    MULTIPLY_ADD = auto()
    MULTIPLY_DEDUCT = auto()  # c - a * b
    DIVIDE = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    IF_GREATER = auto()
    CLAMP = auto()
    CLAMP_DERIVATIVE = auto()  # a * c if 0 < b < d else 0
    HARD_SWISH = auto()
    HARD_SWISH_DERIVATIVE = auto()  # times a, at b
    ELU_DERIVATIVE = auto()  # a * (d if b > 0 else b + c)
    LEAK = auto()  # a * c where b is negative, and otherwise a
    DROP = auto()  # 0 if b < c else a * d
    FLOOR = auto()  # those after it are costly
    SQRT = auto()
    POWER = auto()
    EXP = auto()
    ELU = auto()
    LOG = auto()
    SIGMOID = auto()
    SOFTPLUS = auto()
    TANH = auto()
    SWISH = auto()
    SWISH_DERIVATIVE = auto()  # times a, at b
    GELU = auto()
    GELU_DERIVATIVE = auto()  # times a, at b
    SINE = auto()  # of a + b * pi
    TAN = auto()
    COUNT = auto()


Term = Union["Formula", View, float]


class Formula:
    """Compared by identity. `leaf` is a constant's number, or the view that is loaded."""

    __slots__ = ("leaf", "operands", "operation")

    def __init__(self, operation: Operation, *operands: Term, leaf: View | float = 0.0) -> None:
        self.operation, self.operands, self.leaf = operation, tuple(map(value, operands)), leaf

    def __add__(self, other: Term) -> "Formula":
        return self if other == 0 else Formula(Operation.ADD, self, other)

    def __sub__(self, other: Term) -> "Formula":
        return self if other == 0 else Formula(Operation.SUBTRACT, self, other)

    def __mul__(self, other: Term) -> "Formula":
        return self if other == 1 else Formula(Operation.MULTIPLY, self, other)

    def __truediv__(self, other: Term) -> "Formula":
        return Formula(Operation.DIVIDE, self, other)

    def __rsub__(self, other: float) -> "Formula":
        return Formula(Operation.SUBTRACT, other, self)

    def __rtruediv__(self, other: float) -> "Formula":
        return Formula(Operation.DIVIDE, other, self)

    def __neg__(self) -> "Formula":
        return self * -1

    def __abs__(self) -> "Formula":
        return maximum(-self, self)

    def __pow__(self, exponent: float) -> "Formula":
        if exponent in (0, 0.5, 1):
            return value(1) if exponent == 0 else self if exponent == 1 else sqrt(self)
        if exponent != int(exponent):
            return Formula(Operation.POWER, self, exponent)
        # By multiplication, which also serves negative numbers.
        if exponent < 0:
            return (1 / self) ** -exponent
        root = self ** (exponent // 2)
        return root * root * (self if exponent % 2 else 1)

    __radd__, __rmul__ = __add__, __mul__


def value(term: Term) -> Formula:
    if isinstance(term, Formula):
        return term
    if isinstance(term, View):
        return Formula(Operation.LOAD, leaf=term)
    return Formula(Operation.CONSTANT, leaf=float(term))


def total(terms: Iterable[Term]) -> Formula:
    return reduce(add, map(value, terms))


def maximum(bound: Term, x: Term) -> Formula:
    """On a tie, the derivative goes to `bound`."""
    return Formula(Operation.MAXIMUM, bound, x)


def minimum(bound: Term, x: Term) -> Formula:
    return Formula(Operation.MINIMUM, bound, x)


def if_greater(a: Term, b: Term, then: Term, otherwise: Term) -> Formula:
    return Formula(Operation.IF_GREATER, a, b, then, otherwise)


def clamp(x: Term, top: float, slope: float = 1, offset: float = 0) -> Formula:
    """x * slope + offset, kept from 0 to top"""
    return Formula(Operation.CLAMP, x, slope, offset, top)


def elu(x: Term, alpha: float, scale: float = 1) -> Formula:
    """scale * (x if it is positive, and otherwise alpha * (exp(x) - 1))"""
    return Formula(Operation.ELU, x, alpha * scale, scale)


def leak(x: Term, slope: float) -> Formula:
    """x * slope where x is negative, and otherwise x."""
    return Formula(Operation.LEAK, x, x, slope)


def sin(x: Term, half_turns: Term = 0) -> Formula:
    """Of x + half_turns * pi, a sum that is not rounded. `half_turns` gets no derivative."""
    return Formula(Operation.SINE, x, half_turns)


def cos(x: Term) -> Formula:
    return sin(x, 0.5)


def drop(x: Term, noise: View, rate: float) -> Formula:
    """0 where the noise is below the rate, and otherwise x / (1 - rate)"""
    return Formula(Operation.DROP, x, noise, rate, 1 / (1 - rate))


def _function(operation: Operation) -> Callable[[Term], Formula]:
    return lambda x: Formula(operation, x)


floor, sqrt = _function(Operation.FLOOR), _function(Operation.SQRT)
exp, log = _function(Operation.EXP), _function(Operation.LOG)
sigmoid, softplus, tanh = map(_function, (Operation.SIGMOID, Operation.SOFTPLUS, Operation.TANH))
tan = _function(Operation.TAN)
swish, hard_swish, gelu = map(_function, (Operation.SWISH, Operation.HARD_SWISH, Operation.GELU))
count = _function(Operation.COUNT)
"""A count that is stored either as a float or as the bits of an integer."""

PRODUCT = Formula(Operation.PRODUCT)

# From the result y, its derivative d and the operands: each operand's derivative, if it has one.
# Where they can, they use y and not the operands, which then need not be kept.
CHAIN_RULES: dict[Operation, Callable[..., list[Formula | None]]] = {
    Operation.ADD: lambda y, d, a, b: [d, d],
    Operation.SUBTRACT: lambda y, d, a, b: [d, -d],
    Operation.MULTIPLY: lambda y, d, a, b: [d * b, d * a],
    Operation.DIVIDE: lambda y, d, a, b: [d / b, -(d / b) * y],
    Operation.MAXIMUM: lambda y, d, a, b: [if_greater(y, a, 0, d), if_greater(y, a, d, 0)],
    Operation.MINIMUM: lambda y, d, a, b: [if_greater(a, y, 0, d), if_greater(a, y, d, 0)],
    Operation.IF_GREATER: lambda y, d, a, b, then, otherwise: [
        *(None, None, if_greater(a, b, d, 0), if_greater(a, b, 0, d))
    ],
    Operation.CLAMP: lambda y, d, x, slope, offset, top: [
        *(Formula(Operation.CLAMP_DERIVATIVE, d, y, slope, top), None, None, None)
    ],
    Operation.HARD_SWISH: lambda y, d, x: [Formula(Operation.HARD_SWISH_DERIVATIVE, d, x)],
    Operation.DROP: lambda y, d, x, *draw: [Formula(Operation.DROP, d, *draw), None, None, None],
    Operation.FLOOR: lambda y, d, x: [None],
    Operation.COUNT: lambda y, d, x: [None],
    Operation.SQRT: lambda y, d, x: [d * 0.5 / y],
    Operation.POWER: lambda y, d, x, p: [d * p * x ** (p.leaf - 1), None],
    Operation.EXP: lambda y, d, x: [d * y],
    Operation.ELU: lambda y, d, x, *slopes: [
        *(Formula(Operation.ELU_DERIVATIVE, d, y, *slopes), None, None)
    ],
    Operation.LOG: lambda y, d, x: [d / x],
    Operation.SIGMOID: lambda y, d, x: [d * (y - y * y)],
    Operation.SOFTPLUS: lambda y, d, x: [d * sigmoid(x)],
    Operation.TANH: lambda y, d, x: [d * (1 - y * y)],
    Operation.SWISH: lambda y, d, x: [Formula(Operation.SWISH_DERIVATIVE, d, x)],
    Operation.GELU: lambda y, d, x: [Formula(Operation.GELU_DERIVATIVE, d, x)],
    Operation.SINE: lambda y, d, x, turns: [d * sin(x, turns + 0.5), None],
    Operation.LEAK: lambda y, d, x, _, slope: [Formula(Operation.LEAK, d, x, slope), None, None],
    Operation.TAN: lambda y, d, x: [d * (y * y + 1)],
}


def in_order(formulas: Iterable[Formula]) -> list[Formula]:
    """Every part of the formulas once, each after its operands."""
    done: dict[Formula, None] = {}
    stack = list(formulas)[::-1]
    while stack:
        if waiting := [part for part in stack[-1].operands if part not in done]:
            stack += reversed(waiting)
        else:
            done[stack.pop()] = None
    return list(done)


def substitute(
    formulas: Iterable[Formula], replacements: Mapping[Formula, Formula]
) -> list[Formula]:
    new, roots = dict(replacements), list(formulas)
    for part in in_order(roots):
        if part not in new:
            operands = [new[operand] for operand in part.operands]
            new[part] = Formula(part.operation, *operands) if operands else part
    return [new[root] for root in roots]


def derivatives(results: Iterable[tuple[Formula, Formula]]) -> dict[Formula, Formula]:
    """From some formulas, each with its derivative, the derivatives of their parts."""
    found: dict[Formula, Formula] = {}

    def credit(part: Formula, share: Formula | None) -> None:
        if share is not None:
            found[part] = found[part] + share if part in found else share

    for result, derivative in results:
        credit(result, derivative)
    for part in reversed(in_order(list(found))):
        if part.operands and part in found:
            shares = CHAIN_RULES[part.operation](part, found[part], *part.operands)
            for operand, share in zip(part.operands, shares, strict=True):
                credit(operand, share)
    return found
