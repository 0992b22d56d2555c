"""Convolution, its derivative and its gradient. The engine chooses the method.

    x, dx              [batch, channels, down.pixels, across.pixels]
    y, dy              [batch, filters, down.windows, across.windows]
    filters, gradient  [filters, channels / groups, down.taps, across.taps]

Images that are written must be channels-last. Padding counts as zero.
"""

from math import prod

from nntcli.ops.op import Input, MaybeInput, Multiplying, Output
from nntcli.ops.tensor import View
from nntcli.ops.window import Slide


class Convolve(Multiplying):
    """y = each window of x times each filter of its group, times scale, plus bias."""

    y: Output
    x: Input
    filters: Input
    bias: MaybeInput  # [filters]
    down: Slide
    across: Slide
    scale: MaybeInput = None  # float32 [filters]

    @property
    def flops(self) -> int:
        return _flops(self.y, self.filters)


class ConvolveDerivative(Multiplying):
    """The derivative with respect to x, which is also known as a transposed convolution."""

    dx: Output
    dy: Input
    filters: Input
    down: Slide
    across: Slide

    @property
    def flops(self) -> int:
        return _flops(self.dy, self.filters)


class ConvolveGradient(Multiplying):
    """The gradient with respect to the filters, summed over the batch."""

    gradient: Output
    x: Input
    dy: Input
    down: Slide
    across: Slide

    @property
    def flops(self) -> int:
        return _flops(self.dy, self.gradient)


def _flops(y: View, filters: View) -> int:
    return 2 * y.size * prod(filters.shape[1:])
