"""Layers that reshape, join and share tensors."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Annotated

from nntcli.config.values import Axis, Flag, Kind, Shape, Text, integer, items, shape
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.layer import MANY, Layer, Ops
from nntcli.ops.elementwise import add_all
from nntcli.ops.movement import Copy
from nntcli.ops.tensor import PLAIN, View


class Reshaping(Layer):
    """Keeps the order of the values, so it usually costs nothing."""

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout = PLAIN
        return self.output_shape(init)

    def output_shape(self, init: InitLayerContext) -> Shape:
        raise NotImplementedError

    def forward(self, run: RunLayerContext) -> Ops:
        yield Copy(run.output, run.input.reshape(*run.output.shape))

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        yield Copy(run.input_grad, run.output_grad.reshape(*run.input.shape))


class Flatten(Reshaping, names="flatten"):
    """Joins the axes from `start_dimension` to `end_dimension` into the last of them."""

    start_dimension: Axis = 1
    end_dimension: Axis = 3
    target_shape: Text | None = None  # NNTrainer writes it, and ignores it

    def output_shape(self, init: InitLayerContext) -> Shape:
        start, end, sizes = self.start_dimension - 1, self.end_dimension, init.input
        if start >= end:
            raise init.error("start_dimension", "'start_dimension' is after 'end_dimension'")
        joined = [1] * (end - start - 1) + [prod(sizes[start:end])]
        return Shape._make((*sizes[:start], *joined, *sizes[end:]))


def _target_shape(text: str) -> Shape:
    sizes = [size.strip() for size in items(text, ":,")]
    known = shape(":".join("1" if size == "-1" else size for size in sizes))
    return Shape(
        *(-1 if size == "-1" else n for size, n in zip(["", "", *sizes][-3:], known, strict=True))
    )


class Reshape(Reshaping, names="reshape"):
    """Gives the values another shape. One size may be -1, for whatever is left."""

    target_shape: Annotated[Shape, Kind("a shape such as 3:8:8 or 1:-1:8", _target_shape)]

    def output_shape(self, init: InitLayerContext) -> Shape:
        rest = init.input.size // abs(self.target_shape.size)
        target = Shape(*(rest if size == -1 else size for size in self.target_shape))
        if target.size != init.input.size or self.target_shape.count(-1) > 1:
            cause = f"cannot reshape {init.input} ({init.input.size} values) to {self.target_shape}"
            raise init.error("target_shape", cause, "Keep the number of values.")
        return target


class Addition(Layer, names="addition"):
    """The sum of any number of inputs of one shape."""

    print: Flag = False  # NNTrainer accepts it, to no effect

    input_counts = range(1, MANY)

    def finalize(self, init: InitLayerContext) -> Shape:
        if len(set(init.inputs)) > 1:
            cause = f"cannot add the shapes {', '.join(map(str, init.inputs))}"
            raise init.error("input_layers", cause, "Make them equal.")
        return init.input

    def forward(self, run: RunLayerContext) -> Ops:
        yield from add_all(run.output, run.inputs)

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        yield from (Copy(dx, run.output_grad) for dx in run.input_grads)


class MultiOut(Layer, names="multiout output"):
    """Hands its input to several layers, as `name(0)`, `name(1)` and so on."""

    def finalize(self, init: InitLayerContext) -> list[Shape]:
        return [init.input] * max(init.used_outputs, 1)

    def forward(self, run: RunLayerContext) -> Ops:
        yield from (Copy(y, run.input) for y in run.outputs)

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        yield from add_all(run.input_grad, run.output_grads)


def _concat_axis(text: str) -> int | str:
    return text.lower() if text.lower() in ("features", "nntrainer") else integer(text, 1, 3)


class Concat(Layer, names="concat"):
    """Joins inputs along `axis`. `features` means C if the first input has several channels and
    otherwise W; `nntrainer` means the opposite."""

    axis: Annotated[int | str, Kind("1, 2, 3, features or nntrainer", _concat_axis)] = "features"

    input_counts = range(1, MANY)

    def finalize(self, init: InitLayerContext) -> Shape:
        axis = init.settled["axis"] = self._axis(init.input.channels)
        if len({shape.with_axis(axis, 1) for shape in init.inputs}) > 1:
            cause = f"cannot join the shapes {', '.join(map(str, init.inputs))} along axis {axis}"
            raise init.error(
                "axis", cause, "Set 'axis' (1 = C, 2 = H, 3 = W) to where they differ."
            )
        return init.input.with_axis(axis, sum(shape[axis - 1] for shape in init.inputs))

    def forward(self, run: RunLayerContext) -> Ops:
        yield from map(Copy, self._parts(run.output, run.inputs), run.inputs)

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        yield from map(Copy, run.input_grads, self._parts(run.output_grad, run.inputs))

    def _axis(self, channels: int) -> int:
        if isinstance(self.axis, int):
            return self.axis
        return 1 if (channels > 1) == (self.axis == "features") else 3

    def _parts(self, whole: View, inputs: Sequence[View]) -> Iterator[View]:
        axis, start = self._axis(inputs[0].shape[1]), 0
        for part in inputs:
            yield whole.slice(axis, range(start, start := start + part.shape[axis]))
