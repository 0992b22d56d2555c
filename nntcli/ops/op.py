"""An op is one call of a kernel, divided into tasks that write disjoint memory.

Each kernel parameter takes the op's field or property of the same name. How an op is divided
follows from its shapes alone, so a result never depends on the number of threads.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum, auto
from functools import cache, cached_property
from typing import Annotated, Any, ClassVar, NamedTuple, Self, dataclass_transform

from nntcli.ops.tensor import Tensor, View

Input = Annotated[View, "read"]
Output = Annotated[View, "write"]
Updated = Annotated[View, "read", "write"]
MaybeInput = Annotated[View | None, "read"]
MaybeOutput = Annotated[View | None, "write"]
MaybeUpdated = Annotated[View | None, "read", "write"]

TASK_FLOATS = 16384
"""Elements in a task of a streaming kernel: enough to outweigh claiming the task."""


class Phase(StrEnum):
    FORWARD = auto()
    CALC_GRADIENT = auto()
    CALC_DERIVATIVE = auto()
    APPLY_GRADIENT = auto()


class Site(NamedTuple):
    """Where in the graph an op comes from."""

    layer: str
    phase: Phase


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
@dataclass(frozen=True, eq=False)
class Op:
    """Subclasses are frozen dataclasses, whose annotations say how each view is accessed."""

    kernel: ClassVar[str]
    may_overwrite: ClassVar[tuple[str, ...]] = ()
    """The inputs of which each element is read only before the first output's is written."""

    site: Site = field(default=Site("", Phase.FORWARD), kw_only=True)

    def __init_subclass__(cls, kernel: str = "") -> None:
        cls.kernel = kernel
        dataclass(frozen=True, eq=False, repr=False)(cls)

    @property
    def tasks(self) -> int:
        return 1

    @property
    def workspace_bytes(self) -> int:
        """Scratch space for each thread."""
        return 0

    @property
    def label(self) -> str:
        """The kernel, and what has been fused into it."""
        activation = getattr(self, "activation", None)
        return f"{self.kernel}+{activation.name.lower()}" if activation else self.kernel

    @cached_property
    def reads(self) -> dict[str, View]:
        return self._views("read")

    @cached_property
    def writes(self) -> dict[str, View]:
        return self._views("write")

    @property
    def views(self) -> dict[str, View]:
        return self.reads | self.writes

    @property
    def overwritable(self) -> list[Tensor]:
        """The tensors whose memory the first output may take, as far as this op is concerned."""
        out = next(iter(self.writes.values()))
        if not (self.may_overwrite and out.is_whole):
            return []
        unsafe = {
            view.tensor
            for name, view in self.reads.items()
            if name not in self.may_overwrite or view.size != out.size or not view.is_whole
        }
        return [view.tensor for view in self.reads.values() if view.tensor not in unsafe]

    def with_views(self, change: Callable[[View], View]) -> Self:
        changed: dict[str, Any] = {
            name: new for name, view in self.views.items() if (new := change(view)) is not view
        }
        return replace(self, **changed) if changed else self

    def _views(self, access: str) -> dict[str, View]:
        names = self._fields_with(access)
        return {name: view for name in names if (view := getattr(self, name)) is not None}

    @classmethod
    @cache
    def _fields_with(cls, access: str) -> list[str]:
        return [f.name for f in fields(cls) if access in getattr(f.type, "__metadata__", ())]


class FlatOp(Op):
    """Works element by element, on dense views of one layout."""

    @property
    def count(self) -> int:
        return next(iter(self.writes.values())).size

    @property
    def tasks(self) -> int:
        return ceil_div(self.count, TASK_FLOATS)


class RowOp(Op):
    """Works on a matrix of `rows` x `columns`; each task takes `task_rows` whole rows."""

    @property
    def matrix(self) -> tuple[int, ...]:
        return next(iter(self.reads.values())).shape

    @property
    def rows(self) -> int:
        return self.matrix[0]

    @property
    def columns(self) -> int:
        return self.matrix[1]

    @property
    def task_rows(self) -> int:
        # A narrow row costs a whole vector.
        return even_share(self.rows, max(TASK_FLOATS // max(self.columns, 16), 1))

    @property
    def tasks(self) -> int:
        return ceil_div(self.rows, self.task_rows)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def even_share(total: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal pieces, each about `most` or less, that cover `total`."""
    return round_up(ceil_div(total, ceil_div(total, most)), multiple)
