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
from nntcli.ops.dtypes import BFLOAT16, DType
from nntcli.ops.op import Op
from nntcli.ops.reduction import Sum
from nntcli.ops.tensor import Role, View, new_tensor

QUERY_BLOCK = WIDEST_PANEL
KEY_BLOCK = 16 * TILE_ROWS
HALF_BLOCK = QUERY_BLOCK // 2
"""Under a causal mask, the first half of a block's queries skips the second half's keys."""

AnyAttention = TypeVar("AnyAttention", bound=Attention)


class MaskStrides(NamedTuple):
    sample: int
    head: int
    query: int


class Regions(NamedTuple):
    """Where each part of a thread's workspace starts, in floats."""

    zeros: int
    terms: int
    queries: int
    room: int
    totals: int  # one block's outputs, or its queries' derivatives
    per_query: int
    # For the backward pass only.
    score_grads: int
    score_grads_down: int
    out_grads: int
    query_lines: int
    out_grad_lines: int
    key_grads: int
    value_grads: int
    end: int


class AttentionSchedule(Schedule[AnyAttention]):
    precision = None
    """The kernel's parameter is a null pointer, whose type `variant` names."""

    @property
    def arithmetic(self) -> DType:
        return self.op.precision

    @property
    def executed_flops(self) -> dict[DType, int]:
        """Under a causal mask, each half of a block skips the keys after its last query."""
        flops = self.op.flops
        if self.op.scoring.is_causal:
            scores = sum(len(half) * half.stop for half in cut(self.mean_length, HALF_BLOCK))
            flops = flops * scores // self.mean_length**2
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
    def sequences(self) -> int:
        """The rows after the last packed sequence count as one more."""
        sizes = self.op.sizes
        return sizes.slots + 1 if sizes.slots else sizes.batch

    @property
    def mean_length(self) -> int:
        return ceil_div(self.op.sizes.queries, self.op.sizes.slots or 1)

    @cached_property
    def regions(self) -> Regions:
        sizes = self.op.sizes
        key_width, value_width = (
            round_up(width, WIDEST_VECTOR) for width in (sizes.key_width, sizes.value_width)
        )
        width, keys = max(key_width, value_width), round_up(sizes.keys, 2)
        longest_row = max(width, QUERY_BLOCK)
        tile, block = KEY_BLOCK * QUERY_BLOCK, width * QUERY_BLOCK
        forward = longest_row, tile, block, KEY_BLOCK * longest_row, block, QUERY_BLOCK
        backward = tile, tile // 2, block, block, block, keys * key_width, keys * value_width
        return Regions(*regions(*forward, *backward))


class AttendSchedule(AttentionSchedule[Attend], of=Attend):
    """A task takes every `parts`-th block of one head's queries, which is usually one block."""

    @property
    def parts(self) -> int:
        return ceil_div(self.mean_length, QUERY_BLOCK)

    @property
    def tasks(self) -> int:
        return self.sequences * self.op.sizes.heads * self.parts

    @property
    def workspace_bytes(self) -> int:
        return 4 * self.regions.score_grads


class AttendDerivativeSchedule(AttentionSchedule[AttendDerivative], of=AttendDerivative):
    """A task sums the derivatives of one head's keys and values, so it takes all their queries."""

    @property
    def tasks(self) -> int:
        return self.sequences * self.op.sizes.groups * self.op.parts

    @property
    def workspace_bytes(self) -> int:
        return 4 * self.regions.end

    def expand(self) -> Iterator[Op]:
        """With few heads, several tasks share each one, and their results are summed afterwards."""
        op, sizes = self.op, self.op.sizes
        # Most slots of a packed batch are usually empty.
        sequences = ceil_div(sizes.slots, 4) or sizes.batch
        blocks = ceil_div(sizes.queries, QUERY_BLOCK) * sizes.heads // sizes.groups
        parts = min(ceil_div(WANTED_TASKS, sequences * sizes.groups), blocks)
        if parts == 1:
            yield op
            return
        keys, values = (
            new_tensor(f"{whole.tensor.name}:partials", (parts, whole.size), Role.WORKSPACE)
            for whole in (op.key_grad, op.value_grad)
        )
        yield replace(op, key_grad=keys, value_grad=values, parts=parts)
        yield from schedule_of(Sum(op.key_grad.reshape(-1), keys)).expand()
        yield from schedule_of(Sum(op.value_grad.reshape(-1), values)).expand()
