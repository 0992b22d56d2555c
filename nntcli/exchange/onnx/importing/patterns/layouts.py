"""Follows values through reshapes, transposes, slices and repeats, by their strides."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from nntcli.exchange.onnx.importing.forms import require

IRREGULAR = "that moves values irregularly"


class Run(NamedTuple):
    size: int
    stride: int  # 0 if it repeats a value


class Layout(NamedTuple):
    """Where each value of a tensor lies in an earlier, contiguous tensor.

    Unlike an axis of a NumPy view, an axis may consist of several runs, the outermost first. One
    of size 1 has none.
    """

    axes: tuple[tuple[Run, ...], ...]
    offset: int = 0

    @classmethod
    def contiguous(cls, shape: Sequence[int]) -> "Layout":
        return cls((_merged([Run(prod(shape), 1)]),)).reshaped(shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(prod(run.size for run in axis) for axis in self.axes)

    @property
    def runs(self) -> tuple[Run, ...]:
        """The order of all values, whatever the shape."""
        return _merged(run for axis in self.axes for run in axis)

    def reshaped(self, shape: Sequence[int]) -> "Layout":
        require(prod(shape) == prod(self.shape) > 0, IRREGULAR)
        pending, axes = list(self.runs), []
        for size in shape:
            axis, missing = [], size
            while missing > 1:
                run = pending.pop(0)
                taken = min(run.size, missing)
                require(run.size % taken == 0 and missing % taken == 0, IRREGULAR)
                if (left := run.size // taken) > 1:
                    pending.insert(0, Run(left, run.stride))
                axis.append(Run(taken, run.stride * left))
                missing //= taken
            axes.append(tuple(axis))
        return Layout(tuple(axes), self.offset)

    def transposed(self, order: Sequence[int]) -> "Layout":
        require(sorted(order) == list(range(len(self.axes))), IRREGULAR)
        return Layout(tuple(self.axes[axis] for axis in order), self.offset)

    def expanded(self, shape: Sequence[int]) -> "Layout":
        """Repeats the axes of size 1, as broadcasting does."""
        padded = ((),) * (len(shape) - len(self.axes)) + self.axes
        axes = (axis or _merged([Run(size, 0)]) for axis, size in zip(padded, shape, strict=True))
        return Layout(tuple(axes), self.offset)

    def sliced(self, axis: int, kept: range) -> "Layout":
        if kept == range(self.shape[axis]):
            return self
        require(len(self.axes[axis]) == 1 and kept, IRREGULAR)
        axes, stride = list(self.axes), self.axes[axis][0].stride
        axes[axis] = _merged([Run(len(kept), stride * kept.step)])
        return Layout(tuple(axes), self.offset + kept.start * stride)


def _merged(runs: Iterable[Run]) -> tuple[Run, ...]:
    """Joins the runs that continue each other, so that equal orders have equal runs."""
    merged: list[Run] = []
    for run in runs:
        if merged and merged[-1].stride == run.size * run.stride:
            merged[-1] = Run(merged[-1].size * run.size, run.stride)
        elif run.size != 1:
            merged.append(run)
    return tuple(merged)
