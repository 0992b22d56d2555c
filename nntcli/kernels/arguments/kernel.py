"""Takes a batch from the arrays of a C program; `nntcli.ops.arguments` has the shapes."""

from nntcli.executable.status import Status
from nntcli.kernels.access import as_int32s, floats_at, load
from nntcli.kernels.arguments.schedule import CHECKED_FLOATS
from nntcli.kernels.language import Floats, Int32s, Ints, kernel
from nntcli.kernels.movement.kernel import copy_span
from nntcli.kernels.samples.kernel import FLOAT32, decode_integers, scale_in_place
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import share
from nntcli.kernels.vector import equal, largest_lane, maximum, splat, sum_lanes, where
from nntcli.ops.arguments import PADDING
from nntcli.ops.loss import UNSCORED


@kernel
def check_values(
    task: int,
    values: Floats,
    size: int,
    lowest: float,
    highest: float,
    exception: float,
    if_not_finite: int,
    if_out_of_range: int,
    fault: Ints,
) -> None:
    start, end = share(task, CHECKED_FLOATS, size)
    zeros, largest, largest_negated = splat(0), splat(0), splat(0)
    for i in range(start, end, LANES):
        x = load(values + i, end - i)
        x = where(equal(x, exception), 0, x)
        zeros += x - x  # NaN, unless x is finite
        largest, largest_negated = maximum(largest, x), maximum(largest_negated, -x)
    if sum_lanes(zeros) != 0:
        fault[0] = if_not_finite
    elif largest_lane(largest) > highest or -largest_lane(largest_negated) < lowest:
        fault[0] = if_out_of_range


@kernel
def check_sums(
    task: int,
    probabilities: Floats,
    tolerance: float,
    rows: int,
    columns: int,
    task_rows: int,
    fault: Ints,
) -> None:
    first, end = share(task, task_rows, rows)
    for row in range(first, end):
        sums = splat(0)
        for i in range(0, columns, LANES):
            sums += load(probabilities + (row * columns + i), columns - i)
        if abs(sum_lanes(sums) - 1) > tolerance:
            fault[0] = Status.OUT_OF_RANGE.value


@kernel
def find_classes(
    task: int,
    one_hot: Floats,
    classes: Int32s,
    rows: int,
    columns: int,
    task_rows: int,
    fault: Ints,
) -> None:
    first, end = share(task, task_rows, rows)
    for row in range(first, end):
        found = UNSCORED
        for column in range(columns):
            probability = one_hot[row * columns + column]
            if probability == 1 and found == UNSCORED:
                found = column
            elif probability != 0:
                fault[0] = Status.OUT_OF_RANGE.value
        classes[row] = found


@kernel
def copy_samples(
    task: int,
    out: int,
    source: Floats,
    affine: Ints,
    channels: int,
    as_integers: bool,
    rows: int,
    columns: int,
    task_rows: int,
) -> None:
    """`out` is the address of float32 values, or with `as_integers` of int32 values."""
    first, end = share(task, task_rows, rows)
    for row in range(first, end):
        sample, given = floats_at(out) + row * columns, source + row * columns
        if as_integers:
            decode_integers(as_int32s(sample), given, columns, FLOAT32)
        else:
            copy_span(sample, given, columns)
            scale_in_place(sample, columns, affine, channels)


@kernel
def pack_texts(
    tokens: Int32s,
    starts: Int32s,
    positions: Int32s,
    texts: Floats,
    targets: Int32s,
    labels: Floats,
    count: int,
    length: int,
    rows: int,
    slots: int,
    fault: Ints,
) -> None:
    """tokens, positions, targets: [rows]; starts: [slots + 1]; texts, labels: [count, length]"""
    row = 0
    for text in range(count):
        starts[text] = row
        for position in range(length):
            token = texts[text * length + position]
            if token == PADDING:
                break
            tokens[row], positions[row] = int(token), position
            if targets:
                targets[row] = int(labels[text * length + position])
            row += 1
        if row == starts[text]:
            fault[0] = Status.OUT_OF_RANGE.value
    for slot in range(count, slots + 1):
        starts[slot] = row
    for spare in range(row, rows):
        tokens[spare] = positions[spare] = 0
        if targets:
            targets[spare] = UNSCORED
