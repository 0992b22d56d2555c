"""Layers that concatenate tensors, split them, or pass them on."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from nntcli.config.values import AxisNumber, Count, Kind, Shape, integer
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.layer import MANY, Layer, Ops
from nntcli.ops.formula import total
from nntcli.ops.map import assign
from nntcli.ops.tensor import View

MAX_OUTPUTS = 10_000


class Identity(Layer, names="identity"):
    """Passes its inputs on unchanged: output n is input n."""

    input_counts = range(1, MANY)

    def finalize(self, init: InitLayerContext) -> list[Shape]:
        init.function = init.input_function
        return init.inputs

    def forward(self, run: RunLayerContext) -> Ops:
        yield from map(assign, run.outputs, run.inputs)

    def increment(self, init: InitLayerContext) -> int | None:
        if len(set(init.position_axes)) > 1:
            raise init.cannot_increment("only some of its inputs are the sequence")
        return init.position_axes[0]

    def pack(self, init: InitLayerContext) -> int | None:
        if len(set(init.position_axes)) > 1:
            raise init.cannot_pack("only some of its inputs are the text")
        return init.position_axes[0]


class MultiOut(Identity, names="multiout output"):
    """Passes its input to several layers, as `name(0)`, `name(1)` and so on."""

    input_counts = range(1, 2)

    def finalize(self, init: InitLayerContext) -> list[Shape]:
        return super().finalize(init) * max(init.used_outputs, 1)

    def forward(self, run: RunLayerContext) -> Ops:
        yield from (assign(y, run.input) for y in run.outputs)

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        yield assign(run.input_grad, total(run.output_grads))


class Split(Layer, names="split"):
    """Cuts its input into equal parts, which are read as `name(0)`, `name(1)` and so on."""

    axis: AxisNumber
    """The axis to cut."""
    split_number: Count | None = None
    """The number of parts; by default, one for each position along the axis."""

    def finalize(self, init: InitLayerContext) -> list[Shape]:
        size = init.input[self.axis - 1]
        count = init.settled["split_number"] = self.split_number or size
        if size % count or count > MAX_OUTPUTS:
            hint = f"It must divide the axis, and be at most {MAX_OUTPUTS:,}."
            raise init.error("split_number", f"cannot cut {init.input} into {count} parts", hint)
        return [init.input.with_axis(self.axis, size // count)] * count

    def forward(self, run: RunLayerContext) -> Ops:
        yield from map(assign, run.outputs, run.input.parts(self.axis, len(run.outputs)))

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        yield from map(assign, run.input_grad.parts(self.axis, len(run.outputs)), run.output_grads)

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return (self.axis,)


def _concat_axis(text: str) -> int | str:
    return text.lower() if text.lower() in ("features", "nntrainer") else integer(text, 1, 3)


class Concat(Layer, names="concat"):
    """Joins its inputs end to end along one axis. Their other sizes must be the same."""

    axis: Annotated[int | str, Kind("1, 2, 3, features or nntrainer", _concat_axis)] = "features"
    """The axis to join along. `features` is C if the first input has several channels, and
    otherwise W. `nntrainer` is the opposite."""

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
        yield from map(assign, self._parts(run.output, run.inputs), run.inputs)

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return (self._axis(init.input.channels),)

    def _axis(self, channels: int) -> int:
        if isinstance(self.axis, int):
            return self.axis
        if self.axis == "features":
            return 1 if channels > 1 else 3
        return 3 if channels > 1 else 1

    def _parts(self, whole: View, inputs: Sequence[View]) -> Iterator[View]:
        axis, start = self._axis(inputs[0].shape[1]), 0
        for part in inputs:
            yield whole.slice(axis, range(start, start + part.shape[axis]))
            start += part.shape[axis]
