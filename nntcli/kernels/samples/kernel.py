"""Reading a batch: from the file into its tensor, decoded where it lands."""

from llvmlite import ir

from nntcli.kernels.access import address_of, as_words, float_in, load, load_bytes, store
from nntcli.kernels.lanes import repeat
from nntcli.kernels.language import (
    FLOAT,
    VECTOR,
    Builder,
    Floats,
    Ints,
    Vector,
    helper,
    instruction,
    kernel,
)
from nntcli.kernels.movement.kernel import zero_span
from nntcli.kernels.random import hashed, key_of
from nntcli.kernels.system import PREAD, transfer
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import share
from nntcli.ops.samples import DOUBLES_AT_ONCE, Encoding

BYTES, DOUBLES = int(Encoding.BYTES), int(Encoding.DOUBLES)
DOUBLE = ir.DoubleType()
SHUFFLE_ROUNDS = 8
LEAST_HALF_BITS = 3  # narrower halves mix badly


@instruction
def scale_floats(build: Builder, x: Vector, factor: int, offset: int) -> Vector:
    """x * factor + offset, computed in float64. The two words are the bits of doubles."""
    factors, offsets = (repeat(build, build.bitcast(word, DOUBLE)) for word in (factor, offset))
    product = build.fmul(build.fpext(x, ir.VectorType(DOUBLE, LANES)), factors)
    return build.fptrunc(build.fadd(product, offsets), VECTOR)


@instruction
def scale_double(build: Builder, x: int, factor: int, offset: int) -> float:
    """The same for one value, which is the bits of a double too."""
    value, times, plus = (build.bitcast(word, DOUBLE) for word in (x, factor, offset))
    return build.fptrunc(build.fadd(build.fmul(value, times), plus), FLOAT)


@helper
def scale_in_place(floats: Floats, count: int, affine: Ints, channels: int) -> None:
    """floats[channels, count / channels] are scaled by affine[2, channels]."""
    for c in range(channels):
        end = (c + 1) * (count // channels)
        for i in range(end - count // channels, end, LANES):
            value = scale_floats(load(floats + i, end - i), affine[c], affine[channels + c])
            store(floats + i, value, end - i)


@helper
def narrow_doubles(
    floats: Floats, count: int, doubles: Ints, first: int, end: int, affine: Ints, channels: int
) -> None:
    """The part [first:end] of floats[count] = doubles[end - first], scaled as above."""
    if not channels:
        for i in range(first, end):
            floats[i] = float_in(doubles[i - first])
        return
    length = count // channels
    for c in range(first // length, (end - 1) // length + 1):
        for i in range(max(c * length, first), min((c + 1) * length, end)):
            floats[i] = scale_double(doubles[i - first], affine[c], affine[channels + c])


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
    workspace: Floats,
    syscall: int,
    out: Floats,
    failed: Ints,
    picks: Ints,
    affine: Ints,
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
    for row in range(first, end):
        sample, position = out + row * columns, start + picks[row] * record_bytes
        good = True
        if encoding == DOUBLES:  # they are twice as large as their place, so they come in pieces
            for low in range(0, stored, DOUBLES_AT_ONCE):
                high = min(low + DOUBLES_AT_ONCE, stored)
                size, at = 8 * (high - low), position + 8 * low
                good &= transfer(syscall, PREAD, descriptor, address_of(workspace), size, at)
                narrow_doubles(sample, stored, as_words(workspace), low, high, affine, channels)
        else:
            size = encoding * stored
            good = transfer(syscall, PREAD, descriptor, address_of(sample), size, position)
            if encoding == BYTES:
                widen_bytes(sample, stored)
            scale_in_place(sample, stored, affine, channels)
        if good and stored < columns:
            good = expand_classes(sample, stored, columns // stored)
        if not good:
            failed[0] = picks[row] + 1
