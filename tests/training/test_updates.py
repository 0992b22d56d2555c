"""Shared weights, clipping and mixed precision."""

from pathlib import Path

import numpy as np
import pytest

from nntcli.graph.lowering import Mode
from nntcli.ops.controls import GRADIENT_NORM, LOSS_SCALE
from nntcli.ops.op import Phase
from nntcli.training.settings import model_settings
from nntcli.weights.values import ArrayValues
from tests.harness import (
    PLAIN_SGD,
    ROOT,
    Runner,
    build,
    dense,
    exact,
    model_text,
    nntcli,
    report,
    runner_for,
    source,
)
from tests.marks import sweep
from tests.random_graphs import random_model

HALF_TYPES = ["fp16-fp16", "fp16-fp32", "fp32-fp16"]
NETWORK = [
    source(6),
    dense("a", 8),
    {"name": "norm", "type": "batch_normalization", "activation": "tanh"},
    dense("b", 3),
]


def test_a_shared_weight_is_stored_at_its_last_user_if_trained_and_else_at_its_first():
    def order(trainable):
        twin = {"shared_from": "twin", "trainable": trainable, "disable_bias": True}
        layers = [
            source(2),
            dense("a", 2, **twin),
            dense("b", 2, disable_bias=True),
            dense("c", 2, **twin),
        ]
        return [weight.name for weight in build(model_text(layers)).graph.weights]

    assert order(True) == order(False)[::-1] == ["b:weight", "twin:weight"]


def test_a_frozen_user_of_a_shared_weight_adds_no_gradient_and_sees_the_old_value(engine):
    twin = {"shared_from": "twin", "disable_bias": True}
    runner = runner_for(
        engine, source(3), dense("a", 3, **twin), dense("b", 3, trainable=False, **twin)
    )
    w, x = runner.weights["twin:weight"], runner.inputs[0].reshape(3, 3)
    runner.step()
    error = 2 * (x @ w @ w - runner.labels[0].reshape(3, 3)) / 9
    np.testing.assert_allclose(runner.weights["twin:weight"], w - x.T @ error @ w.T, atol=1e-5)


@pytest.mark.slow
def test_2500_clipped_steps_follow_the_formula(engine):
    runner = runner_for(
        engine, source(4), dense("a", 3, weight_decay=0.001), batch=5, clip_grad_by_norm=0.002
    )
    x = np.hstack([runner.inputs[0].reshape(5, 4), np.ones((5, 1))])
    runner.labels[0] *= 30
    expected = np.vstack(list(runner.weights.values()))
    for _ in range(2500):
        runner.step()
        gradient = 2 * x.T @ (x @ expected - runner.labels[0].reshape(5, 3)) / 15
        assert np.linalg.norm(gradient) > 0.002
        expected -= gradient * 0.002 / (np.linalg.norm(gradient) + 1e-6) + 0.001 * expected * [
            [1],
            [1],
            [1],
            [1],
            [0],
        ]
    np.testing.assert_allclose(np.vstack(list(runner.weights.values())), expected, atol=1e-4)


@pytest.mark.parametrize("seed", sweep(range(3001, 3013), quick=0))
def test_half_precision_follows_single_precision(engine, seed):
    text, losses, updates = random_model(seed, optimizer=PLAIN_SGD), [], []
    half, single = (
        Runner(build(text, f"model.model_tensor_type={t}"), engine, 9)
        for t in (HALF_TYPES[seed % 3], "fp32-fp32")
    )
    start = half.weights
    for weight in single.model.graph.weights:
        single.array(weight.view)[...] = start[weight.name]
    half.array(LOSS_SCALE)[0] = 16
    for runner in (half, single):
        losses.append(runner.step(poison=True)[0])
        updates.append(
            np.concatenate(
                [(values - start[name]).ravel() for name, values in runner.weights.items()]
            )
        )
    assert losses[0] == pytest.approx(losses[1], rel=0.005)
    assert np.linalg.norm(updates[0] - updates[1]) < 0.03 * np.linalg.norm(updates[1])


@pytest.mark.slow
def test_a_step_that_overflows_changes_nothing(engine):
    model = build(model_text(NETWORK, model={"loss": "mse", "model_tensor_type": "fp16-fp16"}))
    runner = Runner(model, engine, 8)

    def everything():
        checkpoint = model.checkpoint(lambda view: ArrayValues(runner.array(view)), with_state=True)
        return {
            name: each.read_all().tobytes()
            for name, each in (checkpoint.weights | checkpoint.state).items()
        }

    before, runner.array(LOSS_SCALE)[0] = everything(), 1e9
    runner.step()
    assert not np.isfinite(runner.array(GRADIENT_NORM)[0])
    assert everything() == before
    runner.array(LOSS_SCALE)[0] = 1024
    runner.step()
    assert all(
        everything()[name] != before[name] for name in ("a:weight", "norm:moving_mean", "b:bias:m")
    )


@pytest.fixture
def half_project(folder, random):
    np.savez("data", x=random.normal(size=(40, 6)), y=random.normal(size=(40, 3)))
    model = {"loss": "mse", "batch_size": 4, "model_tensor_type": "FP16-FP16"}
    Path("model.yaml").write_text(
        model_text(
            NETWORK, model=model, train_set={"path": "data.npz"}, test_set={"path": "data.npz"}
        )
    )


def saved_scale():
    from safetensors import safe_open

    with safe_open("model.safetensors", "numpy") as file:
        return float(file.metadata()["loss_scale"])


@pytest.mark.slow
@pytest.mark.usefixtures("half_project")
def test_a_forced_overflow_is_redone_at_a_lower_scale():
    forced = report("train", "--set", f"model.loss_scale={2**30}")
    assert 2**10 < saved_scale() < 2**20
    plain = report("train", "--set", "model.loss_scale=1024")
    assert forced["test"]["loss"] == pytest.approx(plain["test"]["loss"], rel=0.002)


@pytest.mark.slow
@pytest.mark.usefixtures("half_project")
def test_the_scale_doubles_after_2000_good_steps():
    for epochs, scale in [(199, 4), (200, 8)]:
        nntcli("train", "--resume", "--epochs", epochs, "--set", "model.loss_scale=4")
        assert saved_scale() == scale


@pytest.mark.slow
@pytest.mark.usefixtures("half_project")
def test_a_half_precision_bin_has_nntrainers_sizes_and_resumes():
    nntcli("train", "--epochs", 3, "--save", "whole.bin")
    for epochs in (1, 3):
        nntcli("train", "--epochs", epochs, "--save", "parts.bin", "--resume")
    stored, trained = 48 + 8 + 32 + 24 + 3, 48 + 8 + 16 + 24 + 3
    assert len(Path("whole.bin").read_bytes()) == 2 * stored + 4 + 8 * trained + 8
    assert Path("parts.bin").read_bytes() == Path("whole.bin").read_bytes()


def test_master_weights_keep_updates_too_small_for_float16(engine):
    text = model_text(
        [source(1), dense("a", 1, disable_bias=True)],
        model={"loss": "mse", "model_tensor_type": "fp16-fp32"},
    )
    runner = Runner(build(text, "optimizer.type=sgd", "optimizer.learning_rate=1e-5"), engine, 1)
    ((master, weight),) = runner.model.optimizer.copies.items()
    runner.array(weight)[...] = runner.array(master)[...] = runner.inputs[0][...] = 1
    runner.labels[0][...] = 0
    for _ in range(500):
        runner.step()
    assert exact(runner.array(weight)) == pytest.approx(np.exp(-0.01), abs=5e-4)


def test_a_large_deferred_gradient_is_computed_last():
    text = model_text([source(2), dense("a", 40), dense("wide", 50), dense("c", 2)])
    ops = build(text, "model.loss=mse", "model.clip_grad_by_norm=1").plan(Mode.TRAIN, 3).step.ops
    order = dict.fromkeys(op.site.layer for op in ops if op.site.phase is Phase.CALC_GRADIENT)
    assert list(order) == ["c", "a", "wide", "(all)"]


@pytest.mark.parametrize("seed", sweep(range(4001, 4021), quick=4))
def test_deferring_updates_changes_no_value(engine, seed):
    text = random_model(seed, optimizer=PLAIN_SGD)
    prompt = Runner(build(text), engine, 1)
    deferred = Runner(build(text, "model.clip_grad_by_norm=1e9"), engine, 1)
    prompt.step()
    deferred.step(poison=True)
    for name, weight in prompt.weights.items():
        assert deferred.weights[name] == pytest.approx(weight, rel=1e-5, abs=1e-5)


def test_half_precision_shrinks_the_arena_but_not_indices():
    text = (ROOT / "configs" / "fashion.yaml").read_text()
    single, half = (
        build(text, f"model.model_tensor_type={t}").plan(Mode.TRAIN, 256)
        for t in ("fp32-fp32", "fp16-fp16")
    )
    assert half.arena_bytes < 0.6 * single.arena_bytes
    layers = [
        source(4),
        {"type": "split", "axis": 3, "split_number": 1},
        {"type": "embedding", "in_dim": 9999, "out_dim": 2},
    ]
    nodes = build(model_text(layers, model={"model_tensor_type": "fp16-fp16"})).graph.nodes
    assert [node.dtype.name for node in nodes.values()] == ["int32", "int32", "float16"]


ADAMW = {"type": "adamw", "learning_rate": 0.1, "weight_decay": 0.5}


def decay_in_one_step(runner):
    """For each weight, the decoupled decay that it got. All gradients are zero."""
    before = runner.weights
    runner.labels[0][...] = runner.step(Mode.INFER)[1][0]
    runner.step()
    return {
        name: float(np.mean(1 - runner.weights[name] / before[name])) / ADAMW["learning_rate"]
        for name in before
    }


@pytest.mark.parametrize("model", [{}, {"clip_grad_by_norm": 1}], ids=["fused", "deferred"])
def test_a_layers_own_decay_replaces_adamws(engine, model):
    layers = [
        source("2:3:3"),
        {"name": "conv", "type": "conv2d", "filters": 2, "kernel_size": 2, "weight_decay": 0},
        {"name": "norm", "type": "layer_normalization", "axis": 3, "weight_decay": 0.2},
        dense("a", 4, weight_decay=0.7, bias_decay=0),
        dense("b", 3),
    ]
    text = model_text(layers, model={"loss": "mse", **model}, optimizer=ADAMW)
    expected = {
        **{"conv:filter": 0, "conv:bias": 0, "norm:gamma": 0.2, "norm:beta": 0.2},
        **{"a:weight": 0.7, "a:bias": 0, "b:weight": 0.5, "b:bias": 0.5},
    }
    assert decay_in_one_step(Runner(build(text), engine, 3)) == pytest.approx(expected, abs=1e-5)


def test_an_ini_adds_a_layers_decay_to_the_gradient_as_nntrainer_does(engine):
    text = """
        [model]
        loss = mse
        [optimizer]
        type = adamw | learning_rate = 0.1 | weight_decay = 0.5
        [a]
        type = fully_connected | input_shape = 4 | unit = 3 | weight_decay = 0.7 | bias_decay = 0
    """
    runner = Runner(build(text, suffix=".ini"), engine, 3)
    weight = runner.weights["a:weight"]
    assert decay_in_one_step(runner)["a:bias"] == pytest.approx(0.5, abs=1e-5)
    # Adam's first step has the size of the learning rate, whatever the gradient's.
    expected = 0.95 * weight - 0.1 * np.sign(weight)
    np.testing.assert_allclose(runner.weights["a:weight"], expected, atol=1e-4)


@pytest.mark.parametrize(
    "optimizer", [ADAMW | {"layer_decay": "add", "weight_decay": 0}, PLAIN_SGD]
)
def test_a_decay_that_goes_into_the_gradient_spares_the_bias(engine, optimizer):
    layers = [source(3), dense("a", 3, weight_decay=0.7)]
    text = model_text(layers, model={"loss": "mse"}, optimizer=optimizer)
    decays = decay_in_one_step(Runner(build(text), engine, 3))
    assert decays["a:bias"] == 0 != decays["a:weight"]


def test_any_user_of_a_shared_weight_can_give_it_a_decay(engine):
    layers = [source(3), dense("a", 3), dense("b", 3, shared_from="a", weight_decay=0)]
    runner = Runner(build(model_text(layers, model={"loss": "mse"}, optimizer=ADAMW)), engine, 3)
    assert decay_in_one_step(runner) == pytest.approx({"a:weight": 0, "a:bias": 0}, abs=1e-5)


@pytest.mark.parametrize(
    ("optimizer", "is_another_run"),
    [
        (ADAMW, True),
        (ADAMW | {"layer_decay": "add"}, False),
        (ADAMW | {"weight_decay": 0}, False),
        (PLAIN_SGD, False),
    ],
)
def test_resuming_sees_a_decay_of_zero_only_where_it_has_an_effect(optimizer, is_another_run):
    def settings(**keys):
        text = model_text([source(3), dense("a", 3, **keys)], optimizer=optimizer)
        return model_settings(build(text).spec, seed=0, shuffle=True)

    assert "optimizer.layer_decay" not in settings()
    assert (settings(weight_decay=0) != settings()) == is_another_run
