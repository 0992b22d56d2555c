"""The gradients of gamma and beta are summed by each task, and then over the tasks."""

from collections.abc import Iterator
from dataclasses import replace

from nntcli.kernels.reduction.schedule import part_size
from nntcli.kernels.schedule import RowSchedule
from nntcli.ops.op import Op
from nntcli.ops.reduction import Sum
from nntcli.ops.row_norm import NormalizeRowsDerivative
from nntcli.ops.tensor import Role, View, new_tensor


class DerivativeSchedule(RowSchedule[NormalizeRowsDerivative], of=NormalizeRowsDerivative):
    @property
    def task_rows(self) -> int:
        if self.op.dgamma or self.op.dbeta:
            return part_size(self.op.rows, self.op.columns)
        return super().task_rows

    def expand(self) -> Iterator[Op]:
        op = self.op
        if self.tasks == 1:
            yield op
            return
        partial = replace(op, dgamma=self._by_task(op.dgamma), dbeta=self._by_task(op.dbeta))
        yield partial
        for whole, parts in ((op.dgamma, partial.dgamma), (op.dbeta, partial.dbeta)):
            if whole and parts:
                yield Sum(whole, parts)

    def _by_task(self, gradient: View | None) -> View | None:
        if gradient is None:
            return None
        shape = (self.tasks, gradient.size)
        return new_tensor(f"{gradient.tensor.name}:by_task", shape, Role.WORKSPACE)
