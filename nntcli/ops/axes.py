"""Index spaces that several views walk together, reduced to as few axes as possible."""

from collections.abc import Iterable
from math import prod
from typing import NamedTuple


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each view


class Walk(tuple[int, ...]):
    """One view's way through some axes: their number, then size and stride of each, fastest first.

    Kernels receive it as a pointer.
    """


def merge(axes: Iterable[Axis], leader: int) -> list[Axis]:
    """Order axes fastest first for view `leader`, and join those that run on in all views."""
    merged: list[Axis] = []
    for axis in sorted((a for a in axes if a.size != 1), key=lambda a: abs(a.strides[leader])):
        if merged and axis.strides == tuple(merged[-1].size * s for s in merged[-1].strides):
            merged[-1] = Axis(merged[-1].size * axis.size, merged[-1].strides)
        else:
            merged.append(axis)
    return merged


def extent(axes: Iterable[Axis]) -> int:
    return prod(axis.size for axis in axes)


def walk(axes: list[Axis], view: int) -> Walk:
    pairs = [(axis.size, axis.strides[view]) for axis in axes] or [(1, 0)]
    return Walk((len(pairs), *(number for pair in pairs for number in pair)))
