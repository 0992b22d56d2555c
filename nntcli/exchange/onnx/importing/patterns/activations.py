"""Activations of the form x * f(a polynomial of x): swish and the kinds of GELU."""

from math import pi, sqrt
from typing import NamedTuple

from numpy.polynomial import Polynomial

from nntcli.exchange.onnx.importing.nodes import Node, Operand
from nntcli.exchange.onnx.importing.patterns.graph import (
    Graph,
    are_close,
    both_orders,
    expect,
    fused,
    scalar,
)

MAX_POLYNOMIAL_DEPTH = 8


class Gating(NamedTuple):
    """factor * x * (offset + function(polynomial(x)))."""

    factor: float
    offset: float
    function: str
    coefficients: tuple[float, ...]  # of 1, x, x^2 and so on


GATINGS = {
    "swish": Gating(1, 0, "Sigmoid", (0, 1)),
    "sigmoid_gelu": Gating(1, 0, "Sigmoid", (0, 1.702)),
    "gelu": Gating(0.5, 1, "Erf", (0, sqrt(0.5))),
    "tanh_gelu": Gating(0.5, 1, "Tanh", (0, sqrt(2 / pi), 0, sqrt(2 / pi) * 0.044715)),
}


def activation(graph: Graph, node: Node) -> list[Node]:
    output = node.outputs[0]
    product, outer_factor = graph.unscaled(output)
    for first, second in both_orders(graph.match(product, "Mul")):
        (x, x_factor), (gate, gate_factor) = graph.unscaled(first), graph.unscaled(second)
        gate, addend = graph.with_constant(gate, "Add")
        offset = scalar(addend) if addend else 0
        function = graph.find(gate, "Sigmoid", "Erf", "Tanh")
        if not function or offset is None or x.shape != output.shape:
            continue
        polynomial = _polynomial(graph, function.given[0], x, MAX_POLYNOMIAL_DEPTH)
        coefficients = tuple(polynomial.coef.astype(float).tolist())
        found = Gating(outer_factor * x_factor * gate_factor, offset, function.kind, coefficients)
        for name, gating in GATINGS.items():
            if _agree(found, gating):
                return [fused("activation", node, [x], output, function=name)]
    return []


def _agree(first: Gating, second: Gating) -> bool:
    if first.function != second.function or len(first.coefficients) != len(second.coefficients):
        return False
    return are_close(*((each.factor, each.offset, *each.coefficients) for each in (first, second)))


def _polynomial(graph: Graph, operand: Operand, x: Operand, depth: int) -> Polynomial:
    """Returns the operand as a polynomial of x, made by at most `depth` levels of nodes."""
    if graph.are_same(operand, x):
        return Polynomial([0, 1])
    if (number := scalar(operand)) is not None:
        return Polynomial([number])
    expect(depth)
    node = graph.match(operand, "Add", "Mul", "Div", "Pow")
    first, second = (_polynomial(graph, each, x, depth - 1) for each in node.given)
    if node.kind in ("Add", "Mul"):
        return first + second if node.kind == "Add" else first * second
    number = second.coef[0]
    expect(second.degree() == 0 and (number in (2, 3) if node.kind == "Pow" else number))
    return first ** int(number) if node.kind == "Pow" else first / number
