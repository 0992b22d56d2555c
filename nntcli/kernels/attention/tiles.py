"""Computes one tile of attention scores, for the forward and the backward pass.

A tile is [keys, queries], and vectors run along the queries. So the softmax needs no sum across
lanes, and a narrow head leaves no lane idle. A transposed matrix is [width, queries].
"""

from math import inf
from typing import NamedTuple

from nntcli.kernels.access import load, store
from nntcli.kernels.attention.products import Factors, multiply
from nntcli.kernels.attention.schedule import KEY_BLOCK, QUERY_BLOCK, MaskStrides, Regions
from nntcli.kernels.language import Floats, Ints, Vector, helper
from nntcli.kernels.matmul.matrices import shifted, transpose_matrix
from nntcli.kernels.matmul.tile import Gathered, Matrix
from nntcli.kernels.movement.kernel import zero_span
from nntcli.kernels.random import key_of, ramp, uniform
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import list_multiples
from nntcli.kernels.vector import splat, where
from nntcli.ops.attention import Scoring, Sizes


class Noise(NamedTuple):
    """What dropout's random numbers depend on."""

    clock: Ints
    stream: int
    origin: int


class Span(NamedTuple):
    """A range of queries or of keys."""

    first: int
    size: int


class Head(NamedTuple):
    """One head of one sample. Its matrices have a row for each position."""

    queries: Matrix
    keys: Matrix
    values: Matrix
    has_mask: bool
    mask: Matrix
    maxima: Floats  # each query's largest score
    sums: Floats  # each query's sum of exp(score - the largest)
    seed: int
    noise_origin: int


class Work(NamedTuple):
    """A task's sizes, and the buffers in its workspace."""

    sizes: Sizes
    scoring: Scoring
    units: Ints  # 0, 1, 2 and so on: the offsets of a row's values
    key_rows: Ints  # this and the next two: the offsets of a matrix's rows
    value_rows: Ints
    score_rows: Ints
    zeros: Matrix
    scores: Matrix
    queries: Matrix  # transposed and scaled
    totals: Matrix  # transposed
    factors: Factors


@helper
def prepare_work(
    workspace: Floats, regions: Regions, sizes: Sizes, scoring: Scoring, precision: Floats
) -> Work:
    longest = max(sizes.key_width, sizes.value_width, QUERY_BLOCK)
    zero_span(workspace + regions.zeros, regions.scores - regions.zeros)
    units = list_multiples(workspace + regions.units, longest, 1)
    rounded = workspace + regions.rounded_a, workspace + regions.rounded_b
    return Work(
        sizes,
        scoring,
        units,
        list_multiples(workspace + regions.key_rows, KEY_BLOCK, sizes.heads * sizes.key_width),
        list_multiples(workspace + regions.value_rows, KEY_BLOCK, sizes.heads * sizes.value_width),
        list_multiples(workspace + regions.score_rows, KEY_BLOCK, QUERY_BLOCK),
        Matrix(workspace + regions.zeros, 0),
        Matrix(workspace + regions.scores, QUERY_BLOCK),
        Matrix(workspace + regions.queries, QUERY_BLOCK),
        Matrix(workspace + regions.totals, QUERY_BLOCK),
        Factors(precision, units, workspace + regions.rounded_offsets, *rounded),
    )


@helper
def head_rows(sequences: Floats, plane: int, length: int, width: int, sizes: Sizes) -> Matrix:
    """One head of sequences[batch, length, heads, width]. `plane` is sample * heads + head."""
    sample, head = divmod(plane, sizes.heads)
    return Matrix(sequences + (sample * length * sizes.heads + head) * width, sizes.heads * width)


@helper
def head_of(
    plane: int,
    query: Floats,
    key: Floats,
    value: Floats,
    mask: Floats,
    strides: MaskStrides,
    statistics: Floats,
    noise: Noise,
    sizes: Sizes,
) -> Head:
    sample, head = divmod(plane, sizes.heads)
    return Head(
        head_rows(query, plane, sizes.queries, sizes.key_width, sizes),
        head_rows(key, plane, sizes.keys, sizes.key_width, sizes),
        head_rows(value, plane, sizes.keys, sizes.value_width, sizes),
        bool(mask),
        Matrix(mask + (sample * strides.sample + head * strides.head), strides.query),
        statistics + 2 * plane * sizes.queries,
        statistics + (2 * plane + 1) * sizes.queries,
        key_of(noise.clock, noise.stream) if noise.clock else 0,
        noise.origin + plane * sizes.queries * sizes.keys,
    )


@helper
def visible_keys(work: Work, queries: Span) -> int:
    """How many keys the queries attend to."""
    return queries.first + queries.size if work.scoring.is_causal else work.sizes.keys


@helper
def transpose_queries(transposed: Matrix, rows: Matrix, width: int, queries: Span) -> None:
    """Transposes rows[queries, width], and leaves zeros in the spare lanes of the last vector."""
    if queries.size % LANES:
        for i in range(width):
            store(shifted(transposed, i, queries.size // LANES * LANES).start, 0, LANES)
    transpose_matrix(transposed, rows, width, queries.size)


@helper
def compute_scores(work: Work, head: Head, queries: Span, keys: Span) -> None:
    """Fills work.scores, from work.queries."""
    scores, width, lead = work.scores, work.sizes.key_width, keys.first - queries.first
    if head.has_mask:
        transpose_queries(scores, shifted(head.mask, queries.first, keys.first), keys.size, queries)
    rows = Gathered(shifted(head.keys, keys.first, 0).start, work.key_rows, work.units)
    addend = scores if head.has_mask else work.zeros
    multiply(work.factors, scores, addend, rows, work.queries, keys.size, queries.size, width)
    if work.scoring.is_causal:
        for i in range(max(-lead, 0), keys.size):
            for j in range(0, lead + i, LANES):
                at, is_later = shifted(scores, i, j).start, ramp(j, 1) < lead + i
                store(at, where(is_later, -inf, load(at, LANES)), LANES)


@helper
def dropout_factors(work: Work, head: Head, query: int, key: int) -> Vector:
    """What dropout multiplies one key's weights by, for a vector of queries from `query` on."""
    rate, keys = work.scoring.dropout_rate, work.sizes.keys
    if not rate:
        return splat(1)
    draws = uniform(head.seed, head.noise_origin + query * keys + key, keys)
    return where(draws < rate, 0, 1 / (1 - splat(rate)))
