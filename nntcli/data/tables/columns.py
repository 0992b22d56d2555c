"""Which of a table's columns are the inputs and the labels."""

from typing import NamedTuple

from nntcli.data.preparation import Feature, Recipe
from nntcli.data.tables.layout import numbered
from nntcli.data.tables.parsing import Field
from nntcli.data.tables.source import Source
from nntcli.errors import InputError


class Choice(NamedTuple):
    inputs: list[Field]
    labels: list[Field]

    @property
    def fields(self) -> list[Field]:
        return list(dict.fromkeys(self.inputs + self.labels))


def stated_positions(source: Source, key: str) -> list[int]:
    return [source.position(name, f"for '{key}'") for name in getattr(source.keys, key)]


def ignored_positions(source: Source) -> set[int]:
    return {*stated_positions(source, "ignore"), *stated_positions(source, "identifiers")}


def label_positions(source: Source) -> list[int]:
    ignored = ignored_positions(source)
    return (
        stated_positions(source, "label") or [n for n in source.positions if n not in ignored][-1:]
    )


def choose_columns(source: Source, has_labels: bool) -> Choice:
    """As the keys say."""
    keys, layout = source.keys, source.layout
    chosen, text = stated_positions(source, "columns"), {*stated_positions(source, "categories")}
    ignored = ignored_positions(source)
    labels = label_positions(source) if has_labels else []
    # A forecast may look at the past of what it predicts.
    unseen = set() if keys.horizon else set(labels)
    for position in unseen.intersection(chosen):
        cause = f"'{layout.names[position]}' is the label, so it cannot be in 'columns'"
        hint = "Name another 'label'; or to predict a later row's, set 'horizon'."
        raise InputError(source.path, cause, hint)
    left_out = unseen.union(ignored)
    inputs = [n for n in dict.fromkeys(chosen or source.positions) if n not in left_out]
    if not inputs:
        hint = "Check 'delimiter', 'label' and 'ignore'. To forecast the label, set 'horizon'."
        raise InputError(source.path, "no column is left as an input", hint)

    def field(position: int) -> Field:
        name = layout.names[position]
        source.position(name, "")  # refuses a name that two columns have
        return Field(name, position, position in text or not layout.is_numeric[position])

    return Choice(list(map(field, inputs)), list(map(field, labels)))


def match_columns(source: Source, recipe: Recipe, inputs: list[Feature], labelled: bool) -> Choice:
    """As in training: by name if both tables have a header, and otherwise by place."""
    labels = recipe.labels if labelled else []
    if goes_by_name(source, recipe):
        purpose = "as in the table that the model was trained on"
        places = {each.name: source.position(each.name, purpose) for each in inputs + labels}
    else:
        places = places_in(source, recipe, {each.name for each in inputs + labels})
    return Choice(
        *(
            [Field(each.name, places[each.name], bool(each.categories)) for each in features]
            for features in (inputs, labels)
        )
    )


def had_header(recipe: Recipe) -> bool:
    """Whether the training table had one."""
    return recipe.header != numbered(len(recipe.header))


def goes_by_name(source: Source, recipe: Recipe) -> bool:
    return bool(source.layout.header_line) and had_header(recipe)


def places_in(source: Source, recipe: Recipe, needed: set[str]) -> dict[str, int]:
    """By place: it has all the training table's columns, all but its labels, or those needed."""
    labels, width = {label.name for label in recipe.labels} - needed, len(source.layout.names)
    forms = [
        recipe.header,
        [name for name in recipe.header if name not in labels],
        [name for name in recipe.header if name in needed],
    ]
    for names in forms:
        if len(names) == width:
            return {name: place for place, name in enumerate(names)}
    widths = " or ".join(map(str, sorted({len(names) for names in forms})))
    cause = f"it has {width} column(s), but {widths} are expected, as in training"
    raise InputError(source.path, cause, "Columns go by place unless both tables have a header.")
