"""Packed sequences, against each sequence alone in float64."""

import numpy as np
import pytest

from nntcli.data.text.batches import Capacity
from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from tests.harness import (
    PLAIN_SGD,
    Runner,
    build,
    check_gradients,
    dense,
    model_text,
    source,
)
from tests.reference import run_graph

LENGTHS, SLOTS, ROWS = (3, 70, 1, 9), 6, 90
CAPACITY = Capacity(tokens=ROWS, slots=SLOTS, scored=ROWS)
ATTENTION = {"type": "multi_head_attention", "num_heads": 4}
ROTARY = {"num_key_value_heads": 2, "rotary_base": 50, "query_key_norm": True}


def classifier(length, layers, pooling="mean"):
    embedding = {"name": "e", "type": "embedding", "in_dim": 11, "out_dim": 16}
    head = {"type": "sequence_pooling", "pooling": pooling}, dense("head", 2)
    layers = [source(length), embedding, *layers, *head]
    return build(model_text(layers, model={"loss": "mse", "batch_size": 1}, optimizer=PLAIN_SGD))


@pytest.mark.parametrize(
    ("layers", "pooling"),
    [
        ([{"type": "positional_embedding", "max_timestep": 70}, ATTENTION], "mean"),
        ([{"type": "positional_encoding", "max_timestep": 70}, ATTENTION | ROTARY], "first"),
        ([{"type": "rms_normalization"}, ATTENTION | ROTARY | {"causal_mask": True}], "last"),
        ([{"type": "attention", "input_layers": "e,e", "causal_mask": True}], "mean"),
    ],
)
def test_packed_sequences_predict_and_train_as_they_do_alone(engine, random, layers, pooling):
    runner = Runner(classifier(max(LENGTHS), layers, pooling).for_texts(CAPACITY), engine, batch=1)
    starts = np.cumsum([0, *LENGTHS])
    tokens, labels = random.integers(11, size=(1, 1, 1, ROWS)), random.normal(size=(SLOTS, 1, 1, 2))
    positions = np.concatenate([range(length) for length in LENGTHS])
    runner.inputs = [
        tokens,
        np.pad(starts, (0, SLOTS - len(LENGTHS)), "edge"),
        np.pad(positions, (0, ROWS - len(positions))),
    ]
    runner.labels = [labels]
    graphs = [classifier(length, layers, pooling).graph for length in LENGTHS]
    texts = np.split(tokens, starts[1:], 3)

    def alone(weights):
        each = zip(graphs, texts, labels[:, None], strict=False)
        results = [run_graph(graph, weights, [text], [label]) for graph, text, label in each]
        return np.mean([loss for loss, _ in results]), [outputs[0] for _, outputs in results]

    before = runner.weights
    loss, outputs = alone(before)
    (got,) = runner.step(Mode.INFER, poison=True)[1]
    np.testing.assert_allclose(got[: len(LENGTHS)], np.concatenate(outputs), rtol=1e-4, atol=1e-4)
    assert runner.step(poison=True)[0] == pytest.approx(loss, rel=1e-4)
    check_gradients(runner, before, lambda changed: alone(before | changed)[0])


@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        ([ATTENTION | {"return_attention_weight": "after"}], "returns its attention weights"),
        (
            [
                {"name": "w", "type": "weight", "dim": "3:16"},
                ATTENTION | {"input_layers": "e,w,w"},
            ],
            "only some of its inputs are the text",
        ),
        ([dense("m", 9), ATTENTION | {"input_layers": "e,e,e,m"}], "it has a mask"),
    ],
)
def test_attention_that_cannot_keep_sequences_apart_is_refused(layers, reason):
    model = classifier(9, layers)
    with pytest.raises(InputError, match=reason):
        model.for_texts(CAPACITY)
