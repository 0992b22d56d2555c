"""Layers that prepare a table's numbers for the dense layers after them."""

from collections.abc import Sequence
from math import log, tau

from nntcli.config.values import Count, Positive, Shape
from nntcli.layers.arithmetic import ElementWise
from nntcli.layers.context import InitLayerContext, RunLayerContext, along, rows_of
from nntcli.layers.layer import Layer, Ops
from nntcli.ops.formula import Formula, exp, maximum, minimum, sin, sqrt, value
from nntcli.ops.map import assign, assign_all, positions
from nntcli.ops.matmul import matmul
from nntcli.ops.tensor import PLAIN

SATURATION = 1e6  # times the limit. From there on y is the limit, and x^2 might overflow.


class SmoothClip(ElementWise, names="smooth_clip"):
    """y = x / sqrt(1 + (x / limit)^2), which is close to x near 0 and never exceeds `limit`.

    It keeps outliers from swamping the other inputs. Unlike `clip`, it also keeps their order.
    """

    limit: Positive = 3.0
    """The value that y approaches as x grows."""

    def formula(self, run: RunLayerContext, *inputs: Formula) -> Formula:
        ratio = minimum(SATURATION, maximum(-SATURATION, inputs[0] * (1 / self.limit)))
        return ratio * self.limit / sqrt(ratio * ratio + 1)


class NumberEmbedding(Layer, names="number_embedding"):
    """Appends `out_dim` trained functions of each number to its row.

    Dense layers are slow to learn a threshold or a narrow peak in one input, and these functions
    do it for them. Each is a weighted sum of the waves sin(2 pi f x + j pi / 2) / sqrt(f), where
    wave j has the frequency f. The frequencies rise by equal factors. Fast waves are weak, so
    broad trends are learnt before fine detail. The defaults suit standardized numbers.

    C:H:W becomes C:H:(W + numbers * out_dim).
    """

    numbers: Count | None = None
    """How many values at the start of each row are embedded; by default, all."""
    out_dim: Count = 4
    """The number of functions of each number."""
    waves: Count = 32
    """The number of waves in each function."""
    min_frequency: Positive = 0.1
    """The cycles that the slowest wave makes as x grows by 1."""
    max_frequency: Positive = 512.0
    """The cycles that the fastest wave makes as x grows by 1."""

    @property
    def log_spacing(self) -> float:
        """The logarithm of the factor between neighbouring frequencies."""
        return log(self.max_frequency / self.min_frequency) / max(self.waves - 1, 1)

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout, width = PLAIN, init.input.width
        numbers = init.settled["numbers"] = self.numbers or width
        if numbers > width:
            raise init.error("numbers", f"cannot embed {numbers} values of a row of {width}")
        if self.max_frequency < self.min_frequency:
            raise init.error("max_frequency", "'max_frequency' is below 'min_frequency'")
        shape = (numbers, self.waves, self.out_dim)
        init.request_weight("weight", shape, "pytorch_uniform", layout=(0, 2, 1))
        return init.input._replace(width=width + numbers * self.out_dim)

    def forward(self, run: RunLayerContext) -> Ops:
        x, y, weight = rows_of(run.input), rows_of(run.output), run.weights["weight"]
        (rows, width), numbers = x.shape, weight.shape[0]
        rates, heights, phases = (
            run.tensor(name, (self.waves,)) for name in ("rates", "heights", "phases")
        )
        wave = positions((self.waves,), 0)
        frequency = exp(wave * self.log_spacing) * self.min_frequency
        yield assign_all({rates: frequency * tau, heights: frequency**-0.5, phases: wave * 0.5})

        columns = x.slice(1, range(numbers)).split(1, numbers)  # [rows, numbers, 1]
        waves = run.tensor("waves", (rows, numbers, self.waves))
        yield assign(waves, sin(value(columns) * rates, phases) * heights)
        embedded = y.slice(1, range(width, y.shape[1])).split(1, numbers)
        yield matmul("rne <- rnw, nwe", embedded, waves, weight)
        yield assign(y.slice(1, range(width)), x)

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return (3,)


class FeatureScale(Layer, names="feature_scale"):
    """Multiplies each position along W by a trained factor, which starts at 1.

    With a `learning_rate_factor` well above 1, the model soon turns down useless inputs.
    """

    def finalize(self, init: InitLayerContext) -> Shape:
        init.request_weight("scale", (init.input.width,), "ones")
        return init.input

    def forward(self, run: RunLayerContext) -> Ops:
        yield assign(run.output, value(run.input) * along(3, run.weights["scale"]))

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return ()
