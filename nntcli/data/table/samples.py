"""A table as a data set: a sample is a row, or a window of rows."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from nntcli.config.data_sets import TableKeys
from nntcli.data.checks import check_values, fit_label
from nntcli.data.dataset import Column, Dataset
from nntcli.data.opening import Opened, Opening
from nntcli.data.ports import Port
from nntcli.data.preparation import Feature, Recipe, misfit
from nntcli.data.scaling import Scale
from nntcli.data.splits import divide, rows_covered
from nntcli.data.statistics import measure_columns
from nntcli.data.stored import Rows, StoredArray
from nntcli.data.table.encoding import encode
from nntcli.data.table.fitting import labels_each_row, row_port, share_labels
from nntcli.data.table.medians import with_fills
from nntcli.data.table.parsing import Parsed
from nntcli.data.table.recipes import follow_recipe, make_recipe, with_names
from nntcli.data.table.source import Source
from nntcli.errors import InputError


def open_table(
    path: Path,
    keys: TableKeys,
    opening: Opening,
    measures: bool = False,
    only_input: int | None = None,
) -> Opened:
    """It feeds every input, or `only_input`. With `measures`, the preparation gets statistics."""
    if only_input is not None:
        opening = _narrowed(opening, only_input)
    ports, preparation, files = opening.ports, opening.preparation, opening.files
    source, is_alone = Source.open(path, keys, opening.listener, files), only_input is None
    if recipe := preparation.table:
        _check_inputs(recipe, opening)
        parsed = follow_recipe(source, recipe, opening, is_alone)
    else:
        recipe, parsed = make_recipe(source, opening, is_alone)
    window = recipe.window
    span = window + recipe.horizon * opening.labelled
    samples = range(0, parsed.values.count - span + 1, keys.hop or recipe.hop)
    if not samples:
        raise InputError(path, f"it has {parsed.values.count} row(s), but a sample takes {span}")

    labels = []
    if opening.labelled and ports.labels:
        each_row = [row_port(p, window) if labels_each_row(p, window) else p for p in ports.labels]
        shares = share_labels(recipe.labels, each_row, path)
        labels = [
            _label(parsed, *pair, recipe, opening)
            for pair in zip(shares, ports.labels, strict=True)
        ]
        preparation = with_names(preparation, shares[0], each_row[0])
    elif recipe.labels and not preparation.table:
        preparation = replace(preparation, classes=recipe.labels[0].categories)
    kept: Rows = samples
    held_out = None
    if opening.split:
        kept, held_out = divide(opening.split, samples, labels[0], ports.labels[0], files, span)

    learns = opening.is_training and (measures or not preparation.table)
    trained_on = rows_covered(kept, window, files) if learns else kept
    if opening.is_training and recipe.missing == "median" and not preparation.table:
        filled = [with_fills(parsed, features, trained_on, files) for features in recipe.inputs]
        recipe = replace(recipe, inputs=filled)
    fed = list(zip(recipe.inputs, (row_port(port, window) for port in ports.inputs), strict=True))
    arrays = [_input(parsed, *pair, keys, opening) for pair in fed]
    if measures:
        pairs = zip(arrays, fed, strict=True)
        statistics = [_measure(array, *pair, trained_on, opening) for array, pair in pairs]
        preparation = replace(preparation, statistics=statistics)

    inputs = [array.windows(window).take(range(samples.stop)) for array in arrays]
    whole = Dataset(list(map(Column, inputs)), list(map(Column, labels)))
    assert parsed.values.lines
    last_lines = parsed.values.lines.take(
        range(window - 1, window - 1 + samples.stop, samples.step)
    )
    return Opened(
        whole.select(kept),
        whole.select(held_out) if held_out else None,
        replace(preparation, table=recipe),
        map(str, last_lines.values()),
    )


def _narrowed(opening: Opening, number: int) -> Opening:
    """As if the model had only that input."""
    preparation, ports = opening.preparation, opening.ports
    if recipe := preparation.table:
        _check_inputs(recipe, opening)
        preparation = replace(preparation, table=replace(recipe, inputs=[recipe.inputs[number]]))
    ports = ports._replace(inputs=[ports.inputs[number]])
    return opening._replace(preparation=preparation, ports=ports)


def _check_inputs(recipe: Recipe, opening: Opening) -> None:
    if len(recipe.inputs) != len(opening.ports.inputs):
        raise misfit("", f"it is for {len(recipe.inputs)} input(s)")


def _label(
    parsed: Parsed, features: list[Feature], port: Port, recipe: Recipe, opening: Opening
) -> StoredArray:
    """For the window that starts at each row."""
    length = recipe.window if labels_each_row(port, recipe.window) else 1
    port = row_port(port, length) if length > 1 else port
    rows = encode(parsed, features, partial(fit_label, port=port), port, opening.files)
    windows = rows.windows(length)
    return windows.take(range(recipe.window - length + recipe.horizon, windows.count))


def _input(
    parsed: Parsed, features: list[Feature], port: Port, keys: TableKeys, opening: Opening
) -> StoredArray:
    if keys.missing == "refuse":
        features = [replace(feature, fill=None) for feature in features]
    key = None if port.limits is None else port.limits.tolist()
    return encode(parsed, features, partial(check_values, limits=port.limits), key, opening.files)


def _measure(
    array: StoredArray, features: list[Feature], port: Port, rows: Rows, opening: Opening
) -> Scale | None:
    is_number = np.repeat([not f.categories for f in features], [f.width for f in features])
    if port.limits is not None:
        is_number &= np.isnan(port.limits)
    return measure_columns(array, rows, is_number, opening.files)
