"""Appends to a cache, and attends to it. Neither touches a row after the step's own positions."""

from nntcli.kernels.access import load, load_one, store
from nntcli.kernels.cached_attention.schedule import CacheSizes
from nntcli.kernels.language import Floats, Vector, helper, kernel
from nntcli.kernels.movement.kernel import copy_span
from nntcli.kernels.rowwise.kernel import dot, exponentiate, largest, prefetch_span
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import share
from nntcli.kernels.vector import splat

ROWS_AHEAD = 16
"""The weights push the caches out to memory between two tokens, so rows are prefetched."""


@kernel
def append_to_cache(
    task: int,
    cache: Floats,
    x: Floats,
    first_position: Floats,
    rows: int,
    columns: int,
    task_rows: int,
    length: int,
    capacity: int,
) -> None:
    """Copies x[batch, length, columns] into cache[batch, capacity, columns]."""
    start, end = share(task, task_rows, rows)
    for row in range(start, end):
        sample, index = divmod(row, length)
        cache_row = sample * capacity + int(first_position[0]) + index
        copy_span(cache + cache_row * columns, x + row * columns, columns)


@kernel
def attend_to_cache(
    task: int,
    workspace: Floats,
    out: Floats,
    query: Floats,
    key: Floats,
    value: Floats,
    scale: float,
    first_position: Floats,
    sizes: CacheSizes,
) -> None:
    """out and query are [tasks, width]; the caches are [batch, capacity, cached_heads, width]."""
    queries, heads, capacity, cached_heads, key_width, value_width = sizes
    row, head = divmod(task, heads)
    sample, index = divmod(row, queries)
    count = int(first_position[0]) + index + 1
    first = sample * capacity * cached_heads + head // (heads // cached_heads)
    keys, values = key + first * key_width, value + first * value_width
    key_pitch, value_pitch = cached_heads * key_width, cached_heads * value_width

    for i in range(count):
        prefetch_span(keys + (i + ROWS_AHEAD) * key_pitch, key_width)
        prefetch_span(values + i * value_pitch, value_width)
        workspace[i] = scale * dot(query + task * key_width, keys + i * key_pitch, key_width)
    total = exponentiate(workspace, workspace, count, largest(workspace, count, 1))
    for j in range(0, value_width, 4 * LANES):
        target, lanes = out + (task * value_width + j), value_width - j
        sums = weighted_rows(workspace, values + j, value_pitch, count, lanes)
        for vector in range(4):
            store(target + vector * LANES, sums[vector] / total, lanes - vector * LANES)


@helper
def weighted_rows(
    weights: Floats, rows: Floats, pitch: int, count: int, lanes: int
) -> tuple[Vector, Vector, Vector, Vector]:
    """weights[count] @ rows[count, lanes], in four vectors so that no sum waits for another."""
    first = second = third = fourth = splat(0)
    for i in range(count):
        weight, row = load_one(weights + i), rows + i * pitch
        first += weight * load(row, lanes)
        second += weight * load(row + LANES, lanes - LANES)
        third += weight * load(row + 2 * LANES, lanes - 2 * LANES)
        fourth += weight * load(row + 3 * LANES, lanes - 3 * LANES)
    return first, second, third, fourth
