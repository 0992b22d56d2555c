"""A text model gets only token numbers, without padding. That fixes its other inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from nntcli.exchange.onnx.importing.evaluation import declared_sizes
from nntcli.exchange.onnx.importing.nodes import Operand

FIXED_INPUTS: dict[str, tuple[Callable[[int], NDArray[Any]], str]] = {
    "attention_mask": (np.ones, "ones"),
    "token_type_ids": (np.zeros, "zeros"),
    "position_ids": (np.arange, "0, 1, 2, ..."),
}
"""By Transformers' name for an input: what makes its values for one text, and those in words."""


def fixed_ports(ports: Sequence[onnx.ValueInfoProto]) -> list[onnx.ValueInfoProto]:
    """Returns the inputs that get fixed values, if the only other one can be token numbers."""
    fixed = [port for port in ports if port.name in FIXED_INPUTS]
    others = [port for port in ports if port.name not in FIXED_INPUTS]
    if len(others) != 1 or any(len(declared_sizes(port.type)) != 2 for port in ports):
        return []
    is_integer = others[0].type.tensor_type.elem_type in (
        onnx.TensorProto.INT32,
        onnx.TensorProto.INT64,
    )
    return fixed if is_integer else []


def fixed_input(port: onnx.ValueInfoProto, tokens: Operand) -> Operand:
    """Returns a constant whose shape is that of the tokens, and changes with theirs."""
    dtype, (make_row, _) = port.type.tensor_type.elem_type, FIXED_INPUTS[port.name]
    row = make_row(tokens.sizes[1]).astype(helper.tensor_dtype_to_np_dtype(dtype))
    values = np.broadcast_to(row, tokens.sizes)
    return tokens._replace(name=port.name, dtype=dtype, constant=values, batch_axis=None)


def padding_tests(graph: onnx.GraphProto) -> set[str]:
    """Returns the names of the comparisons from which the graph works out positions.

    RoBERTa numbers the tokens that are not padding, and a decoder's classifier seeks the last.
    """
    wanted: set[str] = set()
    tests = set()
    for node in reversed(graph.node):
        if node.op_type in ("CumSum", "ArgMax"):
            wanted.add(node.input[0])
        elif node.op_type in ("Cast", "Not", "Mul") and node.output[0] in wanted:
            wanted.update(node.input)
        elif node.op_type == "Equal" and node.output[0] in wanted:
            tests.add(node.output[0])
    return tests
