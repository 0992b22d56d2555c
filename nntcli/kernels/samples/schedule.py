"""How the reading of a batch is divided into tasks."""

from nntcli.kernels.schedule import RowSchedule
from nntcli.ops.dividing import even_share
from nntcli.ops.dtypes import FLOAT32, INT32
from nntcli.ops.samples import Encoding, ReadSamples

BUFFERED_VALUES = 2**12
"""Values that cannot be decoded in place go through the workspace, this many at a time."""

MAX_TASK_ROWS = 16  # however short a row is, it costs a system call


class ReadSamplesSchedule(RowSchedule[ReadSamples], of=ReadSamples):
    @property
    def task_rows(self) -> int:
        return even_share(self.op.rows, min(super().task_rows, MAX_TASK_ROWS))

    @property
    def workspace_bytes(self) -> int:
        if self.as_integers or self.op.encoding is Encoding.FLOAT64:
            return 8 * min(self.op.stored, BUFFERED_VALUES)
        return 0

    @property
    def channels(self) -> int:
        return self.op.affine.shape[1] if self.op.affine else 0

    @property
    def as_integers(self) -> bool:
        """One kernel serves both types of output, so that a run compiles no second one."""
        dtype = self.op.out.tensor.dtype
        is_float_encoding = self.op.encoding not in (Encoding.INT32, Encoding.INT64)
        if not (dtype is INT32 or (dtype is FLOAT32 and is_float_encoding)):
            raise TypeError(f"read_samples cannot read {self.op.encoding.name.lower()} as {dtype}")
        return dtype is INT32
