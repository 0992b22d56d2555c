import numpy as np
import pytest

from nntcli.engine import Engine
from nntcli.graph.lowering import Mode
from tests.harness import (
    PLAIN_SGD,
    Runner,
    build,
    check_against_reference,
    model_text,
)
from tests.random_graphs import random_model


@pytest.mark.parametrize("seed", range(300))
def test_numbers_match_the_reference(engine, seed):
    model = build(random_model(seed, optimizer=PLAIN_SGD))
    check_against_reference(Runner(model, engine, batch=[1, 3, 7, 20, 2][seed % 5], seed=seed))


@pytest.mark.parametrize("seed", range(1000, 1030))
def test_bits_depend_on_neither_threads_nor_reuse(seed):
    text, results = random_model(seed, dropout_rate=0.3), []
    for threads, reuse in [(1, False), (1, True), (2, True), (4, True)]:
        with Engine(threads) as engine:
            model = build(text, f"model.memory_optimization={reuse}", threads=threads)
            runner = Runner(model, engine, batch=150)
            losses = [runner.step()[0] for _ in range(3)]
            results.append((losses, [values.tobytes() for values in runner.weights.values()]))
    assert all(result == results[0] for result in results)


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


@pytest.mark.parametrize("shape", ["1:3:4", "2:3:3", "3:1:1", "20:1:1", "37:5:3"])
@pytest.mark.parametrize("factors", ["1,1", "2,3"])
def test_nearest_upsampling_in_either_layout(engine, shape, factors):
    layers = [
        {"name": "norm", "type": "batch_normalization", "input_shape": shape},
        {"name": "up", "type": "upsample2d", "upsample": "nearest", "kernel_size": factors},
    ]
    text = model_text(layers, model={"loss": "mse"}, optimizer=PLAIN_SGD)
    check_against_reference(Runner(build(text), engine, 5), 1)


@pytest.mark.parametrize("upsample", ["nearest", "bilinear"])
def test_upsampling_of_a_batch_too_large_for_the_cache(engine, upsample):
    layers = [
        {"name": "norm", "type": "batch_normalization", "input_shape": "5:120:130"},
        {"name": "up", "type": "upsample2d", "upsample": upsample, "kernel_size": 2},
    ]
    text = model_text(layers, model={"loss": "mse"}, optimizer=PLAIN_SGD)
    check_against_reference(Runner(build(text), engine, 7), 1)
