"""Two pieces that live in registers, and so are unrolled as LLVM IR: product and transposition."""

from itertools import product
from typing import Any

from numba.core import cgutils

from nntcli.kernels.access import emit_load, emit_repeated, emit_store
from nntcli.kernels.lanes import SUFFIX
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
from nntcli.kernels.target import LANES, TARGET
from nntcli.ops.blocking import TILE_ROWS

# The sums take three quarters of the registers; the rest hold a row of b and a value of a.
TILE_VECTORS = TARGET.registers // 8
PANEL = TILE_VECTORS * LANES


@instruction
def multiply_tile(
    build: Builder,
    sums: Floats,
    pitch: int,
    initial: Floats,
    initial_pitch: int,
    a: Floats,
    a_rows: Ints,
    a_depth: Ints,
    panel: Floats,
    panel_pitch: int,
    height: int,
    width: int,
    depth: int,
) -> None:
    """sums[height, width] = initial[height, width] + A @ panel[depth, width].

    A[row, k] is a[a_rows[row] + a_depth[k]]. `width` is whole vectors, at most PANEL. `height` is
    rounded up to an even number, and counts up to TILE_ROWS.
    """

    def vector_at(floats: Any, row: Any, stride: Any, vector: int) -> Any:
        index = build.add(build.mul(row, stride), I64(vector * LANES))
        return build.bitcast(build.gep(floats, [index]), VECTOR.as_pointer())

    def emit_tile(tall: int, vectors: int) -> None:
        cells = [(row, vector) for row in range(tall) for vector in range(vectors)]
        totals = {cell: cgutils.alloca_once_value(build, VECTOR(None)) for cell in cells}
        with cgutils.for_range(build, depth) as loop:
            offset = build.load(build.gep(a_depth, [loop.index]))
            right = [
                build.load(vector_at(panel, loop.index, panel_pitch, vector), align=4)
                for vector in range(vectors)
            ]
            for row in range(tall):
                left = emit_repeated(build, build.gep(rows[row], [offset]))
                for vector in range(vectors):
                    terms = left, right[vector], build.load(totals[row, vector])
                    total = call_llvm(build, f"llvm.fmuladd.{SUFFIX}", VECTOR, *terms)
                    build.store(total, totals[row, vector])
        for (row, vector), total in totals.items():
            before = build.load(vector_at(initial, I64(row), initial_pitch, vector), align=4)
            after = build.fadd(before, build.load(total))
            build.store(after, vector_at(sums, I64(row), pitch, vector), align=4)

    rows = [build.gep(a, [build.load(build.gep(a_rows, [I64(row)]))]) for row in range(TILE_ROWS)]
    pairs = build.ashr(
        build.add(call_llvm(build, "llvm.smin.i64", I64, height, I64(TILE_ROWS)), I64(1)), I64(1)
    )
    after = build.append_basic_block()
    shapes = build.switch(build.add(build.mul(pairs, I64(2 * PANEL)), width), after)
    for tall, vectors in product(range(2, TILE_ROWS + 1, 2), range(1, TILE_VECTORS + 1)):
        build.position_at_end(build.append_basic_block())
        shapes.add_case(I64(tall * PANEL + vectors * LANES), build.block)
        emit_tile(tall, vectors)
        build.branch(after)
    build.position_at_end(after)


@instruction
def transpose_tile(
    build: Builder,
    out: Floats,
    out_stride: int,
    source: Floats,
    source_stride: int,
    rows: int,
    columns: int,
) -> None:
    """out[rows, columns] = source[columns, rows] transposed, up to LANES each way."""

    def line(floats: Any, stride: Any, index: int) -> Any:
        return build.gep(floats, [build.mul(stride, I64(index))])

    def emit_transposition(rows: Any, columns: Any) -> None:
        def count_if(index: int, lines: Any, count: Any) -> Any:
            return build.select(build.icmp_signed("<", I64(index), lines), count, I64(0))

        lines = [
            emit_load(build, line(source, source_stride, index), count_if(index, columns, rows))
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
                emit_store(build, line(out, out_stride, index), value, columns)

    full = [build.icmp_signed(">=", size, I64(LANES)) for size in (rows, columns)]
    with build.if_else(build.and_(*full)) as (whole, part):
        with whole:
            emit_transposition(I64(LANES), I64(LANES))
        with part:
            emit_transposition(rows, columns)
