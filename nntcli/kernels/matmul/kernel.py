"""The matrix product: the loops that all its strategies share.

A task computes some rows and columns of the output. It takes b one block of the depth at a time,
and multiplies each strip of its rows by that block. `a` is read in place, through tables of
offsets, so the windows of an image can serve as its rows without being copied.

The loops stay in the entry point because Numba optimizes `finish`, which is large, again for each
helper that lies between the two.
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


class Strip(NamedTuple):
    """A few of a task's rows, which are multiplied by a block of b together."""

    rows: int
    corner: int  # row i starts at corner + offsets[i] of the output
    offsets: Ints
    sums: Matrix  # in the workspace


class Scratch(NamedTuple):
    """The regions of a thread's workspace. The first four hold offsets."""

    out_rows: Ints
    a_rows: Ints
    a_depth: Ints
    b_depth: Ints
    bias: Floats
    packed: Floats
    sums: Floats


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
    plain_out: Floats,
    distant_out: Floats,
    routine: Routine,
    operands: Ints,
    state: State,
    sizes: Sizes,
    walks: Walks,
    blocks: Blocks,
    inner_batch: int,
    task_planes: int,
    strip_rows: int,
    strategies: Strategies,
    regions: Regions,
) -> None:
    """(initial or bias) + a[batch, rows, depth] @ b[batch, depth, columns], then `finish`.

    `MatMulSchedule` describes each parameter.
    """
    own = find_task(task, sizes, blocks, inner_batch, task_planes)
    scratch = prepare_scratch(workspace, regions, walks, own)
    slots, slot_floats = workspace + regions.slots, strip_rows * own.width
    for plane in range(own.first_plane, own.end_plane):
        batch = plane - own.part * sizes.batch
        corner = offset_of(walks.out_batch, plane) + own.left
        a_plane, b_offset = a + offset_of(walks.a_batch, batch), offset_of(walks.b_batch, batch)
        if bias and own.part == 0:
            copy_span(scratch.bias, bias + corner % bias_size, own.columns)

        k, is_last = own.first_k, False
        while not is_last:  # at least once, since a sum of no terms is stored too
            depth = min(blocks.depth, own.end_k - k)
            is_first, is_last = k == own.first_k, k + depth == own.end_k
            block = find_block(b, unpacked_b, b_offset, k, depth, own, walks, strategies, scratch)
            strategy = choose_strategy(strategies, block)
            if plane == own.first_plane:  # several planes have one block each, and share these
                list_depth_offsets(scratch, walks, block, strategy)
            if strategy == PANELS:
                pack_panels(block)
            elif strategy == THIN:
                pack_thin(block)

            for top in range(0, own.rows, strip_rows):
                strip = find_strip(top, strip_rows, corner, own, scratch, is_first and is_last)
                before = start_sums(strip, block, initial, scratch.bias) if is_first else strip.sums
                sums, is_stored = strip.sums, False
                if is_last:
                    prefetch_output(state, distant_out, strip, block)
                    sums, is_stored = place_results(plain_out, strip, own)
                terms = Gathered(a_plane, scratch.a_rows + top, scratch.a_depth)
                if strategy == PANELS:
                    multiply_panels(block, sums, before, terms, strip.rows)
                elif strategy == IN_PLACE:
                    multiply_in_place(block, sums, before, terms, strip.rows, strategies, top == 0)
                elif strategy == ONE_ROW:
                    multiply_one_row(block, sums, before, terms)
                else:
                    multiply_thin(block, sums, before, terms, strip.rows, strategies.thin_run)
                if is_last and not is_stored:
                    tile = tile_of(strip, plane, own)
                    finish(sums.start, tile, routine, operands, slots, slot_floats, top == 0, state)
            k += depth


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
    )
    list_offsets(scratch.out_rows, walks.out_rows, task.top, task.rows)
    list_offsets(scratch.a_rows, walks.a_rows, task.top, task.rows)
    for row in range(task.rows, pieces(task.rows, TILE_ROWS) * TILE_ROWS):
        scratch.a_rows[row] = scratch.a_rows[task.rows - 1]  # computed again, and thrown away
    zero_span(scratch.bias, task.width)
    return scratch


@helper
def find_block(
    b: Floats,
    unpacked_b: Floats,
    plane_offset: int,
    k: int,
    depth: int,
    task: Task,
    walks: Walks,
    strategies: Strategies,
    scratch: Scratch,
) -> Block:
    """The task's columns of b, in `depth` rows from row `k` on."""
    stride, pitch = strategies.b_column_stride, walks.b_depth[2]
    corner = plane_offset + column_offset(task.left, strategies.b_panel_stride) * stride
    in_place = Matrix(unpacked_b + (corner + k * pitch), pitch)
    columns, width = task.columns, task.width
    return Block(
        b + corner, scratch.b_depth, stride, k, depth, columns, width, scratch.packed, in_place
    )


@helper
def choose_strategy(strategies: Strategies, b: Block) -> int:
    end = b.first_k + b.depth
    if strategies.thin_run:
        return THIN
    if b.depth > 0 and end <= strategies.one_row_depth and b.depth % ROWS_AT_ONCE == 0:
        return ONE_ROW
    return IN_PLACE if end <= strategies.unpacked_depth else PANELS


@helper
def list_depth_offsets(scratch: Scratch, walks: Walks, b: Block, strategy: int) -> None:
    list_offsets(scratch.a_depth, walks.a_depth, b.first_k, b.depth)
    if strategy in (PANELS, THIN):
        list_offsets(scratch.b_depth, walks.b_depth, b.first_k, b.depth)


@helper
def find_strip(
    top: int, strip_rows: int, corner: int, task: Task, scratch: Scratch, is_only_block: bool
) -> Strip:
    # Sums that need not wait for another block all use one place, which stays in the level 1 cache.
    sums = scratch.sums + (0 if is_only_block else top * task.width)
    rows = min(strip_rows, task.rows - top)
    return Strip(rows, corner, scratch.out_rows + top, Matrix(sums, task.width))


@helper
def tile_of(strip: Strip, plane: int, task: Task) -> Tile:
    """The strip as the epilogue knows it."""
    return listed_tile(plane, strip.offsets, strip.rows, task.left, task.columns, task.width)


@helper
def start_sums(strip: Strip, b: Block, initial: Floats, bias: Floats) -> Matrix:
    """What the first block's products are added to."""
    if not initial:
        return Matrix(bias, 0)
    for row in range(strip.rows):
        source = initial + (strip.corner + strip.offsets[row])
        copy_span(strip.sums.start + row * b.width, source, b.columns)
    return strip.sums


@helper
def prefetch_output(state: State, distant_out: Floats, strip: Strip, b: Block) -> None:
    """Prefetches what finishing will touch, so that it arrives while the strip is summed."""
    if state.weight:
        for row in range(strip.rows):
            prefetch_state(state, strip.corner + strip.offsets[row], b.columns)
    elif distant_out:
        for row in range(strip.rows):
            for j in range(0, b.columns, LINE_FLOATS):
                prefetch_for_write(distant_out + (strip.corner + strip.offsets[row] + j))


@helper
def place_results(plain_out: Floats, strip: Strip, task: Task) -> tuple[Matrix, bool]:
    """Where the last block's sums go, and whether that is the output itself."""
    # A register tile writes whole vectors, in pairs of evenly spaced rows.
    if plain_out and task.columns == task.width and strip.rows % 2 == 0:
        spacing = tile_of(strip, 0, task).spacing
        if spacing:
            return Matrix(plain_out + (strip.corner + strip.offsets[0]), spacing), True
    return strip.sums, False
