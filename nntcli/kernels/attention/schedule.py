"""Attention runs in tiles: the scores of a few queries and keys at a time, which are not stored."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, TypeVar

from nntcli.kernels.map.routine import stream_of
from nntcli.kernels.matmul.blocking import TILE_ROWS, WANTED_TASKS, WIDEST_PANEL
from nntcli.kernels.schedule import WIDEST_VECTOR, Schedule, regions, schedule_of
from nntcli.ops.attention import Attend, AttendDerivative, Attention
from nntcli.ops.controls import CLOCK
from nntcli.ops.dividing import ceil_div, cut, round_up
from nntcli.ops.dtypes import BFLOAT16, FLOAT32, DType
from nntcli.ops.op import Op
from nntcli.ops.reduction import Sum
from nntcli.ops.tensor import Role, View, new_tensor

# A tile of scores and a tile of their derivatives fit in the level 1 cache together.
QUERY_BLOCK = WIDEST_PANEL
KEY_BLOCK = 12 * TILE_ROWS

AnyAttention = TypeVar("AnyAttention", bound=Attention)


class MaskStrides(NamedTuple):
    sample: int
    head: int
    query: int


class Regions(NamedTuple):
    """Where each part of a thread's workspace starts, in floats."""

    # Tables of offsets.
    units: int
    key_rows: int
    value_rows: int
    score_rows: int
    # For both passes.
    zeros: int
    scores: int
    queries: int  # transposed
    totals: int  # the outputs, or the queries' derivatives; transposed
    rounded_offsets: int  # this and the next two are empty unless factors are rounded
    rounded_a: int
    rounded_b: int
    # For the backward pass only.
    score_grads: int
    out_grads: int  # transposed
    query_rows: int
    out_grad_rows: int
    partial_grads: int  # what one block of queries adds to the keys' or the values' derivatives
    deltas: int  # out . out_grad, for each query
    end: int


class AttentionSchedule(Schedule[AnyAttention]):
    precision = None
    """The kernel's parameter is a null pointer, whose type `variant` names."""

    @property
    def arithmetic(self) -> DType:
        return self.op.precision

    @property
    def executed_flops(self) -> dict[DType, int]:
        """Under a causal mask, a block of queries skips the keys after its last one."""
        queries, keys, flops = self.op.sizes.queries, self.op.sizes.keys, self.op.flops
        if self.op.scoring.is_causal:
            scores = sum(len(block) * block.stop for block in cut(queries, QUERY_BLOCK))
            flops = flops * scores // (queries * keys)
        return {self.arithmetic: flops}

    @property
    def variant(self) -> str:
        rounds = self.arithmetic is BFLOAT16
        return f"{super().variant}.precision={BFLOAT16}" if rounds else super().variant

    @property
    def mask_strides(self) -> MaskStrides:
        if self.op.mask is None:
            return MaskStrides(0, 0, 0)
        return MaskStrides(*self.op.mask.strides[:3])

    @property
    def dropout_noise(self) -> tuple[View | None, int, int]:
        """The fields of the kernel's `Noise`."""
        noise = self.op.noise
        if noise is None:
            return None, 0, 0
        return CLOCK, stream_of(noise), noise.offset

    @property
    def query_blocks(self) -> int:
        return ceil_div(self.op.sizes.queries, QUERY_BLOCK)

    @cached_property
    def regions(self) -> Regions:
        sizes = self.op.sizes
        width = round_up(max(sizes.key_width, sizes.value_width), WIDEST_VECTOR)
        longest_row = max(width, QUERY_BLOCK)
        tables = [2 * words for words in (longest_row, KEY_BLOCK, KEY_BLOCK, KEY_BLOCK)]
        scores, block = KEY_BLOCK * QUERY_BLOCK, width * QUERY_BLOCK
        pairs = KEY_BLOCK * longest_row // 2  # of the largest factor
        rounded = (2 * KEY_BLOCK, pairs, pairs) if self.arithmetic is BFLOAT16 else (0, 0, 0)
        forward = longest_row, scores, block, block, *rounded
        backward = scores, block, block, block, KEY_BLOCK * width, QUERY_BLOCK
        return Regions(*regions(*tables, *forward, *backward))


class AttendSchedule(AttentionSchedule[Attend], of=Attend):
    """A task takes one block of one head's queries."""

    @property
    def tasks(self) -> int:
        return self.op.sizes.batch * self.op.sizes.heads * self.query_blocks

    @property
    def workspace_bytes(self) -> int:
        return 4 * self.regions.score_grads


class AttendDerivativeSchedule(AttentionSchedule[AttendDerivative], of=AttendDerivative):
    """A task takes every `parts`-th block of one head's queries."""

    @property
    def tasks(self) -> int:
        return self.op.sizes.batch * self.op.sizes.heads * self.op.parts

    @property
    def workspace_bytes(self) -> int:
        return 4 * self.regions.end

    def expand(self) -> Iterator[Op]:
        """With few heads, several tasks share each one, and their results are summed afterwards."""
        op = self.op
        parts = min(ceil_div(WANTED_TASKS, self.tasks), self.query_blocks)
        # Each block of queries adds to the keys' derivatives, and unfinished sums must be float32.
        is_wide = op.key_grad.tensor.dtype is op.value_grad.tensor.dtype is FLOAT32
        if parts == 1 and (is_wide or self.query_blocks == 1):
            yield op
            return
        keys, values = (
            new_tensor(f"{whole.tensor.name}:partials", (parts, whole.size), Role.WORKSPACE)
            for whole in (op.key_grad, op.value_grad)
        )
        yield replace(op, key_grad=keys, value_grad=values, parts=parts)
        yield from schedule_of(Sum(op.key_grad.reshape(-1), keys)).expand()
        yield from schedule_of(Sum(op.value_grad.reshape(-1), values)).expand()
