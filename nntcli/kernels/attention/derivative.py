"""The derivatives of attention. Each tile of weights is computed again, and then used up.

A score's derivative is weight * (value . out_grad - delta), where delta = out . out_grad.
"""

from typing import NamedTuple

from nntcli.kernels.access import load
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
    by_rows,
    holds_pairs,
    left_factor,
    lines_of,
    multiply,
    pack_down,
    pack_transposed,
    store_across,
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
from nntcli.kernels.movement.kernel import zero_span
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import pieces
from nntcli.kernels.vector import splat, sum_lanes
from nntcli.ops.attention import Scoring, Sizes


class Grads(NamedTuple):
    """The backward pass's own buffers. Those of queries and keys still lack the scores' scale."""

    scores: Matrix  # one tile, packed to be summed over its queries
    scores_down: Matrix  # the same, packed to be summed over its keys
    outputs: Matrix  # one block, packed and transposed
    deltas: Floats
    queries: Matrix  # one block
    keys: Matrix  # this and the next: the whole sequence
    values: Matrix


@helper
def prepare_grads(workspace: Floats, regions: Regions, work: Work, key_count: int) -> Grads:
    key_pitch = whole_vectors(work.sizes.key_width)
    value_pitch = whole_vectors(work.sizes.value_width)
    zero_span(workspace + regions.key_grads, key_count * key_pitch)
    zero_span(workspace + regions.value_grads, key_count * value_pitch)
    down = regions.score_grads_down if holds_pairs(work.precision) else regions.score_grads
    return Grads(
        Matrix(workspace + regions.score_grads, QUERY_BLOCK),
        Matrix(workspace + down, QUERY_BLOCK),
        Matrix(workspace + regions.out_grads, QUERY_BLOCK),
        workspace + regions.per_query,
        Matrix(workspace + regions.totals, key_pitch),
        Matrix(workspace + regions.key_grads, key_pitch),
        Matrix(workspace + regions.value_grads, value_pitch),
    )


@subroutine
def compute_deltas(
    deltas: Floats, outputs: Matrix, out_grads: Matrix, count: int, width: int
) -> None:
    """deltas[count] = the sum along each row of outputs * out_grads, both [count, width]"""
    for i in range(count):
        output, derivative = shifted(outputs, i, 0).start, shifted(out_grads, i, 0).start
        # If the sum started from zero, LLVM could call memset for a width of 0.
        delta = load(output, width) * load(derivative, width)
        for j in range(LANES, width, LANES):
            delta += load(output + j, width - j) * load(derivative + j, width - j)
        deltas[i] = sum_lanes(delta)


@subroutine
def compute_score_grads(grads: Grads, work: Work, head: Head, tile: Tile) -> None:
    """The softmax's derivative, in place.

    Before, `grads.scores` holds the derivatives of the weights after dropout. Afterwards
    `work.terms` holds those weights, and `grads.scores` the scores' derivatives, both packed.
    """
    keys, queries, precision, terms = tile.keys, tile.queries, work.precision, work.terms
    for j in range(0, queries.size, LANES):
        query, lanes = queries.first + j, queries.size - j
        largest = load(head.maxima + query, lanes)
        delta = load(grads.deltas + (tile.skipped + j), lanes)
        inverse = divide_or_zero(splat(1), load(head.sums + query, lanes))
        for i in range(0, keys.size, 2):
            at, grad_at = shifted(terms, i, j).start, shifted(grads.scores, i, j).start
            first = weights_of(load(at, LANES), largest, work, head) * inverse
            second = weights_of(load(at + QUERY_BLOCK, LANES), largest, work, head) * inverse
            first_kept, second_kept = first, second
            if work.scoring.dropout_rate:
                first_kept *= dropout_factors(work, head, query, keys.first + i)
                second_kept *= dropout_factors(work, head, query, keys.first + i + 1)
            first_grad = first_kept * load(grad_at, LANES) - first * delta
            second_grad = second_kept * load(grad_at + QUERY_BLOCK, LANES) - second * delta
            store_across(precision, terms, i, j, first_kept)
            store_across(precision, terms, i + 1, j, second_kept)
            store_across(precision, grads.scores, i, j, first_grad)
            store_across(precision, grads.scores, i + 1, j, second_grad)
            if holds_pairs(precision):  # otherwise both packings are the same
                store_down(precision, grads.scores_down, i, j, first_grad, second_grad)


@helper
def add_tile(
    grads: Grads, work: Work, head: Head, tile: Tile, queries: Matrix, out_grads: Matrix
) -> None:
    """Adds one tile's share of all three derivatives.

    `queries` and `out_grads` are the block's, packed to be summed over the queries.
    """
    precision, zeros, room = work.precision, work.zeros, work.room
    key_width, value_width = work.sizes.key_width, work.sizes.value_width
    (first_key, key_count), count = tile.keys, tile.queries.size

    compute_terms(work, head, tile)
    rows = left_factor(precision, room, shifted(head.values, first_key, 0), key_count, value_width)
    columns = shifted(grads.outputs, 0, tile.skipped)
    multiply(precision, grads.scores, zeros, rows, columns, key_count, count, value_width)
    compute_score_grads(grads, work, head, tile)

    for totals, left, right, width in (
        (grads.values, work.terms, out_grads, value_width),
        (grads.keys, grads.scores, queries, key_width),
    ):
        sums = shifted(totals, first_key, 0)
        lines = shifted(right, lines_of(precision, tile.skipped), 0)
        multiply(precision, sums, sums, by_rows(left), lines, key_count, width, count)

    keys = pack_down(precision, room, shifted(head.keys, first_key, 0), key_count, key_width)
    sums, score_grads = shifted(grads.queries, tile.skipped, 0), by_columns(grads.scores_down)
    before = sums if first_key else zeros
    multiply(precision, sums, before, score_grads, keys, count, key_width, key_count)


@helper
def add_block(
    grads: Grads,
    work: Work,
    head: Head,
    block: Span,
    out_grads: Matrix,
    query_room: Floats,
    out_grad_room: Floats,
) -> None:
    """Fills grads.queries, and adds to grads.keys and grads.values. `out_grads` are the block's."""
    precision, key_width, value_width = work.precision, work.sizes.key_width, work.sizes.value_width
    queries, count = shifted(head.queries, block.first, 0), block.size
    pack_transposed(precision, work.queries, work.room, queries, count, key_width)
    pack_transposed(precision, grads.outputs, work.room, out_grads, count, value_width)
    query_lines = pack_down(precision, query_room, queries, count, key_width)
    out_grad_lines = pack_down(precision, out_grad_room, out_grads, count, value_width)
    tile = tile_from(0, block, head, work)
    while tile.keys.size:
        add_tile(grads, work, head, tile, query_lines, out_grad_lines)
        tile = tile_from(tile.keys.first + tile.keys.size, block, head, work)


@kernel
def attend_derivative(
    task: int,
    workspace: Floats,
    query_grad: Floats,
    key_grad: Floats,
    value_grad: Floats,
    out_grad: Floats,
    out: Floats,
    statistics: Floats,
    query: Floats,
    key: Floats,
    value: Floats,
    starts: Int32s,
    mask: Floats,
    mask_strides: MaskStrides,
    scoring: Scoring,
    dropout_noise: Noise,
    sizes: Sizes,
    regions: Regions,
    precision: Floats,
    parts: int,
) -> None:
    """Takes every `parts`-th block of queries, among one sequence's heads that share their keys.

    key_grad and value_grad are [parts, batch, keys, groups, width].
    """
    plane, part = divmod(task, parts)
    sequence, group = sequence_of(plane // sizes.groups, starts, sizes), plane % sizes.groups
    heads, group_size, length = sizes.heads, sizes.heads // sizes.groups, sequence.queries.size
    key_width, value_width = sizes.key_width, sizes.value_width
    work = prepare_work(workspace, regions, sizes, scoring, precision, 0)
    grads = prepare_grads(workspace, regions, work, sequence.keys.size)
    rooms = workspace + regions.query_lines, workspace + regions.out_grad_lines

    for turn in range(part, pieces(length, QUERY_BLOCK) * group_size, parts):
        block = query_block(turn // group_size, length)
        number = group * group_size + turn % group_size
        rows = Span(sequence.queries.first + block.first, block.size)
        query_grads = head_rows(query_grad, rows, number, heads, key_width)
        if sequence.is_spare:
            clear_rows(query_grads, block.size, key_width)
            continue
        head = head_of(
            sequence,
            number,
            query,
            key,
            value,
            mask,
            mask_strides,
            statistics,
            dropout_noise,
            sizes,
        )
        outputs = head_rows(out, rows, number, heads, value_width)
        out_grads = head_rows(out_grad, rows, number, heads, value_width)
        compute_deltas(grads.deltas, outputs, out_grads, block.size, value_width)
        add_block(grads, work, head, block, out_grads, *rooms)
        for i in range(block.size):
            scale_row(query_grads, grads.queries, i, key_width, scoring.scale)

    rows = Span(part * sizes.batch * sizes.keys + sequence.keys.first, sequence.keys.size)
    key_grads = head_rows(key_grad, rows, group, sizes.groups, key_width)
    value_grads = head_rows(value_grad, rows, group, sizes.groups, value_width)
    for i in range(rows.size):
        scale_row(key_grads, grads.keys, i, key_width, scoring.scale)
        scale_row(value_grads, grads.values, i, value_width, 1.0)
