"""Reads the labels of a table of texts, and keeps its columns and classes in a Recipe."""

from dataclasses import replace
from typing import NamedTuple

from nntcli.data.opening import Opening
from nntcli.data.preparation import Feature, Preparation, Recipe, misfit
from nntcli.data.stored import StoredArray
from nntcli.data.tables.columns import ChosenColumns, match_columns, stated_positions
from nntcli.data.tables.parsing import Field, Parsed
from nntcli.data.tables.recipes import changed_key, learn_features, parse_columns
from nntcli.data.tables.samples import Table
from nntcli.data.tables.source import Source
from nntcli.data.text.columns import label_positions, text_position
from nntcli.errors import InputError, KeyHint


class Columns(NamedTuple):
    text: int  # its position
    recipe: Recipe  # whose only input is the text
    preparation: Preparation
    labels: list[StoredArray]
    lines: StoredArray | None  # of the rows that have labels, if labels are read


def open_columns(source: Source, opening: Opening) -> Columns:
    if recipe := opening.preparation.table:
        text, parsed = _follow_recipe(source, recipe, opening)
    else:
        text = text_position(source, has_labels=not opening.is_to_predict)
        recipe, parsed = _make_recipe(source, text, opening)
    if not parsed:
        return Columns(text, recipe, opening.preparation, [], None)
    table = Table(parsed, recipe, opening, source.keys).without_dropped_rows()
    labels, preparation = table.labels()
    preparation = replace(preparation, table=recipe)
    return Columns(text, recipe, preparation, labels, table.parsed.values.lines)


def _make_recipe(source: Source, text: int, opening: Opening) -> tuple[Recipe, Parsed | None]:
    layout, labels, parsed = source.layout, list[Feature](), None
    if not opening.is_to_predict:
        if not (positions := label_positions(source, text)):
            cause = f"the texts have no label: '{layout.names[text]}' is the only column to use"
            hint = KeyHint("Add a column or a key for it, and name that in {}.", "label")
            raise InputError(source.path, cause, hint)
        named = stated_positions(source, "categories")
        fields = [
            Field(layout.names[n], n, n in named or not layout.is_numeric[n]) for n in positions
        ]
        _, labels, parsed = learn_features(source, ChosenColumns([], fields), opening)
    identifiers = [layout.names[n] for n in stated_positions(source, "identifiers")]
    inputs, missing = [[Feature(layout.names[text])]], source.keys.missing or "refuse"
    return Recipe(layout.names, inputs, labels, missing, identifiers=identifiers), parsed


def _follow_recipe(source: Source, recipe: Recipe, opening: Opening) -> tuple[int, Parsed | None]:
    if len(recipe.features) > 1:
        raise misfit("", f"it is for a table of {len(recipe.features)} inputs, not for text")
    (text,), labels = match_columns(source, recipe, recipe.features, opening.labelled)
    if opening.is_training and opening.labelled:
        for key, fields in (("columns", [text]), ("label", labels)):
            if stated_positions(source, key) not in ([], [field.position for field in fields]):
                raise changed_key(source, key)
    parsed = parse_columns(source, ChosenColumns([], labels), opening) if labels else None
    return text.position, parsed
