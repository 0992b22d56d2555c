"""Layers that do something else in training than in inference."""

import numpy as np
import pytest

from nntcli.graph.lowering import Mode
from nntcli.ops.controls import CLOCK, ITERATION
from tests import reference
from tests.harness import (
    Runner,
    build,
    dense,
    exact,
    runner_for,
    source,
)


def observed(engine, shape, *layers):
    """A model that adds a weight to the layer "last".

    A training step returns no output, but with zero labels that weight's gradient reveals it.
    """
    shift = {"name": "shift", "type": "weight", "dim": shape}
    return runner_for(
        engine, *layers, shift, {"type": "addition", "input_layers": "last,shift"}, batch=1
    )


def trained_output(runner):
    """The output of the layer "last" in a training step, for a model made by `observed`."""
    before = runner.weights["shift:weight"]
    runner.labels[0][...] = 0
    runner.step()
    return (before - runner.weights["shift:weight"]) * before.size / 2 - before


def test_flip_mirrors_each_allowed_axis_half_the_time(engine):
    runner = observed(engine, "2:3:4", source("2:3:4"), {"name": "last", "type": "preprocess_flip"})
    (x,), seen = runner.inputs, []
    options = [x, x[..., ::-1], x[:, :, ::-1], x[:, :, ::-1, ::-1]]
    for _ in range(200):
        y = trained_output(runner)
        seen += [n for n, option in enumerate(options) if np.allclose(y, option, atol=1e-4)]
    assert len(seen) == 200
    assert np.bincount(seen).min() > 30


def test_translate_shifts_with_a_mirrored_border(engine):
    layer = {"name": "last", "type": "preprocess_translate", "random_translate": 0.25}
    runner = observed(engine, "2:4:8", source("2:4:8"), layer)
    padded, seen = np.pad(runner.inputs[0], ((0, 0), (0, 0), (1, 1), (2, 2)), "symmetric"), []
    for _ in range(300):
        y = trained_output(runner)
        seen += [
            (i, j)
            for i, j in np.ndindex(3, 5)
            if np.allclose(y, padded[:, :, i : i + 4, j : j + 8], atol=1e-4)
        ]
    assert (len(seen), len(set(seen))) == (300, 15)
    np.testing.assert_allclose(
        runner.step(Mode.INFER)[1][0], runner.inputs[0] + runner.weights["shift:weight"], atol=1e-5
    )


def test_zoneout_keeps_old_values_in_training_and_mixes_otherwise(engine):
    cell = {"name": "last", "type": "zoneout_lstmcell", "unit": 400, "input_layers": "x,h,c"}
    runner = observed(
        engine,
        400,
        source(2, "x"),
        source(400, "h"),
        source(400, "c"),
        cell | {"hidden_state_zoneout_rate": 0.3, "trainable": False},
    )
    weights = {name.partition(":")[2]: values for name, values in runner.weights.items()}
    new = reference.cell(runner.model.graph.nodes["last"].layer, weights, *runner.inputs)[0]
    old = runner.inputs[1]
    np.testing.assert_allclose(
        runner.step(Mode.INFER)[1][0], 0.3 * old + 0.7 * new + weights["weight"], atol=1e-4
    )
    y = trained_output(runner)
    is_old = np.isclose(y, old, atol=1e-3)
    assert 0.23 < is_old.mean() < 0.37
    np.testing.assert_allclose(y, np.where(is_old, old, new).ravel(), atol=1e-3)


@pytest.mark.parametrize(
    "layer",
    [
        {"type": "lstm", "unit": 6, "bidirectional": True, "return_sequences": True},
        {"type": "gru", "unit": 6, "reset_after": False},
        {"type": "rnn", "unit": 6},
        {"type": "multi_head_attention", "input_layers": "a,a,a", "num_heads": 2},
    ],
)
def test_dropout_inside_a_layer_has_the_right_gradient(engine, layer):
    """The mask is fixed by the iteration, so the model's own loss can be differenced."""
    runner = runner_for(
        engine, source("5:3"), dense("a", 4), layer | {"dropout_rate": 0.3}, batch=20
    )
    before, direction = runner.weights, np.random.default_rng(0).normal(size=(3, 4))

    def loss_at(step):
        for weight in runner.model.graph.weights:
            runner.array(weight.view)[...] = before[weight.name] + (
                step * direction if weight.name == "a:weight" else 0
            )
        runner.array(CLOCK)[ITERATION] = 0
        return runner.step()[0]

    slope, loss = (loss_at(3e-3) - loss_at(-3e-3)) / 6e-3, loss_at(0)
    assert np.sum((before["a:weight"] - runner.weights["a:weight"]) * direction) == pytest.approx(
        slope, rel=0.01
    )
    assert loss != pytest.approx(
        reference.run_graph(runner.model.graph, before, runner.inputs, runner.labels)[0]
    )


def test_centroid_knn_learns_each_class_mean(engine, random):
    runner = runner_for(
        engine,
        source("2:3"),
        {"name": "knn", "type": "centroid_knn", "num_class": 4, "trainable": False},
        batch=9,
        loss="none",
    )
    for weight in runner.model.graph.weights:
        runner.array(weight.view)[...] = 0
    x, y = exact(random.normal(size=(2, 9, 1, 2, 3))), random.integers(3, size=(2, 9))
    for runner.inputs[0], classes in zip(x, y, strict=True):
        runner.labels[0] = np.eye(4)[classes][:, None, None]
        assert runner.step()[0] == 0
    means = np.array([x[y == c].mean(0).ravel() for c in range(3)])
    scores = runner.step(Mode.INFER)[1][0].reshape(9, 4)
    np.testing.assert_allclose(
        -scores[:, :3], np.linalg.norm(x[1].reshape(9, 1, 6) - means, axis=2), rtol=1e-5
    )
    assert (scores[:, 3] < -1e38).all()


def test_constant_derivative(engine):
    runner = runner_for(
        engine, source(2), dense("a", 4), {"type": "constant_derivative"}, loss="none"
    )
    before, (loss, _) = runner.weights["a:bias"], runner.step()
    assert (loss, *(before - runner.weights["a:bias"])) == pytest.approx([1, 3, 3, 3, 3])


def test_dropout_has_the_same_mask_in_both_directions(engine):
    text = """
        model: {loss: mse}
        optimizer: {type: sgd, learning_rate: 1}
        layers:
        - {name: dense, type: fully_connected, unit: 500, input_shape: 1}
        - {type: dropout, dropout_rate: 0.2}
    """
    runner, masks = Runner(build(text), engine, batch=1), []
    runner.labels[0][...] = 0
    for _ in range(2):
        y = runner.step(Mode.INFER)[1][0].ravel()
        before, (loss, _) = runner.weights["dense:bias"], runner.step()
        gradient = before - runner.weights["dense:bias"]
        masks.append(gradient != 0)
        assert loss == pytest.approx(np.mean((y * masks[-1] / 0.8) ** 2), rel=1e-5)
        np.testing.assert_allclose(gradient, 2 * y * masks[-1] / 0.8**2 / 500, atol=1e-7)
    assert 0.75 < masks[0].mean() < 0.85
    assert (masks[0] != masks[1]).any()
