"""Opens a table as a data set, in which a sample is one row or a window of rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from nntcli.config.data_sets import Standardizing, TableKeys
from nntcli.data.checks import check_values, fit_label
from nntcli.data.dataset import Column, Dataset
from nntcli.data.opening import Opened, Opening
from nntcli.data.ports import Port
from nntcli.data.preparation import Feature, Grouping, Preparation, Recipe, misfit
from nntcli.data.scaling import Scale
from nntcli.data.splits import divide, has_one_class, rows_covered
from nntcli.data.statistics import measure_columns, measure_robustly
from nntcli.data.stored import Rows, StoredArray, count_rows
from nntcli.data.tables.categories import Translator
from nntcli.data.tables.encoding import Filled, Filling, encode
from nntcli.data.tables.fitting import assign_labels, check_steps, fit_reconstruction, row_port
from nntcli.data.tables.identifiers import sample_identifiers, sample_names
from nntcli.data.tables.missing_values import (
    count_missing,
    drop_incomplete_rows,
    labelled_windows,
    with_fills,
)
from nntcli.data.tables.parsing import Parsed
from nntcli.data.tables.recipes import follow_recipe, make_recipe, open_source, with_label_names
from nntcli.data.tables.recording_splits import divide_groups, divide_in_time
from nntcli.data.tables.recordings import (
    Recordings,
    carried_forward,
    check_lengths,
    check_order,
    find_recordings,
    grouping_for,
    report_breaks,
    sorted_rows,
    subjects_in,
    window_starts,
)
from nntcli.data.tables.source import Source
from nntcli.data.tables.table_sets import Paths
from nntcli.errors import InputError, KeyHint
from nntcli.wording import listed


def open_table(
    paths: Paths,
    keys: TableKeys,
    opening: Opening,
    measures: Standardizing = False,
    only_input: int | None = None,
) -> Opened:
    """Opens a set of tables that feeds every input of the model, or just the input `only_input`.

    With `measures`, the preparation also gets the statistics for `standardize`.
    """
    opening = _for_one_input(opening, only_input)
    preparation = opening.preparation
    source = open_source(paths, keys, opening)
    if recipe := preparation.table:
        parsed = follow_recipe(source, recipe, opening)
    else:
        recipe, parsed = make_recipe(source, opening)
    table = Table(parsed, recipe, opening, keys).without_dropped_rows()
    table = table.in_recordings(source)
    starts = table.starts()
    labels, preparation = table.labels()
    kept, held_out = table.samples(labels)
    if opening.is_training and not preparation.table:
        table = table.with_fills(kept)
    inputs = table.inputs()
    if measures:
        statistics = table.statistics(inputs, kept, is_robust=measures == "robust")
        preparation = replace(preparation, statistics=statistics)
    kept = table.without_unlabelled(kept)
    if held_out:
        held_out = table.without_unlabelled(held_out)

    windows = [array.windows(recipe.window).take(starts) for array in inputs]
    if recipe.reconstruct and opening.labelled:
        labels = [fit_reconstruction(windows, opening.ports)]
    whole = Dataset(list(map(Column, windows)), list(map(Column, labels)))
    preparation = replace(preparation, table=table.recipe)
    names = sample_names(table.parsed.values, kept, recipe.window)
    opened = Opened.of(whole, kept, held_out, preparation, names)
    if not opening.is_to_predict:
        subject = grouping_for(source, table.recipe, opening.is_training).subject
        return opened._replace(subjects=partial(subjects_in, source, subject, opening.files))
    identifiers = sample_identifiers(source, table.recipe, kept, table.recordings, opening)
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
    recordings: Recordings | None = None  # if it has them, `parsed` is in their order
    carried: Parsed | None = None  # the rows for the inputs, with `missing = previous`

    @property
    def missing(self) -> str:
        return self.keys.missing or self.recipe.missing

    @property
    def fills_gaps(self) -> bool:
        return self.missing in ("median", "mark", "previous")

    @property
    def is_sequence(self) -> bool:
        return self.recipe.is_sequence

    @property
    def span(self) -> int:
        """The number of rows from a sample's first row to its last label's row, inclusive."""
        if self.opening.labelled:
            return self.recipe.window + self.recipe.horizon + (self.recipe.steps or 1) - 1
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

    def in_recordings(self, source: Source) -> "Table":
        """Sorts the rows into recordings, if windows, gaps or the split depend on those."""
        opening, recipe, split = self.opening, self.recipe, self.opening.split
        grouping = grouping_for(source, recipe, opening.is_training)
        if opening.is_training:
            recipe = replace(recipe, grouping=grouping if grouping != Grouping() else None)
        is_carried = self.missing == "previous"
        if is_carried and not self.is_sequence:
            cause = "`missing = previous` is for windows, whose rows follow each other in time"
            raise InputError(source.path, cause, KeyHint("Use {}.", ("missing", "median")))
        if self.is_sequence:
            looks_back = bool(split and split.kind == "future")
            matters = any((grouping.names, grouping.time, source.tables, is_carried, looks_back))
        else:
            matters = bool(split and grouping.names)
            grouping = replace(grouping, time="", clock=None)
        if not matters:
            return replace(self, recipe=recipe)
        found = find_recordings(source, self.parsed, grouping, opening.listener, opening.files)
        check_order(source, found)
        if not {*grouping.recording} & {label.name for label in recipe.labels}:
            report_breaks(source, found, opening.listener)  # else a change of class is a gap too
        if opening.is_training and self.is_sequence and recipe.grouping:
            recipe = replace(recipe, grouping=found.grouping)
        parsed = sorted_rows(self.parsed, found, opening.files)
        carried = carried_forward(parsed, found, opening.files) if is_carried else None
        return replace(self, parsed=parsed, recipe=recipe, recordings=found, carried=carried)

    def starts(self) -> range:
        """The rows at which a sample would start, if nothing divided the table."""
        rows = self.parsed.values
        if rows.count < self.span:
            cause = f"it has {rows.count} row(s), but a sample takes {self.span}"
            raise InputError(rows.name, cause)
        return range(rows.count - self.span + 1)

    def samples(self, labels: list[StoredArray]) -> tuple[Rows, Rows | None]:
        """Returns the samples to use, and those held out for validation."""
        split, files, span = self.opening.split, self.opening.files, self.span
        hop, found = self.keys.hop or self.recipe.hop, self.recordings
        every = range(0, self.starts().stop, hop)
        if found:
            check_lengths(found, span, self.opening.listener)
        if not split:
            return window_starts(found, span, hop, files) if found else every, None
        port = self.opening.ports.labels[0]
        if not found:
            return divide(split, every, (labels or [self.parsed.values])[0], port, files, span)
        if split.kind != "random":
            label_rows = max(self._label_lengths) if self.recipe.horizon else span
            return divide_in_time(split, found, span, hop, label_rows, files)
        classes = labels[0] if labels and has_one_class(port) else None
        return divide_groups(split, found, span, hop, classes, files)

    def labels(self) -> tuple[list[StoredArray], Preparation]:
        """Returns each output's labels for a sample at every row, and the named preparation."""
        features, preparation = self.recipe.labels, self.opening.preparation
        if not self.opening.labelled or self.recipe.reconstruct:
            classes = features[0].categories if features else []
            return [], replace(preparation, classes=preparation.classes or classes)
        lengths = self._label_lengths
        if (steps := self.recipe.steps or 1) > 1:
            check_steps(features, steps, self.opening.ports.labels, self.parsed.values.name)
        ports = list(map(row_port, self.opening.ports.labels, lengths))
        groups = assign_labels(features, ports, self.parsed.values.name)
        arrays = list(map(self._label, groups, ports, lengths))
        return arrays, with_label_names(preparation, groups[0], ports[0])

    @property
    def _label_lengths(self) -> list[int]:
        """The label rows of each output: the `steps`, the window if it is that high, or one."""
        window, ports = self.recipe.window, self.opening.ports.labels
        if self.recipe.steps:
            return [self.recipe.steps] * len(ports)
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
            parsed = self.carried or self.parsed
            encoded.append(encode(parsed, features, filling, check, key, self.opening.files))
        filled = [each.filled for each in encoded if each.filled.first]
        if fills_everything and filled:
            self.opening.listener.notice(_fill_notice(filled))
        if fills_everything and self.carried:
            columns = {each.name: each for each in self.recipe.features}.values()
            if empty := sum(count_missing(self.parsed, each) for each in columns):
                name = self.parsed.values.name
                self.opening.listener.notice(
                    f"{name}: {empty:,} empty cell(s) repeat the last value."
                )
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
