"""Sums along any axes. Long ones are cut into parts that are added in a fixed order."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

from nntcli.ops.axes import Axis, Walk, axes_of, extent, merge, walk
from nntcli.ops.controls import LOSS
from nntcli.ops.dividing import TASK_FLOATS, WIDEST_VECTOR, ceil_div, even_share
from nntcli.ops.formula import total, value
from nntcli.ops.map import assign
from nntcli.ops.op import Input, Op, Output
from nntcli.ops.tensor import Role, View, new_tensor

MOST_PARTS = 64
LEAST_PART = 64
FEW_TERMS = 4
BLOCK_COLUMNS = 1024
ENOUGH_TASKS = 8

OUT, X = range(2)


def part_size(length: int, width: int) -> int:
    """How many of `length` rows of `width` values go into each partial sum."""
    fitting = TASK_FLOATS // max(width, WIDEST_VECTOR)
    return even_share(length, max(fitting, ceil_div(length, MOST_PARTS), LEAST_PART))


class Summation(NamedTuple):
    """Results are `columns` consecutive values at each kept place. Each sums runs of x."""

    out_kept: Walk
    x_kept: Walk
    columns: int
    runs: Walk
    run_count: int
    run_length: int
    run_stride: int
    blocks: int  # of at most BLOCK_COLUMNS results


class Sum(Op, kernel="add_up"):
    """Along the axes of x where `out`, broadcast to its shape, repeats."""

    out: Output
    x: Input
    squared: bool = False

    @cached_property
    def axes(self) -> tuple[list[Axis], list[Axis]]:
        """The kept ones and the summed ones."""
        axes = merge(axes_of(self.out.broadcast(self.x.shape), self.x), leader=X)
        return [a for a in axes if a.strides[OUT]], [a for a in axes if not a.strides[OUT]]

    @cached_property
    def summation(self) -> Summation:
        kept, summed = self.axes
        run, *runs = summed or [Axis(1, (0, 0))]
        columns = kept[0].size if kept and kept[0].strides == (1, 1) else 1
        kept = kept[columns > 1 :]
        blocks = extent(kept) * ceil_div(columns, BLOCK_COLUMNS)
        places = walk(kept, OUT), walk(kept, X), columns
        return Summation(*places, walk(runs, X), extent(runs), run.size, run.strides[X], blocks)

    @property
    def task_blocks(self) -> int:
        return ceil_div(self.summation.blocks, ceil_div(self.x.size, TASK_FLOATS))

    @property
    def tasks(self) -> int:
        return ceil_div(self.summation.blocks, self.task_blocks)

    @property
    def workspace_bytes(self) -> int:
        return 4 * BLOCK_COLUMNS

    def in_parts(self) -> Iterator[Op]:
        """Itself, or ops that cut its longest summed axis, for more tasks and less rounding."""
        kept, summed = self.axes
        if extent(summed) <= FEW_TERMS and not self.squared and kept:
            yield self._as_formula()
            return
        longest = max(summed, key=lambda axis: axis.size, default=Axis(1, (0, 0)))
        size = part_size(longest.size, self.x.size // longest.size)
        if longest.size == self.x.size:  # one run, whose values fill whole vectors
            size = max(size, min(TASK_FLOATS, longest.size))
        if size == longest.size or self.tasks >= ENOUGH_TASKS:
            yield self
            return
        axes = [longest, *(axis for axis in summed if axis is not longest), *reversed(kept)]
        x = self.x._replace(
            shape=tuple(a.size for a in axes), strides=tuple(a.strides[X] for a in axes)
        )
        shape = (1,) * len(summed) + x.shape[len(summed) :]
        out = self.out._replace(shape=shape, strides=tuple(a.strides[OUT] for a in axes))
        whole, rest = divmod(longest.size, size)
        name = f"{out.tensor.name}:partials"
        partials = new_tensor(name, (whole + bool(rest), *shape[1:]), Role.WORKSPACE)
        even = x.slice(0, range(whole * size)).split(0, whole)
        yield replace(self, out=partials.slice(0, range(whole)).split(0, whole), x=even)
        if rest:
            last = x.slice(0, range(whole * size, longest.size))
            yield replace(self, out=partials.slice(0, range(whole, whole + 1)), x=last)
        yield Sum(out, partials)

    def _as_formula(self) -> Op:
        kept, summed = self.axes
        shape = tuple(a.size for a in kept)
        out_strides, strides = zip(*(a.strides for a in kept), strict=True)
        places = product(*(range(0, a.size * a.strides[X], a.strides[X]) for a in summed))
        terms = (
            View(self.x.tensor, shape, strides, self.x.offset + sum(place)) for place in places
        )
        return assign(self.out._replace(shape=shape, strides=out_strides), total(terms))


def add_to_loss(x: View, factor: float, squared: bool = False) -> Iterator[Op]:
    term = new_tensor(f"{x.tensor.name}:sum", (1,), Role.WORKSPACE)
    yield Sum(term, x, squared)
    yield assign(LOSS, value(term) * factor + LOSS)
