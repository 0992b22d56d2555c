"""A Schedule says how the CPU runs an op: which kernel, in how many tasks, with what workspace.

Schedules need no Numba, so a run can plan with them. Those of the ops in `ops/FAMILY.py` are in
`kernels/FAMILY/schedule.py`, beside their kernels. A schedule follows from the op's shapes alone,
so a result never depends on the number of threads.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from nntcli.ops.dividing import ceil_div, cut, even_share, round_up
from nntcli.ops.dtypes import FLOAT32, DType, Kind
from nntcli.ops.op import Op, RowOp

WIDEST_VECTOR = 16
"""Floats in the widest register of any CPU. Schedules use it, so they are alike on all CPUs."""
TASK_FLOATS = 16384
"""Values in one task of a memory-bound kernel: enough to outweigh the time of taking a task."""
CACHED_FLOATS = 2**19
"""Values that can be expected to stay in the cache from one op to the next."""

# Typical of two cores. Estimates are only compared with each other, so only the ratios matter.
CALL_SECONDS = 2e-6
FLOPS_PER_SECOND = 450e9
BYTES_PER_SECOND = 100e9

AnyOp = TypeVar("AnyOp", bound=Op)
AnyRowOp = TypeVar("AnyRowOp", bound=RowOp)


class Schedule(Generic[AnyOp]):
    """A subclass names the ops that it is for: `class SumSchedule(Schedule[Sum], of=Sum)`.

    This class itself serves ops that have no schedule, such as those of a plug-in. They may state
    `tasks` and `workspace_bytes` themselves.
    """

    __slots__ = ("__dict__", "op")

    by_op: ClassVar[dict[type[Op], type["Schedule[Any]"]]] = {}
    flops_per_second: ClassVar[float] = FLOPS_PER_SECOND
    """Higher for a kernel that needs fewer multiplications than `Op.flops` counts."""

    def __init_subclass__(cls, of: type[Op] | None = None) -> None:
        if of:
            Schedule.by_op[of] = cls

    def __init__(self, op: AnyOp) -> None:
        self.op = op
        # Planning asks again and again, so the op keeps its schedule's cached properties. If it
        # kept the schedule itself, that cycle would hold every discarded op in memory.
        self.__dict__ = op.__dict__.setdefault("schedule_cache", {})

    @property
    def tasks(self) -> int:
        """Threads run the tasks in any order, so tasks must write disjoint memory."""
        return getattr(self.op, "tasks", 1)

    @property
    def workspace_bytes(self) -> int:
        """Scratch space for each thread."""
        return getattr(self.op, "workspace_bytes", 0)

    @property
    def variant(self) -> str:
        """The kernel's name, and the types that it is compiled for: `matmul.b=float16`.

        Float32 is not named. Neither are integers, whose types the kernel's annotations give.
        """
        names = [self.op.cache_name]
        for name, view in self.op.named_views.items():
            dtype = view.tensor.dtype
            if dtype is not FLOAT32 and dtype.kind not in (Kind.INTEGER, Kind.VIRTUAL):
                names.append(f"{name}={dtype}")
        return ".".join(names)

    @property
    def variants(self) -> set[str]:
        """All the kernels that running the op takes."""
        return {self.variant}

    @property
    def arithmetic(self) -> DType:
        """The type in which the kernel multiplies, whatever types it loads and stores."""
        return FLOAT32

    @property
    def executed_flops(self) -> dict[DType, int]:
        """What the kernels really compute in each type, which may be less than `Op.flops`."""
        return {self.arithmetic: self.op.flops}

    @property
    def seconds(self) -> float:
        """An estimate of the op's time, from its arithmetic and the memory that it touches."""
        touched = sum(
            min(view.tensor.dtype.bytes_of(view.unrepeated.size), view.tensor.bytes)
            for view in self.op.views
        )
        return CALL_SECONDS + self.op.flops / self.flops_per_second + touched / BYTES_PER_SECOND

    def expand(self) -> Iterator[Op]:
        """The ops that the CPU runs in this one's place: by a quicker method, or in more tasks."""
        yield self.op

    def argument(self, name: str) -> Any:
        """A kernel's parameter takes the schedule's member of the same name, or else the op's."""
        return getattr(self if hasattr(type(self), name) else self.op, name)


class RowSchedule(Schedule[AnyRowOp], of=RowOp):
    """Each task takes `task_rows` whole rows. A plug-in's op may state that number itself."""

    @property
    def task_rows(self) -> int:
        if hasattr(self.op, "task_rows"):
            return self.op.task_rows
        row_floats = max(self.op.columns, WIDEST_VECTOR)  # a narrow row costs a whole vector
        return even_share(self.op.rows, max(TASK_FLOATS // row_floats, 1))

    @property
    def tasks(self) -> int:
        return getattr(self.op, "tasks", ceil_div(self.op.rows, self.task_rows))


def schedule_of(op: Op) -> Schedule[Any]:
    return _schedule_type(type(op))(op)


def forget_schedule(op: Op) -> None:
    """Frees what the op's schedule has cached."""
    op.__dict__.pop("schedule_cache", None)


def estimated_seconds(ops: Iterable[Op]) -> float:
    return sum(schedule_of(op).seconds for op in ops)


def cached_groups(batch: int, sample_floats: int) -> list[range]:
    """Cuts a batch into groups of samples whose intermediate values stay in the cache."""
    return cut(batch, even_share(batch, max(CACHED_FLOATS // sample_floats, 1)))


def regions(*floats: int) -> list[int]:
    """Where parts of a workspace with those sizes start, and then where the last one ends."""
    return list(accumulate((round_up(size, WIDEST_VECTOR) for size in floats), initial=0))


def _schedule_type(op_type: type[Op]) -> type[Schedule[Any]]:
    if op_type in Schedule.by_op:
        return Schedule.by_op[op_type]
    for base in op_type.__mro__:
        _import_schedules(base.__module__)
        if base in Schedule.by_op:
            return Schedule.by_op[base]
    return Schedule


@cache
def _import_schedules(op_module: str) -> None:
    """Imports them on demand, so that a run loads only the families that it uses."""
    package, _, family = op_module.rpartition(".")
    if package == "nntcli.ops" and (Path(__file__).parent / family / "schedule.py").exists():
        import_module(f"nntcli.kernels.{family}.schedule")
