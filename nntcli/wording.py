"""Pieces of messages."""

import re
from collections.abc import Iterable

SHORTEST_ABBREVIATION = 4
MOST_CHOICES = 30


def closest(name: str, valid: Iterable[str], likeness: float = 0.5) -> str | None:
    """The valid name that this one misspells or abbreviates, if there is one.

    `likeness` is the least similarity, from 0 to 1, that a misspelling must have.
    """
    import difflib

    written = bare(name[:100])
    names = {bare(each): each for each in valid}
    for candidate in difflib.get_close_matches(written, list(names), 10, likeness):
        if written and _is_misspelling(written, candidate):
            return names[candidate]
    longer = [each for each in names if each.startswith(written)]
    if len(longer) == 1 and len(written) >= SHORTEST_ABBREVIATION:
        return names[longer[0]]
    return None


def bare(name: str) -> str:
    """Only the letters and digits, in lower case."""
    return "".join(filter(str.isalnum, name.casefold()))


def _is_misspelling(written: str, name: str) -> bool:
    numbers = [re.findall(r"\d+", each) for each in (written, name)]
    if all(numbers) and numbers[0] != numbers[1]:
        return False  # conv3d is not conv2d
    length = max(len(written), len(name))
    allowed = 0 if length < 3 else 1 if length < 8 else 2
    return _edit_distance(written, name) <= allowed


def _edit_distance(a: str, b: str) -> int:
    """How many letters must be added, removed, replaced or swapped with their neighbour."""
    table = [[i + j for j in range(len(b) + 1)] for i in range(len(a) + 1)]
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            replaced = table[i - 1][j - 1] + (a[i - 1] != b[j - 1])
            table[i][j] = min(replaced, table[i - 1][j] + 1, table[i][j - 1] + 1)
            if i > 1 and j > 1 and (a[i - 2], a[i - 1]) == (b[j - 1], b[j - 2]):
                table[i][j] = min(table[i][j], table[i - 2][j - 2] + 1)
    return table[-1][-1]


def nearest(name: str, valid: Iterable[str]) -> str:
    """A hint for an unknown name: the valid one that it misspells, or else the list of them."""
    names = sorted(valid)
    if match := closest(name, names):
        return f"Did you mean '{match}'?"
    return choices(names)


def choices(valid: Iterable[str]) -> str:
    names = sorted(set(valid))
    return f"Choose from: {listed(names, MOST_CHOICES)}." if names else ""


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.{unit != 'B':d}f} {unit}"
        size /= 1024
    return f"{size:,.2f} GiB"


def listed(names: Iterable[str], most: int, separator: str = ", ") -> str:
    every = list(names)
    shown = separator.join(every[:most])
    return f"{shown} and {len(every) - most:,} more" if len(every) > most else shown


def value_text(value: object) -> str:
    """A key's value, as a model file would have it."""
    if type(value) is tuple:
        return ",".join(map(value_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
