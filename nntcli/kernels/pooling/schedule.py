"""How pooling is divided into tasks, and whether its derivative is gathered or scattered."""

from collections.abc import Iterator
from dataclasses import replace

from nntcli.kernels.schedule import TASK_FLOATS, WIDEST_VECTOR, AnyOp, Schedule
from nntcli.ops.axes import Axis, Walk, walk
from nntcli.ops.dividing import ceil_div, even_share
from nntcli.ops.dtypes import FLOAT32
from nntcli.ops.op import Op
from nntcli.ops.pooling import GlobalMax, GlobalMaxDerivative, Pool, PoolDerivative
from nntcli.ops.tensor import CHANNELS_LAST

# Costs in cycles. Scattering pays for each value, and gathering for each tap of each window.
SCATTERED_VALUE_COST = 2
TAP_ROW_COST = 10  # to find one row of a window's taps
VECTOR_COST = 2  # to try one tap with a whole vector of channels
PARTIAL_VECTOR_COST = 3
OVERLAPPING_PARTIAL_VECTOR_COST = 10  # a load must wait until the partial store before it is done


class PoolGather(PoolDerivative, kernel="pool_derivative"):
    """Each pixel of dx collects from the windows that hold it, a vector of channels at a time."""


class PoolScatter(PoolDerivative, kernel="pool_scatter"):
    """Each value of dy is added at its window's `argmax`, one value at a time."""


def _overlaps(op: PoolDerivative) -> bool:
    return op.down.stride < op.down.taps or op.across.stride < op.across.taps


def _would_round_sums(op: PoolDerivative) -> bool:
    """Whether adding each window's share to dx itself would round a sum that is not finished."""
    return _overlaps(op) and op.dx.tensor.dtype is not FLOAT32


class DerivativeSchedule(Schedule[PoolDerivative], of=PoolDerivative):
    def expand(self) -> Iterator[Op]:
        op = self.op
        can_scatter = op.argmax is not None and not _would_round_sums(op)
        is_scattered = can_scatter and self._scatter_cost < self._gather_cost
        method = PoolScatter if is_scattered else PoolGather
        yield method(op.dx, op.dy, op.argmax, op.down, op.across)

    @property
    def _scatter_cost(self) -> int:
        """Of one window. Threads share a scatter by samples, so one sample counts double."""
        batch, channels = self.op.dx.shape[:2]
        return SCATTERED_VALUE_COST * channels * (2 if batch == 1 else 1)

    @property
    def _gather_cost(self) -> int:
        down, across = self.op.down, self.op.across
        vectors, rest = divmod(self.op.dx.shape[1], WIDEST_VECTOR)
        tap_cost = VECTOR_COST * vectors
        if rest:
            overlaps = _overlaps(self.op)
            tap_cost += OVERLAPPING_PARTIAL_VECTOR_COST if overlaps else PARTIAL_VECTOR_COST
        return down.taps * (TAP_ROW_COST + across.taps * tap_cost)


class ImageSchedule(Schedule[AnyOp]):
    """Unless a subclass divides it further, each task takes one sample."""

    @property
    def tasks(self) -> int:
        return self.op.writes[0].shape[0]

    @property
    def channels(self) -> int:
        # Every pooling kernel asks for this, and would read another layout wrongly.
        assert all(view.has_layout(CHANNELS_LAST) for view in self.op.views)
        return self.op.writes[0].shape[1]

    @property
    def pixels(self) -> int:
        """Of one sample of the op's largest image."""
        return max(view.shape[2] * view.shape[3] for view in self.op.views)


class PixelRowSchedule(ImageSchedule[AnyOp]):
    """Each task takes `task_rows` rows of pixels of the op's output."""

    @property
    def rows(self) -> int:
        batch, _, height, _ = self.op.writes[0].shape
        return batch * height

    @property
    def task_rows(self) -> int:
        # The work follows the larger image, and a pixel with few channels costs a whole vector.
        _, channels, height, _ = self.op.writes[0].shape
        row_floats = self.pixels // height * max(channels, WIDEST_VECTOR)
        return even_share(self.rows, max(TASK_FLOATS // row_floats, 1))

    @property
    def tasks(self) -> int:
        return ceil_div(self.rows, self.task_rows)


class PoolSchedule(PixelRowSchedule[Pool], of=Pool):
    @property
    def variant(self) -> str:
        """Without `argmax` it is the one that training uses too, which saves compiling another."""
        op = self.op
        return Schedule(replace(op, argmax=op.argmax or op.y)).variant


class GatherSchedule(PixelRowSchedule[PoolGather], of=PoolGather):
    @property
    def sums_in_workspace(self) -> bool:
        return _would_round_sums(self.op)

    @property
    def workspace_bytes(self) -> int:
        """One row of dx in float32."""
        return 4 * self.op.across.pixels * self.channels if self.sums_in_workspace else 0


class ScatterSchedule(ImageSchedule[PoolScatter], of=PoolScatter):
    @property
    def tap_walk(self) -> Walk:
        """The offset in dx of each tap, from its window's first."""
        down, across, channels = self.op.down, self.op.across, self.channels
        pitch = across.pixels * channels
        return walk([Axis(across.taps, (channels,)), Axis(down.taps, (pitch,))], 0)

    @property
    def window_walk(self) -> Walk:
        """The offset in dx of each channel of each window in a row, from the row's first."""
        across, channels = self.op.across, self.channels
        return walk([Axis(channels, (1,)), Axis(across.windows, (across.stride * channels,))], 0)

    @property
    def workspace_bytes(self) -> int:
        """The kernel lists both walks' offsets, of 8 bytes each."""
        down, across = self.op.down, self.op.across
        return 8 * (down.taps * across.taps + across.windows * self.channels)


class GlobalMaxSchedule(ImageSchedule[GlobalMax], of=GlobalMax):
    pass


class GlobalMaxDerivativeSchedule(ImageSchedule[GlobalMaxDerivative], of=GlobalMaxDerivative):
    pass
