"""Attention's matrix products, with the float32 tile or with the bfloat16 tile."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import extending

from nntcli.executable.target import WIDENING
from nntcli.kernels.access import store
from nntcli.kernels.language import OPTIONS, POINTERS, Floats, Ints, helper, subroutine
from nntcli.kernels.matmul import matrices
from nntcli.kernels.matmul.bfloat16 import multiply_pairs
from nntcli.kernels.matmul.dot_tiles import Panels
from nntcli.kernels.matmul.matrices import shifted
from nntcli.kernels.matmul.pairs import Runs, load_pairs, round_rows
from nntcli.kernels.matmul.tile import Gathered, Matrix
from nntcli.kernels.target import LANES, TARGET
from nntcli.kernels.tasks import list_multiples, pieces
from nntcli.ops.dtypes import BFLOAT16
from nntcli.ops.packing import PANEL_COLUMNS


class Factors(NamedTuple):
    """The type of a product's factors, and the space in which they are rounded to it."""

    precision: Floats  # null; only its type counts
    units: Ints  # 0, 1, 2 and so on
    offsets: Floats  # room for a table
    a: Floats
    b: Floats


def multiply(
    factors: Factors,
    sums: Matrix,
    initial: Matrix,
    a: Gathered,
    b: Matrix,
    rows: int,
    columns: int,
    depth: int,
) -> None:
    """Like `matrices.multiply`. `a` is a matrix or a transposed one.

    The tile is chosen when the kernel is compiled, so each variant holds only one of them.
    """
    matrices.multiply(sums, initial, a, b, rows, columns, depth)


@extending.overload(multiply, jit_options=OPTIONS, strict=False)
def _choose_tile(factors: Any, *_: Any) -> Callable[..., None]:
    rounds = factors[0] == POINTERS[BFLOAT16] and TARGET.bfloat16 != WIDENING
    return _multiply_rounded if rounds else multiply


def _multiply_rounded(
    factors: Factors,
    sums: Matrix,
    initial: Matrix,
    a: Gathered,
    b: Matrix,
    rows: int,
    columns: int,
    depth: int,
) -> None:
    terms, panels = round_a(factors, a, rows, depth), round_b(factors, b, depth, columns)
    multiply_pairs(sums, initial, terms, panels, rows, columns, pieces(depth, 2))


@subroutine
def round_a(factors: Factors, a: Gathered, rows: int, depth: int) -> Gathered:
    """a[rows, depth] as words that each hold two neighbours along the depth."""
    if a.depth[1] == 1:
        rounded = Matrix(factors.a, pieces(depth, LANES) * LANES // 2)
        round_rows(rounded, a, rows, depth, Runs(depth, 0))
        starts = list_multiples(factors.offsets, rows, rounded.pitch)
        return Gathered(factors.a, starts, factors.units)
    rounded = Matrix(factors.a, pieces(rows, LANES) * LANES)
    pair_rows(rounded, Matrix(a.values, a.depth[1]), depth, rows)
    lines = list_multiples(factors.offsets, pieces(depth, 2), rounded.pitch)
    return Gathered(factors.a, factors.units, lines)


@subroutine
def round_b(factors: Factors, b: Matrix, depth: int, columns: int) -> Panels:
    stride = pieces(depth, 2) * PANEL_COLUMNS
    for j in range(0, columns, PANEL_COLUMNS):
        panel = Matrix(factors.b + j // PANEL_COLUMNS * stride, PANEL_COLUMNS)
        pair_rows(panel, shifted(b, 0, j), depth, min(columns - j, PANEL_COLUMNS))
    return Panels(factors.b, stride, 0)


@helper
def pair_rows(out: Matrix, source: Matrix, rows: int, columns: int) -> None:
    """Row i of out holds rows 2i and 2i + 1 of source[rows, columns], in whole vectors."""
    for j in range(0, columns, LANES):
        lanes = columns - j
        for i in range(rows // 2):
            first = shifted(source, 2 * i, j).start
            words = load_pairs(first, first + source.pitch, lanes, lanes)
            store(shifted(out, i, j).start, words, LANES)
        if rows % 2:
            last = shifted(source, rows - 1, j).start
            store(shifted(out, rows // 2, j).start, load_pairs(last, last, lanes, 0), LANES)
