"""Attention's matrix products, on factors that are first packed into 32-bit words.

A word holds one float32, or two bfloat16 values that are neighbours along the summed axis. The type
of the null pointer `precision` says which, so a compiled kernel has the code for only one of them.
Words are addressed as floats. A line is one word along the summed axis.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from nntcli.executable.target import WIDENING
from nntcli.kernels.access import address_of, bfloat16_at, floats_at, load, store, store_one
from nntcli.kernels.lanes import multiply_add
from nntcli.kernels.language import (
    I32,
    I64,
    VECTOR,
    Builder,
    Floats,
    Vector,
    dtype_at,
    helper,
    instruction,
    subroutine,
)
from nntcli.kernels.matmul.blocking import TILE_ROWS
from nntcli.kernels.matmul.dots import dot_bfloat16, repeat_factor
from nntcli.kernels.matmul.matrices import shifted
from nntcli.kernels.matmul.pairs import load_pairs
from nntcli.kernels.matmul.tile import (
    PANEL,
    Gathered,
    Matrix,
    Registers,
    emit_tiles,
    transpose_tile,
)
from nntcli.kernels.movement.kernel import copy_span, zero_span
from nntcli.kernels.storage import STORAGE
from nntcli.kernels.target import LANES, TARGET
from nntcli.kernels.tasks import pieces
from nntcli.kernels.vector import splat
from nntcli.ops.dtypes import BFLOAT16, FLOAT32


class Strided(NamedTuple):
    """A left factor. Line k of row i is at start[i * row_step + k * line_step]."""

    start: Floats
    row_step: int
    line_step: int


def _rounds(precision: Any) -> bool:
    """A CPU that would have to widen each pair again is quicker with float32."""
    return dtype_at(precision) is BFLOAT16 and TARGET.bfloat16 != WIDENING


@instruction
def holds_pairs(build: Builder, precision: Floats) -> bool:
    return ir.IntType(1)(_rounds(precision))


@instruction
def has_word_type(build: Builder, precision: Floats, source: Floats) -> bool:
    """Whether the source is stored in the type that words hold."""
    return ir.IntType(1)(dtype_at(source) is (BFLOAT16 if _rounds(precision) else FLOAT32))


@helper
def lines_of(precision: Floats, depth: int) -> int:
    return (depth + 1) // 2 if holds_pairs(precision) else depth


@helper
def whole_vectors(count: int) -> int:
    return pieces(count, LANES) * LANES


@instruction
def multiply_tile(
    build: Builder,
    precision: Floats,
    sums: Matrix,
    initial: Matrix,
    a: Strided,
    b: Matrix,
    height: int,
    width: int,
    lines: int,
) -> None:
    """One register tile of `multiply`. Strides take the place of the usual tables of offsets."""

    def emit_sums(tile: Registers) -> None:
        with cgutils.for_range(build, lines) as line:
            first = build.gep(b.start, [build.mul(line.index, b.pitch)])
            vectors = build.bitcast(first, VECTOR.as_pointer())
            right = [
                build.load(build.gep(vectors, [I64(number)]), align=4)
                for number in range(len(tile.totals[0]))
            ]
            for row, totals in zip(tile.rows, tile.totals, strict=True):
                word = build.load(build.gep(row, [build.mul(line.index, a.line_step)]), align=2)
                left = repeat_factor(build, word)
                for total, vector in zip(totals, right, strict=True):
                    if _rounds(precision):
                        build.store(dot_bfloat16(build, build.load(total), left, vector), total)
                    else:
                        multiply_add(build, total, left, vector)

    offsets = cgutils.alloca_once(build, I64, size=TILE_ROWS)
    for row in map(I64, range(TILE_ROWS)):
        build.store(build.mul(row, a.row_step), build.gep(offsets, [row]))
    emit_tiles(build, sums, initial, Gathered(a.start, offsets, offsets), height, width, emit_sums)


@subroutine
def multiply(
    precision: Floats,
    sums: Matrix,
    initial: Matrix,
    a: Strided,
    b: Matrix,
    rows: int,
    columns: int,
    depth: int,
) -> None:
    """sums[rows, columns] = initial[rows, columns] + a[rows, depth] @ b[depth, columns].

    All but `a` need room for whole vectors, and the first two for an even number of rows.
    """
    lines = lines_of(precision, depth)
    for j in range(0, columns, PANEL):
        width, panel = min(PANEL, whole_vectors(columns - j)), shifted(b, 0, j)
        for i in range(0, rows, TILE_ROWS):
            out, before = shifted(sums, i, j), shifted(initial, i, j)
            strip = Strided(a.start + i * a.row_step, a.row_step, a.line_step)
            multiply_tile(precision, out, before, strip, panel, rows - i, width, lines)


@helper
def by_rows(words: Matrix) -> Strided:
    """The left factor whose rows are those of the matrix."""
    return Strided(words.start, words.pitch, 1)


@helper
def by_columns(words: Matrix) -> Strided:
    """The left factor whose rows are the columns of the matrix."""
    return Strided(words.start, 1, words.pitch)


@instruction
def paired(build: Builder, first: Vector, second: Vector) -> Vector:
    """Words that each hold a lane of both, as bfloat16."""
    low, high = (STORAGE[BFLOAT16].narrow(build, values) for values in (first, second))
    in_turn = ir.VectorType(I32, 2 * LANES)([i // 2 + i % 2 * LANES for i in range(2 * LANES)])
    return build.bitcast(build.shuffle_vector(low, high, in_turn), VECTOR)


@helper
def store_across(precision: Floats, words: Matrix, row: int, column: int, values: Vector) -> None:
    """Stores one vector of a factor that is summed along each row."""
    start = shifted(words, row, 0).start
    if holds_pairs(precision):
        store(bfloat16_at(address_of(start)) + column, values, LANES)
    else:
        store(start + column, values, LANES)


@helper
def store_down(
    precision: Floats, words: Matrix, row: int, column: int, first: Vector, second: Vector
) -> None:
    """Stores a vector of an even row and the next, of a factor that is summed down each column."""
    if holds_pairs(precision):
        store(shifted(words, row // 2, column).start, paired(first, second), LANES)
    else:
        store(shifted(words, row, column).start, first, LANES)
        store(shifted(words, row + 1, column).start, second, LANES)


@subroutine
def pack_across(precision: Floats, room: Floats, source: Matrix, rows: int, width: int) -> Matrix:
    """Packs source[rows, width] as [rows, lines], to be summed along the width."""
    words = Matrix(room, whole_vectors(lines_of(precision, width)))
    for i in range(rows):
        target, values = shifted(words, i, 0).start, shifted(source, i, 0).start
        if holds_pairs(precision):
            halves = bfloat16_at(address_of(target))
            copy_span(halves, values, width)
            if width % 2:
                store_one(halves + width, 0)
        else:
            copy_span(target, values, width)
    return words


@helper
def left_factor(precision: Floats, room: Floats, source: Matrix, rows: int, width: int) -> Strided:
    """source[rows, width], to be summed along the width. Whole words are read where they lie."""
    if has_word_type(precision, source.start) and not (holds_pairs(precision) and width % 2):
        return Strided(floats_at(address_of(source.start)), lines_of(precision, source.pitch), 1)
    return by_rows(pack_across(precision, room, source, rows, width))


@subroutine
def pack_down(precision: Floats, room: Floats, source: Matrix, rows: int, width: int) -> Matrix:
    """Packs source[rows, width] as [lines, width], to be summed over the rows."""
    words = Matrix(room, whole_vectors(width))
    for line in range(lines_of(precision, rows)):
        for j in range(0, width, LANES):
            lanes = width - j
            if not holds_pairs(precision):
                values = load(shifted(source, line, j).start, lanes)
            elif 2 * line + 1 < rows:
                first = shifted(source, 2 * line, j).start
                values = load_pairs(first, first + source.pitch, lanes, lanes)
            else:
                values = paired(load(shifted(source, 2 * line, j).start, lanes), splat(0))
            store(shifted(words, line, j).start, values, LANES)
    return words


@subroutine
def pack_transposed(
    precision: Floats, out: Matrix, spare: Floats, source: Matrix, rows: int, width: int
) -> None:
    """Packs source[rows, width] as out[lines, rows], and clears the spare lanes of each line."""
    words = pack_across(precision, spare, source, rows, width)
    zero_span(shifted(words, rows, 0).start, (whole_vectors(rows) - rows) * words.pitch)
    for i in range(0, rows, LANES):
        for line in range(0, words.pitch, LANES):
            transpose_tile(shifted(out, line, i), shifted(words, i, line), LANES, LANES)
