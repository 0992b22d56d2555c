"""Computes one tile of attention scores, for the forward and the backward pass.

A tile is [keys, queries], and vectors run along the queries, so the softmax needs no sum across
lanes. Tiles are counted from a sequence's own first row, so its results do not depend on where it
lies. A tile holds "terms": without a mask, these are the scores before they are scaled.
"""

import math
from typing import NamedTuple

import numpy as np

from nntcli.kernels.access import load, store
from nntcli.kernels.attention.heads import Head, Span
from nntcli.kernels.attention.products import left_factor, multiply
from nntcli.kernels.attention.schedule import HALF_BLOCK, KEY_BLOCK, QUERY_BLOCK, Regions
from nntcli.kernels.language import Floats, Vector, helper, subroutine
from nntcli.kernels.matmul.matrices import shifted, transpose_matrix
from nntcli.kernels.matmul.tile import Matrix
from nntcli.kernels.movement.kernel import zero_span
from nntcli.kernels.random import ramp, uniform
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import share
from nntcli.kernels.vector import keep_first, maximum, nearest_integer, power_of_two, splat, where
from nntcli.ops.attention import Scoring, Sizes


def _power_series() -> tuple[float, ...]:
    """A polynomial that fits (2^r - 1) / r, for r within 1 / 2 of zero."""
    fit = np.polynomial.Chebyshev.interpolate(
        lambda r: np.expm1(r * math.log(2)) / r, 5, [-0.5, 0.5]
    )
    return tuple(map(float, fit.truncate(5).convert(kind=np.polynomial.Polynomial).coef))


POWER_SERIES = _power_series()
LOG2_E = 1 / math.log(2)


class Tile(NamedTuple):
    keys: Span
    queries: Span
    skipped: int  # the block's queries before those, which see none of the keys


class Work(NamedTuple):
    """A task's settings, and the buffers in its workspace."""

    sizes: Sizes
    scoring: Scoring
    precision: Floats  # null; only its type counts
    first_position: int
    zeros: Matrix
    terms: Matrix
    queries: Matrix  # one block, packed and transposed
    room: Floats  # for one packed factor, or for a tile of the mask


@helper
def prepare_work(
    workspace: Floats,
    regions: Regions,
    sizes: Sizes,
    scoring: Scoring,
    precision: Floats,
    first_position: int,
) -> Work:
    zero_span(workspace + regions.zeros, regions.terms - regions.zeros)
    return Work(
        sizes,
        scoring,
        precision,
        first_position,
        Matrix(workspace + regions.zeros, 0),
        Matrix(workspace + regions.terms, QUERY_BLOCK),
        Matrix(workspace + regions.queries, QUERY_BLOCK),
        workspace + regions.room,
    )


@helper
def query_block(number: int, queries: int) -> Span:
    start, end = share(number, QUERY_BLOCK, queries)
    return Span(start, end - start)


@helper
def tile_from(key: int, block: Span, head: Head, work: Work) -> Tile:
    """The block's tile that starts at that key. After the last one, it has no keys."""
    if not work.scoring.is_causal:
        return Tile(Span(key, min(KEY_BLOCK, head.key_count - key)), block, 0)
    diagonal = work.first_position + block.first
    end = min(diagonal + block.size, head.key_count)
    middle = min(diagonal + HALF_BLOCK, end)
    if key < middle:
        return Tile(Span(key, min(KEY_BLOCK, middle - key)), block, 0)
    later_half = Span(block.first + HALF_BLOCK, block.size - HALF_BLOCK)
    return Tile(Span(key, end - key), later_half, HALF_BLOCK)


@helper
def compute_terms(work: Work, head: Head, tile: Tile) -> None:
    """Fills work.terms, from work.queries. Keys go in pairs, so an odd one gets a partner."""
    (keys, queries, skipped), terms, width = tile, work.terms, work.sizes.key_width
    precision, own_queries = work.precision, shifted(work.queries, 0, skipped)
    rows = left_factor(precision, work.room, shifted(head.keys, keys.first, 0), keys.size, width)
    multiply(precision, terms, work.zeros, rows, own_queries, keys.size, queries.size, width)
    if head.has_mask:
        add_mask(work, shifted(head.mask, queries.first, keys.first), tile)
    if work.scoring.is_causal:
        lead = keys.first - queries.first - work.first_position
        for i in range(max(-lead, 0), keys.size):
            for j in range(0, lead + i, LANES):
                at, is_later = shifted(terms, i, j).start, ramp(j, 1) < lead + i
                store(at, where(is_later, -math.inf, load(at, LANES)), LANES)
    if keys.size % 2:
        for j in range(0, queries.size, LANES):
            store(shifted(terms, keys.size, j).start, -math.inf, LANES)


@subroutine
def add_mask(work: Work, mask: Matrix, tile: Tile) -> None:
    """Scales the terms, and adds mask[queries, keys]."""
    transposed, count = Matrix(work.room, QUERY_BLOCK), tile.queries.size
    transpose_matrix(transposed, mask, tile.keys.size, count)
    for i in range(tile.keys.size):
        for j in range(0, count, LANES):
            at, addend = shifted(work.terms, i, j).start, shifted(transposed, i, j).start
            score = load(at, LANES) * work.scoring.scale + load(addend, LANES)
            store(at, keep_first(score, count - j, 0), LANES)


@helper
def weights_of(terms: Vector, largest: Vector, work: Work, head: Head) -> Vector:
    """exp(score - the largest score). As a power of two that is at most 1, it takes few steps."""
    scale = splat(LOG2_E) if head.has_mask else splat(LOG2_E) * work.scoring.scale
    exponent = maximum(-127, (terms - largest) * scale)
    whole = nearest_integer(exponent)
    r, c = exponent - whole, POWER_SERIES
    return power_of_two(whole) * (1 + r * (c[0] + r * (c[1] + r * (c[2] + r * (c[3] + r * c[4])))))


@helper
def dropout_factors(work: Work, head: Head, query: int, key: int) -> Vector:
    """What dropout multiplies one key's weights by, for a vector of queries from `query` on."""
    rate, keys = work.scoring.dropout_rate, work.sizes.keys
    if not rate:
        return splat(1)
    draws = uniform(head.seed, head.noise_origin + query * keys + key, keys)
    return where(draws < rate, 0, 1 / (1 - splat(rate)))


@helper
def scale_row(out: Matrix, source: Matrix, row: int, width: int, factor: float) -> None:
    target, values = shifted(out, row, 0).start, shifted(source, row, 0).start
    for j in range(0, width, LANES):
        store(target + j, load(values + j, LANES) * factor, width - j)
