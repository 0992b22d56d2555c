"""The input layer, and layers that prepare samples."""

from collections.abc import Sequence
from typing import Annotated, Literal

from nntcli.config.values import Flag, Kind, NonNegative, Number, OneShape, Shape, flag
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.layer import Layer, Ops
from nntcli.ops.formula import Term, floor, if_greater, minimum, sqrt, value
from nntcli.ops.gather import Gather
from nntcli.ops.map import assign, positions
from nntcli.ops.reduction import Sum
from nntcli.ops.rowwise import RescaleRows, Standardize
from nntcli.ops.tensor import PLAIN, View

TINY = 1e-37  # keeps a constant sample from becoming NaN


class InputLayer(Layer, names="input"):
    """`normalization` maps each sample's range onto 0 .. 1. `standardization` then centres it and,
    as in NNTrainer, gives its N values the length N.

    `fixed_shape` refuses inputs of any other shape. `import` sets it where the keys of later layers
    were worked out for that one.
    """

    normalization: Flag = False
    standardization: Annotated[
        bool,
        Kind("true or false; in YAML, nntrainer", lambda t: t.lower() == "nntrainer" or flag(t)),
    ] = False
    fixed_shape: OneShape | None = None

    passes_derivative = False

    def finalize(self, init: InitLayerContext) -> Shape:
        if self.fixed_shape not in (None, init.input):
            cause = f"receives {init.input}, but the model is right only for {self.fixed_shape}"
            hint = f"Import it again, with --input-shape {init.input}."
            raise init.error("fixed_shape", cause, hint)
        return init.input

    def forward(self, run: RunLayerContext) -> Ops:
        samples = run.input.reshape(run.batch, -1)
        if self.normalization:
            rescaled = run.tensor("normalized", samples.shape)
            yield RescaleRows(rescaled, samples)
            samples = rescaled
        result = value(samples)
        if self.standardization:
            unit = run.tensor("standardized", samples.shape)
            yield Standardize(unit, run.tensor("inverse", (run.batch,)), samples, TINY)
            result = value(unit) * samples.shape[1] ** 0.5
        yield assign(run.output.reshape(*samples.shape), result)

    def increment(self, init: InitLayerContext) -> int | None:
        if self.normalization or self.standardization:
            raise init.cannot_increment("it rescales whole samples")
        return init.position_axes[0]


class L2Norm(Layer, names="preprocess_l2norm"):
    """y = x / (|x| + epsilon), for each sample."""

    epsilon: NonNegative = 0.001

    def forward(self, run: RunLayerContext) -> Ops:
        squares, scale = (run.tensor(name, (run.batch, 1, 1, 1)) for name in ("squares", "scale"))
        yield Sum(squares, run.input, squared=True)
        yield assign(scale, 1 / (sqrt(value(squares) + TINY) + self.epsilon))
        yield assign(run.output, value(run.input) * scale)


class Flip(Layer, names="preprocess_flip"):
    """In training, mirrors each sample along each allowed axis, with a chance of one half."""

    flip_direction: Literal["horizontal", "vertical", "horizontal_and_vertical"] = (
        "horizontal_and_vertical"
    )

    def forward(self, run: RunLayerContext) -> Ops:
        def chosen(x: View, axes: Sequence[int]) -> Term:
            if not axes:
                return x
            mirrored = x.slice(axes[0], range(x.shape[axes[0]])[::-1])
            return if_greater(
                0.5, _chance(run, axes[0]), chosen(mirrored, axes[1:]), chosen(x, axes[1:])
            )

        axes = [
            axis
            for axis, word in ((3, "horizontal"), (2, "vertical"))
            if word in self.flip_direction
        ]
        yield from _draw_chances(run, axes)
        yield assign(run.output, chosen(run.input, axes if run.training else ()))


class Translate(Layer, names="preprocess_translate"):
    """In training, shifts each sample by whole pixels, up to `random_translate` of its width and of
    its height. The border is mirrored."""

    random_translate: Number = 0.0

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout = PLAIN
        return init.input

    def forward(self, run: RunLayerContext) -> Ops:
        x, shape = run.input, run.input.shape
        axes = (3, 2) if run.training and self.random_translate else ()
        yield from _draw_chances(run, axes)
        for axis in axes:
            size, width = shape[axis], shape[3] if axis == 2 else 1
            line = run.tensor(f"line{axis}", (run.batch, *[1] * (axis - 1), size))
            chance = value(_chance(run, axis).reshape(run.batch, *[1] * axis))
            shifted = positions(line.shape, axis) - floor(
                (2 * chance - 1) * (self.random_translate * size) + 0.5
            )
            wrapped = shifted - floor((shifted + 0.5) / (2 * size)) * (2 * size)
            yield assign(line, minimum(wrapped, 2 * size - 1 - wrapped))
            index = run.tensor(f"index{axis}", shape[: axis + 1])
            moved = run.tensor(f"moved{axis}", shape)
            yield assign(index, line)
            out, table = moved.reshape(-1, size, width), x.reshape(-1, size, width)
            yield Gather(out, table, index.reshape(-1, size, 1), run.samples)
            x = moved
        yield assign(run.output, x)


def _draw_chances(run: RunLayerContext, axes: Sequence[int]) -> Ops:
    """Uniform in [0, 1), for each sample and axis."""
    for axis in axes:
        yield assign(_chance(run, axis), run.noise(f"chance{axis}", _chance(run, axis)))


def _chance(run: RunLayerContext, axis: int) -> View:
    return run.tensor(f"chance{axis}", (run.batch, 1, 1, 1))
