import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from nntcli.cli.output import Output
from nntcli.cli.reports.loss_curve import LossCurve
from nntcli.cli.reports.scores import report_classes
from nntcli.config.values import Shape
from nntcli.data.ports import Port
from nntcli.data.preparation import Preparation
from nntcli.training.epoch_log import Epoch
from nntcli.training.metrics import Metric, Metrics
from nntcli.training.tallies import tally_for
from tests.harness import ROOT, build, nntcli, report
from tests.project import MODEL, write_project


def tallied(function, outputs, labels):
    """In two batches."""
    outputs, labels = (np.float32(each)[:, None] for each in (outputs, labels))
    tally = tally_for(Port("out", Shape(*labels.shape[1:]), None, function, function != "none"))
    tally.add(outputs[:1], labels[:1])
    tally.add(outputs[1:], labels[1:])
    return tally, dict(zip(tally.names, tally.values(), strict=True))


def test_classes_of_sequences():
    actual, found = [[0, 0, 0], [0, 1, 2]], [[0, 0, 1], [0, 1, 1]]
    tally, metrics = tallied("softmax", np.eye(4)[found], np.eye(4)[actual])
    assert metrics == pytest.approx(
        {"accuracy": 4 / 6, "baseline_accuracy": 4 / 6, "balanced_accuracy": (3 / 4 + 1 + 0) / 3}
    )
    np.testing.assert_equal(list(map(tally.precision, range(4))), [1, 1 / 3, np.nan, np.nan])
    np.testing.assert_equal(list(map(tally.recall, range(4))), [3 / 4, 1, 0, np.nan])
    assert tally.confusion.tolist() == [[3, 1, 0, 0], [0, 1, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0]]


def test_one_sigmoid_has_two_classes():
    outputs, labels = np.reshape([[0.9, 0.6, 0.7, 0.4, 0.1], [1, 1, 0, 1, 1]], (2, 5, 1, 1))
    tally, metrics = tallied("sigmoid", outputs, labels)
    assert metrics == {"accuracy": 0.4, "baseline_accuracy": 0.8, "balanced_accuracy": 0.25}
    assert tally.confusion.tolist() == [[0, 1], [2, 2]]


def test_several_sigmoids_are_right_only_together():
    outputs, labels = [[[0.9, 0.1]], [[0.8, 0.7]], [[0.2, 0.6]]], [[[1, 0]], [[0, 1]], [[0, 1]]]
    tally, metrics = tallied("sigmoid", outputs, labels)
    assert metrics == {"accuracy": 2 / 3, "balanced_accuracy": (0.75 + 1) / 2}
    assert (tally.precision(0), tally.recall(0), tally.confusion) == (0.5, 1, None)


def test_errors_of_samples_larger_than_a_piece(random):
    outputs, labels = np.float32(random.normal(size=(2, 3, 2, 20_000)))
    errors = np.float64(outputs) - labels
    expected = {"mae": abs(errors).mean(), "rmse": np.mean(errors**2) ** 0.5}
    assert tallied("none", outputs, labels)[1] == pytest.approx(expected, rel=1e-12)


def test_a_balanced_accuracy_is_not_rounded_below_its_bound():
    actual = np.repeat([0, 1, 2], 10)[:, None]
    found = np.where(np.arange(30)[:, None] % 10 < 7, actual, (actual + 1) % 3)
    assert tallied("softmax", np.eye(3)[found], np.eye(3)[actual])[1]["balanced_accuracy"] == 0.7


@pytest.mark.parametrize("count", [12, 100, 5000])
def test_many_classes_fit_the_memory_and_the_screen(random, capsys, count):
    outputs, labels = np.float32(random.random((2, 300, 1, 1, count)))
    tracemalloc.start()
    tally = tally_for(Port("out", Shape(1, 1, count), None, "softmax"))
    tally.add(outputs, labels)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 200_000
    report_classes(Output(as_json=False), tally, lambda number: f"{number} long name" * 9)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 100


def test_a_class_goes_by_its_name():
    metrics = Metrics(build(MODEL), Preparation(classes=["ant", "<=50K", "cat"]), ["valid_set"])
    requirement = metrics.requirement("Valid_Recall[<=50K] >= 57%")
    assert requirement[1:] == (Metric("valid_set", "recall", 1), ">=", 0.57)


def test_eval_agrees_with_the_predictions(folder):
    write_project(distance=10)
    nntcli("train", "--set=optimizer.learning_rate=0.003")
    nntcli("infer", "--output=p.npy")
    found, actual = np.load("p.npy").argmax(-1).ravel(), np.load("test.npz")["y"]
    matrix = np.bincount(3 * actual + found, minlength=9).reshape(3, 3)
    scored = report("eval")
    assert scored["confusion"] == matrix.tolist() != matrix.T.tolist()
    assert [each["recall"] for each in scored["classes"]] == list(matrix.diagonal() / matrix.sum(1))
    assert "(baseline 34.00%)" in nntcli("eval").stdout


def test_each_kind_of_head_has_its_metrics(folder):
    model = ROOT / "configs" / "two_heads.yaml"
    scored = report("train", model, "--epochs=1", "--save=w.bin")["test"]
    nntcli("infer", model, "--weights=w.bin", "--output=place.npy", "--output=quadrant.npy")
    labels = np.load(Path(ROOT, "datasets", "toy", "turning_test.npz"))
    errors = np.load("place.npy").reshape(-1, 2) - labels["place"]
    assert scored["mae"] == pytest.approx(abs(errors).mean(), rel=1e-5)
    right = np.load("quadrant.npy").argmax(-1).ravel() == labels["quadrant"]
    assert scored["accuracy"] == right.mean()


@pytest.mark.parametrize("epochs", [3, 64, 65, 1001])
def test_the_curve_of_any_run_fits_the_screen(epochs):
    curve = LossCurve()
    for number in range(1, epochs + 1):
        curve.add(Epoch(number, 2 - number / epochs, 1.0, 1, None))
    _, top, *_, bottom, axis, numbers = lines = curve.lines()
    assert top.split()[1].startswith("|*")
    assert (bottom.split()[0], len(bottom)) == ("1", len(axis))
    assert numbers.split() == ["epoch", "1", str(epochs)]
    assert max(map(len, lines)) <= 80
