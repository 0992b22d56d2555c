"""Helpers that build parts of messages: spelling suggestions, lists, sizes and values."""

import re
from collections.abc import Iterable

MIN_SIMILARITY = 0.5  # from 0 to 1
MIN_ABBREVIATION_LENGTH = 4
MAX_LISTED_CHOICES = 30


def closest(name: str, valid: Iterable[str]) -> str | None:
    """Returns the valid name that `name` misspells or abbreviates, or None."""
    import difflib

    written = letters_and_digits(name[:100])
    names = {letters_and_digits(each): each for each in valid}
    for candidate in difflib.get_close_matches(written, list(names), n=10, cutoff=MIN_SIMILARITY):
        if written and _is_misspelling(written, candidate):
            return names[candidate]
    longer = [each for each in names if each.startswith(written)]
    if len(longer) == 1 and len(written) >= MIN_ABBREVIATION_LENGTH:
        return names[longer[0]]
    return None


def letters_and_digits(name: str) -> str:
    """Returns the name in lower case, without underscores, spaces or punctuation."""
    return "".join(filter(str.isalnum, name.casefold()))


def _is_misspelling(written: str, name: str) -> bool:
    numbers = [re.findall(r"\d+", each) for each in (written, name)]
    if all(numbers) and numbers[0] != numbers[1]:
        return False  # conv3d is not conv2d
    length = max(len(written), len(name))
    if length < 3:
        return written == name
    return _edit_distance(written, name) <= (1 if length < 8 else 2)


def _edit_distance(a: str, b: str) -> int:
    """The Damerau-Levenshtein distance: insertions, deletions, replacements and adjacent swaps."""
    table = [[i + j for j in range(len(b) + 1)] for i in range(len(a) + 1)]
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            replaced = table[i - 1][j - 1] + (a[i - 1] != b[j - 1])
            table[i][j] = min(replaced, table[i - 1][j] + 1, table[i][j - 1] + 1)
            if i > 1 and j > 1 and (a[i - 2], a[i - 1]) == (b[j - 1], b[j - 2]):
                table[i][j] = min(table[i][j], table[i - 2][j - 2] + 1)
    return table[-1][-1]


def nearest(name: str, valid: Iterable[str]) -> str:
    """Returns a hint for an unknown name: the valid name that it resembles, or a list of all."""
    names = sorted(valid)
    if match := closest(name, names):
        return f"Did you mean '{match}'?"
    return choices(names)


def choices(valid: Iterable[str]) -> str:
    """Returns a hint that lists the valid names, or "" if there are none."""
    names = sorted(set(valid))
    return f"Choose from: {listed(names, MAX_LISTED_CHOICES)}." if names else ""


def size_text(size: float) -> str:
    """Formats a number of bytes, as in "512 B" or "1.5 MiB"."""
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            decimals = 0 if unit == "B" else 1
            return f"{size:.{decimals}f} {unit}"
        size /= 1024
    return f"{size:,.2f} GiB"


def listed(names: Iterable[str], limit: int = 5, separator: str = ", ") -> str:
    """Joins the first `limit` names and counts the rest, as in "a, b and 3 more"."""
    all_names = list(names)
    shown = separator.join(all_names[:limit])
    if len(all_names) <= limit:
        return shown
    return f"{shown} and {len(all_names) - limit:,} more"


def value_text(value: object) -> str:
    """Formats a key's value as it is written in a model file."""
    if type(value) is tuple:
        return ",".join(map(value_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
