"""Reading a batch: from the file into its tensor, decoded where it lands."""

from nntcli.kernels.access import load, load_bytes, store
from nntcli.kernels.language import Floats, Ints, helper, kernel
from nntcli.kernels.movement import zero_span
from nntcli.kernels.random import hashed, key_of
from nntcli.kernels.system import read_at
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import share
from nntcli.ops.samples import Encoding

BYTES = int(Encoding.BYTES)


@helper
def read_fully(
    syscall: int, descriptor: int, out: Floats, skip: int, size: int, position: int
) -> bool:
    done = 0
    while done < size:
        came = read_at(syscall, descriptor, out, skip + done, size - done, position + done)
        if came <= 0:
            return False
        done += came
    return True


@helper
def widen_bytes(floats: Floats, count: int) -> None:
    """The first `count` bytes become floats[count]. From the end, so none is overwritten early."""
    for i in range((count - 1) // LANES * LANES, -1, -LANES):
        store(floats + i, load_bytes(floats, i, count - i), count - i)


@helper
def expand_classes(floats: Floats, count: int, classes: int) -> bool:
    """floats[count] of class numbers become one-hot floats[count, classes], from the end."""
    for i in range(count - 1, -1, -1):
        number = floats[i]
        if not 0 <= number < classes:
            return False
        zero_span(floats + i * classes, classes)
        floats[i * classes + int(number)] = 1
    return True


@kernel
def shuffle(order: Ints, seeds: Ints, count: int) -> None:
    """order[count] = a permutation, by Fisher and Yates's method."""
    key = key_of(seeds, -1)
    for i in range(count):
        j = (hashed(key, i) & (2**63 - 1)) % (i + 1)
        order[i] = order[j]
        order[j] = i


@kernel
def read_samples(
    task: int,
    syscall: int,
    out: Floats,
    failed: Ints,
    picks: Ints,
    affine: Floats,
    channels: int,
    descriptor: int,
    start: int,
    record_bytes: int,
    stored: int,
    encoding: int,
    rows: int,
    columns: int,
    task_rows: int,
) -> None:
    """out[rows, columns] = the records picks[rows], times affine[0, c], plus affine[1, c]."""
    first, end = share(task, task_rows, rows)
    size = stored if encoding == BYTES else 4 * stored
    for row in range(first, end):
        sample = out + row * columns
        good = read_fully(syscall, descriptor, sample, 0, size, start + picks[row] * record_bytes)
        if encoding == BYTES:
            widen_bytes(sample, stored)
        if good and stored < columns:
            good = expand_classes(sample, stored, columns // stored)
        if not good:
            failed[0] = picks[row] + 1
        for c in range(channels):
            last = (c + 1) * (columns // channels)
            for i in range(last - columns // channels, last, LANES):
                value = load(sample + i, last - i) * affine[c] + affine[channels + c]
                store(sample + i, value, last - i)
