"""A task makes whole rows of the pictures, in all their channels."""

from nntcli.kernels.schedule import RowSchedule
from nntcli.ops.warp import Warp


class WarpSchedule(RowSchedule[Warp], of=Warp):
    @property
    def workspace_bytes(self) -> int:
        """For one row of each channel whose colour changes."""
        return 4 * self.op.color_channels * self.op.width
