"""The op that evaluates formulas over strided views. It also fills, copies and converts."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from math import gcd
from typing import NamedTuple
from zlib import crc32

from nntcli.ops.axes import Axis, Table, Walk, axes_of, extent, merge, walk
from nntcli.ops.bytecode import Code, Routine, assemble, decode, encode
from nntcli.ops.controls import CLOCK
from nntcli.ops.dividing import TASK_FLOATS, WIDEST_VECTOR, ceil_div, even_share, round_up
from nntcli.ops.dtypes import NOISE, POSITION
from nntcli.ops.formula import Formula, Operation, Term, value
from nntcli.ops.op import Inputs, Op, Outputs
from nntcli.ops.tensor import Layout, Role, Tensor, View, new_tensor

# Each instruction runs over a tile: enough to hide the dispatch, and few enough to stay cached.
SLOTS_FLOATS = 4096
LEAST_TILE, MOST_TILE = 512, 2048
MOST_TILE_ROWS = MOST_TILE // WIDEST_VECTOR
MOST_TASKS = 64


class Source(IntEnum):
    """What a view's values are. The names are those of its tensor's `dtype`."""

    FLOAT32 = 0
    FLOAT16 = 1
    POSITION = 2
    NOISE = 3


class Field(IntEnum):
    """Of a view's entry in a `Map.operands` table."""

    SOURCE = 0
    ADDRESS = 1
    ORIGIN = 2  # of a virtual view
    STREAM = 3
    PLANES = 4
    ROW_STRIDE = 5
    COLUMN_STRIDE = 6


class Tiling(NamedTuple):
    """The index space is planes of `rows` x `columns`, cut into tiles of `height` x `width`."""

    rows: int
    columns: int
    height: int
    width: int
    tiles: int
    task_tiles: int
    slot_floats: int


class Map(Op, kernel="map_tiles"):
    """All its views have one shape. Made by `assign`."""

    outputs: Outputs
    inputs: Inputs
    code: Code

    may_overwrite = ("inputs",)

    @cached_property
    def formulas(self) -> list[Formula]:
        return decode(self.code, self.inputs)

    @property
    def is_copy(self) -> bool:
        return (
            len(self.outputs) == len(self.code.lines) == len(self.reads) == 1
            and not self.is_virtual
        )

    @property
    def is_virtual(self) -> bool:
        return any(view.tensor.role is Role.VIRTUAL for view in self.inputs)

    @property
    def is_flat(self) -> bool:
        """Whether any other walk through the same elements would do as well."""
        first = self.outputs[0]
        return first.is_dense and all(view.walks_like(first) for view in self.inputs + self.outputs)

    @property
    def label(self) -> str:
        return "copy" if self.is_copy else f"map({self.summary})"

    @property
    def summary(self) -> str:
        used = [line.operation for line in self.code.lines if line.operands]
        return " ".join(operation.name.lower() for operation in dict.fromkeys(used))

    @cached_property
    def axes(self) -> list[Axis]:
        """Columns, rows, then planes; with strides for the inputs, then the outputs."""
        views = self.inputs + self.outputs
        axes = merge(axes_of(*views), leader=len(self.inputs))
        if len(axes) > 2 and axes[0].size * axes[1].size < LEAST_TILE // 4:  # too few for a tile
            axes.insert(1, axes.pop(max(range(1, len(axes)), key=lambda n: axes[n].size)))
        return axes + [Axis(1, (0,) * len(views))] * (2 - len(axes))

    @property
    def tile_floats(self) -> int:
        if self.outputs[0].size < 2 * TASK_FLOATS:  # filling slots with constants would dominate
            return LEAST_TILE
        slots = assemble(self.code, len(self.inputs), frozenset()).slots
        return min(max(SLOTS_FLOATS // slots // LEAST_TILE, 1) * LEAST_TILE, MOST_TILE)

    @cached_property
    def tiling(self) -> Tiling:
        columns, rows = (axis.size for axis in self.axes[:2])
        width = min(even_share(columns, self.tile_floats, WIDEST_VECTOR), columns)
        # Rows lie back to back in a slot; if they fill whole vectors, a view can serve as one.
        height = min(self.tile_floats // width, MOST_TILE_ROWS)
        period = WIDEST_VECTOR // gcd(width, WIDEST_VECTOR)
        height = min(
            height // period * period or (period if period * width <= MOST_TILE else height), rows
        )
        tiles = extent(self.axes[2:]) * ceil_div(rows, height) * ceil_div(columns, width)
        # Costly functions are worth sharing among threads at a smaller size.
        functions = sum(line.operation > Operation.FLOOR for line in self.code.lines)
        most_tiles = ceil_div(TASK_FLOATS // (1 + 3 * functions), height * width)
        most_tiles = max(most_tiles, tiles // MOST_TASKS)
        slot_floats = round_up(height * width + WIDEST_VECTOR - 1, WIDEST_VECTOR)
        return Tiling(
            rows, columns, height, width, tiles, even_share(tiles, most_tiles), slot_floats
        )

    @property
    def tasks(self) -> int:
        return ceil_div(self.tiling.tiles, self.tiling.task_tiles)

    @cached_property
    def routine(self) -> Routine:
        is_one_strip = len(self.axes) == 2 and self.tiling.width == self.tiling.columns
        row_strides = self.axes[1].strides[: len(self.inputs)] if is_one_strip else ()
        steady = frozenset(number for number, stride in enumerate(row_strides) if not stride)
        read = {view.tensor for view in self.inputs}  # the planner may put the first output on any
        apart = frozenset(n for n, out in enumerate(self.outputs) if n and out.tensor not in read)
        return assemble(self.code, len(self.inputs), steady, apart)

    @property
    def operands(self) -> Table:
        columns, rows, *planes = self.axes
        return Table(
            operand(view, walk(planes, number), rows.strides[number], columns.strides[number])
            for number, view in enumerate(self.inputs + self.outputs)
        )

    @property
    def workspace_bytes(self) -> int:
        return 8 * MOST_TILE_ROWS + slot_bytes(self.routine, self.tiling.slot_floats)


def operand(view: View, planes: Walk, row_stride: int, column_stride: int) -> tuple[object, ...]:
    """In the order of `Field`."""
    source = Source[view.tensor.dtype.name.upper()]
    address = {Source.POSITION: 0, Source.NOISE: CLOCK}.get(source, view)
    return source, address, view.offset, stream_of(view), planes, row_stride, column_stride


def stream_of(noise: View) -> int:
    """Streams go by name, so adding a layer does not change what the others draw."""
    return crc32(noise.tensor.name.encode())


def slot_bytes(routine: Routine, slot_floats: int) -> int:
    """The slots, and before them a pointer for each."""
    return 8 * round_up(routine.slots, 8) + 4 * routine.slots * slot_floats


def assign(out: View, term: Term) -> Map:
    """Views in the term are broadcast to the shape of `out`."""
    return assign_all({out: term})


def assign_all(terms: Mapping[View, Term]) -> Map:
    """In one pass, in which all terms see the old values."""
    code, inputs = encode([value(term) for term in terms.values()])
    shape = next(iter(terms)).shape
    return Map(tuple(terms), tuple(view.broadcast(shape) for view in inputs), code)


def positions(shape: Sequence[int], axis: int) -> Formula:
    """Each element's index along an axis."""
    tensor = Tensor("position", shape[axis], Role.VIRTUAL, POSITION)
    strides = tuple(int(other == axis) for other in range(len(shape)))
    return value(View(tensor, tuple(shape), strides))


def noise(name: str, shape: Sequence[int], layout: Layout | None = None) -> View:
    """Uniform in [0, 1): a hash of the clock, the name and each element's place.

    So there is no generator to save or to share among threads, and no mask needs to be stored.
    """
    return new_tensor(name, shape, Role.VIRTUAL, layout, NOISE)
