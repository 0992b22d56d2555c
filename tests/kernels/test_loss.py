import numpy as np
import pytest

from nntcli.ops.loss import UNSCORED, CountScored, SoftmaxCrossEntropy
from tests.reference import log_softmax


def expected_results(x, labels, weights, smoothing):
    """The losses, and their derivatives."""
    classes = x.shape[1]
    targets = np.eye(classes)[labels % classes] * (1 - smoothing) + smoothing / classes
    row_weights = np.where(labels == UNSCORED, 0, weights[labels % classes])[:, None]
    logs = log_softmax(x)
    return -(row_weights * targets * logs).sum(1), row_weights * (np.exp(logs) - targets)


@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize(("rows", "classes"), [(3, 2), (5, 16), (17, 17), (1100, 5), (3, 2011)])
def test_cross_entropy_on_slices_of_rows(bench, random, rows, classes, smoothing):
    logits, x = bench.normal(rows, classes)
    numbers, weights = random.integers(classes, size=rows), random.uniform(0.5, 2, classes)
    numbers[1::4] = UNSCORED
    labels, count = bench.given(numbers, dtype="int32"), bench.empty(1)
    derivative, losses = bench.empty(rows, classes), bench.empty(rows)
    predictions = bench.empty(rows, dtype="int32")
    others = bench.given(weights), bench.given([8]), 0.25, smoothing
    views = derivative, losses, predictions, logits, labels
    parts = range(1), range(1, rows)
    ops = [SoftmaxCrossEntropy(*(view.slice(0, p) for view in views), *others) for p in parts]
    bench.run(*ops, CountScored(count, labels))

    expected_losses, expected_derivative = expected_results(x, numbers, weights, smoothing)
    bench.check(losses, expected_losses)
    bench.check(derivative, 2 * expected_derivative)
    assert bench[predictions].tolist() == x.argmax(1).tolist()
    assert bench[count] == np.sum(numbers != UNSCORED)


def test_cross_entropy_of_extreme_logits_in_place(bench):
    logits = bench.given([[1e4, -np.inf, 0], [-1e4, -1e4, -1e4], [np.nan] * 3, [0, 0, 0]])
    labels, losses = bench.given([2, 0, UNSCORED, 3], dtype="int32"), bench.empty(4)
    bench.run(SoftmaxCrossEntropy(logits, losses, None, logits, labels))
    np.testing.assert_allclose(bench[losses], [1e4, np.log(3), 0, np.nan], rtol=1e-6)
    bench.check(logits, [[1, 0, -1], [-2 / 3, 1 / 3, 1 / 3], [0, 0, 0], [0, 0, 0]])
