"""A Map's elements are cut into tiles, and the formula interpreter evaluates a tile at a time."""

from functools import cached_property
from math import gcd
from typing import NamedTuple

from nntcli.kernels.map.routine import Routine, assemble, operand, slot_bytes
from nntcli.kernels.schedule import TASK_FLOATS, WIDEST_VECTOR, Schedule
from nntcli.ops.axes import Axis, Table, axes_of, extent, merge, walk
from nntcli.ops.dividing import ceil_div, even_share, round_up
from nntcli.ops.dtypes import FLOAT32
from nntcli.ops.map import Map

# A tile is large enough to hide the time of choosing an instruction, and small enough for all
# slots together to stay in the level 1 cache.
ALL_SLOTS_FLOATS = 4096
MIN_TILE_FLOATS, MAX_TILE_FLOATS = 512, 2048
MAX_TILE_ROWS = MAX_TILE_FLOATS // WIDEST_VECTOR
MAX_TASKS = 64


class Tiling(NamedTuple):
    """The index space is planes of `rows` x `columns`, cut into tiles of `height` x `width`."""

    rows: int
    columns: int
    height: int
    width: int
    tiles: int
    task_tiles: int
    slot_floats: int


class MapSchedule(Schedule[Map], of=Map):
    @cached_property
    def axes(self) -> list[Axis]:
        """Columns, rows, then planes. Each has the strides of the inputs, then of the outputs."""
        views = self.op.inputs + self.op.outputs
        axes = self._axes_of_pairs or merge(axes_of(*views), leader=len(self.op.inputs))
        if len(axes) > 2 and axes[0].size * axes[1].size < MIN_TILE_FLOATS // 4:
            # The two fastest axes would make tiny tiles, so the longest axis gives the rows.
            longest = max(range(1, len(axes)), key=lambda n: axes[n].size)
            axes.insert(1, axes.pop(longest))
        while len(axes) < 2:
            axes.append(Axis(1, (0,) * len(views)))
        return axes

    @cached_property
    def tiling(self) -> Tiling:
        columns, rows = (axis.size for axis in self.axes[:2])
        tile_floats = self._tile_floats()
        width = min(even_share(columns, tile_floats, WIDEST_VECTOR), columns)
        height = min(_tile_height(tile_floats, width), rows)
        tiles = extent(self.axes[2:]) * ceil_div(rows, height) * ceil_div(columns, width)
        # Expensive functions are worth sharing among threads at a smaller size.
        expensive = sum(line.operation.is_expensive for line in self.op.code.lines)
        task_tiles = ceil_div(TASK_FLOATS // (1 + 3 * expensive), height * width)
        task_tiles = even_share(tiles, max(task_tiles, tiles // MAX_TASKS))
        slot_floats = round_up(height * width + WIDEST_VECTOR - 1, WIDEST_VECTOR)
        return Tiling(rows, columns, height, width, tiles, task_tiles, slot_floats)

    @property
    def tasks(self) -> int:
        return ceil_div(self.tiling.tiles, self.tiling.task_tiles)

    @cached_property
    def routine(self) -> Routine:
        inputs, outputs = self.op.inputs, self.op.outputs
        invariant: frozenset[int] = frozenset()
        if len(self.axes) == 2 and self.tiling.width == self.tiling.columns:
            # Tiles differ only in their rows, so an input that repeats along those never changes.
            row_strides = self.axes[1].strides[: len(inputs)]
            invariant = frozenset(n for n, stride in enumerate(row_strides) if stride == 0)
        # The planner may put the first output in the memory of any input.
        read = {view.tensor for view in inputs}
        unshared = frozenset(n for n, out in enumerate(outputs) if n > 0 and out.tensor not in read)
        return assemble(self.op.code, len(inputs), invariant, unshared)

    @property
    def operands(self) -> Table:
        columns, rows, *planes = self.axes
        # Loading and storing float32 changes no bit, so that is how whole words are copied.
        dtype = FLOAT32 if self.op.copies_integers or self._axes_of_pairs else None
        return Table(
            operand(view, walk(planes, n), rows.strides[n], columns.strides[n], dtype)
            for n, view in enumerate(self.op.inputs + self.op.outputs)
        )

    @property
    def workspace_bytes(self) -> int:
        """A table of a tile's row numbers, and then the slots."""
        return 8 * MAX_TILE_ROWS + slot_bytes(self.routine, self.tiling.slot_floats)

    @property
    def _axes_of_pairs(self) -> list[Axis]:
        """A copy of 16-bit values moves them two at a time if it can, and so converts nothing."""
        (out, *_), inputs = self.op.outputs, self.op.inputs
        dtype = out.tensor.dtype
        if not (dtype.block_bytes == 2 and self.op.is_copy and inputs[0].tensor.dtype is dtype):
            return []
        axes = merge(axes_of(*inputs, out), leader=1)
        if not axes or axes[0].strides != (1, 1) or axes[0].size % 2:
            return []
        columns, *others = axes
        if any(stride % 2 for axis in others for stride in axis.strides):
            return []
        halved = [Axis(size, (source // 2, target // 2)) for size, (source, target) in others]
        return [Axis(columns.size // 2, columns.strides), *halved]

    def _tile_floats(self) -> int:
        if self.op.outputs[0].size < 2 * TASK_FLOATS:
            return MIN_TILE_FLOATS  # filling larger slots with constants would take too long
        slots = assemble(self.op.code, len(self.op.inputs), frozenset()).slots
        multiple = max(ALL_SLOTS_FLOATS // slots // MIN_TILE_FLOATS, 1)
        return min(multiple * MIN_TILE_FLOATS, MAX_TILE_FLOATS)


def _tile_height(tile_floats: int, width: int) -> int:
    """Prefers a tile of whole vectors, because a dense view can then be used without a copy."""
    height = min(tile_floats // width, MAX_TILE_ROWS)
    period = WIDEST_VECTOR // gcd(width, WIDEST_VECTOR)  # the fewest rows that are whole vectors
    if height >= period:
        return height // period * period
    return period if period * width <= MAX_TILE_FLOATS else height
