"""Finishes sums in one pass where the epilogue is at most an addition and a relu.

Most are. The interpreter takes a pass for each step, which shows beside a quick product.
"""

from typing import NamedTuple

from nntcli.kernels.access import bfloat16_at, floats_at, load, store
from nntcli.kernels.language import Floats, helper
from nntcli.kernels.matmul.task import Scratch, Strip
from nntcli.kernels.target import LANES
from nntcli.kernels.vector import maximum


class Shortcut(NamedTuple):
    """out = maximum(floor, sums + addend). Both are addresses, which are 0 if they are absent."""

    out: int
    addend: int  # it has the type and the strides of `out`
    floor: float
    is_bfloat16: bool  # otherwise they are float32


@helper
def take_shortcut(
    shortcut: Shortcut, strip: Strip, columns: int, scratch: Scratch, is_scaled: bool
) -> None:
    out, addend, floor, is_bfloat16 = shortcut
    rest = floor, strip, columns, scratch, is_scaled
    if is_bfloat16:
        store_strip(bfloat16_at(out), bfloat16_at(addend), *rest)
    else:
        store_strip(floats_at(out), floats_at(addend), *rest)


@helper
def store_strip(
    out: Floats,
    addend: Floats,
    floor: float,
    strip: Strip,
    columns: int,
    scratch: Scratch,
    is_scaled: bool,
) -> None:
    for row in range(strip.rows):
        sums, start = strip.sums.start + row * strip.sums.pitch, strip.corner + strip.offsets[row]
        for j in range(0, columns, LANES):
            values = load(sums + j, LANES)
            if is_scaled:
                values = values * load(scratch.scale + j, LANES) + load(scratch.shift + j, LANES)
            if addend:
                values += load(addend + (start + j), columns - j)
            store(out + (start + j), maximum(floor, values), columns - j)
