"""Convolution layers."""

from collections.abc import Sequence

from nntcli.config.values import Count, Pair, Shape
from nntcli.layers.context import InitLayerContext, RunLayerContext, along
from nntcli.layers.layer import Ops
from nntcli.layers.padding import Amounts, Padding, Padding1d, check_windows, slides
from nntcli.layers.weight import Use
from nntcli.layers.weighted import WeightedLayer
from nntcli.ops.convolution import Convolve, ConvolveDerivative, ConvolveGradient
from nntcli.ops.dtypes import FLOAT32
from nntcli.ops.formula import value
from nntcli.ops.map import assign
from nntcli.ops.reduction import Sum
from nntcli.ops.tensor import CHANNELS_LAST, FILTER_LAYOUT, PLAIN, View
from nntcli.ops.window import Slide

FEW_CHANNELS = 8
"""An image with fewer channels than this gains nothing from a channels-last layout."""
MAX_PHASES = 2**14  # a transposed convolution takes one op for each pixel of its stride


class Convolution(WeightedLayer):
    filters: Count
    groups: Count = 1

    def slides(self, image: Sequence[int]) -> tuple[Slide, Slide]:
        """How the filters slide down and across an input of that shape."""
        raise NotImplementedError

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout, channels = CHANNELS_LAST, init.input.channels
        down, across = self.slides(init.input)
        check_windows(init, (down, across), "kernel_size")
        if min(down.windows, across.windows) < 1:
            cause = f"the kernel is larger than the padded input {init.input}"
            raise init.error("kernel_size", cause, "Use a smaller kernel, or `padding = same`.")
        if channels % self.groups or self.filters % self.groups:
            cause = (
                f"'groups' must divide both the {channels} channels and the {self.filters} filters"
            )
            raise init.error("groups", cause)
        shape = (self.filters, channels // self.groups, down.taps, across.taps)
        use = Use.PACKABLE if self.groups == 1 else Use.FACTOR
        self.request_weight(init, "filter", shape, FILTER_LAYOUT, use=use)
        self.request_bias(init, "bias", self.filters)
        return Shape(self.filters, down.windows, across.windows)

    def forward(self, run: RunLayerContext) -> Ops:
        x, filters, bias = self._images(run), run.weights["filter"], run.weights.get("bias")
        yield Convolve(run.output, x, filters, bias, *self.slides(x.shape))

    def calc_gradient(self, run: RunLayerContext) -> Ops:
        x, gradient = self._images(run), run.gradients["filter"]
        yield ConvolveGradient(gradient, x, run.output_grad, *self.slides(x.shape))
        yield from _bias_gradient(run)

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        dx, filters = run.input_grad, run.weights["filter"]
        yield ConvolveDerivative(dx, run.output_grad, filters, *self.slides(dx.shape))

    def _images(self, run: RunLayerContext) -> View:
        """The input. One with few channels, such as an RGB picture, is not transposed first."""
        stored = run.stored_inputs[0]
        has_few_channels = stored.shape[1] < FEW_CHANNELS and self.groups == 1
        return stored if has_few_channels and stored.has_layout(PLAIN) else run.input


class Conv2d(Convolution, names="conv2d"):
    """Cross-correlation with zero padding: C:H:W becomes filters:H':W'.

    Each of `groups` equal sets of filters sees its own set of channels; `groups` = C is depthwise.
    """

    kernel_size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Padding = "valid"

    def slides(self, image: Sequence[int]) -> tuple[Slide, Slide]:
        return slides(image, self.kernel_size, self.stride, self.padding, self.dilation)


class Conv1d(Convolution, names="conv1d"):
    """A convolution along W: C:1:W becomes filters:1:W'.

    `causal` pads as much as `same`, but only at the start. NNTrainer's files always hold this
    layer's bias, so `disable_bias` keeps a bias of zeros that is not trained.
    """

    kernel_size: Count
    stride: Count = 1
    dilation: Count = 1
    padding: Padding1d = "valid"

    def finalize(self, init: InitLayerContext) -> Shape:
        init.expect(0, "the input", None, 1, None)
        shape = super().finalize(init)
        if self.disable_bias:
            init.request_weight("bias", (self.filters,), "zeros", has_gradient=False)
        return shape

    def slides(self, image: Sequence[int]) -> tuple[Slide, Slide]:
        return slides(
            image, (1, self.kernel_size), (1, self.stride), self.padding, (1, self.dilation)
        )


class Conv2dTranspose(WeightedLayer, names="conv2dtranspose"):
    """Spreads each pixel over a window, as the derivative of a convolution does.

    A size n becomes (n - 1) * stride + (kernel_size - 1) * dilation + 1, less the padding.
    `output_padding` adds rows at the bottom and columns at the right.
    """

    filters: Count
    kernel_size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Padding = "valid"
    output_padding: Amounts = (0, 0)

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout, init.weight_dtype = CHANNELS_LAST, FLOAT32  # as in NNTrainer's files
        down, across = self.slides(init.input)
        limits = map(max, self.stride, self.dilation)
        if any(extra >= limit for extra, limit in zip(self.output_padding, limits, strict=True)):
            cause = "'output_padding' must be below 'stride' or 'dilation'"
            raise init.error("output_padding", cause)
        check_windows(init, (down, across), "kernel_size")
        if (phases := down.stride * across.stride) > MAX_PHASES:
            cause = f"'stride' covers {phases:,} pixels; the limit is {MAX_PHASES:,}"
            raise init.error("stride", cause, "Make it smaller.")
        if min(down.pixels, across.pixels) < 1:
            raise init.error("padding", "the padding removes the whole output", "Pad less.")
        shape = (self.filters, init.input.channels, *self.kernel_size)
        self.request_weight(init, "filter", shape, layout=(2, 3, 0, 1), use=Use.FACTOR)
        self.request_bias(init, "bias", self.filters)
        return Shape(self.filters, down.pixels, across.pixels)

    def forward(self, run: RunLayerContext) -> Ops:
        sums = run.tensor("sums", run.output.shape, CHANNELS_LAST)
        bias = run.weights.get("bias")
        filters = _swapped(run.weights["filter"])
        yield ConvolveDerivative(sums, run.input, filters, *self.slides(run.input.shape))
        yield assign(run.output, value(sums) + along(1, bias) if bias else sums)

    def calc_gradient(self, run: RunLayerContext) -> Ops:
        gradient, x = _swapped(run.gradients["filter"]), run.input
        yield ConvolveGradient(gradient, run.output_grad, x, *self.slides(x.shape))
        yield from _bias_gradient(run)

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        dx, filters = run.input_grad, _swapped(run.weights["filter"])
        yield Convolve(dx, run.output_grad, filters, None, *self.slides(dx.shape))

    def slides(self, image: Sequence[int]) -> tuple[Slide, Slide]:
        down, across = slides(
            image, self.kernel_size, self.stride, self.padding, self.dilation, transposed=True
        )
        rows, columns = self.output_padding
        return (
            down._replace(pixels=down.pixels + rows),
            across._replace(pixels=across.pixels + columns),
        )


def _swapped(filters: View) -> View:
    """The filters of the convolution that this layer is the transpose of."""
    return filters.transpose(1, 0, 2, 3)


def _bias_gradient(run: RunLayerContext) -> Ops:
    if gradient := run.gradients.get("bias"):
        yield Sum(along(1, gradient), run.output_grad)
