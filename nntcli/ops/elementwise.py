"""Ops that treat each element alone."""

from collections.abc import Iterator, Sequence
from enum import IntEnum

from nntcli.ops.movement import Copy
from nntcli.ops.op import FlatOp, Input, Op, Output
from nntcli.ops.tensor import View


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    SIGMOID = 2
    TANH = 3


class Fill(FlatOp, kernel="fill"):
    out: Output
    value: float


class Activate(FlatOp, kernel="activate"):
    y: Output
    x: Input
    function: Activation

    may_overwrite = ("x",)


class ActivationDerivative(FlatOp, kernel="activation_derivative"):
    dx: Output
    dy: Input
    y: Input
    function: Activation

    may_overwrite = ("dy", "y")


class Add(FlatOp, kernel="add"):
    """out = activation((a + b_factor * b) * factor)"""

    out: Output
    a: Input
    b: Input
    b_factor: float = 1.0
    factor: float = 1.0
    activation: Activation = Activation.NONE

    may_overwrite = ("a", "b")


def add_all(out: View, terms: Sequence[View]) -> Iterator[Op]:
    total, *others = terms
    if not others:
        yield Copy(out, total)
    for count, term in enumerate(others, start=2):
        name = f"{out.tensor.name}:sum{count}"
        target = out if count == len(terms) else out.like(name, out.tensor.role)
        yield Add(target, total, term)
        total = target
