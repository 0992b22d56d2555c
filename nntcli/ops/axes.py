"""The axes that several views of one shape have in common, reduced to as few as possible."""

from collections.abc import Iterable
from math import prod
from typing import Any, NamedTuple

from nntcli.ops.tensor import View


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each view


class Table(tuple[Any, ...]):
    """Numbers, views and tables, which a kernel receives as a pointer to their words."""


class Float64Table(Table):
    """Floats, which a kernel reads as float64."""


class Walk(Table):
    """One view's strides: the number of axes, then each one's size and stride, fastest first."""


def merge(axes: Iterable[Axis], leader: int) -> list[Axis]:
    """Sorts axes fastest first for view `leader`, and joins those contiguous in every view."""
    merged: list[Axis] = []
    for axis in sorted((a for a in axes if a.size != 1), key=lambda a: abs(a.strides[leader])):
        if merged and axis.strides == tuple(merged[-1].size * s for s in merged[-1].strides):
            merged[-1] = Axis(merged[-1].size * axis.size, merged[-1].strides)
        else:
            merged.append(axis)
    return merged


def axes_of(*views: View) -> list[Axis]:
    """The axes of views that have one shape."""
    return list(map(Axis, views[0].shape, zip(*(view.strides for view in views), strict=True)))


def extent(axes: Iterable[Axis]) -> int:
    """The number of elements."""
    return prod(axis.size for axis in axes)


def walk(axes: list[Axis], view: int) -> Walk:
    """The `Walk` of view number `view` along the axes."""
    pairs = [(axis.size, axis.strides[view]) for axis in axes] or [(1, 0)]
    return Walk((len(pairs), *(number for pair in pairs for number in pair)))
