"""Derives a model's inputs from a table's columns: markers, parts of dates, and indices."""

from collections.abc import Iterable
from dataclasses import replace

from nntcli.data.preparation import Feature
from nntcli.data.tables.categories import EMPTY, OTHER, renumbering
from nntcli.data.tables.cells import is_missing
from nntcli.data.tables.dates import WEEKDAYS
from nntcli.data.tables.missing_values import count_missing
from nntcli.data.tables.parsing import Parsed

MIN_ROWS_OF_INDEX = 3
"""A rarer category shares the index of unknown ones, which is thereby trained."""


def derive(parsed: Parsed, column: Feature, marks_gaps: bool, is_index: bool) -> list[Feature]:
    """Returns the inputs that one column gives. The whole file decides, as for its categories."""
    is_marked = marks_gaps and count_missing(parsed, column) > 0
    if column.categories:
        names = list(frequent_categories(parsed, column)) if is_index else column.categories
        if is_marked:
            names = [*names, EMPTY]
        if is_index:
            names = [*(name for name in names if name != OTHER), OTHER]
        return [replace(column, categories=list(dict.fromkeys(names)), is_index=is_index)]
    features = [column]
    if dates := parsed.dates.get(column.name):
        column = replace(column, date_order=dates.order)
        parts = dates.varying_parts
        if "day" not in parts:  # the dates name months or years, so their weekdays mean nothing
            parts = [part for part in parts if part != "weekday"]
        features = [
            replace(column, part=part, categories=WEEKDAYS if part == "weekday" else [])
            for part in parts
        ]
    return [*features, replace(column, part="missing")] if is_marked else features


def count_categories(parsed: Parsed, column: Feature) -> dict[str, int]:
    """Returns the number of rows of each category."""
    counts = dict.fromkeys(column.categories, 0)
    spellings = parsed.spellings[column.name]
    _, *numbers, _ = renumbering(list(spellings), column.categories)
    for number, rows in zip(numbers, spellings.values(), strict=True):
        if number >= 0:
            counts[column.categories[int(number)]] += rows
    return counts


def frequent_categories(parsed: Parsed, column: Feature) -> dict[str, int]:
    """Returns the categories that get an index of their own, with their numbers of rows.

    One such as NA always does, since its cells would otherwise be missing values.
    """
    return {
        name: rows
        for name, rows in count_categories(parsed, column).items()
        if rows >= MIN_ROWS_OF_INDEX or name == EMPTY or is_missing(name)
    }


def arranged(features: Iterable[Feature], is_grouped: bool) -> list[Feature]:
    """Puts indices last. With `is_grouped`, numbers also go before the values that are 0 or 1."""
    return sorted(features, key=lambda each: (each.is_index, is_grouped and not each.is_number))
