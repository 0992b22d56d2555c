"""Tracks what changes with the batch size, or with the inputs' other sizes.

A graph is read at one input size, and its arithmetic on shapes is folded into constants. A
converter must therefore know which of those constants, and which axes, would differ at another
size.
"""

from collections.abc import Callable
from functools import reduce
from itertools import compress
from math import prod

import numpy as np
import onnx
from numpy.typing import NDArray

from nntcli.exchange.onnx.importing.evaluation import MAX_ARGUMENT_VALUES, evaluate, infer_outputs
from nntcli.exchange.onnx.importing.nodes import Dependence, Node, Operand, reduced_axes

DATA_MOVEMENT = (
    *("Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice"),
    *("Squeeze", "Transpose", "Unsqueeze", "GatherElements", "GatherND", "ScatterND"),
    *("Tile", "Trilu"),
)
ELEMENTWISE = (
    *("Identity", "Cast", "Add", "Sub", "Mul", "Div", "Mod", "Neg", "Sqrt"),
    *("Floor", "Ceil", "Min", "Max", "Equal", "Where", "Abs", "Clip", "Pow", "Reciprocal"),
    *("Exp", "Log", "Sin", "Cos", "Not", "And", "Or", "Xor"),
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
)
COMBINING = (
    *("MatMul", "Resize", "CumSum", "ArgMax"),
    *("ReduceSum", "ReduceMean", "ReduceMin", "ReduceMax", "ReduceProd"),
)
"""These make each value from several positions of an input."""

Aspect = Callable[[Operand], Dependence]
"""Picks an operand's dependence on the batch size, or that on the other sizes."""


def propagate(proto: onnx.NodeProto, node: Node, aspect: Aspect) -> list[Dependence]:
    """Returns the Dependence of each output of the node, given those of its inputs."""
    if not any(aspect(operand).exists for operand in node.given):
        return [Dependence((False,) * len(output.shape or ())) for output in node.outputs]
    values = None if node.outputs[0].constant is None else _values(proto, node, aspect)
    if values is not None and not values.any():
        values = None
    return [Dependence(axes, values) for axes in _axes(proto, node, aspect)]


def changing_values(operand: Operand, aspect: Aspect) -> NDArray[np.bool_]:
    """Returns a mask of the elements of a constant that change."""
    values = aspect(operand).values
    return np.zeros(operand.sizes, bool) if values is None else values


def _values(proto: onnx.NodeProto, node: Node, aspect: Aspect) -> NDArray[np.bool_] | None:
    """Returns a mask of the elements that change in a node's constant output, or None."""
    given, shape = node.given, node.outputs[0].sizes
    if node.kind == "Shape":
        start, end = node.attributes.get("start"), node.attributes.get("end")
        return np.array(aspect(given[0]).axes[start:end], bool)
    changing = [operand for operand in given if aspect(operand).values is not None]
    everything = np.broadcast_to(True, shape)
    if node.kind in COMBINING and (changing or _combines_changing_axis(node, aspect)):
        return everything
    # The limit of a Range, like a shape, says only how many values there are.
    extent = given[1] if node.kind == "Range" else node.shape_argument
    if all(operand is extent for operand in changing):
        return None
    if prod(shape) > MAX_ARGUMENT_VALUES:  # only shapes are worth following value by value
        return everything
    if node.kind in ELEMENTWISE:
        masks = (changing_values(operand, aspect) for operand in changing)
        return np.broadcast_to(reduce(np.logical_or, masks), shape)
    moved = given if node.kind == "Concat" else given[:1]
    are_moved = {each.name for each in changing} <= {each.name for each in moved}
    if node.kind in DATA_MOVEMENT and node.kind != "ScatterND" and are_moved:
        # Running the operator on the masks moves them exactly as it moves the values.
        inputs = {operand.name: operand.constant for operand in given}
        inputs |= {operand.name: changing_values(operand, aspect) for operand in moved}
        if (mask := evaluate(proto, node.opset, inputs)) is not None:
            return mask
    return everything


def _combines_changing_axis(node: Node, aspect: Aspect) -> bool:
    """Whether the number of values that a COMBINING node makes each result from changes."""
    changes = aspect(node.given[0]).axes
    if node.kind.startswith("Reduce"):
        return any(changes[axis] for axis in reduced_axes(node))
    if node.kind == "MatMul":
        return changes[-1]
    return any(changes)


def _axes(proto: onnx.NodeProto, node: Node, aspect: Aspect) -> list[tuple[bool, ...]]:
    """Returns, for each output, which of its axes change in size."""
    argument, shape = node.shape_argument, node.outputs[0].shape
    if argument and argument.constant is not None and shape and argument.shape == (len(shape),):
        return [_axes_from_argument(node, argument, aspect)]
    inferred = infer_outputs(proto, node.opset, node.given, list(map(aspect, node.given)))
    return [
        tuple(size is None for size in inferred[output.name][1])
        if output.name in inferred
        else (True,) * len(output.shape or ())
        for output in node.outputs
    ]


def _axes_from_argument(node: Node, argument: Operand, aspect: Aspect) -> tuple[bool, ...]:
    """Finds the changing axes of an output whose shape is given by a constant input.

    ONNX's shape inference cannot do it, because it has no notion of a constant that is partly
    known.
    """
    assert argument.constant is not None
    changes = changing_values(argument, aspect).tolist()
    x, sizes = node.given[0], argument.constant.tolist()
    if node.kind == "Expand":
        for axis in range(-x.rank, 0):
            changes[axis] |= aspect(x).axes[axis]
    if node.kind == "Reshape":
        for axis, size in enumerate(sizes[: x.rank]):
            if size == 0:  # it is copied from the input
                changes[axis] |= aspect(x).axes[axis]
        if -1 in sizes:  # it is fixed only if the input's changing axes are all accounted for
            before = compress(x.sizes, aspect(x).axes)
            after = compress(node.outputs[0].sizes, changes)
            changes[sizes.index(-1)] |= sorted(before) != sorted(after)
    return tuple(changes)
