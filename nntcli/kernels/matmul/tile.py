"""The float32 register tile, and the transposition of a tile. Both are unrolled as LLVM IR."""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

from numba.core import cgutils

from nntcli.kernels.access import emit_load, emit_repeated, emit_store
from nntcli.kernels.lanes import multiply_add
from nntcli.kernels.language import (
    I64,
    INT_VECTOR,
    VECTOR,
    Builder,
    Floats,
    Ints,
    call_llvm,
    instruction,
)
from nntcli.kernels.matmul.blocking import TILE_ROWS
from nntcli.kernels.target import LANES, TARGET

# The sums take three quarters of the registers; the rest hold a row of b and a value of a.
TILE_VECTORS = TARGET.registers // 8
PANEL = TILE_VECTORS * LANES


class Matrix(NamedTuple):
    """Element (i, j) is at start[i * pitch + j]."""

    start: Floats
    pitch: int


class Gathered(NamedTuple):
    """Element (i, k) is at values[rows[i] + depth[k]]."""

    values: Floats
    rows: Ints
    depth: Ints


class Registers(NamedTuple):
    """One shape of tile, while its code is written."""

    rows: list[Any]  # where each of its rows of a starts
    totals: list[list[Any]]  # a variable for each vector of each row's sums; they start at zero


def _row(build: Builder, matrix: Matrix, row: Any) -> Any:
    return build.gep(matrix.start, [build.mul(row, matrix.pitch)])


def _vector_at(build: Builder, matrix: Matrix, row: Any, vector: int) -> Any:
    floats = build.gep(_row(build, matrix, row), [I64(vector * LANES)])
    return build.bitcast(floats, VECTOR.as_pointer())


def emit_tiles(
    build: Builder,
    sums: Matrix,
    initial: Matrix,
    a: Gathered,
    height: Any,
    width: Any,
    emit_sums: Callable[[Registers], None],
) -> None:
    """sums[height, width] = initial[height, width] + the totals that `emit_sums` computes.

    There is code for each shape of tile, and a switch to choose one.
    """

    def smaller(number: Any, bound: int) -> Any:
        return call_llvm(build, "llvm.smin.i64", I64, number, I64(bound))

    def emit_tile(tile_rows: int, vectors: int) -> None:
        last_row = smaller(build.sub(height, I64(1)), tile_rows - 1)
        numbers = [*map(I64, range(tile_rows - 1)), last_row]
        rows = [build.gep(a.values, [build.load(build.gep(a.rows, [n]))]) for n in numbers]
        totals = [
            [cgutils.alloca_once_value(build, VECTOR(None)) for _ in range(vectors)] for _ in rows
        ]
        emit_sums(Registers(rows, totals))
        for row, vector in product(range(tile_rows), range(vectors)):
            before = build.load(_vector_at(build, initial, I64(row), vector), align=4)
            after = build.fadd(before, build.load(totals[row][vector]))
            build.store(after, _vector_at(build, sums, I64(row), vector), align=4)

    pairs = build.ashr(build.add(smaller(height, TILE_ROWS), I64(1)), I64(1))
    after = build.append_basic_block()
    shapes = build.switch(build.add(build.mul(pairs, I64(2 * PANEL)), width), after)
    for tile_rows, vectors in product(range(2, TILE_ROWS + 1, 2), range(1, TILE_VECTORS + 1)):
        build.position_at_end(build.append_basic_block())
        shapes.add_case(I64(tile_rows * PANEL + vectors * LANES), build.block)
        emit_tile(tile_rows, vectors)
        build.branch(after)
    build.position_at_end(after)


@instruction
def multiply_tile(
    build: Builder,
    sums: Matrix,
    initial: Matrix,
    a: Gathered,
    panel: Matrix,
    height: int,
    width: int,
    depth: int,
) -> None:
    """sums[height, width] = initial[height, width] + a[height, depth] @ panel[depth, width].

    `width` is whole vectors, at most PANEL. Only the first TILE_ROWS rows are computed. If `height`
    is odd, one more row is written below the last.
    """

    def emit_sums(tile: Registers) -> None:
        with cgutils.for_range(build, depth) as loop:
            offset = build.load(build.gep(a.depth, [loop.index]))
            right = [
                build.load(_vector_at(build, panel, loop.index, vector), align=4)
                for vector in range(len(tile.totals[0]))
            ]
            for row, totals in zip(tile.rows, tile.totals, strict=True):
                left = emit_repeated(build, build.gep(row, [offset]))
                for total, vector in zip(totals, right, strict=True):
                    multiply_add(build, total, left, vector)

    emit_tiles(build, sums, initial, a, height, width, emit_sums)


@instruction
def transpose_tile(build: Builder, out: Matrix, source: Matrix, rows: int, columns: int) -> None:
    """out[rows, columns] = source[columns, rows] transposed, up to LANES each way."""

    def emit_transposition(rows: Any, columns: Any) -> None:
        def count_if(index: int, lines: Any, count: Any) -> Any:
            return build.select(build.icmp_signed("<", I64(index), lines), count, I64(0))

        lines = [
            emit_load(build, _row(build, source, I64(index)), count_if(index, columns, rows))
            for index in range(LANES)
        ]
        # Each round interleaves line i with line i + half; log2(LANES) rounds transpose.
        half = LANES // 2
        interleavings = [
            INT_VECTOR([start + lane // 2 + lane % 2 * LANES for lane in range(LANES)])
            for start in (0, half)
        ]
        for _ in range(LANES.bit_length() - 1):
            lines = [
                build.shuffle_vector(lines[index], lines[index + half], order)
                for index in range(half)
                for order in interleavings
            ]
        for index, value in enumerate(lines):
            with build.if_then(build.icmp_signed("<", I64(index), rows)):
                emit_store(build, _row(build, out, I64(index)), value, columns)

    full = [build.icmp_signed(">=", size, I64(LANES)) for size in (rows, columns)]
    with build.if_else(build.and_(*full)) as (whole, part):
        with whole:
            emit_transposition(I64(LANES), I64(LANES))
        with part:
            emit_transposition(rows, columns)
