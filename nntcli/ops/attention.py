"""Attention in tiles: the scores of a few queries and keys at a time, which are never stored.

Queries, keys, values and their derivatives are dense [batch, positions, heads, width].
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from nntcli.ops.blocking import TILE_ROWS, WANTED_TASKS, WIDEST_PANEL
from nntcli.ops.controls import CLOCK
from nntcli.ops.dividing import WIDEST_VECTOR, ceil_div, regions, round_up
from nntcli.ops.map import stream_of
from nntcli.ops.op import Input, MaybeInput, Op, Output
from nntcli.ops.reduction import Sum
from nntcli.ops.tensor import Role, View, new_tensor

# A tile of scores and one of their derivatives fit the nearest cache.
QUERY_BLOCK = WIDEST_PANEL
KEY_BLOCK = 12 * TILE_ROWS
LEAST_QUERIES = WIDEST_VECTOR // 2
"""Vectors run along the queries, so fewer would leave most lanes idle."""


class Sizes(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int
    key_width: int
    value_width: int


class Scoring(NamedTuple):
    """score = scale * query . key + mask, or -infinity for a later key if it `is_causal`."""

    scale: float
    is_causal: bool
    dropout_rate: float


class MaskStrides(NamedTuple):
    sample: int
    head: int
    query: int


class Tiles(NamedTuple):
    """Where each piece of a thread's workspace starts, in floats. The first four hold offsets."""

    units: int
    key_rows: int
    value_rows: int
    score_rows: int
    zeros: int
    scores: int
    queries: int  # transposed, like `totals` and `incoming`
    totals: int  # of the outputs, or of the queries' derivatives
    slopes: int  # the scores' derivatives; from here on, only the backward pass needs them
    incoming: int  # the outputs' derivatives
    query_rows: int
    incoming_rows: int
    shares: int  # of the keys' or the values' derivatives
    levels: int
    end: int


class Attention(Op):
    query: Input
    key: Input
    value: Input
    mask: MaybeInput  # [batch, heads, queries, keys]; it may repeat along all but the last
    noise: MaybeInput  # of that shape, for dropout
    scoring: Scoring

    @property
    def sizes(self) -> Sizes:
        batch, queries, heads, width = self.query.shape
        return Sizes(batch, heads, queries, self.key.shape[1], width, self.value.shape[3])

    @property
    def mask_strides(self) -> MaskStrides:
        return MaskStrides(*(self.mask.strides[:3] if self.mask else (0, 0, 0)))

    @property
    def draws(self) -> tuple[View, int, int] | tuple[int, int, int]:
        return (CLOCK, stream_of(self.noise), self.noise.offset) if self.noise else (0, 0, 0)

    @property
    def flops(self) -> int:
        batch, heads, queries, keys, key_width, value_width = self.sizes
        return 2 * batch * heads * queries * keys * (key_width + value_width)

    @property
    def query_blocks(self) -> int:
        return ceil_div(self.sizes.queries, QUERY_BLOCK)

    @cached_property
    def tiles(self) -> Tiles:
        width = round_up(max(self.sizes.key_width, self.sizes.value_width), WIDEST_VECTOR)
        tables = 2 * max(width, QUERY_BLOCK), *[2 * KEY_BLOCK] * 3
        scores, block = KEY_BLOCK * QUERY_BLOCK, width * QUERY_BLOCK
        forward = max(width, QUERY_BLOCK), scores, block, block
        backward = scores, block, block, block, KEY_BLOCK * width, QUERY_BLOCK
        return Tiles(*regions(*tables, *forward, *backward))


class Attend(Attention, kernel="attend"):
    """out = softmax(scores) @ value. A task takes one block of a head's queries."""

    out: Output
    statistics: Output
    """[batch, heads, 2, queries]: the largest score, and the sum of exp(score - that)."""

    @property
    def tasks(self) -> int:
        return self.sizes.batch * self.sizes.heads * self.query_blocks

    @property
    def workspace_bytes(self) -> int:
        return 4 * self.tiles.slopes


class AttendDerivative(Attention, kernel="attend_derivative"):
    """It works the scores out again. A task takes every `parts`-th block of a head's queries."""

    out: Input
    statistics: Input
    out_grad: Input
    query_grad: Output
    key_grad: Output  # float32, like the next; with `parts`, each has a copy of its own
    value_grad: Output
    parts: int = 1

    @property
    def flops(self) -> int:
        return 2 * super().flops

    @property
    def tasks(self) -> int:
        return self.sizes.batch * self.sizes.heads * self.parts

    @property
    def workspace_bytes(self) -> int:
        return 4 * self.tiles.end

    def in_parts(self) -> Iterator[Op]:
        if (parts := min(ceil_div(WANTED_TASKS, self.tasks), self.query_blocks)) == 1:
            yield self
            return
        keys, values = (
            new_tensor(f"{whole.tensor.name}:partials", (parts, whole.size), Role.WORKSPACE)
            for whole in (self.key_grad, self.value_grad)
        )
        yield replace(self, key_grad=keys, value_grad=values, parts=parts)
        yield from Sum(self.key_grad.reshape(-1), keys).in_parts()
        yield from Sum(self.value_grad.reshape(-1), values).in_parts()
