"""The geometry of a window that slides along one axis."""

from typing import NamedTuple


class Slide(NamedTuple):
    """Tap t of window w covers cell `w * stride + t * dilation - before`."""

    cells: int
    windows: int
    taps: int
    stride: int
    dilation: int
    before: int

    @property
    def end(self) -> int:
        """The cell after the last window."""
        return (self.windows - 1) * self.stride + (self.taps - 1) * self.dilation + 1 - self.before

    @property
    def overhang(self) -> tuple[int, int]:
        """How far the windows reach before the first cell and past the last."""
        return self.before, max(self.end - self.cells, 0)
