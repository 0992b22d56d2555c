"""Projections, x @ weight + bias, also where the rows of all samples are first joined."""

from math import prod
from typing import Any, NamedTuple

from numpy.typing import NDArray

from nntcli.exchange.onnx.importing.nodes import RESHAPING, Node, Operand
from nntcli.exchange.onnx.importing.operators.arithmetic import dense_weights
from nntcli.exchange.onnx.importing.patterns.graph import Graph, expect, fixed_values, fused


class Projection(NamedTuple):
    node: Node  # the product
    weight: NDArray[Any]  # [inputs, outputs]
    bias: NDArray[Any] | None

    @property
    def input(self) -> Operand:
        return self.node.given[0]


def projection(graph: Graph, operand: Operand) -> Projection:
    product, addend = graph.with_constant(operand, "Add")
    node = graph.match(product, "MatMul", "Gemm")
    expect(all(fixed_values(each) is not None for each in node.given[1:]))
    weight, bias = dense_weights(node)
    if addend:
        expect(bias is None and addend.shape == weight.shape[1:])
        bias = fixed_values(addend)
        expect(bias is not None)
    return Projection(node, weight, bias)


def before_reshaping(graph: Graph, operand: Operand, shape: tuple[int, ...]) -> Operand:
    """Goes back through reshapes until a tensor has that shape, or there are no more."""
    while operand.shape != shape and (node := graph.find(operand, *RESHAPING)):
        operand = node.given[0]
    return graph.origin(operand)


def product_of_joined_rows(graph: Graph, node: Node) -> list[Node]:
    """Reshape(Gemm(Reshape(x))), as in GPT-2. A layer does it to x, which keeps the batch axis."""
    output, product = node.outputs[0], graph.match(node.given[0], "Gemm", "MatMul")
    rows = product.given[0]
    expect(rows.rank == 2 and output.rank > 2 and prod(output.sizes[1:-1]) > 1)
    expect(output.sizes[-1] == node.given[0].sizes[-1] and product.given[1].constant is not None)
    shape = (*output.sizes[:-1], rows.sizes[1])
    x, nodes = before_reshaping(graph, graph.match(rows, *RESHAPING).given[0], shape), []
    if x.shape != shape:
        reshaped = output._replace(name=f"{output.name}#rows", shape=shape)
        nodes.append(fused("Reshape", node, [x], reshaped))
        x = reshaped
    return [*nodes, product._replace(inputs=[x, *product.inputs[1:]], outputs=[output])]
