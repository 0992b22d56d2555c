"""An ensemble trains each member on its own loss, and predicts with their average."""

import numpy as np
import pytest

from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from tests import reference
from tests.harness import (
    check_against_reference,
    check_gradients,
    dense,
    runner_for,
    source,
)

MEMBERS = 3
TRUNK = [
    source("2:4"),
    dense("shared", 5),
    {"type": "ensemble_dense", "members": MEMBERS, "unit": 6, "activation": "tanh"},
    {"type": "ensemble_dense", "unit": 4},
]
TABLE_MODEL = [
    source(40),
    {"type": "smooth_clip"},
    {"type": "number_embedding", "numbers": 30},
    {"type": "feature_scale"},
    {"name": "first", "type": "ensemble_dense", "members": 3, "unit": 48, "activation": "relu"},
    {"type": "dropout", "dropout_rate": 0.1},
    {"type": "ensemble_dense", "unit": 48, "activation": "relu"},
    {"type": "ensemble_dense", "unit": 3},
    {"type": "ensemble_mean", "activation": "softmax"},
]


def loss_of_members(runner, weights, monkeypatch):
    """The mean loss of the models that each pass on only one member."""
    losses = []
    for member in range(MEMBERS):
        with monkeypatch.context() as patch:
            patch.setitem(reference.FORWARD, "ensemble_mean", lambda _, x, m=member, **k: x[:, [m]])
            graph = runner.model.graph
            losses.append(reference.run_graph(graph, weights, runner.inputs, runner.labels)[0])
    return np.mean(losses)


@pytest.mark.parametrize(
    ("loss", "keys", "options"),
    [
        ("mse", {}, {}),
        ("mse", {"activation": "tanh", "flatten": True}, {}),
        ("cross", {"activation": "sigmoid"}, {}),
        ("cross", {"activation": "softmax"}, {"label_smoothing": 0.1}),
        ("cross", {"activation": "softmax"}, {"class_numbers": True}),
        (
            "cross",
            {"activation": "softmax"},
            {"class_numbers": True, "loss_reduction": "token_mean"},
        ),
        ("kld", {"activation": "softmax"}, {}),
        ("kld", {"activation": "sigmoid"}, {}),
    ],
    ids=str,
)
def test_each_member_has_its_own_loss(engine, monkeypatch, loss, keys, options):
    runner = runner_for(engine, *TRUNK, {"type": "ensemble_mean", **keys}, loss=loss, **options)
    before = runner.weights
    of_average, outputs = reference.run_graph(
        runner.model.graph, before, runner.inputs, runner.labels
    )
    of_members = loss_of_members(runner, before, monkeypatch)
    assert of_members != pytest.approx(of_average, rel=1e-3)

    np.testing.assert_allclose(runner.step(Mode.INFER, poison=True)[1], outputs, atol=1e-5)
    assert runner.step(Mode.EVALUATE, poison=True)[0] == pytest.approx(of_average, rel=1e-4)
    assert runner.step(poison=True)[0] == pytest.approx(of_members, rel=1e-4)
    check_gradients(
        runner, before, lambda changed: loss_of_members(runner, before | changed, monkeypatch)
    )


def test_an_average_that_feeds_more_weights_is_trained_as_a_whole(engine):
    check_against_reference(runner_for(engine, *TRUNK, {"type": "ensemble_mean"}, dense("z", 2)))


@pytest.mark.parametrize("keys", [{"members": 1}, {"members": 2, "disable_bias": True}], ids=str)
def test_members_may_share_their_input(engine, keys):
    layer = {"type": "ensemble_dense", "unit": 3, **keys}
    check_against_reference(runner_for(engine, source(4), dense("a", 5), layer))


def test_members_must_match_the_channels(engine):
    with pytest.raises(InputError, match="2 members need 1 or 2 channels"):
        runner_for(engine, source("3:1:4"), {"type": "ensemble_dense", "unit": 3, "members": 2})


@pytest.mark.parametrize("class_numbers", [False, True])
def test_class_weights_apply_to_each_member(engine, monkeypatch, class_numbers):
    mean = {"type": "ensemble_mean", "activation": "softmax"}
    options = {"loss": "cross", "class_weight": "balanced", "class_numbers": class_numbers}
    runner = runner_for(engine, *TRUNK, mean, **options)
    factors, before, (labels,) = np.array([0.5, 1, 2, 4]), runner.weights, runner.labels
    (class_weights,) = runner.model.graph.class_weights.values()
    runner.array(class_weights.present)[...] = factors
    loss = runner.step(poison=True)[0]
    labels *= (labels * factors).sum(-1, keepdims=True)  # a row's loss is linear in its label
    assert loss == pytest.approx(loss_of_members(runner, before, monkeypatch), rel=1e-4)
    check_gradients(
        runner, before, lambda changed: loss_of_members(runner, before | changed, monkeypatch)
    )
