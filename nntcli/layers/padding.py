"""The `padding` key, and the windows that it leaves room for."""

from collections.abc import Sequence
from typing import Annotated

from nntcli.config.values import Kind, integer, items, require
from nntcli.ops.op import ceil_div
from nntcli.ops.window import Slide

Pairs = tuple[int, int]


def _padding(text: str) -> str | tuple[int, ...]:
    if text.lower() in ("valid", "same"):
        return text.lower()
    amounts = [integer(item, least=0) for item in items(text.strip("()"))]
    sides = tuple(amount for amount in amounts for _ in range(4 // len(amounts)))
    return require(sides, len(sides) == 4)


Padding = Annotated[
    str | tuple[int, ...],
    Kind("valid, same, or cells for all sides, for H,W, or for top,bottom,left,right", _padding),
]


def slides(
    image: Sequence[int], window: Pairs, stride: Pairs, padding: Padding, dilation: Pairs = (1, 1)
) -> tuple[Slide, Slide]:
    """Down and across the last two axes of `image`. If no window fits, `windows` is below 1."""

    def along(axis: int) -> Slide:
        cells, step = image[axis - 2], stride[axis]
        reach = (window[axis] - 1) * dilation[axis] + 1
        if isinstance(padding, tuple):
            before, total = padding[2 * axis], sum(padding[2 * axis : 2 * axis + 2])
        else:
            total = max((ceil_div(cells, step) - 1) * step + reach - cells, 0) * (padding == "same")
            before = total // 2
        windows = (cells + total - reach) // step + 1
        return Slide(cells, windows, window[axis], step, dilation[axis], before)

    return along(0), along(1)
