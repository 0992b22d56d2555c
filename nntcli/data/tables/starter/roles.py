"""Gives each column its role in a starter model, and finds the keys that express those roles."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from nntcli import system
from nntcli.config.data_sets import TableKeys
from nntcli.config.values import Shape
from nntcli.data.listener import Listener
from nntcli.data.tables.cells import folded
from nntcli.data.tables.columns import ignored_positions, label_positions, stated_positions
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
from nntcli.data.tables.starter.survey import ColumnFacts, TableFacts, describe_table, marks_gaps
from nntcli.data.tables.starter.targets import find_target
from nntcli.data.task import Target, Task, TaskKind
from nntcli.errors import InputError

MAX_DEFAULT_WINDOW = 24


def table_task(path: Path, keys: TableKeys, task_kind: TaskKind | None, listener: Listener) -> Task:
    """Inspects a table. `keys` are those that the user gave, which are kept and added to."""
    if task_kind == "forecast":
        keys = replace(keys, horizon=keys.horizon or 1)
    # In an input, treating NA as a category loses no information, whatever it means.
    keys = replace(keys, na=keys.na or "inputs")
    with ExitStack() as files:
        source = Source.open(path, keys, listener, files)
    if not (labels := label_positions(source)):
        raise InputError(path, "no column is left to predict", "Name one with --label.")
    chosen, ignored = stated_positions(source, "columns"), ignored_positions(source)
    wanted = {*labels, *(n for n in chosen or source.positions if n not in ignored)}
    table = _describe(source, sorted(wanted), labels, listener)
    columns = {column.position: column for column in table.columns}
    target, label_columns = _target_of(source, table, labels, task_kind, listener)
    columns |= {column.position: column for column in label_columns}

    reasons = reasons_to_leave_out(source, table, labels)
    kept = [n for n, reason in reasons.items() if not reason]
    if not (task_kind or keys.dates or chosen) and all(columns[n].is_date for n in kept):
        # Values with only their times are a series, which the calendar alone predicts poorly.
        reasons |= dict.fromkeys(kept, DATE)
    inputs = [columns[n] for n, reason in reasons.items() if not reason]
    inputs += [columns[n] for n in labels if keys.horizon and (n in chosen or not chosen)]
    if not inputs:
        raise no_input_error(source, reasons)
    warn_of_leaks(source, table, reasons, listener)
    roles = {n: f"left out: {reasons.get(n, 'as the keys say')}" for n in source.positions}
    roles |= {column.position: _input_role(column) for column in inputs}
    roles |= {n: _label_role(columns[n], target) for n in labels}

    window = keys.window
    if keys.horizon and window == 1:
        window = min(max(table.rows // 20, 2), MAX_DEFAULT_WINDOW)
    labelled = table.rows - max(columns[n].empty for n in labels)
    found = _training_keys(source, inputs, [columns[n] for n in labels], reasons, window)
    by_position = {column.position: column for column in inputs}
    in_order = (n for n in dict.fromkeys(chosen or source.positions) if n in by_position)
    features = [feature for n in in_order for feature in by_position[n].inputs]
    if window == 1 and arranged(features, is_grouped=True) != arranged(features, is_grouped=False):
        found["group_inputs"] = True
    return Task(
        samples=max((labelled - window - keys.horizon) // (keys.hop or 1) + 1, 1),
        shape=Shape(1, window, sum(each.width for each in features if not each.is_index)),
        target=target,
        sets={"train_set": found},
        roles={source.layout.names[n]: role for n, role in roles.items()},
        is_sequence=window > 1,
        class_counts=table.class_counts if target.has_classes else {},
        numbers=sum(each.is_number for each in features) if window == 1 else None,
        index_sizes=tuple(len(each.categories) for each in features if each.is_index),
    )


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
    found = _training_keys(source, [], columns, {}, window=1)
    return Task(samples, Shape(1, 1, 1), target, {"train_set": found}, roles)


def _target_of(
    source: Source,
    table: TableFacts,
    labels: list[int],
    task_kind: TaskKind | None,
    listener: Listener,
) -> tuple[Target, list[ColumnFacts]]:
    """Returns the target, and the labels' columns as training will read them."""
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
    window: int,
) -> dict[str, Any]:
    """Returns the keys for train_set, without those whose defaults are right."""
    keys, used = source.keys, inputs + labels
    filling = "mark" if marks_gaps(keys) and any(column.empty for column in inputs) else "median"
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
        "window": window if window > 1 else None,
        "horizon": keys.horizon,
    }
    return {key: value for key, value in found.items() if value}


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
