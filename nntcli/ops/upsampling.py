"""Upsampling of B:C:H:W images by whole factors, which follow from the views' shapes.

Nearest upsampling needs no op of its own: it is a copy from a broadcast view.
"""

from nntcli.ops.op import Input, Op, Output


class UpsampleBilinear(Op):
    """Aligns the pixels' centres. Beyond the edge of x, its edge pixels repeat."""

    y: Output
    x: Input


class UpsampleDerivative(Op):
    """Of bilinear upsampling, or otherwise of nearest."""

    dx: Output
    dy: Input
    is_bilinear: bool
