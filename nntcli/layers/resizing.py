"""Resizing to any size. For whole factors, `upsample2d` is faster."""

from collections.abc import Sequence
from math import prod
from typing import Annotated, Literal

import numpy as np

from nntcli.config.values import Kind, Pair, Shape, items, number, require
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.layer import Layer, Ops
from nntcli.ops.formula import Formula, floor, if_greater, maximum, minimum, value
from nntcli.ops.gather import Gather
from nntcli.ops.map import assign, positions
from nntcli.ops.tensor import CHANNELS_LAST, View

MAX_PIXELS = 2**22  # along an axis, so that float32 holds every position plus 0.5 exactly
TIE_TOLERANCE = 1e-6  # a position this near to a half is a tie, as in ONNX Runtime

Coordinates = Literal["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def _scales(text: str) -> tuple[float, float]:
    scales = [number(item) for item in items(text.strip("()"))]
    return require((scales[0], scales[-1]), len(scales) <= 2 and min(scales) > 0)


Scales = Annotated[tuple[float, float], Kind("one or two numbers above 0, such as 1.5", _scales)]


class Resize(Layer, names="resize"):
    """Resizes a picture to any height and width, as ONNX's operator does.

    Output position i reads the input at (i + 0.5) / scale - 0.5 with `half_pixel`, at i / scale
    with `asymmetric`, and at i * (old - 1) / (new - 1) with `align_corners`. `pytorch_half_pixel`
    is `half_pixel`, but a single output reads position 0.
    """

    method: Literal["nearest", "bilinear"]
    """Whether to take the nearest pixel, or to interpolate between the four nearest."""
    size: Pair | None = None
    """The new height and width. Give either this or `scale`."""
    scale: Scales | None = None
    """What the height and the width are multiplied by. The results are rounded down."""
    coordinates: Coordinates = "half_pixel"
    """The rule for where in the input each output pixel lies."""
    rounding: Rounding = "round_prefer_floor"
    """How `nearest` rounds that position to a pixel."""

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout = CHANNELS_LAST
        channels, *old = init.input
        if self.size and not self.scale:
            new = list(self.size)
        elif self.scale and not self.size:
            new = [scaled_size(size, scale) for size, scale in zip(old, self.scale, strict=True)]
        else:
            raise init.error("size", "needs either 'size' or 'scale'", "Give one of them.")
        if min(new) < 1 or max(*old, *new) > MAX_PIXELS:
            cause = f"cannot resize {init.input}: H and W must be from 1 to {MAX_PIXELS:,}"
            raise init.error("size" if self.size else "scale", cause)
        return Shape(channels, *new)

    def forward(self, run: RunLayerContext) -> Ops:
        x, y = run.input, run.output
        wide = run.tensor("wide", (*x.shape[:3], y.shape[3]), CHANNELS_LAST, dtype=run.dtype)
        yield from self._resize_axis(run, wide, x, axis=3)
        yield from self._resize_axis(run, y, wide, axis=2)

    def _resize_axis(self, run: RunLayerContext, out: View, x: View, axis: int) -> Ops:
        out, x = _around_axis(out, axis), _around_axis(x, axis)
        (planes, new, _), old = out.shape, x.shape[1]
        shape = (planes, new, 1)
        position = self._source_position(shape, old, axis)

        def gather(name: str, target: View, pixel: Formula) -> Ops:
            index = run.tensor(f"{name}_index{axis}", shape)
            yield assign(index, minimum(old - 1, pixel))
            yield Gather(target, x, index, run.samples)

        if self.method == "nearest":
            yield from gather("nearest", out, self._rounded(position))
            return
        low = run.tensor(f"low{axis}", out.shape, dtype=run.dtype)
        high = run.tensor(f"high{axis}", out.shape, dtype=run.dtype)
        fraction = run.tensor(f"fraction{axis}", shape)
        yield from gather("low", low, floor(position))
        yield from gather("high", high, floor(position) + 1)
        yield assign(fraction, position - floor(position))
        yield assign(out, (1 - value(fraction)) * low + value(fraction) * high)

    def _source_position(self, shape: Sequence[int], old: int, axis: int) -> Formula:
        """Where in the input each output pixel lies.

        The operations and their order are ONNX Runtime's, so that ties round the same way.
        """
        new, i = shape[1], positions(shape, 1)
        scale = self.scale[axis - 2] if self.scale else new / old
        if self.coordinates == "asymmetric":
            return i / scale
        if self.coordinates == "align_corners":
            return i * (old - 1) / max(new - 1, 1)
        if self.coordinates == "pytorch_half_pixel" and new == 1:
            return i
        return maximum(0, (i + 0.5) / scale - 0.5)

    def _rounded(self, position: Formula) -> Formula:
        below = floor(position)
        past_half = position - below - 0.5
        return {
            "floor": below,
            "ceil": 0 - floor(-position),
            "round_prefer_floor": below + if_greater(past_half, TIE_TOLERANCE, 1, 0),
            "round_prefer_ceil": below + if_greater(-TIE_TOLERANCE, past_half, 0, 1),
        }[self.rounding]


def scaled_size(size: int, scale: float) -> int:
    """Multiplies in float32, as ONNX Runtime does, and rounds down."""
    return int(np.float32(size) * np.float32(min(scale, 2 * MAX_PIXELS)))


def _around_axis(image: View, axis: int) -> View:
    """A channels-last image as [the axes that are slower in memory, `axis`, the faster axes]."""
    batch, _, height, _ = image.shape
    planes = (batch, height) if axis == 3 else (batch,)
    return image.reshape(prod(planes), image.shape[axis], -1)
