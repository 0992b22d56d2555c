"""About how long ops take on two cores. Only ratios are used: to choose, and to tell the user."""

from collections.abc import Iterable

from nntcli.ops.op import Op
from nntcli.ops.swap import SwapIn, SwapOut, bytes_of
from nntcli.ops.winograd import WinogradConvolve, WinogradGradient

CALL_SECONDS = 2e-6
# For each second. Files are taken to be in the page cache.
FLOPS, WINOGRAD_FLOPS = 450e9, 1000e9
BYTES, READ_BYTES, WRITTEN_BYTES = 100e9, 25e9, 11e9


def read_seconds(size: int) -> float:
    return 5 * CALL_SECONDS + size / READ_BYTES


def write_seconds(size: int) -> float:
    return 5 * CALL_SECONDS + size / WRITTEN_BYTES


def seconds(ops: Iterable[Op]) -> float:
    return sum(map(_seconds, ops))


def _seconds(op: Op) -> float:
    if isinstance(op, SwapIn | SwapOut):
        return (read_seconds if isinstance(op, SwapIn) else write_seconds)(op.size)
    speed = WINOGRAD_FLOPS if isinstance(op, WinogradConvolve | WinogradGradient) else FLOPS
    moved = sum(min(bytes_of(view.unrepeated), view.tensor.bytes) for view in op.views)
    return CALL_SECONDS + op.flops / speed + moved / BYTES
