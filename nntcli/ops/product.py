"""What ops that multiply have in common: each block of results is finished while it is cached."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, replace
from functools import cached_property
from typing import Annotated, Self

from nntcli.ops.axes import Axis, Table, Walk, walk
from nntcli.ops.bytecode import Routine, assemble
from nntcli.ops.dtypes import FLOAT32
from nntcli.ops.formula import PRODUCT, Operation, in_order, substitute, value
from nntcli.ops.map import Map, assign, assign_all, operand
from nntcli.ops.op import MaybeInput, MaybeUpdated, Op
from nntcli.ops.reduction import Sum
from nntcli.ops.tensor import Role, Tensor, View, new_tensor
from nntcli.ops.update import ApplyGradient


class Product(Op):
    """The epilogue gets the results as `PRODUCT`, and all its views walk alike.

    With `coefficients` they are a gradient, which is never stored: the output is the weight.
    """

    epilogue: Annotated[Map, "read", "write"]

    _: KW_ONLY
    is_split: bool = False  # each part of the sum writes its own copy of the output
    coefficients: MaybeInput = None
    decay: float = 0.0
    first_moment: MaybeUpdated = None
    second_moment: MaybeUpdated = None

    @property
    def out(self) -> View:
        return self.epilogue.outputs[0]

    @property
    def weight(self) -> View | None:
        return self.out if self.coefficients else None

    @property
    def state(self) -> tuple[View | float | None, ...]:
        """What the kernel needs for an update."""
        moments = self.first_moment, self.second_moment
        return self.weight, *moments, self.coefficients, float(self.decay)

    @property
    def only_stores(self) -> bool:
        is_plain = len(self.epilogue.code.lines) == len(self.epilogue.outputs) == 1
        return is_plain and not (self.is_split or self.coefficients)

    @property
    def plain_out(self) -> View | None:
        """The output, if results may go there straight from their registers."""
        return self.out if self.only_stores and self.out.tensor.dtype is FLOAT32 else None

    @property
    def label(self) -> str:
        fused = "update" if self.coefficients else self.epilogue.summary
        return f"{self.kernel}({fused})" if fused else self.kernel

    @cached_property
    def reads(self) -> list[View]:
        return self._views("read") + ([self.weight] if self.weight else [])

    @property
    def overwritable(self) -> list[Tensor]:
        own = [view.tensor for view in self.epilogue.reads]
        every = [view.tensor for view in self.reads]
        return [t for t in self.epilogue.overwritable if own.count(t) == every.count(t)]

    @property
    def wanted_parts(self) -> int:
        """More than one, if threads had better share its sum than its results."""
        return 1

    @property
    def planes(self) -> Walk:
        """The offsets of the planes of the output that the kernel names."""
        return walk([Axis(self.wanted_parts, (self.out.size,))], 0)

    @property
    def routine(self) -> Routine:
        return assemble(self.epilogue.code, len(self.epilogue.inputs), frozenset())

    @property
    def operands(self) -> Table:
        views = self.epilogue.inputs + self.epilogue.outputs
        return Table(operand(view, self.planes, 1, 1) for view in views)

    def applying(self, update: ApplyGradient) -> Self:
        """Instead of storing the update's gradient."""
        return replace(
            self,
            site=update.site,
            epilogue=self.epilogue.with_views(
                lambda out: out._replace(tensor=update.weight.tensor)
            ),
            coefficients=update.coefficients,
            decay=update.decay,
            first_moment=update.first_moment,
            second_moment=update.second_moment,
        )

    def in_parts(self) -> Iterator[Op]:
        """Partial sums, their sum, and then the epilogue."""
        out, parts = self.out, self.wanted_parts
        if parts == 1:
            yield self
            return
        partials = new_tensor(f"{out.tensor.name}:partials", (parts, out.size), Role.WORKSPACE)
        first = out._replace(tensor=partials.tensor, offset=0)
        yield replace(self, epilogue=assign(first, PRODUCT), is_split=True)
        if self.only_stores:
            yield from Sum(out.reshape(-1), partials).in_parts()
            return
        product = out.like(f"{out.tensor.name}:product", Role.WORKSPACE, FLOAT32)
        yield from Sum(product.reshape(-1), partials).in_parts()
        formulas = self.epilogue.formulas
        stored = {p: value(product) for p in in_order(formulas) if p.operation is Operation.PRODUCT}
        yield assign_all(
            dict(zip(self.epilogue.outputs, substitute(formulas, stored), strict=True))
        )
