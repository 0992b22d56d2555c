"""How a recurrence is run: a task takes a group of samples through the whole sequence.

So no thread waits for another between time steps. The kernels are in `kernels/executor.py`.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from nntcli.kernels.matmul.schedule import (
    MAX_UNPACKED_ROWS,
    MatMulSchedule,
    oriented,
    tuned,
    with_packed_b,
)
from nntcli.kernels.schedule import Schedule, schedule_of
from nntcli.ops.dividing import ceil_div, cut, round_up
from nntcli.ops.dtypes import BFLOAT16, DType
from nntcli.ops.matmul import MatMul
from nntcli.ops.op import Op
from nntcli.ops.scan import Scan, is_timed
from nntcli.ops.tensor import View

MIN_GROUP = 4  # samples
MANY_STEPS = 12  # from here on, packing a weight once always pays
ADVANCE = "advance"  # the kernel that moves arguments from one time step to the next


class ScanSchedule(Schedule[Scan], of=Scan):
    @property
    def steps(self) -> int:
        return self.op.steps

    @cached_property
    def groups(self) -> list[range]:
        """The samples of each task: few enough that a product reads its weight without packing."""
        batch = self.op.writes[0].shape[1]
        count = round_up(ceil_div(batch, MAX_UNPACKED_ROWS), 2)
        size = max(round_up(ceil_div(batch, count), 2), MIN_GROUP)
        return cut(batch, size)

    @property
    def tasks(self) -> int:
        return len(self.groups)

    @property
    def variants(self) -> set[str]:
        return {self.variant, ADVANCE, *(schedule_of(op).variant for op in self.op.body)}

    @property
    def executed_flops(self) -> dict[DType, int]:
        totals: Counter[DType] = Counter()
        for op in self.op.body:
            totals.update(schedule_of(op).executed_flops)
        return totals

    @cached_property
    def workspace_bytes(self) -> int:
        ops = self.at(0, self.groups[0]) + self.at(0, self.groups[-1])
        return max(schedule_of(op).workspace_bytes for op in ops)

    def at(self, step: int, samples: range) -> list[Op]:
        """The body's ops for one time step and one group of samples."""
        return [self._op_at(op, step, samples) for op in self.op.body]

    def expand(self) -> Iterator[Op]:
        """Weights that many steps read, or that each step would have to pack, are packed once."""
        body: list[Op] = []
        for op in self.op.body:
            if isinstance(op, MatMul):
                op = oriented(op)
                if self._pairs_weight(op):
                    from nntcli.kernels.packed.products import with_paired_b

                    packing, op = with_paired_b(op)
                    yield packing
                elif self._packs_weight(op):
                    copies, op = with_packed_b(op)
                    yield from copies
            body.append(op)
        yield replace(self.op, body=tuple(body))

    def _pairs_weight(self, op: MatMul) -> bool:
        """Whether the weight is packed for the bfloat16 method, which cannot read float16."""
        if op.precision is not BFLOAT16:
            return False
        from nntcli.kernels.matmul.dot_schedule import PAIRED_TYPES

        can_read = op.a.tensor.dtype in PAIRED_TYPES and op.b.tensor.dtype in PAIRED_TYPES
        return can_read and self._packs_weight(op)

    def _packs_weight(self, op: MatMul) -> bool:
        if is_timed(op.b):
            return False
        first_step = op.with_views(lambda view: _view_at(view, 0, self.groups[0]))
        return self.steps >= MANY_STEPS or not MatMulSchedule(first_step).unpacked_b

    def _op_at(self, op: Op, step: int, samples: range) -> Op:
        op = op.with_views(lambda view: _view_at(view, step, samples))
        if isinstance(op, MatMul) and self.tasks > 1:
            return tuned(op, is_shared=False)
        return op


def _view_at(view: View, step: int, samples: range) -> View:
    if not is_timed(view):
        return view
    return view.slice(0, range(step, step + 1)).slice(1, samples)
