"""Pieces of messages."""

from collections.abc import Iterable


def closest(name: str, valid: Iterable[str], likeness: float = 0.5) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(name[:100], list(valid), 1, likeness)), None)


def nearest(name: str, valid: Iterable[str]) -> str:
    """A hint for a misspelt name: the closest valid one, or else the list of them."""
    names = sorted(valid)
    if match := closest(name, names):
        return f"Did you mean '{match}'?"
    return f"Choose from: {listed(names, 30)}."


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.{unit != 'B':d}f} {unit}"
        size /= 1024
    return f"{size:,.2f} GiB"


def listed(names: Iterable[str], most: int, separator: str = ", ") -> str:
    every = list(names)
    return separator.join(every[:most]) + f" and {len(every) - most:,} more" * (len(every) > most)


def value_text(value: object) -> str:
    """A key's value, as a model file would have it."""
    if type(value) is tuple:
        return ",".join(map(value_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
