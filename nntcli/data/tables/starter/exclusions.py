"""Decides which of a table's columns a starter model leaves out, and why."""

import re
from collections.abc import Sequence

from nntcli.data.counts import words_of
from nntcli.data.listener import Listener
from nntcli.data.tables.cells import may_be_grouped, why_no_number
from nntcli.data.tables.columns import stated_positions, text_positions
from nntcli.data.tables.identifiers import is_identifier_name
from nntcli.data.tables.parsing import MAX_CATEGORIES, BadNumbers
from nntcli.data.tables.source import Source
from nntcli.data.tables.starter.survey import (
    MAX_ONE_HOT,
    ColumnFacts,
    TableFacts,
    is_rare,
    marks_gaps,
)
from nntcli.errors import InputError, KeyHint
from nntcli.wording import listed

MIN_FILLED_CELLS = 100

IDENTIFIER, DATE, COPY = "an identifier", "a date or a time", "a copy of the label"
ADDRESS_WORDS = {"phone", "telephone", "tel", "mobile", "fax", "ip"}


def reasons_to_leave_out(
    source: Source, table: TableFacts, labels: Sequence[int]
) -> dict[int, str]:
    """Maps the position of each column but the labels to its reason, or to "" for an input."""
    columns = [column for column in table.columns if column.position not in labels]
    if source.keys.columns:
        return {column.position: "" for column in columns}
    stated = {*text_positions(source), *stated_positions(source, "dates")}
    reasons = {column.position: "" for column in columns}
    for column in columns:
        if column.position not in stated:
            reasons[column.position] = _why_left_out(source, column, table)
    copies = [n for n, reason in reasons.items() if reason == COPY]
    if source.keys.horizon or (all(reasons.values()) and len(copies) == 1):
        # A copy is no leak in a forecast, which sees only the past, or if it is the only input.
        reasons |= dict.fromkeys(copies, "")
    inputs = [column for column in columns if not reasons[column.position]]
    total = sum(len(each.categories) for each in table.columns if not reasons.get(each.position))
    for column in sorted(inputs, key=lambda column: -len(column.categories)):
        if total > MAX_CATEGORIES:
            reasons[column.position] = f"a table may have {MAX_CATEGORIES:,} categories in all"
            total -= len(column.categories)
    return reasons


def _why_left_out(source: Source, column: ColumnFacts, table: TableFacts) -> str:
    rows, bad = table.rows, column.bad_numbers
    if column.is_date:
        if column.is_constant or not column.is_read_as_dates or column.orders_label:
            return DATE
        return COPY if column.is_copy else _if_mostly_empty(source, column, rows)
    if column.is_unique or is_identifier_name(column.name):
        return IDENTIFIER
    if bad and words_of(column.name) & ADDRESS_WORDS:
        return IDENTIFIER
    are_missing = source.keys.bad_numbers == "missing"
    if bad and (may_be_grouped(bad.cell) or (_are_mostly_amounts(bad, rows) and not are_missing)):
        # These are real numbers that we cannot parse. An error is better than dropping them.
        where = source.place(bad.line, column.name)
        raise InputError(where, *why_no_number(bad.cell, source.layout.decimal))
    # An invalid cell without digits, such as None or -, is more likely a missing value.
    if bad and 4 * bad.total > rows and re.search(r"\d", bad.cell):
        return (
            f"it mixes numbers and text, such as {bad.cell[:40]!r} on {source.line_name(bad.line)}"
        )
    if column.is_copy:
        return COPY
    if column.is_constant:
        if len(column.categories) == 1 and column.spellings > 1:
            return "always the same, unless `case_sensitive` is set"
        return "always the same"
    max_categories = MAX_CATEGORIES if column.is_index else min(MAX_ONE_HOT, max(rows // 3, 4))
    if column.is_free_text or len(column.categories) > max_categories:
        return "too many different texts"
    return _if_mostly_empty(source, column, rows)


def _if_mostly_empty(source: Source, column: ColumnFacts, rows: int) -> str:
    """With its gaps marked, a column is of use as long as it has enough values to learn from."""
    filled = rows - column.empty
    if marks_gaps(source.keys) and filled >= MIN_FILLED_CELLS:
        return ""
    return "mostly empty" if column.empty > filled else ""


def no_input_error(source: Source, reasons: dict[int, str]) -> InputError:
    left_out = [f"'{source.layout.names[n]}' is {reason}" for n, reason in reasons.items()]
    cause = "no column is left to predict from"
    if left_out:
        cause += f" (left out: {listed(left_out, 5, '; ')})"
    template = "To predict the label from its own past, use --task forecast. Or list inputs in {}."
    hint = KeyHint(template, "columns")
    return InputError(source.path, cause, hint)


def warn_of_leaks(
    source: Source, table: TableFacts, reasons: dict[int, str], listener: Listener
) -> None:
    """Gives a notice for columns that leak the label, which are easy to miss in the roles."""
    leaks = []
    for column in table.columns:
        reason = reasons.get(column.position)
        if reason == COPY:
            leaks.append(f"'{column.name}' ({COPY})")
        elif reason == IDENTIFIER and column.is_unique and not column.categories:
            leaks.append(f"'{column.name}' (it numbers the rows)")
        elif reason == DATE and column.orders_label:
            leaks.append(f"'{column.name}' (each class has its own stretches of time)")
    if leaks:
        listener.notice(
            f"{source.path}: left out {listed(leaks, 5)}, which could give the label away."
        )


def _are_mostly_amounts(bad: BadNumbers, rows: int) -> bool:
    return not is_rare(bad.amounts, rows) and 2 * bad.amounts > bad.total
