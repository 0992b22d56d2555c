"""Decides whether a starter model predicts a table's label as classes or as numbers."""

from nntcli.data.counts import MAX_NUMBERED_CLASSES, are_counts, named_as
from nntcli.data.tables.cells import may_be_grouped, why_no_number
from nntcli.data.tables.identifiers import is_identifier_name
from nntcli.data.tables.source import Source
from nntcli.data.tables.starter.survey import ColumnFacts, TableFacts, is_rare
from nntcli.data.task import Target, TaskKind
from nntcli.errors import InputError


def find_target(
    source: Source, table: TableFacts, labels: list[ColumnFacts], task_kind: TaskKind | None
) -> tuple[Target, bool]:
    """Returns the target, and whether the label must be listed in `categories`.

    That is so when its classes are numbers other than 0, 1, 2 and so on.
    """
    for label in labels:
        _check_label(source, table, label)
    label, numbers = labels[0], table.label_numbers
    if texts := [each for each in labels if each.categories]:
        if task_kind == "regression" or len(labels) > 1:
            cause = f"the column '{texts[0].name}' holds text, such as '{texts[0].categories[0]}'"
            raise InputError(
                source.path, cause, "A regression needs numbers: name another --label."
            )
        return Target(len(label.categories)), False
    if task_kind:
        are_classes = task_kind == "classification"
    else:
        are_classes = not source.keys.horizon and len(labels) == 1 and _are_classes(label, table)
    if not are_classes:
        return Target(len(labels), has_classes=False), False
    if len(labels) > 1:
        cause = "a classification has one column of classes, but several labels are named"
        raise InputError(source.path, cause, "Name one, or use --task regression.")
    if not numbers or 2 * len(numbers) > max(table.rows, 4):
        cause = f"the column '{label.name}' has too many different numbers to hold classes"
        raise InputError(source.path, cause, "Name another --label, or use --task regression.")
    return Target(len(numbers)), sorted(numbers) != list(range(len(numbers)))


def _check_label(source: Source, table: TableFacts, label: ColumnFacts) -> None:
    bad = label.bad_numbers
    if bad and not label.is_date and (bad.amounts or not is_rare(bad.total, table.rows)):
        where = source.place(bad.line, label.name)
        cause, hint = why_no_number(bad.cell, source.layout.decimal)
        if may_be_grouped(bad.cell):
            raise InputError(where, cause, hint)
        raise InputError(where, cause, "Fix the cell, or name another --label.")
    if label.categories:
        is_unsuitable = label.is_unique or label.is_free_text
    else:  # numbers that look like an identifier are a label only if the user names them
        is_unsuitable = not source.keys.label and (
            label.is_unique or is_identifier_name(label.name)
        )
    if is_unsuitable or label.is_date or label.is_constant:
        cause = f"the column '{label.name}' holds neither classes nor numbers to predict"
        advice = "Name the one to predict with --label."
        if is_unsuitable and label.categories:
            advice += " A language model learns answers from columns named prompt and completion."
        raise InputError(source.path, cause, advice)


def _are_classes(label: ColumnFacts, table: TableFacts) -> bool:
    """Numbers are classes if they are few, whole, repeated, and do not look like counts."""
    numbers = table.label_numbers
    if not 2 <= len(numbers) <= numbers.total() / 3 or any(number % 1 for number in numbers):
        return False
    are_few, by_name = len(numbers) <= MAX_NUMBERED_CLASSES, named_as(label.name)
    if by_name == "classification":
        return are_few or not are_counts(numbers, table.is_linear)
    if by_name == "regression":
        return len(numbers) == 2
    return are_few and not are_counts(numbers, table.is_linear)
