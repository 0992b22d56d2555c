"""Loads and stores of vectors. Memory may hold float32 or float16; registers hold float32."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from nntcli.kernels.halves import narrow, widen
from nntcli.kernels.lanes import first_lanes, repeat
from nntcli.kernels.language import (
    FLOAT,
    I16,
    I32,
    I64,
    MASK,
    VECTOR,
    Builder,
    Floats,
    Halves,
    Ints,
    Lanes,
    Vector,
    call_llvm,
    instruction,
)
from nntcli.kernels.target import LANES

LINE_FLOATS = 16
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


def _as_floats(build: Builder, items: Any) -> Any:
    return items if items.type == VECTOR else widen(build, items)


def emit_load(build: Builder, source: Any, count: Any) -> Any:
    return _as_floats(build, _load_items(build, source, count))


def emit_masked_load(build: Builder, source: Any, count: Any) -> Any:
    """The same for a count from 1 to LANES, without a branch."""
    # From bits, since LLVM would repeat a comparison in each block of code that uses it.
    bits = build.trunc(build.sub(build.shl(I64(1), count), I64(1)), ir.IntType(LANES))
    return _as_floats(build, _load_masked_items(build, source, build.bitcast(bits, MASK)))


def emit_repeated(build: Builder, source: Any) -> Any:
    return _as_floats(build, repeat(build, build.load(source)))


def _as_items(build: Builder, target: Any, value: Any) -> Any:
    return value if target.type.pointee == FLOAT else narrow(build, value)


def emit_store(build: Builder, target: Any, value: Any, count: Any) -> None:
    items = _as_items(build, target, value)
    with build.if_else(build.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            build.store(items, build.bitcast(target, items.type.as_pointer()), align=1)
        with part:
            name = f"llvm.masked.store.v{LANES}{target.type.pointee.intrinsic_name}.p0"
            call_llvm(build, name, ir.VoidType(), items, target, first_lanes(build, count))


@instruction
def load(build: Builder, source: Floats, count: int) -> Vector:
    """Up to `count` values; lanes past them are zero, and their memory is not touched.

    Even so, a lane on a page that is not mapped takes the CPU hundreds of cycles: never pass null.
    """
    return emit_load(build, source, count)


@instruction
def store(build: Builder, target: Floats, value: Lanes, count: int) -> None:
    """Up to `count` values."""
    emit_store(build, target, value, count)


@instruction
def load_one(build: Builder, source: Floats) -> Vector:
    """One value, in every lane."""
    return emit_repeated(build, source)


@instruction
def value_at(build: Builder, source: Floats) -> float:
    return build.extract_element(emit_repeated(build, source), I32(0))


@instruction
def store_one(build: Builder, target: Floats, value: Lanes) -> None:
    """The first lane."""
    build.store(build.extract_element(_as_items(build, target, value), I32(0)), target)


@instruction
def load_bytes(build: Builder, source: Floats, index: int, count: int) -> Vector:
    """Up to `count` unsigned bytes, from `index` bytes past `source`."""
    start = build.gep(build.bitcast(source, ir.IntType(8).as_pointer()), [index])
    return build.uitofp(_load_items(build, start, count), VECTOR)


def emit_prefetch(build: Builder, floats: Any, will_write: bool) -> None:
    line, into_level_2, data = build.bitcast(floats, FLOAT.as_pointer()), I32(2), I32(1)
    call_llvm(
        build, "llvm.prefetch.p0", ir.VoidType(), line, I32(int(will_write)), into_level_2, data
    )


@instruction
def prefetch(build: Builder, source: Floats) -> None:
    """Start to bring a cache line near. Any address is safe."""
    emit_prefetch(build, source, will_write=False)


@instruction
def claim(build: Builder, target: Floats) -> None:
    """The same for a line that will be written, so that other cores give up their copies."""
    emit_prefetch(build, target, will_write=True)


@instruction
def address_of(build: Builder, floats: Floats) -> int:
    return build.ptrtoint(floats, I64)


@instruction
def words_at(build: Builder, address: int) -> Ints:
    return build.inttoptr(address, I64.as_pointer())


@instruction
def floats_at(build: Builder, address: int) -> Floats:
    return build.inttoptr(address, FLOAT.as_pointer())


@instruction
def halves_at(build: Builder, address: int) -> Halves:
    return build.inttoptr(address, I16.as_pointer())


@instruction
def as_words(build: Builder, floats: Floats) -> Ints:
    return build.bitcast(floats, I64.as_pointer())


@instruction
def float_in(build: Builder, word: int) -> float:
    """Python passes a float as the bits of a double."""
    return build.fptrunc(build.bitcast(word, ir.DoubleType()), FLOAT)
