"""Layers that rearrange one tensor."""

from collections.abc import Sequence
from math import prod
from typing import Annotated

from nntcli.config.values import (
    LARGEST_INTEGER,
    AxisNumber,
    AxisNumbers,
    Count,
    Kind,
    Shape,
    Text,
    integer,
    items,
    require,
    shape,
)
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.layer import Layer, Ops
from nntcli.layers.weighted import WeightedLayer
from nntcli.ops.gather import Gather
from nntcli.ops.map import assign
from nntcli.ops.tensor import CHANNELS_LAST, PLAIN


class Reshaping(Layer):
    """Keeps the order of the values, so it usually costs nothing."""

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout, init.function = PLAIN, init.input_function
        return self.output_shape(init)

    def output_shape(self, init: InitLayerContext) -> Shape:
        raise NotImplementedError

    def forward(self, run: RunLayerContext) -> Ops:
        yield assign(run.output, run.input.reshape(*run.output.shape))


class Flatten(Reshaping, names="flatten"):
    """Joins several axes into one. By default, C:H:W becomes one row of all the values."""

    start_dimension: AxisNumber = 1
    """The first of the axes to join."""
    end_dimension: AxisNumber = 3
    """The last of the axes to join, which then holds all of their values."""
    target_shape: Text | None = None
    """It has no effect, and is accepted because NNTrainer's files have it."""

    def output_shape(self, init: InitLayerContext) -> Shape:
        start, end, sizes = self.start_dimension - 1, self.end_dimension, init.input
        if start >= end:
            raise init.error("start_dimension", "'start_dimension' is after 'end_dimension'")
        joined = [1] * (end - start - 1) + [prod(sizes[start:end])]
        return Shape._make((*sizes[:start], *joined, *sizes[end:]))


def _target_shape(text: str) -> Shape:
    """Parses a shape in which sizes may be -1."""
    sizes = ["1", "1", *items(text, ":,")][-3:]
    known = shape(":".join("1" if size == "-1" else size for size in items(text, ":,")))
    return Shape._make(-1 if size == "-1" else n for size, n in zip(sizes, known, strict=True))


class Reshape(Reshaping, names="reshape"):
    """Gives the values another shape, and keeps their order."""

    target_shape: Annotated[Shape, Kind("a shape such as 3:8:8 or 1:-1:8", _target_shape)]
    """The new shape. One size may be -1, for whatever is left."""

    def output_shape(self, init: InitLayerContext) -> Shape:
        rest = init.input.size // abs(self.target_shape.size)
        target = Shape(*(rest if size == -1 else size for size in self.target_shape))
        if target.size != init.input.size or self.target_shape.count(-1) > 1:
            cause = f"cannot reshape {init.input} ({init.input.size} values) to {self.target_shape}"
            raise init.error("target_shape", cause, "Keep the number of values.")
        return target


class Permute(Layer, names="permute"):
    """Reorders the axes: output axis k is the input's axis `direction`[k]."""

    direction: AxisNumbers
    """The input's axes in their new order: 1,3,2 exchanges H and W."""

    def finalize(self, init: InitLayerContext) -> Shape:
        if sorted(self.direction) != [1, 2, 3]:
            raise init.error("direction", "'direction' must list each of 1, 2 and 3 once")
        # If the permuted view has one of the two layouts that layers support, nothing is copied.
        layout = tuple((0, *self.direction).index(axis) for axis in init.layout)
        if layout in (PLAIN, CHANNELS_LAST):
            init.input_layout, init.layout = init.layout, layout
        return Shape._make(init.input[axis - 1] for axis in self.direction)

    def forward(self, run: RunLayerContext) -> Ops:
        yield assign(run.output, run.input.transpose(0, *self.direction))


def _nonzero(text: str) -> int:
    number = integer(text, least=-LARGEST_INTEGER)
    return require(number, number != 0)


NonZero = Annotated[int, Kind("a whole number other than 0", _nonzero)]


class Slice(Layer, names="slice"):
    """Keeps a range of positions along one axis."""

    axis: AxisNumber
    """The axis to cut."""
    start_index: NonZero
    """The first position to keep. Positions count from 1, and the last is also -1."""
    end_index: NonZero | None = None
    """The position to stop before; by default, all are kept to the end."""
    step: NonZero = 1
    """Keep every so many of those positions. A negative step goes through them backwards."""

    def finalize(self, init: InitLayerContext) -> Shape:
        size = init.input[self.axis - 1]
        start, end = self._bounds(size)
        if not 0 <= start < size:
            raise init.error("start_index", f"'start_index' is outside {init.input}")
        if not start < end <= size:
            cause = (
                f"'end_index' must be above 'start_index', and at most {size + 1} for {init.input}"
            )
            raise init.error("end_index", cause)
        return init.input.with_axis(self.axis, len(self.kept(size)))

    def forward(self, run: RunLayerContext) -> Ops:
        kept = self.kept(run.input.shape[self.axis])
        yield assign(run.output, run.input.slice(self.axis, kept))

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return (self.axis,)

    def kept(self, size: int) -> range:
        """The positions of an axis of that size, counted from 0."""
        return range(*self._bounds(size))[:: self.step]

    def _bounds(self, size: int) -> tuple[int, int]:
        indices = self.start_index, self.end_index or size + 1
        start, end = (index - 1 if index > 0 else size + index for index in indices)
        return start, end


class ChannelShuffle(WeightedLayer, names="channel_shuffle"):
    """Interleaves groups of channels, to mix them after a grouped convolution.

    It has no weights.
    """

    split_number: Count
    """The number of equal groups of channels."""

    def finalize(self, init: InitLayerContext) -> Shape:
        if init.input.channels % self.split_number:
            raise init.error(
                "split_number", f"'split_number' must divide the channels of {init.input}"
            )
        return init.input

    def forward(self, run: RunLayerContext) -> Ops:
        groups = run.input.split(1, self.split_number)
        yield assign(run.output.split(1, groups.shape[2]), groups.transpose(0, 2, 1, 3, 4))


class GatherLayer(Layer, names="gather"):
    """Picks from the first input along `axis`, by the second's indices, as `torch.gather` does."""

    axis: AxisNumber
    """The axis whose positions the indices name."""

    input_counts = range(2, 3)

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout = PLAIN
        init.limits[1] = init.input[self.axis - 1]
        result = init.input.with_axis(self.axis, init.inputs[1][self.axis - 1])
        init.expect(1, "the index", *result)
        return result

    def forward(self, run: RunLayerContext) -> Ops:
        planes, width = prod(run.input.shape[: self.axis]), prod(run.input.shape[self.axis + 1 :])
        out, table, index = (view.reshape(planes, -1, width) for view in (run.output, *run.inputs))
        yield Gather(out, table, index, run.samples)
