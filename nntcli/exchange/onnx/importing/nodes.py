"""The nodes and tensors of an ONNX graph, with all that is known of them before it runs."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

FLOATS = tuple(getattr(TensorProto, n) for n in ("FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16"))
WIDE_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
NARROW_INTEGERS = tuple(getattr(TensorProto, n) for n in ("UINT8", "INT8", "UINT16", "INT16"))

RECURRENT = ("RNN", "GRU", "LSTM")
RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")

SWAP_HEADS_AND_TIME = (0, 2, 1, 3)
"""The transposition between [B, T, H, d] and [B, H, T, d]."""

SHAPE_ARGUMENTS = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0, "Resize": 3}
"""For each of these operators, the index of the input that gives its output's shape."""


class Dependence(NamedTuple):
    """Which parts of a tensor change when certain sizes of the model's inputs change."""

    axes: tuple[bool, ...] = ()  # for each axis, whether its size changes
    values: NDArray[np.bool_] | None = None  # which of a constant's elements change, if any do

    @property
    def exists(self) -> bool:
        return any(self.axes) or self.values is not None


class Operand(NamedTuple):
    """A tensor of the graph. `constant` has its values if they depend on no input's values."""

    name: str
    shape: tuple[int, ...] | None  # None if it cannot be inferred
    dtype: int  # as in onnx.TensorProto
    constant: NDArray[Any] | None = None
    batch_axis: int | None = None  # None if no single axis is the batch
    on_batch: Dependence = Dependence()  # on the batch size
    on_sizes: Dependence = Dependence()  # on the inputs' other sizes, which `infer` may change

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape, for callers that have checked that it is known."""
        assert self.shape is not None
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.sizes)


def constant_operand(name: str, array: NDArray[Any]) -> Operand:
    dtype, fixed = helper.np_dtype_to_tensor_dtype(array.dtype), Dependence((False,) * array.ndim)
    return Operand(name, array.shape, dtype, array, on_batch=fixed, on_sizes=fixed)


class Node(NamedTuple):
    kind: str  # an ONNX operator, or in lower case what a pattern has recognized
    name: str
    opset: int
    inputs: list[Operand | None]
    outputs: list[Operand]  # an omitted output has an empty name
    attributes: dict[str, Any]  # including the defaults of those that the file omits
    module: str = ""  # the dotted name of its PyTorch module, if the file shows that

    @property
    def given(self) -> list[Operand]:
        """The inputs without the optional ones that are omitted."""
        return [operand for operand in self.inputs if operand]

    def input(self, number: int) -> Operand | None:
        return self.inputs[number] if number < len(self.inputs) else None

    @property
    def shape_argument(self) -> Operand | None:
        return self.input(SHAPE_ARGUMENTS[self.kind]) if self.kind in SHAPE_ARGUMENTS else None


def reduced_axes(node: Node) -> list[int]:
    """Returns the sorted axes of a Reduce operator. One that names none reduces all."""
    rank, argument = node.given[0].rank, node.input(1)
    axes = node.attributes.get("axes", ())
    if argument and argument.constant is not None:
        axes = argument.constant.ravel().tolist()
    return sorted({axis % rank for axis in axes or range(rank)})
