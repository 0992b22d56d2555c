"""Arithmetic and activation layers, with inputs that the random graphs do not reach."""

import numpy as np
import pytest

from nntcli.graph.lowering import Mode
from tests import reference
from tests.harness import (
    check_against_reference,
    dense,
    runner_for,
    source,
)


@pytest.mark.parametrize(
    "layers",
    [
        [
            source("2:3:4"),
            dense("a", 3),
            dense("b", 5, "in"),
            {"type": "matmul", "input_layers": "a,b"},
        ],
        [
            source("2:3:4"),
            {"name": "w", "type": "weight", "dim": "4:5"},
            {"type": "matmul", "input_layers": "in,w"},
        ],
        [
            source("3:4"),
            dense("a", 4),
            dense("b", 1, "in", activation="softplus"),
            {"type": "sqrt"},
            {"name": "p", "type": "pow", "exponent": -1.5},
            {"type": "divide", "input_layers": "a,p"},
        ],
        [source(4), dense("a", 4, activation="tanh"), {"type": "tan"}],
        [source("2:4"), dense("a", 19), {"type": "log_softmax"}],
        [source(4), dense("a", 3), {"type": "rescale", "scale": 2.5, "offset": -1}],
        *(
            [
                source(30),
                dense("a", 30),
                {"type": "addition", "input_layers": "a,a", "activation": f},
            ]
            for f in ("relu6", "hard_sigmoid", "hard_swish")
        ),
    ],
)
def test_values_and_gradients(engine, layers):
    check_against_reference(runner_for(engine, *layers, batch=37))


def test_log_softmax_is_exact_for_large_values_and_large_gaps(engine):
    runner = runner_for(engine, source(4), dense("a", 4), {"type": "log_softmax"}, batch=2)
    for weight in runner.model.graph.weights:
        runner.array(weight.view)[...] = np.eye(4) if weight.name == "a:weight" else 0
    runner.inputs[0][:, 0, 0] = x = np.array([[1e4, 1e4 + 1, 1e4 + 2, 1e4 + 3], [0, 1, -60, -900]])
    got = runner.step(Mode.INFER)[1][0][:, 0, 0]
    np.testing.assert_allclose(got, reference.log_softmax(x), rtol=1e-5)
