"""Brings a run's steps under a number of bytes, at the least cost in time that it can find.

Recomputing and swapping run the same kernels on the same values, so they change no bit.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nntcli.graph.passes.recomputing import (
    Recomputation,
    compatible,
    find_recomputations,
    recompute,
)
from nntcli.memory.cost import read_seconds, seconds, write_seconds
from nntcli.memory.cover import Profile, Saving, cover
from nntcli.memory.plan import RunPlan, blocks_of, plan_memory
from nntcli.memory.planner import live_bytes
from nntcli.memory.pool import aligned, total_bytes
from nntcli.memory.swapping import Absent, look_ahead, swap
from nntcli.ops.flow import Gap
from nntcli.ops.step import Step
from nntcli.ops.tensor import Tensor

LEAST_BYTES = 2**15
"""The ops that would move a smaller tensor take a good part of what they save."""
ROUNDS = 4


@dataclass(frozen=True)
class Fitter:
    lasting: list[Tensor]
    movable: Absent  # those of them that may be absent
    threads: int
    lookahead: int

    def find_room(
        self, steps: Sequence[Step], excess_of: Callable[[RunPlan], int], room: int
    ) -> int:
        """The highest aim, from `room` down, that leaves no excess; or 0, for the smallest plan."""
        least_change = room // 512 + 1
        if excess_of(self.aiming_at(steps, 0)) > 0:
            return 0
        while room > 0 and (excess := excess_of(self.aiming_at(steps, room))) > 0:
            room -= max(excess, least_change)  # gaps in the arena took that much
            least_change *= 2
        return max(room, 0)

    def aiming_at(self, steps: Sequence[Step], room: int) -> RunPlan:
        """`room` is for the lasting tensors and the arena. The first step matters most."""
        first, absent = self._settle(steps[0], self.movable, room - total_bytes(self.lasting))
        room -= total_bytes(tensor for tensor in self.lasting if tensor not in absent)
        others = (self._settle(step, {}, room)[0] for step in steps[1:])
        plans = [
            plan_memory(self._swapped(step, absent, room), self.threads, reuse=True)
            for step in (first, *others)
        ]
        return RunPlan(plans, self.lasting, absent)

    def _settle(self, step: Step, movable: Absent, room: int) -> tuple[Step, Absent]:
        """What to recompute, and which lasting tensors to swap. All measures compete.

        Each round of recomputing can reach further back than the one before.
        """
        for rounds_left in reversed(range(ROUNDS)):
            swaps: list[Saving[Any]] = [*_gap_savings(step, ()), *_lasting_savings(step, movable)]
            savings = {saving.measure: saving for saving in swaps}
            tensors = _worthwhile(step.flow.private_tensors) if rounds_left else []
            for each in find_recomputations(step, tensors):
                cost = seconds(step.ops[position] for position in each.recipe)
                if cost < savings[each.gap].seconds:
                    savings[each.gap] = savings[each.gap]._replace(measure=each, seconds=cost)
            chosen = cover(self._live(step) - room, list(savings.values()))
            if not (again := [each for each in chosen if isinstance(each, Recomputation)]):
                break
            step = recompute(step, compatible(again))
        return step, {tensor: movable[tensor] for tensor in chosen if isinstance(tensor, Tensor)}

    def _swapped(self, step: Step, absent: Absent, room: int) -> Step:
        excess = self._live(step) - room
        for tensor in absent:
            if uses := step.flow.uses(tensor):
                excess[uses[0] : uses[-1] + 1] += aligned(tensor.bytes)
        gaps = cover(excess, list(_gap_savings(step, absent)))
        return look_ahead(swap(step, gaps, absent), self.lookahead)

    def _live(self, step: Step) -> Profile:
        live = live_bytes(blocks_of(step, self.threads, in_place=True)[0])
        return np.array(live + [0] * (len(step.ops) - len(live)), np.int64)


def _worthwhile(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.bytes >= LEAST_BYTES]


def _freed(gaps: list[Gap]) -> tuple[int, list[slice]]:
    return aligned(gaps[0].tensor.bytes), [slice(gap.after + 1, gap.before) for gap in gaps]


def _lasting_savings(step: Step, movable: Absent) -> Iterator[Saving[Tensor]]:
    """Such a tensor is also away before its first use, and after its last."""
    for tensor in _worthwhile(movable):
        uses, inner, end = step.flow.uses(tensor), step.flow.gaps(tensor), len(step.ops)
        outer = [Gap(tensor, -1, min(uses, default=end)), Gap(tensor, max(uses, default=end), end)]
        cost = (1 + len(inner)) * read_seconds(tensor.bytes)
        cost += bool(step.flow.writers[tensor]) * write_seconds(tensor.bytes)
        yield Saving(tensor, *_freed(inner + outer), cost)


def _gap_savings(step: Step, absent: Collection[Tensor]) -> Iterator[Saving[Gap]]:
    for tensor in (*_worthwhile(step.flow.private_tensors), *absent):
        cost = read_seconds(tensor.bytes) + write_seconds(tensor.bytes) * (tensor not in absent)
        for gap in step.flow.gaps(tensor):
            yield Saving(gap, *_freed([gap]), cost)
