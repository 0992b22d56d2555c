"""Metrics by name, such as `valid_accuracy` or `test_recall[cat]`, and conditions on them."""

import operator
import re
from collections.abc import Sequence
from functools import partial
from math import inf
from typing import NamedTuple

from nntcli.config.values import number
from nntcli.data.preparation import Preparation
from nntcli.errors import InputError
from nntcli.training.model import Model
from nntcli.training.scoring import Score, classes_among, has_perplexity, tallies_for
from nntcli.wording import nearest

LESS_IS_BETTER = ("loss", "perplexity", "mae", "rmse")
OF_ONE_CLASS = ("precision", "recall")
COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


class Metric(NamedTuple):
    set: str
    name: str
    class_number: int | None = None

    def of(self, score: Score) -> float:
        if score.classes and self.class_number is not None:
            return float(getattr(score.classes, self.name)(self.class_number))
        return score.fields()[self.name]

    def merit(self, value: float) -> float:
        """A value for comparing results: more is better, and NaN is worst."""
        return max(-inf, -value if self.name in LESS_IS_BETTER else value)


class Requirement(NamedTuple):
    text: str
    metric: Metric
    comparison: str
    bound: float

    def is_met_by(self, value: float) -> bool:
        return bool(COMPARISONS[self.comparison](value, self.bound))


class Metrics:
    """The metrics that a model has on some data sets. A name without a set means the last set."""

    def __init__(self, model: Model, preparation: Preparation, sets: Sequence[str]) -> None:
        self._model, self._preparation, self._sets = model, preparation, sets
        tallies = tallies_for(model.ports)
        self._names = ["loss", *(name for tally in tallies.values() for name in tally.names)]
        if has_perplexity(model.graph):
            self._names.insert(1, "perplexity")
        classes = classes_among(tallies)
        self._class_count = classes.count if classes else 0

    def monitored(self) -> Metric:
        text = self._model.spec.model.monitor or ("accuracy" if self._class_count else "loss")
        return self.named(text, self._model.spec.model_section.origin_of("monitor"))

    def requirement(self, text: str) -> Requirement:
        parts = re.fullmatch(r"(.+?)([<>]=?)([^<>\]]+?)(%?)", text.strip())
        try:
            if not parts:
                raise ValueError
            name, comparison, digits, percent = parts.groups()
            bound = number(f"{digits.strip()}e-2" if percent else digits)
        except ValueError:
            hint = "Write it like 'valid_accuracy>=0.9', in quotes, with one of >= <= > <."
            raise InputError("--require", f"'{text}' is not a condition", hint) from None
        metric = self.named(name, "--require")
        if metric.name not in LESS_IS_BETTER and not 0 <= bound <= 1:
            hint = "Write 90% or 0.9 for ninety percent."
            raise InputError("--require", f"{metric.name} is from 0 to 1, not {bound:g}", hint)
        return Requirement(text, metric, comparison, bound)

    def named(self, text: str, where: object) -> Metric:
        head, bracket, rest = text.strip().partition("[")
        prefix, _, name = head.lower().partition("_")
        if prefix in ("train", "valid", "test"):
            data = f"{prefix}_set"
        else:
            data, name = self._sets[-1] if self._sets else "", head.lower()
        if data not in self._sets:
            cause = f"'{text}' needs a {data}, which is not scored here"
            raise InputError(where, cause, f"Choose from: {', '.join(self._choices())}.")
        if self._class_count and data != "train_set" and name in OF_ONE_CLASS and rest[-1:] == "]":
            return Metric(data, name, self._class_number(rest[:-1], where))
        if bracket or name not in (["loss"] if data == "train_set" else self._names):
            hint = f"Choose from: {', '.join(self._choices())}."
            raise InputError(where, f"there is no metric '{text}' for this model and data", hint)
        return Metric(data, name)

    def _choices(self) -> list[str]:
        names = self._names + [f"{name}[CLASS]" for name in OF_ONE_CLASS if self._class_count]
        return [
            f"{data.removesuffix('_set')}_{name}"
            for data in self._sets
            for name in (["loss"] if data == "train_set" else names)
        ]

    def _class_number(self, name: str, where: object) -> int:
        numbers, name_of = range(self._class_count), partial(class_name, self._preparation)
        if (found := next((n for n in numbers if name_of(n) == name), None)) is None:
            hint = nearest(name, map(name_of, numbers))
            raise InputError(where, f"there is no class '{name}'", hint)
        return found


def class_name(preparation: Preparation, number: int) -> str:
    """A class that has no name is called by its number."""
    return preparation.classes[number] if number < len(preparation.classes) else str(number)
