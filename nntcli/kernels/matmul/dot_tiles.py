"""The register tiles that multiply with dot-product instructions: bfloat16, qint8 and q4_0.

They read b in panels, as `ops/packing.py` describes them. Their sizes and their sums are those of
the float32 tile in `tile.py`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from numba.core import cgutils

from nntcli.kernels.lanes import integers, multiply_add, repeat
from nntcli.kernels.language import (
    FLOAT,
    I16,
    I32,
    I64,
    INT_VECTOR,
    VECTOR,
    Builder,
    Floats,
    instruction,
)
from nntcli.kernels.matmul.dots import dot_bfloat16, dot_int8, start_int8
from nntcli.kernels.matmul.tile import Gathered, Matrix, Registers, emit_tiles
from nntcli.kernels.storage import HALF_BITS, STORAGE
from nntcli.kernels.target import LANES
from nntcli.ops.dtypes import FLOAT16
from nntcli.ops.packing import PANEL_COLUMNS

SCALE, OFFSET, VALUES = range(3)
"""The words of a block of quantized activations: a float32 scale, -128 times the sum of the
values as an int32, and then the values, from -127 to 127, four in a word."""

Q4_0_LINES = 4
Q4_0_WORDS = Q4_0_LINES * PANEL_COLUMNS + PANEL_COLUMNS // 2  # of a block, with its scales


class Panels(NamedTuple):
    """Word `line` of column c is at start[c // 16 * stride + line * 16 + c % 16]."""

    start: Floats  # the words are only moved as floats, never computed with
    stride: int
    left: int  # the first column to multiply; a multiple of the tile's width


@instruction
def multiply_bfloat16_tile(
    build: Builder,
    sums: Matrix,
    initial: Matrix,
    a: Gathered,
    b: Panels,
    height: int,
    width: int,
    lines: int,
) -> None:
    """sums[height, width] = initial[height, width] + a[height, 2 * lines] @ b[2 * lines, width].

    `a.depth` lists the offset of each pair of neighbouring bfloat16 values.
    """

    def emit_sums(tile: Registers) -> None:
        with cgutils.for_range(build, lines) as line:
            offset = build.load(build.gep(a.depth, [line.index]))
            first = build.mul(line.index, I64(PANEL_COLUMNS))
            right = [_load(build, at, INT_VECTOR) for at in _vectors(build, b, first, tile)]
            for row, totals in zip(tile.rows, tile.totals, strict=True):
                left = repeat(build, _load(build, build.gep(row, [offset]), I32))
                for total, vector in zip(totals, right, strict=True):
                    build.store(dot_bfloat16(build, build.load(total), left, vector), total)

    emit_tiles(build, sums, initial, a, height, width, emit_sums)


@instruction
def multiply_qint8_tile(
    build: Builder,
    sums: Matrix,
    initial: Matrix,
    a: Gathered,
    b: Panels,
    height: int,
    width: int,
    blocks: int,
    lines: int,
) -> None:
    """sums[height, width] = initial[height, width] + a[height, blocks] @ b[blocks, width].

    A block has 4 * lines values, and `a.depth` lists the offset of each one's words. The scales of
    b's columns are left to the caller.
    """

    def emit_dots(tile: Registers, block: Any, add_line: Callable[[Any, list[Any]], None]) -> None:
        with cgutils.for_range(build, lines) as line:
            first = build.mul(build.add(build.mul(block, lines), line.index), I64(PANEL_COLUMNS))
            right = [_load(build, at, INT_VECTOR) for at in _vectors(build, b, first, tile)]
            add_line(line.index, right)

    emit_sums = partial(_emit_blocks, build, a, blocks, emit_dots)
    emit_tiles(build, sums, initial, a, height, width, emit_sums)


@instruction
def multiply_q4_0_tile(
    build: Builder,
    sums: Matrix,
    initial: Matrix,
    a: Gathered,
    b: Panels,
    height: int,
    width: int,
    blocks: int,
) -> None:
    """Like `multiply_qint8_tile`, for blocks of 32 values. It applies b's scales."""

    def emit_dots(
        tile: Registers, block: Any, add_line: Callable[[Any, list[Any]], None]
    ) -> list[Any]:
        start = build.mul(block, I64(Q4_0_WORDS))
        with cgutils.for_range(build, I64(Q4_0_LINES)) as line:
            first = build.add(start, build.mul(line.index, I64(PANEL_COLUMNS)))
            words = [_load(build, at, INT_VECTOR) for at in _vectors(build, b, first, tile)]
            # In the upper half of a byte, a value keeps its sign and is 16 times as large.
            for half, shift in enumerate((4, 0)):
                right = [
                    build.and_(build.shl(vector, integers(shift)), integers(-0x0F0F0F10))
                    for vector in words
                ]
                add_line(build.add(build.mul(line.index, I64(2)), I64(half)), right)
        first = build.add(start, I64(Q4_0_LINES * PANEL_COLUMNS))
        halves = (_load(build, at, HALF_BITS) for at in _vectors(build, b, first, tile, I16))
        sixteenth = VECTOR([1 / 16] * LANES)
        return [build.fmul(STORAGE[FLOAT16].widen(build, bits), sixteenth) for bits in halves]

    emit_sums = partial(_emit_blocks, build, a, blocks, emit_dots)
    emit_tiles(build, sums, initial, a, height, width, emit_sums)


def _emit_blocks(
    build: Builder, a: Gathered, blocks: Any, emit_dots: Callable[..., Any], tile: Registers
) -> None:
    """Each block is summed in integers, and then scaled and added to the float32 totals.

    `emit_dots` calls `add_line` with each line of b's block, and may return the columns' scales.
    """
    dots = [[cgutils.alloca_once(build, INT_VECTOR) for _ in row] for row in tile.totals]
    with cgutils.for_range(build, blocks) as block:
        offset = build.load(build.gep(a.depth, [block.index]))
        starts = [build.gep(row, [offset]) for row in tile.rows]

        def repeated(start: Any, word: Any, kind: Any) -> Any:
            return repeat(build, _load(build, build.gep(start, [word]), kind))

        def add_line(line: Any, right: list[Any]) -> None:
            for start, row in zip(starts, dots, strict=True):
                left = repeated(start, build.add(line, I64(VALUES)), I32)
                for dot, vector in zip(row, right, strict=True):
                    build.store(dot_int8(build, build.load(dot), left, vector), dot)

        for start, row in zip(starts, dots, strict=True):
            for dot in row:
                build.store(start_int8(repeated(start, I64(OFFSET), I32)), dot)
        column_scales = emit_dots(tile, block.index, add_line)
        for start, row, totals in zip(starts, dots, tile.totals, strict=True):
            scale = repeated(start, I64(SCALE), FLOAT)
            for vector, (dot, total) in enumerate(zip(row, totals, strict=True)):
                term = build.sitofp(build.load(dot), VECTOR)
                if column_scales:
                    term = build.fmul(term, column_scales[vector])
                multiply_add(build, total, term, scale)


def _vectors(
    build: Builder, b: Panels, first: Any, tile: Registers, item: Any = I32
) -> Iterator[Any]:
    """Where each of the tile's vectors starts, in a line of items at word `first` of the panels."""
    panel, column = build.udiv(b.left, I64(PANEL_COLUMNS)), build.urem(b.left, I64(PANEL_COLUMNS))
    for vector in range(len(tile.totals[0])):
        panels, columns = divmod(vector * LANES, PANEL_COLUMNS)
        start = build.gep(b.start, [build.mul(build.add(panel, I64(panels)), b.stride)])
        line = build.bitcast(build.gep(start, [first]), item.as_pointer())
        yield build.gep(line, [build.add(column, I64(columns))])


def _load(build: Builder, pointer: Any, kind: Any) -> Any:
    return build.load(build.bitcast(pointer, kind.as_pointer()), align=2)
