"""A recurrence: a few ops that run once for each time step."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated

from nntcli.ops.blocking import TILE_ROWS
from nntcli.ops.matmul import MatMul
from nntcli.ops.op import Op, even_share
from nntcli.ops.tensor import View

GROUP_SAMPLES = 3 * TILE_ROWS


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
        size = even_share(batch, GROUP_SAMPLES, TILE_ROWS)
        return [range(first, min(first + size, batch)) for first in range(0, batch, size)]

    @property
    def tasks(self) -> int:
        return len(self.groups)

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
        return {self.kernel, *(op.variant for op in self.body)}

    @cached_property
    def workspace_bytes(self) -> int:
        ends = (self.groups[0], self.groups[-1])
        return max(op.workspace_bytes for samples in ends for op in self.at(0, samples))
