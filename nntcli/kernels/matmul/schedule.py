"""How the CPU runs a matrix product: its loops, its blocks, and which strategy multiplies them."""

from collections.abc import Container, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from nntcli.kernels.matmul.blocking import (
    TILE_ROWS,
    WIDEST_PANEL,
    Blocks,
    Sizes,
    Usage,
    choose_blocks,
    count_tasks,
    is_thin,
    planes_in_task,
    sequential_blocks,
    waits_for_memory,
)
from nntcli.kernels.matmul.loops import OUT, A, B, Layouts, Loops, find_loops
from nntcli.kernels.matmul.parameters import (
    Distant,
    DistantViews,
    Division,
    Regions,
    Strategies,
    Walks,
)
from nntcli.kernels.matmul.product import ProductSchedule
from nntcli.kernels.schedule import CACHED_FLOATS, WIDEST_VECTOR, regions, schedule_of
from nntcli.ops.axes import Axis, Table, Walk, extent, walk
from nntcli.ops.dividing import ceil_div, round_up
from nntcli.ops.dtypes import BFLOAT16, FLOAT32
from nntcli.ops.map import assign
from nntcli.ops.matmul import MatMul
from nntcli.ops.op import Op
from nntcli.ops.tensor import Role, Tensor, View, new_tensor

MAX_UNPACKED_ROWS = 32  # with more rows, packing b pays
STRIP_FLOATS = 768
USUAL_BATCH_ROWS = 512


class Summation(NamedTuple):
    """All that decides the order of a product's additions, and so the bits of its results."""

    parts: int  # of the depth, each with its own partial sums
    part_stride: int  # from one part's sums to the next
    block_depth: int
    thin_run: int
    one_row_depth: int
    is_streaming: bool
    is_by_columns: bool


class Tuning(NamedTuple):
    """`MatMul.tuning`: what the schedule must know besides the op's views."""

    is_shared: bool = True  # threads share the op. In a Scan, each thread may have its own
    is_b_updated: bool = False  # b is a weight that each training step updates
    b_panel_stride: int = WIDEST_PANEL
    """From one WIDEST_PANEL of b's columns to the next. Only `with_packed_b` sets another."""
    summation: Summation | None = None  # of the product that this one is a slice of


DEFAULT_TUNING = Tuning()


class MatMulSchedule(ProductSchedule[MatMul], of=MatMul):
    """Any einsum is run as a[batch, rows, depth] @ b[batch, depth, columns]."""

    @property
    def tuning(self) -> Tuning:
        return self.op.tuning or DEFAULT_TUNING

    @cached_property
    def loops(self) -> Loops:
        return find_loops(self.op.letters, self.layouts)

    @property
    def layouts(self) -> Layouts:
        return tuple((view.shape, view.strides) for view in (self.op.out, self.op.a, self.op.b))

    @cached_property
    def sizes(self) -> Sizes:
        batch, rows, columns, depth = self.loops
        return Sizes(extent(batch), extent(rows), columns.size, extent(depth))

    @cached_property
    def walks(self) -> Walks:
        batch, rows, _, depth = self.loops
        parts = Axis(self.blocks.parts, (self.part_stride,))
        return Walks(
            out_batch=walk([*batch, parts], OUT),
            a_batch=walk(batch, A),
            b_batch=walk(batch, B),
            out_rows=walk(rows, OUT),
            a_rows=walk(rows, A),
            a_depth=walk(depth, A),
            b_depth=walk(depth, B),
        )

    @property
    def part_stride(self) -> int:
        """From one part's partial sums to the next."""
        return self.tuning.summation.part_stride if self.tuning.summation else self.op.out.size

    @property
    def planes(self) -> Walk:
        """A plane is one matrix of the batch, for one part of the depth."""
        return self.walks.out_batch

    @property
    def bias_size(self) -> int:
        """The bias and the scale repeat after this many values of the output."""
        vector = self.op.bias or self.op.scale
        return vector.size if vector else 1

    @property
    def b_column_stride(self) -> int:
        return self.loops.columns.strides[B]

    @property
    def distant_views(self) -> DistantViews:
        epilogue = self.op.epilogue
        views = () if self.op.weight else dict.fromkeys(epilogue.outputs + epilogue.inputs)
        large = [
            (view, view.tensor.dtype.bytes_of(1))
            for view in views
            if view.tensor.size > CACHED_FLOATS and view.tensor.role is not Role.VIRTUAL
        ]
        return DistantViews(Table(large), len(large))

    @property
    def distant_a(self) -> Distant:
        return self._distant(self.op.a, A, self.loops.rows)

    @property
    def distant_b(self) -> Distant:
        """The strategies that read b in place prefetch it themselves."""
        if self.unpacked_b or self.is_by_columns:
            return Distant()
        return self._distant(self.op.b, B, [self.loops.columns])

    def _distant(self, factor: View, number: int, across: list[Axis]) -> Distant:
        """Only a single matrix whose rows or columns are consecutive is prefetched."""
        batch, _, _, depth = self.loops
        if factor.tensor.size <= CACHED_FLOATS or batch or len(across) != 1 or len(depth) != 1:
            return Distant()
        strides = depth[0].strides[number], across[0].strides[number]
        if min(strides) != 1:
            return Distant()
        return Distant(factor, *map(factor.tensor.dtype.bytes_of, strides))

    @property
    def summation(self) -> Summation:
        return self.tuning.summation or Summation(
            parts=self.blocks.parts,
            part_stride=self.part_stride,
            block_depth=self.blocks.depth,
            thin_run=self.thin_run,
            one_row_depth=self.one_row_depth,
            is_streaming=self.is_streaming,
            is_by_columns=self.is_by_columns,
        )

    def expand(self) -> Iterator[Op]:
        if self.tuning.summation:  # a slice is made from an op that is already expanded
            return iter([self.op])
        op = oriented(self.op)
        if op.precision is BFLOAT16:
            from nntcli.kernels.matmul.dot_schedule import in_bfloat16

            op = in_bfloat16(op)
        return super().expand() if op is self.op else schedule_of(op).expand()

    # Blocks and tasks.

    @cached_property
    def blocks(self) -> Blocks:
        if not (fixed := self.tuning.summation):
            return self._choose_blocks(may_split=self.op.is_split)
        depth = min(fixed.block_depth, round_up(self.sizes.depth, WIDEST_VECTOR))
        return self._choose_blocks(may_split=False)._replace(depth=depth, parts=fixed.parts)

    @property
    def wanted_parts(self) -> int:
        may_split = self.op.out.is_dense and not self.op.is_batch_invariant
        return self._choose_blocks(may_split=may_split).parts

    def _choose_blocks(self, may_split: bool) -> Blocks:
        usage = Usage(
            may_split=may_split,
            is_shared=self.tuning.is_shared,
            is_streaming=self.is_streaming,
            reads_updated_rows=self.tuning.is_b_updated and self.b_column_stride == 1,
            is_update=bool(self.op.weight),
            is_interleaved=self.inner_batch > 1,
            packs_a=self.packs_a,
            is_b_packed=False,
            word_values=1,
        )
        blocks = self.blocks_for(self.sizes, usage)
        if not self.op.is_batch_invariant:
            return blocks
        # Each block's sum is rounded by itself, so all batches take the depth of one usual size.
        usual = self.blocks_for(self.sizes._replace(rows=USUAL_BATCH_ROWS), usage)
        return blocks._replace(depth=usual.depth)

    @property
    def packs_a(self) -> bool:
        """Whether each task must pack a, or gather it with a stride, which costs about as much."""
        return not self.loops.depth or self.loops.depth[0].strides[A] != 1

    def blocks_for(self, sizes: Sizes, usage: Usage) -> Blocks:
        """The other methods override this, to say how their factors are packed."""
        if self.is_by_columns:
            return sequential_blocks(sizes, self.op.b.tensor.dtype.bytes_of(self.op.b.size))
        return choose_blocks(sizes, usage)

    @cached_property
    def inner_batch(self) -> int:
        """How many matrices of the batch interleave their rows, as a convolution's groups do.

        Their tasks are neighbours, so that one thread gets them all, and no cache line of the
        output moves back and forth between cores.
        """
        batch, rows = self.loops.batch, self.loops.rows
        if not rows:
            return 1
        return extent(axis for axis in batch if axis.strides[OUT] < rows[0].strides[OUT])

    @property
    def task_planes(self) -> int:
        """How many planes one task takes."""
        return planes_in_task(self.sizes, self.blocks)

    @property
    def part_depth(self) -> int:
        return ceil_div(self.sizes.depth, self.blocks.parts)

    @property
    def division(self) -> Division:
        return Division(self.inner_batch, self.task_planes, self.part_depth, self.strip_rows)

    @property
    def tasks(self) -> int:
        return ceil_div(count_tasks(self.sizes, self.blocks), self.task_planes)

    @property
    def strip_rows(self) -> int:
        """The rows that are finished together: enough to outweigh interpreting the epilogue."""
        tiles = max(STRIP_FLOATS // (TILE_ROWS * self.blocks.columns), 1)
        return min(tiles * TILE_ROWS, self.blocks.rows)

    @cached_property
    def regions(self) -> Regions:
        rows, columns, depth, _ = self.blocks
        offsets = (2 * rows, 2 * rows, 2 * depth, 2 * depth)  # an offset takes two floats
        sums = columns * (rows if depth < self.sizes.depth else self.strip_rows)
        slots = self.epilogue_floats(self.strip_rows * columns)
        vectors = columns, columns, columns
        return Regions(*regions(*offsets, *vectors, self.packed_floats, sums, slots))

    @property
    def packed_floats(self) -> int:
        """The workspace that the method needs for itself."""
        return 0 if self.is_by_columns else self.blocks.depth * self.blocks.columns

    @property
    def workspace_bytes(self) -> int:
        return 4 * self.regions.end

    # The float32 method's strategy.

    @property
    def settings(self) -> Any:
        """What the kernel passes to its method's `prepare`. Each method has its own type."""
        return Strategies(
            thin_run=self.thin_run,
            one_row_depth=self.one_row_depth,
            unpacked_depth=self.unpacked_depth,
            is_streaming=self.is_streaming,
            is_by_columns=self.is_by_columns,
            b_column_stride=self.b_column_stride,
            b_panel_stride=self.tuning.b_panel_stride,
        )

    @property
    def thin_run(self) -> int:
        """For the thin strategy, how many values of a are consecutive along the depth; else 0."""
        if self.tuning.summation:
            return self.tuning.summation.thin_run
        if not self.loops.depth or self.sizes.rows <= MAX_UNPACKED_ROWS:  # it needs a packed b
            return 0
        run, strides = self.loops.depth[0]
        return run if strides[A] == 1 and is_thin(self.sizes.columns, run) else 0

    @cached_property
    def unpacked_b(self) -> View | None:
        """b, if it can be read in place, and too few rows use it for packing to pay."""
        b = self.op.b
        has_one_pitch = all(
            slower.strides[B] == faster.size * faster.strides[B]
            for faster, slower in pairwise(self.loops.depth)
        )
        is_plain = self.b_column_stride == 1 and has_one_pitch and b.tensor.dtype is FLOAT32
        if is_plain and self.sizes.rows <= MAX_UNPACKED_ROWS:
            return b
        assert self.tuning.b_panel_stride == WIDEST_PANEL
        return None

    @property
    def unpacked_depth(self) -> int:
        """How many rows of b are read in place. Whole vectors are read, which must stay inside."""
        if not (b := self.unpacked_b):
            return 0
        overhang, pitch = -self.sizes.columns % WIDEST_VECTOR, self.walks.b_depth[2]
        # Only a matrix may overhang into the rest of its tensor, since a Scan moves other views.
        if not overhang or (len(b.shape) == 2 and b.reach[1] + overhang < b.tensor.size):
            return self.sizes.depth
        return self.sizes.depth - ceil_div(overhang, pitch) if pitch > 0 else 0

    @property
    def is_streaming(self) -> bool:
        """Whether the product mostly waits for b to come from memory."""
        if self.tuning.summation:
            return self.tuning.summation.is_streaming
        is_plain = bool(self.unpacked_b) and self.tuning.b_panel_stride == WIDEST_PANEL
        return is_plain and self.tuning.is_shared and waits_for_memory(self.sizes)

    @property
    def is_by_columns(self) -> bool:
        """Whether one row meets a large transposed b, as a token meets a tied embedding's table."""
        if self.tuning.summation:
            return self.tuning.summation.is_by_columns
        (batch, rows, columns, depth), summed = self.sizes, self.loops.depth
        if batch * rows > 1 or columns < depth or self.tuning.is_b_updated:
            return False
        is_consecutive = len(summed) == 1 and summed[0].strides[A] == summed[0].strides[B] == 1
        return is_consecutive and waits_for_memory(self.sizes)

    @property
    def one_row_depth(self) -> int:
        """How many rows of b the one-row strategy may take."""
        if self.tuning.summation:
            return self.tuning.summation.one_row_depth
        return self.unpacked_depth if self.sizes.rows == 1 and self.is_streaming else 0


def tuned(op: MatMul, **changes: Any) -> MatMul:
    """The op with those fields of its `Tuning` changed."""
    return replace(op, tuning=(op.tuning or DEFAULT_TUNING)._replace(**changes))


def tuned_for_updates(op: MatMul, updated_weights: Container[Tensor]) -> MatMul:
    op = oriented(op)
    return tuned(op, is_b_updated=True) if op.b.tensor in updated_weights else op


def oriented(op: MatMul) -> MatMul:
    """Vectors are loaded from b, so a and b change places if only a has the output's columns."""
    if op.kernel != MatMul.kernel:  # its method is chosen already
        return op
    out_letters, a_letters, b_letters = op.letters
    axes = zip(out_letters, op.out.shape, op.out.strides, strict=True)
    columns_are_in_a = any(
        size > 1 and stride == 1 and letter not in b_letters for letter, size, stride in axes
    )
    if op.bias or op.scale or not columns_are_in_a:
        return op
    schedule = MatMulSchedule(op)
    if schedule.sizes.batch == 1 and schedule.thin_run:  # b is one column, and vectors come from a
        return op
    return replace(op, letters=(out_letters, b_letters, a_letters), a=op.b, b=op.a)


def with_packed_b(op: MatMul) -> tuple[list[Op], MatMul]:
    """Ops that copy a matrix b into panels, which are read fastest, and the op that reads those."""
    order = (1, 0) if op.letters[B][0] == op.letters[OUT][-1] else (0, 1)
    b = op.b.transpose(*order)
    depth, columns = b.shape
    whole, rest = divmod(columns, WIDEST_PANEL)
    pitch = min(round_up(columns, WIDEST_VECTOR), WIDEST_PANEL)
    shape = depth, ceil_div(columns, WIDEST_PANEL), pitch
    panels = new_tensor(f"{b.tensor.name}:panels", shape, Role.WORKSPACE, layout=(1, 0, 2))
    copies: list[Op] = []
    if whole:
        source = b.slice(1, range(columns - rest)).split(1, whole)
        copies.append(assign(panels.slice(1, range(whole)), source))
    if rest:
        last = panels.slice(1, range(whole, whole + 1)).slice(2, range(rest))
        copies.append(assign(last, b.slice(1, range(columns - rest, columns)).split(1, 1)))
    matrix = View(panels.tensor, b.shape, (pitch, 1)).transpose(*order)
    return copies, tuned(replace(op, b=matrix), b_panel_stride=panels.strides[1])
