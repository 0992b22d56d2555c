"""The `padding` key of convolution and pooling, and the window geometry that follows from it."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

from nntcli.config.values import Kind, integer, items, require
from nntcli.layers.context import InitLayerContext
from nntcli.ops.dividing import ceil_div
from nntcli.ops.window import Slide

Pairs = tuple[int, int]

MAX_WINDOW_PIXELS = 2**16
"""A window, a stride or a padding may be this long, or as long as the input if that is longer."""

MAX_PADDED_VALUES = 2**31 - 1


def _padding(text: str, words: tuple[str, ...], sides: int) -> str | tuple[int, ...]:
    """One of the `words`, or the amounts (top, bottom, left, right). A 1-D layer has 2 `sides`."""
    if text.lower() in words:
        return text.lower()
    amounts = [integer(item, least=0) for item in items(text.strip("()"))]
    by_side = tuple(amount for amount in amounts for _ in range(sides // len(amounts)))
    return require(by_side if sides == 4 else (0, 0, *by_side), len(by_side) == sides)


def _amounts(text: str) -> Pairs:
    amounts = [integer(item, least=0) for item in items(text.strip("()"))]
    return require((amounts[0], amounts[-1]), len(amounts) <= 2)


Amounts = Annotated[Pairs, Kind("one or two whole numbers, 0 or more, such as 0,1", _amounts)]
Padding = Annotated[
    str | tuple[int, ...],
    Kind(
        "valid, same, or pixels for all sides, for H,W, or for top,bottom,left,right",
        partial(_padding, words=("valid", "same"), sides=4),
    ),
]
Padding1d = Annotated[
    str | tuple[int, ...],
    Kind(
        "valid, same, causal, or pixels for both sides or for left,right",
        partial(_padding, words=("valid", "same", "causal"), sides=2),
    ),
]


def slides(
    image: Sequence[int],
    window: Pairs,
    stride: Pairs,
    padding: Padding,
    dilation: Pairs = (1, 1),
    transposed: bool = False,
    ceil_mode: bool = False,
) -> tuple[Slide, Slide]:
    """How a window slides down and across the last two axes of the shape `image`.

    If no window fits, the result has a size below 1. With `transposed`, `image` is the shape of
    the convolution's output, and the size of its input is worked out.
    """

    def along(axis: int) -> Slide:
        size, step = image[axis - 2], stride[axis]
        reach = (window[axis] - 1) * dilation[axis] + 1
        if isinstance(padding, tuple):
            before, total = padding[2 * axis], sum(padding[2 * axis : 2 * axis + 2])
        elif padding == "valid":
            before, total = 0, 0
        else:
            total = max((ceil_div(size, step) - 1) * step + reach - size, 0)
            before = total if padding == "causal" else total // 2
        if transposed:
            pixels, windows = (size - 1) * step + reach - total, size
        elif ceil_mode:
            pixels, windows = size, ceil_div(size + total - reach, step) + 1
            if (windows - 1) * step >= before + size:  # the last one would start past the image
                windows -= 1
        else:
            pixels, windows = size, (size + total - reach) // step + 1
        return Slide(pixels, windows, window[axis], step, dilation[axis], before)

    return along(0), along(1)


def check_windows(init: InitLayerContext, both: tuple[Slide, Slide], size_key: str) -> None:
    """Refuses sizes that would take hours or gigabytes, even where the output is small."""
    for slide, size in zip(both, init.input[1:], strict=True):
        limit = max(size, MAX_WINDOW_PIXELS)
        lengths = {
            size_key: slide.taps,
            "stride": slide.stride,
            "dilation": max(slide.taps - 1, 1) * slide.dilation,
            "padding": max(slide.overhang),
        }
        for key, length in lengths.items():
            if length > limit:
                cause = f"'{key}' spans {length:,} pixels; the limit for {init.input} is {limit:,}"
                raise init.error(key, cause, "Make it smaller.")
    height, width = (slide.pixels + sum(slide.overhang) for slide in both)
    if (size := init.input.channels * height * width) > MAX_PADDED_VALUES:
        cause = f"the windows cover {size:,} values; the limit is {MAX_PADDED_VALUES:,}"
        raise init.error(size_key, cause, "Use smaller windows, or less padding.")
