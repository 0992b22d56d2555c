"""Interprets single cells: as a number, as a category's name, or as a missing value."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf, nan
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from nntcli.data.typed_json import LARGEST_FLOAT32
from nntcli.errors import KeyHint

ENCODING_HINT = KeyHint("Save it as UTF-8, or name its encoding, as in {}.", ("encoding", "cp1252"))
MISSING = frozenset(("", "na", "n/a", "#n/a", "nan", "null", "?"))
MAYBE_MISSING = frozenset(("na", "<na>", "\\n", "#value!", "#div/0!", "#ref!", "#name?", "#num!"))
"""These mean a missing value too, unless the model has a category of that name."""
MAX_NUMERIC_CATEGORIES = 20
"""A column that mixes numbers with words or bounds may be categorical up to this many values."""

# This matches more than we can parse, so that $5, 5% and 5 kg are refused, not made categories.
_NUMERAL = re.compile(
    r"([<>≤≥~]=?\s?)?[-+\u2212(]?[$€£¥]?\s?-?[.,]?\d[\d.,'\u2019\s]*(e[-+]?\d+)?"
    r"(\s?[-+%$€£¥)]|\s[a-z°µ/]{1,4})?|[-+]?inf(inity)?",
    re.IGNORECASE,
)
_WITH_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([,'\u2019\s]\d{3})+(\.\d*)?")
_BOUND = re.compile(r"[<>≤≥~]=?\s*([-+\d.].*)|(.*\d)\s?\+")  # as in <1.0 and 3+
_NEGATIVE = re.compile(r"\(([\d.,]+)\)|([\d.,]+)-")  # as accountants write it
_TRAILING_DOT = re.compile(r"(.*\w)\.")
_WHOLE = re.compile(r"[-+]?[0-9]{1,15}(\.0*)?|[-+]?[0-9]\.[0-9]+e[-+][0-9]{2}")
_AMOUNT = re.compile(
    r"[-+(]?[$€£¥]?\s?-?(?=\.?\d)[\d,]*+(\.\d+)?\s?([%$€£¥]|[a-z°µ/]{1,4})?\)?", re.IGNORECASE
)
_COMMON_MISSING = {"": "nan", "NA": "nan", "?": "nan"}
_SWAP_MARKS = str.maketrans(",.", ".,")


def is_missing(cell: str) -> bool:
    plain = cell.strip().lower()
    return plain in MISSING or plain in MAYBE_MISSING


def is_numeral(cell: str) -> bool:
    """Whether the cell looks like a number in any notation, even one that we cannot parse."""
    return bool(_NUMERAL.fullmatch(cell.strip()))


def is_amount(cell: str) -> bool:
    """Whether the cell is an amount such as $5 or 5 kg, and not a phone or version number."""
    return is_numeral(cell) and bool(_AMOUNT.fullmatch(cell.strip()))


def holds_numbers(cells: Sequence[str]) -> bool:
    """Whether at least half of a column's cells that are not missing are numbers.

    In a column with few distinct values, bounds such as <30 count as names of categories.
    """
    filled = [cell for cell in cells if not is_missing(cell)]
    numerals = [cell for cell in filled if is_numeral(cell)]
    if len(distinct := set(numerals)) <= MAX_NUMERIC_CATEGORIES and any(
        map(_BOUND.fullmatch, distinct)
    ):
        if len({_number(cell, False) for cell in distinct}) < len(set(map(folded, distinct))):
            return False  # as numbers, <5, 5 and >5 would be the same
        numerals = [cell for cell in numerals if not _BOUND.fullmatch(cell)]
    return 2 * len(numerals) >= len(filled)


def as_name(cell: str) -> str:
    """Normalizes a cell's whitespace and Unicode form, for use as a name."""
    return normalize("NFC", " ".join(cell.replace("\ufeff", "").split()))


def folded(name: str) -> str:
    """Returns a key that is equal for different spellings of the same name.

    It ignores letter case, Unicode width and a final full stop, and makes 7, 07 and 7.0 equal.
    """
    plain = normalize("NFKC", name).casefold()
    if _WHOLE.fullmatch(plain) and (number := float(plain)).is_integer():
        return str(int(number))
    ending = _TRAILING_DOT.fullmatch(plain)
    return ending[1] if ending else plain


def is_decoded(text: str) -> bool:
    """Whether the text is free of the surrogates that stand for undecodable bytes."""
    return not re.search("[\udc80-\udcff]", text)


def finder(known: Sequence[str]) -> Callable[[str], list[int]]:
    """Returns a function that finds a name's indices in `known`: exactly, or else `folded`."""
    exact: dict[str, list[int]] = {}
    alike: dict[str, list[int]] = {}
    for place, name in enumerate(known):
        exact.setdefault(name, []).append(place)
        alike.setdefault(folded(name), []).append(place)
    return lambda name: exact.get(name) or alike.get(folded(name), [])


def read_numbers(cells: Sequence[str], decimal: str, is_grouped: bool) -> NDArray[np.float64]:
    """Parses cells. A missing one gives NaN, and an invalid or too large one infinity.

    `is_grouped` allows thousands separators.
    """
    plain = [cell.translate(_SWAP_MARKS) for cell in cells] if decimal == "comma" else cells
    values = None
    if "_" not in "".join(cells):  # Python would read 1_2 as 12
        with suppress(ValueError):
            numbers = map(float, map(_COMMON_MISSING.get, plain, plain))
            values = np.fromiter(numbers, np.float64, len(cells))
    if values is None:
        values = np.array([_number(cell, is_grouped) for cell in plain], np.float64)
    values[abs(values) > LARGEST_FLOAT32] = inf
    return values


def _number(cell: str, is_grouped: bool) -> float:
    """The slow path of `read_numbers`: it also reads <1.0, 3+, (5), 5- and Unicode digits."""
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
    if is_grouped and _WITH_THOUSANDS.fullmatch(plain):
        plain = re.sub(r"[^-\d.]", "", plain)
    return inf if plain == cell else _number(plain, False)


def may_be_grouped(cell: str) -> bool:
    """Whether the cell could be a number with a thousands separator, as in 1,234."""
    cell = cell.strip().strip("()-")
    return bool(
        _WITH_THOUSANDS.fullmatch(cell) or _WITH_THOUSANDS.fullmatch(cell.translate(_SWAP_MARKS))
    )


def why_no_number(cell: str, decimal: str) -> tuple[str, KeyHint]:
    """Returns the cause and the hint for an invalid cell in a column of numbers."""
    cell = cell.strip()
    if not is_decoded(cell):
        return "the cell is not UTF-8 text", ENCODING_HINT
    if may_be_grouped(cell):
        marks = ("decimal", "point"), ("decimal", "comma")
        hint = KeyHint("Name the decimal separator with {} or {}.", *marks)
        return f"'{cell[:40]}' may have a separator between its thousands", hint
    hint = KeyHint(
        "Fix the cell, use {}, or list the column in {} or {}.",
        ("bad_numbers", "missing"),
        "categories",
        "ignore",
    )
    with suppress(ValueError):
        if abs(float(cell)) > LARGEST_FLOAT32:
            return f"'{cell[:40]}' is not a finite float32", hint
    if is_numeral(cell):
        template = f"Write plain numbers with a decimal {decimal}, or list it in {{}} or {{}}."
        hint = KeyHint(template, "categories", "ignore")
    return f"{cell[:40]!r} is not a number, in a column of numbers", hint
