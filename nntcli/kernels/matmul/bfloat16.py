"""The bfloat16 method: both factors are pairs of values along the depth, for the bfloat16 tile.

A factor that is not stored so already is rounded and packed: b a block at a time, and a in groups
of rows. The factors' types are chosen at run time, so that one kernel serves a whole model.
"""

from typing import NamedTuple

from nntcli.kernels.access import address_of, as_words, bfloat16_at, floats_at
from nntcli.kernels.language import Floats, Ints, helper, subroutine
from nntcli.kernels.matmul.blocking import GROUP_ROWS, TILE_ROWS
from nntcli.kernels.matmul.dot_schedule import BY_ROWS, IN_PLACE, Pairing
from nntcli.kernels.matmul.dot_tiles import Panels, multiply_bfloat16_tile
from nntcli.kernels.matmul.kernel import product_kernel
from nntcli.kernels.matmul.matrices import shifted
from nntcli.kernels.matmul.pairs import (
    Runs,
    panels_from_columns,
    panels_from_rows,
    round_rows,
)
from nntcli.kernels.matmul.task import DepthBlock
from nntcli.kernels.matmul.tile import PANEL, Gathered, Matrix
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import list_multiples, list_offsets, pieces
from nntcli.ops.axes import Walk
from nntcli.ops.packing import PANEL_COLUMNS


class Factor(NamedTuple):
    address: int
    is_bfloat16: bool  # otherwise it is float32


class Prepared(NamedTuple):
    a: Factor
    b: Panels
    block: DepthBlock
    pairing: Pairing


@helper
def prepare(a: Factor, b: Factor, block: DepthBlock, pairing: Pairing) -> Prepared:
    """Packs the block of b, unless b is a packed weight."""
    scratch, walks, k, depth = block.scratch, block.walks, block.first_k, block.depth
    if not block.is_listed:
        list_offsets(scratch.a_depth, walks.a_depth, k, depth)
        list_pairs(block, pairing)
    if pairing.b_order == IN_PLACE:
        start = floats_at(b.address) + k // 2 * PANEL_COLUMNS
        return Prepared(a, Panels(start, pairing.panel_stride, block.task.left), block, pairing)
    panels = Panels(scratch.packed + pairing.regions.panels, pairing.panel_stride, 0)
    list_offsets(scratch.b_depth, walks.b_depth, k, depth)
    if b.is_bfloat16:
        pack_b(panels, bfloat16_at(b.address), block, pairing)
    else:
        pack_b(panels, floats_at(b.address), block, pairing)
    return Prepared(a, panels, block, pairing)


@helper
def multiply(prepared: Prepared, sums: Matrix, before: Matrix, top: int, rows: int) -> None:
    """The first strip of each group of a's rows packs the whole group."""
    a, b, block, pairing = prepared
    packed, regions = block.scratch.packed, pairing.regions
    pairs = as_words(packed + regions.pair_offsets)
    if pairing.a_order == IN_PLACE:
        terms = Gathered(bfloat16_at(a.address) + block.a_offset, block.scratch.a_rows + top, pairs)
    else:
        within = top % pairing.group_rows
        if within == 0 and a.is_bfloat16:
            pack_a(bfloat16_at(a.address), top, block, pairing)
        elif within == 0:
            pack_a(floats_at(a.address), top, block, pairing)
        group = bfloat16_at(address_of(packed + regions.group))
        terms = Gathered(group, as_words(packed + regions.row_offsets) + within, pairs)
    multiply_pairs(sums, before, terms, b, rows, block.task.width, pieces(block.depth, 2))


@subroutine
def multiply_pairs(
    sums: Matrix, initial: Matrix, a: Gathered, b: Panels, rows: int, columns: int, lines: int
) -> None:
    """Like `matrices.multiply`, for `lines` pairs along the depth."""
    for j in range(0, columns, PANEL):
        width = min(PANEL, pieces(columns - j, LANES) * LANES)
        panels = Panels(b.start, b.stride, b.left + j)
        for i in range(0, rows, TILE_ROWS):
            out, before = shifted(sums, i, j), shifted(initial, i, j)
            strip = Gathered(a.values, a.rows + i, a.depth)
            multiply_bfloat16_tile(out, before, strip, panels, rows - i, width, lines)


@helper
def list_pairs(block: DepthBlock, pairing: Pairing) -> None:
    """Lists where the tile finds each pair and each row of a, in bfloat16 values."""
    packed, regions, lines = block.scratch.packed, pairing.regions, pieces(block.depth, 2)
    pairs, rows = packed + regions.pair_offsets, as_words(packed + regions.row_offsets)
    if pairing.a_order == IN_PLACE:
        for line in range(lines):
            as_words(pairs)[line] = block.scratch.a_depth[2 * line]
    elif pairing.a_order == BY_ROWS:
        list_multiples(pairs, lines, 2 * PANEL_COLUMNS)
        for i in range(GROUP_ROWS):
            rows[i] = 2 * (i // PANEL_COLUMNS * pairing.group_stride + i % PANEL_COLUMNS)
    else:
        list_multiples(pairs, lines, 2)
        list_multiples(packed + regions.row_offsets, GROUP_ROWS, 2 * pairing.row_pitch)


@helper
def runs_of(walk: Ints | Walk, first: int) -> Runs:
    """The runs of consecutive values along a `Walk`, from its element `first` on."""
    size, stride = walk[1], walk[2]  # of its fastest axis
    length = max(size, 1) if stride == 1 else 1
    return Runs(length, first % length)


@helper
def pack_a(a: Floats, top: int, block: DepthBlock, pairing: Pairing) -> None:
    """Packs the group of the task's rows that starts at `top`."""
    scratch, depth = block.scratch, block.depth
    rows = min(pairing.group_rows, block.task.rows - top)
    group = scratch.packed + pairing.regions.group
    source = Gathered(a + block.a_offset, scratch.a_rows + top, scratch.a_depth)
    if pairing.a_order == BY_ROWS:  # as if a's rows were the columns of a b
        runs = runs_of(block.walks.a_rows, block.task.top + top)
        i = 0
        while i < rows:
            run = min(runs.length - (runs.skipped + i) % runs.length, rows - i)
            if i % PANEL_COLUMNS:  # a run that starts inside a panel must end there
                run = min(run, -i % PANEL_COLUMNS)
            panels = Panels(group, pairing.group_stride, i)
            panels_from_rows(panels, source.values + source.rows[i], source.depth, depth, run)
            i += run
    else:
        runs = runs_of(block.walks.a_depth, block.first_k)
        round_rows(Matrix(group, pairing.row_pitch), source, rows, depth, runs)


@helper
def pack_b(panels: Panels, b: Floats, block: DepthBlock, pairing: Pairing) -> None:
    """Packs the task's columns of the block."""
    task, scratch, stride = block.task, block.scratch, pairing.b_column_stride
    corner = b + (block.b_offset + task.left * stride)
    if pairing.b_order == BY_ROWS:
        panels_from_rows(panels, corner, scratch.b_depth, block.depth, task.columns)
    else:
        runs = runs_of(block.walks.b_depth, block.first_k)
        spare = Matrix(scratch.packed + pairing.regions.group, pairing.row_pitch)
        room = scratch.packed + pairing.regions.column_offsets
        starts = list_multiples(room, task.columns, stride)
        columns = Gathered(corner, starts, scratch.b_depth)
        panels_from_columns(panels, columns, task.columns, block.depth, runs, spare)


matmul_bfloat16 = product_kernel("matmul_bfloat16", Factor, Pairing, prepare, multiply)
