"""Rounds matrices to bfloat16, and packs neighbours along the depth into one word.

The sources may have any float type. Words are addressed as floats, but only moved.
"""

from typing import NamedTuple

from llvmlite import ir

from nntcli.kernels.access import address_of, bfloat16_at, emit_load_as, load, store, store_one
from nntcli.kernels.language import (
    I32,
    VECTOR,
    Builder,
    Floats,
    Ints,
    Vector,
    helper,
    instruction,
)
from nntcli.kernels.matmul.dot_tiles import Panels
from nntcli.kernels.matmul.matrices import transpose_matrix
from nntcli.kernels.matmul.tile import Gathered, Matrix
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import pieces
from nntcli.ops.dtypes import BFLOAT16
from nntcli.ops.packing import PANEL_COLUMNS


class Runs(NamedTuple):
    """Along an axis, values are consecutive in runs of `length`. The first one lacks `skipped`."""

    length: int
    skipped: int


@instruction
def load_pairs(build: Builder, first: Floats, second: Floats, count: int, paired: int) -> Vector:
    """Words of first[count] and second[paired], as bfloat16. What is missing is zero."""
    low = emit_load_as(build, first, count, BFLOAT16)
    high = emit_load_as(build, second, paired, BFLOAT16)
    in_turn = ir.VectorType(I32, 2 * LANES)([i // 2 + i % 2 * LANES for i in range(2 * LANES)])
    return build.bitcast(build.shuffle_vector(low, high, in_turn), VECTOR)


@helper
def round_rows(out: Matrix, source: Gathered, rows: int, depth: int, runs: Runs) -> None:
    """out[rows, pairs] from source[rows, depth], which is consecutive along the depth.

    Up to LANES values are written past the end of each row.
    """
    halves, pitch = bfloat16_at(address_of(out.start)), 2 * out.pitch
    k, run = 0, min(runs.length - runs.skipped, depth)
    while k < depth:
        for i in range(rows):
            target = halves + (i * pitch + k)
            values = source.values + (source.rows[i] + source.depth[k])
            for j in range(0, run, LANES):
                store(target + j, load(values + j, run - j), LANES)
        k += run
        run = min(runs.length, depth - k)
    if depth % 2:
        for i in range(rows):
            store_one(halves + (i * pitch + depth), 0)


@helper
def panels_from_rows(out: Panels, source: Floats, offsets: Ints, depth: int, columns: int) -> None:
    """Panels from source[depth, columns], whose consecutive row k starts at offsets[k].

    Unless `out.left` is the first column of a panel, the columns must end within that panel.
    """
    for line in range(pieces(depth, 2)):
        is_whole = 2 * line + 1 < depth
        first, second = source + offsets[2 * line], source + offsets[2 * line + is_whole]
        for j in range(0, columns, LANES):
            words = load_pairs(first + j, second + j, columns - j, columns - j if is_whole else 0)
            panel, column = divmod(out.left + j, PANEL_COLUMNS)
            target = out.start + (panel * out.stride + line * PANEL_COLUMNS + column)
            store(target, words, columns - j)


@helper
def panels_from_columns(
    out: Panels, source: Gathered, columns: int, depth: int, runs: Runs, spare: Matrix
) -> None:
    """Panels from source[columns, depth]. `spare` has room for one panel's `round_rows`."""
    for first in range(0, columns, PANEL_COLUMNS):
        count = min(PANEL_COLUMNS, columns - first)
        own_columns = Gathered(source.values, source.rows + first, source.depth)
        round_rows(spare, own_columns, count, depth, runs)
        panel = Matrix(out.start + first // PANEL_COLUMNS * out.stride, PANEL_COLUMNS)
        transpose_matrix(panel, spare, pieces(depth, 2), count)
