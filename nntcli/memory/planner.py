"""Strategies that give each block an offset in the arena."""

from collections.abc import Iterator
from itertools import accumulate, islice

import numpy as np

from nntcli.memory.blocks import Block

Offsets = dict[Block, int]

TIGHT_ENOUGH = 1.005
ROUNDS = 6
PLACEMENTS = 8000  # of single blocks, over all attempts; each takes some microseconds


def place_apart(blocks: list[Block]) -> Offsets:
    """No reuse at all: the baseline that other plans must agree with."""
    return dict(zip(blocks, accumulate((block.bytes for block in blocks), initial=0), strict=False))


def place_tightly(blocks: list[Block]) -> Offsets:
    """The smallest result of several orders; no one order wins on every graph."""
    bound = lower_bound(blocks)
    best = place_apart(blocks)
    for offsets in islice(_attempts(blocks, bound), max(PLACEMENTS // len(blocks), 2)):
        best = min(best, offsets, key=arena_size)
        if arena_size(best) <= bound * TIGHT_ENOUGH:
            break
    return best


def _attempts(blocks: list[Block], bound: int) -> Iterator[Offsets]:
    """In each round, the blocks that stuck out above the bound are placed earlier than before."""
    orders = [
        sorted(blocks, key=lambda block: (-block.bytes, block.first)),
        sorted(blocks, key=lambda block: (block.first - block.last, -block.bytes)),
        sorted(blocks, key=lambda block: (-block.last, block.first)),
        sorted(blocks, key=lambda block: -block.bytes * (1 + block.last - block.first)),
    ]
    for _ in range(ROUNDS):
        for order in orders:
            offsets = _first_fit(order)
            yield offsets
            ranks = {
                block: rank / 2 if offsets[block] + block.bytes > bound else rank
                for rank, block in enumerate(order)
            }
            order.sort(key=ranks.__getitem__)


def _first_fit(blocks: list[Block]) -> Offsets:
    """Each block in turn goes to the lowest gap between earlier blocks that are alive with it."""
    # Two empty blocks that are always alive come first: the arena's floor and its ceiling.
    firsts = np.array([0, 0, *(block.first for block in blocks)], np.int32)
    lasts = np.array([np.iinfo(np.int32).max] * 2 + [block.last for block in blocks], np.int32)
    starts, ends = np.zeros((2, len(firsts)), np.int64)
    starts[1] = ends[1] = np.iinfo(np.int64).max
    for index, block in enumerate(blocks, 2):
        coexists = (firsts[:index] <= block.last) & (lasts[:index] >= block.first)
        # Between the nth lowest end and the (n + 1)th lowest start, every block that has begun has
        # also ended. So if that start is the higher, the memory between the two is free.
        ceilings, floors = starts[:index][coexists], ends[:index][coexists]
        ceilings.sort()
        floors.sort()
        fits = ceilings[1:] - floors[:-1] >= block.bytes
        starts[index] = start = floors[fits.argmax()]
        ends[index] = start + block.bytes
    return dict(zip(blocks, starts[2:].tolist(), strict=True))


def arena_size(offsets: Offsets) -> int:
    return max(offset + block.bytes for block, offset in offsets.items())


def live_bytes(blocks: list[Block], op_count: int = 0) -> list[int]:
    """The bytes that are in use at each op, of which the last may use no block."""
    changes = [0] * (max(op_count, *(block.last + 1 for block in blocks)) + 1)
    for block in blocks:
        changes[block.first] += block.bytes
        changes[block.last + 1] -= block.bytes
    return list(accumulate(changes[:-1]))


def lower_bound(blocks: list[Block]) -> int:
    return max(live_bytes(blocks))
