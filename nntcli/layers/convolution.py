"""Convolution layers."""

from collections.abc import Sequence

from nntcli.config.values import Count, Pair, Shape
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.layer import Ops
from nntcli.layers.padding import Padding, slides
from nntcli.layers.weighted import WeightedLayer
from nntcli.ops.convolution import FILTER_LAYOUT, convolve, convolve_derivative, convolve_gradient
from nntcli.ops.tensor import CHANNELS_LAST, PLAIN, View
from nntcli.ops.window import Slide

FEW_CHANNELS = 8


class Conv2d(WeightedLayer, names="conv2d"):
    """Cross-correlation with zero padding: C:H:W becomes filters:H':W'."""

    filters: Count
    kernel_size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Padding = "valid"

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout = CHANNELS_LAST
        down, across = self._slides(init.input)
        if min(down.windows, across.windows) < 1:
            cause = f"the kernel is larger than the padded input {init.input}"
            raise init.error("kernel_size", cause, "Use a smaller kernel, or `padding = same`.")
        shape = (self.filters, init.input.channels, *self.kernel_size)
        self.request_weight(init, "filter", shape, FILTER_LAYOUT)
        self.request_bias(init, self.filters)
        return Shape(self.filters, down.windows, across.windows)

    def forward(self, run: RunLayerContext) -> Ops:
        x, filters, bias = _images(run), run.weights["filter"], run.weights.get("bias")
        yield from convolve(run.output, x, filters, bias, *self._slides(x.shape))

    def calc_gradient(self, run: RunLayerContext) -> Ops:
        x, gradient = _images(run), run.gradients["filter"]
        yield from convolve_gradient(gradient, x, run.output_grad, *self._slides(x.shape))
        yield from self.bias_gradient(run)

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        dx, filters = run.input_grad, run.weights["filter"]
        yield from convolve_derivative(dx, run.output_grad, filters, *self._slides(dx.shape))

    def _slides(self, image: Sequence[int]) -> tuple[Slide, Slide]:
        return slides(image, self.kernel_size, self.stride, self.padding, self.dilation)


def _images(run: RunLayerContext) -> View:
    """A few planes, as in a picture from a file, are read as fast where they lie."""
    stored = run.stored_inputs[0]
    return stored if stored.shape[1] < FEW_CHANNELS and stored.has_layout(PLAIN) else run.input
