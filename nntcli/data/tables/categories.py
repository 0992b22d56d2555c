"""Groups the spellings in a text column into categories, and numbers them as the model does."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from nntcli.data.classes import in_order
from nntcli.data.preparation import Feature, Part
from nntcli.data.sampling import sample_columns
from nntcli.data.stored import Rows
from nntcli.data.tables.cells import finder, folded, is_missing, is_numeral
from nntcli.data.tables.dates import date_part
from nntcli.data.tables.parsing import Parsed
from nntcli.data.tables.source import Source

UNKNOWN = -1  # the number of a category that the model was not trained on
EMPTY = "(empty)"  # the category of blank cells: in a flag column, or with `missing = mark`
OTHER = "(other)"  # the category of rare and unknown names, in a column of `indices`
MIN_SHARE_OF_NA = 0.1

_CODE = re.compile("[A-Z]{2,5}")
_ANSWERS = {"yes", "no", "y", "n", "true", "false", "t", "f", "male", "female", "m"}


def spellings_by_category(
    parsed: Parsed, column: str, source: Source, is_label: bool
) -> dict[str, list[str]]:
    """Returns each category's spellings, with the categories in the model's order.

    A category is named by its most frequent spelling.
    """
    counts = parsed.spellings[column]
    groups: dict[str, list[str]] = {}
    has_na = _is_na_a_category(counts, source, is_label)
    for spelling in sorted(in_order(counts), key=lambda spelling: -counts[spelling]):
        if not is_missing(spelling) or (has_na and folded(spelling) == "na"):
            key = spelling if source.keys.case_sensitive else folded(spelling)
            groups.setdefault(key, []).append(spelling)
    named = {group[0]: group for group in groups.values()}
    if len(named) == 1 and parsed.empty.get(column) and not is_label:
        named[EMPTY] = []  # a flag, which is either set or left blank
    return {name: named[name] for name in in_order(named)}


def _is_na_a_category(counts: Mapping[str, int], source: Source, is_label: bool) -> bool:
    """Guesses whether NA is a name, like North America or Namibia, or a missing value."""
    if source.keys.na and not (source.keys.na == "inputs" and is_label):
        return source.keys.na != "missing"
    others = [spelling for spelling in counts if folded(spelling) != "na"]
    if len(others) == len(counts) or all(is_numeral(s) or folded(s) in _ANSWERS for s in others):
        return False
    codes = [other for other in others if _CODE.fullmatch(other)]
    if "Na" in counts or 2 * len(codes) >= len(others):
        return True
    share = 1 - sum(counts[other] for other in others) / sum(counts.values())
    return share >= MIN_SHARE_OF_NA and not source.layout.has_na_for_numbers


class Translator:
    """Computes features from parsed rows: categories' numbers, parts of dates, and markers."""

    def __init__(self, parsed: Parsed, features: Sequence[Feature]) -> None:
        self.slots = np.array([parsed.slots[feature.name] for feature in features], np.intp)
        self._is_text = np.array([feature.name in parsed.spellings for feature in features], bool)
        tables = [
            renumbering(list(parsed.spellings[feature.name]), feature.categories)
            for feature in features
            if feature.name in parsed.spellings
        ]
        # One table serves all the columns, so that a wide row takes one look-up.
        self._table = np.array([number for table in tables for number in table])
        self._starts = np.cumsum([0, *map(len, tables)])[:-1]
        self._places_of_parts: dict[Part, list[int]] = {}
        for place, feature in enumerate(features):
            if feature.part:
                self._places_of_parts.setdefault(feature.part, []).append(place)

    def __call__(self, chunk: NDArray[np.float64]) -> NDArray[np.float64]:
        """Returns [rows, features], with NaN for a missing value and UNKNOWN for a new category."""
        values = chunk[:, self.slots]
        places = np.nan_to_num(values[:, self._is_text] + 1, nan=0) + self._starts
        values[:, self._is_text] = self._table[places.astype(np.intp)]
        for part, columns in self._places_of_parts.items():
            whole = values[:, columns]
            values[:, columns] = np.isnan(whole) if part == "missing" else date_part(whole, part)
        return values

    def unknown(self, values: NDArray[np.float64]) -> NDArray[np.bool_]:
        is_unknown: NDArray[np.bool_] = self._is_text & (values == UNKNOWN)
        return is_unknown


def sampled_columns(
    parsed: Parsed, features: Sequence[Feature], rows: Rows
) -> Iterator[NDArray[np.float64]]:
    """Yields each feature's values in those rows, or in an even sample if they are many."""
    return sample_columns(parsed.values, rows, Translator(parsed, features))


def renumbering(spellings: Sequence[str], categories: Sequence[str]) -> list[float]:
    """Returns a look-up table from a spelling's number plus 1 to its category's number.

    The first entry is for an empty cell, and the last for the spellings that a survey did not keep.
    """
    find = finder(categories)
    empty = categories.index(EMPTY) if EMPTY in categories else np.nan
    unknown = len(categories) - 1 if categories and categories[-1] == OTHER else UNKNOWN
    numbers: list[float] = [empty]
    for spelling in spellings:
        if len(places := find(spelling)) == 1:
            numbers.append(places[0])
        else:
            numbers.append(empty if is_missing(spelling) else unknown)
    return [*numbers, UNKNOWN]
