"""Random numbers as hashes of their position, so that no thread count or plan changes them."""

from typing import Any

from nntcli.kernels.lanes import LANE_NUMBERS, integers, repeat
from nntcli.kernels.language import I32, I64, VECTOR, Builder, Ints, Vector, helper, instruction
from nntcli.kernels.target import LANES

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


def _indices(build: Builder, first: Any, stride: Any) -> Any:
    first, stride = (repeat(build, build.trunc(number, I32)) for number in (first, stride))
    return build.add(first, build.mul(stride, LANE_NUMBERS))


@instruction
def ramp(build: Builder, first: int, stride: int) -> Vector:
    """first, first + stride, and so on."""
    return build.sitofp(_indices(build, first, stride), VECTOR)


@instruction
def uniform(build: Builder, key: int, first: int, stride: int) -> Vector:
    """Random numbers in [0, 1): those of the key's sequence at first, first + stride and so on."""
    bits = _indices(build, first, stride)
    for half in (key, build.lshr(key, I64(32))):
        keyed = build.xor(bits, repeat(build, build.trunc(half, I32)))
        bits = _scramble(build, keyed, ROUNDS_32, integers)
    top_bits = build.sitofp(build.lshr(bits, integers(8)), VECTOR)
    return build.fmul(top_bits, VECTOR([2.0**-24] * LANES))


@helper
def key_of(clock: Ints, stream: int) -> int:
    """The key of one noise tensor's sequence, from the seed and the iteration in the clock."""
    return hashed(hashed(hashed(0, clock[0]), clock[1]), stream)
