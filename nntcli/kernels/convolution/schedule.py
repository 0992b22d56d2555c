"""Chooses how each phase of a convolution is computed, from its shapes.

1. Narrow groups go to `kernels/depthwise/`.
2. 3x3 and 5x5 filters at stride 1 go to `kernels/winograd/`, where that is estimated to be faster.
3. All others are a matrix product over the image's windows. The windows are a strided view, so
   there is no im2col buffer. Only padding takes a copy, of a few samples at a time.

Winograd's method is float32, so it gets an unpacked copy of bfloat16 filters, and never takes
quantized ones. A product on packed filters is rewritten afterwards, by `kernels/packed/`.

The products' letters are b for the batch, g for groups, c for channels, f for filters, y and x for
windows, and i and j for taps.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import gcd, inf, prod
from typing import NamedTuple

from nntcli.kernels.depthwise.schedule import DepthwiseConvolve, DepthwiseGradient, Group, is_narrow
from nntcli.kernels.matmul.blocking import THIN_COST, is_thin
from nntcli.kernels.schedule import WIDEST_VECTOR, Schedule, cached_groups
from nntcli.kernels.winograd.schedule import WinogradGradient, choose_geometry, winograd_convolve
from nntcli.ops.convolution import Convolve, ConvolveDerivative, ConvolveGradient
from nntcli.ops.dividing import ceil_div
from nntcli.ops.dtypes import BFLOAT16, FLOAT32, QINT8, DType
from nntcli.ops.formula import PRODUCT
from nntcli.ops.map import assign
from nntcli.ops.matmul import matmul
from nntcli.ops.movement import Pad
from nntcli.ops.op import Multiplying, Op
from nntcli.ops.packing import WORD_BYTES, PackedTensor, packed_reads
from nntcli.ops.tensor import CHANNELS_LAST, FILTER_LAYOUT, PLAIN, Role, View, new_tensor
from nntcli.ops.window import Margins, Slide

BFLOAT16_SPEED_UP = 1.5
"""Measured over whole convolutions; the instruction alone is twice as fast."""
MIN_ROUNDED_CHANNELS = 8
"""With fewer, a product may well run in float32, which reads a float32 image fastest."""

PaddedImages = Iterator[tuple[range, list[Op], View]]
"""Yields some samples, the ops that pad them, and their padded images."""


class ConvolveSchedule(Schedule[Convolve], of=Convolve):
    def expand(self) -> Iterator[Op]:
        op = self.op
        x, y, down, across = op.x, op.y, op.down, op.across
        groups = x.shape[1] // op.filters.shape[1]
        group, filters = _group(x, y, groups), op.filters.split(0, groups)
        cost = _convolve_cost(group) / _speed_up(op, op.filters)
        if groups > 1 and is_narrow(group):
            epilogue = assign(y, PRODUCT)
            yield DepthwiseConvolve(epilogue, x, group, down, across, filters, op.bias, op.scale)
        elif geometry := choose_geometry(x, y, groups, down, across, cost):
            if packed_reads(op):
                yield from _with_plain_filters(op)
            else:
                yield from winograd_convolve(y, x, filters, geometry, op.bias, op.scale)
        elif _pairs_pixels(op) and across.taps % 2:
            yield from _with_spare_taps(op)
        else:
            yield from self._products(filters, groups)

    def _products(self, filters: View, groups: int) -> Iterator[Op]:
        op = self.op
        if _quantizes_as_it_pads(op):
            images = _quantized(op)
        else:
            dtype = BFLOAT16 if _pairs_pixels(op) else None
            images = _padded(op, op.x, op.down.overhang, op.across.overhang, dtype)
        for samples, padding, image in images:
            yield from padding
            out = op.y.slice(0, samples).split(1, groups)
            windows = _windows(image, op.down, op.across, groups)
            direct = matmul("bgfyx <- bgcyxij, gfcij", out, windows, filters, op.bias)
            yield replace(direct, scale=op.scale, precision=op.precision)


class GradientSchedule(Schedule[ConvolveGradient], of=ConvolveGradient):
    def expand(self) -> Iterator[Op]:
        op = self.op
        gradient, x, dy, down, across = op.gradient, op.x, op.dy, op.down, op.across
        groups = x.shape[1] // gradient.shape[1]
        group = _group(x, dy, groups)
        cost = _product_cost(group) / _speed_up(op, gradient)
        if groups > 1 and is_narrow(group):
            yield DepthwiseGradient(assign(gradient, PRODUCT), x, group, down, across, dy)
        elif geometry := choose_geometry(x, dy, groups, down, across, cost):
            yield WinogradGradient(assign(gradient, PRODUCT), x, dy, geometry)
        else:
            for samples, padding, image in _padded(op, x, down.overhang, across.overhang):
                yield from padding
                yield matmul(
                    "gfcij <- bgcyxij, bgfyx",
                    gradient.split(0, groups),
                    _windows(image, down, across, groups),
                    dy.slice(0, samples).split(1, groups),
                    accumulate=samples.start > 0,
                ).with_precision(op.precision)


class SubConvolution(NamedTuple):
    """Some pixels of dx, as a convolution of dy at stride 1 with some of the taps, flipped."""

    dx: View
    filters: View  # [groups, channels, filters, taps down, taps across]
    down: Slide
    across: Slide


class DerivativeSchedule(Schedule[ConvolveDerivative], of=ConvolveDerivative):
    """Pixels of dx that lie a stride apart meet the same taps, so each such set is a convolution.

    It reads dy and writes dx, so channels and filters change places.
    """

    def expand(self) -> Iterator[Op]:
        op = self.op
        if packed_reads(op) and op.filters.tensor.dtype is not QINT8:  # only it can be transposed
            yield from _with_plain_filters(op)
            return
        groups = op.dx.shape[1] // op.filters.shape[1]
        group = _group(op.dy, op.dx, groups)
        filters = op.filters.split(0, groups).transpose(0, 2, 1, 3, 4)
        if groups > 1 and is_narrow(group):
            yield from self._depthwise(filters, group)
            return
        parts = self._sub_convolutions(filters)
        if op.down.stride == op.across.stride == 1:
            ((_, flipped, down, across),) = parts
            cost = _convolve_cost(group) / _speed_up(op, op.filters)
            if geometry := choose_geometry(op.dy, op.dx, groups, down, across, cost):
                yield from winograd_convolve(op.dx, op.dy, flipped, geometry)
                return
        yield from self._products(parts, groups)

    def _sub_convolutions(self, filters: View) -> list[SubConvolution]:
        op = self.op
        return [
            SubConvolution(
                op.dx.slice(2, rows.pixels).slice(3, columns.pixels),
                filters.slice(3, rows.taps).slice(4, columns.taps),
                rows.slide,
                columns.slide,
            )
            for rows, columns in product(_phases(op.down), _phases(op.across))
        ]

    def _depthwise(self, filters: View, group: Group) -> Iterator[Op]:
        if group != Group(1, 1):  # the kernel loads a vector of outputs' weights from one place
            name = f"{filters.tensor.name}:swapped"
            copy = new_tensor(name, filters.shape, Role.WORKSPACE, layout=(3, 4, 2, 0, 1))
            yield assign(copy, filters)
            filters = copy
        for dx, taps, down, across in self._sub_convolutions(filters):
            epilogue = assign(dx, PRODUCT)
            yield DepthwiseConvolve(epilogue, self.op.dy, group, down, across, taps)

    def _products(self, parts: list[SubConvolution], groups: int) -> Iterator[Op]:
        """All the parts read one padded copy of dy."""
        op = self.op
        vertical, horizontal = _derivative_margins(op.down), _derivative_margins(op.across)
        for samples, padding, image in _padded(op, op.dy, vertical, horizontal):
            yield from padding
            for dx, taps, down, across in parts:
                # A part may need less padding than the copy has.
                unpadded = image.slice(2, range(vertical[0] - down.padding, image.shape[2]))
                unpadded = unpadded.slice(3, range(horizontal[0] - across.padding, image.shape[3]))
                out = dx.slice(0, samples).split(1, groups)
                windows = _windows(unpadded, down, across, groups)
                direct = matmul("bgcyx <- bgfyxij, gcfij", out, windows, taps)
                yield direct.with_precision(op.precision)


def _quantizes_as_it_pads(op: Convolve) -> bool:
    """Without padding, the product quantizes the images itself. A single filter is unpacked."""
    is_padded = any(op.down.overhang + op.across.overhang)
    return op.filters.tensor.dtype.is_quantized and is_padded and op.y.shape[1] > 1


def _quantized(op: Convolve) -> PaddedImages:
    """Like `_padded`, but each pixel's channels become blocks of int8."""
    from nntcli.kernels.packed.schedule import quantized_images

    margins, weight = (op.down.overhang, op.across.overhang), op.filters.tensor
    assert isinstance(weight, PackedTensor)
    sample_words = ceil_div(prod(op.x.shape[1:]), WORD_BYTES)
    for samples in cached_groups(op.x.shape[0], sample_words):
        name = f"{op.y.tensor.name}:quantized{samples.start}"
        quantize = quantized_images(op.x.slice(0, samples), margins, weight.depth.block, name)
        # A block takes the place of a channel, and is known by its first word.
        yield samples, [quantize], quantize.out.slice(4, range(1)).transpose(0, 3, 1, 2)


def _pairs_pixels(op: Convolve) -> bool:
    """Whether each bfloat16 pair is two neighbouring pixels of a row, rather than two channels.

    That suits an image whose channels are separate planes, such as an RGB picture.
    """
    are_neighbours = op.x.strides[3] == op.across.dilation == 1 and op.across.taps > 1
    return op.precision is BFLOAT16 and are_neighbours and not packed_reads(op)


def _with_spare_taps(op: Convolve) -> Iterator[Op]:
    """A column of zero taps makes the filters' width even, so that the image is read in place."""
    *others, taps = op.filters.shape
    name = f"{op.filters.tensor.name}:widened"
    filters = new_tensor(name, (*others, taps + 1), Role.WORKSPACE, FILTER_LAYOUT)
    yield assign(filters.slice(3, range(taps)), op.filters)
    yield assign(filters.slice(3, range(taps, taps + 1)), 0)
    yield replace(op, filters=filters, across=op.across._replace(taps=taps + 1))


def _with_plain_filters(op: Op) -> Iterator[Op]:
    """Unpacks the filters first. Only a run with packed weights imports that code."""
    from nntcli.kernels.packed.rewriting import with_unpacked

    return with_unpacked(op)


def _speed_up(op: Multiplying, filters: View) -> float:
    """How many times as fast as in float32 a matrix product is in the op's types."""
    if filters.tensor.dtype.is_quantized:
        return inf  # so that it always beats Winograd's method, which has no integer form
    return BFLOAT16_SPEED_UP if op.precision is BFLOAT16 else 1


def _group(source: View, out: View, groups: int) -> Group:
    return Group(source.shape[1] // groups, out.shape[1] // groups)


def _product_cost(group: Group) -> int:
    """The vector multiply-adds that a matrix product takes for one tap of one window."""
    return group.channels * ceil_div(group.filters, WIDEST_VECTOR)


def _convolve_cost(group: Group) -> int:
    """The same for a product that writes an image. With few filters, that is a thin product."""
    if is_thin(group.filters, group.channels):
        return THIN_COST * group.filters * ceil_div(group.channels, WIDEST_VECTOR)
    return _product_cost(group)


class StridePhase(NamedTuple):
    """Along one axis: pixels of x that lie a stride apart."""

    pixels: range
    taps: range  # that ever lie on those pixels, last first
    slide: Slide  # of those taps over dy


def _phases(slide: Slide) -> Iterator[StridePhase]:
    stride, dilation = slide.stride, slide.dilation
    common = gcd(stride, dilation)
    for first in range(min(stride, slide.pixels)):
        pixels, position = range(first, slide.pixels, stride), first + slide.padding
        hits = (t for t in reversed(range(slide.taps)) if (position - t * dilation) % stride == 0)
        last_tap = next(hits, None)
        taps = range(0) if last_tap is None else range(last_tap, -1, -stride // common)
        over_dy = Slide(
            pixels=slide.windows,
            windows=len(pixels),
            taps=len(taps),
            stride=1,
            dilation=dilation // common,
            padding=(taps.start * dilation - position) // stride,
        )
        yield StridePhase(pixels, taps, over_dy)


def _derivative_margins(slide: Slide) -> Margins:
    """The padding of dy that is enough for every phase."""
    first = ceil_div(slide.padding - (slide.taps - 1) * slide.dilation, slide.stride)
    last = (slide.pixels - 1 + slide.padding) // slide.stride
    return max(-first, 0), max(last + 1 - slide.windows, 0)


def _windows(padded: View, down: Slide, across: Slide, groups: int) -> View:
    """[batch, groups, channels, windows down, windows across, taps down, taps across].

    The first window starts at the first pixel of `padded`.
    """
    sample, channel, row, column = padded.strides
    shape = *padded.shape[:2], down.windows, across.windows, down.taps, across.taps
    window_strides = row * down.stride, column * across.stride
    tap_strides = row * down.dilation, column * across.dilation
    strides = sample, channel, *window_strides, *tap_strides
    return View(padded.tensor, shape, strides, padded.offset).split(1, groups)


def _padded(
    op: Multiplying,
    images: View,
    vertical: Margins,
    horizontal: Margins,
    dtype: DType | None = None,
) -> PaddedImages:
    """A padded copy takes as many samples as stay in the cache.

    With a `dtype`, the images get that type even if they need no padding.
    """
    batch, channels, height, width = images.shape
    if not any(vertical + horizontal) and dtype in (None, images.tensor.dtype):
        yield range(batch), [], images
        return
    padded_height, padded_width = height + sum(vertical), width + sum(horizontal)
    # `Pad` sees planes of values. In a channels-last image, each pixel is `depth` values wide.
    layout, depth = (CHANNELS_LAST, channels) if images.has_layout(CHANNELS_LAST) else (PLAIN, 1)
    dtype = dtype or (op.precision if depth >= MIN_ROUNDED_CHANNELS else FLOAT32)
    sample_floats = ceil_div(dtype.bytes_of(channels * padded_height * padded_width), 4)
    for samples in cached_groups(batch, sample_floats):
        name = f"{op.writes[0].tensor.name}:padded{samples.start}"
        shape = (len(samples), channels, padded_height, padded_width)
        padded = new_tensor(name, shape, Role.WORKSPACE, layout, dtype)
        out = padded.reshape(-1, padded_height, padded_width * depth)
        source = images.slice(0, samples).reshape(-1, height, width * depth)
        yield samples, [Pad(out, source, vertical[0], horizontal[0] * depth)], padded
