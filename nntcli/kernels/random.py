"""Random numbers as hashes of their position; see `nntcli.ops.random`."""

from math import pi
from typing import Any

from nntcli.kernels.functions import log, quarter_sine
from nntcli.kernels.language import (
    I32,
    I64,
    VECTOR,
    Builder,
    Floats,
    Ints,
    Vector,
    helper,
    instruction,
    kernel,
)
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import flat_share
from nntcli.kernels.vector import LANE_NUMBERS, integers, load, repeat, sqrt, store, where

# Shifts and multipliers of the finalizers of SplitMix64 and MurmurHash3.
ROUNDS_64 = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
ROUNDS_32 = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))
GOLDEN_GAMMA = 0x9E3779B97F4A7C15


def _scramble(build: Builder, bits: Any, rounds: tuple[tuple[int, int], ...], constant: Any) -> Any:
    for shift, multiplier in rounds:
        bits = build.mul(build.xor(bits, build.lshr(bits, constant(shift))), constant(multiplier))
    return bits


@instruction
def hashed(build: Builder, key: int, number: int) -> int:
    """Value `number` of the 64-bit sequence that `key` starts."""
    bits = build.add(key, build.mul(build.add(number, I64(1)), I64(GOLDEN_GAMMA)))
    return _scramble(build, bits, ROUNDS_64, I64)


@instruction
def uniform(build: Builder, key: int, index: int) -> Vector:
    """Values `index` onwards of the key's sequence in [0, 1), the same for any vector width."""
    bits = build.add(repeat(build, build.trunc(index, I32)), LANE_NUMBERS)
    for half in (key, build.lshr(key, I64(32))):
        keyed = build.xor(bits, repeat(build, build.trunc(half, I32)))
        bits = _scramble(build, keyed, ROUNDS_32, integers)
    top_bits = build.sitofp(build.lshr(bits, integers(8)), VECTOR)
    return build.fmul(top_bits, VECTOR([2.0**-24] * LANES))


@helper
def key_of(clock: Ints, stream: int) -> int:
    return hashed(hashed(hashed(0, clock[0]), clock[1]), stream)


@kernel
def random_fill(
    task: int, out: Floats, count: int, clock: Ints, stream: int, spread: float, normal: bool
) -> None:
    """out[count] = spread * (a standard normal, or a uniform within 1)"""
    key = key_of(clock, stream)
    start, end = flat_share(task, count)
    for i in range(start, end, LANES):
        value = 2 * uniform(key, i) - 1
        if normal:  # Box and Muller's transform
            radius = sqrt(-2 * log(1 - uniform(hashed(key, 0), i)))
            value = radius * quarter_sine(value * (pi / 2))
        store(out + i, spread * value, end - i)


@kernel
def drop(
    task: int, y: Floats, x: Floats, count: int, clock: Ints, stream: int, rate: float
) -> None:
    """y[count] = 0 with probability `rate`, else x / (1 - rate)"""
    key, gain = key_of(clock, stream), 1 / (1 - rate)
    start, end = flat_share(task, count)
    for i in range(start, end, LANES):
        store(y + i, load(x + i, end - i) * where(uniform(key, i) < rate, 0, gain), end - i)


@kernel
def shuffle(order: Ints, count: int, clock: Ints, stream: int) -> None:
    """order[count] = a permutation, by Fisher and Yates's method."""
    key = key_of(clock, stream)
    for i in range(count):
        j = (hashed(key, i) & (2**63 - 1)) % (i + 1)
        order[i] = order[j]
        order[j] = i
