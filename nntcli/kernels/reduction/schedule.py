"""How a Sum is divided. A long one is cut into partial sums, which are added in a fixed order."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

from nntcli.kernels.schedule import TASK_FLOATS, WIDEST_VECTOR, Schedule
from nntcli.ops.axes import Axis, Walk, axes_of, extent, merge, walk
from nntcli.ops.dividing import ceil_div, even_share
from nntcli.ops.formula import total
from nntcli.ops.map import assign
from nntcli.ops.op import Op
from nntcli.ops.reduction import Sum
from nntcli.ops.tensor import Role, View, new_tensor

MAX_FORMULA_TERMS = 4
"""A sum of so few terms is written as a Map, which can be fused with its neighbours."""
BLOCK_COLUMNS = 1024
ENOUGH_TASKS = 8
MAX_PARTS = 64
MIN_PART_ROWS = 64

OUT, X = range(2)  # the order of an axis's strides
SINGLE = Axis(1, (0, 0))


def part_size(length: int, width: int) -> int:
    """How many of `length` rows of `width` values go into each partial sum."""
    task_rows = TASK_FLOATS // max(width, WIDEST_VECTOR)
    return even_share(length, max(task_rows, ceil_div(length, MAX_PARTS), MIN_PART_ROWS))


class Summation(NamedTuple):
    """out[kept, columns] = x[kept, runs, run_length, columns], summed over the two middle axes."""

    out_kept: Walk
    x_kept: Walk
    columns: int  # consecutive in both views
    runs: Walk
    run_count: int
    run_length: int
    run_stride: int
    blocks: int  # of at most BLOCK_COLUMNS results


class SumSchedule(Schedule[Sum], of=Sum):
    @cached_property
    def axes(self) -> tuple[list[Axis], list[Axis]]:
        """The kept axes and the summed axes, each fastest first."""
        out, x = self.op.out, self.op.x
        axes = merge(axes_of(out.broadcast(x.shape), x), leader=X)
        return [a for a in axes if a.strides[OUT]], [a for a in axes if not a.strides[OUT]]

    @cached_property
    def summation(self) -> Summation:
        kept, summed = self.axes
        run, *runs = summed or [SINGLE]
        columns = 1
        if kept and kept[0].strides == (1, 1):
            columns, kept = kept[0].size, kept[1:]
        return Summation(
            out_kept=walk(kept, OUT),
            x_kept=walk(kept, X),
            columns=columns,
            runs=walk(runs, X),
            run_count=extent(runs),
            run_length=run.size,
            run_stride=run.strides[X],
            blocks=extent(kept) * ceil_div(columns, BLOCK_COLUMNS),
        )

    @property
    def task_blocks(self) -> int:
        return ceil_div(self.summation.blocks, ceil_div(self.op.x.size, TASK_FLOATS))

    @property
    def tasks(self) -> int:
        return ceil_div(self.summation.blocks, self.task_blocks)

    @property
    def workspace_bytes(self) -> int:
        return 4 * BLOCK_COLUMNS

    def expand(self) -> Iterator[Op]:
        """Cutting the longest summed axis into parts gives more tasks, and less rounding error."""
        kept, summed = self.axes
        if kept and extent(summed) <= MAX_FORMULA_TERMS and not self.op.squared:
            yield self._as_formula()
            return
        longest = max(summed, key=lambda axis: axis.size, default=SINGLE)
        size = part_size(longest.size, self.op.x.size // longest.size)
        if longest.size == self.op.x.size:  # one run, whose values fill whole vectors
            size = max(size, min(TASK_FLOATS, longest.size))
        if size == longest.size or self.tasks >= ENOUGH_TASKS:
            yield self.op
        else:
            yield from self._partial_sums(longest, size)

    def _partial_sums(self, longest: Axis, size: int) -> Iterator[Op]:
        """Sums of `size` steps along the longest axis, one of the rest, and the sum of those."""
        kept, summed = self.axes
        axes = [longest, *(axis for axis in summed if axis is not longest), *reversed(kept)]
        x = self.op.x._replace(
            shape=tuple(a.size for a in axes), strides=tuple(a.strides[X] for a in axes)
        )
        shape = (1,) * len(summed) + x.shape[len(summed) :]
        out = self.op.out._replace(shape=shape, strides=tuple(a.strides[OUT] for a in axes))
        whole, parts = longest.size // size, ceil_div(longest.size, size)
        partials = new_tensor(f"{out.tensor.name}:partials", (parts, *shape[1:]), Role.WORKSPACE)
        even = x.slice(0, range(whole * size)).split(0, whole)
        yield replace(self.op, out=partials.slice(0, range(whole)).split(0, whole), x=even)
        if parts > whole:
            rest = x.slice(0, range(whole * size, longest.size))
            yield replace(self.op, out=partials.slice(0, range(whole, parts)), x=rest)
        yield Sum(out, partials)

    def _as_formula(self) -> Op:
        kept, summed = self.axes
        out, x = self.op.out, self.op.x
        shape = tuple(a.size for a in kept)
        out_strides, strides = zip(*(a.strides for a in kept), strict=True)
        offsets = product(*(range(0, a.size * a.strides[X], a.strides[X]) for a in summed))
        terms = (View(x.tensor, shape, strides, x.offset + sum(each)) for each in offsets)
        return assign(out._replace(shape=shape, strides=out_strides), total(terms))
