"""Maps the axes of an ONNX tensor, other than its batch axis, to a layer's C:H:W."""

from typing import NamedTuple

from nntcli.config.values import Shape
from nntcli.exchange.onnx.importing.nodes import Operand


class UnmappableError(Exception):
    """No layer can do what an operator does.

    The message continues the operator's name, as in "ConvTranspose" + "with groups".
    """


def require(condition: object, what: str) -> None:
    """Raises UnmappableError(what) unless the condition holds."""
    if not condition:
        raise UnmappableError(what)


class Axis(NamedTuple):
    size: int
    is_dynamic: bool = False  # whether the size changes with the size of the model's inputs


ONE = Axis(1)


class Form(NamedTuple):
    """A C:H:W shape that also says which of its sizes are dynamic."""

    channels: Axis
    height: Axis
    width: Axis

    @property
    def shape(self) -> Shape:
        return Shape(*(axis.size for axis in self))

    @property
    def is_flat(self) -> bool:
        return self.channels == self.height == ONE


def sample_axes(x: Operand) -> list[Axis]:
    """Returns all axes but the batch axis."""
    require(x.batch_axis is not None, "that moves the batch axis")
    axes = map(Axis, x.sizes, x.on_sizes.axes)
    return [axis for number, axis in enumerate(axes) if number != x.batch_axis]


def sample_form(x: Operand) -> Form:
    """The default mapping: the last axis is W, the one before it H, and the one before that C."""
    axes = sample_axes(x)
    require(len(axes) <= 3, "with more than 4 axes")
    return Form(*[ONE, ONE, ONE, *axes][-3:])


def image_form(x: Operand) -> Form:
    """The mapping for convolution and pooling: channels, then H and W. A 1-D signal is C:1:W."""
    require(x.rank in (3, 4), "with other than one or two spatial axes")
    require(x.batch_axis == 0, "whose first axis is not the batch")
    channels, *spatial = sample_axes(x)
    return Form(channels, *[ONE, *spatial][-2:])


def layer_axis(x: Operand, axis: int) -> int:
    """Returns the number, from 1 to 3, that an ONNX axis has in `sample_form`."""
    sample_form(x)  # refuses a tensor that no layer can hold
    require(-x.rank <= axis < x.rank, "along an axis that its input lacks")
    others = [number for number in range(x.rank) if number != x.batch_axis]
    require(axis % x.rank in others, "along the batch")
    return others.index(axis % x.rank) + 4 - len(others)
