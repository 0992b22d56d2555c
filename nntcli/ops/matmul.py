"""The matrix product, over strided views: dense, convolution and attention layers share it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import pairwise
from math import prod
from typing import NamedTuple

from nntcli.ops.axes import Axis, Walk, extent, merge, walk
from nntcli.ops.blocking import (
    TILE_ROWS,
    WIDEST_PANEL,
    Blocks,
    Sizes,
    Usage,
    choose_blocks,
    count_blocks,
    is_thin,
    planes_in_task,
    waits_for_memory,
)
from nntcli.ops.dividing import CACHED_FLOATS, WIDEST_VECTOR, ceil_div, regions, round_up
from nntcli.ops.dtypes import FLOAT32
from nntcli.ops.formula import PRODUCT
from nntcli.ops.map import assign, slot_bytes
from nntcli.ops.op import Input, MaybeInput, Op
from nntcli.ops.product import Product
from nntcli.ops.tensor import Role, View, new_tensor

MOST_UNPACKED_ROWS = 32
STRIP_FLOATS = 768

OUT, A, B = range(3)


class Indices(NamedTuple):
    """A product's axes, sorted by how the kernel walks them."""

    batch: list[Axis]
    rows: list[Axis]  # of out and a alone
    columns: Axis  # consecutive in out, and so the direction of the vectors
    depth: list[Axis]  # of a and b alone; summed over


@lru_cache(maxsize=256)
def _sort_axes(
    letters: tuple[str, ...], layouts: tuple[tuple[Sequence[int], Sequence[int]], ...]
) -> Indices:
    """From the letters, the shapes and the strides of out, a and b."""
    groups: dict[tuple[bool, ...], list[Axis]] = {}
    for letter in dict.fromkeys("".join(letters)):
        places = [word.find(letter) for word in letters]
        found = list(zip(layouts, places, strict=True))
        (size,) = {shape[place] for (shape, _), place in found if place >= 0}
        strides = tuple(own[place] if place >= 0 else 0 for (_, own), place in found)
        groups.setdefault(tuple(place >= 0 for place in places), []).append(Axis(size, strides))
    batch = merge([*groups.get((True, False, True), ()), *groups.get((True, True, True), ())], OUT)
    is_vector = batch and batch[0].strides[OUT] == 1 and batch[0].strides[A] == 0
    columns = batch.pop(0) if is_vector else Axis(1, (1, 0, 1))
    rows = merge(groups.get((True, True, False), ()), OUT)
    return Indices(batch, rows, columns, merge(groups.get((False, True, True), ()), A))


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
    slots: int
    end: int


class MatMul(Product, kernel="matmul"):
    """a @ b + bias. Made by `matmul`."""

    letters: tuple[str, ...]  # of the axes of out, a and b
    a: Input
    b: Input
    bias: MaybeInput = None
    is_shared: bool = True  # among threads
    is_b_updated: bool = False  # in each step
    b_panel_stride: int = WIDEST_PANEL
    """From one WIDEST_PANEL of b's columns to the next. Only `with_panels` sets them apart."""

    @property
    def flops(self) -> int:
        return 2 * prod(self.sizes)

    @cached_property
    def indices(self) -> Indices:
        views = self.out, self.a, self.b
        return _sort_axes(self.letters, tuple((view.shape, view.strides) for view in views))

    @cached_property
    def sizes(self) -> Sizes:
        batch, rows, columns, depth = self.indices
        return Sizes(extent(batch), extent(rows), columns.size, extent(depth))

    @property
    def inner_batch(self) -> int:
        """The products whose rows interleave, as a pixel's groups do. Their tasks are neighbours,
        so that one thread gets them, and no cache line of the output goes back and forth."""
        batch, rows, *_ = self.indices
        return extent(axis for axis in batch if rows and axis.strides[OUT] < rows[0].strides[OUT])

    @property
    def blocks(self) -> Blocks:
        return self._blocks(self.is_split)

    def _blocks(self, may_split: bool) -> Blocks:
        usage = Usage(
            may_split=may_split,
            is_shared=self.is_shared,
            is_streaming=self.is_streaming,
            reads_updated_rows=self.is_b_updated and self.b_column_stride == 1,
            is_update=bool(self.weight),
            is_interleaved=self.inner_batch > 1,
        )
        return choose_blocks(self.sizes, usage)

    @property
    def wanted_parts(self) -> int:
        return self._blocks(may_split=self.out.is_dense).parts

    @property
    def tasks(self) -> int:
        rows, columns, _, parts = self.blocks
        return ceil_div(count_blocks(self.sizes, rows, columns) * parts, self.task_planes)

    @property
    def task_planes(self) -> int:
        return planes_in_task(self.sizes, self.blocks)

    @cached_property
    def walks(self) -> Walks:
        batch, rows, _, depth = self.indices
        return Walks(
            walk([*batch, Axis(self.blocks.parts, (self.out.size,))], OUT),
            *(walk(batch, view) for view in (A, B)),
            *(walk(rows, view) for view in (OUT, A)),
            *(walk(depth, view) for view in (A, B)),
        )

    @property
    def bias_size(self) -> int:
        return self.bias.size if self.bias else 1

    @property
    def b_column_stride(self) -> int:
        return self.indices.columns.strides[B]

    @property
    def thin_run(self) -> int:
        """The length of a's runs of depth, if vectors had better follow those than the columns."""
        run, strides = self.indices.depth[0] if self.indices.depth else Axis(1, (0, 0, 0))
        is_packed = self.sizes.rows > MOST_UNPACKED_ROWS  # the thin kernel reads only a packed b
        return run if is_packed and strides[A] == 1 and is_thin(self.sizes.columns, run) else 0

    @property
    def unpacked_b(self) -> View | None:
        """b, if it can be read where it lies, and too few rows use it for packing to pay."""
        b = self.b
        is_even = all(
            slower.strides[B] == faster.size * faster.strides[B]
            for faster, slower in pairwise(self.indices.depth)
        )
        is_plain = self.b_column_stride == 1 and is_even and b.tensor.dtype is FLOAT32
        is_little_used = self.sizes.rows <= MOST_UNPACKED_ROWS
        assert (is_plain and is_little_used) or self.b_panel_stride == WIDEST_PANEL
        return b if is_plain and is_little_used else None

    @property
    def unpacked_depth(self) -> int:
        """Whole vectors are read, so the last rows of b are packed if they would overhang it."""
        if not (b := self.unpacked_b):
            return 0
        overhang, stride = -self.sizes.columns % WIDEST_VECTOR, self.walks.b_depth[2]
        # Only a matrix may overhang into the rest of its tensor, for a `Scan` moves other views.
        if not overhang or (len(b.shape) == 2 and b.reach[1] + overhang < b.tensor.size):
            return self.sizes.depth
        return self.sizes.depth - ceil_div(overhang, stride) if stride > 0 else 0

    @property
    def is_streaming(self) -> bool:
        is_plain = bool(self.unpacked_b) and self.b_panel_stride == WIDEST_PANEL
        return is_plain and self.is_shared and waits_for_memory(self.sizes)

    @property
    def distant_out(self) -> View | None:
        """The output, if it is too large to be cached and so is worth fetching ahead."""
        is_large = self.out.tensor.size > CACHED_FLOATS and self.out.tensor.dtype is FLOAT32
        return self.out if is_large and not self.weight else None

    @property
    def planes(self) -> Walk:
        return self.walks.out_batch

    @property
    def strip_rows(self) -> int:
        """Those that are finished together: enough to outweigh interpreting the epilogue."""
        rows, columns, *_ = self.blocks
        return min(max(STRIP_FLOATS // (TILE_ROWS * columns), 1) * TILE_ROWS, rows)

    @cached_property
    def regions(self) -> Regions:
        rows, columns, depth, _ = self.blocks
        tables = (2 * rows, 2 * rows, 2 * depth, 2 * depth)
        sums = columns * (rows if depth < self.sizes.depth else self.strip_rows)
        slots = slot_bytes(self.routine, self.strip_rows * columns) // 4
        return Regions(*regions(*tables, columns, depth * columns, sums, slots))

    @property
    def workspace_bytes(self) -> int:
        return 4 * self.regions.end

    def with_panels(self) -> tuple[list[Op], "MatMul"]:
        """Ops that copy a matrix b into panels, which are read fastest, and itself using those."""
        order = (1, 0) if self.letters[2][0] == self.letters[0][-1] else (0, 1)
        b = self.b.transpose(*order)
        depth, columns = b.shape
        width, (whole, rest) = WIDEST_PANEL, divmod(columns, WIDEST_PANEL)
        pitch = min(round_up(columns, WIDEST_VECTOR), width)
        shape = depth, whole + bool(rest), pitch
        panels = new_tensor(f"{b.tensor.name}:panels", shape, Role.WORKSPACE, layout=(1, 0, 2))
        copies: list[Op] = []
        if whole:
            source = b.slice(1, range(whole * width)).split(1, whole)
            copies.append(assign(panels.slice(1, range(whole)), source))
        if rest:
            last = panels.slice(1, range(whole, whole + 1)).slice(2, range(rest))
            copies.append(assign(last, b.slice(1, range(whole * width, columns)).split(1, 1)))
        matrix = View(panels.tensor, b.shape, (pitch, 1)).transpose(*order)
        return copies, replace(self, b=matrix, b_panel_stride=panels.strides[1])


def matmul(
    formula: str, out: View, a: View, b: View, bias: View | None = None, accumulate: bool = False
) -> MatMul:
    """Einstein summation such as "ru <- rw, wu", with a letter for each axis of out, a and b.

    `bias` runs along the fastest axes of `out`, which must be those of `b`.
    """
    out_letters, a_letters, b_letters = formula.replace("<-", " ").replace(",", " ").split()
    epilogue = assign(out, PRODUCT + out if accumulate else PRODUCT)
    op = MatMul(epilogue, (out_letters, a_letters, b_letters), a, b, bias)
    axes = zip(out_letters, out.shape, out.strides, strict=True)
    has_vectors_in_a = any(n > 1 and s == 1 and letter not in b_letters for letter, n, s in axes)
    # Vectors come from b, so the two change places, unless b is one column of a thin product.
    if has_vectors_in_a and bias is None and not (op.sizes.batch == 1 and op.thin_run):
        return MatMul(epilogue, (out_letters, b_letters, a_letters), b, a)
    return op


def linear(
    out: View, x: View, weight: View, bias: View | None = None, accumulate: bool = False
) -> MatMul:
    """x @ weight + bias, on the rows of plain views."""
    rows = out.reshape(-1, weight.shape[1]), x.reshape(-1, weight.shape[0])
    return matmul("ru <- rw, wu", *rows, weight, bias, accumulate)
