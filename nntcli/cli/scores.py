"""Scores, for people and as JSON."""

from collections.abc import Callable, Sequence
from heapq import nlargest, nsmallest
from itertools import permutations
from math import isnan

from nntcli.cli.json_report import Rows
from nntcli.cli.output import Output
from nntcli.training.scoring import Score
from nntcli.training.tallies import Classes, Counts

Naming = Callable[[int], str]

MOST_SHOWN_CLASSES, MOST_SHOWN_MISTAKES = 20, 10
MOST_MATRIX_CLASSES = 12
MOST_NAME_LETTERS, MATRIX_LETTERS = 24, 72

FORMS = {
    "accuracy": "  accuracy {:.2%}",
    "baseline_accuracy": " (baseline {:.2%})",
    "balanced_accuracy": "  balanced {:.2%}",
    "mae": "  mae {:.5g}",
    "rmse": "  rmse {:.5g}",
}


def score_text(score: Score, is_brief: bool = False) -> str:
    shown = (key for key in score.metrics if not (is_brief and key.endswith("_accuracy")))
    return f"loss {score.loss:.4f}" + "".join(FORMS[k].format(score.metrics[k]) for k in shown)


def report_classes(output: Output, classes: Classes, name_of: Naming) -> None:
    if output.as_json:
        rows = output.report["classes"] = Rows()
        for number in range(classes.count):
            shares = {"precision": classes.precision(number), "recall": classes.recall(number)}
            rows.append({"name": name_of(number), **shares, "count": classes.actual.item(number)})
        if classes.confusion is not None:
            output.report["confusion"] = classes.confusion.tolist()
        return
    _show_classes(output, classes, name_of)
    if classes.confusion is not None:
        show = _show_matrix if classes.count <= MOST_MATRIX_CLASSES else _show_mistakes
        show(output, classes.confusion, name_of)


def _show_classes(output: Output, classes: Classes, name_of: Naming) -> None:
    shown: Sequence[int] = range(classes.count)
    output.line("")
    if classes.count > MOST_SHOWN_CLASSES:
        shown = nsmallest(MOST_SHOWN_CLASSES, filter(classes.actual.item, shown), classes.recall)
        output.line(f"The {len(shown)} of {classes.count:,} classes with the lowest recall:")
    rows = (
        (
            _short(name_of(number)),
            _percent(classes.precision(number)),
            _percent(classes.recall(number)),
            f"{classes.actual[number]:,}",
        )
        for number in shown
    )
    output.table(("Class", ">Precision", ">Recall", ">Count"), rows)


def _show_matrix(output: Output, confusion: Counts, name_of: Naming) -> None:
    names = list(map(name_of, range(len(confusion))))
    letters = min(MATRIX_LETTERS // len(names) - 2, MOST_NAME_LETTERS)
    headers = ["Actual \\ predicted", *(f">{_short(name, letters)}" for name in names)]
    output.table(headers, ((_short(n), *row) for n, row in zip(names, confusion, strict=True)))


def _show_mistakes(output: Output, confusion: Counts, name_of: Naming) -> None:
    pairs = filter(confusion.item, permutations(range(len(confusion)), 2))
    rows = [
        (_short(name_of(actual)), _short(name_of(predicted)), f"{confusion[actual, predicted]:,}")
        for actual, predicted in nlargest(MOST_SHOWN_MISTAKES, pairs, confusion.item)
    ]
    if rows:
        output.table(("Actual", "Most often mistaken for", ">Count"), rows)


def _short(name: str, letters: int = MOST_NAME_LETTERS) -> str:
    return name if len(name) <= letters else f"{name[: letters - 1]}~"


def _percent(share: float) -> str:
    return "-" if isnan(share) else f"{share:.1%}"
