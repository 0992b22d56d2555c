"""The input layer, and layers that prepare samples."""

from collections.abc import Sequence
from math import prod
from typing import Annotated, Literal

from nntcli.config.values import Flag, Kind, NonNegative, Number, OneShape, Shape, flag
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.layer import Layer, Ops
from nntcli.ops.formula import Formula, Term, floor, if_greater, minimum, sqrt, value
from nntcli.ops.gather import Gather
from nntcli.ops.map import assign, positions
from nntcli.ops.reduction import Sum
from nntcli.ops.row_norm import NormalizeRows
from nntcli.ops.rowwise import RescaleRows
from nntcli.ops.tensor import PLAIN, View

TINY = 1e-37  # keeps a constant sample from becoming NaN
FLIP_AXES = {"horizontal": (3,), "vertical": (2,), "horizontal_and_vertical": (3, 2)}


class InputLayer(Layer, names="input"):
    """Where samples enter the model. Its `input_shape` gives the shape of one."""

    normalization: Flag = False
    """Whether to map each sample's own range of values onto 0 to 1."""
    standardization: Annotated[
        bool,
        Kind("true or false; in YAML, nntrainer", lambda t: t.lower() == "nntrainer" or flag(t)),
    ] = False
    """Whether to then centre each sample and, as NNTrainer does, scale its N values to the length
    N. For the usual scaling, give the data set `standardize` instead."""
    fixed_shape: OneShape | None = None
    """Refuse inputs of any other shape. `import` sets it where the keys of later layers were worked
    out for this one."""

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
            yield NormalizeRows(unit, samples, None, None, TINY, centres=True)
            result = value(unit) * samples.shape[1] ** 0.5
        yield assign(run.output.reshape(*samples.shape), result)

    def increment(self, init: InitLayerContext) -> int | None:
        if self.normalization or self.standardization:
            raise init.cannot_increment("it rescales whole samples")
        return init.position_axes[0]

    def pack(self, init: InitLayerContext) -> int | None:
        if self.normalization or self.standardization or self.fixed_shape:
            raise init.cannot_pack("it rescales whole samples, or has a fixed shape")
        return init.position_axes[0]


class L2Norm(Layer, names="preprocess_l2norm"):
    """Scales each sample to a length of about 1: y = x / (its length + epsilon)."""

    epsilon: NonNegative = 0.001
    """A small number that is added to the length, so that it is never 0."""

    def forward(self, run: RunLayerContext) -> Ops:
        squares, scale = (run.tensor(name, (run.batch, 1, 1, 1)) for name in ("squares", "scale"))
        yield Sum(squares, run.input, squared=True)
        yield assign(scale, 1 / (sqrt(value(squares) + TINY) + self.epsilon))
        yield assign(run.output, value(run.input) * scale)


class Flip(Layer, names="preprocess_flip"):
    """Augments training pictures by mirroring each, with probability one half in each direction."""

    flip_direction: Literal["horizontal", "vertical", "horizontal_and_vertical"] = (
        "horizontal_and_vertical"
    )
    """The directions in which a picture may be mirrored."""

    def forward(self, run: RunLayerContext) -> Ops:
        axes = FLIP_AXES[self.flip_direction]
        yield from _draw_for_each_sample(run, axes)
        yield assign(run.output, _flipped(run, run.input, axes) if run.training else run.input)


def _flipped(run: RunLayerContext, x: View, axes: Sequence[int]) -> Term:
    """A formula that chooses among the mirrored views of x, by each sample's random numbers."""
    if not axes:
        return x
    axis, *others = axes
    mirrored = x.slice(axis, range(x.shape[axis])[::-1])
    return if_greater(
        0.5, _draws(run, axis), _flipped(run, mirrored, others), _flipped(run, x, others)
    )


class Translate(Layer, names="preprocess_translate"):
    """Augments training pictures by shifting each by a random number of whole pixels.

    The border is mirrored.
    """

    random_translate: Number = 0.0
    """The largest shift, as a share of the width and of the height."""

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout = PLAIN
        return init.input

    def forward(self, run: RunLayerContext) -> Ops:
        x, shape = run.input, run.input.shape
        if not (run.training and self.random_translate):
            yield assign(run.output, x)
            return
        yield from _draw_for_each_sample(run, (3, 2))
        for axis in (3, 2):
            size, width = shape[axis], prod(shape[axis + 1 :])
            line = run.tensor(f"line{axis}", (run.batch, *[1] * (axis - 1), size))
            yield assign(line, self._source_positions(run, line.shape, axis))
            index = run.tensor(f"index{axis}", shape[: axis + 1])
            moved = run.tensor(f"moved{axis}", shape)
            yield assign(index, line)
            out, table = moved.reshape(-1, size, width), x.reshape(-1, size, width)
            yield Gather(out, table, index.reshape(-1, size, 1), run.samples)
            x = moved
        yield assign(run.output, x)

    def _source_positions(self, run: RunLayerContext, shape: Sequence[int], axis: int) -> Formula:
        """Where along the axis each output pixel comes from."""
        size, draw = shape[axis], value(_draws(run, axis).reshape(run.batch, *[1] * axis))
        shift = floor((2 * draw - 1) * (self.random_translate * size) + 0.5)
        shifted = positions(shape, axis) - shift
        # The image and its mirror image repeat with the period 2 * size.
        wrapped = shifted - floor((shifted + 0.5) / (2 * size)) * (2 * size)
        return minimum(wrapped, 2 * size - 1 - wrapped)


def _draw_for_each_sample(run: RunLayerContext, axes: Sequence[int]) -> Ops:
    """Fills each axis's `_draws` with random numbers in [0, 1)."""
    for axis in axes:
        yield assign(_draws(run, axis), run.noise(f"chance{axis}", _draws(run, axis)))


def _draws(run: RunLayerContext, axis: int) -> View:
    return run.tensor(f"chance{axis}", (run.batch, 1, 1, 1))
