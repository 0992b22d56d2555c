"""The matrix product: the loops that all its methods share. `task.py` says what a method is.

`a` is read through tables of offsets, so the windows of an image can serve as its rows without
being copied.
"""

from collections.abc import Callable
from typing import Any

from nntcli.kernels.access import as_words, floats_at, load, prefetch_for_write, store
from nntcli.kernels.language import Floats, Ints, helper, kernel
from nntcli.kernels.map.kernel import Tile, listed_tile
from nntcli.kernels.map.routine import Routine
from nntcli.kernels.matmul.blocking import TILE_ROWS, Blocks, Sizes
from nntcli.kernels.matmul.finishing import finish
from nntcli.kernels.matmul.lookahead import LINE_BYTES, prefetch_next_block, prefetch_next_rows
from nntcli.kernels.matmul.parameters import Distant, DistantViews, Division, Regions, Walks
from nntcli.kernels.matmul.shortcut import Shortcut, take_shortcut
from nntcli.kernels.matmul.task import DepthBlock, Scratch, Strip, Task
from nntcli.kernels.matmul.tile import Matrix
from nntcli.kernels.movement.kernel import copy_span, zero_span
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import list_offsets, offset_of, pieces, share
from nntcli.kernels.update.kernel import State, prefetch_state


def product_kernel(
    name: str,
    factor_type: Any,
    settings_type: Any,
    prepare: Callable[..., Any],
    multiply: Callable[..., None],
) -> Callable[..., None]:
    """The kernel for one method, which takes a, b and its settings as those types.

    The loops are in the entry point itself, because Numba would optimize `finish`, which is large,
    again for each helper that lay between the two.
    """

    def product(
        task: int,
        workspace: Floats,
        a: Any,
        b: Any,
        settings: Any,
        bias: Floats,
        scale: Floats,
        bias_size: int,
        initial: Floats,
        plain_out: Floats,
        distant_a: Distant,
        distant_b: Distant,
        distant_views: DistantViews,
        shortcut: Shortcut,
        routine: Routine,
        operands: Ints,
        state: State,
        sizes: Sizes,
        walks: Walks,
        blocks: Blocks,
        division: Division,
        regions: Regions,
    ) -> None:
        """(initial + a[batch, rows, depth] @ b[batch, depth, columns]) * scale + bias, finished.

        With no scale, `initial` replaces the bias. `MatMulSchedule` describes the parameters.
        """
        own, strip_rows = find_task(task, sizes, blocks, division), division.strip_rows
        scratch = prepare_scratch(workspace, regions, walks, own)
        slots, slot_floats = workspace + regions.slots, strip_rows * own.width
        for plane in range(own.first_plane, own.end_plane):
            batch = plane - own.part * sizes.batch
            corner = offset_of(walks.out_batch, plane) + own.left
            offsets = offset_of(walks.a_batch, batch), offset_of(walks.b_batch, batch)
            load_columns(scratch, bias, scale, corner % bias_size, own)

            k, is_last = own.first_k, False
            while not is_last:  # at least once, since a sum of no terms is stored too
                depth = min(blocks.depth, own.end_k - k)
                is_first, is_last = k == own.first_k, k + depth == own.end_k
                is_listed = plane > own.first_plane  # several planes have one block each
                block = DepthBlock(own, *offsets, k, depth, is_listed, walks, scratch)
                prepared = prepare(a, b, block, settings)

                for top in range(0, own.rows, strip_rows):
                    strip = find_strip(top, strip_rows, corner, own, scratch, is_first and is_last)
                    before = start_sums(strip, own, initial, scratch) if is_first else strip.sums
                    sums, is_stored = strip.sums, False
                    if is_last:
                        prefetch_output(state, distant_views, strip, own)
                        sums, is_stored = place_results(plain_out, strip, own)
                    if distant_a.start:
                        prefetch_next_rows(distant_a, block, top, strip_rows)
                    if distant_b.start:
                        prefetch_next_block(distant_b, block, top, strip_rows)
                    multiply(prepared, sums, before, top, strip.rows)
                    if not is_last:
                        continue
                    if shortcut.out and not is_stored:
                        take_shortcut(shortcut, strip, own.columns, scratch, bool(scale))
                        continue
                    if scale:
                        scale_sums(sums, strip.rows, own.width, scratch)
                    if not is_stored:
                        tile, is_top = tile_of(strip, plane, own), top == 0
                        finish(
                            sums.start, tile, routine, operands, slots, slot_floats, is_top, state
                        )
                k += depth

    product.__name__ = product.__qualname__ = name
    product.__annotations__ |= {"a": factor_type, "b": factor_type, "settings": settings_type}
    return kernel(product)


@helper
def find_task(task: int, sizes: Sizes, blocks: Blocks, division: Division) -> Task:
    inner_batch, task_planes, part_depth, _ = division
    task, column_block = divmod(task, pieces(sizes.columns, blocks.columns))
    task, inner = divmod(task, inner_batch)
    task, row_block = divmod(task, pieces(sizes.rows, blocks.rows))
    first, end = share(task * inner_batch + inner, task_planes, sizes.batch * blocks.parts)
    part = first // sizes.batch
    top, bottom = share(row_block, blocks.rows, sizes.rows)
    left, right = share(column_block, blocks.columns, sizes.columns)
    first_k, end_k = share(part, part_depth, sizes.depth)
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
        workspace + regions.start,
        workspace + regions.scale,
        workspace + regions.shift,
        workspace + regions.packed,
        workspace + regions.sums,
    )
    list_offsets(scratch.out_rows, walks.out_rows, task.top, task.rows)
    list_offsets(scratch.a_rows, walks.a_rows, task.top, task.rows)
    for row in range(task.rows, pieces(task.rows, TILE_ROWS) * TILE_ROWS):
        scratch.a_rows[row] = scratch.a_rows[task.rows - 1]  # computed again, and thrown away
    zero_span(scratch.start, task.width)
    return scratch


@helper
def load_columns(scratch: Scratch, bias: Floats, scale: Floats, first: int, task: Task) -> None:
    """Copies the task's part of the scale and of the bias, which only the first part adds."""
    if scale:
        copy_span(scratch.scale, scale + first, task.columns)
        zero_span(scratch.shift, task.width)
    if bias and task.part == 0:
        copy_span(scratch.shift if scale else scratch.start, bias + first, task.columns)


@helper
def scale_sums(sums: Matrix, rows: int, width: int, scratch: Scratch) -> None:
    for j in range(0, width, LANES):
        scale, shift = load(scratch.scale + j, LANES), load(scratch.shift + j, LANES)
        for row in range(rows):
            at = sums.start + (row * sums.pitch + j)
            store(at, load(at, LANES) * scale + shift, LANES)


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
def start_sums(strip: Strip, task: Task, initial: Floats, scratch: Scratch) -> Matrix:
    """What the first block's products are added to."""
    if not initial:
        return Matrix(scratch.start, 0)
    for row in range(strip.rows):
        source = initial + (strip.corner + strip.offsets[row])
        copy_span(strip.sums.start + row * task.width, source, task.columns)
    return strip.sums


@helper
def prefetch_output(state: State, distant_views: DistantViews, strip: Strip, task: Task) -> None:
    """Prefetches what finishing will touch, so that it arrives while the strip is summed."""
    if state.weight:
        for row in range(strip.rows):
            prefetch_state(state, strip.corner + strip.offsets[row], task.columns)
    for number in range(distant_views.size):
        address = distant_views.entries[2 * number]
        value_bytes = distant_views.entries[2 * number + 1]
        for row in range(strip.rows):
            start = address + (strip.corner + strip.offsets[row]) * value_bytes
            for line in range(start, start + task.columns * value_bytes, LINE_BYTES):
                prefetch_for_write(floats_at(line))


@helper
def place_results(plain_out: Floats, strip: Strip, task: Task) -> tuple[Matrix, bool]:
    """Where the last block's sums go, and whether that is the output itself."""
    # A register tile writes whole vectors, in pairs of evenly spaced rows.
    if plain_out and task.columns == task.width and strip.rows % 2 == 0:
        spacing = tile_of(strip, 0, task).spacing
        if spacing:
            return Matrix(plain_out + (strip.corner + strip.offsets[0]), spacing), True
    return strip.sums, False
