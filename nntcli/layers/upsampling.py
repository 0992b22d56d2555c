"""Upsampling of images by whole factors."""

from collections.abc import Iterator
from typing import Literal

from nntcli.config.values import Pair, Shape
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.convolution import FEW_CHANNELS
from nntcli.layers.layer import Layer, Ops
from nntcli.layers.padding import slides
from nntcli.ops.dividing import cached_groups
from nntcli.ops.formula import total, value
from nntcli.ops.map import assign
from nntcli.ops.pooling import Pool
from nntcli.ops.tensor import CHANNELS_LAST, View

MAX_FACTOR = 1024  # the number of ops grows with the factor


class Upsample2d(Layer, names="upsample2d"):
    """Makes H and W `kernel_size` times as large. `bilinear` aligns centres, not corners."""

    upsample: Literal["nearest", "bilinear"]
    kernel_size: Pair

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
        height, width = x.shape[2:]
        if self.upsample == "nearest":
            # Each pixel of x is broadcast over its block of y.
            yield assign(y.split(3, width).split(2, height), x.split(3, width).split(2, height))
            return
        wide = run.tensor("wide", (*x.shape[:3], y.shape[3]), x.memory_order)
        yield from _interpolate(wide, x, axis=3)
        yield from _interpolate(y, wide, axis=2)

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        dx, dy = run.input_grad, run.output_grad
        # Test dy's layout and not dx's, because an image of one pixel passes for any layout.
        if self.upsample == "nearest" and dy.has_layout(CHANNELS_LAST):
            down, across = slides(dy.shape, self.kernel_size, self.kernel_size, "valid")
            yield Pool(dx, None, dy, down, across, average=True, gain=dy.size // dx.size)
            return
        # H goes first, because adding whole rows reads longer runs of memory.
        is_linear = self.upsample == "bilinear"
        for samples in cached_groups(run.batch, dy.size // run.batch // self.kernel_size[0]):
            shape = (len(samples), *dx.shape[1:3], dy.shape[3])
            wide = run.tensor(f"wide_grad{samples.start}", shape, dx.memory_order)
            yield from _derivative_along(wide, dy.slice(0, samples), 2, is_linear)
            yield from _derivative_along(dx.slice(0, samples), wide, 3, is_linear)


def _phases(large: View, size: int, axis: int) -> Iterator[tuple[View, float]]:
    """The sets of output pixels that lie `factor` apart, where the input has `size` pixels.

    Each comes with its offset from the centres of the input pixels, between -0.5 and 0.5.
    """
    factor = large.shape[axis] // size
    for phase in range(factor):
        yield large.slice(axis, range(phase, size * factor, factor)), (phase + 0.5) / factor - 0.5


def _edges_and_interior(size: int) -> list[range]:
    """The first pixel, the inner ones and the last. An edge pixel lacks one neighbour."""
    parts = range(1), range(1, size - 1), range(max(size - 1, 1), size)
    return [pixels for pixels in parts if pixels]


def _shifted(pixels: range, step: int, size: int) -> range | None:
    """The pixels `step` further on, or None if that leaves the image."""
    is_inside = pixels.start + step >= 0 and pixels.stop + step <= size
    return range(pixels.start + step, pixels.stop + step) if is_inside else None


def _interpolate(out: View, source: View, axis: int) -> Ops:
    """Linear upsampling along one axis."""
    size = source.shape[axis]
    for outputs, offset in _phases(out, size, axis):
        for pixels in _edges_and_interior(size):
            neighbours = _shifted(pixels, 1 if offset > 0 else -1, size) or pixels
            own, other = value(source.slice(axis, pixels)), value(source.slice(axis, neighbours))
            yield assign(outputs.slice(axis, pixels), own * (1 - abs(offset)) + other * abs(offset))


def _derivative_along(dx: View, dy: View, axis: int, is_linear: bool) -> Ops:
    """The transpose of linear or nearest upsampling along one axis."""
    size = dx.shape[axis]
    for pixels in _edges_and_interior(size) if is_linear else [range(size)]:
        terms = []
        for outputs, offset in _phases(dy, size, axis):
            step = 1 if offset > 0 else -1
            neighbour_weight = abs(offset) if is_linear else 0.0
            # At an edge, a pixel stands in for its own missing neighbour.
            own_weight = 1 - neighbour_weight if _shifted(pixels, step, size) else 1
            terms.append(value(outputs.slice(axis, pixels)) * own_weight)
            if neighbour_weight and (neighbours := _shifted(pixels, -step, size)):
                terms.append(value(outputs.slice(axis, neighbours)) * neighbour_weight)
        yield assign(dx.slice(axis, pixels), total(terms))
