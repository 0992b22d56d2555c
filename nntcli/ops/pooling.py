"""Pooling ops, on channels-last images."""

from math import prod

from nntcli.ops.dividing import WIDEST_VECTOR
from nntcli.ops.op import Input, MaybeInput, MaybeOutput, Op, Output, RowOp
from nntcli.ops.tensor import CHANNELS_LAST, View
from nntcli.ops.window import Slide

# Costs, in cycles.
VALUE_COST = 2  # of scattering one value
ROW_COST = 10  # of finding a window's row of taps
VECTOR_COST = 2  # of trying a tap with a whole vector
PART_COST = 3  # with part of one
ADDED_PART_COST = 10  # where windows overlap: a load waits until a partial store has landed


class ImageOp(RowOp):
    """A row is one row of pixels of the op's first output."""

    @property
    def image(self) -> tuple[int, ...]:
        return self.writes[0].shape

    @property
    def channels(self) -> int:
        assert all(view.has_layout(CHANNELS_LAST) for view in self.views)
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


class PoolScatter(SampleOp, kernel="pool_scatter"):
    dx: Output
    dy: Input
    winners: Input
    down: Slide
    across: Slide

    @property
    def workspace_bytes(self) -> int:
        return 8 * (self.down.taps * self.across.taps + self.across.windows * self.channels)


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


def pool_derivative(dx: View, dy: View, winners: View | None, down: Slide, across: Slide) -> Op:
    """A maximum's goes to the winners value by value, if that costs less than trying each tap."""
    batch, channels = dx.shape[:2]
    vectors, rest = divmod(channels, WIDEST_VECTOR)
    overlaps = any(slide.stride < slide.taps for slide in (down, across))
    tap = VECTOR_COST * vectors + bool(rest) * (ADDED_PART_COST if overlaps else PART_COST)
    scattering = VALUE_COST * channels * (2 if batch == 1 else 1)  # threads share only samples
    if winners and scattering < down.taps * (ROW_COST + across.taps * tap):
        return PoolScatter(dx, dy, winners, down, across)
    return PoolDerivative(dx, dy, winners, down, across)
