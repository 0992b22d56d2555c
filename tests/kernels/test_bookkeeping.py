"""Learning rates, the optimizers' coefficients and the loss scale, against Python's float64."""

from math import cos, inf, nan, pi

import numpy as np
import pytest

from nntcli.config.optimizers import (
    Adam,
    AdamW,
    Constant,
    Cosine,
    Exponential,
    Linear,
    Sgd,
    Stepwise,
)
from nntcli.ops import controls
from nntcli.ops.bookkeeping import FinishStep, StartStep, StepOutcome
from nntcli.ops.step import Step
from nntcli.ops.update import Coefficients
from nntcli.training.optimizer import Optimizer
from tests.harness import build, dense, model_text, source

LONG_RUN = [0, 1, 2, 9, 99, 749, 750, 751, 12_345, 10**6, 3 * 10**9]


def started(bench, optimizer, iteration, run_steps=None):
    """The learning rate and the coefficients that a step starts with."""
    start, _ = optimizer.with_bookkeeping(Step([], [], [], []), scales_loss=False).ops
    assert isinstance(start, StartStep)
    bench.set(controls.CLOCK, [7, iteration])
    if optimizer.run_steps:
        bench.set(optimizer.run_steps, [run_steps])
    bench.run(start)
    assert bench[controls.LOSS] == 0
    return bench[controls.LEARNING_RATE][0], bench[optimizer.coefficients]


def rates(bench, schedule, iterations, run_steps=None):
    return [started(bench, Optimizer(Sgd(), schedule, [], []), t, run_steps)[0] for t in iterations]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Constant(learning_rate=2.0), [2] * 6),
        (Stepwise(learning_rate=(3.0, 2.0, 1.0), iteration=(0, 2)), [3, 2, 2, 1, 1, 1]),
        (Linear(max_learning_rate=5.0, min_learning_rate=1.0, decay_steps=4), [5, 4, 3, 2, 1, 1]),
        (Cosine(max_learning_rate=5.0, min_learning_rate=1.0, decay_steps=3), [5, 4, 2, 5, 4, 2]),
    ],
)
def test_schedules(bench, schedule, expected):
    assert rates(bench, schedule, range(6)) == expected


FROM_6_TO_2 = {"max_learning_rate": 6.0, "min_learning_rate": 2.0}


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Constant(learning_rate=6.0, warmup_steps=3), [2, 4, 6, 6, 6, 6, 6, 6]),
        (Constant(learning_rate=6.0, warmup_ratio=0.3), [3, 6, 6, 6, 6, 6, 6, 6]),
        (
            Exponential(learning_rate=8.0, decay_rate=0.5, decay_steps=1, warmup_steps=4),
            [2, 4, 6, 8, 8, 4, 2, 1],
        ),
        (
            Stepwise(learning_rate=(4.0, 1.0), iteration=(3,), warmup_steps=2),
            [2, 4, 4, 4, 1, 1, 1, 1],
        ),
        (Linear(**FROM_6_TO_2, warmup_ratio=0.3), [3, 6, 6, 5, 4, 3, 2, 2]),
        (Linear(**FROM_6_TO_2, warmup_steps=2, decay_steps=2), [3, 6, 6, 4, 2, 2, 2, 2]),
        (Linear(**FROM_6_TO_2, warmup_steps=6), [1, 2, 3, 4, 5, 6, 6, 2]),
        (Cosine(**FROM_6_TO_2, warmup_steps=3), [2, 4, 6, 6, 5, 3, 2, 2]),
    ],
)
def test_warming_up_and_spanning_a_run_of_six_steps(bench, schedule, expected):
    assert rates(bench, schedule, range(8), run_steps=6) == expected


@pytest.mark.parametrize("steps", [750, 10**9])
def test_curves_are_exact_in_float32_throughout_a_long_run(bench, steps):
    exponential = Exponential(learning_rate=0.003, decay_rate=0.97, decay_steps=steps)
    expected = [0.003 * 0.97 ** (t / steps) for t in LONG_RUN]
    np.testing.assert_array_max_ulp(
        np.float32(rates(bench, exponential, LONG_RUN)), np.float32(expected), 1
    )
    cosine = Cosine(max_learning_rate=0.1, min_learning_rate=0.0, decay_steps=steps)
    expected = [0.05 * (1 + cos(pi * (t % steps) / steps)) for t in LONG_RUN]
    assert rates(bench, cosine, LONG_RUN) == list(np.float32(expected))


@pytest.mark.parametrize("torch_ref", [False, True])
def test_adams_bias_correction(bench, torch_ref):
    optimizer = Optimizer(Adam(torch_ref=torch_ref), Constant(learning_rate=0.01), [], [])
    for t in LONG_RUN:
        (row,) = started(bench, optimizer, t)[1]
        got, root = Coefficients(*row), (1 - 0.999 ** (t + 1)) ** 0.5
        assert got.rate == np.float32(0.01 * root / (1 - 0.9 ** (t + 1)))
        assert got.epsilon == np.float32(1e-7 * root if torch_ref else 1e-7)
        assert got.second_gain == np.float32(0.001)  # in float32, 1 - 0.999 is off by 1e-5 of it


def test_each_decay_has_a_row_of_coefficients(bench):
    weights = build(model_text([source(2), dense("a", 2, bias_decay=0.25)])).graph.weights
    optimizer = Optimizer(AdamW(weight_decay=0.5), Constant(learning_rate=2.0), weights, weights)
    assert [Coefficients(*row).shrink for row in started(bench, optimizer, 3)[1]] == [0.5, 1]


@pytest.mark.parametrize(
    ("norm", "before", "after", "outcome"),
    [
        (3.0, (8, 5), (8, 6), StepOutcome.APPLIED),
        (3.0, (8, 1999), (16, 0), StepOutcome.APPLIED),
        (3.0, (2**32, 1999), (2**32, 0), StepOutcome.APPLIED),
        (inf, (8, 1999), (4, 0), StepOutcome.RETRY),
        (nan, (2, 5), (1, 0), StepOutcome.RETRY),
        (inf, (1, 5), (1, 5), StepOutcome.DIVERGED),
    ],
)
def test_the_loss_scale_follows_overflows(bench, norm, before, after, outcome):
    scaling = controls.GRADIENT_NORM, controls.LOSS_SCALE, controls.STEPS_AT_SCALE
    for view, value in zip(scaling, (norm, *before), strict=True):
        bench.set(view, value)
    bench.set(controls.CLOCK, [7, 40])
    bench.run(FinishStep(controls.CLOCK, controls.STEP_OUTCOME, *scaling))
    assert (bench[controls.LOSS_SCALE], bench[controls.STEPS_AT_SCALE]) == after
    assert bench[controls.STEP_OUTCOME] == outcome
    assert list(bench[controls.CLOCK]) == [7, 41 if outcome is StepOutcome.APPLIED else 40]
