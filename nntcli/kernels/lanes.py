"""Small pieces of LLVM IR that the vector primitives share."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from nntcli.kernels.language import I32, INT_VECTOR, VECTOR, Builder, call_llvm
from nntcli.kernels.target import HAS_AVX2, LANES

SUFFIX = f"v{LANES}f32"
LANE_NUMBERS = INT_VECTOR(list(range(LANES)))
PERMUTATIONS = {8: "llvm.x86.avx2.permps", 16: "llvm.x86.avx512.permvar.sf.512"}


def repeat(build: Builder, scalar: Any) -> Any:
    kind = ir.VectorType(scalar.type, LANES)
    first_lane = build.insert_element(kind(ir.Undefined), scalar, I32(0))
    return build.shuffle_vector(first_lane, first_lane, INT_VECTOR(None))


def integers(value: int) -> Any:
    return INT_VECTOR([value] * LANES)


def first_lanes(build: Builder, count: Any) -> Any:
    return build.icmp_signed("<", LANE_NUMBERS, repeat(build, build.trunc(count, I32)))


def multiply_add(build: Builder, total: Any, a: Any, b: Any) -> None:
    """Adds a * b to the vector in the variable `total`, fused where the CPU can."""
    build.store(call_llvm(build, f"llvm.fmuladd.{SUFFIX}", VECTOR, a, b, build.load(total)), total)


def permute(build: Builder, values: Any, lanes: Any) -> Any:
    """Lane i gets `values[lanes[i] % LANES]`. Both are vectors of floats."""
    numbers = build.fptosi(lanes, INT_VECTOR)
    if HAS_AVX2:  # left to itself, LLVM would go through memory
        return call_llvm(build, PERMUTATIONS[LANES], VECTOR, values, numbers)
    numbers, permuted = build.and_(numbers, integers(LANES - 1)), VECTOR(ir.Undefined)
    for lane in map(I32, range(LANES)):
        value = build.extract_element(values, build.extract_element(numbers, lane))
        permuted = build.insert_element(permuted, value, lane)
    return permuted


def fold_lanes(build: Builder, x: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combines all lanes into one number, pairwise."""
    distance = LANES // 2
    while distance:
        partners = INT_VECTOR([lane ^ distance for lane in range(LANES)])
        x = combine(x, build.shuffle_vector(x, x, partners))
        distance //= 2
    return build.extract_element(x, I32(0))
