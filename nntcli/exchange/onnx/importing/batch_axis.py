"""Finds each tensor's batch axis. Around ONNX's recurrent operators it is not the first axis."""

from math import prod

import onnx

from nntcli.exchange.onnx.importing.nodes import RECURRENT, RESHAPING, Node, Operand, reduced_axes


def time_first_inputs(graph: onnx.GraphProto) -> set[str]:
    """Returns the names of the tensors whose batch axis is 1, judged by the RNNs they feed."""
    batch_axes: dict[str, int] = {}
    for node in reversed(graph.node):
        integers = {each.name: each.i for each in node.attribute}
        if node.op_type in RECURRENT:
            batch_axes[node.input[0]] = 0 if integers.get("layout") else 1
        elif node.op_type in (*RESHAPING, "Shape"):
            continue  # the axis cannot be traced through these, so it is assumed to be first
        elif node.output and node.output[0] in batch_axes:
            axis = batch_axes[node.output[0]]
            order = next((each.ints for each in node.attribute if each.name == "perm"), ())
            batch_axes |= dict.fromkeys(node.input, order[axis] if axis < len(order) else axis)
    return {name for name, axis in batch_axes.items() if axis == 1}


def with_batch_axes(nodes: list[Node], inputs: list[Operand]) -> list[Node]:
    """Returns the nodes with the batch axis of each operand set, from those of the inputs."""
    axes = {port.name: port.batch_axis for port in inputs}

    def located(operand: Operand) -> Operand:
        return operand._replace(batch_axis=axes.get(operand.name))

    result = []
    for original in nodes:
        node = original._replace(inputs=[each and located(each) for each in original.inputs])
        axes |= {output.name: _batch_axis_of(output, node) for output in node.outputs}
        result.append(node._replace(outputs=list(map(located, node.outputs))))
    return result


def _batch_axis_of(output: Operand, node: Node) -> int | None:
    """Returns the output's batch axis, or None if the node mixes or splits the batch."""
    variables = [operand for operand in node.given if operand.constant is None]
    if not variables or output.shape is None:
        return None
    x = variables[0]
    if x.batch_axis is None:
        return None
    axis = _axis_after(x, x.batch_axis, output, node)
    if axis is None or not 0 <= axis < output.rank or output.shape[axis] != x.sizes[x.batch_axis]:
        return None
    if x.on_batch.axes[x.batch_axis] and not output.on_batch.axes[axis]:
        return None  # this axis only happens to equal the placeholder batch size
    return axis


def _axis_after(x: Operand, axis: int, output: Operand, node: Node) -> int | None:
    """Returns the axis of the output that corresponds to `axis` of the input `x`."""
    if node.kind == "rearrangement":
        return 0 if axis == 0 else None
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
    """The batch axis after a reshape has the same size, and as many elements before it."""
    batch, before = x.sizes[axis], prod(x.sizes[:axis])
    candidates = [other for other, size in enumerate(output.sizes) if size == batch]
    exact = [other for other in candidates if prod(output.sizes[:other]) == before]
    if batch == 1 and not exact:  # with one sample, any axis of size 1 can be the batch
        exact = candidates
    return min(exact, key=lambda other: abs(other - axis), default=None)
