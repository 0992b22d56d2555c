"""Opens a table as a data set, in which a sample is one row or a window of rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nntcli.config.data_sets import Standardizing, TableKeys
from nntcli.data.checks import check_values, fit_label
from nntcli.data.dataset import Column, Dataset
from nntcli.data.opening import Opened, Opening
from nntcli.data.ports import Port
from nntcli.data.preparation import Feature, Preparation, Recipe, misfit
from nntcli.data.scaling import Scale
from nntcli.data.splits import divide, rows_covered
from nntcli.data.statistics import measure_columns, measure_robustly
from nntcli.data.stored import Rows, StoredArray, count_rows
from nntcli.data.tables.categories import Translator
from nntcli.data.tables.encoding import Filled, Filling, encode
from nntcli.data.tables.fitting import assign_labels, row_port
from nntcli.data.tables.identifiers import open_identifiers
from nntcli.data.tables.missing_values import (
    count_missing,
    drop_incomplete_rows,
    labelled_windows,
    with_fills,
)
from nntcli.data.tables.parsing import Parsed
from nntcli.data.tables.recipes import follow_recipe, make_recipe, open_source, with_label_names
from nntcli.errors import InputError, KeyHint
from nntcli.wording import listed


def open_table(
    path: Path,
    keys: TableKeys,
    opening: Opening,
    measures: Standardizing = False,
    only_input: int | None = None,
) -> Opened:
    """Opens a table that feeds every input of the model, or just the input `only_input`.

    With `measures`, the preparation also gets the statistics for `standardize`.
    """
    opening = _for_one_input(opening, only_input)
    ports, preparation, files = opening.ports, opening.preparation, opening.files
    source = open_source(path, keys, opening)
    if recipe := preparation.table:
        parsed = follow_recipe(source, recipe, opening)
    else:
        recipe, parsed = make_recipe(source, opening)
    table = Table(parsed, recipe, opening, keys).without_dropped_rows()
    samples = table.samples(keys.hop or recipe.hop)
    labels, preparation = table.labels()

    kept: Rows = samples
    held_out = None
    if split := opening.split:
        kept, held_out = divide(split, samples, labels[0], ports.labels[0], files, table.span)
    if opening.is_training and not preparation.table:
        table = table.with_fills(kept)
    inputs = table.inputs()
    if measures:
        statistics = table.statistics(inputs, kept, is_robust=measures == "robust")
        preparation = replace(preparation, statistics=statistics)
    kept = table.without_unlabelled(kept)
    if held_out:
        held_out = table.without_unlabelled(held_out)

    windows = [array.windows(recipe.window).take(range(samples.stop)) for array in inputs]
    whole = Dataset(list(map(Column, windows)), list(map(Column, labels)))
    preparation = replace(preparation, table=table.recipe)
    last_rows = range(recipe.window - 1, recipe.window - 1 + samples.stop, samples.step)
    opened = Opened.of(whole, kept, held_out, preparation, table.lines(last_rows))
    if not opening.is_to_predict:
        return opened
    identifiers = open_identifiers(source, recipe, last_rows, opening.listener, files)
    return opened._replace(identifiers=identifiers)


def _for_one_input(opening: Opening, only_input: int | None) -> Opening:
    """Returns the opening as if `only_input`, if it is given, were the model's only input."""
    ports, recipe = opening.ports, opening.preparation.table
    if recipe and len(recipe.inputs) != len(ports.inputs):
        raise misfit("", f"it is for {len(recipe.inputs)} input(s)")
    if only_input is None:
        return opening
    recipe = replace(recipe, inputs=[recipe.inputs[only_input]]) if recipe else None
    statistics = opening.preparation.statistics[only_input : only_input + 1]
    return opening._replace(
        preparation=replace(opening.preparation, table=recipe, statistics=statistics),
        ports=ports._replace(inputs=[ports.inputs[only_input]]),
    )


@dataclass(frozen=True)
class Table:
    """A parsed table with its recipe. A sample is identified by the index of its first row."""

    parsed: Parsed
    recipe: Recipe
    opening: Opening
    keys: TableKeys

    @property
    def missing(self) -> str:
        return self.keys.missing or self.recipe.missing

    @property
    def fills_gaps(self) -> bool:
        return self.missing in ("median", "mark")

    @property
    def is_sequence(self) -> bool:
        return self.recipe.window > 1 or self.recipe.horizon > 0

    @property
    def span(self) -> int:
        """The number of rows from a sample's first row to its label's row, inclusive."""
        if self.opening.labelled:
            return self.recipe.window + self.recipe.horizon
        return self.recipe.window

    def without_dropped_rows(self) -> "Table":
        """Drops incomplete rows, except from rows to predict and from sequences."""
        if self.missing == "drop" and self.is_sequence:
            cause = "`missing = drop` would join rows that did not follow each other"
            hint = KeyHint("With windows, use {}.", ("missing", "median"))
            raise InputError(self.parsed.values.name, cause, hint)
        if self.opening.is_to_predict or self.is_sequence or self.missing == "refuse":
            return self
        needed, what = self.recipe.labels, "a label"
        if self.missing == "drop":
            needed, what = needed + self.recipe.features, "a value"
        needed = [feature for feature in needed if feature.name in self.parsed.slots]
        notice, files = self.opening.listener.notice, self.opening.files
        return replace(self, parsed=drop_incomplete_rows(self.parsed, needed, what, notice, files))

    def samples(self, hop: int) -> range:
        rows = self.parsed.values
        if rows.count < self.span:
            cause = f"it has {rows.count} row(s), but a sample takes {self.span}"
            raise InputError(rows.name, cause)
        return range(0, rows.count - self.span + 1, hop)

    def lines(self, rows: range) -> Iterator[str]:
        assert self.parsed.values.lines
        return map(str, self.parsed.values.lines.take(rows).values())

    def labels(self) -> tuple[list[StoredArray], Preparation]:
        """Returns each output's labels for a sample at every row, and the named preparation."""
        features, preparation = self.recipe.labels, self.opening.preparation
        if not self.opening.labelled:
            classes = features[0].categories if features else []
            return [], replace(preparation, classes=preparation.classes or classes)
        lengths = self._label_lengths
        ports = list(map(row_port, self.opening.ports.labels, lengths))
        groups = assign_labels(features, ports, self.parsed.values.name)
        arrays = list(map(self._label, groups, ports, lengths))
        return arrays, with_label_names(preparation, groups[0], ports[0])

    @property
    def _label_lengths(self) -> list[int]:
        """The label rows of each output: the whole window if it is that high, or else one."""
        window, ports = self.recipe.window, self.opening.ports.labels
        return [window if port.shape.height == window else 1 for port in ports]

    @property
    def _skips_windows(self) -> bool:
        """Whether windows without a label are skipped. Their rows still feed other windows."""
        may_skip = self.opening.labelled and self.is_sequence and self.fills_gaps
        return may_skip and any(count_missing(self.parsed, each) for each in self.recipe.labels)

    def _label(self, features: list[Feature], port: Port, length: int) -> StoredArray:
        filling: Filling = "nothing"
        if self._skips_windows:  # the filled values are never read
            features, filling = [replace(each, fill=0.0) for each in features], "empty"
        check = partial(fit_label, port=port)
        rows = encode(self.parsed, features, filling, check, port, self.opening.files).array
        windows = rows.windows(length)
        return windows.take(range(self.span - length, windows.count))

    def without_unlabelled(self, samples: Rows) -> Rows:
        if not self._skips_windows:
            return samples
        offsets = range(self.span - max(self._label_lengths), self.span)
        labels, files = self.recipe.labels, self.opening.files
        whole = labelled_windows(self.parsed, labels, samples, offsets, files)
        if skipped := count_rows(samples) - whole.count:
            self.opening.listener.notice(
                f"{whole.name}: skipped {skipped:,} window(s) that lack a label."
            )
        return whole

    def with_fills(self, samples: Rows) -> "Table":
        rows, files = self._rows(samples), self.opening.files
        inputs = [with_fills(self.parsed, features, rows, files) for features in self.recipe.inputs]
        return replace(self, recipe=replace(self.recipe, inputs=inputs))

    def inputs(self) -> list[StoredArray]:
        """Returns each input's encoded rows.

        Training fills in missing values only with `missing = median` or `mark`. Other sets always
        fill them in, unless `missing = refuse`.
        """
        filling: Filling = "nothing" if self.keys.missing == "refuse" else "empty or unknown"
        if self.opening.is_training:
            filling = "empty" if self.fills_gaps else "nothing"
        fills_everything = filling == "empty or unknown"
        encoded, scales = [], self.opening.preparation.statistics
        for number, (features, limits) in enumerate(self._inputs_with_limits()):
            if fills_everything:
                features = _with_default_fills(features, scales[number] if scales else None)
            check, key = partial(check_values, limits=limits), limits.tobytes()
            encoded.append(encode(self.parsed, features, filling, check, key, self.opening.files))
        filled = [each.filled for each in encoded if each.filled.first]
        if fills_everything and filled:
            self.opening.listener.notice(_fill_notice(filled))
        return [each.array for each in encoded]

    def statistics(
        self, inputs: list[StoredArray], samples: Rows, is_robust: bool
    ) -> list[Scale | None]:
        rows, files, scales = self._rows(samples), self.opening.files, []
        for array, (features, limits) in zip(inputs, self._inputs_with_limits(), strict=True):
            is_number = [each.is_number for each in features for _ in range(each.width)]
            is_scaled = np.isnan(limits) & is_number
            if not is_robust:
                scales.append(measure_columns(array, rows, is_scaled, files))
                continue
            # The parsed values still have their gaps. Filled ones would narrow the quartiles.
            by_value = (each for each in features for _ in range(each.width))
            numbers, values = list(compress(by_value, is_scaled)), self.parsed.values
            select, key = Translator(self.parsed, numbers), (values.digest, values.columns, numbers)
            scales.append(measure_robustly(values, rows, is_scaled, select, key, files))
        return scales

    def _inputs_with_limits(self) -> Iterator[tuple[list[Feature], NDArray[np.float64]]]:
        for features, port in zip(self.recipe.inputs, self.opening.ports.inputs, strict=True):
            row = row_port(port, self.recipe.window)
            yield features, np.full(row.shape.size, np.nan) if row.limits is None else row.limits

    def _rows(self, samples: Rows) -> Rows:
        return rows_covered(samples, self.recipe.window, self.opening.files)


def _with_default_fills(features: list[Feature], scale: Scale | None) -> list[Feature]:
    """Gives a fill to features that lack one, as those in weights of version 0.1.0 do.

    It is the mean that the feature was standardized by, or else 0.
    """
    filled, start = [], 0
    for feature in features:
        mean = scale.mean[start] if scale and start < len(scale.mean) else 0.0
        if feature.fill is None:
            feature = replace(feature, fill=0.0 if feature.categories else mean)
        filled.append(feature)
        start += feature.width
    return filled


def _fill_notice(filled: Sequence[Filled]) -> str:
    counts = {
        "empty cell(s)": sum(each.empty for each in filled),
        "cell(s) with a category that training did not see": sum(each.unknown for each in filled),
    }
    cells = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    columns = listed((f"'{column}'" for each in filled for column in each.columns), 5)
    return (
        f"Filled in {cells}, in {columns}, with the training rows' median or commonest category. "
        f"The first is at {filled[0].first}."
    )
