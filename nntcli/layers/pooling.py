"""Pooling layers."""

from collections.abc import Sequence
from math import prod
from typing import Literal

from nntcli.config.values import Flag, Pair, Shape
from nntcli.layers.arithmetic import average
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.layer import Layer, Ops
from nntcli.layers.padding import Padding, check_windows, slides
from nntcli.ops.dtypes import FLOAT32
from nntcli.ops.pooling import GlobalMax, GlobalMaxDerivative, Pool, PoolDerivative
from nntcli.ops.tensor import CHANNELS_LAST, View
from nntcli.ops.window import Slide


class Pooling2d(Layer, names="pooling2d"):
    """Shrinks a picture by taking the maximum or the average of each window.

    Padding counts in neither. The global kinds give C:1:1. `max` sends the derivative to the first
    maximum, and `global_max` splits it among ties.
    """

    pooling: Literal["max", "average", "global_max", "global_average"]
    """What is taken from each window. The global kinds take the whole of each channel."""
    pool_size: Pair | None = None
    """The height and width of a window. `max` and `average` need it."""
    stride: Pair | None = None
    """How far the window moves at each step, down and across; by default `pool_size`."""
    padding: Padding = "valid"
    """How far windows may reach over the edges. `valid` keeps them inside, and `same` keeps the
    size at a stride of 1."""
    ceil_mode: Flag = False
    """Whether to keep a last window that hangs over the edge, if it starts in the input."""

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout = CHANNELS_LAST
        if not self._is_global and self.pool_size is None:
            raise init.error("pooling", f"{self.pooling} pooling needs 'pool_size'", "Add it: 2,2.")
        down, across = both = self.slides(init.input)
        check_windows(init, both, "pool_size")
        if self._is_global and any(slide.windows != 1 or slide.padding for slide in both):
            raise init.error("padding", "global pooling takes no padding", "Remove it.")
        if min(down.windows, across.windows) < 1:
            cause = f"the pool is larger than the padded input {init.input}"
            raise init.error("pool_size", cause, "Use a smaller pool, or `padding = same`.")
        if any(max(slide.overhang) >= slide.taps for slide in both):
            raise init.error("padding", "a window holds only padding", "Pad less than 'pool_size'.")
        init.settled["stride"] = down.stride, across.stride
        return Shape(init.input.channels, down.windows, across.windows)

    def forward(self, run: RunLayerContext) -> Ops:
        x, y = run.input, run.output
        if self.pooling == "global_average":
            yield from average(run)
        elif self.pooling == "global_max":
            yield GlobalMax(y, run.tensor("argmax", y.shape), run.tensor("ties", y.shape), x)
        else:
            yield Pool(y, self._argmax(run), x, *self.slides(x.shape), self.pooling == "average")

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        dx, dy = run.input_grad, run.output_grad
        if self.pooling == "global_average":
            yield from super().calc_derivative(run)
        elif self.pooling == "global_max":
            yield GlobalMaxDerivative(
                dx, dy, run.input, run.output, run.kept("argmax"), run.kept("ties")
            )
        else:
            yield PoolDerivative(dx, dy, self._argmax(run), *self.slides(dx.shape))

    @property
    def _is_global(self) -> bool:
        return self.pooling.startswith("global")

    def slides(self, image: Sequence[int]) -> tuple[Slide, Slide]:
        if self._is_global or self.pool_size is None:
            whole = image[-2], image[-1]
            return slides(image, whole, (1, 1), self.padding)
        stride = self.stride or self.pool_size
        return slides(image, self.pool_size, stride, self.padding, ceil_mode=self.ceil_mode)

    def _argmax(self, run: RunLayerContext) -> View | None:
        """Where each window's maximum lies, if the backward pass will need to know."""
        taps = prod(self.pool_size or ())
        if self.pooling == "max" and run.wants_derivatives[0]:
            dtype = run.dtype if taps <= run.dtype.exact_integers else FLOAT32
            return run.tensor("argmax", run.output.shape, CHANNELS_LAST, dtype)
        return None
