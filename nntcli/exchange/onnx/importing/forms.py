"""How a layer's C:H:W holds one sample of an ONNX value."""

from typing import NamedTuple

from nntcli.config.values import Shape
from nntcli.exchange.onnx.importing.nodes import Operand


class UnmappableError(Exception):
    """Says what about an operator no layer has."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise UnmappableError(what)


class Axis(NamedTuple):
    size: int
    is_open: bool = False  # the size changes when the model is planned for other inputs


ONE = Axis(1)


class Form(NamedTuple):
    """A shape that also says which of its sizes are open."""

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
    """All but the batch axis."""
    require(x.batch_axis is not None, "that moves the batch axis")
    axes = map(Axis, x.sizes, x.on_sizes.axes)
    return [axis for number, axis in enumerate(axes) if number != x.batch_axis]


def sample_form(x: Operand) -> Form:
    """The last axis is W."""
    axes = sample_axes(x)
    require(len(axes) <= 3, "with more than 4 axes")
    return Form(*[ONE, ONE, ONE, *axes][-3:])


def image_form(x: Operand) -> Form:
    """For operators that take channels and then spatial axes. A signal's one spatial axis is W."""
    require(x.rank in (3, 4), "with other than one or two spatial axes")
    require(x.batch_axis == 0, "whose first axis is not the batch")
    channels, *spatial = sample_axes(x)
    return Form(channels, *[ONE, *spatial][-2:])


def layer_axis(x: Operand, axis: int) -> int:
    """The number, 1 to 3, that an ONNX axis has in `sample_form`."""
    sample_form(x)
    require(-x.rank <= axis < x.rank, "along an axis that its input lacks")
    others = [number for number in range(x.rank) if number != x.batch_axis]
    require(axis % x.rank in others, "along the batch")
    return others.index(axis % x.rank) + 4 - len(others)
