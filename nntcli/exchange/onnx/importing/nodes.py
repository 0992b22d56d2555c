"""An ONNX graph's nodes and values, with all that is known of them before the graph runs."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

RECURRENT = ("RNN", "GRU", "LSTM")
RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")

SHAPE_ARGUMENTS = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0, "Resize": 3}
"""The input by which each of these operators is told its output's shape."""


class Dependence(NamedTuple):
    """The parts of a value that change with certain sizes of the model's inputs."""

    axes: tuple[bool, ...] = ()  # for each axis, whether its size changes
    values: NDArray[np.bool_] | None = None  # of a constant; none if no element changes

    @property
    def exists(self) -> bool:
        return any(self.axes) or self.values is not None


class Operand(NamedTuple):
    name: str
    shape: tuple[int, ...] | None  # none if it cannot be known
    dtype: int  # as in onnx.TensorProto
    constant: NDArray[Any] | None = None
    batch_axis: int | None = None  # none if no axis counts the samples
    on_batch: Dependence = Dependence()
    on_sizes: Dependence = Dependence()  # the inputs' other sizes, which `infer` may change

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape, for callers that have made sure of it."""
        assert self.shape is not None
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.sizes)


class Node(NamedTuple):
    kind: str
    name: str
    opset: int
    inputs: list[Operand | None]
    outputs: list[Operand]  # one that is left out has no name
    attributes: dict[str, Any]  # with their defaults

    @property
    def given(self) -> list[Operand]:
        return [operand for operand in self.inputs if operand]

    def input(self, number: int) -> Operand | None:
        return self.inputs[number] if number < len(self.inputs) else None

    @property
    def shape_argument(self) -> Operand | None:
        return self.input(SHAPE_ARGUMENTS[self.kind]) if self.kind in SHAPE_ARGUMENTS else None
