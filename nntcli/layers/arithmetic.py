"""Arithmetic layers. They have no weights."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from nntcli.config.values import AxisNumber, Number, Shape
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.layer import MANY, Layer, Ops
from nntcli.layers.weight import DTYPES, Precision
from nntcli.ops.formula import Formula, cos, sin, sqrt, tan, total, value
from nntcli.ops.map import assign
from nntcli.ops.matmul import matmul
from nntcli.ops.reduction import Sum
from nntcli.ops.tensor import PLAIN


class ElementWise(Layer):
    """One formula of the inputs. A subclass sets `function` or overrides `formula`."""

    function: ClassVar[Callable[..., Formula]]

    def finalize(self, init: InitLayerContext) -> Shape:
        shape = Shape._make(map(max, zip(*init.inputs, strict=True)))
        for given in init.inputs:
            if any(size not in (1, largest) for size, largest in zip(given, shape, strict=True)):
                cause = f"cannot {self.type} the shapes {', '.join(map(str, init.inputs))}"
                raise init.error("input_layers", cause, "Each size must be the same, or 1.")
        return shape

    def formula(self, run: RunLayerContext, *inputs: Formula) -> Formula:
        return type(self).function(*inputs)

    def forward(self, run: RunLayerContext) -> Ops:
        yield assign(run.output, self.formula(run, *map(value, run.inputs)))

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return ()


def _define(name: str, inputs: int, function: Callable[..., Formula], doc: str) -> None:
    """Registers an elementwise layer type that has no keys."""
    if inputs > 1:
        doc += " An input is repeated along its axes of size 1."
    members = {
        "function": function,
        "input_counts": range(inputs, inputs + 1),
        "__module__": __name__,
        "__doc__": doc,
    }
    type(name, (ElementWise,), members, names=name)


_define("add", 2, Formula.__add__, "Adds two inputs: y = a + b.")
_define("subtract", 2, Formula.__sub__, "Subtracts the second input: y = a - b.")
_define("multiply", 2, Formula.__mul__, "Multiplies two inputs, value by value: y = a * b.")
_define("divide", 2, Formula.__truediv__, "Divides by the second input, value by value: y = a / b.")
_define("negative", 1, Formula.__neg__, "Changes the sign of each value.")
_define("sqrt", 1, sqrt, "Takes the square root of each value.")
_define("sin", 1, sin, "Takes the sine of each value, in radians.")
_define("cos", 1, cos, "Takes the cosine of each value, in radians.")
_define("tan", 1, tan, "Takes the tangent of each value, in radians.")


class Power(ElementWise, names="pow"):
    """Raises each value to a power: y = x ^ exponent."""

    exponent: Number = 1.0
    """The power that each value is raised to."""

    def formula(self, run: RunLayerContext, *inputs: Formula) -> Formula:
        return inputs[0] ** self.exponent


class Rescale(ElementWise, names="rescale"):
    """Scales and shifts each value by constants: y = x * scale + offset.

    As a last layer, it lets the others work with values near 1.
    """

    scale: Number = 1.0
    """What each value is multiplied by."""
    offset: Number = 0.0
    """What is then added to it."""

    def formula(self, run: RunLayerContext, *inputs: Formula) -> Formula:
        return inputs[0] * self.scale + self.offset


class Addition(ElementWise, names="addition"):
    """Adds any number of inputs of one shape, as in a residual connection."""

    input_counts = range(1, MANY)

    def finalize(self, init: InitLayerContext) -> Shape:
        if len(set(init.inputs)) > 1:
            cause = f"cannot add the shapes {', '.join(map(str, init.inputs))}"
            raise init.error("input_layers", cause, "Make them equal.")
        return init.input

    def formula(self, run: RunLayerContext, *inputs: Formula) -> Formula:
        return total(inputs)


class Cast(ElementWise, names="cast"):
    """Stores its input in another number type."""

    tensor_dtype: Precision = "fp32"
    """The type of the output."""

    def finalize(self, init: InitLayerContext) -> Shape:
        init.dtype, init.function = DTYPES[self.tensor_dtype], init.input_function
        return init.input

    def formula(self, run: RunLayerContext, *inputs: Formula) -> Formula:
        return inputs[0]


class MatrixProduct(Layer, names="matmul"):
    """Multiplies two inputs as matrices, channel by channel.

    C:M:K times C:K:N gives C:M:N. A second input of one channel is used for every channel.
    """

    input_counts = range(2, 3)

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout = PLAIN
        left, right = init.inputs
        channels = left.channels if right.channels > 1 else 1
        init.expect(1, "the second input", channels, left.width, None)
        return left._replace(width=right.width)

    def forward(self, run: RunLayerContext) -> Ops:
        left, right = run.inputs
        if right.shape[1] == 1:
            yield matmul("bcmn <- bcmk, bkn", run.output, left, right.transpose(0, 2, 3))
        else:
            yield matmul("bcmn <- bcmk, bckn", run.output, left, right)


class ReduceSum(Layer, names="reduce_sum"):
    """Sums the values along one axis, whose size becomes 1."""

    axis: AxisNumber
    """The axis whose values are combined."""

    def finalize(self, init: InitLayerContext) -> Shape:
        return init.input.with_axis(self.axis, 1)

    def forward(self, run: RunLayerContext) -> Ops:
        yield Sum(run.output, run.input)

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return (self.axis,)


class ReduceMean(ReduceSum, names="reduce_mean"):
    """Averages the values along one axis, whose size becomes 1."""

    def forward(self, run: RunLayerContext) -> Ops:
        return average(run)


def average(run: RunLayerContext) -> Ops:
    """Averages the input along the axes where the output has the size 1."""
    sums = run.tensor("sums", run.output.shape, run.output.memory_order)
    yield Sum(sums, run.input)
    yield assign(run.output, value(sums) * (run.output.size / run.input.size))
