"""Elementwise formulas, written with Python's operators.

Activations, gates, masks and losses are made of them. Formulas can be differentiated, and two are
fused by substituting one into the other. The op `Map` evaluates them.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from functools import reduce
from operator import add
from typing import NamedTuple, Self, Union

from nntcli.ops.tensor import View

ChainRule = Callable[..., Sequence["Formula | None"]]
"""Takes the result y, its derivative d and the operands, and returns each operand's derivative.

An operand gets no derivative if its entry is None, or if the list ends before it. A rule uses y in
the place of the operands where it can, because they then need not be kept for the backward pass.
"""


class Definition(NamedTuple):
    arity: int  # at most 4
    chain_rule: ChainRule | None = None
    is_expensive: bool = False  # it takes several times as long as an addition


class Operation(IntEnum):
    """Every operation of a formula. Its number is its opcode.

    To add one, write its row here and its vector function in `kernels/map/operations.py`.
    """

    arity: int
    chain_rule: ChainRule | None
    is_expensive: bool

    def __new__(cls, *definition: object) -> Self:
        opcode = len(cls.__members__)
        member = int.__new__(cls, opcode)
        member._value_ = opcode
        member.__dict__.update(zip(Definition._fields, definition, strict=True))
        return member

    def of(self, *operands: "Term") -> "Formula":
        assert len(operands) == self.arity, f"{self.name} takes {self.arity} operands"
        return Formula(self, *operands)

    CONSTANT = Definition(0)
    LOAD = Definition(0)
    STORE = Definition(1)
    PRODUCT = Definition(0)  # in the epilogue of a matrix product: that product

    ADD = Definition(2, lambda y, d, a, b: [d, d])
    SUBTRACT = Definition(2, lambda y, d, a, b: [d, -d])
    MULTIPLY = Definition(2, lambda y, d, a, b: [d * b, d * a])
    DIVIDE = Definition(2, lambda y, d, a, b: [d / b, -(d / b) * y])
    MAXIMUM = Definition(2, lambda y, d, a, b: [if_greater(y, a, 0, d), if_greater(y, a, d, 0)])
    MINIMUM = Definition(2, lambda y, d, a, b: [if_greater(a, y, 0, d), if_greater(a, y, d, 0)])
    IF_GREATER = Definition(
        4, lambda y, d, a, b, *_: [None, None, if_greater(a, b, d, 0), if_greater(a, b, 0, d)]
    )
    FLOOR = Definition(1, lambda y, d, x: [])
    COUNT = Definition(1, lambda y, d, x: [], is_expensive=True)

    SQRT = Definition(1, lambda y, d, x: [d * 0.5 / y], is_expensive=True)
    POWER = Definition(2, lambda y, d, x, p: [d * p * x ** (p.leaf - 1)], is_expensive=True)
    EXP = Definition(1, lambda y, d, x: [d * y], is_expensive=True)
    LOG = Definition(1, lambda y, d, x: [d / x], is_expensive=True)
    SINE = Definition(2, lambda y, d, x, shift: [d * sin(x, shift + 0.5)], is_expensive=True)
    TAN = Definition(1, lambda y, d, x: [d * (y * y + 1)], is_expensive=True)

    # Activations and dropout. The functions below that build them give their formulas.
    CLAMP = Definition(
        4, lambda y, d, x, slope, _, top: [Operation.CLAMP_DERIVATIVE.of(d, y, slope, top)]
    )
    LEAK = Definition(3, lambda y, d, x, sign, slope: [Operation.LEAK.of(d, sign, slope)])
    HARD_SWISH = Definition(1, lambda y, d, x: [Operation.HARD_SWISH_DERIVATIVE.of(d, x)])
    ELU = Definition(
        3, lambda y, d, x, *scales: [Operation.ELU_DERIVATIVE.of(d, y, *scales)], is_expensive=True
    )
    SIGMOID = Definition(1, lambda y, d, x: [d * (y - y * y)], is_expensive=True)
    SOFTPLUS = Definition(1, lambda y, d, x: [d * Operation.SIGMOID.of(x)], is_expensive=True)
    TANH = Definition(1, lambda y, d, x: [d * (1 - y * y)], is_expensive=True)
    SWISH = Definition(1, lambda y, d, x: [Operation.SWISH_DERIVATIVE.of(d, x)], is_expensive=True)
    GELU = Definition(1, lambda y, d, x: [Operation.GELU_DERIVATIVE.of(d, x)], is_expensive=True)
    TANH_GELU = Definition(
        1, lambda y, d, x: [Operation.TANH_GELU_DERIVATIVE.of(d, x)], is_expensive=True
    )
    DROP = Definition(4, lambda y, d, x, *mask: [Operation.DROP.of(d, *mask)])

    # The rest appear only after differentiation. Each does the work of several operations at once.
    CLAMP_DERIVATIVE = Definition(4)  # (d, y, slope, top)
    HARD_SWISH_DERIVATIVE = Definition(2)  # (d, x)
    ELU_DERIVATIVE = Definition(4)  # (d, y, alpha * scale, scale)
    SWISH_DERIVATIVE = Definition(2, is_expensive=True)  # (d, x)
    GELU_DERIVATIVE = Definition(2, is_expensive=True)  # (d, x)
    TANH_GELU_DERIVATIVE = Definition(2, is_expensive=True)  # (d, x)
    MULTIPLY_ADD = Definition(3)  # a * b + c
    NEGATED_MULTIPLY_ADD = Definition(3)  # c - a * b


Term = Union["Formula", View, float]


class Formula:
    """A node of an expression graph. Formulas are compared by identity.

    `leaf` is the number of a CONSTANT, or the view of a LOAD.
    """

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
        if exponent == 0:
            return value(1)
        if exponent == 1:
            return self
        if exponent == 0.5:
            return sqrt(self)
        if exponent != int(exponent):
            return Formula(Operation.POWER, self, exponent)
        # Whole exponents use multiplication, which also works for a negative base.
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
    return Operation.MAXIMUM.of(bound, x)


def minimum(bound: Term, x: Term) -> Formula:
    return Operation.MINIMUM.of(bound, x)


def if_greater(a: Term, b: Term, then: Term, otherwise: Term) -> Formula:
    """`then` where a > b, and `otherwise` elsewhere."""
    return Operation.IF_GREATER.of(a, b, then, otherwise)


def clamp(x: Term, top: float, slope: float = 1, offset: float = 0) -> Formula:
    """x * slope + offset, limited to the range from 0 to top"""
    return Operation.CLAMP.of(x, slope, offset, top)


def elu(x: Term, alpha: float, scale: float = 1) -> Formula:
    """scale * (x if it is positive, and otherwise alpha * (exp(x) - 1))"""
    return Operation.ELU.of(x, alpha * scale, scale)


def leak(x: Term, slope: float) -> Formula:
    """x * slope where x is negative, and otherwise x."""
    return Operation.LEAK.of(x, x, slope)


def sin(x: Term, half_turns: Term = 0) -> Formula:
    """sin(x + half_turns * pi), without rounding the sum. `half_turns` gets no derivative."""
    return Operation.SINE.of(x, half_turns)


def cos(x: Term) -> Formula:
    return sin(x, 0.5)


def drop(x: Term, noise: View, rate: float) -> Formula:
    """0 where the noise is below the rate, and otherwise x / (1 - rate)"""
    return Operation.DROP.of(x, noise, rate, 1 / (1 - rate))


floor = Operation.FLOOR.of
sqrt = Operation.SQRT.of
exp = Operation.EXP.of
log = Operation.LOG.of
tan = Operation.TAN.of
tanh = Operation.TANH.of
sigmoid = Operation.SIGMOID.of
softplus = Operation.SOFTPLUS.of  # ln(1 + exp(x))
swish = Operation.SWISH.of  # x * sigmoid(x)
hard_swish = Operation.HARD_SWISH.of  # x * clamp(x / 6 + 1 / 2, 1)
gelu = Operation.GELU.of  # x * the normal distribution function at x
tanh_gelu = Operation.TANH_GELU.of  # x * sigmoid(sqrt(8 / pi) * (x + 0.044715 * x^3))
count = Operation.COUNT.of  # reads a count that is a float, or the bits of an integer

PRODUCT = Formula(Operation.PRODUCT)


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
    """Copies of the formulas, in which some parts are replaced."""
    new, roots = dict(replacements), list(formulas)
    for part in in_order(roots):
        if part not in new:
            operands = [new[operand] for operand in part.operands]
            new[part] = Formula(part.operation, *operands) if operands else part
    return [new[root] for root in roots]


def derivatives(results: Iterable[tuple[Formula, Formula]]) -> dict[Formula, Formula]:
    """Takes pairs of a formula and its derivative, and returns the derivatives of all parts."""
    found: dict[Formula, Formula] = {}

    def accumulate(part: Formula, term: Formula | None) -> None:
        if term is not None:
            found[part] = found[part] + term if part in found else term

    for result, derivative in results:
        accumulate(result, derivative)
    for part in reversed(in_order(list(found))):
        if part.operands and part in found:
            chain_rule = part.operation.chain_rule
            if chain_rule is None:
                raise NotImplementedError(f"{part.operation.name} has no derivative")
            terms = chain_rule(part, found[part], *part.operands)
            for operand, term in zip(part.operands, terms, strict=False):
                accumulate(operand, term)
    return found
