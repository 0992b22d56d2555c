"""A text model gets only token numbers, without padding. That fixes its other inputs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from nntcli.exchange.onnx.importing.evaluation import declared_sizes
from nntcli.exchange.onnx.importing.nodes import WIDE_INTEGERS, Operand


class FixedValues(NamedTuple):
    make_row: Callable[[int], NDArray[Any]]  # from the length of a text
    in_words: str


FIXED_INPUTS = {
    "attention_mask": FixedValues(np.ones, "all ones"),
    "token_type_ids": FixedValues(np.zeros, "all zeros"),
    "position_ids": FixedValues(np.arange, "0, 1, 2 and so on"),
}
"""By the names that Transformers gives these inputs."""

NAMING_HINT = f"Beside the tokens, export only inputs that are named {' or '.join(FIXED_INPUTS)}."


def _fixed_values_for(name: str) -> FixedValues | None:
    """The TorchScript exporter may add a number to an input's name, as in `attention_mask.1`."""
    return FIXED_INPUTS.get(name.partition(".")[0])


def fixed_ports(ports: Sequence[onnx.ValueInfoProto]) -> dict[str, FixedValues]:
    """Returns the inputs that get fixed values, if the only other one can be token numbers."""
    fixed = {port.name: values for port in ports if (values := _fixed_values_for(port.name))}
    others = [port.type.tensor_type.elem_type for port in ports if port.name not in fixed]
    has_tokens = len(others) == 1 and others[0] in WIDE_INTEGERS
    are_rows = all(len(declared_sizes(port.type)) == 2 for port in ports)
    return fixed if has_tokens and are_rows else {}


def fixed_input(port: onnx.ValueInfoProto, values: FixedValues, tokens: Operand) -> Operand:
    """Returns a constant whose shape is that of the tokens, and changes with theirs."""
    dtype = port.type.tensor_type.elem_type
    row = values.make_row(tokens.sizes[1]).astype(helper.tensor_dtype_to_np_dtype(dtype))
    array = np.broadcast_to(row, tokens.sizes)
    return tokens._replace(name=port.name, dtype=dtype, constant=array, batch_axis=None)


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
