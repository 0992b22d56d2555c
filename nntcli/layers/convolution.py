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


def is_window(shape: Sequence[int]) -> bool:
    """Whether a sample's shape, or a batch's, is 1:steps:features."""
    return shape[-3] == 1 and shape[-2] > 1


class Convolution(WeightedLayer):
    filters: Count
    """The number of output channels."""
    groups: Count = 1
    """Divides the channels and the filters into this many sets, and each set of filters sees only
    its own channels. As many groups as channels make it depthwise."""

    def slides(self, image: Sequence[int]) -> tuple[Slide, Slide]:
        """How the filters slide down and across an input of that shape."""
        raise NotImplementedError

    def image_axes(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """Which axes of an input of that shape are the channels, the height and the width."""
        return 1, 2, 3

    def image_shape(self, shape: Shape) -> Shape:
        return Shape(*(shape[axis - 1] for axis in self.image_axes(shape)))

    def finalize(self, init: InitLayerContext) -> Shape:
        image = self.image_shape(init.input)
        init.layout, channels = CHANNELS_LAST, image.channels
        down, across = self.slides(image)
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
        dx, filters = self._as_images(run.input_grad), run.weights["filter"]
        yield ConvolveDerivative(dx, run.output_grad, filters, *self.slides(dx.shape))

    def _images(self, run: RunLayerContext) -> View:
        """The input. One with few channels, such as an RGB picture, is not transposed first."""
        stored = self._as_images(run.stored_inputs[0])
        has_few_channels = stored.shape[1] < FEW_CHANNELS and self.groups == 1
        if has_few_channels and stored.has_layout(PLAIN):
            return stored
        return self._as_images(run.input)

    def _as_images(self, view: View) -> View:
        return view.transpose(0, *self.image_axes(view.shape))


class Conv2d(Convolution, names="conv2d"):
    """Slides learned filters over a picture: C:H:W becomes filters:H':W'.

    As in Keras and PyTorch, this convolution is a cross-correlation with zero padding.
    """

    kernel_size: Pair
    """The height and width of a filter."""
    stride: Pair = (1, 1)
    """How far the filter moves at each step, down and across."""
    dilation: Pair = (1, 1)
    """The distance between the pixels that a filter reads, down and across."""
    padding: Padding = "valid"
    """The zeros around the input. `valid` adds none, and `same` adds enough to keep the size at a
    stride of 1."""

    def slides(self, image: Sequence[int]) -> tuple[Slide, Slide]:
        return slides(image, self.kernel_size, self.stride, self.padding, self.dilation)


class Conv1d(Convolution, names="conv1d"):
    """Slides learned filters along a signal, on the axis W: C:1:W becomes filters:1:W'.

    It also takes a window of a table's rows, 1:steps:features, as the signal features:1:steps.

    NNTrainer's files always hold this layer's bias, so `disable_bias` keeps a bias of zeros that is
    not trained.
    """

    kernel_size: Count
    """The length of a filter."""
    stride: Count = 1
    """How far the filter moves at each step."""
    dilation: Count = 1
    """The distance between the positions that a filter reads."""
    padding: Padding1d = "valid"
    """The zeros at the ends. `valid` adds none, `same` adds enough to keep the length at a stride
    of 1, and `causal` adds as many, but all at the start."""

    def finalize(self, init: InitLayerContext) -> Shape:
        if is_window(init.input):
            init.input_layout = PLAIN  # a window's rows are the signal in channels-last order
        else:
            init.expect(0, "the input", None, 1, None)
        shape = super().finalize(init)
        if self.disable_bias:
            init.request_weight("bias", (self.filters,), "zeros", has_gradient=False)
        return shape

    def slides(self, image: Sequence[int]) -> tuple[Slide, Slide]:
        return slides(
            image, (1, self.kernel_size), (1, self.stride), self.padding, (1, self.dilation)
        )

    def image_axes(self, shape: Sequence[int]) -> tuple[int, int, int]:
        return (3, 1, 2) if is_window(shape) else super().image_axes(shape)


class Conv2dTranspose(WeightedLayer, names="conv2dtranspose"):
    """Enlarges a picture with learned filters, as in a decoder.

    It spreads each pixel over a window, as the derivative of a convolution does. A size n becomes
    (n - 1) * stride + (kernel_size - 1) * dilation + 1, less the padding.
    """

    filters: Count
    """The number of output channels."""
    kernel_size: Pair
    """The height and width of the window that each pixel is spread over."""
    stride: Pair = (1, 1)
    """The distance between the windows of neighbouring pixels, down and across."""
    dilation: Pair = (1, 1)
    """The distance between the pixels of a window, down and across."""
    padding: Padding = "valid"
    """What is removed from the edges of the output. `valid` removes nothing."""
    output_padding: Amounts = (0, 0)
    """The rows to add at the bottom, and the columns to add at the right."""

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
