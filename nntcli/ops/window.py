"""The geometry of the sliding windows of convolution and pooling."""

from typing import NamedTuple

Margins = tuple[int, int]
"""The pixels of padding before and after an image, along one axis."""


class Slide(NamedTuple):
    """How a window slides along one axis of an image. Each position gives one output pixel.

    A tap is one position within the window. Tap t of window w lies on the image's pixel
    `w * stride + t * dilation - padding`.
    """

    pixels: int  # the image's size along the axis, without padding
    windows: int  # the output's size along the axis
    taps: int  # the window's size
    stride: int
    dilation: int
    padding: int  # before the first pixel

    @property
    def end(self) -> int:
        """One past the last pixel of the last window. It may lie beyond the image."""
        return (self.windows - 1) * self.stride + (self.taps - 1) * self.dilation + 1 - self.padding

    @property
    def overhang(self) -> Margins:
        """How far the windows reach before the image's first pixel, and past its last."""
        return self.padding, max(self.end - self.pixels, 0)
