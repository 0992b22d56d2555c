"""An op says what is computed, and which views are read and written.

It names its kernel. How the CPU divides the work is up to its `nntcli.kernels.schedule.Schedule`.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum, auto
from functools import cache, cached_property
from typing import Annotated, Any, ClassVar, NamedTuple, Self, dataclass_transform

from nntcli.ops.controls import CLOCK
from nntcli.ops.dtypes import FLOAT32, NOISE, DType
from nntcli.ops.machine_code import foreign_name
from nntcli.ops.tensor import Role, Tensor, View

Input = Annotated[View, "read"]
Inputs = Annotated[tuple[View, ...], "read"]
Output = Annotated[View, "write"]
Outputs = Annotated[tuple[View, ...], "write"]
Updated = Annotated[View, "read", "write"]
MaybeInput = Annotated[View | None, "read"]
MaybeOutput = Annotated[View | None, "write"]
MaybeUpdated = Annotated[View | None, "read", "write"]


class Phase(StrEnum):
    FORWARD = auto()
    CALC_GRADIENT = auto()
    CALC_DERIVATIVE = auto()
    APPLY_GRADIENT = auto()
    RECOMPUTE = auto()
    SWAP = auto()


class Site(NamedTuple):
    """Where in the graph an op comes from."""

    layer: str
    phase: Phase


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
@dataclass(frozen=True, eq=False)
class Op:
    """Subclasses are frozen dataclasses, whose annotations say how each view is accessed."""

    kernel: ClassVar[str]
    cache_name: ClassVar[str]
    may_overwrite: ClassVar[tuple[str, ...]] = ()
    """The inputs that may share memory with the first output.

    The kernel must not read an element of one after it has written that element of the output.
    """
    is_shareable: ClassVar[bool] = False
    """Whether an equal op on the same inputs may use this one's result. It writes one tensor."""

    site: Site = field(default=Site("", Phase.FORWARD), kw_only=True)

    def __init_subclass__(cls, kernel: str = "", module: str = "") -> None:
        """A plug-in also names the `module` of its kernel, which only the compiler imports."""
        cls.kernel = kernel
        cls.cache_name = foreign_name(module, kernel) if module else kernel
        dataclass(frozen=True, eq=False, repr=False)(cls)

    @property
    def flops(self) -> int:
        """The floating-point operations of its matrix products, by the direct method."""
        return 0

    @property
    def label(self) -> str:
        """The op's name in plans and profiles: its kernel, and what has been fused into it."""
        return self.kernel

    @property
    def named_views(self) -> dict[str, View]:
        """The fields that hold one view each."""
        values = ((name, getattr(self, name)) for name in self._fields_with("read", "write"))
        return {name: value for name, value in values if isinstance(value, View)}

    @cached_property
    def reads(self) -> list[View]:
        return self._views("read")

    @cached_property
    def writes(self) -> list[View]:
        return self._views("write")

    @property
    def views(self) -> list[View]:
        return self.reads + self.writes

    @property
    def overwritable(self) -> list[Tensor]:
        """The tensors whose memory the first output may take, as far as this op is concerned."""
        out = self.writes[0]
        if not (self.may_overwrite and out.is_whole):
            return []
        safe = [
            view
            for view in self._views_in(self.may_overwrite)
            if view.is_whole and view.walks_like(out) and view.tensor.dtype == out.tensor.dtype
        ]
        # A tensor qualifies only if the op uses it through no other view.
        tensors = [view.tensor for view in self.reads + self.writes[1:]]
        return [view.tensor for view in safe if tensors.count(view.tensor) == safe.count(view)]

    def placed(self, site: Site) -> Self:
        """A copy of the op at that site. Unlike `replace`, it keeps the cached properties."""
        if site == self.site:
            return self
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__, site=site)
        return copy

    def with_precision(self, precision: DType) -> Self:
        """The op whose products may round their factors to that type; see `Multiplying`."""
        return self

    def with_views(self, change: Callable[[View], View]) -> Self:
        names = self._fields_with("read", "write")
        return replace(self, **{name: _changed(getattr(self, name), change) for name in names})

    def with_tensors(self, others: Mapping[Tensor, Tensor]) -> Self:
        if not any(view.tensor in others for view in self.views):
            return self
        return self.with_views(
            lambda view: (
                view._replace(tensor=others[view.tensor]) if view.tensor in others else view
            )
        )

    def _views(self, access: str) -> list[View]:
        views = self._views_in(self._fields_with(access), access)
        # Noise is computed from the clock, so an op that uses noise reads the clock.
        real = [CLOCK if view.tensor.dtype is NOISE else view for view in views]
        return [view for view in real if view.tensor.role is not Role.VIRTUAL]

    def _views_in(self, names: Iterable[str], access: str = "read") -> list[View]:
        """The views in those fields. Each holds a view, an inner op, a tuple of them, or None."""
        views: list[View] = []
        for name in names:
            value = getattr(self, name)
            if value is None:
                continue
            members = [value] if isinstance(value, (View, Op)) else value
            for member in members:
                if isinstance(member, Op):
                    views += member.reads if access == "read" else member.writes
                else:
                    views.append(member)
        return views

    @classmethod
    @cache
    def _fields_with(cls, *accesses: str) -> list[str]:
        """The names of the fields that are annotated with any of the accesses."""
        return [
            each.name
            for each in fields(cls)
            if any(access in getattr(each.type, "__metadata__", ()) for access in accesses)
        ]


def _changed(value: Any, change: Callable[[View], View]) -> Any:
    if isinstance(value, View):
        return change(value)
    if isinstance(value, Op):
        return value.with_views(change)
    if value is None:
        return None
    return tuple(_changed(member, change) for member in value)


class Multiplying(Op):
    """An op that sums products. The sums are always float32."""

    precision: DType = field(default=FLOAT32, kw_only=True)
    """The engine may round both factors to this type, and does where that is quicker."""

    def with_precision(self, precision: DType) -> Self:
        return self if precision is self.precision else replace(self, precision=precision)


class RowOp(Op):
    """Works on a matrix of `rows` x `columns`, whose rows can be divided among tasks."""

    @property
    def matrix(self) -> tuple[int, ...]:
        return self.reads[0].shape

    @property
    def rows(self) -> int:
        return self.matrix[0]

    @property
    def columns(self) -> int:
        return self.matrix[1]
