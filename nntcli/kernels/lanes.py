"""Small pieces of LLVM IR that the vector primitives share."""

from typing import Any

from llvmlite import ir

from nntcli.kernels.language import I32, INT_VECTOR, Builder
from nntcli.kernels.target import LANES

SUFFIX = f"v{LANES}f32"
LANE_NUMBERS = INT_VECTOR(list(range(LANES)))


def repeat(build: Builder, scalar: Any) -> Any:
    kind = ir.VectorType(scalar.type, LANES)
    first_lane = build.insert_element(kind(ir.Undefined), scalar, I32(0))
    return build.shuffle_vector(first_lane, first_lane, INT_VECTOR(None))


def integers(value: int) -> Any:
    return INT_VECTOR([value] * LANES)


def first_lanes(build: Builder, count: Any) -> Any:
    return build.icmp_signed("<", LANE_NUMBERS, repeat(build, build.trunc(count, I32)))
