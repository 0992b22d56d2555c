"""Each kind of layer that can have packed weights, frozen between two layers that are trained."""

from pathlib import Path

import numpy as np
import pytest

import nntcli
from nntcli.graph.lowering import Mode
from nntcli.training.incremental import Incremental
from nntcli.training.start import initialize_fresh
from tests.harness import PLAIN_SGD, build, dense, model_text, source

pytestmark = pytest.mark.slow

TYPES = ["BF16-BF16", "QINT8-FP32"]
ROW = [source(4), dense("a", 20)]
SEQUENCE = [source("9:4"), dense("a", 20)]
IMAGE = [source("18:5:4"), dense("a", 6)]
STATE = {"unit": 20, "input_layers": "a,a"}
CASES = {
    "fully_connected": (SEQUENCE, {"unit": 17}),
    "conv1d": ([source("18:1:4"), dense("a", 7)], {"filters": 5, "kernel_size": 3}),
    "conv2d": (IMAGE, {"filters": 17, "kernel_size": 3, "stride": 2, "padding": "same"}),
    "multi_head_attention": (SEQUENCE, {"input_layers": "a,a,a", "num_heads": 2}),
    "mol_attention": (
        [*ROW, source("6:3", "values"), dense("state", 2, "in")],
        {"input_layers": "a,values,state", "unit": 16, "mol_k": 2},
    ),
    "gru": (SEQUENCE, {"unit": 7, "reset_after": False}),
    "lstm": (SEQUENCE, {"unit": 18, "bidirectional": True, "return_sequences": True}),
    "rnncell": (ROW, STATE),
}


def assert_close(got, expected, roundings):
    """In root mean square, either type moves a factor by about 2^-7 of itself or less.

    For int8 that is a step of max / 127, over sqrt(12), where the largest value is 3 sigma.
    """
    error = np.linalg.norm(got - expected)
    assert 0 < error <= roundings * 2**-7 * np.linalg.norm(expected)


@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize("kind", CASES)
def test_outputs_and_derivatives_are_within_their_rounding_of_float32(folder, random, kind, types):
    before, keys = CASES[kind]
    layers = [*before, {"name": "tested", "type": kind, "trainable": False, **keys}, dense("b", 3)]
    text = model_text(layers, model={"loss": "mse", "batch_size": 8}, optimizer=PLAIN_SGD)
    Path("model.yaml").write_text(text)
    model = build(text, f"model.model_tensor_type={types}")
    assert any(weight.stored for weight in model.graph.nodes["tested"].weights.values())
    x, y = ([random.normal(size=(8, *p.shape)) for p in ports] for ports in model.ports[:2])
    results = []
    for each in (types, "FP32-FP32"):
        with nntcli.Network("model.yaml", settings={"model.model_tensor_type": each}) as network:
            outputs, start = network.predict(*x), network.get_weights()["a:weight"]
            network.fit(tuple(x), tuple(y))
            results.append((outputs, network.get_weights()["a:weight"] - start))
    (outputs, change), (exact_outputs, exact_change) = results
    # Independent errors add as squares. At most 5 products in a row round 2 factors each.
    assert_close(outputs, exact_outputs, 10**0.5)
    assert_close(change, exact_change, 20**0.5)


@pytest.mark.parametrize("types", TYPES)
def test_a_token_at_a_time_gives_the_scores_of_the_whole_sequence(engine, random, types):
    layers = [
        source(6),
        {"name": "table", "type": "embedding", "in_dim": 700, "out_dim": 32},
        {"type": "multi_head_attention", "input_layers": ["table"] * 3, "causal_mask": True},
        dense("scores", 700, tied_to="table"),
    ]
    tokens, scores = random.integers(257, 700, size=(1, 1, 1, 6)), {}
    for each, length in ((types, 1), ("FP32-FP32", 6)):
        model = build(model_text(layers), f"model.model_tensor_type={each}", mode=Mode.INFER)
        run = Incremental(model, engine, capacity=6, lengths=[1, 6], batches=[1])
        initialize_fresh(run, None, 0, print)
        steps = (run.run(n, [tokens[..., n : n + length]])[0].copy() for n in range(0, 6, length))
        scores[each] = np.concatenate(list(steps), axis=2)
    assert_close(scores[types], scores["FP32-FP32"], 10**0.5)
