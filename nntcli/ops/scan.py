"""A recurrence: a few ops that run once for each time step."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Self

from nntcli.ops.dtypes import DType
from nntcli.ops.op import Op
from nntcli.ops.tensor import View


def is_timed(view: View) -> bool:
    """Whether a view in a Scan's body has a time axis. The others are weights."""
    return len(view.shape) == 3


def backwards(view: View) -> View:
    """The view with its time steps in reverse order, if it has any."""
    return view.slice(0, range(view.shape[0])[::-1]) if is_timed(view) else view


class Scan(Op, kernel="run_serially"):
    """Runs its body for each time step in turn. Samples do not depend on each other.

    The body's views are [steps, batch, width], or weights of a lower rank. It is written as if all
    steps ran at once, which is also how it is differentiated.
    """

    body: Annotated[tuple[Op, ...], "read", "write"]

    @property
    def steps(self) -> int:
        return self.writes[0].shape[0]

    @cached_property
    def reads(self) -> list[View]:
        """Only the views that must hold values before the first step."""
        views: list[View] = []
        written = set()
        for op in self.body:
            views += [view for view in op.reads if view.tensor not in written]
            written |= {view.tensor for view in op.writes}
        return views

    def with_precision(self, precision: DType) -> Self:
        return replace(self, body=tuple(op.with_precision(precision) for op in self.body))

    @property
    def flops(self) -> int:
        return sum(op.flops for op in self.body)

    @property
    def label(self) -> str:
        return f"scan({', '.join(op.kernel for op in self.body)})"
