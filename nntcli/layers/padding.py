"""The `padding` key, and the windows that it leaves room for."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

from nntcli.config.values import Kind, integer, items, require
from nntcli.ops.dividing import ceil_div
from nntcli.ops.window import Slide

Pairs = tuple[int, int]


def _padding(text: str, words: tuple[str, ...], sides: int) -> str | tuple[int, ...]:
    if text.lower() in words:
        return text.lower()
    amounts = [integer(item, least=0) for item in items(text.strip("()"))]
    each = tuple(amount for amount in amounts for _ in range(sides // len(amounts)))
    return require((0, 0, *each)[-4:], len(each) == sides)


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
        else:
            cells, windows = size, (size + total - reach) // step + 1
        return Slide(cells, windows, window[axis], step, dilation[axis], before)

    return along(0), along(1)
