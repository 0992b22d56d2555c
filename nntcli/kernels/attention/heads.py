"""Where a task finds one head of one sequence. `nntcli.ops.attention` gives the shapes."""

from typing import NamedTuple

from nntcli.kernels.attention.schedule import MaskStrides
from nntcli.kernels.language import Floats, Int32s, Ints, helper
from nntcli.kernels.matmul.matrices import shifted
from nntcli.kernels.matmul.tile import Matrix
from nntcli.kernels.movement.kernel import zero_span
from nntcli.kernels.random import key_of
from nntcli.kernels.tasks import sequence_rows
from nntcli.ops.attention import Sizes


class Noise(NamedTuple):
    """What dropout's random numbers depend on."""

    clock: Ints
    stream: int
    origin: int


class Span(NamedTuple):
    """A range of queries or of keys."""

    first: int
    size: int


class Sequence(NamedTuple):
    """Its rows, counted through the whole batch."""

    queries: Span
    keys: Span
    is_spare: bool  # these are the rows after the last packed sequence


class Head(NamedTuple):
    """One query head of one sequence. Its matrices have a row for each position."""

    queries: Matrix
    keys: Matrix
    values: Matrix
    key_count: int
    has_mask: bool
    mask: Matrix
    maxima: Floats  # each query's largest term
    sums: Floats  # each query's sum of weights, before they are normalized
    seed: int
    noise_origin: int


@helper
def sequence_of(number: int, starts: Int32s, sizes: Sizes) -> Sequence:
    if starts and number == sizes.slots:
        spare = sizes.queries - starts[number]
        rows = Span(sizes.queries - spare, spare)
        return Sequence(rows, rows, True)
    first_query, query_end = sequence_rows(starts, number, sizes.queries)
    first_key, key_end = sequence_rows(starts, number, sizes.keys)
    queries, keys = Span(first_query, query_end - first_query), Span(first_key, key_end - first_key)
    return Sequence(queries, keys, False)


@helper
def head_rows(values: Floats, rows: Span, head: int, heads: int, width: int) -> Matrix:
    """Those rows of one head, in values[all rows, heads, width]."""
    return Matrix(values + (rows.first * heads + head) * width, heads * width)


@helper
def clear_rows(matrix: Matrix, rows: int, width: int) -> None:
    for i in range(rows):
        zero_span(shifted(matrix, i, 0).start, width)


@helper
def head_of(
    sequence: Sequence,
    number: int,
    query: Floats,
    key: Floats,
    value: Floats,
    mask: Floats,
    strides: MaskStrides,
    statistics: Floats,
    noise: Noise,
    sizes: Sizes,
) -> Head:
    sample, first_row = divmod(sequence.queries.first, sizes.queries)
    plane, group = sample * sizes.heads + number, number * sizes.groups // sizes.heads
    maxima = statistics + (2 * plane * sizes.queries + first_row)
    return Head(
        head_rows(query, sequence.queries, number, sizes.heads, sizes.key_width),
        head_rows(key, sequence.keys, group, sizes.groups, sizes.key_width),
        head_rows(value, sequence.keys, group, sizes.groups, sizes.value_width),
        sequence.keys.size,
        bool(mask),
        Matrix(mask + (sample * strides.sample + number * strides.head), strides.query),
        maxima,
        maxima + sizes.queries,
        key_of(noise.clock, noise.stream) if noise.clock else 0,
        noise.origin + (plane * sizes.queries + first_row) * sizes.keys + first_row,
    )
