"""What one cell means: a number, a name, or nothing."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import nan
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from nntcli.data.table.text import ENCODING_HINT

MISSING = frozenset(("", "na", "n/a", "#n/a", "nan", "null", "?"))

# Wider than what is read, so that $5, 5% and 5 kg are refused, not taken for categories.
_NUMERAL = re.compile(
    r"[-+\u2212(]?[$€£¥]?\s?-?[.,]?\d[\d.,'\u2019\s]*(e[-+]?\d+)?"
    r"(\s?[-%$€£¥)]|\s[a-z°µ/]{1,4})?|[-+]?inf(inity)?",
    re.IGNORECASE,
)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,'\u2019\s]\d{3})+(\.\d*)?")
_SWAP_MARKS = str.maketrans(",.", ".,")


class BadCell(Exception):
    """Its arguments are the cell's place in those given, the cause and a hint."""


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def is_numeral(cell: str) -> bool:
    return bool(_NUMERAL.fullmatch(cell.strip()))


def is_mostly_numerals(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells if not is_missing(cell)]
    return 2 * sum(map(is_numeral, filled)) >= len(filled)


def as_name(cell: str) -> str:
    return normalize("NFC", " ".join(cell.replace("\ufeff", "").split()))


def is_decoded(text: str) -> bool:
    return not re.search("[\udc80-\udcff]", text)


def finder(known: Sequence[str]) -> Callable[[str], list[int]]:
    """Finds the places of a name: as it is written, or else in any letter case."""
    exact: dict[str, list[int]] = {}
    folded: dict[str, list[int]] = {}
    for place, name in enumerate(known):
        exact.setdefault(name, []).append(place)
        folded.setdefault(name.casefold(), []).append(place)
    return lambda name: exact.get(name) or folded.get(name.casefold(), [])


def read_numbers(cells: Sequence[str], decimal: str, is_grouped: bool) -> NDArray[np.float64]:
    """NaN where a cell is missing. `is_grouped` allows marks between the thousands."""
    plain = [cell.translate(_SWAP_MARKS) for cell in cells] if decimal == "comma" else cells
    values = None
    if "_" not in "".join(cells):  # Python would read 1_2 as 12
        with suppress(ValueError):
            values = np.fromiter(map(float, plain), np.float64, len(cells))
    if values is None:
        numbers = [_number(cell, is_grouped) for cell in plain]
        if None in numbers:
            raise _not_a_number(cells, numbers.index(None), decimal)
        values = np.array(numbers, np.float64)
    if (is_huge := abs(values) > np.finfo(np.float32).max).any():
        place = int(is_huge.argmax())
        raise BadCell(place, f"'{cells[place][:40]}' is not a finite float32", "Fix the cell.")
    return values


def _number(cell: str, is_grouped: bool) -> float | None:
    try:
        return None if "_" in cell else float(cell)
    except ValueError:
        if is_missing(cell):
            return nan
    plain = cell.strip().replace("\u2212", "-")
    if is_grouped and _GROUPED.fullmatch(plain):
        plain = re.sub(r"[^-\d.]", "", plain)
    return None if plain == cell else _number(plain, False)


def _not_a_number(cells: Sequence[str], place: int, decimal: str) -> BadCell:
    cell = cells[place].strip()
    if not is_decoded(cell):
        return BadCell(place, "the cell is not UTF-8 text", ENCODING_HINT)
    if _GROUPED.fullmatch(cell) or _GROUPED.fullmatch(cell.translate(_SWAP_MARKS)):
        hint = "Say which mark the decimals follow: `decimal = point` or `decimal = comma`."
        return BadCell(place, f"'{cell[:40]}' may have a mark between its thousands", hint)
    hint = "Fix the cell, or list the column in 'categories' or 'ignore'."
    if is_numeral(cell):
        hint = (
            f"Write plain numbers with a decimal {decimal}, or list it in 'categories' or 'ignore'."
        )
    return BadCell(place, f"{cell[:40]!r} is not a number, in a column of numbers", hint)
