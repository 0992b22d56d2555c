"""Uses the onnx package to infer one node's shapes or compute its values, at the file's opset."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

from nntcli.exchange.onnx.importing.nodes import Dependence, Operand

Sizes = tuple[int | None, ...]

MAX_ARGUMENT_VALUES = 1024  # larger constants are weights, on which no shape depends

INFERENCE_OPSETS = {"MaxPool": 22, "AveragePool": 22, "LessOrEqual": 16, "GreaterOrEqual": 16}
"""The first opset whose shape inference is right. Before it, pooling counts a window that starts
in padding, unlike runtimes, and the comparisons have no inference."""


def infer_outputs(
    node: onnx.NodeProto,
    opset: int,
    inputs: Sequence[Operand],
    hidden: Sequence[Dependence] | None = None,
) -> dict[str, tuple[int, Sizes]]:
    """Returns the element type and the sizes of each output whose rank can be inferred.

    The parts of each input that `hidden` marks are withheld from the inference, so the output sizes
    that depend on them come out as None.
    """
    types, data = {}, {}
    for number, operand in enumerate(inputs):
        if operand.shape is None:
            return {}
        sizes: list[int | None] = list(operand.shape)
        array = operand.constant
        if hidden and hidden[number].exists:
            sizes = [None if h else n for n, h in zip(sizes, hidden[number].axes, strict=True)]
        elif array is not None and array.size <= MAX_ARGUMENT_VALUES:
            data[operand.name] = numpy_helper.from_array(array)
        types[operand.name] = helper.make_tensor_type_proto(operand.dtype, sizes)
    opset = max(opset, INFERENCE_OPSETS.get(node.op_type, 0))
    schema, imports = onnx.defs.get_schema(node.op_type, opset), [helper.make_opsetid("", opset)]
    try:
        results = shape_inference.infer_node_outputs(schema, node, types, data, None, imports)
    except (shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return {}
    return {
        name: (result.tensor_type.elem_type, declared_sizes(result))
        for name, result in results.items()
        if result.tensor_type.HasField("shape")
    }


def declared_sizes(value: onnx.TypeProto) -> Sizes:
    """Returns None for each dynamic size: one that has a name, no value, or the value -1."""
    return tuple(
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else None
        for axis in value.tensor_type.shape.dim
    )


def evaluate(node: onnx.NodeProto, opset: int, inputs: Mapping[str, Any]) -> NDArray[Any] | None:
    """Computes the node's first output. Returns None if the inputs are not valid for it."""
    # Given a bare node, the evaluator would take the newest opset.
    ports = [helper.make_empty_tensor_value_info(name) for name in (*inputs, node.output[0])]
    graph = helper.make_graph([node], "node", ports[:-1], ports[-1:])
    try:
        with np.errstate(all="ignore"):
            (result,) = ReferenceEvaluator(graph, opsets={"": opset}).run(None, dict(inputs))
    except (ValueError, TypeError, IndexError, RuntimeError):
        return None
    return np.asarray(result)
