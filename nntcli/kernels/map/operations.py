"""The vector function of each `Operation`, and the dispatch that is generated from them."""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

from nntcli.kernels import functions
from nntcli.kernels.access import PREFETCH_FLOATS, emit_load, emit_prefetch, emit_store
from nntcli.kernels.language import (
    I64,
    NUMBA_TYPES,
    Builder,
    Floats,
    Vector,
    call_llvm,
    helper,
    instruction,
    subroutine,
)
from nntcli.kernels.target import LANES, TARGET
from nntcli.kernels.vector import as_count, floor, maximum, minimum, sqrt, where
from nntcli.ops.formula import Operation

GELU_LINEAR = (8 / math.pi) ** 0.5
GELU_CUBIC = 0.044715 * GELU_LINEAR


@helper
def _swish_derivative(d: Vector, x: Vector) -> Vector:
    gate = functions.sigmoid(x)
    return d * (gate + x * (gate - gate * gate))


@helper
def _gelu_derivative(d: Vector, x: Vector) -> Vector:
    distribution, density = functions.normal(x)
    return d * (distribution + x * density)


@helper
def _tanh_gelu_gate(x: Vector) -> Vector:
    return functions.sigmoid(x * (GELU_LINEAR + GELU_CUBIC * (x * x)))


@helper
def _tanh_gelu_derivative(d: Vector, x: Vector) -> Vector:
    gate = _tanh_gelu_gate(x)
    bell = x * (gate - gate * gate)  # it is zero long before a power of x overflows
    return d * (gate + bell * GELU_LINEAR + bell * x * x * (3 * GELU_CUBIC))


VECTOR_FUNCTIONS: dict[Operation, Callable[..., Vector]] = {
    Operation.ADD: operator.add,
    Operation.SUBTRACT: operator.sub,
    Operation.MULTIPLY: operator.mul,
    Operation.DIVIDE: operator.truediv,
    Operation.MAXIMUM: maximum,
    Operation.MINIMUM: minimum,
    Operation.IF_GREATER: helper(lambda a, b, then, otherwise: where(a > b, then, otherwise)),
    Operation.FLOOR: floor,
    Operation.COUNT: as_count,
    Operation.SQRT: sqrt,
    Operation.POWER: helper(lambda x, exponent: functions.exp(exponent * functions.log(x))),
    Operation.EXP: functions.exp,
    Operation.LOG: functions.log,
    Operation.SINE: functions.sine,
    Operation.TAN: helper(lambda x: functions.sine(x, 0.0) / functions.sine(x, 0.5)),
    Operation.CLAMP: helper(
        lambda x, slope, offset, top: minimum(top, maximum(0, x * slope + offset))
    ),
    Operation.LEAK: helper(lambda x, sign, slope: x * where(sign < 0, slope, 1)),
    Operation.HARD_SWISH: helper(lambda x: x * minimum(1, maximum(0, x * (1 / 6) + 0.5))),
    Operation.ELU: helper(
        lambda x, alpha, scale: where(x > 0, scale * x, alpha * functions.expm1(x))
    ),
    Operation.SIGMOID: functions.sigmoid,
    Operation.SOFTPLUS: functions.softplus,
    Operation.TANH: functions.tanh,
    Operation.SWISH: helper(lambda x: x * functions.sigmoid(x)),
    Operation.GELU: helper(lambda x: x * functions.normal(x)[0]),
    Operation.TANH_GELU: helper(lambda x: x * _tanh_gelu_gate(x)),
    Operation.CLAMP_DERIVATIVE: helper(
        lambda d, y, slope, top: d * where(minimum(y, top - y) > 0, slope, 0)
    ),
    Operation.HARD_SWISH_DERIVATIVE: helper(
        lambda d, x: d * where(x > -3, where(x < 3, x * (1 / 3) + 0.5, 1), 0)
    ),
    Operation.ELU_DERIVATIVE: helper(lambda d, y, alpha, scale: d * where(y > 0, scale, y + alpha)),
    Operation.SWISH_DERIVATIVE: _swish_derivative,
    Operation.GELU_DERIVATIVE: _gelu_derivative,
    Operation.TANH_GELU_DERIVATIVE: _tanh_gelu_derivative,
    Operation.MULTIPLY_ADD: helper(lambda a, b, c: a * b + c),
    Operation.NEGATED_MULTIPLY_ADD: helper(lambda a, b, c: c - a * b),
}

NOT_FUNCTIONS = {
    Operation.CONSTANT,
    Operation.LOAD,
    Operation.STORE,
    Operation.PRODUCT,
    Operation.DROP,
}
"""These need more than their operands' values, so `evaluate` carries them out itself."""


@instruction
def _apply_inline(
    build: Builder, opcode: int, out: Floats, a: Floats, b: Floats, c: Floats, d: Floats, count: int
) -> None:
    """out[count] = the operation of a[count], b[count] and so on, in whole vectors.

    It is a jump table with one loop for each operation, so that constants stay in registers.
    """
    unknown, done = build.append_basic_block(), build.append_basic_block()
    switch = build.switch(opcode, unknown)
    for operation in Operation:
        if operation not in NOT_FUNCTIONS:
            case = build.append_basic_block(operation.name)
            switch.add_case(I64(operation.value), case)
            build.position_at_end(case)
            _emit_loop(build, operation, out, [a, b, c, d][: operation.arity], count)
            build.branch(done)
    build.position_at_end(unknown)
    call_llvm(build, "llvm.trap", ir.VoidType())
    build.unreachable()
    build.position_at_end(done)


@subroutine
def _apply_by_call(
    opcode: int, out: Floats, a: Floats, b: Floats, c: Floats, d: Floats, count: int
) -> None:
    _apply_inline(opcode, out, a, b, c, d, count)


# On aarch64 a constant takes three instructions. If these loops lay inside the interpreter's own,
# LLVM would repeat those in each iteration.
apply_operation = _apply_by_call if TARGET.architecture == "aarch64" else _apply_inline


def _emit_loop(
    build: Builder, operation: Operation, out: Any, operands: list[Any], count: Any
) -> None:
    function, lanes = _compiled_function(operation), I64(LANES)
    with cgutils.for_range_slice(build, I64(0), count, lanes) as (index, _):
        pointers = [build.gep(operand, [index]) for operand in operands]
        if operation is Operation.IF_GREATER:
            # LLVM masks the load of `then` by the comparison, which delays it.
            emit_prefetch(build, build.gep(pointers[2], [I64(PREFETCH_FLOATS)]), will_write=False)
        result = function(build, [emit_load(build, pointer, lanes) for pointer in pointers])
        emit_store(build, build.gep(out, [index]), result, lanes)


def _compiled_function(operation: Operation) -> Callable[[Builder, list[Any]], Any]:
    """What emits a call of the operation's vector function."""
    if operation not in VECTOR_FUNCTIONS:
        raise NotImplementedError(f"{operation.name} has no entry in VECTOR_FUNCTIONS")
    typing = cpu_target.typing_context
    function = typing.resolve_value_type(VECTOR_FUNCTIONS[operation])
    signature = function.get_call_type(typing, (NUMBA_TYPES[Vector],) * operation.arity, {})
    return cpu_target.target_context.get_function(function, signature)
