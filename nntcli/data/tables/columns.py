"""Chooses which of a table's columns are the inputs and which are the labels."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from nntcli.data.preparation import Feature, Recipe
from nntcli.data.tables.layout import PATH_COLUMNS, numbered
from nntcli.data.tables.parsing import Field
from nntcli.data.tables.source import Source
from nntcli.errors import InputError, KeyHint


class ChosenColumns(NamedTuple):
    inputs: list[Field]
    labels: list[Field]

    @property
    def fields(self) -> list[Field]:
        return list(dict.fromkeys(self.inputs + self.labels))


def stated_positions(source: Source, key: str) -> list[int]:
    """Returns the positions of the columns that a key such as 'ignore' lists."""
    stated = getattr(source.keys, key) or ()
    names = [stated] if isinstance(stated, str) else stated
    return [source.position(name, f"for '{key}'") for name in names]


def names_for_key(source: Source, positions: Sequence[int]) -> list[str]:
    """Returns the columns' names. A name that a list cannot hold is replaced by its number."""
    names = {n: source.layout.names[n] for n in positions}
    for position, name in names.items():
        if re.search(r"[,\[\]]", name):
            names[position] = number = str(position + 1)
            if source.find(number):
                cause = (
                    f"{name!r} must be listed by its number, but another column is named {number}"
                )
                raise InputError(source.path, cause, "Rename one of them.")
    return list(names.values())


def ignored_positions(source: Source) -> set[int]:
    """A column that groups the rows is left out too, unless a key also gives it another role."""

    def positions(*keys: str) -> set[int]:
        return {position for key in keys for position in stated_positions(source, key)}

    if grouping := positions("subject", "recording", "time"):
        grouping -= positions("label", "columns", "dates", "categories", "indices")
    return positions("ignore", "identifiers") | grouping


def text_positions(source: Source) -> set[int]:
    """Returns the columns that a key says hold names, even if those look like numbers."""
    return {*stated_positions(source, "categories"), *stated_positions(source, "indices")}


def label_positions(source: Source) -> list[int]:
    """Returns the columns that 'label' lists, or else the last one that is not ignored."""
    if source.keys.reconstruct:
        return []
    ignored = ignored_positions(source)
    remaining = [position for position in source.positions if position not in ignored]
    return stated_positions(source, "label") or remaining[-1:]


def choose_columns(source: Source, has_labels: bool) -> ChosenColumns:
    """Chooses the columns from the data set's keys, for a model that has no recipe yet."""
    keys, layout = source.keys, source.layout
    chosen = stated_positions(source, "columns")
    text, dates = text_positions(source), stated_positions(source, "dates")
    ignored = ignored_positions(source)
    labels = label_positions(source) if has_labels else []
    # A forecast may take earlier values of its label as an input.
    hidden_labels = set() if keys.horizon else set(labels)
    for position in hidden_labels.intersection(chosen):
        cause = f"'{layout.names[position]}' is the label, so it cannot be in 'columns'"
        hint = KeyHint("Name another {}, or predict a later row's with {}.", "label", "horizon")
        raise InputError(source.path, cause, hint)
    for key in ("dates", "indices"):
        for position in set(labels).intersection(stated_positions(source, key)):
            cause = f"'{layout.names[position]}' is the label, so it cannot be in '{key}'"
            raise InputError(source.path, cause, KeyHint("Name another {}.", "label"))
    left_out = hidden_labels.union(ignored)
    inputs = [n for n in dict.fromkeys(chosen or source.positions) if n not in left_out]
    if not inputs:
        template = "Check {}, {} and {}. To forecast the label, use {}."
        hint = KeyHint(template, "delimiter", "label", "ignore", "horizon")
        raise InputError(source.path, "no column is left as an input", hint)

    def field(position: int) -> Field:
        name = layout.names[position]
        source.check_unambiguous(name)
        if position in dates:
            return Field(name, position, is_text=False, date_order="any")
        return Field(name, position, position in text or not layout.is_numeric[position])

    return ChosenColumns(list(map(field, inputs)), list(map(field, labels)))


def match_columns(
    source: Source, recipe: Recipe, inputs: list[Feature], labelled: bool
) -> ChosenColumns:
    """Finds the recipe's columns: by name if both tables have a header, or else by position."""
    labels = recipe.labels if labelled else []
    if matches_by_name(source, recipe):
        purpose = "as in the table that the model was trained on"
        places = {each.name: source.position(each.name, purpose) for each in inputs + labels}
    else:
        places = positions_without_names(source, recipe, {each.name for each in inputs + labels})

    def fields(features: list[Feature]) -> list[Field]:
        found = (Field(f.name, places[f.name], f.is_text, f.date_order) for f in features)
        return list(dict.fromkeys(found))

    return ChosenColumns(fields(inputs), fields(labels))


def had_header(recipe: Recipe) -> bool:
    """Whether the table that the model was trained on had a header."""
    names = [name for name in recipe.header if name not in PATH_COLUMNS] or recipe.header
    return names != numbered(len(names))


def matches_by_name(source: Source, recipe: Recipe) -> bool:
    return bool(source.layout.header_line) and had_header(recipe)


def positions_without_names(source: Source, recipe: Recipe, needed: set[str]) -> dict[str, int]:
    """Matches the training table's columns to this table's by position.

    This table must have all the training columns, all but the labels, or just those in `needed`.
    """
    labels, width = {label.name for label in recipe.labels} - needed, len(source.layout.names)
    forms = [
        recipe.header,
        [name for name in recipe.header if name not in labels],
        [name for name in recipe.header if name in needed],
    ]
    # A column such as `folder` is there only if a key names it.
    absent = set(PATH_COLUMNS).difference(source.layout.names, needed)
    if not had_header(recipe):
        forms = [[name for name in names if name not in absent] for names in forms]
    for names in forms:
        if len(names) == width:
            return {name: place for place, name in enumerate(names)}
    widths = " or ".join(map(str, sorted({len(names) for names in forms})))
    cause = f"it has {width} column(s), but {widths} are expected, as in training"
    raise InputError(
        source.path, cause, "Columns are matched by position unless both have a header."
    )
