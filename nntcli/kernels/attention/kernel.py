"""Attention in tiles; `nntcli.ops.attention` has the shapes."""

from nntcli.kernels.access import load, store
from nntcli.kernels.attention.schedule import KEY_BLOCK, QUERY_BLOCK, MaskStrides, Regions
from nntcli.kernels.attention.tiles import (
    Head,
    Noise,
    Span,
    Work,
    dropout_factors,
    head_of,
    prepare,
    rows_of,
    score,
    turn,
    visible_keys,
)
from nntcli.kernels.functions import divide_or_zero, exp
from nntcli.kernels.language import Floats, Vector, helper, kernel
from nntcli.kernels.matmul.matrices import multiply, shifted, transpose_matrix
from nntcli.kernels.matmul.tile import Gathered, Matrix
from nntcli.kernels.movement.kernel import zero_span
from nntcli.kernels.reduction.kernel import accumulate
from nntcli.kernels.rowwise.kernel import LOWEST
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import pieces
from nntcli.kernels.vector import maximum, splat
from nntcli.ops.attention import Scoring, Sizes


@helper
def span_from(first: int, most: int, end: int) -> Span:
    return Span(first, min(most, end - first))


@helper
def scale_lanes(turned: Matrix, width: int, factors: Vector) -> None:
    """The first vector of each of `width` rows."""
    for i in range(width):
        at = shifted(turned, i, 0).start
        store(at, load(at, LANES) * factors, LANES)


@helper
def scale_all(turned: Matrix, width: int, queries: Span, factor: float) -> None:
    for j in range(0, queries.size, LANES):
        scale_lanes(shifted(turned, 0, j), width, splat(factor))


@helper
def weigh(work: Work, head: Head, queries: Span, keys: Span) -> None:
    """Scores become exp(score - the largest so far), and earlier sums are rescaled to match."""
    for j in range(0, queries.size, LANES):
        query, lanes, scores = queries.first + j, queries.size - j, shifted(work.scores, 0, j)
        old_top = load(head.tops + query, lanes) if keys.first else splat(LOWEST)
        top, total = old_top, splat(0)
        for i in range(keys.size):
            top = maximum(load(shifted(scores, i, 0).start, LANES), top)
        for i in range(keys.size):
            at = shifted(scores, i, 0).start
            weight = exp(load(at, LANES) - top)
            total += weight
            store(at, weight * dropout_factors(work, head, query, keys.first + i), LANES)
        if keys.first:
            shrink = exp(old_top - top)
            total += shrink * load(head.sums + query, lanes)
            scale_lanes(shifted(work.totals, 0, j), work.sizes.value_width, shrink)
        store(head.tops + query, top, lanes)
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
) -> None:
    """One block of a head's queries meets the keys a tile at a time."""
    plane, block = divmod(task, pieces(sizes.queries, QUERY_BLOCK))
    work = prepare(workspace, regions, sizes, scoring)
    head = head_of(plane, query, key, value, mask, mask_strides, statistics, dropout_noise, sizes)
    queries = span_from(block * QUERY_BLOCK, QUERY_BLOCK, sizes.queries)
    width, end = sizes.value_width, visible_keys(work, queries)
    turn(work.queries, shifted(head.queries, queries.first, 0), sizes.key_width, queries)
    scale_all(work.queries, sizes.key_width, queries, scoring.scale)

    for first in range(0, end, KEY_BLOCK):
        keys = span_from(first, KEY_BLOCK, end)
        score(work, head, queries, keys)
        weigh(work, head, queries, keys)
        values = Gathered(shifted(head.values, first, 0).start, work.units, work.value_rows)
        before = work.totals if first else work.zeros
        multiply(work.totals, before, values, work.scores, width, queries.size, keys.size)

    for j in range(0, queries.size, LANES):
        sums, lanes = head.sums + (queries.first + j), queries.size - j
        scale_lanes(shifted(work.totals, 0, j), width, divide_or_zero(splat(1), load(sums, lanes)))
    outputs = shifted(rows_of(out, plane, sizes.queries, width, sizes), queries.first, 0)
    transpose_matrix(outputs, work.totals, queries.size, width)


@helper
def padded_copy(room: Floats, rows: Matrix, queries: Span, width: int, factor: float) -> Matrix:
    """The queries' rows times the factor, in whole vectors."""
    padded = Matrix(room, pieces(width, LANES) * LANES)
    for i in range(queries.size):
        for j in range(0, width, LANES):
            values = load(shifted(rows, queries.first + i, j).start, width - j)
            store(shifted(padded, i, j).start, values * factor, LANES)
    return padded


@helper
def find_levels(levels: Floats, outputs: Matrix, incoming: Matrix, width: int, count: int) -> None:
    """levels[count] = the sums down the columns of outputs * incoming, both [width, count]"""
    for j in range(0, count, LANES):
        level = splat(0)
        for i in range(width):
            output, derivative = shifted(outputs, i, j).start, shifted(incoming, i, j).start
            level += load(output, LANES) * load(derivative, LANES)
        store(levels + j, level, LANES)


@helper
def find_slopes(
    slopes: Matrix, levels: Floats, work: Work, head: Head, queries: Span, keys: Span
) -> None:
    """Scores become the weights after dropout; the derivatives of those become the scores'."""
    for j in range(0, queries.size, LANES):
        query, lanes = queries.first + j, queries.size - j
        top, level = load(head.tops + query, lanes), load(levels + j, LANES)
        inverse = divide_or_zero(splat(1), load(head.sums + query, lanes))
        for i in range(keys.size):
            own, slope = shifted(work.scores, i, j).start, shifted(slopes, i, j).start
            weight = exp(load(own, LANES) - top) * inverse
            kept = dropout_factors(work, head, query, keys.first + i)
            store(own, weight * kept, LANES)
            store(slope, weight * (load(slope, LANES) * kept - level), LANES)


@helper
def add_rows(out: Matrix, terms: Matrix, keys: Span, width: int) -> None:
    for i in range(keys.size):
        for j in range(0, width, LANES):
            term = load(shifted(terms, i, j).start, LANES)
            accumulate(shifted(out, keys.first + i, j).start, term, width - j, False)


@helper
def cleared_rows(grads: Floats, plane: int, width: int, sizes: Sizes) -> Matrix:
    rows = rows_of(grads, plane, sizes.keys, width, sizes)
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
    parts: int,
) -> None:
    """A score's derivative is weight * (value . out_grad - level), with level = out . out_grad."""
    part, plane = divmod(task, sizes.batch * sizes.heads)
    work = prepare(workspace, regions, sizes, scoring)
    head = head_of(plane, query, key, value, mask, mask_strides, statistics, dropout_noise, sizes)
    key_width, value_width = sizes.key_width, sizes.value_width
    key_grads = cleared_rows(key_grad, task, key_width, sizes)
    value_grads = cleared_rows(value_grad, task, value_width, sizes)
    query_grads = rows_of(query_grad, plane, sizes.queries, key_width, sizes)
    outputs = rows_of(out, plane, sizes.queries, value_width, sizes)
    out_grads = rows_of(out_grad, plane, sizes.queries, value_width, sizes)
    slopes, levels = (
        Matrix(workspace + regions.score_grads, QUERY_BLOCK),
        workspace + regions.deltas,
    )
    incoming = Matrix(workspace + regions.out_grads, QUERY_BLOCK)
    query_room, incoming_room = workspace + regions.query_rows, workspace + regions.out_grad_rows

    for first_query in range(part * QUERY_BLOCK, sizes.queries, parts * QUERY_BLOCK):
        queries = span_from(first_query, QUERY_BLOCK, sizes.queries)
        count, end = queries.size, visible_keys(work, queries)
        query_rows = padded_copy(query_room, head.queries, queries, key_width, scoring.scale)
        incoming_rows = padded_copy(incoming_room, out_grads, queries, value_width, 1.0)
        turn(work.queries, query_rows, key_width, queries)
        turn(incoming, incoming_rows, value_width, queries)
        turn(work.totals, shifted(outputs, first_query, 0), value_width, queries)
        find_levels(levels, work.totals, incoming, value_width, count)

        for first in range(0, end, KEY_BLOCK):
            keys = span_from(first, KEY_BLOCK, end)
            score(work, head, queries, keys)
            values = Gathered(shifted(head.values, first, 0).start, work.value_rows, work.units)
            multiply(slopes, work.zeros, values, incoming, keys.size, count, value_width)
            find_slopes(slopes, levels, work, head, queries, keys)
            turned_keys = Gathered(shifted(head.keys, first, 0).start, work.units, work.key_rows)
            before = work.totals if first else work.zeros
            multiply(work.totals, before, turned_keys, slopes, key_width, count, keys.size)
            for grads, tile, rows, width in (
                (key_grads, slopes, query_rows, key_width),
                (value_grads, work.scores, incoming_rows, value_width),
            ):
                shares = Matrix(workspace + regions.partial_grads, rows.pitch)
                terms = Gathered(tile.start, work.score_rows, work.units)
                multiply(shares, work.zeros, terms, rows, keys.size, width, count)
                add_rows(grads, shares, keys, width)

        scale_all(work.totals, key_width, queries, scoring.scale)
        transpose_matrix(shifted(query_grads, first_query, 0), work.totals, count, key_width)
