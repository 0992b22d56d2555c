"""Converts weights to and from panels; `schedule.py` has the shapes."""

from typing import Any

from llvmlite import ir

from nntcli.kernels.access import (
    address_of,
    load,
    prefetch,
    store,
    store_one,
    value_at,
    words_of,
)
from nntcli.kernels.gather.kernel import checked_entry
from nntcli.kernels.gather.schedule import Lookup
from nntcli.kernels.lanes import integers, repeat
from nntcli.kernels.language import (
    I32,
    INT_VECTOR,
    VECTOR,
    Builder,
    Floats,
    Indices,
    Int32s,
    Ints,
    Vector,
    helper,
    instruction,
    kernel,
)
from nntcli.kernels.map.kernel import float16_at
from nntcli.kernels.matmul.dot_tiles import Panels
from nntcli.kernels.matmul.pairs import Runs, panels_from_columns, panels_from_rows
from nntcli.kernels.matmul.tile import Gathered, Matrix
from nntcli.kernels.movement.kernel import copy_span
from nntcli.kernels.packed.schedule import PACKED_TYPES, Layout, Strided
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import list_multiples, pieces, share
from nntcli.kernels.vector import splat
from nntcli.ops.packing import PANEL_COLUMNS, Q4_0_VALUE_WORDS, WORD_BYTES

BFLOAT16, QINT8, Q4_0 = range(len(PACKED_TYPES))
"""The values of `Layout.type_code`."""

SQUARE_LINES = PANEL_COLUMNS // WORD_BYTES  # that many lines of a qint8 panel are 16 x 16 values
PANELS_AHEAD = 8  # how far to prefetch; the CPU does not follow so long a stride by itself


@instruction
def signed_bits(build: Builder, words: Vector, first: int, count: int) -> Vector:
    """The signed integer that `count` bits of each word hold, from bit `first` on."""
    first, count = (repeat(build, build.trunc(number, I32)) for number in (first, count))
    unused = build.sub(integers(32), count)
    at_top = build.shl(build.bitcast(words, INT_VECTOR), build.sub(unused, first))
    return build.sitofp(build.ashr(at_top, unused), VECTOR)


@instruction
def bfloat16_half(build: Builder, words: Vector, half: int) -> Vector:
    """The bfloat16 in half 0 or 1 of each word."""
    shift = repeat(build, build.mul(build.trunc(half, I32), I32(16)))
    at_bottom = build.lshr(build.bitcast(words, INT_VECTOR), shift)
    return build.bitcast(build.shl(at_bottom, integers(16)), VECTOR)


@helper
def q4_0_bit(k: int) -> int:
    """Where value k of a block starts in its word."""
    return k % 4 * 8 + k // 4 % 2 * 4


@helper
def weights_at(block: Floats, column: int, k: int, type_code: int) -> Vector:
    """Value k of a panel's block, in the columns from `column` on. A qint8 lacks its scale."""
    if type_code == BFLOAT16:
        return bfloat16_half(load(block + column, LANES), k)
    if type_code == QINT8:
        return signed_bits(load(block + (k // 4 * PANEL_COLUMNS + column), LANES), k % 4 * 8, 8)
    scales = load(float16_at(address_of(block + Q4_0_VALUE_WORDS)) + column, LANES)
    words = load(block + (k // 8 * PANEL_COLUMNS + column), LANES)
    return signed_bits(words, q4_0_bit(k), 4) * scales


@kernel
def unpack(
    task: int,
    out: Floats,
    words: Int32s,
    scales: Floats,
    layout: Layout,
    columns: int,
    pitch: int,
    task_blocks: int,
) -> None:
    """out[runs * run, columns] = the chunk's weights, for the task's blocks."""
    run_blocks = pieces(layout.run, layout.block)
    start, end = share(task, task_blocks, layout.runs * run_blocks)
    for block in range(start, end):
        run, first = block // run_blocks, block % run_blocks * layout.block
        top, count = out + (run * layout.run + first) * pitch, min(layout.block, layout.run - first)
        for j in range(0, columns, LANES):
            panel = j // PANEL_COLUMNS
            source = words_of(words) + (panel * layout.stride + block * layout.block_words)
            scale = load(scales + j, columns - j) if scales else splat(1)
            for k in range(count):
                weights = weights_at(source, j % PANEL_COLUMNS, k, layout.type_code)
                store(top + (k * pitch + j), weights * scale, columns - j)


@kernel
def gather_packed(
    task: int,
    workspace: Floats,
    out: Floats,
    table: Int32s,
    scales: Floats,
    index: Indices,
    bad_index: Ints,
    first_sample: int,
    sample_count: int,
    lookup: Lookup,
    layout: Layout,
    task_rows: int,
) -> None:
    """Like `gather`, for a quantized table, each of whose entries is a column of the chunk."""
    start, end = share(task, task_rows, lookup.picks)
    for pick in range(start, end):
        entry = checked_entry(index, pick, lookup, bad_index, first_sample, sample_count)
        if not 0 <= entry < lookup.entries:
            continue
        panel, column = divmod(entry, PANEL_COLUMNS)
        for block in range(pieces(layout.run, layout.block)):
            source = table + (panel * layout.stride + block * layout.block_words)
            values = workspace + block * layout.block
            if layout.type_code == QINT8:
                read_column(values, source + column, layout.block, 8, scales[entry])
            else:
                scale = value_at(float16_at(address_of(source + Q4_0_VALUE_WORDS)) + column)
                read_column(values, source + column, layout.block, 4, scale)
        copy_span(out + pick * lookup.width, workspace, lookup.width)


@helper
def read_column(out: Floats, words: Int32s, count: int, bits: int, scale: float) -> None:
    """out[count] = scale * the first integers of a panel's column."""
    in_word = 32 // bits
    for line in range(count // in_word):
        word = words[line * PANEL_COLUMNS]
        for k in range(in_word):
            first = 8 * k if bits == 8 else q4_0_bit(k)
            number = word << (64 - bits - first) >> (64 - bits)  # which extends the sign
            store_one(out + (line * in_word + k), splat(number) * scale)


@instruction
def transpose_bytes(build: Builder, out: Int32s, source: Int32s) -> None:
    """Byte i of out[j] = byte j of source[i], for four words."""
    square = ir.VectorType(ir.IntType(8), 16)
    values: Any = build.load(build.bitcast(source, square.as_pointer()), align=4)
    order = ir.VectorType(I32, 16)([byte % 4 * 4 + byte // 4 for byte in range(16)])
    transposed = build.shuffle_vector(values, values, order)
    build.store(transposed, build.bitcast(out, square.as_pointer()), align=4)


@kernel
def transpose_panels(
    task: int, out: Int32s, words: Int32s, layout: Layout, out_layout: Layout, taps: Ints
) -> None:
    """Makes one panel of `out`. Each 4 x 4 values are 4 words in both, which are transposed."""
    run_lines = pieces(layout.run, layout.block) * layout.block // WORD_BYTES
    out_run_lines = pieces(out_layout.run, out_layout.block) * out_layout.block // WORD_BYTES
    first_line = task * SQUARE_LINES
    for run in range(out_layout.runs):
        source = words + (taps[run] * run_lines + first_line) * PANEL_COLUMNS
        target = out + (task * out_layout.stride + run * out_run_lines * PANEL_COLUMNS)
        for out_line in range(0, out_run_lines, SQUARE_LINES):
            square = source + out_line // SQUARE_LINES * layout.stride
            for line in range(SQUARE_LINES):
                prefetch(words_of(square) + (PANELS_AHEAD * layout.stride + line * PANEL_COLUMNS))
            out_square = target + out_line * PANEL_COLUMNS
            lines = run_lines - first_line
            filled = pieces(out_layout.run, WORD_BYTES) - out_line
            if min(lines, filled) >= SQUARE_LINES:  # a quicker copy of the code, with no branches
                transpose_square(out_square, square, SQUARE_LINES, SQUARE_LINES, SQUARE_LINES)
            else:
                transpose_square(out_square, square, lines, filled, out_run_lines - out_line)


@helper
def transpose_square(out: Int32s, source: Int32s, lines: int, filled: int, out_lines: int) -> None:
    """Up to 16 x 16 values. `source` has `lines`; `out` has `out_lines`, zero after `filled`."""
    for out_line in range(min(out_lines, SQUARE_LINES)):
        for line in range(SQUARE_LINES):
            target = out + (out_line * PANEL_COLUMNS + line * WORD_BYTES)
            if line < lines and out_line < filled:
                transpose_bytes(target, source + (line * PANEL_COLUMNS + out_line * WORD_BYTES))
            else:
                store(words_of(target), 0, WORD_BYTES)


@kernel
def pack_pairs(
    task: int, workspace: Floats, out: Int32s, matrix: Floats, sizes: Strided, panel_stride: int
) -> None:
    """One panel of `out`, from matrix[depth, columns]."""
    depth, columns, row_stride, column_stride = sizes
    left, right = share(task, PANEL_COLUMNS, columns)
    panel, source = Panels(words_of(out) + task * panel_stride, 0, 0), matrix + left * column_stride
    starts = list_multiples(workspace, PANEL_COLUMNS, column_stride)
    rows = list_multiples(workspace + 2 * PANEL_COLUMNS, depth, row_stride)
    if column_stride == 1:
        panels_from_rows(panel, source, rows, depth, right - left)
    else:
        spare = Matrix(workspace + 2 * (PANEL_COLUMNS + depth), depth // 2 + LANES)
        runs = Runs(depth if row_stride == 1 else 1, 0)
        panels_from_columns(panel, Gathered(source, starts, rows), right - left, depth, runs, spare)
