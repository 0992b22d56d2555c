"""Pooling and its derivatives. All views are channels-last B:C:H:W images.

x and dx have the size that `down.pixels` and `across.pixels` give, and y and dy have a pixel for
each window. Padding takes no part in a window.
"""

from nntcli.ops.op import Input, MaybeInput, MaybeOutput, Op, Output
from nntcli.ops.window import Slide


class Pool(Op, kernel="pool"):
    """y = the maximum or the average of each window of x."""

    y: Output
    argmax: MaybeOutput  # the tap, counted row by row, at which each maximum first occurs
    x: Input
    down: Slide
    across: Slide
    average: bool
    gain: float = 1.0  # multiplies an average


class PoolDerivative(Op):
    """Sends each value of dy to its window's `argmax`, or without one spreads it evenly."""

    dx: Output
    dy: Input
    argmax: MaybeInput
    down: Slide
    across: Slide


class GlobalMax(Op, kernel="global_max"):
    """y[batch, channels, 1, 1] = the maximum over all pixels of x."""

    y: Output
    argmax: Output  # the first pixel that has the maximum
    ties: Output  # how many pixels have it
    x: Input


class GlobalMaxDerivative(Op, kernel="global_max_derivative"):
    """Splits each value of dy evenly among the pixels that had the maximum."""

    dx: Output
    dy: Input
    x: Input
    y: Input
    argmax: Input
    ties: Input
