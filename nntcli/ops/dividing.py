"""The arithmetic of cutting work into pieces."""

from itertools import accumulate

WIDEST_VECTOR = 16
TASK_FLOATS = 16384
"""Elements in a task of a streaming kernel: enough to outweigh claiming the task."""
CACHED_FLOATS = 2**19
"""An intermediate copy is made of as many samples at a time as fit in this, to stay cached."""


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def even_share(total: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal pieces, each about `most` or less, that cover `total`."""
    return round_up(ceil_div(total, ceil_div(total, most)), multiple)


def cut(total: int, size: int) -> list[range]:
    return [range(first, min(first + size, total)) for first in range(0, total, size)]


def cached_groups(batch: int, sample_floats: int) -> list[range]:
    return cut(batch, even_share(batch, max(CACHED_FLOATS // sample_floats, 1)))


def regions(*floats: int) -> list[int]:
    """Where pieces of a workspace of those sizes start, and where the last one ends."""
    return list(accumulate((round_up(size, WIDEST_VECTOR) for size in floats), initial=0))
