"""The register tiles that multiply with dot-product instructions: bfloat16, qint8 and q4_0.

`ops/packing.py` describes b's panels, and the blocks of a quantized a. The tiles' sizes and their
sums are those of the float32 tile in `tile.py`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from nntcli.kernels.access import emit_prefetch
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
from nntcli.kernels.matmul.blocking import MAX_BY_PANELS_ROWS
from nntcli.kernels.matmul.dots import INT8_DOT, Dot, Grid, bfloat16_dots
from nntcli.kernels.matmul.tile import Gathered, Matrix, Registers, emit_tiles
from nntcli.kernels.storage import HALF_BITS, STORAGE
from nntcli.kernels.target import LANES
from nntcli.ops.dividing import cut, even_share
from nntcli.ops.dtypes import FLOAT16
from nntcli.ops.packing import (
    OFFSET,
    PANEL_COLUMNS,
    Q4_0_LINES,
    Q4_0_VALUE_WORDS,
    Q4_0_WORDS,
    SCALE,
    VALUES,
)

PREFETCH_WORDS_AHEAD = 1536

AddLines = Callable[[Any, Grid], None]
"""Multiplies neighbouring lines of a block of b. It takes the first one's number, and the lines."""


class Panels(NamedTuple):
    """Word `line` of column c is at start[c // 16 * stride + line * 16 + c % 16]."""

    start: Floats  # the words are only moved as floats, never computed with
    stride: int
    left: int  # the first column to multiply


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

    def emit_loop(tile: Registers, dot: Dot) -> None:
        with cgutils.for_range(build, lines) as line:
            offset = build.load(build.gep(a.depth, [line.index]))
            first = build.mul(line.index, I64(PANEL_COLUMNS))
            right = _load_line(build, b, first, tile)
            for row, totals in zip(tile.rows, tile.totals, strict=True):
                left = _load(build, build.gep(row, [offset]), I32)
                for total, vector in zip(totals, right, strict=True):
                    build.store(dot(build.load(total), left, vector), total)

    def emit_sums(tile: Registers) -> None:
        # In a single loop, b's words and their widened halves would not both fit in the registers.
        for dot in bfloat16_dots(build):
            emit_loop(tile, dot)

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

    def emit_dots(tile: Registers, b: Panels, block: Any, add_lines: AddLines) -> None:
        def emit_step(line: Any, count: int) -> None:
            first = build.mul(build.add(build.mul(block, lines), line), I64(PANEL_COLUMNS))
            starts = (build.add(first, I64(later * PANEL_COLUMNS)) for later in range(count))
            add_lines(line, [_load_line(build, b, start, tile) for start in starts])

        step = INT8_DOT.lines
        with cgutils.for_range(build, build.udiv(lines, I64(step))) as loop:
            emit_step(build.mul(loop.index, I64(step)), step)
        if step == 2:
            with build.if_then(build.trunc(lines, ir.IntType(1)), likely=False):
                emit_step(build.sub(lines, I64(1)), 1)

    emit_sums = partial(_emit_blocks, build, a, b, blocks, emit_dots)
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

    def emit_dots(tile: Registers, b: Panels, block: Any, add_lines: AddLines) -> list[Any]:
        start = build.mul(block, I64(Q4_0_WORDS))
        # Each line holds two lines of bytes. A loop unpacks only as many as one instruction takes,
        # since the registers have no room for more.
        for halves in cut(2, INT8_DOT.lines):
            with cgutils.for_range(build, I64(Q4_0_LINES)) as line:
                first = build.add(start, build.mul(line.index, I64(PANEL_COLUMNS)))
                words = _load_line(build, b, first, tile)
                unpacked = [[_as_bytes(build, each, half) for each in words] for half in halves]
                add_lines(build.add(build.mul(line.index, I64(2)), I64(halves.start)), unpacked)
        first = build.add(start, I64(Q4_0_VALUE_WORDS))
        scales = (_load(build, at, HALF_BITS) for at in _vectors(build, b, first, tile, I16))
        sixteenth = VECTOR([1 / 16] * LANES)  # see `_as_bytes`
        return [build.fmul(STORAGE[FLOAT16].widen(build, bits), sixteenth) for bits in scales]

    emit_sums = partial(_emit_blocks, build, a, b, blocks, emit_dots)
    emit_tiles(build, sums, initial, a, height, width, emit_sums)


def _as_bytes(build: Builder, words: Any, half: int) -> Any:
    """16 times the 4-bit value in the lower (0) or upper (1) half of each byte."""
    return build.and_(build.shl(words, integers(4 - 4 * half)), integers(-0x0F0F0F10))


def _emit_blocks(
    build: Builder,
    a: Gathered,
    b: Panels,
    blocks: Any,
    emit_dots: Callable[..., Any],
    tile: Registers,
) -> None:
    """Each block is summed in integers, and then scaled and added to the float32 totals.

    `emit_dots` calls `add_lines` with the lines of b's block, and may return the columns' scales.
    """
    # Totals that find no register are on the stack, where they must not span two cache lines.
    # llvmlite's own `add` refuses an attribute that has a value.
    set.add(build.function.attributes, f"alignstack({4 * LANES})")
    height, width = len(tile.rows), len(tile.totals[0])
    strips = cut(height, even_share(height, INT8_DOT.rows))
    for rows, vectors in product(strips, cut(width, INT8_DOT.vectors)):
        totals = [[tile.totals[row][vector] for vector in vectors] for row in rows]
        part = Registers([tile.rows[row] for row in rows], totals)
        panels = b._replace(left=build.add(b.left, I64(vectors.start * LANES)))
        with cgutils.for_range(build, blocks) as block:
            _emit_block(build, a, block.index, partial(emit_dots, part, panels), part)
        _write(build, part.totals, INT8_DOT.arrange(build, _read(build, part.totals)))


def _emit_block(
    build: Builder, a: Gathered, block: Any, emit_dots: Callable[..., Any], tile: Registers
) -> None:
    offset = build.load(build.gep(a.depth, [block]))
    vectors = len(tile.totals[0])

    def in_each_row(word: Any, kind: Any) -> list[Any]:
        return [_load(build, build.gep(row, [build.add(offset, word)]), kind) for row in tile.rows]

    def repeated(word: int, kind: Any) -> Grid:
        return [[repeat(build, value)] * vectors for value in in_each_row(I64(word), kind)]

    def add_lines(line: Any, right: Grid) -> None:
        left = in_each_row(build.add(line, I64(VALUES)), ir.VectorType(I32, len(right)))
        _write(build, dots, INT8_DOT.add_lines(build, _read(build, dots), left, right))

    dots = [
        [cgutils.alloca_once_value(build, INT8_DOT.start(offsets)) for offsets in row]
        for row in repeated(OFFSET, I32)
    ]
    column_scales = emit_dots(block, add_lines)
    terms = [[build.sitofp(dot, VECTOR) for dot in row] for row in _read(build, dots)]
    if column_scales:
        arranged = INT8_DOT.arrange(build, [column_scales] * len(terms))
        terms = [list(map(build.fmul, *rows)) for rows in zip(terms, arranged, strict=True)]
    scales = INT8_DOT.arrange(build, repeated(SCALE, FLOAT))
    for rows in zip(tile.totals, terms, scales, strict=True):
        for total, term, scale in zip(*rows, strict=True):
            multiply_add(build, total, term, scale)


def _read(build: Builder, variables: Grid) -> Grid:
    return [[build.load(variable) for variable in row] for row in variables]


def _write(build: Builder, variables: Grid, values: Grid) -> None:
    for rows in zip(variables, values, strict=True):
        for variable, value in zip(*rows, strict=True):
            build.store(value, variable)


def _load_line(build: Builder, b: Panels, first: Any, tile: Registers) -> list[Any]:
    vectors = list(_vectors(build, b, first, tile))
    # A product of so few rows goes through the panels one by one, and waits for their memory.
    if len(tile.rows) <= MAX_BY_PANELS_ROWS and len(vectors) * LANES == PANEL_COLUMNS:
        emit_prefetch(build, build.gep(vectors[0], [I64(PREFETCH_WORDS_AHEAD)]), will_write=False)
    return [_load(build, at, INT_VECTOR) for at in vectors]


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
