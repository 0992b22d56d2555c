"""Finds the axis that counts the samples. Around ONNX's recurrent operators it is not the first."""

from math import prod

import onnx

from nntcli.exchange.onnx.importing.nodes import RECURRENT, RESHAPING, Node, Operand


def time_first_inputs(graph: onnx.GraphProto) -> set[str]:
    """The values that reach a recurrent operator with their second axis as its batch."""
    batch_axes: dict[str, int] = {}
    for node in reversed(graph.node):
        integers = {each.name: each.i for each in node.attribute}
        if node.op_type in RECURRENT:
            batch_axes[node.input[0]] = 0 if integers.get("layout") else 1
        elif node.op_type in (*RESHAPING, "Shape"):
            continue  # the axes before it cannot be told, so the batch is taken to be first
        elif node.output and node.output[0] in batch_axes:
            axis = batch_axes[node.output[0]]
            order = next((each.ints for each in node.attribute if each.name == "perm"), ())
            batch_axes |= dict.fromkeys(node.input, order[axis] if axis < len(order) else axis)
    return {name for name, axis in batch_axes.items() if axis == 1}


def batch_axis_of(output: Operand, node: Node) -> int | None:
    """None if the node mixes the samples, or divides them among several axes."""
    varying = [operand for operand in node.given if operand.constant is None]
    if not varying or output.shape is None:
        return None
    x = varying[0]
    if x.batch_axis is None:
        return None
    axis = _moved(x, x.batch_axis, output, node)
    if axis is None or not 0 <= axis < output.rank or output.shape[axis] != x.sizes[x.batch_axis]:
        return None
    if x.on_batch.axes[x.batch_axis] and not output.on_batch.axes[axis]:
        return None  # it equals the stand-in batch size by chance
    return axis


def _moved(x: Operand, axis: int, output: Operand, node: Node) -> int | None:
    if node.kind in RESHAPING:
        return _after_reshaping(x, axis, output)
    if node.kind == "Transpose":
        order = list(node.attributes.get("perm", reversed(range(x.rank))))
        return order.index(axis) if sorted(order) == list(range(x.rank)) else None
    if node.kind in RECURRENT:
        return 0 if node.attributes.get("layout") else output.rank - 2
    if node.kind == "Gather" and x is not node.inputs[0]:
        return axis  # an embedding adds an axis at the end
    if node.kind == "Gather" and axis < node.attributes["axis"] % x.rank:
        return axis
    if node.kind.startswith("Reduce") and output.rank < x.rank:
        reduced = reduced_axes(node)
        return axis - sum(other < axis for other in reduced) if axis not in reduced else None
    return axis + output.rank - x.rank  # as in broadcasting


def _after_reshaping(x: Operand, axis: int, output: Operand) -> int | None:
    """Each sample keeps its values if as many lie before the batch axis as did."""
    batch, before = x.sizes[axis], prod(x.sizes[:axis])
    candidates = [other for other, size in enumerate(output.sizes) if size == batch]
    exact = [other for other in candidates if prod(output.sizes[:other]) == before]
    if batch == 1 and not exact:  # a single sample is whole whichever axis of size 1 counts it
        exact = candidates
    return min(exact, key=lambda other: abs(other - axis), default=None)


def reduced_axes(node: Node) -> list[int]:
    """Of a Reduce operator, in order. Naming none means all."""
    rank, argument = node.given[0].rank, node.input(1)
    axes = node.attributes.get("axes", ())
    if argument and argument.constant is not None:
        axes = argument.constant.ravel().tolist()
    return sorted({axis % rank for axis in axes or range(rank)})
