"""The products that run on dot-product instructions, and their schedules.

They are cut into tasks and blocks like a float32 product that has as many words along its depth.
"""

from dataclasses import fields
from functools import cached_property
from typing import Any, NamedTuple

from nntcli.kernels.matmul.blocking import (
    GROUP_ROWS,
    MAX_BY_PANELS_ROWS,
    MAX_STREAMING_ROWS,
    Blocks,
    Sizes,
    Usage,
    sequential_blocks,
)
from nntcli.kernels.matmul.loops import A, Layouts
from nntcli.kernels.matmul.parameters import Distant
from nntcli.kernels.matmul.schedule import MatMulSchedule
from nntcli.kernels.schedule import WIDEST_VECTOR, regions
from nntcli.ops.dividing import ceil_div, round_up
from nntcli.ops.dtypes import BFLOAT16, FLOAT32, Q4_0, QINT8, DType
from nntcli.ops.matmul import MatMul
from nntcli.ops.packing import PANEL_COLUMNS, WORD_BYTES, Depth, block_words
from nntcli.ops.tensor import View, dense_strides

PAIRED_TYPES = (FLOAT32, BFLOAT16)
"""What the bfloat16 method can read."""

IN_PLACE, BY_ROWS, BY_DEPTH = range(3)
"""How the bfloat16 method gets a factor's pairs: as they are stored; by interleaving two vectors
that each run across the depth; or by rounding values that are consecutive along the depth."""

MIN_DEPTH = 16
MIN_RUN_VECTORS = 12
"""Packing a run of a's values pays if the tile then spends this many multiply-adds on it."""


class Bfloat16MatMul(MatMul, kernel="matmul_bfloat16"):
    """A product that rounds both factors to bfloat16."""


class PanelMatMul(MatMul):
    """`b` is the words of a chunk. Its letters are those of the depth, and then of the columns."""

    depth: Depth = Depth(0, 0, 0)
    b_dtype: DType = BFLOAT16

    @property
    def flops(self) -> int:
        return 2 * self.out.size * self.depth.size


class Bfloat16PanelMatMul(PanelMatMul, kernel="matmul_bfloat16"):
    """`a` is rounded to bfloat16."""


class Int8MatMul(PanelMatMul, kernel="matmul_int8"):
    """`a` is what `Quantize` wrote, and its last summed axis counts blocks."""


def as_kind(op: MatMul, kind: type[MatMul], **changes: Any) -> MatMul:
    """The same product as an op of another class."""
    return kind(**{each.name: getattr(op, each.name) for each in fields(op)} | changes)


def in_bfloat16(op: MatMul) -> MatMul:
    """The product on the bfloat16 method, if that is quicker; otherwise the op itself."""
    if op.kernel == MatMul.kernel and _gains_from_bfloat16(MatMulSchedule(op)):
        return as_kind(op, Bfloat16MatMul)
    return op


def _gains_from_bfloat16(schedule: MatMulSchedule) -> bool:
    """Whether packing the factors takes less time than the quicker instruction saves."""
    op, sizes = schedule.op, schedule.sizes
    if any(view.tensor.dtype not in PAIRED_TYPES for view in (op.a, op.b)):
        return False
    if schedule.thin_run or schedule.is_by_columns:
        return False
    if schedule.unpacked_b and sizes.rows <= MAX_STREAMING_ROWS:
        return False
    if _has_pairs(schedule):
        return True
    run_vectors = max(_runs_of_a(schedule)) * ceil_div(sizes.columns, WIDEST_VECTOR)
    return sizes.depth >= MIN_DEPTH and run_vectors >= MIN_RUN_VECTORS


def _has_pairs(schedule: MatMulSchedule) -> bool:
    """Whether a is stored as the tile reads it."""
    return schedule.op.a.tensor.dtype is BFLOAT16 and _runs_of_a(schedule)[1] % 2 == 0


def _runs_of_a(schedule: MatMulSchedule) -> tuple[int, int]:
    """How many of a's values are consecutive along its rows, and along the depth."""
    rows, depth = (
        axes[0].size if axes and axes[0].strides[A] == 1 else 1
        for axes in (schedule.loops.rows, schedule.loops.depth)
    )
    return rows, depth


class PairRegions(NamedTuple):
    """Where each piece of the method's workspace starts, in floats."""

    pair_offsets: int
    row_offsets: int
    column_offsets: int
    group: int  # of a's rows. Before that, b's columns are rounded here
    panels: int
    end: int


class Pairing(NamedTuple):
    """How the bfloat16 method gets its factors into pairs. Strides count words."""

    a_order: int
    b_order: int
    group_rows: int  # of a, which are packed together
    row_pitch: int  # of rows that were packed along the depth
    group_stride: int  # of the panels of a
    panel_stride: int  # of the panels of b
    b_column_stride: int  # in b's own values
    regions: PairRegions


class IntegerPanels(NamedTuple):
    """How the integer method reads b."""

    stride: int  # in words, from one panel to the next
    block_words: int
    is_q4_0: bool
    is_by_panels: bool


class DotSchedule(MatMulSchedule):
    """What the bfloat16 and integer methods share. None of the float32 strategies applies."""

    thin_run = one_row_depth = 0
    unpacked_b = None
    is_streaming = is_by_columns = False

    @property
    def is_by_panels(self) -> bool:
        """Whether so few rows only wait for a packed weight, and so read it a panel at a time."""
        return isinstance(self.op, PanelMatMul) and self.sizes.rows <= MAX_BY_PANELS_ROWS

    @property
    def variant(self) -> str:
        """It leaves out the factors' types, which the kernel is told when it runs."""
        choices = super().variant.split(".")
        return ".".join(choice for choice in choices if not choice.startswith(("a=", "b=")))

    @property
    def layouts(self) -> Layouts:
        """Panels have no strides, so a dense matrix of their shape stands in for them."""
        op = self.op
        if not isinstance(op, PanelMatMul):
            return super().layouts
        out_letters, a_letters, b_letters = op.letters
        sizes = dict(zip(out_letters + a_letters, op.out.shape + op.a.shape, strict=True))
        shape = tuple(sizes[letter] for letter in b_letters)
        of_b = shape, dense_strides(shape, range(len(shape)))
        return (op.out.shape, op.out.strides), (op.a.shape, op.a.strides), of_b


class Bfloat16Schedule(DotSchedule, of=Bfloat16MatMul):
    flops_per_second = 2 * MatMulSchedule.flops_per_second
    arithmetic = BFLOAT16

    def blocks_for(self, sizes: Sizes, usage: Usage) -> Blocks:
        in_pairs = usage._replace(is_b_packed=self.b_order == IN_PLACE, word_values=2)
        blocks = super().blocks_for(sizes, in_pairs)
        if self.is_by_panels:
            return sequential_blocks(sizes, self.op.b.tensor.bytes)._replace(depth=blocks.depth)
        return blocks

    @property
    def a(self) -> tuple[View, bool]:
        """The fields of the kernel's `Factor`."""
        return self.op.a, self.op.a.tensor.dtype is BFLOAT16

    @property
    def b(self) -> tuple[View, bool]:
        return self.op.b, self.op.b.tensor.dtype is BFLOAT16

    @property
    def packs_a(self) -> bool:
        return not _has_pairs(self)

    @property
    def a_order(self) -> int:
        if not self.packs_a and self.part_depth % 2 == 0:  # no part starts in the middle of a pair
            return IN_PLACE
        along_rows, along_depth = _runs_of_a(self)
        return BY_ROWS if along_rows > along_depth else BY_DEPTH

    @property
    def b_order(self) -> int:
        return BY_ROWS if self.b_column_stride == 1 else BY_DEPTH

    @cached_property
    def settings(self) -> Pairing:
        lines, columns = ceil_div(self.blocks.depth, 2), self.blocks.columns
        # A spare line keeps neighbouring rows and panels in different sets of the cache.
        row_pitch = round_up(lines, 2 * WIDEST_VECTOR) + WIDEST_VECTOR
        stride = (lines + 1) * PANEL_COLUMNS
        is_packed = self.b_order == IN_PLACE
        sizes = (
            2 * lines,  # an offset takes two floats
            2 * GROUP_ROWS,
            2 * columns,
            GROUP_ROWS * row_pitch,
            0 if is_packed else ceil_div(columns, PANEL_COLUMNS) * stride,
        )
        return Pairing(
            a_order=self.a_order,
            b_order=self.b_order,
            group_rows=GROUP_ROWS if self.a_order == BY_ROWS else self.strip_rows,
            row_pitch=row_pitch,
            group_stride=stride,
            panel_stride=self.op.b.strides[0] if is_packed else stride,
            b_column_stride=self.b_column_stride,
            regions=PairRegions(*regions(*sizes)),
        )

    @property
    def packed_floats(self) -> int:
        return self.settings.regions.end


class Bfloat16PanelSchedule(Bfloat16Schedule, of=Bfloat16PanelMatMul):
    b_order = IN_PLACE
    distant_b = Distant()  # panels are read in order

    @property
    def part_depth(self) -> int:
        return round_up(super().part_depth, 2)


class Int8Schedule(DotSchedule, of=Int8MatMul):
    op: Int8MatMul

    flops_per_second = 4 * MatMulSchedule.flops_per_second
    arithmetic = QINT8
    packed_floats = 0
    packs_a = False
    distant_a = distant_b = Distant()

    def blocks_for(self, sizes: Sizes, usage: Usage) -> Blocks:
        """The op counts its depth in quantized blocks, and `choose_blocks` in values."""
        if self.is_by_panels:
            return sequential_blocks(sizes, self.op.b.tensor.bytes)
        block = self.op.depth.block
        in_values = sizes._replace(depth=sizes.depth * block)
        in_bytes = usage._replace(is_b_packed=True, word_values=WORD_BYTES)
        blocks = super().blocks_for(in_values, in_bytes)
        return blocks._replace(depth=ceil_div(blocks.depth, block))

    @property
    def settings(self) -> IntegerPanels:
        op = self.op
        return IntegerPanels(
            op.b.strides[0],
            block_words(op.b_dtype, op.depth),
            op.b_dtype is Q4_0,
            self.is_by_panels,
        )
