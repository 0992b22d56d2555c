"""The records that `MatMulSchedule` fills in, and that the product's kernel takes."""

from typing import Any, NamedTuple

from nntcli.ops.axes import Table, Walk


class Walks(NamedTuple):
    """How each view's offset follows from the index of a loop."""

    out_batch: Walk
    a_batch: Walk
    b_batch: Walk
    out_rows: Walk
    a_rows: Walk
    a_depth: Walk
    b_depth: Walk


class Distant(NamedTuple):
    """A factor that is too large to be cached, and so is worth prefetching."""

    start: Any = None  # None for any other factor
    along: int = 0  # its stride along the depth, in bytes
    across: int = 0  # and from one of a's rows, or of b's columns, to the next


class DistantViews(NamedTuple):
    """The epilogue's views that are too large to be cached, and so are worth prefetching."""

    entries: Table  # each one's address, and the bytes of a value
    size: int


class Strategies(NamedTuple):
    """What the float32 method chooses each block's strategy by. `MatMulSchedule` describes each."""

    thin_run: int
    one_row_depth: int
    unpacked_depth: int
    is_streaming: bool
    is_by_columns: bool
    b_column_stride: int
    b_panel_stride: int


class Division(NamedTuple):
    """How tasks divide the product, besides its `Blocks`. `MatMulSchedule` describes each."""

    inner_batch: int
    task_planes: int
    part_depth: int
    strip_rows: int


class Regions(NamedTuple):
    """Where each piece of a thread's workspace starts, in floats. The first four hold offsets."""

    out_rows: int
    a_rows: int
    a_depth: int
    b_depth: int
    start: int
    scale: int
    shift: int
    packed: int
    sums: int
    slots: int
    end: int
