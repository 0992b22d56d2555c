"""How a matrix product is cut into tasks. The number of threads has no say in it."""

from functools import lru_cache
from typing import NamedTuple

from nntcli.kernels.schedule import CACHED_FLOATS, WIDEST_VECTOR
from nntcli.ops.dividing import ceil_div, even_share, round_up

TILE_ROWS = 6
WIDEST_PANEL = 64
"""Every CPU's register tile divides this, so blocks are the same on all of them."""

# A task's sums and its packed part of b, in floats, share the level 2 cache.
SUM_FLOATS = 65536
PACKED_FLOATS = 65536
MOST_DEPTH = 512
MOST_COLUMNS = 320
MOST_UPDATED_COLUMNS = 2048
# So few sums stay in the nearest cache, where short pieces of a long depth can join them.
NEAR_SUMS = 4096
NEAR_DEPTH = 32
# So few rows wait for a large b to come from memory: the product is "streaming".
FEW_ROWS = 18
FEW_ROWS_SUMS = 8192
FEW_ROWS_DEPTH = 8
ONE_ROW_FLOATS = 32768
LEAST_HALVED_WEIGHT = 2**15
WANTED_TASKS = 8
DEEP = 16  # a product with this much depth for each column is mostly a, and has few results
LEAST_TASK_WORK = 300_000  # multiply-adds
LOAD_COST = 4  # of a value of b from the level 2 cache, in those
THIN_COST = 4  # of a vector along the depth, in vectors along the columns


class Sizes(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int


class Blocks(NamedTuple):
    """A task computes `rows` x `columns` of one of `parts` of the depth, `depth` at a time."""

    rows: int
    columns: int
    depth: int
    parts: int


class Usage(NamedTuple):
    """What besides its sizes decides how a product is cut."""

    may_split: bool  # its depth
    is_shared: bool  # among threads
    is_streaming: bool
    reads_updated_rows: bool  # b is a weight, whose rows lie along the depth
    is_update: bool
    is_interleaved: bool  # the batch's products share their rows, as a convolution's groups do


@lru_cache(maxsize=256)
def choose_blocks(sizes: Sizes, usage: Usage) -> Blocks:
    """The largest blocks that fit the cache, cut further if threads are to share the work."""
    batch, rows, columns, depth = sizes
    may_split, is_shared, is_streaming, reads_updated_rows, is_update, is_interleaved = usage
    # Threads update a weight by rows. If they read it so too, it never moves between their caches.
    is_mostly_weight = depth >= 4 * rows and depth * columns >= LEAST_HALVED_WEIGHT
    parts = least_parts = 2 if may_split and reads_updated_rows and is_mostly_weight else 1
    if is_streaming:
        return _streaming_blocks(sizes, may_split, parts)
    # A shallow update mostly moves its weight and moments, which go fastest in whole rows.
    keeps_rows = is_update and depth * min(columns, MOST_UPDATED_COLUMNS) <= PACKED_FLOATS
    most_columns = MOST_UPDATED_COLUMNS if keeps_rows else MOST_COLUMNS
    block_columns = even_share(columns, most_columns, WIDEST_PANEL)
    block_columns = min(block_columns, round_up(columns, WIDEST_VECTOR))
    block_rows = even_share(rows, SUM_FLOATS // max(block_columns, WIDEST_PANEL), TILE_ROWS)
    work = batch * max(rows, LOAD_COST) * round_up(columns, WIDEST_VECTOR) * depth
    wanted = min(WANTED_TASKS, work // LEAST_TASK_WORK) * is_shared
    # Each thread has half the samples of a large `a` in its cache, so the first cut is along those.
    if wanted >= WANTED_TASKS:
        if may_split and depth >= max(rows, DEEP * columns):
            parts = least_parts = 2
        elif is_interleaved:
            block_rows = min(block_rows, round_up(ceil_div(rows, 2), TILE_ROWS))
    while (tasks := count_blocks(sizes, block_rows, block_columns) * parts) < wanted:
        if may_split and depth // parts >= 4 * max(MOST_DEPTH, min(rows, columns)):
            parts *= 2
        elif keeps_rows and block_rows > 8 * TILE_ROWS:
            block_rows = round_up(ceil_div(block_rows, 2), TILE_ROWS)
        elif block_columns > WIDEST_PANEL and block_rows < 4 * block_columns:
            block_columns = round_up(block_columns // 2, WIDEST_PANEL)
        elif block_rows > 16 * TILE_ROWS or (tasks == 1 and block_rows > TILE_ROWS):
            block_rows = round_up(block_rows // 2, TILE_ROWS)
        else:
            break
    most_depth = min(MOST_DEPTH, PACKED_FLOATS // block_columns)
    if parts > least_parts and block_rows * block_columns <= NEAR_SUMS:
        most_depth = NEAR_DEPTH
    block_depth = even_share(max(ceil_div(depth, parts), 1), most_depth, WIDEST_VECTOR)
    return Blocks(block_rows, block_columns, block_depth, parts)


def planes_in_task(sizes: Sizes, blocks: Blocks) -> int:
    """Products of a batch that are one block each go several to a task, if they are small."""
    batch, rows, columns, depth = sizes
    if rows > blocks.rows or columns > blocks.columns or depth > blocks.depth or blocks.parts > 1:
        return 1
    most = LEAST_TASK_WORK // (blocks.rows * blocks.columns * blocks.depth)
    return max(min(most, batch // WANTED_TASKS), 1)


def is_thin(columns: int, run: int) -> bool:
    """Whether vectors had better follow runs of consecutive depth than so few columns."""
    return THIN_COST * columns <= min(run, WIDEST_VECTOR) and 2 * run > WIDEST_VECTOR


def waits_for_memory(sizes: Sizes) -> bool:
    return sizes.rows <= FEW_ROWS and sizes.columns * sizes.depth > CACHED_FLOATS


def _streaming_blocks(sizes: Sizes, may_split: bool, parts: int) -> Blocks:
    """A b that comes from memory is read fastest in long lines, a few at a time."""
    rows = round_up(sizes.rows, TILE_ROWS)
    most_columns = round_up(FEW_ROWS_SUMS // round_up(sizes.rows, 2), WIDEST_PANEL)
    columns = even_share(sizes.columns, most_columns, WIDEST_PANEL)
    while count_blocks(sizes, rows, columns) * parts < WANTED_TASKS:
        if may_split and sizes.depth // parts >= 2 * MOST_DEPTH:
            parts *= 2
        elif columns > MOST_COLUMNS:
            columns = round_up(columns // 2, WIDEST_PANEL)
        else:
            break
    # One row sweeps along b whatever the depth, which then only spreads the cost of a block.
    depth = round_up(ONE_ROW_FLOATS // columns, FEW_ROWS_DEPTH)
    return Blocks(rows, columns, depth if sizes.rows == 1 else FEW_ROWS_DEPTH, parts)


def count_blocks(sizes: Sizes, block_rows: int, block_columns: int) -> int:
    return sizes.batch * ceil_div(sizes.rows, block_rows) * ceil_div(sizes.columns, block_columns)
