"""The matrix product, over strided views: dense layers and convolutions are both this one op."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

from nntcli.ops.axes import Axis, Walk, extent, merge, walk
from nntcli.ops.elementwise import Activation
from nntcli.ops.op import (
    Input,
    MaybeInput,
    MaybeUpdated,
    Op,
    Output,
    ceil_div,
    even_share,
    round_up,
)
from nntcli.ops.reduction import sum_rows
from nntcli.ops.tensor import Role, View, new_tensor

TILE_ROWS = 6
WIDEST_VECTOR = 16
WIDEST_PANEL = 64
"""Every CPU's register tile divides this, so blocks are the same on all of them."""

# A task's sums and its packed part of b, in floats, share the level 2 cache.
SUM_FLOATS = 65536
PACKED_FLOATS = 65536
MOST_DEPTH = 512
MOST_COLUMNS = 320
WANTED_TASKS = 8
LEAST_TASK_WORK = 300_000  # multiply-adds

OUT, A, B = range(3)


class Indices(NamedTuple):
    """A product's axes, sorted by the views that have them."""

    batch: list[Axis]  # all three
    rows: list[Axis]  # out and a
    columns: Axis  # out and b; consecutive in out
    depth: list[Axis]  # a and b; summed over


class Blocks(NamedTuple):
    """A task computes `rows` x `columns` of one of `parts` of the depth, `depth` at a time."""

    rows: int
    columns: int
    depth: int
    parts: int


class MatMul(Op, kernel="matmul"):
    """out = activation(a @ b + bias + addend), where `addend` is laid out like `out`.

    With `coefficients`, the product is a gradient that is never stored: `out` is the weight, and
    is updated as by `ApplyGradient`. With several `blocks.parts`, each writes its own copy of out.
    """

    out: Output
    a: Input
    b: Input
    indices: Indices
    blocks: Blocks
    bias: MaybeInput = None
    addend: MaybeInput = None
    activation: Activation = Activation.NONE
    coefficients: MaybeInput = None
    decay: float = 0.0
    first_moment: MaybeUpdated = None
    second_moment: MaybeUpdated = None

    @cached_property
    def sizes(self) -> "Sizes":
        batch, rows, columns, depth = self.indices
        return Sizes(extent(batch), extent(rows), columns.size, extent(depth))

    @property
    def tasks(self) -> int:
        return _count_blocks(self.sizes, self.blocks.rows, self.blocks.columns) * self.blocks.parts

    @property
    def label(self) -> str:
        return f"{self.kernel}+update" if self.coefficients else super().label

    @property
    def walks(self) -> "Walks":
        batch, rows, _, depth = self.indices
        return Walks(
            *(walk(batch, view) for view in (OUT, A, B)),
            *(walk(rows, view) for view in (OUT, A)),
            *(walk(depth, view) for view in (A, B)),
        )

    @property
    def b_column_stride(self) -> int:
        return self.indices.columns.strides[B]

    @property
    def regions(self) -> "Regions":
        rows, columns, depth, _ = self.blocks
        sum_rows = rows if depth < self.sizes.depth else TILE_ROWS
        floats = (2 * rows, 2 * rows, 2 * depth, 2 * depth, columns, depth * columns)
        starts = [0]
        for size in (*floats, sum_rows * columns):
            starts.append(starts[-1] + round_up(size, WIDEST_VECTOR))
        return Regions(*starts)

    @property
    def workspace_bytes(self) -> int:
        return 4 * self.regions.end


class Sizes(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int


class Walks(NamedTuple):
    out_batch: Walk
    a_batch: Walk
    b_batch: Walk
    out_rows: Walk
    a_rows: Walk
    a_depth: Walk
    b_depth: Walk


class Regions(NamedTuple):
    """Where each piece of a thread's workspace starts, in floats. The first four hold offsets."""

    out_rows: int
    a_rows: int
    a_depth: int
    b_depth: int
    bias: int
    packed: int
    sums: int
    end: int


def matmul(
    formula: str, out: View, a: View, b: View, bias: View | None = None, accumulate: bool = False
) -> Iterator[Op]:
    """Einstein summation such as "ru <- rw, wu", with a letter for each axis of out, a and b.

    The axes that only `out` and `b` have must be the fastest of `out`; `bias` runs along them.
    """
    indices = _sort_axes(formula, out, a, b)
    batch, rows, columns, depth = indices
    sizes = Sizes(extent(batch), extent(rows), columns.size, extent(depth))
    blocks = choose_blocks(sizes, may_split=out.is_dense)
    addend = out if accumulate else None
    if blocks.parts == 1:
        yield MatMul(out, a, b, indices, blocks, bias, addend)
        return
    partials = new_tensor(f"{out.tensor.name}:partials", (blocks.parts, out.size), Role.WORKSPACE)
    yield MatMul(partials, a, b, indices, blocks, bias)
    yield from sum_rows(out, partials, addend)


def _sort_axes(formula: str, *views: View) -> Indices:
    letters = formula.replace("<-", " ").replace(",", " ").split()
    groups: dict[tuple[bool, ...], list[Axis]] = {}
    for letter in dict.fromkeys("".join(letters)):
        places = [word.find(letter) for word in letters]
        found = list(zip(views, places, strict=True))
        (size,) = {view.shape[place] for view, place in found if place >= 0}
        strides = tuple(view.strides[place] if place >= 0 else 0 for view, place in found)
        groups.setdefault(tuple(place >= 0 for place in places), []).append(Axis(size, strides))
    (columns,) = merge(groups.get((True, False, True), ()), OUT) or [Axis(1, (1, 0, 1))]
    assert columns.strides[OUT] == 1
    return Indices(
        merge(groups.get((True, True, True), ()), OUT),
        merge(groups.get((True, True, False), ()), OUT),
        columns,
        merge(groups.get((False, True, True), ()), A),
    )


@lru_cache(maxsize=256)
def choose_blocks(sizes: Sizes, may_split: bool) -> Blocks:
    """The largest blocks that fit the cache, cut further until threads have enough tasks."""
    batch, rows, columns, depth = sizes
    block_columns = even_share(columns, MOST_COLUMNS, WIDEST_PANEL)
    block_columns = min(block_columns, round_up(columns, WIDEST_VECTOR))
    block_rows = even_share(rows, SUM_FLOATS // max(block_columns, WIDEST_PANEL), TILE_ROWS)
    work = batch * rows * round_up(columns, WIDEST_VECTOR) * depth
    wanted = min(WANTED_TASKS, work // LEAST_TASK_WORK)
    parts = 1
    while (tasks := _count_blocks(sizes, block_rows, block_columns) * parts) < wanted:
        if may_split and depth // parts >= 4 * max(MOST_DEPTH, min(rows, columns)):
            parts *= 2
        elif block_columns > WIDEST_PANEL and block_rows < 4 * block_columns:
            block_columns = round_up(block_columns // 2, WIDEST_PANEL)
        elif block_rows > 16 * TILE_ROWS or (tasks == 1 and block_rows > TILE_ROWS):
            block_rows = round_up(block_rows // 2, TILE_ROWS)
        else:
            break
    most_depth = min(MOST_DEPTH, PACKED_FLOATS // block_columns)
    block_depth = even_share(max(ceil_div(depth, parts), 1), most_depth, WIDEST_VECTOR)
    return Blocks(block_rows, block_columns, block_depth, parts)


def _count_blocks(sizes: Sizes, block_rows: int, block_columns: int) -> int:
    return sizes.batch * ceil_div(sizes.rows, block_rows) * ceil_div(sizes.columns, block_columns)
