"""A recurrence: a few ops that run once for each time step."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Annotated

from nntcli.ops.blocking import TILE_ROWS
from nntcli.ops.map import assign
from nntcli.ops.matmul import MOST_UNPACKED_ROWS, MatMul
from nntcli.ops.op import WIDEST_VECTOR, Op, ceil_div, cut, round_up
from nntcli.ops.tensor import Role, View, new_tensor

LEAST_GROUP = TILE_ROWS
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
        """A weight that would be packed at every step is put in a form that need not be, once."""
        body = list(self.body)
        for number, op in enumerate(self.at(0, self.groups[0])):
            if isinstance(op, MatMul) and not (is_timed(op.b) or op.unpacked_b):
                is_flipped = op.letters[2][0] == op.letters[0][-1]
                weight = op.b.transpose(1, 0) if is_flipped else op.b
                depth, columns = weight.shape
                shape = depth, round_up(columns, WIDEST_VECTOR)
                ready = new_tensor(f"{weight.tensor.name}:arranged", shape, Role.WORKSPACE).slice(
                    1, range(columns)
                )
                yield assign(ready, weight)
                whole = body[number]
                assert isinstance(whole, MatMul)
                body[number] = replace(whole, b=ready.transpose(1, 0) if is_flipped else ready)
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
