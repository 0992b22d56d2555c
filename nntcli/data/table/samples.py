"""A table as a data set: a sample is a row, or a window of rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nntcli.config.data_sets import TableKeys
from nntcli.data.checks import check_values, fit_label
from nntcli.data.dataset import Column, Dataset
from nntcli.data.opening import Opened, Opening
from nntcli.data.ports import Port
from nntcli.data.preparation import Feature, Preparation, Recipe, misfit
from nntcli.data.scaling import Scale
from nntcli.data.splits import divide, rows_covered
from nntcli.data.statistics import measure_columns
from nntcli.data.stored import Rows, StoredArray
from nntcli.data.table.encoding import encode
from nntcli.data.table.fitting import row_port, share_labels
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
    opening = _narrowed(opening, only_input)
    ports, preparation, files = opening.ports, opening.preparation, opening.files
    source, is_alone = Source.open(path, keys, opening.listener, files), only_input is None
    if recipe := preparation.table:
        parsed = follow_recipe(source, recipe, opening, is_alone)
    else:
        recipe, parsed = make_recipe(source, opening, is_alone)
    table = _Table(parsed, recipe, opening)
    samples = table.samples(keys.hop or recipe.hop)
    labels, preparation = table.labels()

    kept: Rows = samples
    held_out = None
    if split := opening.split:
        kept, held_out = divide(split, samples, labels[0], ports.labels[0], files, table.span)
    if opening.is_training and recipe.missing == "median" and not preparation.table:
        table = table.with_medians(kept)
    inputs = table.inputs(fills=keys.missing != "refuse")
    if measures:
        preparation = replace(preparation, statistics=table.statistics(inputs, kept))

    windows = [array.windows(recipe.window).take(range(samples.stop)) for array in inputs]
    whole = Dataset(list(map(Column, windows)), list(map(Column, labels)))
    preparation = replace(preparation, table=table.recipe)
    return Opened.of(whole, kept, held_out, preparation, table.last_lines(samples))


def _narrowed(opening: Opening, only_input: int | None) -> Opening:
    """As if the model had only that input."""
    ports, recipe = opening.ports, opening.preparation.table
    if recipe and len(recipe.inputs) != len(ports.inputs):
        raise misfit("", f"it is for {len(recipe.inputs)} input(s)")
    if only_input is None:
        return opening
    recipe = replace(recipe, inputs=[recipe.inputs[only_input]]) if recipe else None
    return opening._replace(
        preparation=replace(opening.preparation, table=recipe),
        ports=ports._replace(inputs=[ports.inputs[only_input]]),
    )


@dataclass(frozen=True)
class _Table:
    """A sample goes by the number of its first row."""

    parsed: Parsed
    recipe: Recipe
    opening: Opening

    @property
    def span(self) -> int:
        """The rows of one sample, up to its label's."""
        return self.recipe.window + self.recipe.horizon * self.opening.labelled

    def samples(self, hop: int) -> range:
        rows = self.parsed.values
        if rows.count < self.span:
            cause = f"it has {rows.count} row(s), but a sample takes {self.span}"
            raise InputError(rows.name, cause)
        return range(0, rows.count - self.span + 1, hop)

    def last_lines(self, samples: range) -> Iterator[str]:
        lines, last = self.parsed.values.lines, self.recipe.window - 1
        assert lines
        return map(str, lines.take(range(last, last + samples.stop, samples.step)).values())

    def labels(self) -> tuple[list[StoredArray], Preparation]:
        """For a sample at each row; and the preparation with their names."""
        features, preparation = self.recipe.labels, self.opening.preparation
        if not self.opening.labelled:
            classes = features[0].categories if features else []
            return [], replace(preparation, classes=preparation.classes or classes)
        window, ports = self.recipe.window, self.opening.ports.labels
        # An output as high as the window has a label for each row; any other, the last row's.
        lengths = [window if port.shape.height == window else 1 for port in ports]
        ports = list(map(row_port, ports, lengths))
        shares = share_labels(features, ports, self.parsed.values.name)
        return list(map(self._label, shares, ports, lengths)), with_names(
            preparation, shares[0], ports[0]
        )

    def _label(self, features: list[Feature], port: Port, length: int) -> StoredArray:
        check = partial(fit_label, port=port)
        windows = encode(self.parsed, features, check, port, self.opening.files).windows(length)
        return windows.take(range(self.span - length, windows.count))

    def with_medians(self, samples: Rows) -> "_Table":
        rows, files = self._rows(samples), self.opening.files
        inputs = [with_fills(self.parsed, features, rows, files) for features in self.recipe.inputs]
        return replace(self, recipe=replace(self.recipe, inputs=inputs))

    def inputs(self, fills: bool) -> list[StoredArray]:
        """Row by row."""
        arrays = []
        for features, limits in self._inputs_with_limits():
            features = features if fills else [replace(each, fill=None) for each in features]
            check, key = partial(check_values, limits=limits), limits.tobytes()
            arrays.append(encode(self.parsed, features, check, key, self.opening.files))
        return arrays

    def statistics(self, inputs: list[StoredArray], samples: Rows) -> list[Scale | None]:
        rows, scales = self._rows(samples), []
        for array, (features, limits) in zip(inputs, self._inputs_with_limits(), strict=True):
            is_number = [not each.categories for each in features for _ in range(each.width)]
            is_scaled = np.isnan(limits) & is_number
            scales.append(measure_columns(array, rows, is_scaled, self.opening.files))
        return scales

    def _inputs_with_limits(self) -> Iterator[tuple[list[Feature], NDArray[np.float64]]]:
        for features, port in zip(self.recipe.inputs, self.opening.ports.inputs, strict=True):
            row = row_port(port, self.recipe.window)
            yield features, np.full(row.shape.size, np.nan) if row.limits is None else row.limits

    def _rows(self, samples: Rows) -> Rows:
        return rows_covered(samples, self.recipe.window, self.opening.files)
