"""Computes the nodes whose outputs depend on no input's values, such as shapes and masks."""

from math import prod
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from nntcli.exchange.onnx.importing.dependence import COMBINING, DATA_MOVEMENT, ELEMENTWISE
from nntcli.exchange.onnx.importing.evaluation import MAX_ARGUMENT_VALUES, evaluate
from nntcli.exchange.onnx.importing.nodes import Node, Operand

GENERATING = ("Constant", "ConstantOfShape", "Range")
FOLDABLE = (*GENERATING, *DATA_MOVEMENT, *ELEMENTWISE, *COMBINING)

MAX_COMPUTED_VALUES = 2**28  # unless an input is as large
MAX_BROADCAST_VALUES = 2**31


class ConstantFolder:
    """An attention mask has batch x length x length values, and each layer may compute it again.

    So repeated values are held as broadcast views, and large results are shared.
    """

    def __init__(self) -> None:
        self._large_results: dict[tuple[object, ...], NDArray[Any] | None] = {}

    def fold(self, proto: onnx.NodeProto, node: Node) -> NDArray[Any] | None:
        """Returns the node's output if it depends on no input's values, and otherwise None."""
        if node.kind == "Shape" and (sizes := node.given[0].shape) is not None:
            start, end = node.attributes.get("start"), node.attributes.get("end")
            return np.array(sizes[start:end], np.int64)
        if node.kind not in FOLDABLE or any(operand.constant is None for operand in node.given):
            return None
        shape = node.outputs[0].shape
        if shape is None or prod(shape) > MAX_BROADCAST_VALUES:
            return None
        if node.kind not in ELEMENTWISE or prod(shape) <= MAX_ARGUMENT_VALUES:
            return _computed(proto, node, shape)
        key = (node.kind, repr(node.attributes), *map(_identity, node.given))
        if key not in self._large_results:
            self._large_results[key] = _computed(proto, node, shape)
        return self._large_results[key]


def unbroadcast(array: NDArray[Any]) -> NDArray[Any]:
    """Gives the size 1 to each axis along which the array is a broadcast view."""
    cuts = (slice(None) if stride else slice(1) for stride in array.strides)
    return array[(..., *cuts)]


def _identity(operand: Operand) -> object:
    """Equal for equal constants. The exporters give each use of a scalar a name of its own."""
    assert operand.constant is not None
    if operand.constant.size == 1:
        return operand.dtype, operand.shape, operand.constant.tobytes()
    return operand.name


def _computed(proto: onnx.NodeProto, node: Node, shape: tuple[int, ...]) -> NDArray[Any] | None:
    inputs = {each.name: each.constant for each in node.given if each.constant is not None}
    if node.kind == "Expand":
        return np.broadcast_to(inputs[node.given[0].name], shape)
    computed_shape = shape
    if node.kind in ELEMENTWISE:
        inputs = {name: unbroadcast(array) for name, array in inputs.items()}
        computed_shape = np.broadcast_shapes(*(array.shape for array in inputs.values()))
    if prod(computed_shape) > max([MAX_COMPUTED_VALUES, *(each.size for each in inputs.values())]):
        return None
    array = evaluate(proto, node.opset, inputs)
    if array is None or array.shape != computed_shape:
        return None
    if array.ndim > 2 and (array == array[:1]).all():  # it is the same for each sample
        array = array[:1]
    return np.broadcast_to(array, shape)
