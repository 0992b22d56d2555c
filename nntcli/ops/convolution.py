"""Convolution's three phases, each by the method that suits its shapes.

The general one is a matrix product over windows of an image, with no im2col buffer. Images are
B:C:H:W, and filters F:C/groups:H:W. Written images are channels-last.
"""

from collections.abc import Iterator
from itertools import product
from math import gcd

from nntcli.ops.depthwise import DepthwiseConvolve, DepthwiseGradient, Group
from nntcli.ops.dividing import WIDEST_VECTOR, cached_groups, ceil_div
from nntcli.ops.formula import PRODUCT
from nntcli.ops.map import assign
from nntcli.ops.matmul import matmul
from nntcli.ops.movement import Pad
from nntcli.ops.op import Op
from nntcli.ops.tensor import CHANNELS_LAST, PLAIN, Role, View, new_tensor
from nntcli.ops.window import Slide
from nntcli.ops.winograd import WinogradGradient, choose_geometry, winograd_convolve

MOST_SHALLOW_CHANNELS = 3

Margins = tuple[int, int]


def convolve(
    y: View, x: View, filters: View, bias: View | None, down: Slide, across: Slide
) -> Iterator[Op]:
    groups = x.shape[1] // filters.shape[1]
    filters = filters.split(0, groups)
    if group := _narrow_group(x, y, groups):
        yield DepthwiseConvolve(assign(y, PRODUCT), x, group, down, across, filters, bias)
    elif geometry := choose_geometry(x, y, groups, down, across):
        yield from winograd_convolve(y, x, filters, bias, geometry)
    else:
        for samples, padding, image in _padded(x, down.overhang, across.overhang, y):
            yield from padding
            operands = y.slice(0, samples), _windows(image, down, across)
            out, windows = (view.split(1, groups) for view in operands)
            yield matmul("bgfyx <- bgcyxij, gfcij", out, windows, filters, bias)


def convolve_gradient(
    gradient: View, x: View, dy: View, down: Slide, across: Slide
) -> Iterator[Op]:
    groups = x.shape[1] // gradient.shape[1]
    if group := _narrow_group(x, dy, groups):
        yield DepthwiseGradient(assign(gradient, PRODUCT), x, group, down, across, dy)
    elif geometry := choose_geometry(x, dy, groups, down, across, is_gradient=True):
        yield WinogradGradient(assign(gradient, PRODUCT), x, dy, geometry)
    else:
        for samples, padding, image in _padded(x, down.overhang, across.overhang, gradient):
            yield from padding
            windows, part = _windows(image, down, across), dy.slice(0, samples)
            operands = gradient.split(0, groups), windows.split(1, groups), part.split(1, groups)
            yield matmul("gfcij <- bgcyxij, bgfyx", *operands, accumulate=samples.start > 0)


def convolve_derivative(
    dx: View, dy: View, filters: View, down: Slide, across: Slide
) -> Iterator[Op]:
    """Cells that lie a stride apart meet the same taps, so each such set is a convolution of dy."""
    groups = dx.shape[1] // filters.shape[1]
    swapped = filters.split(0, groups).transpose(0, 2, 1, 3, 4)
    group = _narrow_group(dy, dx, groups)
    if group and group != Group(1, 1):  # a vector must find its filters side by side
        name, source = f"{filters.tensor.name}:swapped", swapped
        swapped = new_tensor(name, source.shape, Role.WORKSPACE, layout=(3, 4, 2, 0, 1))
        yield assign(swapped, source)
    phases = [
        (dx.slice(2, rows).slice(3, columns), swapped.slice(3, i).slice(4, j), (vertical, sideways))
        for (rows, i, vertical), (columns, j, sideways) in product(_phases(down), _phases(across))
    ]
    if group:
        for out, taps, slides in phases:
            yield DepthwiseConvolve(assign(out, PRODUCT), dy, group, *slides, taps, None)
    elif down.stride == across.stride == 1 and (
        geometry := choose_geometry(dy, dx, groups, *phases[0][2])
    ):
        ((_, flipped, _),) = phases
        yield from winograd_convolve(dx, dy, flipped, None, geometry)
    else:
        margins = _derivative_margins(down), _derivative_margins(across)
        for samples, padding, image in _padded(dy, *margins, dx):
            yield from padding
            for out, taps, slides in phases:
                operands = (
                    out.slice(0, samples),
                    _windows(image, *slides, margins[0][0], margins[1][0]),
                )
                part, windows = (view.split(1, groups) for view in operands)
                yield matmul("bgcyx <- bgfyxij, gcfij", part, windows, taps)


def _narrow_group(x: View, y: View, groups: int) -> Group | None:
    """A group's size, if one vector can serve several, or a matrix product would be too shallow."""
    group = Group(x.shape[1] // groups, y.shape[1] // groups)
    is_shallow = group.channels <= MOST_SHALLOW_CHANNELS and group.filters <= WIDEST_VECTOR
    return group if groups > 1 and (is_shallow or group.lanes >= 2 * group.filters) else None


def _phases(slide: Slide) -> Iterator[tuple[range, range, Slide]]:
    """Each set of cells, the taps that meet it (last first), and how those slide over dy."""
    stride, dilation = slide.stride, slide.dilation
    common = gcd(stride, dilation)
    for first in range(min(stride, slide.pixels)):
        cells, position = range(first, slide.pixels, stride), first + slide.padding
        meeting = (
            t for t in reversed(range(slide.taps)) if (position - t * dilation) % stride == 0
        )
        last_tap = next(meeting, None)
        taps = range(0) if last_tap is None else range(last_tap, -1, -stride // common)
        before = (taps.start * dilation - position) // stride
        yield (
            cells,
            taps,
            Slide(slide.windows, len(cells), len(taps), 1, dilation // common, before),
        )


def _derivative_margins(slide: Slide) -> Margins:
    """How far the cells' taps reach beyond the first and the last window."""
    first = ceil_div(slide.padding - (slide.taps - 1) * slide.dilation, slide.stride)
    last = (slide.pixels - 1 + slide.padding) // slide.stride
    return max(-first, 0), max(last + 1 - slide.windows, 0)


def _windows(
    image: View, down: Slide, across: Slide, top: int | None = None, left: int | None = None
) -> View:
    """[B, C, windows down, windows across, taps down, taps across] of an image that has `top` and
    `left` cells of padding; by default, just what the slides ask for."""
    sample, channel, row, column = image.strides
    skipped_rows = 0 if top is None else top - down.padding
    skipped_columns = 0 if left is None else left - across.padding
    return View(
        image.tensor,
        (*image.shape[:2], down.windows, across.windows, down.taps, across.taps),
        (
            *(sample, channel, row * down.stride, column * across.stride),
            *(row * down.dilation, column * across.dilation),
        ),
        image.offset + skipped_rows * row + skipped_columns * column,
    )


def _padded(
    images: View, vertical: Margins, horizontal: Margins, purpose: View
) -> Iterator[tuple[range, list[Op], View]]:
    """Groups of samples, each with the ops that pad it and the padded images."""
    batch, channels, height, width = images.shape
    if not any(vertical + horizontal):
        yield range(batch), [], images
        return
    padded_height, padded_width = height + sum(vertical), width + sum(horizontal)
    layout, depth = (CHANNELS_LAST, channels) if images.has_layout(CHANNELS_LAST) else (PLAIN, 1)
    for samples in cached_groups(batch, channels * padded_height * padded_width):
        name = f"{purpose.tensor.name}:padded{samples.start}"
        shape = (len(samples), channels, padded_height, padded_width)
        padded = new_tensor(name, shape, Role.WORKSPACE, layout)
        out = padded.reshape(-1, padded_height, padded_width * depth)
        source = images.slice(0, samples).reshape(-1, height, width * depth)
        yield samples, [Pad(out, source, vertical[0], horizontal[0] * depth)], padded
