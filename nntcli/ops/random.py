"""Ops that draw random numbers.

A number is a hash of `clock` (the seed, then a counter such as the iteration), the op's `stream`
and the element's index. There is no generator state to save or to share between threads.
"""

from zlib import crc32

from nntcli.ops.op import FlatOp, Input, Op, Output


def stream_of(name: str) -> int:
    """Streams go by name, so adding a layer does not change what the others draw."""
    return crc32(name.encode())


class RandomFill(FlatOp, kernel="random_fill"):
    """Normal with deviation `spread`, or uniform within it."""

    out: Output
    clock: Input
    stream: int
    spread: float
    normal: bool


class Drop(FlatOp, kernel="drop"):
    """Its own derivative: the same clock and stream give the same mask, so none is stored."""

    y: Output
    x: Input
    clock: Input
    stream: int
    rate: float

    may_overwrite = ("x",)


class Shuffle(Op, kernel="shuffle"):
    """A permutation of 0 .. count - 1."""

    order: Output
    clock: Input
    stream: int
    count: int
