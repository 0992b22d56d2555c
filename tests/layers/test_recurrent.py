"""Recurrent layers and cells."""

import numpy as np
import pytest

from nntcli.graph.lowering import Mode
from tests.harness import (
    check_against_reference,
    dense,
    runner_for,
    source,
)

STATES = [source(4), dense("x", 3), dense("h", 5, "in"), dense("c", 5, "in")]
BIDIRECTIONAL_LAYERS = [
    {"unit": 3, "bidirectional": True} | keys
    for keys in (
        {"type": "lstm"},
        {"type": "lstm", "reverse_summary": "last_step"},
        {"type": "rnn"},
        {"type": "gru", "return_sequences": True},
        {"type": "gru", "reset_after": False, "hidden_state_activation": "elu"},
    )
]


@pytest.mark.parametrize(
    "layers",
    [
        [source(7), {"type": "embedding", "in_dim": 4, "out_dim": 20}, {"type": "gru", "unit": 3}],
        [
            *STATES,
            {"name": "s", "type": "lstmcell", "unit": 5, "input_layers": "x,h,c"},
            {"type": "add", "input_layers": "s,s(1)"},
        ],
        [source("4:3"), dense("a", 2), {"type": "lstm", "unit": 1}],
        [source("13:3"), dense("a", 2), {"type": "lstm", "unit": 1}],
        [source("13:3"), dense("a", 2), {"type": "gru", "unit": 70, "reset_after": False}],
        [
            source("1:40:20"),
            dense("a", 33),
            {"type": "lstm", "unit": 48, "bidirectional": True, "return_sequences": True},
        ],
    ],
)
def test_long_wide_and_narrow_recurrences(engine, layers):
    check_against_reference(runner_for(engine, *layers, batch=37))


@pytest.mark.parametrize("layer", BIDIRECTIONAL_LAYERS)
def test_bidirectional_layers(engine, layer):
    check_against_reference(runner_for(engine, source("5:3"), dense("a", 2), layer))


@pytest.mark.parametrize("kind", ["rnn", "gru", "lstm"])
def test_a_bidirectional_summary_holds_the_end_of_each_pass(engine, kind):
    layer = {"type": kind, "unit": 4, "bidirectional": True}
    summary, sequence = (
        runner_for(engine, source("6:3"), layer | {"return_sequences": flag}).step(Mode.INFER)[1][0]
        for flag in (False, True)
    )
    np.testing.assert_allclose(summary[:, 0, 0, :4], sequence[:, 0, -1, :4], atol=1e-6)
    np.testing.assert_allclose(summary[:, 0, 0, 4:], sequence[:, 0, 0, 4:], atol=1e-6)
