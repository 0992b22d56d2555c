"""The tasks and sizes of the ops on a C program's arrays."""

from nntcli.kernels.schedule import TASK_FLOATS, RowSchedule, Schedule
from nntcli.ops.arguments import CheckValues, CopySamples, PackTexts
from nntcli.ops.dividing import ceil_div
from nntcli.ops.dtypes import INT32

CHECKED_FLOATS = 2 * TASK_FLOATS  # in a task


class CheckValuesSchedule(Schedule[CheckValues], of=CheckValues):
    @property
    def size(self) -> int:
        return self.op.values.size

    @property
    def tasks(self) -> int:
        return ceil_div(self.size, CHECKED_FLOATS)


class CopySamplesSchedule(RowSchedule[CopySamples], of=CopySamples):
    @property
    def channels(self) -> int:
        return len(self.op.affine) // 2

    @property
    def as_integers(self) -> bool:
        return self.op.out.tensor.dtype is INT32


class PackTextsSchedule(Schedule[PackTexts], of=PackTexts):
    @property
    def count(self) -> int:
        return self.op.texts.shape[0]

    @property
    def length(self) -> int:
        return self.op.texts.shape[1]

    @property
    def rows(self) -> int:
        return self.op.tokens.size

    @property
    def slots(self) -> int:
        return self.op.starts.size - 1
