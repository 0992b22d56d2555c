import pytest

from nntcli.engine import Engine
from tests.harness import (
    PLAIN_SGD,
    Runner,
    build,
    check_against_reference,
)
from tests.marks import sweep
from tests.random_graphs import random_model


@pytest.mark.parametrize("seed", sweep(range(300), quick=25))
def test_numbers_match_the_reference(engine, seed):
    model = build(random_model(seed, optimizer=PLAIN_SGD))
    check_against_reference(Runner(model, engine, batch=[1, 3, 7, 20, 2][seed % 5], seed=seed))


@pytest.mark.parametrize("seed", sweep(range(1000, 1030), quick=4))
def test_bits_depend_on_neither_threads_nor_reuse(seed):
    text, results = random_model(seed, dropout_rate=0.3), []
    for threads, reuse in [(1, False), (1, True), (2, True), (4, True)]:
        with Engine(threads) as engine:
            model = build(text, f"model.memory_optimization={reuse}", threads=threads)
            runner = Runner(model, engine, batch=150)
            losses = [runner.step()[0] for _ in range(3)]
            results.append((losses, [values.tobytes() for values in runner.weights.values()]))
    assert all(result == results[0] for result in results)
