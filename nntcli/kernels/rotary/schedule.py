"""A task rotates whole rows."""

from nntcli.kernels.schedule import RowSchedule
from nntcli.ops.rotary import Rotate


class RotateSchedule(RowSchedule[Rotate], of=Rotate):
    @property
    def workspace_bytes(self) -> int:
        """For the frequencies as float32."""
        return 4 * len(self.op.frequencies)
