"""Reports scores as text or JSON, and checks them against `--require`."""

from collections.abc import Callable, Mapping, Sequence
from heapq import nlargest, nsmallest
from itertools import permutations
from math import isnan

from nntcli.cli.display.json_report import Rows
from nntcli.cli.display.styles import BAD, FAINT, GOOD, STRONG, Line, Styled
from nntcli.cli.output import Output
from nntcli.data.dataset import Dataset
from nntcli.errors import UnmetError
from nntcli.training.metrics import Metric, Requirement
from nntcli.training.scoring import Score
from nntcli.training.tallies import Classes, Counts

ClassNamer = Callable[[int], str]

MAX_SHOWN_CLASSES, MAX_SHOWN_MISTAKES = 20, 10
MAX_MATRIX_CLASSES = 12
MAX_NAME_WIDTH, MAX_TITLE_WIDTH, MATRIX_WIDTH = 42, 24, 72
MIN_NAME_WIDTH = 10
CORNER = "Actual \\ predicted"

FIXED_POINT_FROM, FIXED_POINT_BELOW = 1e-3, 1e4


def loss_text(loss: float) -> str:
    """Formats a loss with four decimals, or in scientific notation if it is tiny or huge."""
    if loss == 0 or FIXED_POINT_FROM <= abs(loss) < FIXED_POINT_BELOW:
        return f"{loss:.4f}"
    return f"{loss:.3e}"


def metric_text(name: str, value: float) -> str:
    return f"{value:.2%}" if name.endswith("accuracy") else f"{value:.5g}"


def brief_metrics(score: Score) -> dict[str, float]:
    """Returns the metrics without the baseline accuracy and the balanced accuracy."""
    return {name: value for name, value in score.metrics.items() if not name.endswith("_accuracy")}


def score_fields(score: Score, is_brief: bool = False) -> list[Line]:
    fields: list[Line] = [["loss ", Styled(loss_text(score.loss), STRONG)]]
    for name, value in (brief_metrics(score) if is_brief else score.metrics).items():
        text = metric_text(name, value)
        if name == "baseline_accuracy":
            fields[-1] = [*fields[-1], f" (baseline {text})"]
        else:
            fields.append([f"{name.removesuffix('_accuracy')} ", Styled(text, STRONG)])
    return fields


def report_texts(output: Output, sets: Mapping[str, Dataset]) -> None:
    """For --json, how many texts of each set's file were cut or left out. Notices say so too."""
    for name, dataset in sets.items():
        if texts := dataset.texts:
            counts = {"cut": texts.cut, "left_out": texts.left_out}
            output.report.setdefault("texts", {})[name] = counts


def report_classes(output: Output, classes: Classes, name_of: ClassNamer) -> None:
    """Reports each class's precision and recall, and the confusion matrix."""
    if output.as_json:
        rows = output.report["classes"] = Rows()
        for number in range(classes.count):
            shares = {"precision": classes.precision(number), "recall": classes.recall(number)}
            rows.append({"name": name_of(number), **shares, "count": classes.actual.item(number)})
        if classes.confusion is not None:
            output.report["confusion"] = classes.confusion.tolist()
        return
    if output.is_plain:  # a terminal wraps long names instead
        name_of = _shortened(name_of)
    _show_classes(output, classes, name_of)
    if classes.confusion is not None:
        show = _show_matrix if classes.count <= MAX_MATRIX_CLASSES else _show_mistakes
        show(output, classes.confusion, name_of)


def _show_classes(output: Output, classes: Classes, name_of: ClassNamer) -> None:
    shown: Sequence[int] = range(classes.count)
    output.line("")
    if classes.count > MAX_SHOWN_CLASSES:
        shown = nsmallest(MAX_SHOWN_CLASSES, filter(classes.actual.item, shown), classes.recall)
        output.line(f"The {len(shown)} of {classes.count:,} classes with the lowest recall:")
    rows = (
        (
            name_of(number),
            _percent(classes.precision(number)),
            _percent(classes.recall(number)),
            f"{classes.actual[number]:,}",
        )
        for number in shown
    )
    output.table(("Class", ">Precision", ">Recall", ">Count"), rows)


def _show_matrix(output: Output, confusion: Counts, name_of: ClassNamer) -> None:
    names = list(map(name_of, range(len(confusion))))
    if output.is_plain:
        title_width = min(MATRIX_WIDTH // len(names) - 2, MAX_TITLE_WIDTH)
        titles, blocks = [_short(name, title_width) for name in names], [range(len(names))]
        names = [_short(name, MAX_TITLE_WIDTH) for name in names]
    else:
        names, titles, blocks = _fit_matrix(names, confusion, output.width)
    for columns in blocks:
        rows = (
            (name, *(_count_cell(confusion, actual, predicted) for predicted in columns))
            for actual, name in enumerate(names)
        )
        output.table([CORNER, *(f">{titles[column]}" for column in columns)], rows)


def _fit_matrix(
    names: list[str], confusion: Counts, width: int
) -> tuple[list[str], list[str], list[range]]:
    """Splits a confusion matrix into tables that fit the width.

    Returns the row names, the column titles, and the range of columns in each table.
    """
    digits, count = len(str(confusion.max())), len(names)
    name_width = max(map(len, [CORNER, *names]))
    if name_width + sum(2 + max(len(name), digits) for name in names) <= width:
        return names, names, [range(count)]
    numbers = [str(number) for number in range(count)]
    per_table = max((width - MIN_NAME_WIDTH) // (2 + max(digits, len(numbers[-1]))), 1)
    blocks = [range(start, min(start + per_table, count)) for start in range(0, count, per_table)]
    if names != numbers:
        names = [f"{number} {name}" for number, name in enumerate(names)]
    return names, numbers, blocks


def _count_cell(confusion: Counts, actual: int, predicted: int) -> Styled:
    if not (count := confusion.item(actual, predicted)):
        return Styled("0", FAINT)
    return Styled(str(count), GOOD if actual == predicted else BAD)


def _show_mistakes(output: Output, confusion: Counts, name_of: ClassNamer) -> None:
    pairs = filter(confusion.item, permutations(range(len(confusion)), 2))
    rows = [
        (name_of(actual), name_of(predicted), f"{confusion[actual, predicted]:,}")
        for actual, predicted in nlargest(MAX_SHOWN_MISTAKES, pairs, confusion.item)
    ]
    if rows:
        output.table(("Actual", "Most often mistaken for", ">Count"), rows)


def _shortened(name_of: ClassNamer) -> ClassNamer:
    return lambda number: _short(name_of(number), MAX_NAME_WIDTH)


def _short(name: str, width: int) -> str:
    return name if len(name) <= width else f"{name[: width - 1]}~"


def _percent(share: float) -> str:
    return "-" if isnan(share) else f"{share:.1%}"


def enforce(
    output: Output, requirements: Sequence[Requirement], value_of: Callable[[Metric], float]
) -> None:
    """Reports each `--require` condition, and raises UnmetError if any is not met."""
    verdicts, unmet = [], []
    for requirement in requirements:
        value = value_of(requirement.metric)
        is_met = requirement.is_met_by(value)
        verdicts.append({"require": requirement.text, "value": value, "met": is_met})
        text = f"{requirement.text} (it is {value:.6g})"
        if is_met:
            output.lines([[Styled("Met:", GOOD), f" {text}."]])
        else:
            unmet.append(text)
    if verdicts:
        output.report["requirements"] = verdicts
    if unmet:
        raise UnmetError("", f"Not met: {'; '.join(unmet)}.")
