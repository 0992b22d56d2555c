import tracemalloc
from contextlib import ExitStack

import numpy as np
import pytest

from nntcli.data.arrays.source import open_dataset
from nntcli.graph.lowering import Mode
from nntcli.training.scoring import score
from nntcli.training.session import Session
from tests.harness import Runner, build, exact, model_text, trainer_for
from tests.reference import run_graph

LINEAR = [{"name": "fc", "type": "fully_connected", "unit": 3, "input_shape": 4}]


@pytest.fixture
def session_for(folder, engine):
    def make(layers, x, y, *settings, loss="mse"):
        np.savez("data.npz", x=x, y=y)
        text = model_text(layers, model={"loss": loss}, train_set={"path": f"{folder}/data.npz"})
        model = build(text, *settings)
        data = open_dataset(model.spec.data["train_set"], model.ports, files)
        return Session(
            model, engine, {"train_set": (Mode.TRAIN, data), "test_set": (Mode.EVALUATE, data)}
        )

    with ExitStack() as files:
        yield make


def weights_of(session):
    return {name: exact(array) for name, array in session.checkpoint(False).arrays().items()}


def train(session, **options):
    return list(trainer_for(session, **options).epochs())


def adam(w, g, state, t, epsilon=1e-7, decay=0, torch=False):
    state["m"] = m = 0.9 * state.get("m", 0) + 0.1 * g
    state["v"] = v = 0.999 * state.get("v", 0) + 0.001 * g * g
    root = (1 - 0.999**t) ** 0.5
    return decay * w + m / (1 - 0.9**t) * root / (v**0.5 + epsilon * (root if torch else 1))


def momentum(w, g, state, t):
    state["velocity"] = 0.8 * state.get("velocity", 0) + g
    return state["velocity"]


@pytest.mark.parametrize(
    ("keys", "direction"),
    [
        ({"type": "sgd"}, lambda w, g, state, t: g),
        ({"type": "sgd", "momentum": 0.8}, momentum),
        ({"type": "adam"}, adam),
        ({"type": "adam", "epsilon": 0.1, "torch_ref": True}, lambda *a: adam(*a, 0.1, torch=True)),
        ({"type": "adamw", "weight_decay": 0.3}, lambda *a: adam(*a, 1e-8, decay=0.3)),
    ],
)
def test_optimizers_with_a_decaying_rate(engine, keys, direction):
    rates = {"learning_rate": 0.05, "decay_rate": 0.5, "decay_steps": 4}
    runner = Runner(
        build(model_text(LINEAR, model={"loss": "mse"}, optimizer=keys | rates)), engine, 5
    )
    x = np.hstack([runner.inputs[0].reshape(5, 4), np.ones((5, 1))])
    expected, state = np.vstack(list(runner.weights.values())), {}
    for k in range(10):
        runner.step()
        gradient = 2 * x.T @ (x @ expected - runner.labels[0].reshape(5, 3)) / 15
        expected = expected - 0.05 * 0.5 ** (k / 4) * direction(expected, gradient, state, k + 1)
    np.testing.assert_allclose(np.vstack(list(runner.weights.values())), expected, atol=2e-6)


@pytest.mark.parametrize("samples", [3, 8, 9, 11])
def test_the_last_batch_is_a_true_smaller_one(session_for, random, samples):
    x, y = exact(random.normal(size=(samples, 4))), exact(random.normal(size=(samples, 3)))
    settings = "model.batch_size=4", "optimizer.type=sgd", "optimizer.learning_rate=0.1"
    session = session_for(LINEAR, x, y, *settings)
    trainer = trainer_for(session, shuffle=False)
    (w, b), squares = weights_of(session).values(), 0
    (epoch,) = trainer.epochs()
    for start in range(0, samples, 4):
        error = x[start : start + 4] @ w + b - y[start : start + 4]
        squares += np.sum(error**2)
        w = w - 0.2 * x[start : start + 4].T @ error / error.size
        b = b - 0.2 * error.sum(0) / error.size
    assert epoch.train_loss == pytest.approx(squares / y.size, rel=1e-5)
    np.testing.assert_allclose(weights_of(session)["fc:weight"], w, atol=1e-6)
    errors = x @ w + b - y
    mse, mae = np.mean(errors**2), np.mean(abs(errors))
    assert score(session, "test_set").fields() == pytest.approx(
        {"loss": mse, "mae": mae, "rmse": mse**0.5, "samples": samples}
    )


def test_batch_norm_over_one_value_uses_and_keeps_its_moving_statistics(session_for, random):
    x, y = exact(random.normal(size=(5, 3))), random.normal(size=(5, 3))
    layers = [{"name": "norm", "type": "batch_normalization", "input_shape": 3}]
    session = session_for(layers, x, y, "model.batch_size=1", "optimizer.learning_rate=0")
    (epoch,) = train(session, shuffle=False)
    np.testing.assert_array_equal(weights_of(session)["norm:moving_mean"], 0)
    np.testing.assert_array_equal(weights_of(session)["norm:moving_variance"], 1)
    assert epoch.train_loss == pytest.approx(np.mean((x / (1 + 1e-3) ** 0.5 - y) ** 2), rel=1e-5)


def test_the_last_two_batches_share_a_lone_sample_for_batch_norm(session_for, random):
    x, y = exact(random.normal(size=(5, 3))), random.normal(size=(5, 3))
    layers = [{"name": "norm", "type": "batch_normalization", "input_shape": 3}]
    session = session_for(layers, x, y, "model.batch_size=4", "optimizer.learning_rate=0")
    (epoch,) = train(session, shuffle=False)
    first, last = x[:3], x[3:]
    mean = 0.09 * first.mean(0) + 0.1 * last.mean(0)
    variance = 0.81 + 0.09 * first.var(0) + 0.1 * last.var(0)
    np.testing.assert_allclose(weights_of(session)["norm:moving_mean"], mean, atol=1e-7)
    np.testing.assert_allclose(weights_of(session)["norm:moving_variance"], variance, rtol=1e-6)
    outputs = np.vstack([(z - z.mean(0)) / (z.var(0) + 1e-3) ** 0.5 for z in (first, last)])
    assert epoch.train_loss == pytest.approx(np.mean((outputs - y) ** 2), rel=1e-5)


@pytest.mark.parametrize(("function", "unit"), [("softmax", 3), ("sigmoid", 1)])
def test_accuracy_counts_every_sample(session_for, random, function, unit):
    x, y = exact(random.normal(size=(45, 1, 1, 4))), random.integers(0, max(unit, 2), 45)
    session = session_for([LINEAR[0] | {"unit": unit, "activation": function}], x, y, loss="cross")
    train(session)
    (p,) = run_graph(session.model.graph, weights_of(session), [x])[1]
    predicted = p.argmax(-1) if unit > 1 else p > 0.5
    assert score(session, "test_set").accuracy == pytest.approx(np.mean(predicted.ravel() == y))


def test_each_epoch_takes_every_sample_once_in_a_new_order(session_for):
    y = np.repeat(np.arange(70.0)[:, None], 3, axis=1)
    data = session_for(LINEAR, np.zeros((70, 4)), y).passes["test_set"]

    def order(key):
        return [row for batch in data.batches(key) for row in batch.labels[0][:, 0, 0, 0]]

    orders = [order(key) for key in (None, (0, 1), (0, 2), (1, 1))]
    assert all(sorted(each) == orders[0] == list(range(70)) for each in orders)
    assert len(set(map(tuple, orders))) == 4
    assert order((0, 1)) == orders[1]


def test_steps_allocate_no_tensor(session_for, random):
    layers = [LINEAR[0] | {"input_shape": 3000, "unit": 500}]
    session = session_for(
        layers, random.random((100, 3000)), random.random((100, 500)), "model.epochs=3"
    )
    epochs = trainer_for(session).epochs()
    tracemalloc.start()
    assert len(list(epochs)) == 3
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10_000  # one batch of outputs would be 64,000
