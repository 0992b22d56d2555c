"""Gives each column its role in a starter model, and finds the keys that express those roles."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from nntcli import system
from nntcli.config.data_sets import DataKeys
from nntcli.config.values import Shape
from nntcli.data.listener import Listener
from nntcli.data.preparation import Feature
from nntcli.data.tables.cells import folded
from nntcli.data.tables.columns import (
    ignored_positions,
    label_positions,
    names_for_key,
    stated_positions,
)
from nntcli.data.tables.dates import FIRST_PARTS
from nntcli.data.tables.derived import arranged
from nntcli.data.tables.source import Source
from nntcli.data.tables.starter.exclusions import (
    DATE,
    IDENTIFIER,
    no_input_error,
    reasons_to_leave_out,
    warn_of_leaks,
)
from nntcli.data.tables.starter.grouping import guess_grouping
from nntcli.data.tables.starter.set_paths import has_labels, set_paths
from nntcli.data.tables.starter.survey import (
    ColumnFacts,
    TableFacts,
    describe_table,
    is_one_row,
    marks_gaps,
)
from nntcli.data.tables.starter.targets import find_target
from nntcli.data.tables.starter.windows import with_windows
from nntcli.data.tables.table_sets import listed_tables, open_tables
from nntcli.data.task import Target, Task, TaskKind
from nntcli.errors import InputError

RANDOM_DATES = (
    "Rows of any date are held out, so the score may not hold for later dates. "
    "To predict the label from its own past, add --task forecast to init."
)
STATED_ROLES = (
    ("identifiers", "left out, but copied to the predictions"),
    ("time", "the time"),
    ("recording", "tells the recordings apart"),
    ("subject", "the subject, of which none is both trained on and held out"),
)


def table_task(path: Path, keys: DataKeys, task_kind: TaskKind | None, listener: Listener) -> Task:
    """Inspects a table, or a folder of them. The user's `keys` are kept and added to."""
    paths = {"train_set": path} if keys.files else set_paths(path)
    source, has_windows = _open(paths["train_set"], keys, task_kind, listener)
    labels = label_positions(source)
    if not (labels or source.keys.reconstruct):
        raise InputError(path, "no column is left to predict", "Name one with --label.")
    chosen, ignored = stated_positions(source, "columns"), ignored_positions(source)
    wanted = {*labels, *(n for n in chosen or source.positions if n not in ignored)}
    if not wanted:
        raise no_input_error(source, {})
    # A window's length is chosen later. The survey needs to know only that there is one.
    window = source.keys.window or (2 if has_windows else 1)
    surveyed = replace(source, keys=replace(source.keys, window=window))
    table = _describe(surveyed, sorted(wanted), labels, listener)
    columns = {column.position: column for column in table.columns}
    target, label_columns = _target_of(source, table, labels, task_kind, listener)
    columns |= {column.position: column for column in label_columns}

    reasons = reasons_to_leave_out(surveyed, table, labels)
    kept = [n for n, reason in reasons.items() if not reason]
    is_open = not (task_kind or has_windows or keys.dates or keys.window or chosen)
    if is_open and labels and all(columns[n].is_date for n in kept):
        # Values with only their times are a series, which the calendar alone predicts poorly.
        reasons |= dict.fromkeys(kept, DATE)
        if DATE in reasons.values() and not target.has_classes:
            return table_task(path, keys, "forecast", listener)
    inputs = [columns[n] for n, reason in reasons.items() if not reason]
    inputs += [columns[n] for n in labels if source.keys.horizon and (n in chosen or not chosen)]
    if not inputs:
        raise no_input_error(source, reasons)
    warn_of_leaks(source, table, reasons, listener)
    roles = {n: f"left out: {reasons.get(n, 'as the keys say')}" for n in source.positions}
    roles |= {n: role for key, role in STATED_ROLES for n in stated_positions(source, key)}
    roles |= {column.position: _input_role(column) for column in inputs}
    roles |= {n: _label_role(columns[n], target) for n in labels}

    samples = table.rows - max((column.empty for column in label_columns), default=0)
    task = Task(samples, Shape(1, 1, 1), target, {}, {})
    if has_windows:
        task, with_window = with_windows(task, source, table, listener)
        source = replace(source, keys=with_window)
    elif (
        len(paths) == 1 and labels and not (task_kind or target.has_classes or source.keys.subject)
    ):
        has_dates = any(column.is_read_as_dates for column in inputs)
        task = task._replace(remarks=[RANDOM_DATES] if has_dates else [])
    if source.keys.horizon and len(labels) > 1 and not chosen:
        chosen = list(dict.fromkeys(labels + [column.position for column in inputs]))
        labels_first = replace(source.keys, columns=(*names_for_key(source, chosen),))
        source = replace(source, keys=labels_first)
    found = _training_keys(source, inputs, label_columns, reasons) | {"path": paths["train_set"]}
    by_position = {column.position: column for column in inputs}
    in_order = (n for n in dict.fromkeys(chosen or source.positions) if n in by_position)
    features = [feature for n in in_order for feature in by_position[n].inputs]
    is_row = is_one_row(source.keys)
    if is_row and arranged(features, is_grouped=True) != arranged(features, is_grouped=False):
        found["group_inputs"] = True
    sets, set_roles = _other_sets(paths, source)
    return task._replace(
        shape=Shape(1, source.keys.window or 1, sum(f.width for f in features if not f.is_index)),
        sets={"train_set": found, **sets},
        roles={source.layout.names[n]: role for n, role in roles.items()} | set_roles,
        class_counts=table.class_counts if target.has_classes else {},
        numbers=sum(each.is_number for each in features) if is_row else None,
        index_sizes=tuple(len(each.categories) for each in features if each.is_index),
        label_start=_label_start(arranged(features, keys.group_inputs), label_columns),
    )


def _open(
    path: Path, keys: DataKeys, task_kind: TaskKind | None, listener: Listener
) -> tuple[Source, bool]:
    """Returns the source with the keys that group its rows, and whether samples are windows."""
    if task_kind == "forecast" or keys.steps:
        keys = replace(keys, horizon=keys.horizon or 1)
    if task_kind == "anomaly":
        if keys.horizon:
            raise InputError(
                "--task", "finding anomalies is no forecast", "Set no horizon or steps."
            )
        keys = replace(keys, reconstruct=True)
    # In an input, treating NA as a category loses no information, whatever it means.
    keys = replace(keys, na=keys.na or "inputs")
    tables = listed_tables(path, keys.files)
    with ExitStack() as files:
        source = open_tables(tables, keys, listener, files)
        guess = system.run_in_child(lambda: guess_grouping(source, task_kind != "regression"))
        return open_tables(tables, guess.keys, Listener(), files), guess.has_windows


def _other_sets(
    paths: dict[str, Path], training: Source
) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
    """Returns the keys of the validation and test sets, and the roles of all sets' paths."""
    if len(paths) == 1:
        return {}, {}
    sets, roles = {}, {}
    for name, path in paths.items():
        is_usable = name == "train_set" or has_labels(path, training)
        roles[path.name + "/" if path.is_dir() else path.name] = (
            name if is_usable else "left out: it has no labels"
        )
        if is_usable and name != "train_set":
            sets[name] = {"path": path}
    return sets, roles


def _label_start(features: list[Feature], labels: list[ColumnFacts]) -> int | None:
    """Where the labels are in a row of inputs, if they are there, side by side and in order."""
    names = [feature.name for feature in features for _ in range(feature.width)]
    wanted = [label.name for label in labels]
    if not wanted or wanted[0] not in names:
        return None
    start = names.index(wanted[0])
    return start if names[start : start + len(wanted)] == wanted else None


def labels_task(
    source: Source, labels: list[int], task_kind: TaskKind | None, listener: Listener
) -> Task:
    """Inspects only a table's labels, for a caller that knows the input itself."""
    table = _describe(source, labels, labels, listener)
    target, columns = _target_of(source, table, labels, task_kind, listener)
    names = source.layout.names
    roles = {names[n]: "left out" for n in source.positions}
    roles |= {column.name: _label_role(column, target) for column in columns}
    samples = table.rows - max(column.empty for column in columns)
    found = _training_keys(source, [], columns, {})
    return Task(samples, Shape(1, 1, 1), target, {"train_set": found}, roles)


def _target_of(
    source: Source,
    table: TableFacts,
    labels: list[int],
    task_kind: TaskKind | None,
    listener: Listener,
) -> tuple[Target, list[ColumnFacts]]:
    """Returns the target, and the labels' columns as training will read them."""
    if not labels:
        return Target(0, has_classes=False), []
    by_position = {column.position: column for column in table.columns}
    columns = [by_position[position] for position in labels]
    target, numbers_are_names = find_target(source, table, columns, task_kind)
    if not numbers_are_names:
        return target, columns
    as_categories = replace(source.keys, categories=tuple(names_for_key(source, labels)))
    [label] = _describe(replace(source, keys=as_categories), labels, labels, listener).columns
    return Target(len(label.categories)), [label._replace(needs_categories_key=True)]


def _describe(
    source: Source, wanted: list[int], labels: list[int], listener: Listener
) -> TableFacts:
    for position in wanted:
        source.check_unambiguous(source.layout.names[position])
    return system.run_in_child(lambda: describe_table(source, wanted, labels, listener))


def _training_keys(
    source: Source,
    inputs: list[ColumnFacts],
    labels: list[ColumnFacts],
    reasons: dict[int, str],
) -> dict[str, Any]:
    """Returns the keys for train_set, without those whose defaults are right."""
    keys, used = source.keys, inputs + labels
    filling = "mark" if marks_gaps(keys) and any(column.empty for column in inputs) else "median"
    if keys.horizon or keys.window not in (None, 1):
        filling = "previous"
    lists = {
        "identifiers": [n for n, reason in reasons.items() if reason in (IDENTIFIER, DATE)],
        "ignore": [n for n, reason in reasons.items() if reason not in ("", IDENTIFIER, DATE)],
        "categories": [column.position for column in used if column.needs_categories_key],
        "indices": [column.position for column in inputs if column.is_index],
        "dates": [column.position for column in inputs if column.is_read_as_dates],
    }
    found = {
        "path": source.path,
        "label": names_for_key(source, [label.position for label in labels]),
        **{
            key: names_for_key(source, [*dict.fromkeys(stated_positions(source, key) + own)])
            for key, own in lists.items()
        },
        "na": keys.na if any("na" in map(folded, each.categories) for each in used) else None,
        "missing": keys.missing or (filling if any(each.empty for each in used) else None),
        "bad_numbers": "missing" if any(each.bad_numbers for each in used) else None,
        "columns": list(keys.columns),
        "subject": keys.subject,
        "recording": list(keys.recording),
        "time": keys.time,
        "max_gap": keys.max_gap,
        "window": None if keys.window == 1 else keys.window,
        "hop": keys.hop,
        "horizon": keys.horizon,
        "steps": keys.steps,
        "reconstruct": keys.reconstruct,
    }
    return {key: value for key, value in found.items() if value}


def _input_role(column: ColumnFacts) -> str:
    kind = f"{len(column.categories)} categories" if column.categories else "a number"
    if column.is_index:
        kind += ", as an index"
    if column.is_read_as_dates:
        parts = (each.part for each in column.inputs if each.part and each.part != "missing")
        first = FIRST_PARTS.get(column.inputs[0].date_order or "any")
        kind = f"a date with the {first} first" if first else "a date"
        kind += f" ({', '.join(parts)})"
    return f"input: {kind}{_remarks(column, 'empty')}"


def _label_role(column: ColumnFacts, target: Target) -> str:
    kind = f"{target.size} classes" if target.has_classes else "a number"
    return f"label: {kind}{_remarks(column, 'row(s) without it left out')}"


def _remarks(column: ColumnFacts, empty: str) -> str:
    remarks = [", NA among them"] if "NA" in column.categories else []
    if column.empty:
        remarks.append(f", {column.empty:,} {empty}")
    if column.bad_numbers:
        remarks.append(f", counting cells such as {column.bad_numbers.cell[:40]!r}")
    return "".join(remarks)
