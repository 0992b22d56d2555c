"""The ops that measure the peak rate of each type of arithmetic."""

from nntcli.kernels.schedule import Schedule
from nntcli.ops.dtypes import BFLOAT16, FLOAT32, QINT8
from nntcli.ops.op import Op, Updated


class Peak(Op):
    """Each task repeats one instruction, on sums that stay in registers, for `rounds` rounds."""

    flops_done: Updated  # float32 [tasks]. A task reads a zero from it, and writes its count
    rounds: int


class Float32Peak(Peak, kernel="peak_float32"):
    pass


class Bfloat16Peak(Peak, kernel="peak_bfloat16"):
    pass


class Int8Peak(Peak, kernel="peak_int8"):
    pass


PEAKS: dict[str, type[Peak]] = {
    FLOAT32.name: Float32Peak,
    BFLOAT16.name: Bfloat16Peak,
    QINT8.name: Int8Peak,
}
"""For each type that `Schedule.arithmetic` may be."""


class PeakSchedule(Schedule[Peak], of=Peak):
    @property
    def tasks(self) -> int:
        return self.op.flops_done.size
