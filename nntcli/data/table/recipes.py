"""Reads the columns that a recipe names, or makes a recipe from the table and its keys."""

from dataclasses import replace

from nntcli.data.classes import in_order
from nntcli.data.opening import Opening
from nntcli.data.ports import Port
from nntcli.data.preparation import Feature, Preparation, Recipe
from nntcli.data.table.cells import finder
from nntcli.data.table.columns import Choice, choose_columns, match_columns
from nntcli.data.table.fitting import check_input, share_inputs
from nntcli.data.table.parsing import Field, Parsed, parse
from nntcli.data.table.source import Source
from nntcli.errors import InputError


def follow_recipe(source: Source, recipe: Recipe, opening: Opening, is_alone: bool) -> Parsed:
    for features, port in zip(recipe.inputs, opening.ports.inputs, strict=True):
        check_input(features, port, recipe.window, source.path)
    choice = match_columns(source, recipe, recipe.features, opening.labelled)
    if opening.is_training:
        _check_keys_agree(source, recipe, choice)
    missing = source.keys.missing or recipe.missing
    return _parse(source, choice, missing == "drop" and is_alone, opening)


def make_recipe(source: Source, opening: Opening, is_alone: bool) -> tuple[Recipe, Parsed]:
    keys, ports = source.keys, opening.ports.inputs
    has_spare = len(source.positions) * keys.window > sum(port.shape.size for port in ports)
    has_labels = opening.labelled or opening.is_training or (has_spare and not keys.columns)
    choice = choose_columns(source, has_labels)
    if not (opening.labelled or opening.is_training):
        choice = choice._replace(labels=[])
    parsed = _parse(source, choice, keys.missing == "drop" and is_alone, opening)
    features = {field.name: _feature(field, parsed, opening) for field in choice.fields}
    labels = [replace(features[field.name], is_index=True) for field in choice.labels]
    if labels and labels[0].categories and opening.preparation.classes:
        labels[0] = replace(labels[0], categories=opening.preparation.classes)
    inputs = share_inputs(
        [features[f.name] for f in choice.inputs], ports, keys.window, source.path
    )
    steps = keys.window, keys.hop or 1, keys.horizon
    return Recipe(source.layout.names, inputs, labels, keys.missing or "refuse", *steps), parsed


def with_names(preparation: Preparation, labels: list[Feature], port: Port) -> Preparation:
    """Of the first label's classes or targets."""
    names = [label.name for label in labels]
    if labels[0].categories:
        return replace(preparation, classes=labels[0].categories)
    if not port.has_classes:
        return replace(preparation, targets=names)
    has_own_columns = len(names) == port.shape.size > 1 and not "".join(names).isdecimal()
    return replace(preparation, classes=names) if has_own_columns else preparation


def _parse(source: Source, choice: Choice, drops: bool, opening: Opening) -> Parsed:
    if drops and (source.keys.window > 1 or source.keys.horizon):
        cause = "`missing = drop` would join rows that did not follow each other"
        raise InputError(source.path, cause, "With windows, use `missing = median`.")
    return parse(source, choice.fields, drops, opening.listener, opening.files)


def _feature(field: Field, parsed: Parsed, opening: Opening) -> Feature:
    categories = in_order(parsed.categories.get(field.name, ()))
    find = finder([name.casefold() for name in categories])
    if twins := next((p for name in categories if len(p := find(name.casefold())) > 1), None):
        opening.listener.notice(
            f"{parsed.values.name}: in the column '{field.name}', '{categories[twins[0]]}' and "
            f"'{categories[twins[1]]}' count as two categories."
        )
    return Feature(field.name, categories)


def _check_keys_agree(source: Source, recipe: Recipe, matched: Choice) -> None:
    """Keys that are stated must not be overruled in silence."""
    keys = source.keys
    stated = choose_columns(source, has_labels=True)
    inputs, labels = (
        {field.position for field in own} == {field.position for field in trained}
        for own, trained in zip(stated, matched, strict=True)
    )
    text = {field.position for field in matched.fields if field.is_text}
    used = {field.position for field in matched.fields}
    agreements = {
        "label": labels or not keys.label,
        "columns": inputs or not keys.columns,
        "ignore": not used & {source.position(name, "") for name in keys.ignore},
        "categories": used & {source.position(name, "") for name in keys.categories} <= text,
        "window": keys.window in (1, recipe.window),
        "horizon": keys.horizon in (0, recipe.horizon),
    }
    for key, agrees in agreements.items():
        if not agrees:
            cause = f"'{key}' is not as it was when the weights were trained"
            raise InputError(source.path, cause, "Change it back, or train anew.")
