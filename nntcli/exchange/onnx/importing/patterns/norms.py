"""RMS and layer normalization, spelled out as means, squares and a square root."""

from contextlib import suppress

from nntcli.exchange.onnx.importing.forms import UnmappableError
from nntcli.exchange.onnx.importing.nodes import Node, Operand, reduced_axes
from nntcli.exchange.onnx.importing.patterns.graph import (
    Graph,
    both_orders,
    expect,
    fixed_values,
    fused,
    scalar,
)


def normalization(graph: Graph, node: Node) -> list[Node]:
    """gamma * x / sqrt(mean(x^2) + epsilon) + beta. In a layer norm, x has had its mean removed."""
    output = node.outputs[0]
    scaled, beta = graph.with_constant(output, "Add")
    normalized, gamma = graph.with_constant(scaled, "Mul")
    x, root = _quotient(graph, normalized)
    mean_square, addend = graph.with_constant(graph.match(root, "Sqrt").given[0], "Add")
    square, axes = _mean(graph, mean_square)
    epsilon = scalar(addend) or 0
    expect(graph.are_same(_squared(graph, square), x) and epsilon > 0 and x.shape == output.shape)
    expect(all(_varies_only_along(each, axes, x.rank) for each in (gamma, beta) if each))
    if uncentred := _uncentred(graph, x, axes):
        inputs = [uncentred, gamma, beta]
        return [fused("LayerNormalization", node, inputs, output, axes=axes, epsilon=epsilon)]
    expect(axes == [x.rank - 1] and not beta)
    return [fused("RMSNormalization", node, [x, gamma], output, axis=-1, epsilon=epsilon)]


def rms_norm(graph: Graph, operand: Operand) -> Node | None:
    """Returns the RMSNormalization that makes the operand, in either spelling."""
    node = graph.find(operand, "RMSNormalization", "Mul", "Div")
    if node and node.kind != "RMSNormalization":
        with suppress(UnmappableError):
            (node,) = normalization(graph, node)
    return node if node and node.kind == "RMSNormalization" else None


def _quotient(graph: Graph, operand: Operand) -> tuple[Operand, Operand]:
    """Returns a and b of a / b or of a * (1 / b)."""
    if product := graph.find(operand, "Mul"):
        for dividend, other in both_orders(product):
            inverse = graph.find(other, "Reciprocal", "Div")
            if inverse and (inverse.kind == "Reciprocal" or scalar(inverse.given[0]) == 1):
                return dividend, inverse.given[-1]
    dividend, divisor = graph.match(operand, "Div").given
    return dividend, divisor


def _mean(graph: Graph, operand: Operand) -> tuple[Operand, list[int]]:
    """Returns what the operand is the mean of, and along which axes."""
    node = graph.match(operand, "ReduceMean")
    expect(node.attributes["keepdims"] and node.given[0].rank)
    return node.given[0], reduced_axes(node)


def _squared(graph: Graph, operand: Operand) -> Operand:
    """Returns x of x^2 or of x * x."""
    node = graph.match(operand, "Pow", "Mul")
    x, other = node.given
    expect(scalar(other) == 2 if node.kind == "Pow" else graph.are_same(x, other))
    return x


def _uncentred(graph: Graph, operand: Operand, axes: list[int]) -> Operand | None:
    """Returns x of x - mean(x)."""
    node = graph.find(operand, "Sub")
    if not node or not graph.find(node.given[1], "ReduceMean"):
        return None
    x, own_axes = _mean(graph, node.given[1])
    return x if graph.are_same(x, node.given[0]) and own_axes == axes else None


def _varies_only_along(weight: Operand, axes: list[int], rank: int) -> bool:
    sizes = enumerate(weight.sizes, rank - weight.rank)
    return fixed_values(weight) is not None and all(n == 1 or axis in axes for axis, n in sizes)
