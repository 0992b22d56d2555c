"""Attention in tiles, with an online softmax as in FlashAttention.

`nntcli.ops.attention` gives the shapes.
"""

from nntcli.kernels.access import load, store
from nntcli.kernels.attention.heads import (
    Head,
    Noise,
    Span,
    clear_rows,
    head_of,
    head_rows,
    sequence_of,
)
from nntcli.kernels.attention.products import (
    by_columns,
    multiply,
    pack_down,
    pack_transposed,
    store_down,
    whole_vectors,
)
from nntcli.kernels.attention.schedule import QUERY_BLOCK, MaskStrides, Regions
from nntcli.kernels.attention.tiles import (
    Tile,
    Work,
    compute_terms,
    dropout_factors,
    prepare_work,
    query_block,
    scale_row,
    tile_from,
    weights_of,
)
from nntcli.kernels.functions import divide_or_zero
from nntcli.kernels.language import Floats, Int32s, helper, kernel, subroutine
from nntcli.kernels.matmul.matrices import shifted
from nntcli.kernels.matmul.tile import Matrix
from nntcli.kernels.rowwise.kernel import LOWEST
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import pieces
from nntcli.kernels.vector import maximum, splat
from nntcli.ops.attention import Scoring, Sizes


@subroutine
def update_softmax(work: Work, head: Head, tile: Tile, factors: Floats) -> None:
    """Replaces the terms with packed weights, which are relative to the largest term so far.

    factors[queries] get what the earlier tiles' sums must be multiplied by to match.
    """
    keys, queries, terms = tile.keys, tile.queries, work.terms
    for j in range(0, queries.size, LANES):
        query, lanes = queries.first + j, queries.size - j
        old_largest = load(head.maxima + query, lanes) if keys.first else splat(LOWEST)
        largest, total = old_largest, splat(0)
        for i in range(0, keys.size, 2):
            at = shifted(terms, i, j).start
            largest = maximum(maximum(load(at, LANES), load(at + terms.pitch, LANES)), largest)
        for i in range(0, keys.size, 2):
            at = shifted(terms, i, j).start
            first = weights_of(load(at, LANES), largest, work, head)
            second = weights_of(load(at + terms.pitch, LANES), largest, work, head)
            total += first + second
            if work.scoring.dropout_rate:
                first *= dropout_factors(work, head, query, keys.first + i)
                second *= dropout_factors(work, head, query, keys.first + i + 1)
            store_down(work.precision, terms, i, j, first, second)
        if keys.first:
            factor = weights_of(old_largest, largest, work, head)
            total += factor * load(head.sums + query, lanes)
            store(factors + j, factor, LANES)
        store(head.maxima + query, largest, lanes)
        store(head.sums + query, total, lanes)


@helper
def attend_block(
    outputs: Matrix, work: Work, head: Head, block: Span, totals: Matrix, factors: Floats
) -> None:
    """Computes the outputs of a block of queries. totals[queries, value width] holds their sums."""
    precision, width = work.precision, work.sizes.value_width
    queries = shifted(head.queries, block.first, 0)
    pack_transposed(precision, work.queries, work.room, queries, block.size, work.sizes.key_width)

    tile = tile_from(0, block, head, work)
    while tile.keys.size:
        keys, count, sums = tile.keys, tile.queries.size, shifted(totals, tile.skipped, 0)
        compute_terms(work, head, tile)
        update_softmax(work, head, tile, factors)
        if keys.first:
            for i in range(count):
                scale_row(sums, sums, i, sums.pitch, factors[i])
        rows = shifted(head.values, keys.first, 0)
        values = pack_down(precision, work.room, rows, keys.size, width)
        before = sums if keys.first else work.zeros
        multiply(precision, sums, before, by_columns(work.terms), values, count, width, keys.size)
        tile = tile_from(keys.first + keys.size, block, head, work)

    for j in range(0, block.size, LANES):
        weights = load(head.sums + (block.first + j), block.size - j)
        store(factors + j, divide_or_zero(splat(1), weights), LANES)
    for i in range(block.size):
        scale_row(shifted(outputs, block.first, 0), totals, i, width, factors[i])


@kernel
def attend(
    task: int,
    workspace: Floats,
    out: Floats,
    statistics: Floats,
    query: Floats,
    key: Floats,
    value: Floats,
    starts: Int32s,
    first_position: Floats,
    mask: Floats,
    mask_strides: MaskStrides,
    scoring: Scoring,
    dropout_noise: Noise,
    sizes: Sizes,
    regions: Regions,
    precision: Floats,
    parts: int,
) -> None:
    """Computes the outputs of every `parts`-th block of queries, in one head of one sequence."""
    plane, part = divmod(task, parts)
    sequence, number = sequence_of(plane // sizes.heads, starts, sizes), plane % sizes.heads
    length, width = sequence.queries.size, sizes.value_width
    outputs = head_rows(out, sequence.queries, number, sizes.heads, width)
    if sequence.is_spare:
        if part == 0:
            clear_rows(outputs, length, width)
        return
    position = int(first_position[0]) if first_position else 0
    work = prepare_work(workspace, regions, sizes, scoring, precision, position)
    head = head_of(
        sequence, number, query, key, value, mask, mask_strides, statistics, dropout_noise, sizes
    )
    totals = Matrix(workspace + regions.totals, whole_vectors(width))
    for block in range(part, pieces(length, QUERY_BLOCK), parts):
        queries = query_block(block, length)
        attend_block(outputs, work, head, queries, totals, workspace + regions.per_query)
