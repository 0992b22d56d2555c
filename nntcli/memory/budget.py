"""Brings a run's steps under a number of bytes, at the least cost in time that it can find.

Recomputing, slicing and swapping do the same arithmetic in the same order, so they change no bit.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from nntcli.graph.passes.recomputing import (
    Recomputation,
    compatible,
    find_recomputations,
    recompute,
)
from nntcli.kernels.schedule import estimated_seconds
from nntcli.kernels.swap.schedule import read_seconds, write_seconds
from nntcli.memory.cover import BytesByOp, Saving, cover
from nntcli.memory.plan import RunPlan, blocks_of, plan_memory
from nntcli.memory.planner import live_bytes
from nntcli.memory.pool import aligned, total_bytes
from nntcli.memory.slicing import Slice, SlicedStep
from nntcli.memory.swapping import Absent, Stream, look_ahead, seconds_to_read, swap
from nntcli.ops.flow import Gap
from nntcli.ops.step import NextPiece, Step
from nntcli.ops.tensor import Tensor

MIN_BYTES = 2**13
"""The ops that would move a smaller tensor take a good part of what they save."""
USUAL_GAPS = 1 / 32
"""The share of the room that the first attempt leaves for gaps in the arena."""
RECOMPUTING_ROUNDS = 3
"""Each round can reach further back than the one before."""


@dataclass(frozen=True)
class Fitter:
    """Throughout, `room` is the number of bytes for the lasting tensors and the arena."""

    lasting: list[Tensor]
    movable: Absent  # those of them that may stay in a file
    threads: int
    lookahead: int

    def find_room(
        self, steps: Sequence[SlicedStep], excess_of: Callable[[RunPlan], int], room: int
    ) -> tuple[int, RunPlan]:
        """Nearly the most room, up to `room`, with no excess; or 0, and the smallest plan."""
        least_change, least_room = room // 512 + 1, _largest_op_bytes(steps)
        room -= int(room * USUAL_GAPS)
        for attempt in count():
            if room <= least_room:
                break
            run = self.fit(steps, room)
            if (excess := excess_of(run)) <= 0:
                return room, run
            del run  # the search has to stay within the budget too
            if attempt == 0:  # before trying again, see whether any plan can fit
                if excess_of(run := self.fit(steps, 0)) > 0:
                    return 0, run
                del run
            room -= max(excess, least_change << attempt)
        return 0, self.fit(steps, 0)

    def fit(self, steps: Sequence[SlicedStep], room: int) -> RunPlan:
        """The first step matters most, so it decides which lasting tensors stay in a file."""
        sliced = {each.matrix.tensor for step in steps for each in step.slices}
        whole = [tensor for tensor in self.lasting if tensor not in sliced]
        first, absent = self._choose(steps[0], whole, room)
        absent = {**absent, **{t: self.movable[t] for t in self.lasting if t in sliced}}
        room -= total_bytes(tensor for tensor in self.lasting if tensor not in absent)
        recomputed = [first, *(self._choose(step, [], room)[0] for step in steps[1:])]
        plans = []
        for step, (_, slices) in zip(recomputed, steps, strict=True):
            streams = {each.view.tensor: self._stream(each) for each in slices}
            swapped = self._swapped(step, {**absent, **streams}, room)
            plans.append(plan_memory(swapped, self.threads, reuse=True))
        return RunPlan(plans, self.lasting, absent, frozenset(sliced))

    def _choose(self, sliced: SlicedStep, lasting: list[Tensor], room: int) -> tuple[Step, Absent]:
        """What to recompute, and which of `lasting` to keep in a file. All measures compete."""
        step, slices = sliced.step, [each.view.tensor for each in sliced.slices]
        movable = _worthwhile(tensor for tensor in lasting if tensor in self.movable)
        if room <= 0:  # everything has to go, and recomputing would make the plan no smaller
            return step, {tensor: self.movable[tensor] for tensor in movable}
        room -= total_bytes(lasting)
        for rounds_left in reversed(range(RECOMPUTING_ROUNDS + 1)):
            swaps: list[Saving[Any]] = [
                *_gap_savings(step, slices),
                *_lasting_savings(step, movable),
            ]
            savings = {saving.measure: saving for saving in swaps}
            tensors = _worthwhile(step.flow.private_tensors) if rounds_left else []
            for each in find_recomputations(step, tensors):
                cost = estimated_seconds(step.ops[position] for position in each.recipe)
                if cost < savings[each.gap].seconds:
                    savings[each.gap] = savings[each.gap]._replace(measure=each, seconds=cost)
            chosen = cover(self._live(step, slices) - room, list(savings.values()))
            recomputations = [each for each in chosen if isinstance(each, Recomputation)]
            if not recomputations:
                break
            step = recompute(step, compatible(recomputations))
        return step, {each: self.movable[each] for each in chosen if isinstance(each, Tensor)}

    def _stream(self, part: Slice) -> Stream:
        """A slice is read from its matrix's place: in the weight's own file or the swap file."""
        own_file = self.movable[part.matrix.tensor]
        stored = own_file.stored if own_file else part.matrix
        return Stream(part.view, stored.slice(part.axis, part.indices))

    def _swapped(self, step: Step, absent: Absent, room: int) -> Step:
        savings = list(_gap_savings(step, absent))
        if room > 0:
            gaps = cover(self._live(step, absent) - room, savings)
        else:
            gaps = [saving.measure for saving in savings]
        return look_ahead(swap(step, gaps, absent), self.lookahead)

    def _live(self, step: Step, absent: Iterable[Tensor]) -> BytesByOp:
        """If the `absent` tensors are in the arena from their first use to their last."""
        blocks, _ = blocks_of(step, self.threads, in_place=True)
        live = np.array(live_bytes(blocks, len(step.ops)), np.int64)
        for tensor in absent:
            if uses := step.flow.uses(tensor):
                live[uses[0] : uses[-1] + 1] += aligned(tensor.bytes)
        return live


def _largest_op_bytes(steps: Sequence[SlicedStep]) -> int:
    """No plan is smaller, since an op needs all that it reads at once."""
    ops = (op for each in steps for op in each.step.ops)
    return max((total_bytes({view.tensor for view in op.reads}) for op in ops), default=0)


def _worthwhile(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.bytes >= MIN_BYTES]


def _swappable(step: Step) -> list[Tensor]:
    """Placeholders that are filled for each piece of the batch must keep their place."""
    refilled = {view.tensor for op in step.ops if isinstance(op, NextPiece) for view in op.writes}
    return [tensor for tensor in step.flow.private_tensors if tensor not in refilled]


def _positions(gap: Gap) -> slice:
    return slice(gap.after + 1, gap.before)


def _lasting_savings(step: Step, tensors: Iterable[Tensor]) -> Iterator[Saving[Tensor]]:
    """Such a tensor is also away before its first use, and after its last."""
    end = len(step.ops)
    for tensor in tensors:
        uses, inner = step.flow.uses(tensor), step.flow.gaps(tensor)
        outer = [Gap(tensor, -1, min(uses, default=end)), Gap(tensor, max(uses, default=end), end)]
        firsts = [*uses[:1], *(gap.before for gap in inner)]  # of each stay in the arena
        cost = sum(seconds_to_read(tensor, step.ops[position]) for position in firsts)
        cost = cost or read_seconds(tensor.bytes)  # even an unused one has to be loaded
        if step.flow.writers[tensor]:
            cost += write_seconds(tensor.bytes)
        yield Saving(tensor, aligned(tensor.bytes), list(map(_positions, inner + outer)), cost)


def _gap_savings(step: Step, absent: Collection[Tensor]) -> Iterator[Saving[Gap]]:
    """An absent tensor is in its file anyway. One of the step's own has to be written first."""
    for tensor in (*_worthwhile(_swappable(step)), *absent):
        cost = read_seconds(tensor.bytes)
        if not tensor.outlives_step:
            cost += write_seconds(tensor.bytes)
        for gap in step.flow.gaps(tensor):
            yield Saving(gap, aligned(tensor.bytes), [_positions(gap)], cost)
