"""Attention in tiles, with an online softmax as in FlashAttention.

`nntcli.ops.attention` gives the shapes.
"""

from nntcli.kernels.access import load, store
from nntcli.kernels.attention.products import multiply
from nntcli.kernels.attention.schedule import KEY_BLOCK, QUERY_BLOCK, MaskStrides, Regions
from nntcli.kernels.attention.tiles import (
    Head,
    Noise,
    Span,
    Work,
    compute_scores,
    dropout_factors,
    head_of,
    head_rows,
    prepare_work,
    transpose_queries,
    visible_keys,
)
from nntcli.kernels.functions import divide_or_zero, exp
from nntcli.kernels.language import Floats, Vector, helper, kernel
from nntcli.kernels.matmul.matrices import shifted, transpose_matrix
from nntcli.kernels.matmul.tile import Gathered, Matrix
from nntcli.kernels.movement.kernel import zero_span
from nntcli.kernels.reduction.kernel import accumulate
from nntcli.kernels.rowwise.kernel import LOWEST
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import pieces, share
from nntcli.kernels.vector import maximum, splat
from nntcli.ops.attention import Scoring, Sizes


@helper
def span_of(block: int, size: int, total: int) -> Span:
    start, end = share(block, size, total)
    return Span(start, end - start)


@helper
def scale_lanes(transposed: Matrix, width: int, factors: Vector) -> None:
    """Multiplies the first vector of each of `width` rows by the factors."""
    for i in range(width):
        at = shifted(transposed, i, 0).start
        store(at, load(at, LANES) * factors, LANES)


@helper
def scale_all(transposed: Matrix, width: int, queries: Span, factor: float) -> None:
    for j in range(0, queries.size, LANES):
        scale_lanes(shifted(transposed, 0, j), width, splat(factor))


@helper
def update_softmax(work: Work, head: Head, queries: Span, keys: Span) -> None:
    """Scores become exp(score - the largest so far), and earlier sums are rescaled to match."""
    for j in range(0, queries.size, LANES):
        query, lanes, scores = queries.first + j, queries.size - j, shifted(work.scores, 0, j)
        old_largest = load(head.maxima + query, lanes) if keys.first else splat(LOWEST)
        largest, total = old_largest, splat(0)
        for i in range(keys.size):
            largest = maximum(load(shifted(scores, i, 0).start, LANES), largest)
        for i in range(keys.size):
            at = shifted(scores, i, 0).start
            weight = exp(load(at, LANES) - largest)
            total += weight
            store(at, weight * dropout_factors(work, head, query, keys.first + i), LANES)
        if keys.first:
            rescale = exp(old_largest - largest)
            total += rescale * load(head.sums + query, lanes)
            scale_lanes(shifted(work.totals, 0, j), work.sizes.value_width, rescale)
        store(head.maxima + query, largest, lanes)
        store(head.sums + query, total, lanes)


@kernel
def attend(
    task: int,
    workspace: Floats,
    out: Floats,
    statistics: Floats,
    query: Floats,
    key: Floats,
    value: Floats,
    mask: Floats,
    mask_strides: MaskStrides,
    scoring: Scoring,
    dropout_noise: Noise,
    sizes: Sizes,
    regions: Regions,
    precision: Floats,
) -> None:
    """Computes the outputs of one block of one head's queries, going through the keys in blocks."""
    plane, block = divmod(task, pieces(sizes.queries, QUERY_BLOCK))
    work = prepare_work(workspace, regions, sizes, scoring, precision)
    factors, zeros, totals = work.factors, work.zeros, work.totals
    head = head_of(plane, query, key, value, mask, mask_strides, statistics, dropout_noise, sizes)
    queries = span_of(block, QUERY_BLOCK, sizes.queries)
    width, end = sizes.value_width, visible_keys(work, queries)
    transpose_queries(
        work.queries, shifted(head.queries, queries.first, 0), sizes.key_width, queries
    )
    scale_all(work.queries, sizes.key_width, queries, scoring.scale)

    for key_block in range(pieces(end, KEY_BLOCK)):
        keys = span_of(key_block, KEY_BLOCK, end)
        compute_scores(work, head, queries, keys)
        update_softmax(work, head, queries, keys)
        values = Gathered(shifted(head.values, keys.first, 0).start, work.units, work.value_rows)
        addend = totals if keys.first else zeros
        multiply(factors, totals, addend, values, work.scores, width, queries.size, keys.size)

    for j in range(0, queries.size, LANES):
        sums, lanes = head.sums + (queries.first + j), queries.size - j
        scale_lanes(shifted(totals, 0, j), width, divide_or_zero(splat(1), load(sums, lanes)))
    outputs = shifted(head_rows(out, plane, sizes.queries, width, sizes), queries.first, 0)
    transpose_matrix(outputs, totals, queries.size, width)


@helper
def padded_copy(buffer: Floats, rows: Matrix, queries: Span, width: int, factor: float) -> Matrix:
    """Copies the queries' rows times the factor to the buffer, padded to whole vectors."""
    padded = Matrix(buffer, pieces(width, LANES) * LANES)
    for i in range(queries.size):
        for j in range(0, width, LANES):
            values = load(shifted(rows, queries.first + i, j).start, width - j)
            store(shifted(padded, i, j).start, values * factor, LANES)
    return padded


@helper
def compute_deltas(
    deltas: Floats, outputs: Matrix, out_grads: Matrix, width: int, count: int
) -> None:
    """deltas[count] = the sums down the columns of outputs * out_grads, both [width, count]"""
    for j in range(0, count, LANES):
        delta = splat(0)
        for i in range(width):
            output, derivative = shifted(outputs, i, j).start, shifted(out_grads, i, j).start
            delta += load(output, LANES) * load(derivative, LANES)
        store(deltas + j, delta, LANES)


@helper
def compute_score_grads(
    score_grads: Matrix, deltas: Floats, work: Work, head: Head, queries: Span, keys: Span
) -> None:
    """The softmax's derivative, in place.

    Before, `work.scores` holds scores, and `score_grads` the derivatives of the weights after
    dropout. Afterwards they hold those weights, and the derivatives of the scores.
    """
    for j in range(0, queries.size, LANES):
        query, lanes = queries.first + j, queries.size - j
        largest, delta = load(head.maxima + query, lanes), load(deltas + j, LANES)
        inverse = divide_or_zero(splat(1), load(head.sums + query, lanes))
        for i in range(keys.size):
            at, grad = shifted(work.scores, i, j).start, shifted(score_grads, i, j).start
            weight = exp(load(at, LANES) - largest) * inverse
            dropout = dropout_factors(work, head, query, keys.first + i)
            store(at, weight * dropout, LANES)
            store(grad, weight * (load(grad, LANES) * dropout - delta), LANES)


@helper
def add_rows(out: Matrix, terms: Matrix, keys: Span, width: int) -> None:
    for i in range(keys.size):
        for j in range(0, width, LANES):
            term = load(shifted(terms, i, j).start, LANES)
            accumulate(shifted(out, keys.first + i, j).start, term, width - j, False)


@helper
def cleared_rows(grads: Floats, plane: int, width: int, sizes: Sizes) -> Matrix:
    rows = head_rows(grads, plane, sizes.keys, width, sizes)
    for i in range(sizes.keys):
        zero_span(shifted(rows, i, 0).start, width)
    return rows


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
    mask: Floats,
    mask_strides: MaskStrides,
    scoring: Scoring,
    dropout_noise: Noise,
    sizes: Sizes,
    regions: Regions,
    precision: Floats,
    parts: int,
) -> None:
    """A score's derivative is weight * (value . out_grad - delta), with delta = out . out_grad."""
    part, plane = divmod(task, sizes.batch * sizes.heads)
    work = prepare_work(workspace, regions, sizes, scoring, precision)
    factors, zeros, totals = work.factors, work.zeros, work.totals
    head = head_of(plane, query, key, value, mask, mask_strides, statistics, dropout_noise, sizes)
    key_width, value_width = sizes.key_width, sizes.value_width
    key_grads = cleared_rows(key_grad, task, key_width, sizes)
    value_grads = cleared_rows(value_grad, task, value_width, sizes)
    query_grads = head_rows(query_grad, plane, sizes.queries, key_width, sizes)
    outputs = head_rows(out, plane, sizes.queries, value_width, sizes)
    out_grads = head_rows(out_grad, plane, sizes.queries, value_width, sizes)
    score_grads = Matrix(workspace + regions.score_grads, QUERY_BLOCK)
    deltas = workspace + regions.deltas
    transposed_grads = Matrix(workspace + regions.out_grads, QUERY_BLOCK)
    query_buffer, out_grad_buffer = (
        workspace + regions.query_rows,
        workspace + regions.out_grad_rows,
    )

    for block in range(part, pieces(sizes.queries, QUERY_BLOCK), parts):
        queries = span_of(block, QUERY_BLOCK, sizes.queries)
        count, end = queries.size, visible_keys(work, queries)
        query_rows = padded_copy(query_buffer, head.queries, queries, key_width, scoring.scale)
        out_grad_rows = padded_copy(out_grad_buffer, out_grads, queries, value_width, 1.0)
        transpose_queries(work.queries, query_rows, key_width, queries)
        transpose_queries(transposed_grads, out_grad_rows, value_width, queries)
        transpose_queries(totals, shifted(outputs, queries.first, 0), value_width, queries)
        compute_deltas(deltas, totals, transposed_grads, value_width, count)

        for key_block in range(pieces(end, KEY_BLOCK)):
            keys = span_of(key_block, KEY_BLOCK, end)
            compute_scores(work, head, queries, keys)
            values = Gathered(
                shifted(head.values, keys.first, 0).start, work.value_rows, work.units
            )
            multiply(
                factors, score_grads, zeros, values, transposed_grads, keys.size, count, value_width
            )
            compute_score_grads(score_grads, deltas, work, head, queries, keys)
            transposed_keys = Gathered(
                shifted(head.keys, keys.first, 0).start, work.units, work.key_rows
            )
            addend = totals if keys.first else zeros
            multiply(
                factors, totals, addend, transposed_keys, score_grads, key_width, count, keys.size
            )
            for grads, tile, rows, width in (
                (key_grads, score_grads, query_rows, key_width),
                (value_grads, work.scores, out_grad_rows, value_width),
            ):
                partial_grads = Matrix(workspace + regions.partial_grads, rows.pitch)
                terms = Gathered(tile.start, work.score_rows, work.units)
                multiply(factors, partial_grads, zeros, terms, rows, keys.size, width, count)
                add_rows(grads, partial_grads, keys, width)

        scale_all(totals, key_width, queries, scoring.scale)
        transpose_matrix(shifted(query_grads, queries.first, 0), totals, count, key_width)
