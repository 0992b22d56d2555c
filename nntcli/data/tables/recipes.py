"""Makes a Recipe from a training table, or reads a table by the Recipe saved with the weights."""

from dataclasses import replace

from nntcli.config.data_sets import TableKeys
from nntcli.config.source import Notice
from nntcli.data.opening import Opening
from nntcli.data.ports import Port
from nntcli.data.preparation import Feature, Preparation, Recipe
from nntcli.data.tables.categories import spellings_by_category
from nntcli.data.tables.cells import finder, is_missing, is_numeral
from nntcli.data.tables.columns import (
    ChosenColumns,
    choose_columns,
    had_header,
    ignored_positions,
    match_columns,
    positions_without_names,
    stated_positions,
    text_positions,
)
from nntcli.data.tables.dates import is_date
from nntcli.data.tables.derived import arranged, derive
from nntcli.data.tables.fitting import assign_inputs, check_input
from nntcli.data.tables.parsing import Parsed, parse
from nntcli.data.tables.source import Source
from nntcli.data.tables.table_sets import Paths, open_tables
from nntcli.errors import InputError, KeyHint
from nntcli.wording import listed


def open_source(paths: Paths, keys: TableKeys, opening: Opening) -> Source:
    source = open_tables(paths, keys, opening.listener, opening.files)
    recipe = opening.preparation.table
    if recipe and keys.header is None and _starts_with_a_sample(source, recipe):
        source = open_tables(paths, replace(keys, header=False), opening.listener, opening.files)
    return source.with_empty_rows() if opening.is_to_predict else source


def _starts_with_a_sample(source: Source, recipe: Recipe) -> bool:
    """Whether the row that was taken for a header is really data.

    A few rows to predict say little about a header. But if the training table had none, the first
    row is data if it fits the recipe's numbers and categories.
    """
    if not source.layout.header_line or had_header(recipe):
        return False
    places = positions_without_names(source, recipe, {feature.name for feature in recipe.features})
    pairs = [(feature, source.layout.names[places[feature.name]]) for feature in recipe.features]
    if any(is_date(cell) for feature, cell in pairs if feature.date_order):
        return True
    if numbers := [cell for feature, cell in pairs if not feature.categories]:
        return all(is_numeral(cell) or is_missing(cell) for cell in numbers)
    return any(finder(feature.categories)(cell) for feature, cell in pairs)


def follow_recipe(source: Source, recipe: Recipe, opening: Opening) -> Parsed:
    for features, port in zip(recipe.inputs, opening.ports.inputs, strict=True):
        check_input(features, port, recipe.window, source.path)
    choice = match_columns(source, recipe, recipe.features, opening.labelled)
    if opening.is_training:
        _check_keys_agree(source, recipe, choice)
    return parse_columns(source, choice, opening)


def make_recipe(source: Source, opening: Opening) -> tuple[Recipe, Parsed]:
    keys, ports, names = source.keys, opening.ports.inputs, source.layout.names
    window = keys.window or 1
    has_extra_columns = len(source.positions) * window > sum(port.shape.size for port in ports)
    has_labels = not opening.is_to_predict or (has_extra_columns and not keys.columns)
    choice = choose_columns(source, has_labels)
    if opening.is_to_predict:
        choice = choice._replace(labels=[])
    columns, labels, parsed = learn_features(source, choice, opening)
    indices = {names[position] for position in stated_positions(source, "indices")}
    features = [
        feature
        for column in columns
        for feature in derive(parsed, column, keys.missing == "mark", column.name in indices)
    ]
    inputs = assign_inputs(arranged(features, keys.group_inputs), ports, window, source.path)
    rows = window, keys.hop or 1, keys.horizon
    identifiers = [names[position] for position in stated_positions(source, "identifiers")]
    identifiers += parsed.dates
    recipe = Recipe(names, inputs, labels, keys.missing or "refuse", *rows, identifiers)
    return replace(recipe, steps=keys.steps, reconstruct=keys.reconstruct), parsed


def learn_features(
    source: Source, choice: ChosenColumns, opening: Opening
) -> tuple[list[Feature], list[Feature], Parsed]:
    """Parses the columns, and returns the inputs and the labels with their categories."""
    parsed = parse_columns(source, choice, opening)
    features = _features(
        source, parsed, {field.name for field in choice.labels}, opening.listener.notice
    )
    labels = [replace(features[field.name], is_index=True) for field in choice.labels]
    if labels and labels[0].categories and opening.preparation.classes:
        labels[0] = replace(labels[0], categories=opening.preparation.classes)
    return [features[field.name] for field in choice.inputs], labels, parsed


def with_label_names(preparation: Preparation, labels: list[Feature], port: Port) -> Preparation:
    """Returns the preparation with the names of the first label's classes or targets."""
    names = [label.name for label in labels]
    if labels[0].categories:
        return replace(preparation, classes=labels[0].categories)
    if not port.has_classes:
        return replace(preparation, targets=names)
    has_own_columns = len(names) == port.shape.size > 1 and not "".join(names).isdecimal()
    return replace(preparation, classes=names) if has_own_columns else preparation


def parse_columns(source: Source, choice: ChosenColumns, opening: Opening) -> Parsed:
    parsed = parse(source, choice.fields, opening.listener, opening.files)
    if bad := parsed.bad_numbers:
        column, first = min(bad.items(), key=lambda named: named[1].line)
        opening.listener.notice(
            f"{source.path}: {sum(each.total for each in bad.values()):,} cell(s) that are not "
            f"numbers count as missing, the first on {source.line_name(first.line)}, "
            f"column '{column}' ({first.cell[:40]!r})."
        )
    return parsed


def _features(
    source: Source, parsed: Parsed, labels: set[str], notice: Notice
) -> dict[str, Feature]:
    features, merged = {name: Feature(name) for name in parsed.slots}, []
    for name in parsed.spellings:
        categories = spellings_by_category(parsed, name, source, is_label=name in labels)
        if not categories:
            hint = KeyHint("List it in {}.", "ignore")
            raise InputError(source.path, f"the column '{name}' is empty", hint)
        features[name] = Feature(name, list(categories))
        groups = (group for group in categories.values() if len(group) > 1)
        merged += [f"'{group[0]}' and '{group[1]}' in '{name}'" for group in groups]
    if merged:
        notice(
            f"{source.path}: these count as one category: {listed(merged, 3, '; ')}. "
            "`case_sensitive = true` keeps them apart."
        )
    return features


def _check_keys_agree(source: Source, recipe: Recipe, matched: ChosenColumns) -> None:
    """Refuses keys that contradict the saved recipe, which would silently overrule them."""
    keys = source.keys
    stated = choose_columns(source, has_labels=True)
    inputs, labels = (
        {field.position for field in own} == {field.position for field in trained}
        for own, trained in zip(stated, matched, strict=True)
    )
    text = {field.position for field in matched.fields if field.is_text}
    dates = {field.position for field in matched.fields if field.date_order}
    used = {field.position for field in matched.fields}
    agreements = {
        "label": labels or not keys.label,
        "columns": inputs or not keys.columns,
        "ignore": not used & ignored_positions(source),
        "categories": used & text_positions(source) <= text,
        "dates": used & {*stated_positions(source, "dates")} <= dates,
        "window": keys.window in (None, 1, recipe.window),
        "steps": keys.steps in (None, recipe.steps or 1),
        "reconstruct": recipe.reconstruct or not keys.reconstruct,
        "horizon": keys.horizon in (0, recipe.horizon),
    }
    for key, agrees in agreements.items():
        if not agrees:
            raise changed_key(source, key)


def changed_key(source: Source, key: str) -> InputError:
    cause = f"'{key}' is not as it was when the weights were trained"
    return InputError(source.path, cause, "Change it back, or train from scratch.")
