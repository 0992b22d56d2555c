"""Reads a batch from its file into its tensor, and decodes it there."""

from llvmlite import ir

from nntcli.executable.format import FILE_SPAN
from nntcli.kernels.access import (
    address_of,
    as_int32s,
    as_words,
    float_in,
    floats_at,
    load,
    load_bytes,
    store,
    value_at,
)
from nntcli.kernels.lanes import repeat
from nntcli.kernels.language import (
    FLOAT,
    I64,
    VECTOR,
    Builder,
    Floats,
    Int32s,
    Ints,
    Vector,
    helper,
    instruction,
    kernel,
)
from nntcli.kernels.movement.kernel import zero_span
from nntcli.kernels.random import hashed, key_of
from nntcli.kernels.samples.schedule import BUFFERED_VALUES
from nntcli.kernels.system import PREAD, transfer
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import share
from nntcli.kernels.vector import largest_lane
from nntcli.ops.samples import Encoding

UINT8, FLOAT32, FLOAT64 = int(Encoding.UINT8), int(Encoding.FLOAT32), int(Encoding.FLOAT64)
INT32 = int(Encoding.INT32)
DOUBLE = ir.DoubleType()
SHUFFLE_ROUNDS = 8
MIN_HALF_BITS = 3  # a Feistel network with narrower halves shuffles badly


@instruction
def scale_floats(build: Builder, x: Vector, factor: int, offset: int) -> Vector:
    """x * factor + offset, computed in float64. The two words are the bits of doubles."""
    factors, offsets = (repeat(build, build.bitcast(word, DOUBLE)) for word in (factor, offset))
    product = build.fmul(build.fpext(x, ir.VectorType(DOUBLE, LANES)), factors)
    return build.fptrunc(build.fadd(product, offsets), VECTOR)


@instruction
def scale_double(build: Builder, x: int, factor: int, offset: int) -> float:
    """Like `scale_floats` for one value, which is also given as the bits of a double."""
    value, times, plus = (build.bitcast(word, DOUBLE) for word in (x, factor, offset))
    return build.fptrunc(build.fadd(build.fmul(value, times), plus), FLOAT)


@instruction
def truncate_double(build: Builder, x: int) -> int:
    """The whole part of the double whose bits are given."""
    return build.fptosi(build.bitcast(x, DOUBLE), I64)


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
    """floats[first:end] = doubles[end - first], scaled as part of a row of `count` values."""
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
    """Converts the first `count` bytes to floats[count], in place and so from the end."""
    for i in range((count - 1) // LANES * LANES, -1, -LANES):
        store(floats + i, load_bytes(floats, i, count - i), count - i)


@helper
def expand_classes(floats: Floats, count: int, classes: int) -> bool:
    """Converts class numbers, floats[count], to one-hot floats[count, classes], in place."""
    for i in range(count - 1, -1, -1):
        number = floats[i]
        if not 0 <= number < classes:
            return False
        zero_span(floats + i * classes, classes)
        floats[i * classes + int(number)] = 1
    return True


@helper
def decode_integers(out: Int32s, raw: Floats, count: int, encoding: int) -> None:
    """out[count] = the encoded values. The data's checks have made sure that they fit."""
    for i in range(count):
        if encoding == UINT8:
            out[i] = int(largest_lane(load_bytes(raw, i, 1)))
        elif encoding == FLOAT32:
            out[i] = int(value_at(raw + i))
        elif encoding == FLOAT64:
            out[i] = truncate_double(as_words(raw)[i])
        elif encoding == INT32:
            out[i] = as_int32s(raw)[i]
        else:
            out[i] = as_words(raw)[i]


@helper
def permuted(key: int, number: int, bits: int) -> int:
    """A Feistel network, which permutes the numbers of 2 * `bits` bits."""
    mask = (1 << bits) - 1
    left, right = number >> bits, number & mask
    for round_number in range(SHUFFLE_ROUNDS):
        left, right = right, (left + hashed(key, right * SHUFFLE_ROUNDS + round_number)) & mask
    return left << bits | right


@kernel
def shuffle(picks: Ints, seeds: Ints, count: int, size: int) -> None:
    """picks[i] = permutation[picks[i]] for picks[size], with a permutation of 0 .. count - 1."""
    key, bits = key_of(seeds, -1), MIN_HALF_BITS
    while 1 << 2 * bits < count:
        bits += 1
    for i in range(size):
        picks[i] = permuted(key, picks[i], bits)
        while picks[i] >= count:  # cycle walking: repeating it leads back into the range
            picks[i] = permuted(key, picks[i], bits)


@kernel
def read_samples(
    task: int,
    workspace: Floats,
    syscall: int,
    out: int,
    failed: Ints,
    picks: Ints,
    affine: Ints,
    channels: int,
    records: int,
    record_bytes: int,
    stored: int,
    encoding: int,
    as_integers: bool,
    rows: int,
    columns: int,
    task_rows: int,
) -> None:
    """out[rows, columns] = the records picks[rows], times affine[0, c], plus affine[1, c].

    `out` is the address of float32 values, or with `as_integers` of int32 values.
    `records` is an address in a file, as `FILE_SPAN` describes.
    """
    descriptor, start = divmod(records, FILE_SPAN)
    first, end = share(task, task_rows, rows)
    value_bytes = 8
    if encoding == UINT8:
        value_bytes = 1
    elif encoding == FLOAT32 or encoding == INT32:  # noqa: SIM109
        value_bytes = 4
    for row in range(first, end):
        sample, position = floats_at(out) + row * columns, start + picks[row] * record_bytes
        good = True
        if as_integers or encoding == FLOAT64:
            for low in range(0, stored, BUFFERED_VALUES):
                high = min(low + BUFFERED_VALUES, stored)
                size, at = value_bytes * (high - low), position + value_bytes * low
                good &= transfer(syscall, PREAD, descriptor, address_of(workspace), size, at)
                if as_integers:
                    decode_integers(as_int32s(sample + low), workspace, high - low, encoding)
                else:
                    narrow_doubles(sample, stored, as_words(workspace), low, high, affine, channels)
        else:
            size = value_bytes * stored
            good = transfer(syscall, PREAD, descriptor, address_of(sample), size, position)
            if encoding == UINT8:
                widen_bytes(sample, stored)
            scale_in_place(sample, stored, affine, channels)
        if good and stored < columns:
            good = expand_classes(sample, stored, columns // stored)
        if not good:
            failed[0] = picks[row] + 1
