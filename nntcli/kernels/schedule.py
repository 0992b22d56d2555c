"""A Schedule says how the CPU runs an op: which kernel, in how many tasks, with what workspace.

Schedules need no Numba, so a run can plan with them. Each family of kernels has its own in a
`schedule.py` beside the kernels. A schedule follows from the op's shapes alone, so a result never
depends on the number of threads.
"""

from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from nntcli.ops.op import Op

AnyOp = TypeVar("AnyOp", bound=Op)


class Schedule(Generic[AnyOp]):
    """A subclass names the ops that it is for: `class SumSchedule(Schedule[Sum], of=Sum)`.

    This class itself serves ops that have no schedule, which may state `tasks` and
    `workspace_bytes` themselves.
    """

    by_op: ClassVar[dict[type[Op], type["Schedule[Any]"]]] = {}

    def __init_subclass__(cls, of: type[Op] | None = None) -> None:
        if of:
            Schedule.by_op[of] = cls

    def __init__(self, op: AnyOp) -> None:
        self.op = op

    @property
    def tasks(self) -> int:
        """Threads run them in any order, so they write disjoint memory."""
        return getattr(self.op, "tasks", 1)

    @property
    def workspace_bytes(self) -> int:
        """Scratch space for each thread."""
        return getattr(self.op, "workspace_bytes", 0)

    @property
    def variant(self) -> str:
        """The kernel's name, then those of its parameters that point at float16."""
        return self.op.variant

    @property
    def variants(self) -> set[str]:
        """All the kernels that running the op takes."""
        return self.op.variants

    def expand(self) -> Iterator[Op]:
        """The ops that the CPU runs in this one's place: by a quicker method, or in more tasks."""
        return self.op.in_parts()

    def argument(self, name: str) -> Any:
        """A kernel's parameter takes the schedule's member of the same name, or else the op's."""
        return getattr(self if hasattr(type(self), name) else self.op, name)


def schedule_of(op: Op) -> Schedule[Any]:
    # Planning asks again and again, and an op never changes, so the op keeps its schedule.
    if "schedule" not in op.__dict__:
        op.__dict__["schedule"] = _schedule_type(op)(op)
    return op.__dict__["schedule"]


def _schedule_type(op: Op) -> type[Schedule[Any]]:
    _import_schedules()
    for base in type(op).__mro__:
        if base in Schedule.by_op:
            return Schedule.by_op[base]
    return Schedule


@cache
def _import_schedules() -> None:
    for path in sorted(Path(__file__).parent.glob("*/schedule.py")):
        import_module(f"nntcli.kernels.{path.parent.name}.schedule")
