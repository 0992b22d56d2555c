"""What one cell means: a number, a name, or nothing."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf, nan
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from nntcli.data.typed_json import LARGEST_FLOAT32

ENCODING_HINT = "Save it as UTF-8, or name its encoding, as in `encoding = cp1252`."
MISSING = frozenset(("", "na", "n/a", "#n/a", "nan", "null", "?"))
DOUBTFUL = frozenset(("na", "<na>", "\\n", "#value!", "#div/0!", "#ref!", "#name?", "#num!"))
"""These are missing too, unless a model knows one as a category."""
MOST_GROUPS = 20  # different cells in a column whose bounds may name groups

# Wider than what is read, so that $5, 5% and 5 kg are refused, not taken for categories.
_NUMERAL = re.compile(
    r"([<>≤≥~]=?\s?)?[-+\u2212(]?[$€£¥]?\s?-?[.,]?\d[\d.,'\u2019\s]*(e[-+]?\d+)?"
    r"(\s?[-+%$€£¥)]|\s[a-z°µ/]{1,4})?|[-+]?inf(inity)?",
    re.IGNORECASE,
)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,'\u2019\s]\d{3})+(\.\d*)?")
_BOUND = re.compile(r"[<>≤≥~]=?\s*([-+\d.].*)|(.*\d)\s?\+")  # as in <1.0 and 3+
_NEGATIVE = re.compile(r"\(([\d.,]+)\)|([\d.,]+)-")  # as accountants write it
_IDLE_ENDING = re.compile(r"(.*\w)\.")
_WHOLE = re.compile(r"[-+]?[0-9]{1,15}(\.0*)?|[-+]?[0-9]\.[0-9]+e[-+][0-9]{2}")
_AMOUNT = re.compile(
    r"[-+(]?[$€£¥]?\s?-?(?=\.?\d)[\d,]*+(\.\d+)?\s?([%$€£¥]|[a-z°µ/]{1,4})?\)?", re.IGNORECASE
)
_USUAL_GAPS = {"": "nan", "NA": "nan", "?": "nan"}
_SWAP_MARKS = str.maketrans(",.", ".,")


def is_missing(cell: str) -> bool:
    plain = cell.strip().lower()
    return plain in MISSING or plain in DOUBTFUL


def is_numeral(cell: str) -> bool:
    return bool(_NUMERAL.fullmatch(cell.strip()))


def is_amount(cell: str) -> bool:
    """A number with a unit, such as $5 or 5 kg; unlike a telephone number or a version."""
    return is_numeral(cell) and bool(_AMOUNT.fullmatch(cell.strip()))


def holds_numbers(cells: Sequence[str]) -> bool:
    """Whether a column mostly does. Among few values, bounds such as <30 may name groups."""
    filled = [cell for cell in cells if not is_missing(cell)]
    numerals = [cell for cell in filled if is_numeral(cell)]
    if len(distinct := set(numerals)) <= MOST_GROUPS and any(map(_BOUND.fullmatch, distinct)):
        if len({_number(cell, False) for cell in distinct}) < len(set(map(folded, distinct))):
            return False  # as numbers, <5, 5 and >5 would be the same
        numerals = [cell for cell in numerals if not _BOUND.fullmatch(cell)]
    return 2 * len(numerals) >= len(filled)


def as_name(cell: str) -> str:
    return normalize("NFC", " ".join(cell.replace("\ufeff", "").split()))


def folded(name: str) -> str:
    """The same for names that differ only in letter case, Unicode width or a final full stop.

    So it is for the ways to write a whole number, such as 7, 07 and 7.0.
    """
    plain = normalize("NFKC", name).casefold()
    if _WHOLE.fullmatch(plain) and (number := float(plain)).is_integer():
        return str(int(number))
    ending = _IDLE_ENDING.fullmatch(plain)
    return ending[1] if ending else plain


def is_decoded(text: str) -> bool:
    return not re.search("[\udc80-\udcff]", text)


def finder(known: Sequence[str]) -> Callable[[str], list[int]]:
    """Finds the places of a name: as it is written, or else `folded`."""
    exact: dict[str, list[int]] = {}
    alike: dict[str, list[int]] = {}
    for place, name in enumerate(known):
        exact.setdefault(name, []).append(place)
        alike.setdefault(folded(name), []).append(place)
    return lambda name: exact.get(name) or alike.get(folded(name), [])


def read_numbers(cells: Sequence[str], decimal: str, is_grouped: bool) -> NDArray[np.float64]:
    """NaN where a cell is missing, and infinity where it is no number that float32 can hold.

    `is_grouped` allows marks between the thousands.
    """
    plain = [cell.translate(_SWAP_MARKS) for cell in cells] if decimal == "comma" else cells
    values = None
    if "_" not in "".join(cells):  # Python would read 1_2 as 12
        with suppress(ValueError):
            numbers = map(float, map(_USUAL_GAPS.get, plain, plain))
            values = np.fromiter(numbers, np.float64, len(cells))
    if values is None:
        values = np.array([_number(cell, is_grouped) for cell in plain], np.float64)
    values[abs(values) > LARGEST_FLOAT32] = inf
    return values


def _number(cell: str, is_grouped: bool) -> float:
    try:
        return inf if "_" in cell else float(cell)
    except ValueError:
        if is_missing(cell):
            return nan
    plain = normalize("NFKC", cell).strip().replace("\u2212", "-")
    if bound := _BOUND.fullmatch(plain):
        plain = bound[1] or bound[2]
    if negative := _NEGATIVE.fullmatch(plain):
        plain = f"-{negative[1] or negative[2]}"
    if is_grouped and _GROUPED.fullmatch(plain):
        plain = re.sub(r"[^-\d.]", "", plain)
    return inf if plain == cell else _number(plain, False)


def may_be_grouped(cell: str) -> bool:
    """Whether it is a number if a mark in it stands between thousands, as in 1,234."""
    cell = cell.strip().strip("()-")
    return bool(_GROUPED.fullmatch(cell) or _GROUPED.fullmatch(cell.translate(_SWAP_MARKS)))


def why_no_number(cell: str, decimal: str) -> tuple[str, str]:
    """The cause, and a hint."""
    cell = cell.strip()
    if not is_decoded(cell):
        return "the cell is not UTF-8 text", ENCODING_HINT
    if may_be_grouped(cell):
        hint = "Say which mark the decimals follow: `decimal = point` or `decimal = comma`."
        return f"'{cell[:40]}' may have a mark between its thousands", hint
    hint = (
        "Fix the cell, set `bad_numbers = missing`, or list the column in 'categories' or 'ignore'."
    )
    with suppress(ValueError):
        if abs(float(cell)) > LARGEST_FLOAT32:
            return f"'{cell[:40]}' is not a finite float32", hint
    if is_numeral(cell):
        hint = (
            f"Write plain numbers with a decimal {decimal}, or list it in 'categories' or 'ignore'."
        )
    return f"{cell[:40]!r} is not a number, in a column of numbers", hint
