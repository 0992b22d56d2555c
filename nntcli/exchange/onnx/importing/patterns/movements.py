"""Chains of operators that only move values, whatever the ranks between their ends."""

from math import prod

from nntcli.exchange.onnx.importing.nodes import RESHAPING, Node, Operand
from nntcli.exchange.onnx.importing.operators.registry import argument, constant
from nntcli.exchange.onnx.importing.patterns.graph import Graph, expect, fused
from nntcli.exchange.onnx.importing.patterns.layouts import Layout

REARRANGING = (*RESHAPING, "Transpose", "Expand", "Slice")
MOVING = (*REARRANGING, "Split", "Gather")
MAX_RANK = 4  # of a layer's output


def moved(layout: Layout, node: Node, output: Operand) -> Layout:
    """Returns the layout of that output of a MOVING node, given that of its input."""
    x = node.given[0]
    if node.kind == "Transpose":
        return layout.transposed(node.attributes.get("perm", range(x.rank)[::-1]))
    if node.kind == "Expand":
        return layout.expanded(output.sizes)
    for axis, kept in _cuts(node, output).items():
        layout = layout.sliced(axis, kept)
    return layout.reshaped(output.sizes)


def _cuts(node: Node, output: Operand) -> dict[int, range]:
    """Returns the positions that the node keeps, for each axis that it cuts."""
    sizes, axis = node.given[0].sizes, node.attributes.get("axis", 0)
    if node.kind == "Split":
        number = [each.name for each in node.outputs].index(output.name)
        start = sum(each.sizes[axis] for each in node.outputs[:number])
        return {axis: range(start, start + output.sizes[axis])}
    if node.kind == "Gather":
        index = constant(node, 1)
        expect(index.size == 1 and -sizes[axis] <= index.item() < sizes[axis])
        start = index.item() % sizes[axis]
        return {axis: range(start, start + 1)}
    if node.kind == "Slice":
        expect(set(argument(node, "steps", 4)) <= {1})
        starts, ends = argument(node, "starts", 1), argument(node, "ends", 2)
        axes = argument(node, "axes", 3) or range(len(starts))
        bounds = zip(axes, starts, ends, strict=True)
        return {axis: range(sizes[axis])[start:end] for axis, start, end in bounds}
    return {}


def traced(graph: Graph, operand: Operand) -> tuple[str, Layout]:
    """Returns the name of the tensor whose values were moved to make this one, and how."""
    operand = graph.origin(operand)
    if node := graph.find(operand, *MOVING):
        name, layout = traced(graph, node.given[0])
        return name, moved(layout, node, operand)
    return operand.name, Layout.contiguous(operand.sizes)


def rearrangement(graph: Graph, node: Node) -> list[Node]:
    """Joins a chain that passes through tensors that no layer can hold.

    Those have too many axes, or have the batch merged with another axis, such as the heads.
    """
    x, output = node.given[0], node.outputs[0]
    expect(0 < output.rank <= MAX_RANK and x.rank)
    batch, chain = output.sizes[0], [node]
    expect(x.rank > MAX_RANK or x.sizes[0] > batch)
    while x.rank > MAX_RANK or x.sizes[:1] != (batch,):
        chain.insert(0, graph.match(x, *REARRANGING))
        x = chain[0].given[0]
    expect(chain[0].kind in RESHAPING and any(each.kind not in RESHAPING for each in chain))
    layout = Layout.contiguous(x.sizes)
    for each in chain:
        layout = moved(layout, each, each.outputs[0])
    expect(layout.axes[0] == Layout.contiguous(x.sizes).axes[0])
    runs = Layout(layout.axes[1:]).runs
    expect(prod(run.size for run in runs if run.stride) == prod(x.sizes[1:]))
    return [fused("rearrangement", node, [x], output, runs=runs)]
