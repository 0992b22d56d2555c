"""Reading a batch: from the file into its tensor, decoded where it lands."""

from nntcli.kernels.access import address_of, load, load_bytes, store
from nntcli.kernels.language import Floats, Ints, helper, kernel
from nntcli.kernels.movement import zero_span
from nntcli.kernels.random import hashed, key_of
from nntcli.kernels.system import PREAD, transfer
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import share
from nntcli.ops.samples import Encoding

BYTES = int(Encoding.BYTES)
SHUFFLE_ROUNDS = 8
LEAST_HALF_BITS = 3  # narrower halves mix badly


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


@helper
def permuted(key: int, number: int, bits: int) -> int:
    """A Feistel network: one-to-one on numbers of twice that many bits."""
    mask = (1 << bits) - 1
    left, right = number >> bits, number & mask
    for round_number in range(SHUFFLE_ROUNDS):
        left, right = right, (left + hashed(key, right * SHUFFLE_ROUNDS + round_number)) & mask
    return left << bits | right


@kernel
def shuffle(picks: Ints, seeds: Ints, count: int, size: int) -> None:
    """picks[size] become the numbers at those places of a permutation of 0 .. count - 1."""
    key, bits = key_of(seeds, -1), LEAST_HALF_BITS
    while 1 << 2 * bits < count:
        bits += 1
    for i in range(size):
        picks[i] = permuted(key, picks[i], bits)
        while picks[i] >= count:  # its cycle leads back into the range
            picks[i] = permuted(key, picks[i], bits)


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
        sample, position = out + row * columns, start + picks[row] * record_bytes
        good = transfer(syscall, PREAD, descriptor, address_of(sample), size, position)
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
