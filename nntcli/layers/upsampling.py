"""Upsampling."""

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

MOST_FACTOR = 1024  # each phase has ops of its own


class Upsample2d(Layer, names="upsample2d"):
    """Makes H and W `kernel_size` times as large. `bilinear` aligns centres, not corners."""

    upsample: Literal["nearest", "bilinear"]
    kernel_size: Pair

    def finalize(self, init: InitLayerContext) -> Shape:
        if (factor := max(self.kernel_size)) > MOST_FACTOR:
            cause = f"'kernel_size' is {factor:,}; the limit is {MOST_FACTOR:,}"
            raise init.error("kernel_size", cause, "Make it smaller, or use a resize layer.")
        channels, height, width = init.input
        init.layout = CHANNELS_LAST if channels >= FEW_CHANNELS else init.layout
        return Shape(channels, height * self.kernel_size[0], width * self.kernel_size[1])

    def forward(self, run: RunLayerContext) -> Ops:
        x, y = run.input, run.output
        height, width = x.shape[2:]
        if self.upsample == "nearest":
            yield assign(y.split(3, width).split(2, height), x.split(3, width).split(2, height))
            return
        wide = run.tensor("wide", (*x.shape[:3], y.shape[3]), x.memory_order)
        yield from _interpolate(wide, x, axis=3)
        yield from _interpolate(y, wide, axis=2)

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        dx, dy = run.input_grad, run.output_grad
        # Not dx's layout: a single pixel has every layout.
        if self.upsample == "nearest" and dy.has_layout(CHANNELS_LAST):
            down, across = slides(dy.shape, self.kernel_size, self.kernel_size, "valid")
            yield Pool(dx, None, dy, down, across, average=True, gain=dy.size // dx.size)
            return
        # One axis at a time, since rows are longer runs than pixels.
        for samples in cached_groups(run.batch, dy.size // run.batch // self.kernel_size[0]):
            shape = (len(samples), *dx.shape[1:3], dy.shape[3])
            wide = run.tensor(f"wide_grad{samples.start}", shape, dx.memory_order)
            yield from _collect(wide, dy.slice(0, samples), 2, self.upsample == "bilinear")
            yield from _collect(dx.slice(0, samples), wide, 3, self.upsample == "bilinear")


def _phases(large: View, size: int, axis: int) -> Iterator[tuple[View, float]]:
    """Every `factor`-th output leans equally far from its cell towards a neighbour."""
    factor = large.shape[axis] // size
    for phase in range(factor):
        yield large.slice(axis, range(phase, size * factor, factor)), (phase + 0.5) / factor - 0.5


def _stretches(size: int) -> list[range]:
    """The first cell, the inner ones and the last, which have different neighbours."""
    return [
        cells for cells in (range(1), range(1, size - 1), range(max(size - 1, 1), size)) if cells
    ]


def _moved(cells: range, step: int, size: int) -> range | None:
    is_inside = cells.start + step >= 0 and cells.stop + step <= size
    return range(cells.start + step, cells.stop + step) if is_inside else None


def _interpolate(out: View, source: View, axis: int) -> Ops:
    size = source.shape[axis]
    for outputs, lean in _phases(out, size, axis):
        for cells in _stretches(size):
            neighbours = _moved(cells, 1 if lean > 0 else -1, size) or cells
            own, other = (value(source.slice(axis, each)) for each in (cells, neighbours))
            yield assign(outputs.slice(axis, cells), own * (1 - abs(lean)) + other * abs(lean))


def _collect(out: View, source: View, axis: int, interpolates: bool) -> Ops:
    """The transpose of upsampling along an axis."""
    size = out.shape[axis]
    for cells in _stretches(size) if interpolates else [range(size)]:
        terms = []
        for outputs, lean in _phases(source, size, axis):
            step, share = 1 if lean > 0 else -1, abs(lean) * interpolates
            kept = 1 - share if _moved(cells, step, size) else 1
            terms.append(value(outputs.slice(axis, cells)) * kept)
            if share and (leaning := _moved(cells, -step, size)):
                terms.append(value(outputs.slice(axis, leaning)) * share)
        yield assign(out.slice(axis, cells), total(terms))
