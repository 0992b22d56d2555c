"""A task computes some columns of one row. Each works out x @ a itself, which saves a barrier."""

from typing import NamedTuple

from nntcli.kernels.schedule import WIDEST_VECTOR, Schedule
from nntcli.ops.adapter import ApplyAdapter
from nntcli.ops.dividing import ceil_div, even_share


class AdapterSizes(NamedTuple):
    inputs: int
    rank: int
    outputs: int
    task_columns: int


class ApplyAdapterSchedule(Schedule[ApplyAdapter], of=ApplyAdapter):
    @property
    def sizes(self) -> AdapterSizes:
        (inputs, rank), outputs = self.op.a.shape, self.op.b.shape[1]
        return AdapterSizes(inputs, rank, outputs, even_share(outputs, 4 * inputs, WIDEST_VECTOR))

    @property
    def tasks(self) -> int:
        return self.op.x.shape[0] * ceil_div(self.sizes.outputs, self.sizes.task_columns)
