"""Upsampling and its derivative as formulas over strided views, one axis at a time."""

from collections.abc import Iterator

from nntcli.kernels.schedule import Schedule, cached_groups
from nntcli.ops.formula import total, value
from nntcli.ops.map import assign
from nntcli.ops.op import Op
from nntcli.ops.pooling import Pool
from nntcli.ops.tensor import CHANNELS_LAST, Role, View, new_tensor
from nntcli.ops.upsampling import UpsampleBilinear, UpsampleDerivative
from nntcli.ops.window import Slide


class BilinearSchedule(Schedule[UpsampleBilinear], of=UpsampleBilinear):
    def expand(self) -> Iterator[Op]:
        x, y = self.op.x, self.op.y
        wide = _widened(f"{y.tensor.name}:wide", x, y.shape[3])
        yield from _interpolate(wide, x, axis=3)
        yield from _interpolate(y, wide, axis=2)


class DerivativeSchedule(Schedule[UpsampleDerivative], of=UpsampleDerivative):
    def expand(self) -> Iterator[Op]:
        dx, dy, is_bilinear = self.op.dx, self.op.dy, self.op.is_bilinear
        # Test dy's layout and not dx's, because an image of one pixel passes for any layout.
        if not is_bilinear and dy.has_layout(CHANNELS_LAST):
            down, across = (_blocks(dy.shape[axis], dx.shape[axis]) for axis in (2, 3))
            yield Pool(dx, None, dy, down, across, average=True, gain=dy.size // dx.size)
            return
        # H goes first, because adding whole rows reads longer runs of memory.
        batch, channels, height, _ = dx.shape
        for samples in cached_groups(batch, channels * height * dy.shape[3]):
            out, source = dx.slice(0, samples), dy.slice(0, samples)
            if is_bilinear or dy.shape[2] > height:  # otherwise this pass would only copy
                wide = _widened(f"{dx.tensor.name}:wide{samples.start}", out, dy.shape[3])
                yield from _derivative_along(wide, source, 2, is_bilinear)
                source = wide
            yield from _derivative_along(out, source, 3, is_bilinear)


def _widened(name: str, small: View, width: int) -> View:
    """A new tensor for the images between the two passes: upsampled along W, but not along H."""
    return new_tensor(name, (*small.shape[:3], width), Role.ACTIVATION, small.memory_order)


def _blocks(pixels: int, count: int) -> Slide:
    """Windows that cut an axis into `count` equal blocks."""
    factor = pixels // count
    return Slide(pixels, windows=count, taps=factor, stride=factor, dilation=1, padding=0)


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


def _interpolate(out: View, source: View, axis: int) -> Iterator[Op]:
    """Linear upsampling along one axis."""
    size = source.shape[axis]
    for outputs, offset in _phases(out, size, axis):
        for pixels in _edges_and_interior(size):
            neighbours = _shifted(pixels, 1 if offset > 0 else -1, size) or pixels
            own, other = value(source.slice(axis, pixels)), value(source.slice(axis, neighbours))
            yield assign(outputs.slice(axis, pixels), own * (1 - abs(offset)) + other * abs(offset))


def _derivative_along(dx: View, dy: View, axis: int, is_linear: bool) -> Iterator[Op]:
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
