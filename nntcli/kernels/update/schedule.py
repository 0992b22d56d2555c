"""How the optimizers' step is divided: each task updates a run of consecutive values."""

from nntcli.kernels.schedule import TASK_FLOATS, Schedule
from nntcli.ops.dividing import ceil_div
from nntcli.ops.update import ApplyGradient


class ApplyGradientSchedule(Schedule[ApplyGradient], of=ApplyGradient):
    @property
    def count(self) -> int:
        return self.op.weight.size

    @property
    def tasks(self) -> int:
        return ceil_div(self.count, TASK_FLOATS)
