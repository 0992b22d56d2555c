"""How a matrix product is cut into tasks and blocks. It does not depend on the thread count."""

from functools import lru_cache
from typing import NamedTuple

from nntcli.kernels.schedule import CACHED_FLOATS, WIDEST_VECTOR
from nntcli.ops.dividing import ceil_div, even_share, round_up
from nntcli.ops.packing import PANEL_COLUMNS

TILE_ROWS = 6
WIDEST_PANEL = 64
"""The width of every CPU's register tile divides this, so blocks are the same on all CPUs."""

GROUP_ROWS = 48
"""Rows of a that are packed or prefetched together: whole vectors, and whole strips."""

WANTED_TASKS = 8
MIN_TASK_WORK = 300_000  # multiply-adds
LOAD_COST = 4  # of one value of b from the level 2 cache, in multiply-adds
THIN_COST = 4  # of a vector along the depth, in vectors along the columns

# A task's sums and its packed block of b share the level 2 cache.
SUM_FLOATS = 65536
SMALL_SUM_FLOATS = 16384  # on a packed b, where small tasks cost nothing and balance the threads
PACKED_FLOATS = 65536
MAX_DEPTH = 512
MAX_BLOCK_COLUMNS = 320
MAX_UPDATED_COLUMNS = 2048

# Each task fetches a large b from memory again, so tasks then have more rows and fewer columns.
MANY_ROWS = 256
TALL_SUM_FLOATS = 131072
TALL_COLUMNS = 128  # twice as many if each task must pack a again
SHALLOW_FLOATS = 16384
"""With few rows, a large b goes in blocks of this size, so that the next one stays prefetched."""

# Up to this many sums stay in the level 1 cache, together with a block of this depth.
LEVEL_1_SUMS = 4096
LEVEL_1_DEPTH = 32

MIN_HALVED_WEIGHT = 2**15  # values
MAX_HALVED_OUTPUT = 2**21  # each half has a copy of the output
DEEP = 16  # with this much depth for each column, a product mostly reads a and has few results

# A product is "streaming" if it has so few rows that it mostly waits for b to come from memory.
MAX_STREAMING_ROWS = 18
STREAMING_SUMS = 8192
STREAMING_DEPTH = 8
ONE_ROW_FLOATS = 32768  # in a block of b

# With up to this many rows, a packed b is read one panel at a time, in the order of its memory.
MAX_BY_PANELS_ROWS = 2
MAX_SEQUENTIAL_COLUMNS = 1024  # so that a task's workspace stays small
SEQUENTIAL_TASK_BYTES = 2**17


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
    """What decides how a product is cut, besides its sizes."""

    may_split: bool  # its depth may be cut into parts
    is_shared: bool  # among threads
    is_streaming: bool
    reads_updated_rows: bool  # b is a trained weight, whose rows lie along the depth
    is_update: bool  # the output is a weight
    is_interleaved: bool  # the batch's matrices interleave their rows, as a convolution's groups do
    packs_a: bool  # each task does, so narrow tasks would pack it many times
    is_b_packed: bool  # already, so a task has no packing to spread over its rows
    word_values: int  # a factor's values in a 32-bit word, which one instruction takes at once


class Limits(NamedTuple):
    """The most that one task may have."""

    columns: int
    sum_floats: int
    packed_floats: int  # in a block of b


@lru_cache(maxsize=256)
def choose_blocks(sizes: Sizes, usage: Usage) -> Blocks:
    # Threads update a weight by rows. If they read it so too, it never moves between their caches.
    weight_values = sizes.depth * sizes.columns
    is_mostly_weight = sizes.depth >= 4 * sizes.rows and weight_values >= MIN_HALVED_WEIGHT
    may_halve = usage.may_split and sizes.rows * sizes.columns <= MAX_HALVED_OUTPUT
    parts = 2 if may_halve and usage.reads_updated_rows and is_mostly_weight else 1
    if usage.is_streaming:
        return _streaming_blocks(sizes, usage, parts)
    return _cached_blocks(sizes, usage, parts)


def _cached_blocks(sizes: Sizes, usage: Usage, parts: int) -> Blocks:
    """The largest blocks that fit the cache, halved until the threads have enough tasks."""
    limits = _limits(sizes, usage)
    columns = even_share(sizes.columns, limits.columns, WIDEST_PANEL)
    columns = min(columns, round_up(sizes.columns, WIDEST_VECTOR))
    rows = even_share(sizes.rows, limits.sum_floats // max(columns, WIDEST_PANEL), TILE_ROWS)
    largest = Blocks(rows, columns, sizes.depth, parts)

    wanted = _wanted_tasks(sizes, usage) if usage.is_shared else 0
    if wanted >= WANTED_TASKS and not usage.is_b_packed:
        largest = _halved_by_samples(sizes, usage, largest)
    blocks = largest
    while count_tasks(sizes, blocks) < wanted and (smaller := _halved(sizes, usage, blocks)):
        blocks = smaller
    if wanted:
        blocks = _evened(sizes, blocks)

    if blocks.parts > largest.parts and blocks.rows * blocks.columns <= LEVEL_1_SUMS:
        max_words = LEVEL_1_DEPTH
    else:
        max_words = min(MAX_DEPTH, limits.packed_floats // blocks.columns)
    part_depth = max(ceil_div(sizes.depth, blocks.parts), 1)
    depth = even_share(part_depth, max_words * usage.word_values, WIDEST_VECTOR)
    return blocks._replace(depth=depth)


def _limits(sizes: Sizes, usage: Usage) -> Limits:
    columns = MAX_UPDATED_COLUMNS if _keeps_whole_rows(sizes, usage) else MAX_BLOCK_COLUMNS
    usual = Limits(columns, SUM_FLOATS, PACKED_FLOATS)
    if sizes.depth * sizes.columns <= CACHED_FLOATS * usage.word_values:  # b stays in the cache
        return usual._replace(sum_floats=SMALL_SUM_FLOATS) if usage.is_b_packed else usual
    if sizes.rows > MANY_ROWS:
        columns = 2 * TALL_COLUMNS if usage.packs_a else TALL_COLUMNS
        return usual._replace(columns=columns, sum_floats=TALL_SUM_FLOATS)
    return usual if usage.is_b_packed else usual._replace(packed_floats=SHALLOW_FLOATS)


def _keeps_whole_rows(sizes: Sizes, usage: Usage) -> bool:
    """A shallow update mostly moves its weight and moments, which go fastest in whole rows."""
    is_shallow = sizes.depth * min(sizes.columns, MAX_UPDATED_COLUMNS) <= PACKED_FLOATS
    return usage.is_update and is_shallow


def _halved_by_samples(sizes: Sizes, usage: Usage, blocks: Blocks) -> Blocks:
    """Each thread has half of a large a's samples in its cache, so the first cut is along those."""
    if usage.may_split and sizes.depth >= max(sizes.rows, DEEP * sizes.columns):
        return blocks._replace(parts=2)
    if usage.is_interleaved:
        return blocks._replace(rows=min(blocks.rows, round_up(ceil_div(sizes.rows, 2), TILE_ROWS)))
    return blocks


def _halved(sizes: Sizes, usage: Usage, blocks: Blocks) -> Blocks | None:
    """Blocks of half the size, by the cut that costs least. None if no cut is worth its cost."""
    rows, columns, _, parts = blocks
    is_wide = columns > WIDEST_PANEL
    narrower = blocks._replace(columns=round_up(columns // 2, WIDEST_PANEL))
    min_split_depth = 4 * max(MAX_DEPTH, min(sizes.rows, sizes.columns))
    if usage.is_b_packed and is_wide and sizes.depth < DEEP * sizes.columns:
        return narrower
    if usage.may_split and sizes.depth // parts >= min_split_depth:
        return blocks._replace(parts=2 * parts)
    if _keeps_whole_rows(sizes, usage) and rows > 8 * TILE_ROWS:
        return blocks._replace(rows=round_up(ceil_div(rows, 2), TILE_ROWS))
    if is_wide and rows < 4 * columns:
        return narrower
    if rows > 16 * TILE_ROWS or (count_tasks(sizes, blocks) == 1 and rows > TILE_ROWS):
        return blocks._replace(rows=round_up(rows // 2, TILE_ROWS))
    return None


def _evened(sizes: Sizes, blocks: Blocks) -> Blocks:
    """With few tasks, an odd one would leave one of two threads idle for long."""
    tasks, row_blocks = count_tasks(sizes, blocks), ceil_div(sizes.rows, blocks.rows)
    if row_blocks > 1 and tasks % 2 and tasks < 4 * WANTED_TASKS:
        return blocks._replace(rows=round_up(ceil_div(sizes.rows, row_blocks + 1), TILE_ROWS))
    return blocks


def _wanted_tasks(sizes: Sizes, usage: Usage) -> int:
    width = round_up(sizes.columns, WIDEST_VECTOR)
    work = sizes.batch * max(sizes.rows, LOAD_COST) * width * sizes.depth // usage.word_values
    return min(WANTED_TASKS, work // MIN_TASK_WORK)


def _streaming_blocks(sizes: Sizes, usage: Usage, parts: int) -> Blocks:
    """A b that comes from memory is read fastest in long rows, a few at a time."""
    rows = round_up(sizes.rows, TILE_ROWS)
    max_columns = round_up(STREAMING_SUMS // round_up(sizes.rows, 2), WIDEST_PANEL)
    columns = even_share(sizes.columns, max_columns, WIDEST_PANEL)
    while _count_blocks(sizes, rows, columns) * parts < WANTED_TASKS:
        if usage.may_split and sizes.depth // parts >= 2 * MAX_DEPTH:
            parts *= 2
        elif columns > MAX_BLOCK_COLUMNS:
            columns = round_up(columns // 2, WIDEST_PANEL)
        else:
            break
    depth = STREAMING_DEPTH
    if sizes.rows == 1:  # its strategy reads b in the same order at any depth; more saves overhead
        depth = round_up(ONE_ROW_FLOATS // columns, STREAMING_DEPTH)
    return Blocks(rows, columns, depth, parts)


def sequential_blocks(sizes: Sizes, b_bytes: int) -> Blocks:
    """Each task is one run of b's memory. Few and long ones keep the prefetcher ahead."""
    tasks = round_up(min(ceil_div(b_bytes, SEQUENTIAL_TASK_BYTES), WANTED_TASKS), 2)
    columns = round_up(ceil_div(sizes.columns, tasks), PANEL_COLUMNS)
    return Blocks(TILE_ROWS, min(columns, MAX_SEQUENTIAL_COLUMNS), sizes.depth, 1)


def _count_blocks(sizes: Sizes, block_rows: int, block_columns: int) -> int:
    return sizes.batch * ceil_div(sizes.rows, block_rows) * ceil_div(sizes.columns, block_columns)


def count_tasks(sizes: Sizes, blocks: Blocks) -> int:
    """If each task takes one plane; see `planes_in_task`."""
    return _count_blocks(sizes, blocks.rows, blocks.columns) * blocks.parts


def planes_in_task(sizes: Sizes, blocks: Blocks) -> int:
    """A task takes several matrices of a batch if they are small, and one block each."""
    batch, rows, columns, depth = sizes
    if rows > blocks.rows or columns > blocks.columns or depth > blocks.depth or blocks.parts > 1:
        return 1
    fitting = MIN_TASK_WORK // (blocks.rows * blocks.columns * blocks.depth)
    return max(min(fitting, batch // WANTED_TASKS), 1)


def is_thin(columns: int, run: int) -> bool:
    """Whether vectors are fuller along a `run` of consecutive depth than along so few columns."""
    return THIN_COST * columns <= min(run, WIDEST_VECTOR) and 2 * run > WIDEST_VECTOR


def waits_for_memory(sizes: Sizes) -> bool:
    return sizes.rows <= MAX_STREAMING_ROWS and sizes.columns * sizes.depth > CACHED_FLOATS
