"""The `padding` key, and the windows that it leaves room for."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

from nntcli.config.values import Kind, integer, items, require
from nntcli.layers.context import InitLayerContext
from nntcli.ops.dividing import ceil_div
from nntcli.ops.window import Slide

Pairs = tuple[int, int]

MOST_WINDOW_CELLS = 2**16
"""A window, a stride or a padding may be this long, or as long as the input if that is longer."""

MOST_PADDED_VALUES = 2**31 - 1


def _padding(text: str, words: tuple[str, ...], sides: int) -> str | tuple[int, ...]:
    if text.lower() in words:
        return text.lower()
    amounts = [integer(item, least=0) for item in items(text.strip("()"))]
    each = tuple(amount for amount in amounts for _ in range(sides // len(amounts)))
    return require((0, 0, *each)[-4:], len(each) == sides)


def _amounts(text: str) -> Pairs:
    amounts = [integer(item, least=0) for item in items(text.strip("()"))]
    return require((amounts[0], amounts[-1]), len(amounts) <= 2)


Amounts = Annotated[Pairs, Kind("one or two whole numbers, 0 or more, such as 0,1", _amounts)]
Padding = Annotated[
    str | tuple[int, ...],
    Kind(
        "valid, same, or cells for all sides, for H,W, or for top,bottom,left,right",
        partial(_padding, words=("valid", "same"), sides=4),
    ),
]
Padding1d = Annotated[
    str | tuple[int, ...],
    Kind(
        "valid, same, causal, or cells for both sides or for left,right",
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
    """Down and across the last two axes of `image`; a size below 1 means that nothing fits.

    If `transposed`, the image has a pixel for each window, and it is the cells that are worked out.
    """

    def along(axis: int) -> Slide:
        size, step = image[axis - 2], stride[axis]
        reach = (window[axis] - 1) * dilation[axis] + 1
        if isinstance(padding, tuple):
            before, total = padding[2 * axis], sum(padding[2 * axis : 2 * axis + 2])
        else:
            total = max((ceil_div(size, step) - 1) * step + reach - size, 0) * (padding != "valid")
            before = total if padding == "causal" else total // 2
        if transposed:
            cells, windows = (size - 1) * step + reach - total, size
        elif ceil_mode:
            cells, windows = size, ceil_div(size + total - reach, step) + 1
            if (windows - 1) * step >= before + size:  # the last one would start past the image
                windows -= 1
        else:
            cells, windows = size, (size + total - reach) // step + 1
        return Slide(cells, windows, window[axis], step, dilation[axis], before)

    return along(0), along(1)


def check_windows(init: InitLayerContext, both: tuple[Slide, Slide], size_key: str) -> None:
    """Refuses sizes that would take hours or gigabytes, even where the output is small."""
    for slide, size in zip(both, init.input[1:], strict=True):
        most = max(size, MOST_WINDOW_CELLS)
        lengths = {
            size_key: slide.taps,
            "stride": slide.stride,
            "dilation": max(slide.taps - 1, 1) * slide.dilation,
            "padding": max(slide.overhang),
        }
        for key, length in lengths.items():
            if length > most:
                cause = f"'{key}' spans {length:,} cells; the limit for {init.input} is {most:,}"
                raise init.error(key, cause, "Make it smaller.")
    height, width = (slide.cells + sum(slide.overhang) for slide in both)
    if (size := init.input.channels * height * width) > MOST_PADDED_VALUES:
        cause = f"the windows cover {size:,} values; the limit is {MOST_PADDED_VALUES:,}"
        raise init.error(size_key, cause, "Use smaller windows, or less padding.")
