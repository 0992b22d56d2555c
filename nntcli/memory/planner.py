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
            yield (offsets := _first_fit(order))
            ranks = {b: n / 2 if offsets[b] + b.bytes > bound else n for n, b in enumerate(order)}
            order.sort(key=ranks.__getitem__)


def _first_fit(blocks: list[Block]) -> Offsets:
    """Each block in turn goes to the lowest gap among the earlier ones that it coexists with."""
    firsts, lasts, sizes = np.array([(b.first, b.last, b.bytes) for b in blocks], np.int64).T
    offsets = np.zeros(len(blocks), np.int64)
    for index, block in enumerate(blocks):
        rivals = np.flatnonzero((firsts[:index] <= block.last) & (lasts[:index] >= block.first))
        rivals = rivals[np.argsort(offsets[rivals], kind="stable")]
        floors = np.maximum.accumulate(np.append(0, offsets[rivals] + sizes[rivals]))
        fits = np.append(offsets[rivals] - floors[:-1] >= block.bytes, True)
        offsets[index] = floors[fits.argmax()]
    return dict(zip(blocks, offsets.tolist(), strict=True))


def arena_size(offsets: Offsets) -> int:
    return max(offset + block.bytes for block, offset in offsets.items())


def live_bytes(blocks: list[Block]) -> list[int]:
    """At each op."""
    changes = [0] * (max(block.last for block in blocks) + 2)
    for block in blocks:
        changes[block.first] += block.bytes
        changes[block.last + 1] -= block.bytes
    return list(accumulate(changes[:-1]))


def lower_bound(blocks: list[Block]) -> int:
    return max(live_bytes(blocks))
