"""The matrix product: the loops that all its strategies share.

A task computes some rows and columns of the output. It takes b one block of the depth at a time,
and multiplies each strip of its rows by that block. `a` is read in place, through tables of
offsets, so the windows of an image can serve as its rows without being copied.
"""

from typing import NamedTuple

from nntcli.kernels.access import LINE_FLOATS, as_words, prefetch_for_write
from nntcli.kernels.language import Floats, Ints, helper, kernel
from nntcli.kernels.map.kernel import Tile, listed_tile
from nntcli.kernels.map.routine import Routine
from nntcli.kernels.matmul.block import Block
from nntcli.kernels.matmul.blocking import TILE_ROWS, Blocks, Sizes
from nntcli.kernels.matmul.finishing import finish
from nntcli.kernels.matmul.one_row import ROWS_AT_ONCE, multiply_one_row
from nntcli.kernels.matmul.panels import multiply_panels, pack_panels
from nntcli.kernels.matmul.schedule import Regions, Strategies, Walks
from nntcli.kernels.matmul.streaming import column_offset, multiply_in_place
from nntcli.kernels.matmul.thin import multiply_thin, pack_thin
from nntcli.kernels.matmul.tile import Gathered, Matrix
from nntcli.kernels.movement.kernel import copy_span, zero_span
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import list_offsets, offset_of, pieces, share
from nntcli.kernels.update.kernel import State, prefetch_state

PANELS, IN_PLACE, ONE_ROW, THIN = range(4)


class Task(NamedTuple):
    """One task's share of each loop."""

    part: int  # of the depth
    first_plane: int
    end_plane: int
    top: int
    rows: int
    left: int
    columns: int
    width: int  # the columns, rounded up to whole vectors
    first_k: int
    end_k: int


class Place(NamedTuple):
    """Which block of b a task has come to."""

    plane: int
    corner: int  # the offset in the output of the plane's row 0, at the task's first column
    k: int
    strategy: int


class Scratch(NamedTuple):
    """The regions of a thread's workspace. The first four hold offsets."""

    out_rows: Ints
    a_rows: Ints
    a_depth: Ints
    b_depth: Ints
    bias: Floats
    packed: Floats
    sums: Floats
    slots: Floats


class Output(NamedTuple):
    """Where finished sums go. `MatMulSchedule` describes each."""

    plain_out: Floats
    distant_out: Floats
    routine: Routine
    operands: Ints
    state: State


@kernel
def matmul(
    task: int,
    workspace: Floats,
    a: Floats,
    b: Floats,
    unpacked_b: Floats,
    bias: Floats,
    bias_size: int,
    initial: Floats,
    output: Output,
    sizes: Sizes,
    walks: Walks,
    blocks: Blocks,
    inner_batch: int,
    task_planes: int,
    strip_rows: int,
    strategies: Strategies,
    regions: Regions,
) -> None:
    """output = (initial or bias) + a[batch, rows, depth] @ b[batch, depth, columns]"""
    own = find_task(task, sizes, blocks, inner_batch, task_planes)
    scratch = prepare_scratch(workspace, regions, walks, own)
    b_stride, b_pitch = strategies.b_column_stride, walks.b_depth[2]
    b_left = column_offset(own.left, strategies.b_panel_stride) * b_stride

    for plane in range(own.first_plane, own.end_plane):
        batch = plane - own.part * sizes.batch
        corner = offset_of(walks.out_batch, plane) + own.left
        a_rows = Gathered(a + offset_of(walks.a_batch, batch), scratch.a_rows, scratch.a_depth)
        b_corner = offset_of(walks.b_batch, batch) + b_left
        if bias and own.part == 0:
            copy_span(scratch.bias, bias + corner % bias_size, own.columns)
        k = own.first_k
        while True:  # at least once, since a sum of no terms is stored too
            depth = min(blocks.depth, own.end_k - k)
            in_place = Matrix(unpacked_b + (b_corner + k * b_pitch), b_pitch)
            block = Block(
                b + b_corner,
                scratch.b_depth,
                b_stride,
                depth,
                own.columns,
                own.width,
                scratch.packed,
                in_place,
            )
            strategy = choose_strategy(strategies, k, depth)
            if plane == own.first_plane:  # several planes have one block each, and share these
                list_offsets(scratch.a_depth, walks.a_depth, k, depth)
                if strategy in (PANELS, THIN):
                    list_offsets(scratch.b_depth, walks.b_depth, k, depth)
            if strategy == PANELS:
                pack_panels(block)
            elif strategy == THIN:
                pack_thin(block)
            place = Place(plane, corner, k, strategy)
            add_block(block, a_rows, place, own, strip_rows, strategies, scratch, initial, output)
            k += depth
            if k == own.end_k:
                break


@helper
def find_task(task: int, sizes: Sizes, blocks: Blocks, inner_batch: int, task_planes: int) -> Task:
    task, column_block = divmod(task, pieces(sizes.columns, blocks.columns))
    task, inner = divmod(task, inner_batch)
    task, row_block = divmod(task, pieces(sizes.rows, blocks.rows))
    first, end = share(task * inner_batch + inner, task_planes, sizes.batch * blocks.parts)
    part = first // sizes.batch
    top, bottom = share(row_block, blocks.rows, sizes.rows)
    left, right = share(column_block, blocks.columns, sizes.columns)
    first_k, end_k = share(part, pieces(sizes.depth, blocks.parts), sizes.depth)
    width = pieces(right - left, LANES) * LANES
    return Task(part, first, end, top, bottom - top, left, right - left, width, first_k, end_k)


@helper
def prepare_scratch(workspace: Floats, regions: Regions, walks: Walks, task: Task) -> Scratch:
    """Lists the offsets of the task's rows, and sets the bias to zero."""
    scratch = Scratch(
        as_words(workspace + regions.out_rows),
        as_words(workspace + regions.a_rows),
        as_words(workspace + regions.a_depth),
        as_words(workspace + regions.b_depth),
        workspace + regions.bias,
        workspace + regions.packed,
        workspace + regions.sums,
        workspace + regions.slots,
    )
    list_offsets(scratch.out_rows, walks.out_rows, task.top, task.rows)
    list_offsets(scratch.a_rows, walks.a_rows, task.top, task.rows)
    for row in range(task.rows, pieces(task.rows, TILE_ROWS) * TILE_ROWS):
        scratch.a_rows[row] = scratch.a_rows[task.rows - 1]  # computed again, and thrown away
    zero_span(scratch.bias, task.width)
    return scratch


@helper
def choose_strategy(strategies: Strategies, k: int, depth: int) -> int:
    """For the block of b that has `depth` rows from row `k` on."""
    if strategies.thin_run:
        return THIN
    if depth > 0 and k + depth <= strategies.one_row_depth and depth % ROWS_AT_ONCE == 0:
        return ONE_ROW
    return IN_PLACE if k + depth <= strategies.unpacked_depth else PANELS


@helper
def add_block(
    b: Block,
    a: Gathered,
    place: Place,
    task: Task,
    strip_rows: int,
    strategies: Strategies,
    scratch: Scratch,
    initial: Floats,
    output: Output,
) -> None:
    """Adds a @ b to the task's sums, a strip of rows at a time. The last block finishes them."""
    is_first, is_last = place.k == task.first_k, place.k + b.depth == task.end_k
    for top in range(0, task.rows, strip_rows):
        rows, out_rows = min(strip_rows, task.rows - top), scratch.out_rows + top
        # Sums that take only one block all use one strip, which stays in the level 1 cache.
        strip = Matrix(scratch.sums + (0 if is_first and is_last else top * b.width), b.width)
        before = sums = strip
        if is_first and initial:
            for row in range(rows):
                source = initial + (place.corner + out_rows[row])
                copy_span(strip.start + row * b.width, source, b.columns)
        elif is_first:
            before = Matrix(scratch.bias, 0)

        needs_finishing = False
        if is_last:
            tile = listed_tile(place.plane, out_rows, rows, task.left, b.columns, b.width)
            prefetch_output(output, place.corner, tile)
            if output.plain_out and fits_register_tiles(tile):
                sums = Matrix(output.plain_out + (place.corner + out_rows[0]), tile.spacing)
            else:
                needs_finishing = True

        terms = Gathered(a.values, a.rows + top, a.depth)
        if place.strategy == PANELS:
            multiply_panels(b, sums, before, terms, rows)
        elif place.strategy == IN_PLACE:
            prefetches = strategies.is_streaming and top == 0
            multiply_in_place(b, sums, before, terms, rows, strategies.b_panel_stride, prefetches)
        elif place.strategy == ONE_ROW:
            multiply_one_row(b, sums, before, terms)
        else:
            multiply_thin(b, sums, before, terms, rows, strategies.thin_run, place.k)

        if needs_finishing:
            routine, operands, state = output.routine, output.operands, output.state
            slots, slot_floats = scratch.slots, strip_rows * b.width
            finish(strip.start, tile, routine, operands, slots, slot_floats, top == 0, state)


@helper
def prefetch_output(output: Output, corner: int, tile: Tile) -> None:
    """What finishing a strip will touch, so that it arrives while the strip is summed."""
    if output.state.weight:
        for row in range(tile.height):
            prefetch_state(output.state, corner + tile.rows[row], tile.width)
    elif output.distant_out:
        for row in range(tile.height):
            for j in range(0, tile.width, LINE_FLOATS):
                prefetch_for_write(output.distant_out + (corner + tile.rows[row] + j))


@helper
def fits_register_tiles(tile: Tile) -> bool:
    """Register tiles write whole vectors, in pairs of evenly spaced rows."""
    return tile.width == tile.pitch and tile.height % 2 == 0 and tile.spacing != 0
