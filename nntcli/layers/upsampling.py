"""Upsampling of images by whole factors."""

from typing import Literal

from nntcli.config.values import Pair, Shape
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.convolution import FEW_CHANNELS
from nntcli.layers.layer import Layer, Ops
from nntcli.ops.map import assign
from nntcli.ops.tensor import CHANNELS_LAST
from nntcli.ops.upsampling import UpsampleBilinear, UpsampleDerivative

MAX_FACTOR = 1024  # the number of ops grows with the factor


class Upsample2d(Layer, names="upsample2d"):
    """Enlarges a picture by whole factors. `bilinear` aligns centres, not corners."""

    upsample: Literal["nearest", "bilinear"]
    """Whether to repeat each pixel, or to interpolate between pixels."""
    kernel_size: Pair
    """What the height and the width are multiplied by."""

    def finalize(self, init: InitLayerContext) -> Shape:
        if (factor := max(self.kernel_size)) > MAX_FACTOR:
            cause = f"'kernel_size' is {factor:,}; the limit is {MAX_FACTOR:,}"
            raise init.error("kernel_size", cause, "Make it smaller, or use a resize layer.")
        channels, height, width = init.input
        if channels >= FEW_CHANNELS:
            init.layout = CHANNELS_LAST
        return Shape(channels, height * self.kernel_size[0], width * self.kernel_size[1])

    def forward(self, run: RunLayerContext) -> Ops:
        x, y = run.input, run.output
        if self.upsample == "bilinear":
            yield UpsampleBilinear(y, x)
            return
        # Each pixel of x is broadcast over its block of y.
        height, width = x.shape[2:]
        yield assign(y.split(3, width).split(2, height), x.split(3, width).split(2, height))

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        yield UpsampleDerivative(run.input_grad, run.output_grad, self.upsample == "bilinear")
