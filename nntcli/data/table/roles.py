"""Gives each column of a table its role in a starter model, and finds the keys that say so."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from nntcli import system
from nntcli.config.data_sets import TableKeys
from nntcli.config.values import Shape
from nntcli.data.counts import are_counts, named_as, words_of
from nntcli.data.listener import Listener
from nntcli.data.preparation import encoded_width
from nntcli.data.stored import table_place
from nntcli.data.table.cells import folded, may_be_grouped, why_no_number
from nntcli.data.table.columns import ignored_positions, label_positions, stated_positions
from nntcli.data.table.description import RARE, ColumnFacts, TableFacts, describe_table
from nntcli.data.table.identifiers import is_identifier_name
from nntcli.data.table.parsing import MOST_CATEGORIES, BadNumbers
from nntcli.data.table.source import Source
from nntcli.data.task import Job, Target, Task
from nntcli.errors import InputError
from nntcli.wording import listed

MOST_INPUT_CATEGORIES = 100
MOST_NUMBERED_CLASSES = 30
MOST_WINDOW = 24

IDENTIFIER, DATE, COPY = "an identifier", "a date or a time", "a copy of the label"
ADDRESS_WORDS = {"phone", "telephone", "tel", "mobile", "fax", "ip"}
STATED = "as the keys say"


def table_task(path: Path, keys: TableKeys, job: Job | None, listener: Listener) -> Task:
    """`keys` are those that the user has stated. They stand, and are added to."""
    if job == "forecast":
        keys = replace(keys, horizon=keys.horizon or 1)
    # Whatever NA means in an input, as a category of its own it loses nothing.
    keys = replace(keys, na=keys.na or "inputs")
    with ExitStack() as files:
        source = Source.open(path, keys, listener, files)
    labels, ignored = label_positions(source), ignored_positions(source)
    chosen = stated_positions(source, "columns")
    wanted = {*labels, *(n for n in chosen or source.positions if n not in ignored)}
    for position in wanted:
        source.position(source.layout.names[position], "")  # refuses a name that two columns have
    if not labels:
        raise InputError(path, "no column is left to predict", "Name one with --label.")
    table = _describe(source, sorted(wanted), labels, listener)
    columns = {column.position: column for column in table.columns}
    target, numbers_are_names = _target(source, table, [columns[n] for n in labels], job)
    if numbers_are_names:  # training will count their spellings, not their values
        relisted = replace(keys, categories=tuple(_names(source, labels)))
        [as_names] = _describe(replace(source, keys=relisted), labels, labels, listener).columns
        target = Target(len(as_names.categories))
    reasons = _reasons(source, table, labels)
    inputs = [columns[n] for n, reason in reasons.items() if not reason]
    inputs += [columns[n] for n in labels if keys.horizon and (n in chosen or not chosen)]
    if not inputs:
        raise _no_input(source, reasons)
    _tell_of_left_out(
        source, [(columns[n], reason) for n, reason in reasons.items() if reason], listener
    )

    used = [*inputs, *(columns[n] for n in labels)]
    window = keys.window
    if keys.horizon and window == 1:
        window = min(max(table.rows // 20, 2), MOST_WINDOW)
    as_text = [column.position for column in used if column.is_relisted]
    if numbers_are_names:
        as_text += labels
    identifiers = [n for n, reason in reasons.items() if reason in (IDENTIFIER, DATE)]
    others = [n for n, reason in reasons.items() if reason not in ("", IDENTIFIER, DATE)]
    found = {
        "label": _names(source, labels),
        "identifiers": _names(source, stated_positions(source, "identifiers") + identifiers),
        "ignore": _names(source, stated_positions(source, "ignore") + others),
        "categories": _names(source, stated_positions(source, "categories") + as_text),
        "na": keys.na if any("na" in map(folded, each.categories) for each in used) else None,
        "missing": keys.missing or ("median" if any(each.empty for each in used) else None),
        "bad_numbers": "missing" if any(each.bad_numbers for each in used) else None,
        "window": window if window > 1 else None,
        "horizon": keys.horizon,
    }
    widths = {column.position: encoded_width(column.categories) for column in inputs}
    if numbers_are_names and labels[0] in widths:
        widths[labels[0]] = target.size
    roles = {n: f"left out: {reasons.get(n, STATED)}" for n in source.positions}
    roles |= {column.position: _input_role(column) for column in inputs}
    roles |= {n: _label_role(columns[n], target) for n in labels}
    unlabelled = max(columns[n].empty for n in labels)
    return Task(
        samples=max((table.rows - unlabelled - window - keys.horizon) // (keys.hop or 1) + 1, 1),
        shape=Shape(1, window, sum(widths.values())),
        target=target,
        sets={"train_set": {"path": path} | {key: value for key, value in found.items() if value}},
        roles={source.layout.names[n]: role for n, role in roles.items()},
        is_sequence=window > 1,
    )


def _describe(
    source: Source, wanted: list[int], labels: list[int], listener: Listener
) -> TableFacts:
    return system.run_in_child(lambda: describe_table(source, wanted, labels, listener))


def _target(
    source: Source, table: TableFacts, labels: list[ColumnFacts], job: Job | None
) -> tuple[Target, bool]:
    """And whether the label's numbers are names of classes, to be listed in `categories`."""
    for label in labels:
        _check_label(source, table, label)
    label, numbers = labels[0], table.label_numbers
    if texts := [each for each in labels if each.categories]:
        if job == "regression" or len(labels) > 1:
            cause = f"the column '{texts[0].name}' holds text, such as '{texts[0].categories[0]}'"
            raise InputError(
                source.path, cause, "A regression needs numbers: name another --label."
            )
        return Target(len(label.categories)), False
    are_classes = job == "classification" or (
        not (job or source.keys.horizon) and len(labels) == 1 and _are_classes(label, table)
    )
    if not are_classes:
        return Target(len(labels), has_classes=False), False
    if len(labels) > 1:
        cause = "a classification has one column of classes, but several labels are named"
        raise InputError(source.path, cause, "Name one, or use --task regression.")
    if not numbers or 2 * len(numbers) > max(table.rows, 4):
        cause = f"the column '{label.name}' has too many different numbers to be one of classes"
        raise InputError(source.path, cause, "Name another --label, or use --task regression.")
    return Target(len(numbers)), sorted(numbers) != list(range(len(numbers)))


def _check_label(source: Source, table: TableFacts, label: ColumnFacts) -> None:
    bad = label.bad_numbers
    if bad and not label.is_date and (bad.amounts or _has_too_many(bad.total, table.rows)):
        where = table_place(source.path, bad.line, label.name)
        cause, hint = why_no_number(bad.cell, source.layout.decimal)
        if not may_be_grouped(bad.cell):
            hint = "Fix the cell, or name another --label."
        raise InputError(where, cause, hint)
    # Any number may be a user's target, but a last column that only looks like one is none.
    is_unfit = label.is_unique or is_identifier_name(label.name)
    if label.categories:
        is_unfit = label.is_unique or label.is_free_text
    elif source.keys.label:
        is_unfit = False
    if is_unfit or label.is_date or label.is_constant:
        cause = f"the column '{label.name}' holds neither classes nor numbers to predict"
        raise InputError(source.path, cause, "Name the one to predict with --label.")


def _are_mostly_amounts(bad: BadNumbers, rows: int) -> bool:
    return _has_too_many(bad.amounts, rows) and 2 * bad.amounts > bad.total


def _has_too_many(bad_cells: int, rows: int) -> bool:
    return bad_cells > max(RARE * rows, 1)


def _are_classes(label: ColumnFacts, table: TableFacts) -> bool:
    """Numbers are classes if they are whole, few, each come several times, and count nothing."""
    numbers = table.label_numbers
    if not 2 <= len(numbers) <= numbers.total() / 3 or any(number % 1 for number in numbers):
        return False
    are_few, job = len(numbers) <= MOST_NUMBERED_CLASSES, named_as(label.name)
    if job == "classification":
        return are_few or not are_counts(numbers, table.is_steady)
    if job == "regression":
        return len(numbers) == 2
    return are_few and not are_counts(numbers, table.is_steady)


def _reasons(source: Source, table: TableFacts, labels: Sequence[int]) -> dict[int, str]:
    """Why each column but the labels is left out; empty for an input."""
    columns = [column for column in table.columns if column.position not in labels]
    if source.keys.columns:
        return {column.position: "" for column in columns}
    listed_as_text = set(stated_positions(source, "categories"))
    reasons = {
        column.position: ""
        if column.position in listed_as_text
        else _why_left_out(source, column, table)
        for column in columns
    }
    copies = [n for n, reason in reasons.items() if reason == COPY]
    if source.keys.horizon or (all(reasons.values()) and len(copies) == 1):
        # A forecast sees only the past. And a table of just x and f(x) is there to learn f.
        reasons |= dict.fromkeys(copies, "")
    inputs = [column for column in columns if not reasons[column.position]]
    total = sum(len(each.categories) for each in table.columns if not reasons.get(each.position))
    for column in sorted(inputs, key=lambda column: -len(column.categories)):
        if total > MOST_CATEGORIES:
            reasons[column.position] = f"a table may have {MOST_CATEGORIES:,} categories in all"
            total -= len(column.categories)
    return reasons


def _why_left_out(source: Source, column: ColumnFacts, table: TableFacts) -> str:
    rows, bad = table.rows, column.bad_numbers
    if column.is_date:
        return DATE
    if column.is_unique or is_identifier_name(column.name):
        return IDENTIFIER
    if bad and words_of(column.name) & ADDRESS_WORDS:
        return IDENTIFIER
    are_missing = source.keys.bad_numbers == "missing"
    if bad and (may_be_grouped(bad.cell) or (_are_mostly_amounts(bad, rows) and not are_missing)):
        # These are numbers, and likely to matter. Leaving them out would hide that.
        where = table_place(source.path, bad.line, column.name)
        raise InputError(where, *why_no_number(bad.cell, source.layout.decimal))
    if bad and 4 * bad.total > rows and re.search(r"\d", bad.cell):  # unlike None or -
        return f"it mixes numbers and text, such as {bad.cell[:40]!r} on line {bad.line}"
    if column.is_copy:
        return COPY
    if column.is_constant:
        is_merged = len(column.categories) == 1 and column.spellings > 1
        return "always the same" + (", unless `case_sensitive` is set" if is_merged else "")
    if column.is_free_text or len(column.categories) > min(
        MOST_INPUT_CATEGORIES, max(rows // 3, 4)
    ):
        return "too many different texts"
    return "mostly empty" if column.empty > rows / 2 else ""


def _no_input(source: Source, reasons: dict[int, str]) -> InputError:
    left_out = [f"'{source.layout.names[n]}' is {reason}" for n, reason in reasons.items()]
    cause = "no column is left to predict from"
    if left_out:
        cause += f" (left out: {listed(left_out, 5, '; ')})"
    hint = (
        "To predict the label from its own past, use --task forecast. Or list inputs in 'columns'."
    )
    return InputError(source.path, cause, hint)


def _tell_of_left_out(
    source: Source, left_out: list[tuple[ColumnFacts, str]], listener: Listener
) -> None:
    """Of those that would give the label away, which is easy to miss in the table of roles."""
    leaks = [
        f"'{column.name}' ({'it numbers the rows' if reason == IDENTIFIER else reason})"
        for column, reason in left_out
        if reason == COPY or (reason == IDENTIFIER and column.is_unique and not column.categories)
    ]
    if leaks:
        listener.notice(
            f"{source.path}: left out {listed(leaks, 5)}, which could give the label away."
        )


def _names(source: Source, positions: Sequence[int]) -> list[str]:
    """A list in a model file cannot hold every name; such a column goes by its number."""
    names = {n: source.layout.names[n] for n in positions}
    for position, name in names.items():
        if re.search(r"[,\[\]]", name):
            names[position] = number = str(position + 1)
            if source.find(number):
                cause = (
                    f"the column {name!r} has to go by its number, but another is named {number}"
                )
                raise InputError(source.path, cause, "Rename one of them.")
    return list(names.values())


def _input_role(column: ColumnFacts) -> str:
    kind = f"{len(column.categories)} categories" if column.categories else "a number"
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
