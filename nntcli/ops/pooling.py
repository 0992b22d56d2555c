"""Pooling ops, on channels-last images."""

from math import prod

from nntcli.ops.op import Input, MaybeInput, MaybeOutput, Op, Output, RowOp
from nntcli.ops.window import Slide


class ImageOp(RowOp):
    """A row is one row of pixels of the op's first output."""

    @property
    def image(self) -> tuple[int, ...]:
        return self.writes[0].shape

    @property
    def channels(self) -> int:
        return self.image[1]

    @property
    def matrix(self) -> tuple[int, int]:
        # Columns only size the tasks, so they count the larger image's cells.
        rows = self.image[0] * self.image[2]
        pixels = max(view.size for view in self.views) // self.channels
        return rows, pixels // rows * max(self.channels, 16)


class Pool(ImageOp, kernel="pool"):
    y: Output
    winners: MaybeOutput  # the tap of each window's first maximum
    x: Input
    down: Slide
    across: Slide
    average: bool
    gain: float = 1.0  # of an average


class PoolDerivative(ImageOp, kernel="pool_derivative"):
    dx: Output
    dy: Input
    winners: MaybeInput  # none for an average
    down: Slide
    across: Slide


class SampleOp(Op):
    """Each task takes one image."""

    @property
    def images(self) -> tuple[int, ...]:
        return max((view.shape for view in self.views), key=prod)

    @property
    def tasks(self) -> int:
        return self.images[0]

    @property
    def channels(self) -> int:
        return self.images[1]

    @property
    def pixels(self) -> int:
        return self.images[2] * self.images[3]


class GlobalMax(SampleOp, kernel="global_max"):
    y: Output
    winners: Output  # the first pixel that has the maximum
    ties: Output  # how many have it
    x: Input


class GlobalMaxDerivative(SampleOp, kernel="global_max_derivative"):
    dx: Output
    dy: Input
    x: Input
    y: Input
    winners: Input
    ties: Input
