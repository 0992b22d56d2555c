"""The arithmetic of cutting work into pieces."""


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def even_share(total: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal pieces, each about `most` or less, that cover `total`."""
    return round_up(ceil_div(total, ceil_div(total, most)), multiple)


def cut(total: int, size: int) -> list[range]:
    """Consecutive ranges of that size which cover `total`. The last may be shorter."""
    return [range(first, min(first + size, total)) for first in range(0, total, size)]
