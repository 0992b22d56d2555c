"""A recurrence: a few ops that run once for each time step."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Annotated

from nntcli.ops.dividing import ceil_div, cut, round_up
from nntcli.ops.matmul import MOST_UNPACKED_ROWS, MatMul
from nntcli.ops.op import Op
from nntcli.ops.tensor import View

LEAST_GROUP = 4
MANY_STEPS = 12
ADVANCE = "advance"  # the kernel that takes arguments from one time step to the next


def is_timed(view: View) -> bool:
    return len(view.shape) == 3


def backwards(view: View) -> View:
    return view.slice(0, range(view.shape[0])[::-1]) if is_timed(view) else view


class Scan(Op, kernel="run_serially"):
    """The body's views are [steps, batch, width], or weights of a lower rank.

    It is written as if all steps ran at once, which is also how it is differentiated. Samples do
    not meet, so a task takes a group of them through the whole sequence, and no thread waits.
    """

    body: Annotated[tuple[Op, ...], "read", "write"]

    @property
    def steps(self) -> int:
        return self.writes[0].shape[0]

    @cached_property
    def groups(self) -> list[range]:
        batch = self.writes[0].shape[1]
        count = round_up(ceil_div(batch, MOST_UNPACKED_ROWS), 2)
        size = max(round_up(ceil_div(batch, count), 2), LEAST_GROUP)
        return cut(batch, size)

    @property
    def tasks(self) -> int:
        return len(self.groups)

    def in_parts(self) -> Iterator[Op]:
        """Weights that many steps read, or that each would have to pack, are packed once."""
        body = list(self.body)
        for number, (op, first) in enumerate(zip(body, self.at(0, self.groups[0]), strict=True)):
            if not (isinstance(op, MatMul) and isinstance(first, MatMul)) or is_timed(op.b):
                continue
            if self.steps >= MANY_STEPS or not first.unpacked_b:
                copies, body[number] = op.with_panels()
                yield from copies
        yield replace(self, body=tuple(body))

    def at(self, step: int, samples: range) -> list[Op]:
        def cut(view: View) -> View:
            return (
                view.slice(0, range(step, step + 1)).slice(1, samples) if is_timed(view) else view
            )

        ops = [op.with_views(cut) for op in self.body]
        return [
            replace(op, is_shared=self.tasks == 1) if isinstance(op, MatMul) else op for op in ops
        ]

    @cached_property
    def reads(self) -> list[View]:
        """Only what is there before it starts."""
        views: list[View] = []
        written = set()
        for op in self.body:
            views += [view for view in op.reads if view.tensor not in written]
            written |= {view.tensor for view in op.writes}
        return views

    @property
    def flops(self) -> int:
        return sum(op.flops for op in self.body)

    @property
    def label(self) -> str:
        return f"scan({', '.join(op.kernel for op in self.body)})"

    @property
    def variants(self) -> set[str]:
        return {self.kernel, ADVANCE, *(op.variant for op in self.body)}

    @cached_property
    def workspace_bytes(self) -> int:
        ends = (self.groups[0], self.groups[-1])
        return max(op.workspace_bytes for samples in ends for op in self.at(0, samples))
