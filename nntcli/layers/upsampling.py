"""Upsampling."""

from typing import Literal

from nntcli.config.values import Pair, Shape
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.convolution import FEW_CHANNELS
from nntcli.layers.layer import Layer, Ops
from nntcli.ops.formula import value
from nntcli.ops.map import assign
from nntcli.ops.tensor import CHANNELS_LAST, View


class Upsample2d(Layer, names="upsample2d"):
    """Makes H and W `kernel_size` times as large. `bilinear` aligns centres, not corners."""

    upsample: Literal["nearest", "bilinear"]
    kernel_size: Pair

    def finalize(self, init: InitLayerContext) -> Shape:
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


def _interpolate(out: View, source: View, axis: int) -> Ops:
    """Every `factor`-th output lies the same way between a cell and one of its neighbours."""
    size = source.shape[axis]
    factor = out.shape[axis] // size
    for phase in range(factor):
        lean = (phase + 0.5) / factor - 0.5
        outputs = out.slice(axis, range(phase, size * factor, factor))
        inner, neighbours = (range(1, size), range(size - 1))[:: 1 if lean < 0 else -1]
        edge = range(1) if lean < 0 else range(size - 1, size)
        yield assign(outputs.slice(axis, edge), source.slice(axis, edge))
        if inner:
            own, other = (value(source.slice(axis, cells)) for cells in (inner, neighbours))
            yield assign(outputs.slice(axis, inner), own * (1 - abs(lean)) + other * abs(lean))
