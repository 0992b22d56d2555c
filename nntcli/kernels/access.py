"""Loads and stores of vectors. `nntcli.kernels.storage` says how each type is converted."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

from nntcli.kernels.lanes import first_lanes, repeat
from nntcli.kernels.language import (
    FLOAT,
    I32,
    I64,
    MASK,
    POINTERS,
    VECTOR,
    Builder,
    Floats,
    Indices,
    Int32s,
    Ints,
    Lanes,
    Vector,
    call_llvm,
    dtype_at,
    instruction,
)
from nntcli.kernels.storage import STORAGE
from nntcli.kernels.target import LANES
from nntcli.ops.dtypes import BFLOAT16, FLOAT32, DType, Kind

LINE_FLOATS = 16  # in a cache line
PREFETCH_FLOATS = 256
"""How far ahead of a stream to prefetch."""


def _load_masked_items(build: Builder, source: Any, mask: Any) -> Any:
    item = source.type.pointee
    kind, name = ir.VectorType(item, LANES), f"llvm.masked.load.v{LANES}{item.intrinsic_name}.p0"
    return call_llvm(build, name, kind, source, mask, kind(None))


def _load_items(build: Builder, source: Any, count: Any) -> Any:
    kind = ir.VectorType(source.type.pointee, LANES)
    loaded = cgutils.alloca_once(build, kind)
    with build.if_else(build.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            build.store(build.load(build.bitcast(source, kind.as_pointer()), align=1), loaded)
        with part:
            build.store(_load_masked_items(build, source, first_lanes(build, count)), loaded)
    return build.load(loaded)


def _as_floats(build: Builder, source: Any, items: Any) -> Any:
    return STORAGE[dtype_at(source)].widen(build, items)


def emit_load(build: Builder, source: Any, count: Any) -> Any:
    return _as_floats(build, source, _load_items(build, source, count))


def emit_load_as(build: Builder, source: Any, count: Any, dtype: DType) -> Any:
    """Like `emit_load`, but gives the bits that would store the values in that type."""
    items = _load_items(build, source, count)
    if dtype_at(source) is dtype:
        return items
    return STORAGE[dtype].narrow(build, _as_floats(build, source, items))


def emit_masked_load(build: Builder, source: Any, count: Any) -> Any:
    """Like `emit_load`, for a count from 1 to LANES, but without a branch."""
    # The mask is made from bits, since LLVM would repeat a comparison in each block that uses it.
    bits = build.trunc(build.sub(build.shl(I64(1), count), I64(1)), ir.IntType(LANES))
    return _as_floats(build, source, _load_masked_items(build, source, build.bitcast(bits, MASK)))


def emit_repeated(build: Builder, source: Any) -> Any:
    return _as_floats(build, source, repeat(build, build.load(source)))


def _as_items(build: Builder, target: Any, value: Any) -> Any:
    return STORAGE[dtype_at(target)].narrow(build, value)


def emit_store(build: Builder, target: Any, value: Any, count: Any) -> None:
    _store_items(build, target, _as_items(build, target, value), count)


def _store_items(build: Builder, target: Any, items: Any, count: Any) -> None:
    with build.if_else(build.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            build.store(items, build.bitcast(target, items.type.as_pointer()), align=1)
        with part:
            name = f"llvm.masked.store.v{LANES}{target.type.pointee.intrinsic_name}.p0"
            call_llvm(build, name, ir.VoidType(), items, target, first_lanes(build, count))


@instruction
def load(build: Builder, source: Floats, count: int) -> Vector:
    """Loads up to `count` values. The remaining lanes are zero, and their memory is not read.

    Never pass a null pointer: even an unused lane on an unmapped page costs hundreds of cycles.
    """
    return emit_load(build, source, count)


@instruction
def store(build: Builder, target: Floats, value: Lanes, count: int) -> None:
    """Stores up to `count` values."""
    emit_store(build, target, value, count)


@instruction
def copy(build: Builder, target: Floats, source: Floats, count: int) -> None:
    """Copies up to `count` values of one vector. It converts them only if the types differ."""
    _store_items(build, target, emit_load_as(build, source, count, dtype_at(target)), count)


@instruction
def load_one(build: Builder, source: Floats) -> Vector:
    """Loads one value into every lane."""
    return emit_repeated(build, source)


@instruction
def value_at(build: Builder, source: Floats) -> float:
    return build.extract_element(emit_repeated(build, source), I32(0))


@instruction
def index_at(build: Builder, source: Indices, limit: int) -> int:
    """Loads an index and drops any fraction. Returns -1 unless 0 <= index < limit."""
    if dtype_at(source).kind is Kind.INTEGER:
        index = build.sext(build.load(source), I64)
        return build.select(build.icmp_unsigned("<", index, limit), index, I64(-1))
    number = build.extract_element(emit_repeated(build, source), I32(0))
    is_inside = build.and_(
        build.fcmp_ordered(">=", number, FLOAT(0)),
        build.fcmp_ordered("<", number, build.sitofp(limit, FLOAT)),
    )
    return build.select(is_inside, build.fptosi(number, I64), I64(-1))


@instruction
def store_one(build: Builder, target: Floats, value: Lanes) -> None:
    """Stores the first lane."""
    build.store(build.extract_element(_as_items(build, target, value), I32(0)), target)


@instruction
def load_bytes(build: Builder, source: Floats, index: int, count: int) -> Vector:
    """Loads up to `count` unsigned bytes, starting `index` bytes past `source`."""
    start = build.gep(build.bitcast(source, ir.IntType(8).as_pointer()), [index])
    return build.uitofp(_load_items(build, start, count), VECTOR)


def emit_store_bytes(build: Builder, target: Any, index: Any, words: Any, count: Any) -> None:
    """Stores the lowest bytes of up to `count` words, starting `index` bytes past `target`."""
    start = build.gep(build.bitcast(target, ir.IntType(8).as_pointer()), [index])
    _store_items(build, start, build.trunc(words, ir.VectorType(ir.IntType(8), LANES)), count)


def emit_prefetch(build: Builder, floats: Any, will_write: bool) -> None:
    line, into_level_2, data = build.bitcast(floats, FLOAT.as_pointer()), I32(2), I32(1)
    call_llvm(
        build, "llvm.prefetch.p0", ir.VoidType(), line, I32(int(will_write)), into_level_2, data
    )


@instruction
def prefetch(build: Builder, source: Floats) -> None:
    """Starts to load a cache line. Any address is safe."""
    emit_prefetch(build, source, will_write=False)


@instruction
def prefetch_for_write(build: Builder, target: Floats) -> None:
    """Starts to load a cache line that will be written, so other cores give up their copies."""
    emit_prefetch(build, target, will_write=True)


@instruction
def address_of(build: Builder, pointer: Indices) -> int:
    return build.ptrtoint(pointer, I64)


@instruction
def words_at(build: Builder, address: int) -> Ints:
    return build.inttoptr(address, I64.as_pointer())


def pointer_to(dtype: DType) -> Callable[[int], Floats]:
    """Makes the instruction that turns an address into a pointer for `load` and `store`."""

    def pointer_at(build: Builder, address: int) -> Floats:
        return build.inttoptr(address, cpu_target.target_context.get_value_type(POINTERS[dtype]))

    return instruction(pointer_at, POINTERS[dtype])


floats_at = pointer_to(FLOAT32)
bfloat16_at = pointer_to(BFLOAT16)


@instruction
def as_words(build: Builder, floats: Floats) -> Ints:
    return build.bitcast(floats, I64.as_pointer())


@instruction
def as_int32s(build: Builder, floats: Floats) -> Int32s:
    return build.bitcast(floats, I32.as_pointer())


@instruction
def words_of(build: Builder, words: Int32s) -> Floats:
    """Packed words are addressed as floats, so that vectors can move them."""
    return build.bitcast(words, FLOAT.as_pointer())


@instruction
def float_in(build: Builder, word: int) -> float:
    """The float64 whose bits the word holds, rounded to float32."""
    return build.fptrunc(build.bitcast(word, ir.DoubleType()), FLOAT)
