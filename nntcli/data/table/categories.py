"""From the spellings in a column of text to its categories."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from nntcli.data.classes import in_order
from nntcli.data.preparation import Feature
from nntcli.data.table.cells import finder, folded, is_numeral
from nntcli.data.table.parsing import Parsed
from nntcli.data.table.source import Source

UNKNOWN = -1
LEAST_SHARE_OF_NA = 0.1

_CODE = re.compile("[A-Z]{2,5}")
_ANSWERS = {"yes", "no", "y", "n", "true", "false", "t", "f", "male", "female", "m"}


def spellings_by_category(counts: Mapping[str, int], source: Source) -> dict[str, list[str]]:
    """In their order. A category goes by its commonest spelling."""
    groups: dict[str, list[str]] = {}
    for spelling in sorted(in_order(counts), key=lambda spelling: -counts[spelling]):
        key = spelling if source.keys.case_sensitive else folded(spelling)
        groups.setdefault(key, []).append(spelling)
    named = {group[0]: group for group in groups.values()}
    has_na = _is_na_a_name(counts, source)
    return {name: named[name] for name in in_order(named) if has_na or folded(name) != "na"}


def _is_na_a_name(counts: Mapping[str, int], source: Source) -> bool:
    """NA is North America or Namibia in some columns, and a missing value in others."""
    if source.keys.na:
        return source.keys.na == "name"
    others = [spelling for spelling in counts if folded(spelling) != "na"]
    if len(others) == len(counts) or all(is_numeral(s) or folded(s) in _ANSWERS for s in others):
        return False
    if "Na" in counts or 2 * sum(bool(_CODE.fullmatch(other)) for other in others) >= len(others):
        return True
    share = 1 - sum(counts[other] for other in others) / sum(counts.values())
    return share >= LEAST_SHARE_OF_NA and not source.layout.has_na_for_numbers


class Translator:
    """Gives parsed rows as some features, each category as the number that the model knows."""

    def __init__(self, parsed: Parsed, features: Sequence[Feature]) -> None:
        self.slots = np.array([parsed.slots[feature.name] for feature in features], np.intp)
        self._is_text = np.array([feature.name in parsed.spellings for feature in features], bool)
        tables = [
            _renumbering(list(parsed.spellings[feature.name]), feature.categories)
            for feature in features
            if feature.name in parsed.spellings
        ]
        # One table serves all the columns, so that a wide row takes one look-up.
        self._table = np.array([np.nan, *(number for table in tables for number in table)])
        self._starts = np.cumsum([1, *map(len, tables)])[:-1]

    def __call__(self, chunk: NDArray[np.float64]) -> NDArray[np.float64]:
        """NaN where a value is missing, and UNKNOWN for a category that its feature lacks."""
        values = chunk[:, self.slots]
        places = np.nan_to_num(values[:, self._is_text] + self._starts, nan=0)
        values[:, self._is_text] = self._table[places.astype(np.intp)]
        return values

    def unknown(self, values: NDArray[np.float64]) -> NDArray[np.bool_]:
        is_unknown: NDArray[np.bool_] = self._is_text & (values == UNKNOWN)
        return is_unknown


def _renumbering(spellings: Sequence[str], categories: Sequence[str]) -> list[float]:
    """And last, the number of any spelling that a survey did not keep."""
    find, numbers = finder(categories), list[float]()
    for spelling in spellings:
        if len(places := find(spelling)) == 1:
            numbers.append(places[0])
        else:
            numbers.append(np.nan if folded(spelling) == "na" else UNKNOWN)
    return [*numbers, UNKNOWN]
