"""Cross entropy from class numbers; `nntcli.ops.loss` has the formulas."""

from math import nan

from nntcli.kernels.access import load, load_one, store, store_one, value_at
from nntcli.kernels.functions import divide_or_zero, exp, log
from nntcli.kernels.language import Floats, Int32s, helper, kernel
from nntcli.kernels.movement.kernel import zero_span
from nntcli.kernels.rowwise.kernel import largest
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import share
from nntcli.kernels.vector import keep_first, largest_lane, splat, sum_lanes
from nntcli.ops.loss import UNSCORED


@helper
def first_at_least(x: Floats, count: int, bound: float) -> int:
    """The position of the first of x[count] that reaches the bound, or else the last position."""
    position = 0
    while position < count - 1 and value_at(x + position) < bound:
        position += 1
    return position


@kernel
def softmax_cross_entropy(
    task: int,
    derivative: Floats,
    losses: Floats,
    predictions: Int32s,
    logits: Floats,
    labels: Int32s,
    class_weights: Floats,
    scale: Floats,
    factor: float,
    smoothing: float,
    rows: int,
    columns: int,
    task_rows: int,
) -> None:
    """logits and derivative are [rows, columns]; losses, predictions and labels are [rows]."""
    start, end = share(task, task_rows, rows)
    other_target = largest_lane(splat(smoothing) / columns)
    label_target = largest_lane(1 - splat(smoothing) + other_target)
    for row in range(start, end):
        x, dx, label = logits + row * columns, derivative + row * columns, labels[row]
        top = largest(x, columns, 1)
        if predictions:
            predictions[row] = first_at_least(x, columns, top)
        if not 0 <= label < columns:
            losses[row] = 0 if label == UNSCORED else nan
            if derivative:
                zero_span(dx, columns)
            continue

        # -ln(p) = ln(total) + top - x. Measured from the top, no exponential overflows.
        total, shifted_sum = splat(0), splat(0)
        for j in range(0, columns, LANES):
            shifted = load(x + j, columns - j) - top
            total += keep_first(exp(shifted), columns - j, 0)
            shifted_sum += keep_first(shifted, columns - j, 0)
        total = splat(sum_lanes(total))
        label_shifted = load_one(x + label) - top
        loss = log(total) - (1 - splat(smoothing)) * label_shifted
        if smoothing:  # without it, a logit of -inf must not make the loss NaN
            loss -= other_target * splat(sum_lanes(shifted_sum))
        weight = load_one(class_weights + label) if class_weights else splat(1)
        store_one(losses + row, loss * weight)
        if not derivative:
            continue

        # The exponentials are computed again, since a float16 derivative could not hold them.
        if scale:
            weight *= load_one(scale)
        inverse = divide_or_zero(splat(1), total)
        label_error = largest_lane(exp(label_shifted) * inverse) - label_target
        for j in range(0, columns, LANES):
            error = exp(load(x + j, columns - j) - top) * inverse - other_target
            store(dx + j, error * factor * weight, columns - j)
        store_one(dx + label, splat(label_error) * factor * weight)


@kernel
def count_scored(count: Floats, labels: Int32s, size: int) -> None:
    """count[1] = how many of labels[size] are scored."""
    scored = 0
    for i in range(size):
        if labels[i] != UNSCORED:
            scored += 1
    count[0] = scored
