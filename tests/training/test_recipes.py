"""Schedules that span a run, learning-rate factors, and AdamW's decay of norms and biases."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from nntcli import InputError, Network
from nntcli.config.load import load_spec
from tests.harness import Runner, build, dense, model_text, nntcli, source

SAMPLES, BATCH = 9, 2
LINEAR = model_text(
    [source(1), dense("out", 1, weight_initializer="zeros")],
    model={"loss": "mse", "batch_size": BATCH},
    optimizer={"type": "sgd", "learning_rate": 0.1},
    learning_rate_scheduler={"type": "linear", "warmup_ratio": 0.2},
    train_set={"path": "data.npz"},
)


@pytest.fixture
def project(folder):
    """The inputs are 0 and the labels 1, so the bias learns from the rates alone."""
    Path("model.yaml").write_text(LINEAR)
    np.savez("data.npz", x=np.zeros((SAMPLES, 1)), y=np.ones((SAMPLES, 1)))


def rates(epochs):
    steps = 5 * epochs
    warmup = epochs
    return 0.1 * np.r_[np.arange(1, warmup + 1) / warmup, np.linspace(1, 0, steps - warmup, False)]


def bias_after(rates):
    return pytest.approx(1 - np.prod(1 - 2 * rates), rel=1e-5)


@pytest.mark.parametrize("epochs", [1, 3])
def test_the_schedule_spans_the_run(project, epochs):
    with Network("model.yaml") as network:
        network.fit(epochs=epochs)
        assert network.get_weights()["out:bias"].item() == bias_after(rates(epochs))


def test_resuming_with_more_epochs_follows_the_longer_schedule(project):
    nntcli("train")
    nntcli("train", "--resume", "--epochs=2")
    expected = bias_after(np.r_[rates(1), rates(2)[5:]])
    assert load_file("model.safetensors")["out:bias"].item() == expected


@pytest.mark.parametrize("suffix", [".yaml", ".ini"])
@pytest.mark.parametrize("kind", ["constant", "cosine"])
def test_an_exported_model_keeps_its_schedule(project, suffix, kind):
    with Network("model.yaml", settings={"learning_rate_scheduler.type": kind}) as network:
        network.export(f"copy{suffix}")
    schedule = load_spec(Path(f"copy{suffix}")).schedule
    assert type(schedule).__name__.lower() == kind
    assert schedule.warmup_ratio == 0.2 and not getattr(schedule, "decay_steps", None)


def test_two_lengths_of_warm_up_are_refused():
    with pytest.raises(InputError, match="both give the length"):
        build(LINEAR, "optimizer.warmup_steps=3")


LAYERS = [
    source(3),
    {
        "name": "block",
        "repeat": 2,
        "layers": [
            {"name": "x", "type": "input"},
            dense("a", 3),
            {"name": "norm", "type": "layer_normalization", "axis": 3},
        ],
    },
    dense("head", 2),
]


def changes(engine, optimizer, *settings):
    """What one step adds to each weight, and the weights before it."""
    text = model_text(LAYERS, model={"loss": "mse"}, optimizer=optimizer)
    runner = Runner(build(text, *settings), engine, batch=3)
    before = runner.weights
    runner.step()
    return {name: runner.weights[name] - before[name] for name in before}, before


@pytest.mark.parametrize("optimizer", [{"type": "sgd"}, {"type": "adamw", "weight_decay": 0.5}])
def test_a_factor_scales_the_steps_of_a_layer_or_block(engine, optimizer):
    optimizer = optimizer | {"learning_rate": 0.1}
    usual, _ = changes(engine, optimizer)
    settings = "block.learning_rate_factor=0.25", "block1/norm.learning_rate_factor=3"
    for name, change in changes(engine, optimizer, *settings)[0].items():
        factor = {"head": 1, "block1/norm": 3}.get(name.partition(":")[0], 0.25)
        np.testing.assert_allclose(change, factor * usual[name], atol=1e-6, err_msg=name)


def test_norms_and_biases_can_be_spared_the_decay(engine):
    optimizer = {"type": "adamw", "learning_rate": 0.1}
    undecayed, before = changes(engine, optimizer)
    optimizer |= {"weight_decay": 0.5, "decay_norms_and_biases": False}
    settings = "block0/a.weight_decay=0.25", "head.bias_decay=1"
    decays = {"block0/a:weight": 0.25, "block1/a:weight": 0.5, "head:weight": 0.5, "head:bias": 1}
    for name, change in changes(engine, optimizer, *settings)[0].items():
        expected = undecayed[name] - 0.1 * decays.get(name, 0) * before[name]
        np.testing.assert_allclose(change, expected, atol=1e-6, err_msg=name)
