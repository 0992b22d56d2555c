"""What the schedules of all products share: the epilogue, the fused update and partial sums."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations
from math import inf
from typing import TypeVar

from nntcli.kernels.map.routine import Routine, assemble, operand, slot_bytes
from nntcli.kernels.schedule import Schedule, schedule_of
from nntcli.ops.axes import Axis, Table, Walk, walk
from nntcli.ops.dtypes import BFLOAT16, FLOAT32
from nntcli.ops.formula import PRODUCT, Formula, Operation
from nntcli.ops.map import assign
from nntcli.ops.op import Op
from nntcli.ops.product import Product
from nntcli.ops.reduction import Sum
from nntcli.ops.tensor import Role, View, new_tensor

AnyProduct = TypeVar("AnyProduct", bound=Product)


class ProductSchedule(Schedule[AnyProduct], of=Product):
    """A task passes each block of sums to `finishing.finish` while the block is still cached."""

    @property
    def wanted_parts(self) -> int:
        """More than one if the results are too few for the threads, which then divide the sum."""
        return 1

    @property
    def planes(self) -> Walk:
        """Where each plane of the output starts. By default, a plane is one part's partial sums."""
        return walk([Axis(self.wanted_parts, (self.op.out.size,))], 0)

    @property
    def routine(self) -> Routine:
        """The epilogue's instructions."""
        epilogue = self.op.epilogue
        return assemble(epilogue.code, len(epilogue.inputs), frozenset())

    @property
    def operands(self) -> Table:
        """The epilogue's views. The kernel lists the offsets of their rows itself."""
        epilogue, planes = self.op.epilogue, self.planes
        return Table(operand(view, planes, 1, 1) for view in epilogue.inputs + epilogue.outputs)

    @property
    def state(self) -> tuple[View | float | None, ...]:
        """The fields of the update kernel's `State`. Without an update, its weight is None."""
        op = self.op
        tensors = op.weight, op.first_moment, op.second_moment, op.average
        return *tensors, op.coefficients, float(op.decay)

    @property
    def plain_out(self) -> View | None:
        """The output, if sums may go there straight from their registers."""
        out = self.op.out
        return out if self.op.only_stores and out.tensor.dtype is FLOAT32 else None

    @property
    def shortcut(self) -> tuple[View | None, View | None, float, bool]:
        """The fields of the kernel's `Shortcut`. Its output is None for any other epilogue."""
        op, dtype = self.op, self.op.out.tensor.dtype
        (formula, *others), floor, addend = op.epilogue.formulas, -inf, None
        match formula:
            case Formula(
                operation=Operation.MAXIMUM,
                operands=(Formula(operation=Operation.CONSTANT, leaf=float(bound)), inner),
            ):
                floor, formula = bound, inner
        if formula.operation is Operation.ADD:
            for sums, other in permutations(formula.operands):
                view = other.leaf if other.operation is Operation.LOAD else None
                if isinstance(view, View) and view.tensor.dtype is dtype:
                    formula, addend = sums, view
        is_simple = formula.operation is Operation.PRODUCT and not (others or op.weight)
        if not is_simple or dtype not in (FLOAT32, BFLOAT16):
            return None, None, 0.0, False
        return op.out, addend, floor, dtype is BFLOAT16

    def epilogue_floats(self, results: int) -> int:
        """The workspace that the epilogue needs, to finish that many results at a time."""
        return slot_bytes(self.routine, results) // 4

    def expand(self) -> Iterator[Op]:
        """The op itself; or ops for the partial sums, for their total, and for the epilogue."""
        op, out, parts = self.op, self.op.out, self.wanted_parts
        if parts == 1:
            yield op
            return
        partials = new_tensor(f"{out.tensor.name}:partials", (parts, out.size), Role.WORKSPACE)
        first_part = out._replace(tensor=partials.tensor, offset=0)
        yield replace(op, epilogue=assign(first_part, PRODUCT), is_split=True)
        if op.only_stores:
            yield from schedule_of(Sum(out.reshape(-1), partials)).expand()
            return
        total = out.like(f"{out.tensor.name}:product", Role.WORKSPACE, FLOAT32)
        yield from schedule_of(Sum(total.reshape(-1), partials)).expand()
        yield op.epilogue_of(total)
