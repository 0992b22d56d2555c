"""A large output layer and its cross entropy run in slices of rows."""

from copy import copy
from functools import partial

import numpy as np
import pytest

from nntcli.graph.lowering import Mode
from nntcli.graph.passes import logits
from nntcli.memory.lifespan import derive_lifespans
from nntcli.ops.loss import SoftmaxCrossEntropy
from tests.harness import Runner, check_against_reference, dense, runner_for, source

TOKENS, WIDTH, LENGTH, BATCH = 23, 5, 19, 4
EMBEDDING = {"name": "embed", "type": "embedding", "in_dim": TOKENS, "out_dim": WIDTH}
FROZEN, TIED, LORA = {"trainable": False}, {"tied_to": "embed"}, {"lora_rank": 2, "lora_alpha": 3}

MODELS = {
    "plain": ({}, {}, {}),
    "tied": ({}, TIED, {"loss_reduction": "token_mean", "label_smoothing": 0.1}),
    "tied and frozen": (FROZEN, TIED | FROZEN, {}),
    "tied with adapters": ({}, TIED | LORA, {}),
    "adapters on frozen layers": (FROZEN, LORA, {"clip_grad_by_norm": 1e6}),
    "distributed": ({}, {"distribute": True}, {}),
}


def language_model(engine, embed, head, keys):
    layers = [
        source(LENGTH),
        EMBEDDING | embed,
        dense("hidden", WIDTH, activation="tanh"),
        dense("head", TOKENS, activation="softmax", **head),
    ]
    runner = runner_for(engine, *layers, batch=BATCH, loss="cross", class_numbers=True, **keys)
    runner.labels[0][1, 0, 3:9] = 0  # these rows are not scored
    return runner


@pytest.fixture
def small_slices(monkeypatch):
    """Call it to make the slices of later models 16 rows."""
    return lambda: monkeypatch.setattr(logits, "SLICE_VALUES", 16 * TOKENS)


def slice_rows(step):
    return [op.logits.shape[0] for op in step.ops if isinstance(op, SoftmaxCrossEntropy)]


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_slices_give_the_results_of_whole_logits(engine, small_slices, model):
    whole = language_model(engine, *model)
    small_slices()
    sliced = language_model(engine, *model)
    for mode in (Mode.EVALUATE, Mode.TRAIN):
        assert slice_rows(whole.plans[mode].step) == [76]
        assert slice_rows(sliced.plans[mode].step) == [16, 16, 16, 16, 12]
        loss, predictions = sliced.step(mode, poison=True)
        expected_loss, expected_predictions = whole.step(mode)
        assert loss == pytest.approx(expected_loss, rel=1e-6)
        np.testing.assert_array_equal(predictions, expected_predictions)
    for name, values in whole.weights.items():
        np.testing.assert_allclose(sliced.weights[name], values, atol=1e-5)
    check_against_reference(language_model(engine, *model))


@pytest.mark.parametrize("head", [{}, TIED], ids=["plain", "tied"])
def test_a_split_batch_adds_to_one_gradient(engine, small_slices, head):
    whole = language_model(engine, {}, head, {})
    small_slices()
    model = copy(whole.model)
    model.step = partial(model.step, piece=2)
    split = Runner(model, engine, BATCH, class_numbers=True)
    split.labels = whole.labels
    step = split.plans[Mode.TRAIN].step
    assert slice_rows(step) == [16, 16, 6] * 2
    names = {
        tensor.name
        for tensor in derive_lifespans(step)
        if tensor.size == TOKENS * WIDTH and (head or tensor.name.startswith("head"))
    }
    assert names == {"head:weight:gradient"}
    whole.step()
    split.step(poison=True)
    for name, values in whole.weights.items():
        np.testing.assert_allclose(split.weights[name], values, atol=1e-5)


def test_logits_that_no_product_makes_stay_whole(engine, small_slices):
    small_slices()
    layers = [
        source(f"1:{LENGTH}:3"),
        dense("head", TOKENS),
        {"type": "rescale", "scale": 0.5, "activation": "softmax"},
    ]
    runner = runner_for(engine, *layers, loss="cross", class_numbers=True)
    assert slice_rows(runner.plans[Mode.TRAIN].step) == [3 * LENGTH]
    check_against_reference(runner)
