"""A cross_softmax loss whose labels are class numbers."""

from copy import copy
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from nntcli import Network
from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from nntcli.ops.dtypes import FLOAT32, INT32
from nntcli.ops.loss import UNSCORED
from nntcli.training.planning import usual_jobs
from tests.harness import (
    Runner,
    build,
    check_against_reference,
    dense,
    model_text,
    runner_for,
    source,
)
from tests.reference import log_softmax

ROWS, CLASSES = 4, 5
LAYERS = source(f"1:{ROWS}:3"), dense("out", CLASSES, activation="softmax")


def tagger(engine, layers=LAYERS, **keys):
    """Its samples have different numbers of scored rows, and the first has none."""
    runner = runner_for(engine, *layers, loss="cross", class_numbers=True, **keys)
    runner.labels[0][0] = runner.labels[0][1, 0, 1:3] = 0
    return runner


@pytest.mark.parametrize("distribute", [False, True])
@pytest.mark.parametrize("reduction", ["sample_mean", "token_mean"])
def test_loss_and_gradients(engine, reduction, distribute):
    layers = LAYERS[0], LAYERS[1] | {"distribute": distribute}
    check_against_reference(tagger(engine, layers, loss_reduction=reduction, label_smoothing=0.1))


def test_soft_labels_have_a_token_mean_too(engine):
    check_against_reference(runner_for(engine, *LAYERS, loss="cross", loss_reduction="token_mean"))


@pytest.mark.parametrize("reduction", ["sample_mean", "token_mean"])
def test_a_split_batch_gives_the_same(engine, reduction):
    whole = tagger(engine, loss_reduction=reduction)
    model = copy(whole.model)
    model.step = partial(model.step, piece=1)
    split = Runner(model, engine, whole.batch, class_numbers=True)
    split.labels = whole.labels
    assert len(split.plans[Mode.TRAIN].step.ops) > 2 * len(whole.plans[Mode.TRAIN].step.ops)
    for mode in (Mode.EVALUATE, Mode.TRAIN):
        (loss, outputs), (expected_loss, expected) = split.step(mode), whole.step(mode)
        assert loss == pytest.approx(expected_loss, rel=1e-6)
        np.testing.assert_array_equal(outputs, expected)
    for name, values in whole.weights.items():
        np.testing.assert_allclose(split.weights[name], values, atol=1e-6)


def test_one_hot_rows_train_to_the_same_bits(engine):
    numbers = runner_for(engine, *LAYERS, loss="cross", class_numbers=True)
    one_hot = runner_for(engine, *LAYERS, loss="cross")
    one_hot.labels = numbers.labels
    assert numbers.step()[0] == pytest.approx(one_hot.step()[0], rel=1e-6)
    np.testing.assert_equal(numbers.weights, one_hot.weights)


def test_a_batch_with_nothing_scored_changes_nothing(engine):
    runner = tagger(engine, loss_reduction="token_mean")
    runner.labels[0][...], before = 0, runner.weights
    assert runner.step()[0] == 0
    np.testing.assert_equal(runner.weights, before)


def test_only_the_logits_have_a_value_for_each_class():
    layers = source("1:64:2"), dense("out", 1000, activation="softmax")
    model = build(model_text(layers, model={"loss": "cross"}))
    for mode in (Mode.TRAIN, Mode.EVALUATE):
        assert max(model.plan(mode, 8).live) < 1.5 * 8 * 64 * 1000 * 4


@pytest.mark.parametrize(
    ("keys", "dtype"),
    [
        ({"path": "absent.npz"}, INT32),
        ({"path": "records.dat"}, FLOAT32),
        ({"path": "numbers.npz"}, INT32),
        ({"path": "one_hot.npz"}, FLOAT32),
        ({"path": "x.npy", "label_path": "one_hot.npy"}, FLOAT32),
        ({"path": "table.csv"}, INT32),
        ({"path": "table.csv", "label": "a,b,c"}, FLOAT32),
    ],
)
def test_a_plan_foresees_the_form_of_the_labels(tmp_path, keys, dtype):
    np.savez(tmp_path / "numbers.npz", y=[0, 1, 2])
    np.savez_compressed(tmp_path / "one_hot.npz", y_train=np.eye(3))
    np.save(tmp_path / "one_hot.npy", np.eye(3))
    keys = {key: str(tmp_path / text) if "path" in key else text for key, text in keys.items()}
    layers = source(2), dense("out", 3, activation="softmax")
    model = build(model_text(layers, model={"loss": "cross"}, train_set=keys))
    assert model.step(Mode.TRAIN, 2).labels[0].tensor.dtype is dtype


def test_a_plan_foresees_each_set_by_itself():
    sets = {"train_set": {"path": "absent.npz"}, "valid_set": {"path": "records.dat"}}
    model = build(model_text(LAYERS, model={"loss": "cross"}, **sets))
    steps = [job.model.step(job.mode, job.batch) for job in usual_jobs(model, 2)]
    assert [step.labels[0].tensor.dtype for step in steps] == [INT32, FLOAT32]


@pytest.fixture
def tagged(random, tmp_path, monkeypatch):
    """A network that does not learn, with inputs, labels, and the logarithms of its outputs."""
    monkeypatch.chdir(tmp_path)
    model = {"loss": "cross", "loss_reduction": "token_mean", "batch_size": 2}
    optimizer = {"type": "sgd", "learning_rate": 1e-30}
    Path("model.yaml").write_text(model_text(LAYERS, model=model, optimizer=optimizer))
    x, y = random.normal(size=(7, ROWS, 3)), random.integers(CLASSES, size=(7, ROWS))
    y[:2] = y[2, 1:] = y[6, 0] = UNSCORED
    with Network("model.yaml") as network:
        weights = network.get_weights()
        logits = x @ weights["out:weight"].reshape(3, CLASSES) + weights["out:bias"].ravel()
        yield network, x, y, log_softmax(logits)


def test_means_over_a_whole_set_count_each_scored_token_once(tagged):
    network, x, y, logs = tagged
    is_scored = y != UNSCORED
    expected = -np.mean(logs[is_scored][np.arange(is_scored.sum()), y[is_scored]])
    (epoch,) = network.fit(x, y, validation=(x, y))
    assert [epoch.train_loss, epoch.valid.loss] == pytest.approx([expected] * 2, rel=1e-5)
    assert epoch.valid.accuracy == np.mean((logs.argmax(-1) == y)[is_scored])


def test_sets_may_have_labels_of_different_forms(tagged):
    network, x, y, _ = tagged
    x, y = x[3:6], y[3:6]
    (epoch,) = network.fit(x, y, validation=(x, np.eye(CLASSES)[y]))
    assert epoch.valid.loss == pytest.approx(epoch.train_loss, rel=1e-5)


def test_a_set_with_nothing_scored_is_refused_before_the_first_step(tagged):
    network, x, y, _ = tagged
    with pytest.raises(InputError, match="no position of train_set is scored"):
        network.fit(x[:2], y[:2], should_stop=lambda: True)
    with pytest.raises(InputError, match="no position of valid_set is scored"):
        network.fit(x, y, validation=(x[:2], y[:2]), should_stop=lambda: True)


def test_labels_that_cannot_be_scored_are_refused(tagged):
    network, x, y, _ = tagged
    with pytest.raises(InputError, match="no position of test_set is scored"):
        network.evaluate(x[:2], y[:2])
    with pytest.raises(InputError, match="the label -1 is not a class"):
        network.evaluate(x, np.maximum(y, -1))
