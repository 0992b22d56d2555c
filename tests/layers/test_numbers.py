"""The layers for a table's numbers, at their extremes. test_every_type.py has the usual cases."""

import numpy as np
import pytest

from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from tests.harness import Runner, build, check_against_reference, model_text, runner_for, source


def test_the_largest_numbers_are_clipped_to_the_limit(engine):
    model = build(model_text([source(4), {"type": "smooth_clip"}]), mode=Mode.INFER)
    runner = Runner(model, engine, batch=1)
    runner.inputs[0][...] = [-3e38, -4, 1e-30, 1e25]
    (outputs,) = runner.step(Mode.INFER)[1]
    np.testing.assert_allclose(outputs.ravel(), [-3, -2.4, 1e-30, 3], rtol=1e-6)


@pytest.mark.parametrize("keys", [{}, {"waves": 1, "out_dim": 1, "numbers": 1}], ids=str)
def test_embeddings_of_any_size(engine, keys):
    check_against_reference(runner_for(engine, source(3), {"type": "number_embedding", **keys}))


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"numbers": 4}, "4 values of a row of 3"), ({"max_frequency": 0.01}, "is below")],
)
def test_impossible_embeddings_are_refused(engine, keys, message):
    with pytest.raises(InputError, match=message):
        runner_for(engine, source(3), {"type": "number_embedding", **keys})
